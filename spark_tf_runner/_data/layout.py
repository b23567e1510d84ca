"""Which rank holds each row of a DataFrame, or of a part that was split from it.

Every rank can work this out for all rows, in the DataFrame's order, from the partitions' sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from spark_tf_runner._data.conversion.values import Integers

# The rows are gone through in blocks of this size. Changing it changes what a seed's split holds.
_BLOCK = 1 << 18
RANK, POSITION = 0, 1  # The two columns of `Layout.places`.


def regrouped(arrays: Iterable[Integers], size: int) -> Iterator[Integers]:
    """Yield the same rows in arrays of `size` rows, and a shorter last one."""
    waiting: list[Integers] = []
    count = 0
    for array in arrays:
        waiting.append(array)
        count += len(array)
        if count >= size:
            joined, count = np.concatenate(waiting), count % size
            for start in range(0, len(joined) - count, size):
                yield joined[start : start + size]
            waiting = [joined[len(joined) - count :]]
    if count:
        yield np.concatenate(waiting)


@dataclass(frozen=True)
class Sample:
    """A share of the rows that is drawn by their places in the DataFrame, or all the others."""

    fraction: float
    seed: int
    others: bool = False

    def picks(self, start: int, stop: int) -> Integers:
        count = round(self.fraction * stop) - round(self.fraction * start)
        order = np.random.default_rng([self.seed, start]).permutation(stop - start)
        return np.flatnonzero((order < count) != self.others)


@dataclass(frozen=True)
class Head:
    """The first rows, or all the others."""

    count: int
    others: bool = False

    def picks(self, start: int, stop: int) -> Integers:
        return np.flatnonzero((np.arange(start, stop) < self.count) != self.others)


@dataclass(frozen=True)
class Layout:
    """Some rows of a DataFrame.

    Attributes:
        partitions: The number and the size of each partition that has rows, in their order.
        ranks: The number of ranks that its rows were dealt to.
        choices: What picks the rows. Each picks among those that the ones before it have left.
    """

    partitions: tuple[tuple[int, int], ...]
    ranks: int
    choices: tuple[Sample | Head, ...] = ()

    def divided(self, choice: Sample | Head) -> tuple[Layout, Layout]:
        """Return the rows that `choice` picks, and the others."""
        first, second = (
            replace(self, choices=(*self.choices, replace(choice, others=others)))
            for others in (False, True)
        )
        return first, second

    def places(self) -> Iterator[Integers]:
        """Yield, in blocks, each row's rank and its position among all of that rank's rows."""
        blocks = self._dealt()
        for choice in self.choices:
            blocks = _chosen(blocks, choice)
        return blocks

    def _dealt(self) -> Iterator[Integers]:
        """This mirrors `partitioning._rank_expression`."""
        held = np.zeros(self.ranks, np.int64)
        for number, size in self.partitions:
            for start in range(0, size, _BLOCK):
                rows = np.arange(start, min(start + _BLOCK, size))
                ranks = (rows + number) % self.ranks
                yield np.stack([ranks, held[ranks] + rows // self.ranks], axis=1)
            held += self._share_of(number, size)

    def indices(self) -> Iterator[Integers]:
        """Yield, in blocks, where each of these rows stands among all of the DataFrame's."""
        total = sum(size for _, size in self.partitions)
        blocks = (np.arange(at, min(at + _BLOCK, total)) for at in range(0, total, _BLOCK))
        return functools.reduce(_chosen, self.choices, iter(blocks))

    def locator(self) -> Callable[[Integers], Integers]:
        """Return a function that gives `places` for any rows, by where they stand."""
        numbers, sizes = np.array(self.partitions, np.int64).reshape(-1, 2).T
        starts = np.cumsum(sizes) - sizes
        shares = np.array([self._share_of(*each) for each in self.partitions])
        held_before = np.cumsum(shares, axis=0) - shares

        def places(indices: Integers) -> Integers:
            partition = starts.searchsorted(indices, "right") - 1
            rows = indices - starts[partition]
            ranks = (rows + numbers[partition]) % self.ranks
            return np.stack([ranks, held_before[partition, ranks] + rows // self.ranks], axis=1)

        return places

    def _share_of(self, number: int, size: int) -> Integers:
        """Return how many rows of a partition each rank has."""
        turns = (np.arange(self.ranks) - number) % self.ranks
        return size // self.ranks + (turns < size % self.ranks)

    def counts(self) -> list[int]:
        """Return each rank's number of rows."""
        if self.choices:
            parts = (np.bincount(each[:, RANK], minlength=self.ranks) for each in self.places())
        else:
            parts = (self._share_of(*each) for each in self.partitions)
        return [int(each) for each in sum(parts, np.zeros(self.ranks, np.int64))]

    def positions(self, rank: int) -> Iterator[Integers]:
        """Yield, in blocks, the positions of these rows among all of this rank's."""
        return (each[each[:, RANK] == rank, POSITION] for each in self.places())

    def batches(self, size: int) -> Iterator[Integers]:
        """Yield the rank of each row of each batch, in the DataFrame's order."""
        return regrouped((each[:, RANK] for each in self.places()), size)


def _chosen(blocks: Iterable[Integers], choice: Sample | Head) -> Iterator[Integers]:
    for at, block in enumerate(regrouped(blocks, _BLOCK)):
        yield block[choice.picks(at * _BLOCK, at * _BLOCK + len(block))]
