"""Sums and gathers between all ranks: first within each host, and only then between the hosts.

So a sum crosses the network once for each host, however many ranks that has. The first ranks of
the hosts form one circle, the second ranks another, and so on. Each circle sums one part of a
large array, so that the ranks of a host share the work of sending and encrypting it.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._base.slots import spread
from spark_tf_runner._collectives import links
from spark_tf_runner._collectives.circle import SMALL_BYTES, Circle
from spark_tf_runner._collectives.headers import GATHER, SUM, Header
from spark_tf_runner._collectives.host import Host


@dataclass
class Route:
    """One rank's open links. Every rank must make the same calls in the same order.

    Attributes:
        hosts: The ranks of each host.
        host: It is None if this rank is alone on its host.
        circle: It is None if there is one host, or if another has too few ranks to include this.
    """

    rank: int
    hosts: Sequence[Sequence[int]]
    host: Host | None = None
    circle: Circle | None = None
    failed_steps: int = 0

    def __post_init__(self) -> None:
        self.index = next(each.index(self.rank) for each in self.hosts if self.rank in each)
        self.circles = min(map(len, self.hosts))

    def close(self) -> None:
        for each in (self.host, self.circle):
            if each is not None:
                each.close()

    def note_failed_step(self) -> None:
        self.failed_steps += 1
        if self.host is not None:
            self.host.state.failed_steps = self.failed_steps

    def all_reduce(self, array: Array) -> Array:
        """The sum of all ranks' arrays, which is the same on each of them to the last bit.

        The order of the additions depends only on the array's size and on which ranks share hosts.
        """
        total = np.ravel(array)
        with np.errstate(all="ignore"):  # Loss scaling counts on overflows.
            if self.host is not None:
                own, total = total, links.empty(total.size, total.dtype)
                self.host.all_reduce(own, total)
            if len(self.hosts) > 1:
                total = self._sum_of_hosts(total)
        return total.reshape(np.shape(array))

    def _sum_of_hosts(self, flat: Array) -> Array:
        circles = 1 if flat.nbytes <= SMALL_BYTES else self.circles
        part = flat[:0]
        if self.circle is not None and self.index < circles:
            header = Header(SUM, flat.nbytes, self.failed_steps)
            own = links.cut(flat, spread(flat.size, circles))[self.index]
            part = self.circle.all_reduce(header, own)
        return part if self.host is None else self.host.all_gather(part)[0]

    def all_gather(self, flat: Array) -> list[Array]:
        """Each rank's flat array, in the order of the ranks. Their lengths may differ."""
        parts = [flat] if self.host is None else links.cut(*self.host.all_gather(flat))
        if len(self.hosts) == 1:
            return parts
        of_hosts: list[Array] = []
        if self.circle is not None and self.index == 0:
            header = Header(GATHER, flat.itemsize, self.failed_steps)
            of_hosts = self.circle.all_gather(header, packed(parts))
        if self.host is not None:
            of_hosts = pickle.loads(links.cut(*self.host.all_gather(packed(of_hosts)))[0].data)
        found = itertools.chain(*(pickle.loads(each.data) for each in of_hosts))
        by_rank = dict(zip(itertools.chain(*self.hosts), found, strict=True))
        return [by_rank[rank] for rank in range(len(by_rank))]


def packed(value: object) -> Array:
    return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
