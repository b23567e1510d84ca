"""Each failure ends soon, names its cause and leaves nothing running."""

import concurrent.futures
import ctypes
import json
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from spark_tf_runner import (
    ConfigError,
    MirroredStrategyRunner,
    RunnerError,
    RunTimeoutError,
    TrainingError,
    get_context,
)
from spark_tf_runner._driver import controller
from tests import watching
from tests.keras import small_models


class OwnError(Exception):
    pass


def all_reduce():
    tf, _ = small_models.load()
    strategy = tf.distribute.get_strategy()
    return strategy.reduce("SUM", strategy.run(lambda: tf.ones(())), None)


def tensorflows_gather():
    tf, _ = small_models.load()
    strategy = tf.distribute.get_strategy()
    return strategy.gather(strategy.run(lambda: tf.ones(1)), 0)


def spark_all_gather():
    from pyspark import BarrierTaskContext

    BarrierTaskContext.get().allGather("")


def raise_own_error():
    raise OwnError("bad row")


def sleep_for_ever():
    time.sleep(900)


def fail(folder, fault, wait=all_reduce):
    """Rank 1 calls `fault`, while rank 0 waits for it in `wait`."""
    watching.record_processes(folder)
    get_context().report(before=1)
    get_context().barrier()
    if get_context().rank == 1:
        print("last words")
        time.sleep(0.3)
        fault()
    wait()


class FailedRun(NamedTuple):
    """A run of `fail`, for several tests to look at."""

    error: RunnerError
    runner: MirroredStrategyRunner
    folder: Path
    log: str


def run_until_it_fails(request, fault, wait=all_reduce, **options):
    """Runs `fail` on two workers. Spark is started only if they are not local."""
    if not options.get("local_mode"):
        request.getfixturevalue("spark")
    folder = request.getfixturevalue("tmp_path_factory").mktemp("failed")
    runner = MirroredStrategyRunner(2, **options)
    with watching.capturing() as shown, pytest.raises(RunnerError) as caught:
        runner.run(fail, folder=folder, fault=fault, wait=wait)
    return FailedRun(caught.value, runner, folder, shown.log)


@pytest.mark.matrix
@pytest.mark.starts_spark
class TestAnException:
    @pytest.fixture(
        scope="class",
        params=[
            pytest.param((all_reduce, False), id="Spark, peer in an all-reduce"),
            pytest.param((spark_all_gather, False), id="Spark, peer in Spark's allGather"),
            pytest.param((tensorflows_gather, True), id="local, peer in TensorFlow's gather"),
        ],
    )
    @classmethod
    def run(cls, request):
        wait, local = request.param
        return run_until_it_fails(request, raise_own_error, wait, local_mode=local, timeout=90)

    def test_is_named_with_its_rank_and_line(self, run):
        assert isinstance(run.error, TrainingError)
        assert re.match(r"Rank 1 on \S+ raised \S*OwnError: bad row", str(run.error))
        assert 'raise OwnError("bad row")' in str(run.error)

    def test_is_shown_without_the_errors_that_it_causes_on_the_peers(self, run):
        assert len(str(run.error).splitlines()) < 30

    def test_comes_with_its_rank_cause_and_last_output_as_attributes(self, run):
        error = run.error
        assert (error.rank, type(error.__cause__), error.log_tail) == (1, OwnError, "last words")

    def test_does_not_lose_what_was_reported_before(self, run):
        assert run.runner.last_run.history["before"] == [1]

    def test_leaves_nothing_behind_and_ends_no_executor(self, run):
        watching.assert_nothing_is_left(run.folder)
        executors = [each["executor"] for each in watching.recorded(run.folder)]
        assert all(watching.is_alive(pid) for pid in executors if pid is not None)


class Death(NamedTuple):
    fault: object
    exit_code: int
    words: str
    local: bool = False


DEATHS = {
    "exit, local": Death(lambda: os._exit(3), 3, "exited with code 3", local=True),
    "segfault, Spark": Death(lambda: ctypes.string_at(0), -11, "SIGSEGV"),
    "kill, Spark": Death(lambda: os.kill(os.getpid(), signal.SIGKILL), -9, "SIGKILL.*memory"),
}


@pytest.mark.starts_spark
class TestAWorkersDeath:
    @pytest.fixture(scope="class", params=DEATHS)
    @classmethod
    def death(cls, request):
        return DEATHS[request.param]

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, request, death):
        return run_until_it_fails(request, death.fault, local_mode=death.local, timeout=90)

    def test_is_named_with_its_rank_and_exit_code(self, run, death):
        assert isinstance(run.error, TrainingError)
        assert re.match(f"Rank 1 .*{death.words}", str(run.error))
        assert run.error.exit_code == death.exit_code

    def test_comes_with_its_last_output(self, run):
        assert "last words" in str(run.error)

    def test_leaves_nothing_behind(self, run):
        watching.assert_nothing_is_left(run.folder)


