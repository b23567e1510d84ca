"""One file of resume state: reading it for all ranks, and writing it beside the training."""

from __future__ import annotations

import shutil
import threading
import zlib
from collections.abc import Mapping
from typing import Any

from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import events
from spark_tf_runner._storage import claims, snapshot
from spark_tf_runner._storage.streams import StorageError
from spark_tf_runner.context import get_context
from spark_tf_runner.errors import ConfigError

# Less than this goes to a folder at once: a thread would only take turns with the training.
_SMALL_BYTES = 1 << 20
_SET_ASIDE = "set_aside"  # The only key of a file whose state is in another. It has that name.


class StateFile:
    """Rank 0 of `peers` reads and writes it. Of the states that wait, only the newest is kept."""

    def __init__(self, worker: WorkerState, stem: str, peers: PeerGroup, what: str) -> None:
        assert worker.storage is not None
        self._worker, self._storage, self._peers, self._what = worker, worker.storage, peers, what
        # Ranks that each train a model of their own each keep its state.
        self._name = f"{stem}-rank-{get_context().rank - peers.rank}.zip"
        self._changed = threading.Condition()
        self._waiting: Mapping[str, object] | None = None
        self._is_writing = self._is_superseded = False

    def load(self) -> dict[str, Any] | None:
        """The saved state, if there is one. All ranks must call it."""
        return self._peers.broadcast(None if self._peers.rank else self._read(), self._what)

    def _read(self) -> dict[str, Any] | None:
        storage = self._storage
        try:
            if not storage.has(self._name):
                return None
            with storage.read(self._name) as file, self._worker.activity.compiling():
                state = snapshot.read(file, storage.run_id)
            return None if _SET_ASIDE in state else state
        except snapshot.UnusableError as error:
            if self._worker.saving.is_named:
                raise ConfigError(
                    f"{self._what} cannot go on from {self._name} in {storage.folder}, as {error}. "
                    "It is left as it is. To start afresh, choose another name or remove that."
                ) from None
            self._worker.warn_once(
                f"{self._what} starts afresh: {self._name} is of no use, as {error}."
            )
            return None
        except StorageError as error:
            # Starting afresh would overwrite state that may be whole.
            raise StorageError(
                f"{self._what} cannot read its resume state in {storage.folder}: {error}. Check "
                "that the workers reach storage_path, and may list and read its files."
            ) from None

    def set_aside(self, claim: str) -> None:
        """On rank 0: keep the file under a name of the run that wrote it, and start without one."""
        storage = self._storage
        name = f"set-aside-{zlib.crc32(claim.encode()):08x}-{self._name}"
        with storage.refusing(self._what), self._worker.activity.compiling():
            claims.require(storage, self._worker.saving.claim)
            with storage.read(self._name) as old, storage.write(name) as copy:
                shutil.copyfileobj(old, copy)
            with storage.write(self._name) as file:
                snapshot.write(file, storage.run_id, {_SET_ASIDE: name})

    def save(self, state: Mapping[str, object]) -> None:
        """On rank 0. Nothing may change the state afterwards. A failure to write is a warning."""
        if self._is_superseded:
            raise ConfigError(
                f"Another run has taken over the name {self._storage.run_id!r}, because this run's "
                "driver had stopped answering. Let that run go on, or give this one another name."
            )
        with self._changed:
            self._waiting = {**state, "claim": self._worker.saving.claim}
            if self._is_writing:
                return
            self._is_writing = True
            self._worker.saving.note_writing(True)
        if self._storage.is_local and snapshot.array_bytes(state) < _SMALL_BYTES:
            self._write_all()
        else:
            threading.Thread(target=self._write_all, name="spark-tf-runner-state").start()

    def wait(self) -> None:
        """Until all that was saved has been written."""
        with self._changed:
            while self._is_writing:
                self._changed.wait()

    def _write_all(self) -> None:
        try:
            while True:
                with self._changed:
                    state, self._waiting = self._waiting, None
                    if state is None:
                        self._end_writing()
                        return
                self._write(state)
        except BaseException:  # Such as Ctrl-C.
            with self._changed:
                self._end_writing()
            raise

    def _end_writing(self) -> None:
        self._is_writing = False
        self._worker.saving.note_writing(False)
        self._changed.notify_all()

    def _write(self, state: Mapping[str, object]) -> None:
        storage, worker = self._storage, self._worker
        try:
            claims.require(storage, worker.saving.claim)
            with storage.write(self._name) as file:
                snapshot.write(file, storage.run_id, state, worker.activity.beat)
        except claims.TakenOverError:
            self._is_superseded = True
        except Exception as error:
            why = getattr(error, "strerror", None) or error
            worker.warn_once(
                f"Cannot write resume state to {storage.root}: {why}. "
                "Training goes on, but a restart would go back to the last state that was written."
            )
        else:
            if worker.saving.is_elastic and not state["finished"]:
                worker.emit(events.Saved())
