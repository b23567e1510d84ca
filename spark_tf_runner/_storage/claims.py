"""Holding a run's name, so that two live runs never share a folder of state.

Each driver writes a file `<token>.running` in the run's folder, and then an almost empty file of a
new name every second, which is its beat. A newcomer first writes its own and then watches the
others. So of two that come together, at least one sees the other. A driver whose beats stay the
same is dead.

No file is written twice, because Google Cloud Storage allows one write a second to an object, and
because a mounted bucket shows a changed file only after a minute.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from spark_tf_runner._base.log import log
from spark_tf_runner._storage.run_storage import RunStorage
from spark_tf_runner._storage.streams import StorageError
from spark_tf_runner.errors import ConfigError, RunnerError

BEAT_SECONDS = 1.0
# A mount may show a list of files that is a minute old, and a bucket's client repeats a request for
# half a minute. So a driver is watched for long, unless something else says that it has ended.
DEAD_SECONDS, ENDED_SECONDS = 90.0, 4.0
_CLOCKS_DIFFER = 300.0  # The most seconds by which another host's clock is expected to be behind.
_TRIES = 3
_CLAIM, _BEAT = ".running", ".beat"
_WAITING, _HOLDING = "waiting", "holding"


class TakenOverError(RunnerError):
    """Another driver took this one for dead."""


def _tokens(storage: RunStorage) -> list[str]:
    return [name.removesuffix(_CLAIM) for name in storage.names() if name.endswith(_CLAIM)]


def _beats(names: Sequence[str], token: str) -> set[str]:
    """Each is named `<token>.<number>.<time>.<status>.beat`."""
    return {each for each in names if each.startswith(f"{token}.") and each.endswith(_BEAT)}


def require(storage: RunStorage, token: str) -> None:
    """Raise TakenOverError or StorageError unless this token still holds the name."""
    if token not in (tokens := _tokens(storage)):
        raise TakenOverError if tokens else StorageError("the run's folder has been removed")


def verify(storage: RunStorage, token: str, rank: int, *, is_restart: bool = False) -> None:
    """Raise a ConfigError unless this worker sees the driver's file and can write too."""
    with storage.refusing(f"Rank {rank}"):
        if token not in _tokens(storage) and token not in _tokens(storage):
            raise ConfigError(
                f"Rank {rank} does not see the driver's files in storage_path {storage.root!r}. "
                "Choose a folder that all hosts share, such as an NFS mount or a bucket."
            )
        if not is_restart:  # A disk that has filled since must not end the training.
            storage.put(probe := f"{token}.{rank}.probe", b"\n")
            storage.remove(probe)


def _has_ended_here(claim: bytes) -> bool:
    """Whether the claim is of a process of this host that no longer exists."""
    host, _, pid = claim.decode(errors="replace").strip().partition(" ")
    if host != socket.gethostname() or not pid.isdecimal():
        return False
    try:
        os.getpgid(int(pid))
        # A process that has been killed stays as a zombie until its parent asks for its status.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)


def _patience(claim: bytes, beats: set[str]) -> float:
    """For how many seconds a driver's beats must stay the same before it counts as dead."""
    times = (each.split(".")[2] for each in beats if each.count(".") == 4)
    age = time.time() - max(map(int, filter(str.isdecimal, times)), default=time.time())
    has_ended = _has_ended_here(claim) or age > _CLOCKS_DIFFER + DEAD_SECONDS
    return ENDED_SECONDS if has_ended else DEAD_SECONDS


class Claim:
    """A driver's hold on a name. The constructor raises ConfigError if it cannot be had."""

    def __init__(self, storage: RunStorage, token: str) -> None:
        self._storage, self._token = storage, token
        self._numbers, self._ended = itertools.count(), threading.Event()
        with storage.refusing("The driver"):
            try:
                for _ in range(_TRIES):  # A run that ends meanwhile removes the whole folder.
                    storage.put(token + _CLAIM, f"{socket.gethostname()} {os.getpid()}\n".encode())
                    self._wait_for_the_others()
                    if token in _tokens(storage):
                        break
                self._beat(_HOLDING)
            except BaseException:
                self._remove(token)
                raise
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)
        self._thread.start()

    def _beat(self, status: str) -> None:
        earlier = _beats(self._storage.names(), self._token)
        name = f"{self._token}.{next(self._numbers)}.{int(time.time())}.{status}{_BEAT}"
        self._storage.put(name, b"\n")
        for each in earlier:
            self._storage.remove(each)

    def _remove(self, token: str) -> None:
        for name in (*_beats(self._storage.names(), token), token + _CLAIM):
            self._storage.remove(name)

    def _wait_for_the_others(self) -> None:
        storage, began, has_told = self._storage, time.monotonic(), False
        seen: dict[str, tuple[set[str], float]] = {}
        while others := [each for each in _tokens(storage) if each != self._token]:
            self._beat(_WAITING)
            for token in others:
                beats, now = _beats(storage.names(), token), time.monotonic()
                before, since = seen.setdefault(token, (beats, now))
                if beats - before:
                    seen[token] = (beats, now)
                    if any(x.endswith(_HOLDING + _BEAT) for x in beats) or token < self._token:
                        raise ConfigError(
                            f"A run named {storage.run_id!r} is running with the same "
                            "storage_path. Wait for it to end, or give this one another name."
                        )
                elif now > since + _patience(storage.get(token + _CLAIM), beats):
                    self._remove(token)
            if not has_told and time.monotonic() > began + 2 * ENDED_SECONDS:
                has_told = True
                log.info(
                    "Another run has used the name %r. It is free once that is silent for %g s.",
                    *(storage.run_id, DEAD_SECONDS),
                )
            time.sleep(BEAT_SECONDS / 2)

    def _is_taken_over(self) -> bool:
        return self._token not in (tokens := _tokens(self._storage)) and bool(tokens)

    def _keep_beating(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            with contextlib.suppress(StorageError):  # The next beat may work.
                if self._is_taken_over():
                    return
                self._beat(_HOLDING)

    def release(self, *, keep_state: bool) -> bool:
        """Give the name up, and leave only whole state or nothing. Returns whether any is left."""
        self._ended.set()
        self._thread.join()
        if self._is_taken_over():
            return False  # The folder is another run's now.
        has_state = keep_state and self._storage.keep_only_whole_files(
            lambda name: name.endswith((_CLAIM, _BEAT))
        )
        if has_state:
            self._remove(self._token)
        else:
            self._storage.remove_folder()
        return has_state
