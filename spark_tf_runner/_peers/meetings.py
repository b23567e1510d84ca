"""Finding out whether all ranks make a call that some of them may leave out, such as `adapt`.

All ranks pass the same collectives in the same order. So a rank that has gone on to the next one
is not going to make the call, while one that is busy is waited for. A rank that stays idle waits
for something that cannot be seen here, such as a file from the caller, and counts as absent too.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable

from spark_tf_runner._peers.requests import Requests, UnreachableError

# How far a rank has come: the calls that it has made with all others, the steps that it has begun
# since the last of those, and the meetings that it has asked for since then.
_Position = tuple[int, int, int]
_HAS_COME, _VERDICT = "waiting for the other ranks", "waiting for rank 0"
_IDLE_SECONDS, _IDLE_SHARE = 30, 0.03  # So long with less than this share of a core is idle.


class Meetings:
    def __init__(self, requests: Requests, rank: int, size: int) -> None:
        self._requests, self._rank, self._size = requests, rank, size
        self._changed = threading.Condition()
        self._position: _Position = (0, 0, 0)
        self._waiting: tuple[_Position, object] | None = None
        self._last_met: _Position | None = None
        self._missed: _Position | None = None  # Where rank 0 has let another rank go on alone.
        requests.answer(_HAS_COME, self._has_come)
        requests.answer(_VERDICT, self._verdict)

    def _move_to(self, position: _Position) -> None:
        with self._changed:
            self._position, self._waiting = position, None
            self._changed.notify_all()

    @property
    def calls(self) -> int:
        """The ranks take rank 0's count, since one may have made a call that failed on it alone."""
        return self._position[0]

    @calls.setter
    def calls(self, count: int) -> None:
        if count != self._position[0]:
            self._move_to((count, 0, 0))

    def note_call(self) -> None:
        self._move_to((self._position[0] + 1, 0, 0))

    def note_step(self) -> None:
        """Steps count only until the next call, since an error may let one rank skip a step."""
        self._move_to((self._position[0], self._position[1] + 1, 0))

    def note_end(self) -> None:
        self._move_to((sys.maxsize, 0, 0))

    def all_come_to(self, call: object) -> bool:
        """Wait until it is known whether all ranks make this call here. All that do, agree."""
        with self._changed:
            at = self._position
            self._waiting = (at, call)
            self._changed.notify_all()
        ask, met = self._requests.ask, False
        if self._rank:
            with contextlib.suppress(UnreachableError):
                met = ask(0, _VERDICT, at)
        elif at != self._missed:
            with contextlib.suppress(UnreachableError):
                met = all(ask(rank, _HAS_COME, at, call) for rank in range(1, self._size))
            self._last_met = at if met else self._last_met
        self._move_to((at[0], at[1], at[2] + 1))
        return met

    def _wait_while_busy(self, at: _Position, is_known: Callable[[], bool]) -> None:
        used = time.process_time()
        while not self._changed.wait_for(is_known, _IDLE_SECONDS):
            before, used = used, time.process_time()
            is_here = self._waiting is not None and self._waiting[0] == at
            if not is_here and used - before < _IDLE_SHARE * _IDLE_SECONDS:
                self._missed = at
                return

    def _has_come(self, at: _Position, call: object) -> bool:
        with self._changed:
            self._wait_while_busy(
                at,
                lambda: self._position > at or (self._position == at and self._waiting is not None),
            )
            return self._waiting == (at, call)

    def _verdict(self, at: _Position) -> bool:
        with self._changed:
            self._wait_while_busy(at, lambda: self._position > at)
            return self._last_met == at
