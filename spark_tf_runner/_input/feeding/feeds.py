"""Feeds hand each replica its piece of every global batch.

The global batch is the one that a single process would have trained on. Every rank learns its
size, and that the data has ended, before the step. So the step needs no collective for either.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._base.slots import spread
from spark_tf_runner._input.batching import batches, placement
from spark_tf_runner._input.batching.batch_log import BatchLog
from spark_tf_runner._input.batching.batches import BatchData, Leaf
from spark_tf_runner._input.feeding import padding
from spark_tf_runner._input.feeding.read_ahead import Background
from spark_tf_runner._input.pipelines.replay import Replay
from spark_tf_runner._input.rows import Rows
from spark_tf_runner._strategy.replica_set import ReplicaSet


class Batch(NamedTuple):
    """This worker's part of one global batch.

    Attributes:
        pieces: The data for each local replica.
        sizes: How many rows of each piece count. A replica with 0 is idle, and has a stand-in row.
        shares: The same for the replicas of all ranks.
        total: The number of rows in the global batch.
        is_uniform: Whether all the feed's batches have that many.
        places: Where each row stands in the global batch, were all pieces laid end to end. It is
            None if they stand in that order.
        uncut: Whether each piece is the whole batch, because the batch's arrays have different
            numbers of rows and so cannot be cut.
        placed: The leaves of each piece on its replica's GPU, if they were sent there ahead.
    """

    pieces: list[BatchData]
    sizes: list[int]
    shares: list[int]
    total: int
    is_uniform: bool = False
    places: Array | None = None
    uncut: bool = False
    placed: list[list[Leaf]] | None = None


class Reader(Protocol):
    """Keras's own iteration over a dataset, a generator or the like, in this process."""

    steps: int | None  # The number of batches in an epoch, if that is known.
    rows: int | None  # The number of rows in every batch, if that is known.
    continues: bool  # Whether an epoch goes on from where the one before stopped.

    def epoch(self) -> Iterator[BatchData]: ...
    def replay(self) -> Replay: ...
    def skip(self) -> Iterator[object]: ...
    def rewind(self) -> None: ...


class Feed(abc.ABC):
    """The batches of one input. All ranks must create it and read it together.

    A feed reads ahead, but never past the end of an epoch. It must be closed, to end its threads.
    """

    steps: int | None  # The number of batches in an epoch, if that is known.
    log: BatchLog | None = None  # If it is set, each batch that is read is added to it.
    follows_ranks = False  # Whether another number of ranks would get other global batches.

    def __init__(
        self, replicas: ReplicaSet, what: str, global_rows: int | None, continued_steps: int | None
    ) -> None:
        """`global_rows` is the size of every global batch, or None if the sizes may vary.

        `continued_steps` is the length of an epoch, if it goes on from where the last one stopped.
        """
        self._replicas, self._what, self._continued_steps = replicas, what, continued_steps
        self._background, self.on_close = Background(), contextlib.ExitStack()
        self._copier = None if replicas.on_cpus else Background(at_once=True)
        self._unfinished: Iterator[Batch] | None = None
        self._is_uniform = global_rows is not None

    @property
    def rank(self) -> int:
        """This rank's among those that read it."""
        return self._replicas.peers.rank

    @property
    def continues(self) -> bool:
        """Whether an epoch goes on from where the one before stopped."""
        return bool(self._continued_steps)

    def _batch(
        self,
        pieces: list[BatchData],
        shares: list[int],
        owners: Array | None = None,
        *,
        uncut: bool = False,
    ) -> Batch:
        """`owners` has the rank that holds each row, if the ranks' rows are not consecutive."""
        places = None if owners is None else np.argsort(owners, kind="stable")
        sizes = shares[self._replicas.own]
        return Batch(pieces, sizes, shares, sum(shares), self._is_uniform, places, uncut)

    def epoch(self) -> Iterator[Batch]:
        """The batches of the next epoch. A callback may have cut the one before short."""
        stream, steps = self._one_epoch(), None
        if self._copier is not None:
            stream = self._placed_ahead(stream, self._copier)
        if self._unfinished is not None and self._continued_steps:
            # The batches that were read ahead for that one must not be lost.
            stream, steps = itertools.chain(self._unfinished, stream), self._continued_steps
        elif self._unfinished is not None:
            self._settle()
        self._unfinished = stream
        for batch in itertools.islice(stream, steps):
            if self.log is not None and not batch.uncut:
                start = sum(batch.shares[: self._replicas.own.start])
                self.log.add(batch.pieces, batch.sizes, start, batch.total, batch.places)
            yield batch
        if steps is None:
            self._unfinished = None

    def _placed_ahead(self, stream: Iterator[Batch], copier: Background) -> Iterator[Batch]:
        """The batches, each of which is copied to the GPUs while the one before it is in use.

        Nothing is read while the first is in use, as the model is built then. Nor is a known end
        looked for early, since that runs the input's hook for the end of an epoch.
        """

        def placed(batch: Batch) -> Batch:
            return batch._replace(placed=placement.place(batch.pieces, self._replicas.devices))

        known = itertools.islice(stream, self.steps if self.steps and self.steps > 0 else None)
        yield from copier.results(functools.partial(placed, batch) for batch in known)
        yield from stream

    @abc.abstractmethod
    def _one_epoch(self) -> Iterator[Batch]: ...

    def _settle(self) -> None:
        """Wait for what is still being read for an epoch that was cut short."""
        self._background.settle()

    @abc.abstractmethod
    def replay(self) -> Replay:
        """What it takes to bring this input to a later epoch. All ranks must call it."""

    @abc.abstractmethod
    def skip(self) -> Iterator[object]:
        """Move on as if an epoch had been read. It yields whenever it has made progress."""

    def rewind(self) -> None:
        """Go back to the first batch, as before each pass of `evaluate`."""
        self._settle()
        self._unfinished = None

    def close(self, *, failed: bool = False) -> None:
        """End its threads. After a failure it does not wait, so that the error is not held up."""
        self.on_close.close()
        self._background.close(wait=not failed)
        if self._copier is not None:
            self._copier.close(wait=not failed)


