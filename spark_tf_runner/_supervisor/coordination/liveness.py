"""The clock by which the coordinator and the supervisors notice that one of them is gone."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from spark_tf_runner._protocol.failure import Cause, Failure

BEAT_SECONDS = 0.5
SILENCE_SECONDS = 30


def lost(rank: int, host: str, *, silent: bool) -> Failure:
    """The failure for a supervisor that has hung up, or has been silent for too long."""
    how = f"has not answered for {SILENCE_SECONDS} s" if silent else "went away"
    cure = "Check that host and the network to it."
    if not silent:
        cure = (
            "See that executor's log. If its container was killed for memory, raise "
            "spark.executor.memoryOverhead."
        )
    return Failure(Cause.LOST, f"Rank {rank} on {host} {how}. {cure}", rank)


class Ticker:
    """Calls `tick` at each beat, with the seconds that have passed since the last.

    Time that this process spent frozen is not counted, or it would blame its peers on waking.
    """

    def __init__(self, tick: Callable[[float], None]) -> None:
        self._stopped = threading.Event()
        threading.Thread(target=self._run, args=(tick,), daemon=True).start()

    def _run(self, tick: Callable[[float], None]) -> None:
        last = time.monotonic()
        while not self._stopped.wait(BEAT_SECONDS):
            now = time.monotonic()
            tick(min(now - last, 4 * BEAT_SECONDS))
            last = now

    def stop(self) -> None:
        self._stopped.set()