def assert_shows_each_ranks_stack(text):
    first, second = text.split("Stack of rank 1")
    assert "in all_reduce" in first
    assert "in sleep_for_ever" in second


class TestAStall:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, request):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(controller, "QUIET_WARNING", 1)
            return run_until_it_fails(request, sleep_for_ever, local_mode=True, stall_timeout=5)

    def test_is_warned_of_with_each_ranks_stack(self, run):
        assert_shows_each_ranks_stack(run.log)

    def test_ends_at_the_stall_timeout_with_each_ranks_stack(self, run):
        assert isinstance(run.error, RunTimeoutError)
        assert "stall_timeout" in str(run.error)
        assert_shows_each_ranks_stack(str(run.error))

    def test_leaves_nothing_behind(self, run):
        watching.assert_nothing_is_left(run.folder)


def test_a_stall_shows_the_line_that_holds_the_gil():
    def train():
        import re

        re.fullmatch("(a+)+b", "a" * 99)

    with pytest.raises(RunTimeoutError, match=r'(?s)in train\n +re.fullmatch\("\(a'):
        MirroredStrategyRunner(1, local_mode=True, stall_timeout=1).run(train)


def test_a_long_trace_and_slow_silent_steps_are_no_stall_so_only_the_timeout_ends_them():
    def slow_to_trace():
        until = time.monotonic() + 7
        while time.monotonic() < until:
            pass

    def train():
        tf, keras = small_models.load()
        tf.function(slow_to_trace, autograph=False)()
        slow = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: time.sleep(0.2)
        )
        small_models.dense().fit(
            *small_models.rows(9000), batch_size=2, verbose=0, callbacks=[slow]
        )

    with pytest.raises(RunTimeoutError, match=r"(?s)within its timeout.*Stack of rank 0"):
        MirroredStrategyRunner(2, local_mode=True, stall_timeout=4, timeout=26).run(train)


def test_a_rank_that_returns_while_another_waits_is_named():
    with pytest.raises(
        TrainingError, match="Rank 1 returned while rank 0 was waiting for it in all_gather"
    ):
        MirroredStrategyRunner(2, local_mode=True, timeout=90).run(
            lambda: get_context().rank or get_context().all_gather(1)
        )


def in_background(function):
    """Calls the function in a thread that cannot keep pytest from exiting, and gives a future."""
    future = concurrent.futures.Future()

    def call():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


@pytest.mark.parametrize("victim", ["supervisor", "executor", "job"])
def test_a_kill_from_outside_is_named_and_leaves_nothing_behind(spark, tmp_path, victim):
    def launch():
        spark.sparkContext.setJobGroup("mine", "")
        MirroredStrategyRunner(2).run(fail, folder=tmp_path, fault=sleep_for_ever)

    running = in_background(launch)
    rank_1 = watching.recorded(tmp_path, 2)[1]
    time.sleep(1.5)  # Spark ends the executor of a task that it kills inside allGather.
    if victim == "job":
        spark.sparkContext.cancelJobGroup("mine")
    else:
        psutil.Process(rank_1[victim]).kill()
    with pytest.raises(
        TrainingError, match="cancelled" if victim == "job" else "Rank 1 .* went away"
    ):
        running.result(30)
    watching.assert_nothing_is_left(tmp_path)


def test_ctrl_c_cancels_the_run_and_no_other_spark_job(spark, tmp_path):
    done = tmp_path / "done"

    def other_task(_):
        while not done.exists():
            time.sleep(0.1)
        return "finished"

    def interrupt():
        watching.recorded(tmp_path)
        os.kill(os.getpid(), signal.SIGINT)

    other = in_background(spark.sparkContext.parallelize([0], 1).map(other_task).collect)
    in_background(interrupt)
    with pytest.raises(KeyboardInterrupt):
        MirroredStrategyRunner(1).run(fail, folder=tmp_path, fault=None, wait=sleep_for_ever)
    done.touch()
    assert other.result(30) == ["finished"]
    watching.assert_nothing_is_left(tmp_path)


def test_a_taken_port_is_tried_again_without_using_up_a_restart(spark, tmp_path):
    def train():
        tf, _ = small_models.load()
        address = json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"][1]
        if get_context().rank == 1 and not (tmp_path / "taken").exists():
            (tmp_path / "taken").touch()
            sys.kept_open = socket.create_server(("", int(address.rpartition(":")[2])))
        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            return float(all_reduce()), get_context().attempt

    assert MirroredStrategyRunner(2, use_custom_strategy=True, timeout=90).run(train) == (2, 0)
    assert (tmp_path / "taken").exists()


def test_a_config_error_is_not_retried(spark):
    runner = MirroredStrategyRunner(1, max_restarts=2)
    with pytest.raises(ConfigError, match="report"):
        runner.run(lambda: get_context().report(text="a"))
    assert runner.last_run.attempts == 1


def test_a_storage_path_that_the_driver_cannot_write_is_refused(spark, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="driver cannot write to storage_path"):
        MirroredStrategyRunner(1, storage_path=tmp_path / "file" / "folder").run(lambda: 1)
