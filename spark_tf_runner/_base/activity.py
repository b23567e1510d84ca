"""Telling a worker that makes progress from one that is stuck, for `stall_timeout`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

_BUSY = 0.1  # Share of a core. A worker that waits on its peers uses far less.


class Activity:
    """The training code notes its progress here, and another thread asks whether there was any."""

    def __init__(self) -> None:
        self._beats = self._beats_seen = self._compiling = 0
        self._clocks = (time.monotonic(), time.process_time())

    def beat(self) -> None:
        """Note that a step or the like has ended."""
        self._beats += 1

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Count the use of the CPU as progress inside the block, which has no steps to note."""
        self._compiling += 1
        try:
            yield
        finally:
            self._compiling -= 1
            self.beat()

    def moved(self) -> bool:
        """Return whether there was progress since the last call."""
        (wall, cpu), self._clocks = self._clocks, (time.monotonic(), time.process_time())
        busy = self._clocks[1] - cpu > _BUSY * (self._clocks[0] - wall)
        seen, self._beats_seen = self._beats_seen, self._beats
        return self._beats_seen != seen or (self._compiling > 0 and busy)
