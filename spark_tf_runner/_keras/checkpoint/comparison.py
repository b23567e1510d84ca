"""What becomes of a state that does not fit: a refusal, or a start from the beginning."""

from __future__ import annotations

from collections.abc import Mapping

from spark_tf_runner._base.saving import NewAttemptNeeded
from spark_tf_runner._keras.checkpoint.identity.row_sums import Data
from spark_tf_runner._keras.checkpoint.state_file import StateFile
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import events
from spark_tf_runner.errors import ConfigError


class StartsOver(Exception):
    """The state has been set aside, and nothing of it has been used. So the call can begin anew."""


class Comparison:
    """All ranks must make the same calls. A reason counts if any rank has one.

    Attributes:
        is_own: Whether an earlier attempt of this very run wrote the state.
        is_in_use: Whether the comparison has gone so far that this process cannot begin anew.
    """

    def __init__(
        self,
        worker: WorkerState,
        file: StateFile,
        saved: Mapping[str, object],
        peers: PeerGroup,
        what: str,
    ) -> None:
        self._worker, self._file, self._peers, self._what = worker, file, peers, what
        self._claim = str(saved["claim"])
        self.is_own, self.is_in_use = self._claim == worker.saving.claim, False
        worker.saving.has_trained |= self.is_own
        if worker.verify != "off":
            worker.findings.checked("the stored state against this program")

    def _agreed(self, reason: str) -> str:
        return next(filter(None, self._peers.all_gather(reason, self._what)), "")

    def _refusal(self, reason: str, more: str = "") -> ConfigError:
        assert self._worker.storage is not None
        folder, name = self._worker.storage.folder, self._worker.storage.run_id
        return ConfigError(
            f"{self._what} cannot go on from the state of the run {name!r}, because {reason}. The "
            "state is left as it is. Run the program as it was, with the same models in the same "
            f"order. To start afresh, choose another name or remove {folder}.{more}"
        )

    def differs(self, reason: str) -> None:
        """The program or its data is another. Once this run has trained, that is to be expected."""
        if reason := self._agreed(reason) * (self._worker.verify != "off"):
            if not self._worker.saving.has_trained:
                raise self._refusal(reason, ' With verify="off" it goes on regardless.')
            self._start_over(reason)

    def does_not_fit(self, reason: str) -> None:
        """The state cannot even be put into this program's variables."""
        if reason := self._agreed(reason):
            if not self._worker.saving.has_trained:
                raise self._refusal(reason)
            self._start_over(reason)

    def cannot_go_on(self, reason: str) -> None:
        """Going on would give another model, though the program may be unchanged."""
        if not (reason := self._agreed(reason)):
            return
        if self._worker.verify != "off":
            self._start_over(reason)
        if self._worker.leads():
            self._worker.warn_once(
                f'With verify="off", {self._what} goes on although {reason}. It will not end as '
                "an unbroken run would."
            )

    def of_rows(self, saved: Data, now: Data) -> None:
        for key in sorted(saved.keys() & now.keys()):
            name, was, has = key.partition(" ")[2], saved[key], now[key]
            if was[1] != has[1]:
                self.differs(f"the batch size was {was[1]:,} and is now {has[1]:,}")
            elif was[0] != has[0]:
                self.differs(f"{name} had {was[0]:,} rows, and there are now {has[0]:,}")
            elif was[2] != has[2]:
                self.differs(f"the rows of {name} are not those from before")
            elif was[3] != has[3]:
                self.cannot_go_on(f"the rows of {name} are in another order than before")

    def leaves_out(self, what: str) -> None:
        if not self.is_own and self._worker.verify != "off":
            self._worker.findings.left_out(what)

    def _start_over(self, reason: str) -> None:
        text = f"{self._what} starts again from its beginning, because {reason}."
        if self._peers.rank == 0:
            self._file.set_aside(self._claim)
        self._peers.all_gather(None, self._what)
        if self.is_in_use:
            raise NewAttemptNeeded(text)
        if self._peers.rank == 0:
            self._worker.emit(events.Warned(text))
        raise StartsOver
