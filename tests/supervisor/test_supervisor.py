"""Whole local runs with the stand-in worker: real supervisors, coordinator and driver."""

import os
import pickle
import re
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from spark_tf_runner import (
    ConfigError,
    MirroredStrategyRunner,
    ParameterServerRunner,
    RunTimeoutError,
    TrainingError,
    get_context,
)
from spark_tf_runner._launch.local import LocalLauncher
from spark_tf_runner._protocol import messages
from spark_tf_runner._protocol.failure import Cause, Failure
from spark_tf_runner._supervisor import supervisor
from tests import stand_in_worker, watching

pytestmark = [pytest.mark.fast, pytest.mark.usefixtures("stand_in")]


def two_workers(**options):
    return MirroredStrategyRunner(2, local_mode=True, use_gpu=False, **{"timeout": 60, **options})


def on_rank_1(action):
    """A function in which rank 1 does this while rank 0 waits."""
    return lambda: action() if get_context().rank == 1 else time.sleep(60)


def test_the_run_returns_the_result_of_rank_0():
    assert two_workers().run(lambda base: base + get_context().rank, base=7) == 7


def test_a_death_under_sparks_limit_on_memory_names_that_setting():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1 << 40, before[1]))
    try:
        with pytest.raises(TrainingError, match=r"1048576 MiB.*executor\.pyspark\.memory"):
            two_workers().run(on_rank_1(os.abort))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_a_result_larger_than_a_frame_arrives_on_the_live_channel():
    assert two_workers().run(lambda: bytes(range(256)) * 40_000) == bytes(range(256)) * 40_000


def test_a_large_result_returns_with_the_task_if_there_is_no_live_channel(no_live_channel):
    assert two_workers().run(lambda: bytes(range(256)) * 40_000) == bytes(range(256)) * 40_000


def test_a_result_with_no_way_back_is_kept(no_live_channel, monkeypatch):
    monkeypatch.setattr(LocalLauncher, "result_limit", 1000)
    with pytest.raises(ConfigError, match="no storage_path is set") as caught:
        two_workers().run(lambda: bytes(2000))
    kept = Path(re.search(r" in (\S+); open it", str(caught.value))[1])
    assert pickle.loads(kept.read_bytes()) == bytes(2000)
    shutil.rmtree(kept.parent)


def test_an_exception_on_one_rank_ends_the_run_as_its_cause():
    with pytest.raises(TrainingError, match=r"Rank 1 on \S+ raised ZeroDivisionError") as caught:
        two_workers().run(on_rank_1(lambda: 1 / 0))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_killed_worker_is_reported_with_its_signal_and_last_output():
    def die():
        print("about to go")
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(TrainingError, match=r"(?s)killed by SIGTERM.*about to go") as caught:
        two_workers().run(on_rank_1(die))
    assert (caught.value.rank, caught.value.exit_code) == (1, -signal.SIGTERM)


def test_a_death_is_the_cause_though_its_peers_broken_connection_was_heard_first():
    def train():
        if get_context().rank == 0:
            broken = Failure(Cause.RAISED, "Socket closed", 0, collateral=True)
            stand_in_worker.send(messages.Failed(broken))
            time.sleep(60)
        time.sleep(0.2)
        os._exit(3)

    with pytest.raises(TrainingError, match=r"Rank 1 on \S+ exited with code 3"):
        two_workers().run(train)


def test_a_failed_run_leaves_no_process_or_folder(tmp_path):
    def train():
        watching.record_processes(tmp_path)
        watching.recorded(tmp_path, at_least=2)
        on_rank_1(sys.exit)()

    with pytest.raises(TrainingError, match=r"called sys\.exit"):
        two_workers().run(train)
    watching.assert_nothing_is_left(tmp_path)


def test_a_failed_attempt_is_followed_by_another():
    runner = two_workers(max_restarts=1)
    assert runner.run(lambda: 10 // get_context().attempt) == 10
    assert runner.last_run.attempts == 2


def test_a_taken_port_is_retried_without_using_up_a_restart(tmp_path):
    def train():
        if get_context().rank == 0 and not (tmp_path / "taken").exists():
            (tmp_path / "taken").touch()
            stand_in_worker.send(messages.Failed(Failure(Cause.PORT_TAKEN, "Taken.", 0)))
            time.sleep(60)
        return get_context().attempt

    assert two_workers().run(train) == 0


def test_a_stall_shows_where_each_rank_stands():
    def dawdle():
        time.sleep(60)

    with pytest.raises(RunTimeoutError, match=r"(?s)Stack of rank 0 on \S+, rank 1.*in dawdle"):
        two_workers(stall_timeout=0.1).run(dawdle)


def test_a_worker_that_does_not_connect_in_time_is_named():
    def connect():
        stand_in_worker.send(messages.Connecting())
        time.sleep(60)

    with pytest.raises(RunTimeoutError, match=r"Rank 1 on \S+ did not connect to its peers"):
        two_workers(start_timeout=1).run(on_rank_1(connect))


def test_a_worker_that_never_finishes_its_import_is_named(monkeypatch):
    monkeypatch.setattr(supervisor, "_IMPORT_SECONDS", 1)
    runner = MirroredStrategyRunner(
        1, local_mode=True, start_timeout=1, env={"HANG_IN_IMPORT": "0"}
    )
    with pytest.raises(RunTimeoutError, match=r"Rank 0 on \S+ did not import TensorFlow"):
        runner.run(print)


def test_ranks_with_different_versions_of_keras_do_not_start():
    with pytest.raises(ConfigError, match=r"Rank 0 .* has Keras 3 .* but rank 1 .* has 4 "):
        two_workers(env={"KERAS_OF_RANK_1": "4"}).run(print)


def test_a_dead_worker_of_a_parameter_server_run_is_replaced(tmp_path):
    def every_rank():  # The stand-in runs it on the servers too.
        if get_context().role == "worker":
            if not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            (tmp_path / "replaced").touch()
        return watching.wait_until((tmp_path / "replaced").exists, 20)

    runner = ParameterServerRunner(1, local_mode=True, use_gpu=False)
    assert runner.run(every_rank)
    assert runner.last_run.warnings[0].startswith("Rank 1: Starting again: it exited with code 1")
