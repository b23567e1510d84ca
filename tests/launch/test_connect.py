"""Launching through a real Spark Connect server, which runs in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from spark_tf_runner import (
    ConfigError,
    MirroredStrategyRunner,
    RunTimeoutError,
    TrainingError,
    get_context,
    predict,
)
from spark_tf_runner._patches import environment
from tests import watching
from tests.keras import small_models
from tests.launch.test_dynamic_allocation import DYNAMIC

pytestmark = pytest.mark.slow
SERVER = """
import json, sys
from spark_tf_runner.testing import local_cluster
conf = {
    "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
    "spark.connect.grpc.binding.address": "127.0.0.1",
    "spark.connect.grpc.binding.port": sys.argv[1],
    **json.loads(sys.argv[2]),
}
with local_cluster(2, conf=conf):
    print("up", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({}, id="barrier"),
        pytest.param(DYNAMIC, id="dynamic allocation", marks=pytest.mark.sweep),
    ],
)
def spark(request, no_spark, pytestconfig):
    """A Connect client's session. It takes the place of the shared cluster in this file."""
    pytest.importorskip("pyspark", "4.0", "Only from Spark 4 on does pyspark ship the server")
    from pyspark.sql import SparkSession

    (address,) = watching.free_addresses(1)
    command = [sys.executable, "-c", SERVER, address.rpartition(":")[2], json.dumps(request.param)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": pytestconfig.rootpath}
    left_by_pyspark = environment({"SPARK_REMOTE": None, "SPARK_CONNECT_MODE_ENABLED": None})
    with left_by_pyspark, subprocess.Popen(command, **pipes) as server:
        assert server.stdout.readline() == b"up\n"
        session = SparkSession.Builder().remote(f"sc://{address}").getOrCreate()
        yield session
        session.stop()


@pytest.mark.sweep
class TestAClientThatTheWorkersCannotReach:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, spark, without_live_channel, tmp_path_factory):
        """Three epochs over a DataFrame of 25 rows. Rank 1 dies once, before the last epoch."""

        def train(rows):
            _, keras = small_models.load()
            context, model = get_context(), small_models.tally(25)

            def die_once(epoch, logs):
                if (context.attempt, context.rank, epoch) == (0, 1, 2):
                    os._exit(1)

            hook = keras.callbacks.LambdaCallback(on_epoch_begin=die_once)
            model.fit(rows.to_tf(["id"], "y", batch_size=8), epochs=3, callbacks=[hook])
            print("trained")
            return model

        rows = spark.range(0, 25, 1, 3).selectExpr("id", "0.0 AS y")
        storage = tmp_path_factory.mktemp("storage")
        runner = MirroredStrategyRunner(2, max_restarts=1, storage_path=storage)
        with without_live_channel(), watching.capturing() as shown:
            model = runner.run(train, rows=rows)
        return SimpleNamespace(model=model, rows=rows, record=runner.last_run, shown=shown)

    def test_resumes_after_a_workers_death(self, run):
        assert run.record.attempts == 2
        assert len(run.record.history["loss"]) == 3

    def test_trains_on_each_row_once_an_epoch(self, run):
        np.testing.assert_allclose(run.model.get_weights()[0], [3] * 25, atol=1e-5)

    def test_sees_the_output_at_the_end(self, run):
        assert "[rank 0] trained" in run.shown.out

    def test_can_predict_with_the_model(self, run):
        scored = predict(run.model, run.rows, features=["id"]).collect()
        np.testing.assert_allclose([row.prediction for row in scored], [3] * 25, atol=1e-5)


@pytest.mark.sweep
def test_a_model_too_large_for_one_message_predicts(spark):
    _, keras = small_models.load()
    table = keras.layers.Embedding(1 << 20, 36)  # It has 144 MiB.
    model = keras.Sequential([keras.Input((), dtype="int64"), table])
    scored = predict(model, spark.range(0, 3, 1, 1), features="id").collect()
    np.testing.assert_equal([row.prediction for row in scored], table.get_weights()[0][:3])


