"""Two live runs cannot share a name, and a dead one does not keep it."""

import concurrent.futures
import os
import pathlib
import socket
import subprocess
import time

import pytest
from pyarrow.fs import LocalFileSystem

from spark_tf_runner import ConfigError, MirroredStrategyRunner
from spark_tf_runner._storage import claims
from spark_tf_runner._storage.file_systems import ArrowFileSystem
from spark_tf_runner._storage.opening import Root
from spark_tf_runner._storage.run_storage import RunStorage
from tests import watching

pytestmark = pytest.mark.fast


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(claims, "DEAD_SECONDS", 1)
    monkeypatch.setattr(claims, "ENDED_SECONDS", 0.2)
    return RunStorage(str(tmp_path), "run")


def test_a_live_run_keeps_its_name(storage):
    first = claims.Claim(storage, "b")
    for token in "ac":
        with pytest.raises(ConfigError, match="A run named 'run' is running"):
            claims.Claim(storage, token)
    assert {name.partition(".")[0] for name in storage.names()} == {"b"}
    first.release(keep_state=True)
    assert os.listdir(storage.root) == []


def test_of_runs_that_start_together_exactly_one_gets_the_name(storage):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(claims.Claim, storage, token) for token in "abcd"]
    (winner,) = [each.result() for each in tries if each.exception() is None]
    winner.release(keep_state=False)


def test_a_dead_runs_name_is_taken_over_and_its_workers_stop_writing(storage):
    storage.put("dead.running", b"holding 7\n")
    claims.require(storage, "dead")
    claim = claims.Claim(storage, "new")
    with pytest.raises(claims.TakenOverError):
        claims.require(storage, "dead")
    claim.release(keep_state=False)


def test_a_driver_that_wakes_up_leaves_its_successors_state_alone(storage):
    sleeper = claims.Claim(storage, "old")
    sleeper._ended.set()
    successor = claims.Claim(storage, "new")
    storage.put("fit.zip", b"state")
    sleeper.release(keep_state=False)
    assert {name.partition(".")[0] for name in storage.names()} == {"fit", "new"}
    successor.release(keep_state=False)


def test_a_run_that_starts_as_another_ends_gets_the_name(storage):
    first = claims.Claim(storage, "a")
    first._ended.set()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        second = pool.submit(claims.Claim, storage, "b")
        watching.wait_until(lambda: any("waiting" in name for name in storage.names()))
        first.release(keep_state=False)
    claims.require(storage, "b")
    second.result().release(keep_state=False)


class Limited(ArrowFileSystem):
    """A stand-in with the documented limits of Google Cloud Storage, and of a mount of it.

    An object takes one write a second. What another host has changed shows only after `stale`
    seconds, which stand for the mount's minute.
    """

    def __init__(self, written, stale=0.0):
        super().__init__(LocalFileSystem())
        self.written, self.stale, self.listed = written, stale, (0.0, [])

    def create(self, path):
        before, self.written[path] = self.written.get(path), time.monotonic()
        if before is not None and self.written[path] < before + 1:
            self.written["refused"] = path
            raise OSError("429: The object exceeded the rate limit for mutation operations.")
        return super().create(path)

    def names(self, folder):
        if time.monotonic() > self.listed[0] + self.stale:
            self.listed = (time.monotonic(), super().names(folder))
        return self.listed[1]

    def remove(self, path):
        pathlib.Path(path).unlink(missing_ok=True)


@pytest.mark.parametrize("stale", [0, 0.6])
def test_a_claim_holds_on_a_bucket_and_on_a_mount_that_caches(storage, stale):
    written, ours, theirs = {}, storage, RunStorage(storage.root, "run")
    ours._opened = Root(Limited(written), storage.root)
    theirs._opened = Root(Limited(written, stale), storage.root)
    first = claims.Claim(ours, "b")
    with pytest.raises(ConfigError, match="is running"):
        claims.Claim(theirs, "a")
    claims.require(ours, "b")
    first.release(keep_state=False)
    assert "refused" not in written


def test_the_wait_is_short_only_for_a_driver_that_is_known_to_have_ended():
    with subprocess.Popen(["true"]) as ended:
        pass
    zombie = subprocess.Popen(["true"])
    os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
    here, now = socket.gethostname(), int(time.time())
    waits = [
        claims._patience(claim.encode(), {f"a.7.{last}.holding.beat"})
        for claim, last in [
            (f"{here} {ended.pid}", now),
            (f"{here} {zombie.pid}", now),
            ("elsewhere 1", now - 3600),
            (f"{here} {os.getpid()}", now),
            (f"elsewhere {ended.pid}", now - 120),
            ("holding 7", now),
        ]
    ]
    zombie.wait()
    assert waits == [4, 4, 4, 90, 90, 90]


def test_a_failed_run_leaves_only_whole_state(storage, tmp_path):
    claim, whole = claims.Claim(storage, "a"), ["a.3.zip", "a.3.zip.done", "b.zip"]
    for name in [*whole, "a.4.zip", "b.1.zip", "b.zip.partial", "a.1.probe"]:
        storage.put(name, b"\n")
    assert claim.release(keep_state=True)
    assert (sorted(storage.names()), os.listdir(tmp_path)) == (whole, ["spark-tf-runner-run"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "a"}, "keeps its state in storage_path"),
        ({"name": "../a", "storage_path": "."}, "part of a folder's name"),
        ({"name": "", "storage_path": "."}, "part of a folder's name"),
        ({"save_every": 0}, "save_every must be"),
        ({"min_slots": 3}, "min_slots is 3, above num_slots=2"),
        ({"min_slots": 0}, "min_slots must be"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        MirroredStrategyRunner(2, **options)
