"""A run that needs whole GPUs, where tasks get a part of one and executors come and go."""

import pytest

from spark_tf_runner import MirroredStrategyRunner
from tests.launch.test_dynamic_allocation import DYNAMIC
from tests.launch.test_profiles import look_around

pytestmark = pytest.mark.sweep


def test_executors_with_a_gpu_are_started_for_the_run(clusters):
    conf = {**DYNAMIC, "spark.executor.cores": "2", "spark.task.resource.gpu.amount": "0.5"}
    conf["spark.dynamicAllocation.initialExecutors"] = "0"
    clusters.get(workers=2, cores=2, gpus=1, conf=conf)
    try:
        found = MirroredStrategyRunner(2).run(look_around)
    finally:
        clusters.close()
    assert (found["gpus"], len(set(found["executor"]))) == (["0", "0"], 2)