def test_an_error_after_live_output_names_its_rank(spark, tmp_path, monkeypatch):
    class Listener:
        def write(self, text):
            (tmp_path / "heard").touch()

    def train():
        print("waiting to be heard")  # Unless this reaches the client live, the wait fails.
        watching.wait_until((tmp_path / "heard").exists, 20)
        return 1 / (1 - get_context().rank)

    monkeypatch.setattr(sys, "stdout", Listener())
    with pytest.raises(TrainingError, match=r"Rank 1 .* ZeroDivisionError"):
        MirroredStrategyRunner(2).run(train)


@pytest.mark.parametrize(
    "how", [RunTimeoutError, pytest.param(KeyboardInterrupt, marks=pytest.mark.sweep)]
)
def test_a_stall_or_ctrl_c_ends_a_run_that_has_no_live_channel(
    spark, no_live_channel, tmp_path, how
):
    def interrupt():
        watching.recorded(tmp_path)
        os.kill(os.getpid(), signal.SIGINT)

    if how is KeyboardInterrupt:
        threading.Thread(target=interrupt, daemon=True).start()
    runner = MirroredStrategyRunner(1, stall_timeout=1 if how is RunTimeoutError else None)
    with pytest.raises(how):
        runner.run(lambda: watching.record_processes(tmp_path) and time.sleep(900))
    watching.assert_nothing_is_left(tmp_path)


def test_too_few_slots_are_named_at_the_start_timeout(spark):
    with pytest.raises(ConfigError, match=r"did not grant 3 task slots|can grow to only 2"):
        MirroredStrategyRunner(3, start_timeout=2).run(lambda: 1)


def test_asking_for_sc_says_that_connect_has_none(spark):
    with pytest.raises(ConfigError, match="Spark Connect has no SparkContext"):
        _ = MirroredStrategyRunner(1).sc


def test_cpus_per_slot_beyond_an_executor_is_refused_with_the_cure(spark):
    with pytest.raises(ConfigError, match=r"cpus_per_slot|task slots"):
        MirroredStrategyRunner(1, cpus_per_slot=2, start_timeout=2).run(lambda: 1)


@pytest.mark.sweep
def test_a_spark_ml_stage_fits_transforms_and_is_saved(spark, tmp_path):
    from pyspark.ml import Pipeline, PipelineModel

    from spark_tf_runner.ml import KerasClassifier
    from tests.ml import builders

    table = builders.table(spark)
    KerasClassifier(buildFn=builders.dense, numSlots=2).save(f"{tmp_path}/stage")
    model = Pipeline(stages=[KerasClassifier.load(f"{tmp_path}/stage")]).fit(table)
    model.save(f"{tmp_path}/model")
    model.stages[0].write().overwrite().save(f"{tmp_path}/stage")
    scored = PipelineModel.load(f"{tmp_path}/model").transform(table)
    expected = model.stages[0].keras_model(builders.X)
    np.testing.assert_allclose(builders.column(scored, "probability"), expected, atol=1e-6)


def test_an_elastic_run_takes_the_slots_that_there_are(spark, monkeypatch):
    # Beside other tests, Spark may need more than the usual 3 s for a stage that does nothing.
    monkeypatch.setattr("spark_tf_runner._launch.tasks.elastic._SETTLING_SECONDS", 12)
    runner = MirroredStrategyRunner(3, min_slots=1, start_timeout=60)
    assert runner.run(lambda: get_context().world_size) == 2


@pytest.mark.sweep
def test_a_server_may_hide_whether_it_allocates_dynamically(spark, monkeypatch):
    is_dynamic = spark.conf.get("spark.dynamicAllocation.enabled", "false") == "true"
    monkeypatch.setattr("spark_tf_runner._launch.spark.checks.is_dynamic", lambda settings: False)
    runner = MirroredStrategyRunner(2)
    assert runner.run(lambda: get_context().all_gather(get_context().rank)) == [0, 1]
    assert ("ordinary tasks" in runner.last_run._state.launched_as) == is_dynamic
