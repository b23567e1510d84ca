"""A Python process that Spark reuses scores each task on that task's GPU. The GPUs do not exist."""

import functools
import os
import sys
import uuid
from types import SimpleNamespace
from unittest import mock

import cloudpickle
import pyarrow as pa
import pytest

from spark_tf_runner import ConfigError, RunnerError
from spark_tf_runner._data.conversion import columns, features
from spark_tf_runner._data.prediction import scoring, scoring_process
from spark_tf_runner._data.prediction.scoring_gpus import GpuSource
from tests import watching

pytestmark = pytest.mark.slow


class WhichGpu:
    """As CUDA does, it reads the variable once in a process."""

    def predict_on_batch(self, x):
        if x[0] < 0:
            os._exit(7)
        gpu = vars(sys).setdefault("first_gpu", os.environ["CUDA_VISIBLE_DEVICES"])
        return 0 * x + [float(gpu), os.getpid()]


def test_each_task_uses_the_gpu_that_it_was_given():
    index = columns.ColumnIndex(pa.schema({"x": pa.float32()}), "The DataFrame")
    selection = features.select(index, ["x"], features.Options())
    scorer = scoring.Scorer(
        functools.partial(bytes, cloudpickle.dumps(WhichGpu)),
        uuid.uuid4(),
        scoring.Description(selection, False, "float32", {}, ["x"]),
        *(None, pa.list_(pa.float64()), 8, GpuSource(), False),
    )

    def task(gpu, value=1.0):
        given = {"gpu": SimpleNamespace(addresses=[gpu])}
        context = SimpleNamespace(resources=lambda: given, cpus=lambda: 1)
        with mock.patch("pyspark.TaskContext.get", return_value=context):
            (scored,) = scorer.score([pa.record_batch({"x": pa.array([value], pa.float32())})])
        return scored.column("output")[0].as_py()

    gpus, pids = zip(task("0"), task("0"), task("1"), strict=True)
    assert gpus == (0, 0, 1)
    assert pids[0] == pids[1]
    assert not watching.is_alive(int(pids[0]))
    with pytest.raises(ConfigError, match="null"):
        task("1", None)
    with pytest.raises(RunnerError, match="on GPU 1 ended with code 7"):
        task("1", -1.0)
    assert scoring_process._idle == []
