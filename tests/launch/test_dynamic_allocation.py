"""Runs on a real cluster with dynamic allocation, where Spark refuses barrier stages.

It can grow to two executors of one core, and lets idle ones go. Spark never speculates on the host
of a task's first copy, so `test_meeting.py` has the cases with a second copy.
"""

import concurrent.futures
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import spark_tf_runner
from spark_tf_runner import (
    ConfigError,
    MirroredStrategyRunner,
    RunTimeoutError,
    TrainingError,
    get_context,
)
from spark_tf_runner._launch.spark import private
from spark_tf_runner._launch.tasks import gathering
from tests import watching
from tests.keras import small_models

pytestmark = pytest.mark.slow
IDLE_SECONDS = 5
DYNAMIC = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.timeout": f"{IDLE_SECONDS}s",
    "spark.dynamicAllocation.executorIdleTimeout": f"{IDLE_SECONDS}s",
    "spark.dynamicAllocation.maxExecutors": "2",
    "spark.dynamicAllocation.initialExecutors": "2",
    "spark.executor.cores": "1",
}


@pytest.fixture(scope="module")
def spark(clusters):
    return clusters.get(workers=2, conf={**DYNAMIC, "spark.scheduler.mode": "FAIR"})


def executors(spark):
    return private.executors(spark.sparkContext)


def note_the_call(folder):
    with Path(folder, "calls").open("a") as file:
        file.write(f"{get_context().rank}")


def calls(folder):
    return sorted(Path(folder, "calls").read_text())


def train_on_rows(rows):
    from pyspark import BarrierTaskContext

    task, model = BarrierTaskContext.get(), small_models.tally(25)
    task.barrier()
    model.fit(rows.to_tf(["id"], "y", batch_size=8), epochs=2, verbose=0)
    seen = task.allGather(f"{task.partitionId()} of {len(task.getTaskInfos())}")
    return model.get_weights()[0], seen


def numbered_rows(spark):
    return spark.range(0, 25, 1, 3).selectExpr("id", "0.0 AS y")


@pytest.mark.sweep
class TestARunFromNoExecutors:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, spark):
        watching.wait_until(lambda: executors(spark) == 0)

        def train(rows):
            time.sleep(IDLE_SECONDS + 1)
            return train_on_rows(rows)

        runner = MirroredStrategyRunner(2)
        weights, seen = runner.run(train, rows=numbered_rows(spark))
        return SimpleNamespace(weights=weights, seen=seen, record=runner.last_run)

    def test_trains_on_each_row_once_an_epoch(self, run):
        np.testing.assert_allclose(run.weights, [2] * 25, atol=1e-5)

    def test_has_a_barrier_task_context(self, run):
        assert run.seen == ["0 of 2", "1 of 2"]

    def test_keeps_its_executors_for_longer_than_they_may_idle(self, run):
        assert run.record.attempts == 1


def test_an_error_names_its_rank(spark):
    with pytest.raises(TrainingError, match=r"Rank 1 on 127.0.0.1 raised ZeroDivisionError"):
        MirroredStrategyRunner(2).run(lambda: 1 / (1 - get_context().rank))


def test_two_runs_that_do_not_both_fit_take_turns_beyond_start_timeout(spark):
    def train():
        began = time.time()
        time.sleep(4)
        return began, time.time()

    def run_in_pool(name):
        spark.sparkContext.setLocalProperty("spark.scheduler.pool", name)
        return MirroredStrategyRunner(2, start_timeout=4).run(train)

    MirroredStrategyRunner(2).run(lambda: None)  # Growing would take longer than start_timeout.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first, second = sorted(pool.map(run_in_pool, "ab"))
    assert first[1] < second[0]


