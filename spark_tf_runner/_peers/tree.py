"""The tree along which a `PeerGroup` passes its values. Rank 0 is its root."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from spark_tf_runner._base.slots import spread

# With four children to a rank, the way up to the root and down again has about log2(N) hops.
MAX_CHILDREN = 4


@dataclass(frozen=True)
class Place:
    """A rank's place in a tree.

    Attributes:
        parent: The rank above it, or None for rank 0.
        branches: The ranks below it, as one list for each child, which is the first of its list.
    """

    parent: int | None
    branches: tuple[Sequence[int], ...]

    @property
    def children(self) -> list[int]:
        return [branch[0] for branch in self.branches]


def star(rank: int, size: int) -> Place:
    """The place in a tree where all other ranks are children of rank 0."""
    return Place(0, ()) if rank else Place(None, tuple([each] for each in range(1, size)))


def order_of(hosts: Sequence[str]) -> list[int]:
    """All ranks, with those of each host together. A rank is followed by those below it."""
    return sorted(range(len(hosts)), key=lambda rank: hosts.index(hosts[rank]))


def _divided(groups: Sequence[Sequence[int]], parts: int) -> list[list[int]]:
    bounds = itertools.accumulate(filter(None, spread(len(groups), parts)), initial=0)
    return [list(itertools.chain(*groups[a:b])) for a, b in itertools.pairwise(bounds)]


def place_of(rank: int, hosts: Sequence[str]) -> Place:
    """`hosts` has each rank's. A host's ranks stay in one branch, so a value reaches it once."""
    parent, (top, *below) = None, order_of(hosts)
    while True:
        beside = [[each] for each in below if hosts[each] == hosts[top]]
        others = [list(x) for _, x in itertools.groupby(below[len(beside) :], hosts.__getitem__)]
        branches = _divided(beside, 1 if others else MAX_CHILDREN)
        branches += _divided(others, MAX_CHILDREN - len(branches)) if others else []
        if top == rank:
            return Place(parent, tuple(branches))
        parent, (top, *below) = top, next(each for each in branches if rank in each)
