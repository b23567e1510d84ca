"""What a cluster's settings and errors mean for a run. All of these are pure functions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_tf_runner import ConfigError
from spark_tf_runner._base.options import Options
from spark_tf_runner._driver import cluster_settings
from spark_tf_runner._launch.spark import checks, error_texts, resources
from spark_tf_runner._launch.spark.resources import Cluster, TaskShape

pytestmark = pytest.mark.fast
TASK, EXECUTOR = "spark.task.resource.gpu.amount", "spark.executor.resource.gpu.amount"
RAPIDS = {TASK: "0.125", EXECUTOR: "1"}
SPARK_3, SPARK_4 = Cluster(3, executor_cores=8), Cluster(4, executor_cores=8)


@pytest.mark.parametrize(
    ("settings", "options", "cluster", "shape"),
    [
        ({}, {}, SPARK_4, TaskShape(1, 0)),
        ({"spark.task.cpus": "2"}, {"cpus_per_slot": 2}, SPARK_4, TaskShape(2, 0)),
        ({}, {"cpus_per_slot": 4}, SPARK_4, TaskShape(4, 0, True)),
        ({TASK: "2", EXECUTOR: "4"}, {}, SPARK_4, TaskShape(1, 2)),
        ({TASK: "2", EXECUTOR: "4"}, {"cpus_per_slot": 4}, SPARK_4, TaskShape(4, 2, True)),
        ({EXECUTOR: "2"}, {}, SPARK_3, TaskShape(1, 1, True)),
        (RAPIDS, {}, SPARK_4, TaskShape(1, 1, True)),
        (RAPIDS, {}, SPARK_3, TaskShape(5, 1, True)),
        (RAPIDS, {}, Cluster(3, is_dynamic=True), TaskShape(1, 1, True)),
        (RAPIDS, {"use_gpu": False}, SPARK_3, TaskShape(1, 0)),
    ],
)
def test_a_task_gets_a_profile_only_where_the_settings_fall_short(
    settings, options, cluster, shape
):
    assert resources.task_shape(settings.get, Options(**options), cluster) == shape


@pytest.mark.parametrize(
    ("settings", "options", "cluster", "named"),
    [
        ({}, {"use_gpu": True}, SPARK_4, TASK),
        ({TASK: "1"}, {"use_gpu": True, "gpu_resource_name": "tpu"}, SPARK_4, "tpu.amount"),
        ({TASK: "many"}, {}, SPARK_4, "must be a number"),
        ({TASK: "0.5"}, {}, SPARK_4, "whole number"),
        ({**RAPIDS, EXECUTOR: "2"}, {}, SPARK_3, "whole number"),
        ({**RAPIDS, "spark.master": "local[8]"}, {}, SPARK_4, "whole number"),
        ({}, {"cpus_per_slot": 9}, SPARK_4, "an executor has 8 cores"),
    ],
)
def test_what_spark_cannot_give_is_refused_with_the_cure(settings, options, cluster, named):
    with pytest.raises(ConfigError, match=named):
        resources.task_shape(settings.get, Options(**options), cluster)


def test_a_run_beyond_the_most_executors_is_refused_at_once():
    settings, cluster = {resources.MAX_EXECUTORS: "3"}.get, Cluster(4, True, 8)
    resources.check_growth(settings, Options(), cluster, TaskShape(4, 0, True), 6)
    with pytest.raises(ConfigError, match=r"needs 7 .* grow to only 6 .*maxExecutors"):
        resources.check_growth(settings, Options(), cluster, TaskShape(4, 0, True), 7)


def test_idle_cores_are_counted_on_the_executors_that_the_run_uses():
    advice = resources.idle_cores(Cluster(4, False, 8, 100), TaskShape(1, 0), 2)
    assert "2 of the 16 cores" in advice
    assert "cpus_per_slot=8" in advice
    assert resources.idle_cores(Cluster(4, False, 1, 100), TaskShape(1, 0), 2) is None
    assert resources.idle_cores(Cluster(4, False, 8, 2), TaskShape(1, 0), 8) is None


@given(st.integers(1, 64), st.integers(1, 20), st.integers(1, 100))
def test_the_advised_cores_fit_and_end_the_advice(cores, executors, tasks):
    cluster = Cluster(4, False, cores, executors)
    if tasks <= cores * executors and (
        advice := resources.idle_cores(cluster, TaskShape(1, 0), tasks)
    ):
        cpus = int(advice.partition("cpus_per_slot=")[2].partition(",")[0])
        assert executors * (cores // cpus) >= tasks
        assert resources.idle_cores(cluster, TaskShape(cpus, 0), tasks) is None


def test_the_rapids_plugin_is_warned_of_until_its_memory_is_limited():
    plugin = {"spark.plugins": "a.B,com.nvidia.spark.SQLPlugin"}
    assert "gpu.pool=NONE" in resources.gpu_memory_held_by_rapids(plugin.get)
    limited = {**plugin, "spark.rapids.memory.gpu.pool": "NONE"}
    assert resources.gpu_memory_held_by_rapids(limited.get) is None


@pytest.mark.parametrize(
    "key",
    [
        "spark.ssl.enabled",
        "spark.ssl.rpc.enabled",
        "spark.network.crypto.enabled",
        "spark.authenticate.enableSaslEncryption",
    ],
)
def test_each_of_sparks_ways_to_encrypt_is_noticed(key):
    assert (checks.encrypts({key: "false"}.get), checks.encrypts({key: "True"}.get)) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    "reason",
    [
        "Container killed by YARN for exceeding physical memory limits. 5.6 GB of 5.5 GB used.",
        "Container from a bad node: container_1 on host: a. Exit status: 137. Diagnostics:",
        "The executor with id 2 exited with exit code 137(SIGKILL, possible container OOM).",
        "\n\t termination reason: OOMKilled",
        "Command exited with code 137",
    ],
)
def test_a_container_killed_for_memory_names_the_overhead(reason):
    lost = "SparkException: ExecutorLostFailure (executor 1 exited) Reason: "
    assert "spark.executor.memoryOverhead" in error_texts.explain(Exception(lost + reason)).message
    assert "memoryOverhead" not in error_texts.explain(Exception(lost + "exit code 1370")).message


@pytest.mark.parametrize(
    ("pyspark", "jvm", "verdict"),
    [
        ("3.5.1+amzn.0", "3.5.1-amzn-0", "ok"),
        ("3.5.6", "3.5.1", "note"),
        ("4.0.0", "3.5.1", "FAIL"),
    ],
)
def test_check_compares_pyspark_with_the_jvm(pyspark, jvm, verdict):
    assert cluster_settings.version_finding(pyspark, jvm, is_connect=False)[0] == verdict
    assert cluster_settings.version_finding(pyspark, jvm, is_connect=True)[0] == "ok"


@pytest.mark.parametrize(
    ("settings", "verdicts"),
    [
        ({"spark.master": "spark://host:7077"}, []),
        ({"spark.master": "yarn", "spark.executor.memory": "8g"}, ["note"]),
        ({"spark.master": "k8s://host", "spark.executor.memory": "8g"}, ["ok"]),
        ({"spark.master": "yarn", "spark.executor.memoryOverhead": "4096"}, ["ok"]),
    ],
)
def test_check_compares_a_workers_memory_with_the_containers_room(settings, verdicts):
    assert [each for each, _ in cluster_settings.memory_findings(settings.get, 600)] == verdicts
