"""Summing gradients between hosts on a thread, while the step computes the next ones."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._collectives.mesh import Mesh

# Each sum takes its hops anew, so it should give every host at least so much to pass on.
_BYTES_FOR_A_HOST = 1 << 18


def _wake_promptly() -> None:
    """Under a worker's `SCHED_BATCH`, a thread whose bytes have come would wait for its turn."""
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has that policy.
        if os.sched_getscheduler(0) == os.SCHED_BATCH:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class BackgroundSums:
    """All ranks must begin the same sums in the same order.

    It has a mesh of its own, so that a small sum which the step waits for need not queue.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._tickets = mesh, itertools.count()
        self._thread = ThreadPoolExecutor(1, "spark-tf-runner-sums", _wake_promptly)
        self._under_way: dict[int, Future[Array]] = {}

    @property
    def least_bytes(self) -> int:
        """A smaller sum is not worth beginning by itself."""
        return _BYTES_FOR_A_HOST * len(self._mesh.route.hosts)

    @contextlib.contextmanager
    def used_by(self, what: str) -> Iterator[None]:
        with self._mesh.used_by(what):
            try:
                yield
            except BaseException:
                self._under_way.clear()
                raise

    def begin(self, array: Array) -> np.int64:
        """Return the ticket for which `finish` gives the sum."""
        ticket = next(self._tickets)
        # A sum that a failed step has left behind keeps to these links, and ends when they close.
        self._under_way[ticket] = self._thread.submit(self._mesh.route.all_reduce, array)
        return np.int64(ticket)

    def finish(self, ticket: Array) -> Array:
        return self._under_way.pop(int(ticket)).result()