def _among_replicas(of_ranks: Sequence[int], replicas: ReplicaSet) -> list[int]:
    """Cut each rank's number of rows between its replicas."""
    return [
        x
        for rows, count in zip(of_ranks, replicas.counts, strict=True)
        for x in spread(rows, count)
    ]


# The pieces of a `Batch`, all replicas' shares, and the rank that holds each row.
_Picked: TypeAlias = "tuple[list[BatchData], list[int], Array | None]"


class RowsFeed(Feed):
    """For arrays and shards, which can be read in any order. Each rank picks its own rows.

    Either all ranks hold the same rows, and each takes a slice of every batch, or each holds a part
    of the data. Both ways, every rank can work out all the sizes, so a step needs no exchange.
    """

    arrays: BatchData = None  # The rows that this rank holds, unless they are a shard's.

    def __init__(
        self, replicas: ReplicaSet, what: str, rows: Rows, steps: int | None, *, wraps: bool = False
    ) -> None:
        """`wraps` says whether an epoch starts on the rows again if `steps` outlasts them."""
        total = sum(rows.counts)
        self._same_on_all_ranks = len(rows.counts) == 1
        self.rows, self._limit, self._wraps = rows, steps, wraps
        self._per_pass = -(-total // rows.batch_size)
        self.steps = steps or self._per_pass
        continued = self.steps if steps or wraps else None
        super().__init__(replicas, what, None if total % rows.batch_size else total, continued)
        self._stand_in, self._has_compared = None, False
        if 0 in rows.counts:  # A rank without rows borrows one to work on.
            mine = rows.take(slice(0, 1)) if rows.counts[replicas.peers.rank] else None
            self._stand_in = next(
                row for row in replicas.peers.all_gather(mine, what) if row is not None
            )
        self.rewind()

    def rewind(self) -> None:
        super().rewind()
        self._pass: Iterator[Callable[[], _Picked]] = iter(())
        self._left = self._first_step = 0
        self._drawn_from: object = None  # The state of the orders before the current pass.

    def position(self) -> tuple[object, int]:
        """Between epochs: the state that a pass is drawn from, and its batches that are done."""
        if self.continues and self._left:
            return self._drawn_from, self._per_pass - self._left
        return self.rows.orders.state(), 0

    def seek(self, position: tuple[object, int], step: int) -> None:
        """Make the next epoch the one at this position, without its first `step` batches."""
        self.rewind()
        state, done = position
        self.rows.orders.restore(state)
        if done:
            self._begin_pass()
            self._pass, self._left = itertools.islice(self._pass, done, None), self._left - done
        self._first_step = step

    def _begin_pass(self) -> None:
        orders = self.rows.orders
        if self.rows.trades:  # One rank may have looked at a batch on its own.
            orders.restore(self._replicas.peers.broadcast(orders.state(), self._what))
        self._drawn_from = orders.state()
        read = self.rows.next_pass()
        self._pass, self._left = self._one_pass(read, self.rows.owners()), self._per_pass

    def _read(
        self,
        read: Callable[[slice], BatchData],
        start: int,
        shares: list[int],
        owners: Array | None,
    ) -> _Picked:
        sizes = shares[self._replicas.own]
        if sum(sizes):
            mine = read(slice(start, start + sum(sizes)))
        else:
            mine = self.rows.take(slice(0, 1)) if self._stand_in is None else self._stand_in
        pieces = [mine] if len(sizes) == 1 else batches.cut(mine, sizes)
        return pieces, shares, owners

    def _one_pass(
        self, read: Callable[[slice], BatchData], owners: Iterator[Array]
    ) -> Iterator[Callable[[], _Picked]]:
        """A function for each batch that reads it, so that `skip` need not read any."""
        replicas, position = self._replicas, 0
        for of_ranks in self.rows.shares():
            start = position
            if self._same_on_all_ranks:
                shares = spread(sum(of_ranks), replicas.count)
                start, position = (
                    position + sum(shares[: replicas.own.start]),
                    position + sum(shares),
                )
            else:
                shares = _among_replicas(of_ranks, replicas)
                position += of_ranks[replicas.peers.rank]
            yield functools.partial(self._read, read, start, shares, next(owners, None))

    def _reads(self) -> Iterator[Callable[[], _Picked]]:
        for step in range(self._limit or self._per_pass):
            if not self._left:
                if step and not self._wraps:
                    warnings.warn(
                        "The input ran out of data before steps_per_epoch, so this epoch is short.",
                        stacklevel=2,
                    )
                    return
                self._begin_pass()
            self._left -= 1
            yield next(self._pass)

    def _one_epoch(self) -> Iterator[Batch]:
        if not self._continued_steps:
            self._left = 0
        reads, self._first_step = itertools.islice(self._reads(), self._first_step, None), 0
        for pieces, shares, owners in self._background.results(reads):
            peers, has_rows = self._replicas.peers, any(shares[self._replicas.own])
            if self.rows.pads:
                pieces = padding.to_longest(pieces, peers, self._what, has_rows=has_rows)
            if not (self._has_compared or self._same_on_all_ranks):
                batches.refuse_other_shapes(
                    peers.all_gather(batches.without_rows(pieces[0]), self._what)
                )
                self._has_compared = True
            yield self._batch(pieces, shares, owners)

    def replay(self) -> Replay:
        return Replay.OPEN

    def skip(self) -> Iterator[object]:
        return self._reads()