def test_tasks_that_cannot_reach_the_caller_meet_on_an_executor(
    spark, no_live_channel, monkeypatch
):
    class Closed(gathering.Meeting):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._listener.stop_listening()

    def meetings():
        commands = [
            " ".join(each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"])
        ]
        return [each for each in commands if "spark.meeting import main" in each]

    monkeypatch.setattr(gathering, "Meeting", Closed)
    weights, _ = MirroredStrategyRunner(2).run(train_on_rows, rows=numbered_rows(spark))
    np.testing.assert_allclose(weights, [2] * 25, atol=1e-5)
    failing = spark.range(4).selectExpr("raise_error('no rows') AS id")
    with pytest.raises(TrainingError, match="no rows"):
        MirroredStrategyRunner(2).run(train_on_rows, rows=failing)
    watching.wait_until(lambda: not meetings(), 10)


def test_a_timeout_shows_the_stacks_and_leaves_nothing(spark, tmp_path):
    with pytest.raises(RunTimeoutError, match="Stack of rank 0"):
        MirroredStrategyRunner(2, stall_timeout=1).run(
            lambda: watching.record_processes(tmp_path) and time.sleep(900)
        )
    watching.assert_nothing_is_left(tmp_path)


def test_slots_that_another_job_holds_are_named_at_the_start_timeout(spark, tmp_path):
    def hold(_):
        (tmp_path / "held").touch()
        while not (tmp_path / "free").exists():
            time.sleep(0.1)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(spark.sparkContext.parallelize([0], 1).foreach, hold)
        try:
            watching.wait_until((tmp_path / "held").exists)
            with pytest.raises(ConfigError, match=r"2 task slots at once.*start_timeout"):
                MirroredStrategyRunner(2, start_timeout=2).run(lambda: 1)
        finally:
            (tmp_path / "free").touch()


def test_more_slots_than_the_cluster_can_grow_to_are_refused_at_once(spark):
    with pytest.raises(ConfigError, match="can grow to only 2"):
        MirroredStrategyRunner(3).run(lambda: 1)


def test_another_version_on_the_executors_is_named(spark, monkeypatch):
    monkeypatch.setattr(spark_tf_runner, "__version__", "99.0")
    with pytest.raises(ConfigError, match=r"but the driver has 99\.0"):
        MirroredStrategyRunner(2).run(lambda: 1)


def test_a_lost_executor_is_named_and_sparks_retry_runs_nothing(spark, tmp_path):
    def train():
        note_the_call(tmp_path)
        record = watching.record_processes(tmp_path)
        get_context().barrier()
        if get_context().rank == 1:
            os.kill(record["executor"], signal.SIGKILL)
        time.sleep(900)

    with pytest.raises(TrainingError, match=r"Rank 1 on .* went away.*memoryOverhead"):
        MirroredStrategyRunner(2).run(train)
    assert calls(tmp_path) == ["0", "1"]
    watching.assert_nothing_is_left(tmp_path)


@pytest.mark.sweep
def test_the_executors_are_let_go_after_a_run(spark):
    MirroredStrategyRunner(2).run(lambda: None)
    assert executors(spark) == 2
    watching.wait_until(lambda: executors(spark) == 0, 30)


@pytest.mark.sweep
def test_a_cluster_that_adds_executors_for_half_of_the_tasks_still_grows_enough(clusters):
    ratio = {"spark.dynamicAllocation.executorAllocationRatio": "0.5"}
    spark = clusters.get(workers=2, conf={**DYNAMIC, **ratio})
    watching.wait_until(lambda: executors(spark) == 0)
    assert MirroredStrategyRunner(2).run(lambda: get_context().world_size) == 2


@pytest.mark.sweep
def test_a_run_with_a_profile_gets_executors_of_its_own(clusters):
    spark = clusters.get(workers=4, cores=2, conf={**DYNAMIC, "spark.executor.cores": "2"})
    runner = MirroredStrategyRunner(2, cpus_per_slot=2)
    assert runner.run(lambda: os.environ["OMP_NUM_THREADS"]) == "2"
    weights, _ = runner.run(train_on_rows, rows=numbered_rows(spark))
    np.testing.assert_allclose(weights, [2] * 25, atol=1e-5)


@pytest.mark.sweep
def test_no_room_for_a_profile_beside_the_inputs_executors_ends_at_the_start_timeout(clusters):
    spark = clusters.get(workers=2, cores=2, conf={**DYNAMIC, "spark.executor.cores": "2"})
    runner = MirroredStrategyRunner(2, cpus_per_slot=2, start_timeout=45)
    with pytest.raises(ConfigError, match=r"within 45 s.* needs executors beside the usual ones"):
        runner.run(train_on_rows, rows=numbered_rows(spark))
    assert runner.last_run.attempts  # The first wait for slots had succeeded.
