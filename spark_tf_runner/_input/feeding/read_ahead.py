"""Preparing the next batch in a thread while the step runs."""

from __future__ import annotations

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import TypeVar

_Result = TypeVar("_Result")

# Handing a quicker job to a thread costs the step more than running it does.
SLOW_SECONDS = 0.0005
_SLOW_IN_A_ROW = 2
THREAD_NAME = "spark-tf-runner-input"


class Background:
    """Runs one job at a time: in a thread once they have proved slow, and until then on demand."""

    def __init__(self, *, at_once: bool = False) -> None:
        """With `at_once`, all jobs go to the thread."""
        self._pool = futures.ThreadPoolExecutor(1, THREAD_NAME)
        self._latest: futures.Future[object] | None = None
        self._slow = _SLOW_IN_A_ROW if at_once else 0

    def start(self, job: Callable[[], _Result]) -> Callable[[], _Result]:
        """A function that returns the job's result or raises its error."""
        if self._slow >= _SLOW_IN_A_ROW:
            future = self._latest = self._pool.submit(job)
            return future.result  # type: ignore[return-value]

        def timed() -> _Result:
            began = time.perf_counter()
            result = job()
            self._slow = self._slow + 1 if time.perf_counter() - began > SLOW_SECONDS else 0
            return result

        return timed

    def results(self, jobs: Iterable[Callable[[], _Result]]) -> Iterator[_Result]:
        """Each job's result. The jobs are drawn in the caller's thread, one ahead of its use."""
        return started_ahead(map(self.start, jobs), 1)

    def items(self, stream: Iterator[_Result]) -> Iterator[_Result]:
        """The stream's items, each drawn while the one before is in use."""
        with contextlib.suppress(StopIteration):
            yield next(stream)
            upcoming = self.start(stream.__next__)
            while True:
                item, upcoming = upcoming(), self.start(stream.__next__)
                yield item

    def settle(self) -> None:
        """Wait for a job that is under way, and whose result is no longer wanted."""
        if self._latest is not None:
            futures.wait([self._latest])

    def close(self, *, wait: bool) -> None:
        self._pool.shutdown(wait, cancel_futures=True)


def started_ahead(started: Iterator[Callable[[], _Result]], depth: int) -> Iterator[_Result]:
    """The results of jobs that start as they are drawn, with `depth` more under way meanwhile.

    Nothing is under way while the first result is in use. That is when the model is built, traced
    and checked, all of which use the global random generators.
    """
    for first in itertools.islice(started, 1):
        yield first()
    pending = collections.deque(itertools.islice(started, depth))
    while job := pending.popleft() if pending else next(started, None):
        result = job()
        pending.extend(itertools.islice(started, depth - len(pending)))
        yield result
