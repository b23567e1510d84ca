"""Three ways to turn what rank 0 has read for a step into each rank's part of the batch.

What rank 0 reads is the step's *recipe*: the batch itself, or something cheap from which any rank
can make it, such as the positions of its rows, the names of its files, or its index.
"""

from __future__ import annotations

import abc
import collections
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, NamedTuple, TypeAlias, cast

from spark_tf_runner._base.slots import spread
from spark_tf_runner._input.batching import batches
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.feeding.handover import Handover
from spark_tf_runner._input.feeding.read_ahead import THREAD_NAME, Background
from spark_tf_runner._strategy.replica_set import ReplicaSet

# It turns a recipe into a batch of NumPy arrays.
Make: TypeAlias = Callable[[BatchData], BatchData]


class RankPart(NamedTuple):
    """A rank's part of a `Batch`. A batch without rows has a total of 0."""

    pieces: list[BatchData]
    shares: list[int]
    total: int
    uncut: bool


def rank_parts(batch: BatchData, replicas: ReplicaSet) -> list[RankPart]:
    """The global batch, cut into a part for each rank."""
    axes = batches.first_axes(batch)
    if uncut := len(set(axes)) > 1:
        total = max(axes)
        sizes, pieces = [total, *[0] * (replicas.count - 1)], [batch] * replicas.count
    elif total := axes[0] if axes else batches.count(batch):
        sizes = spread(total, replicas.count)
        pieces = batches.cut(batch, sizes)
    else:
        sizes, pieces = [], []
    ranks = map(replicas.numbers_of, range(replicas.peers.size))
    return [RankPart(pieces[own], sizes, total, uncut) for own in ranks]


class Dealer(abc.ABC):
    """Rank 0 calls `tasks` for each step, and then every rank calls `start` with its own task."""

    depth = 0  # How many steps ahead of their use the tasks are started.

    @abc.abstractmethod
    def tasks(self, recipe: BatchData) -> Sequence[object]:
        """What to send to each rank."""

    @abc.abstractmethod
    def start(self, task: Any) -> Callable[[], RankPart]:
        """A function that returns this rank's part, once it is ready."""

    def settle(self) -> None:  # noqa: B027
        """Wait for the tasks that have been started, and whose parts are no longer wanted."""

    def close(self, *, failed: bool) -> None:  # noqa: B027
        """End its threads and connections."""


class WholeDealer(Dealer):
    """Rank 0 makes the whole batch, and sends the finished pieces."""

    def __init__(self, replicas: ReplicaSet, make: Make | None = None) -> None:
        self._replicas, self._make = replicas, make

    def tasks(self, recipe: BatchData) -> Sequence[object]:
        return rank_parts(self._make(recipe) if self._make else recipe, self._replicas)

    def start(self, task: RankPart) -> Callable[[], RankPart]:
        return lambda: task


class RowDealer(Dealer):
    """Rank 0 cuts the recipe, and each rank makes its own rows. No row may depend on another."""

    depth = 1

    def __init__(self, replicas: ReplicaSet, make: Make) -> None:
        self._replicas, self._make = replicas, make
        self._background = Background()

    def tasks(self, recipe: BatchData) -> Sequence[object]:
        return rank_parts(recipe, self._replicas)

    def start(self, task: RankPart) -> Callable[[], RankPart]:
        return self._background.start(
            lambda: RankPart(list(map(self._make, task.pieces)), task.shares, task.total, False)
        )

    def settle(self) -> None:
        self._background.settle()

    def close(self, *, failed: bool) -> None:
        self._background.close(wait=not failed)


class TurnDealer(Dealer):
    """The ranks take turns to make a whole batch, and the others fetch their pieces of it."""

    def __init__(
        self, replicas: ReplicaSet, make: Make, handover: Handover, threads: int = 1
    ) -> None:
        """`threads` is how many batches a rank may make at once."""
        self._replicas, self._make, self._handover = replicas, make, handover
        self.depth = replicas.peers.size * (threads + 1)
        self._making = futures.ThreadPoolExecutor(threads, THREAD_NAME)
        self._latest_own = collections.deque[futures.Future[RankPart]](maxlen=self.depth)
        self._turn = 0

    def tasks(self, recipe: BatchData) -> Sequence[object]:
        self._turn, size = self._turn + 1, self._replicas.peers.size
        return [(self._turn, recipe if rank == self._turn % size else None) for rank in range(size)]

    def start(self, task: tuple[int, BatchData]) -> Callable[[], RankPart]:
        (turn, recipe), peers = task, self._replicas.peers
        if (maker := turn % peers.size) != peers.rank:
            return cast(Callable[[], RankPart], self._handover.fetch(turn, maker))
        self._latest_own.append(self._making.submit(self._make_for_all, turn, recipe))
        return self._latest_own[-1].result

    def _make_for_all(self, turn: int, recipe: BatchData) -> RankPart:
        parts = rank_parts(self._make(recipe), self._replicas)
        self._handover.offer(turn, parts)
        return parts[self._replicas.peers.rank]

    def settle(self) -> None:
        for each in self._latest_own:
            each.result()

    def close(self, *, failed: bool) -> None:
        self._making.shutdown(not failed, cancel_futures=True)
        if failed:  # If this error ends the run, it must be reported before any other rank's.
            self._replicas.peers.before_next_use(self._handover.close)
        else:
            self._handover.close()
