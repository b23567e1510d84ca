"""Going through the rows of a shard in batches: this rank's part of each, or the whole of each."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from spark_tf_runner._base.slots import spread
from spark_tf_runner._data import shuffling
from spark_tf_runner._data.conversion import values
from spark_tf_runner._data.conversion.values import Integers, Values
from spark_tf_runner._data.held_rows import HeldRows, Reading
from spark_tf_runner._data.layout import RANK, regrouped
from spark_tf_runner._input.rows import batch_shares, shard_reads

_FETCHED_BYTES, _FETCHED_BATCHES = 8 << 20, 64  # The most that is asked of the ranks at once.
_EXAMPLE_ROWS = 32


class Passes:
    """The passes of one dataset. With a `seed`, each pass has a new order.

    Attributes:
        counts: Each rank's number of rows.
        take: Returns the values of each tensor for some of this rank's rows.
        wholes_begun: How often this rank has begun to read whole batches.
        are_in_step: Whether all ranks are known to begin the same pass next.
    """

    def __init__(self, held: HeldRows, reading: Reading, batch_size: int, seed: int | None) -> None:
        self.held, self.reading, self.batch_size = held, reading, batch_size
        self.counts = held.counts(reading.layout)
        self.take = held.taker(reading)
        self.wholes_begun, self._begun, self.are_in_step = 0, 0, False
        self.seed = None if seed is None else held.agreement((reading, batch_size))((seed,))[0]
        self.name = held.name
        self.describe = functools.partial(held.describe, reading)
        self.explain_bad_row: Callable[[], None] = lambda: None
        self.options: dict[str, object] = {}
        self.sums: tuple[int, int, int] | None = None
        shard_reads.passes.append(weakref.ref(self))

    def __len__(self) -> int:
        return -(-sum(self.counts) // self.batch_size)

    def state(self) -> tuple[int | None, int]:
        return self.seed, self._begun

    def restore(self, state: tuple[int | None, int]) -> None:
        if self.seed is not None and state[0] is not None:
            self.seed, self._begun = state

    def _next_order(self) -> Callable[[slice], Integers]:
        assert self.seed is not None
        self._begun += 1
        return self.held.shuffled(self.reading.layout, (self.seed, self._begun - 1))

    def _places(self) -> Iterator[Integers]:
        """Yield the places of each batch's rows, for one more pass."""
        size = self.batch_size
        if self.seed is None:
            return regrouped(self.reading.layout.places(), size)
        order, block = self._next_order(), _FETCHED_BATCHES * size
        blocks = (order(slice(at, at + block)) for at in range(0, sum(self.counts), block))
        return regrouped(blocks, size)

    def shares(self) -> Iterator[list[int]]:
        """Yield, for each batch of `next_pass`, how many rows each rank gets."""
        ranks, size = len(self.counts), self.batch_size
        if self.seed is not None or ranks == 1:
            return (spread(total, ranks) for (total,) in batch_shares([sum(self.counts)], size))
        return (np.bincount(x, minlength=ranks).tolist() for x in self.reading.layout.batches(size))

    def next_pass(self) -> Callable[[slice], Sequence[Values]]:
        """Return a function that reads this rank's part of a batch, given as a stretch of its rows.

        All ranks must have the same `state`.
        """
        rank, ranks = self.held.rank, len(self.counts)
        if self.seed is None:
            return lambda span: self.take(range(self.counts[rank])[span])
        order, batches = self._next_order(), self._batches_at_once
        length, share = batches * self.batch_size, spread(self.batch_size, ranks)[rank]

        @functools.lru_cache(1)
        def block(number: int) -> Sequence[Values]:
            places = order(slice(number * length, (number + 1) * length))
            mine = shuffling.receivers(places[:, RANK], self.batch_size, ranks) == rank
            return self.held.gather(self.reading, places[mine])

        def read(span: slice) -> Sequence[Values]:
            if span.start == span.stop:
                return self.take(range(0))
            number, start = divmod(span.start, batches * share)
            return [values.sliced(x, start, start + span.stop - span.start) for x in block(number)]

        return read

    def owners(self) -> Iterator[Integers]:
        """Yield the rank that works on each row of each batch, for the pass that was begun last."""
        ranks, size = len(self.counts), self.batch_size
        if ranks == 1 or self.seed is None:
            return iter(()) if ranks == 1 else self.reading.layout.batches(size)
        order = self.held.shuffled(self.reading.layout, (self.seed, self._begun - 1))
        block = _FETCHED_BATCHES * size
        holders = (
            order(slice(at, at + block))[:, RANK] for at in range(0, sum(self.counts), block)
        )
        return regrouped((shuffling.receivers(each, size, ranks) for each in holders), size)

    @functools.cached_property
    def _batches_at_once(self) -> int:
        example = self.example()
        rows = len(values.components(example[0])[0])
        size = sum(map(values.size_in_bytes, example)) * self.batch_size // rows + 1
        return max(1, min(_FETCHED_BATCHES, _FETCHED_BYTES // size))

    def own(self) -> Iterator[Sequence[Values]]:
        """Yield this rank's part of each batch, which may have no rows.

        Unless the ranks are in step, the part is what this rank holds of the batch. Each row is
        then read once, even if one rank has made more passes than the others.
        """
        rank = self.held.rank
        if self.seed is None or self.are_in_step or len(self.counts) == 1:
            read, start = self.next_pass(), 0
            for sizes in self.shares():
                yield read(slice(start, start := start + sizes[rank]))
        else:
            for places in self._places():
                yield self.held.gather(self.reading, places[places[:, RANK] == rank])

    def whole(self) -> Iterator[Sequence[Values]]:
        """Yield each batch with the rows of all ranks."""
        return (batch for batch, _ in self.whole_with_holders())

    def whole_with_holders(self) -> Iterator[tuple[Sequence[Values], Integers]]:
        """Yield each batch with the rows of all ranks, and the rank that holds each row."""
        self.wholes_begun += 1
        size = self.batch_size
        for places in regrouped(self._places(), self._batches_at_once * size):
            fetched = self.held.gather(self.reading, places)
            for at in range(0, len(places), size):
                holders = places[at : at + size, RANK]
                yield [values.sliced(x, at, at + len(holders)) for x in fetched], holders

    def held_values(self) -> Iterator[tuple[Integers, Sequence[Values]]]:
        first = position = 0
        rows = min(self._batches_at_once * self.batch_size, 1 << 16)
        for places in regrouped(self.reading.layout.places(), rows):
            numbers = first + np.flatnonzero(places[:, RANK] == self.held.rank)
            if len(numbers):
                yield numbers, self.take(range(position, position + len(numbers)))
            first, position = first + len(places), position + len(numbers)

    def example(self) -> Sequence[Values]:
        """Return a few rows, which are the same on every rank."""
        rank = next(at for at, count in enumerate(self.counts) if count)
        rows = min(_EXAMPLE_ROWS, max(self.batch_size, 4), self.counts[rank])
        return self.held.fetch(rank, self.reading, range(rows))
