"""Summing and gathering NumPy arrays between one rank of each of N hosts, in about log N hops.

Each has links to those 1, 2, 4, 8 and so on after it, counted round a circle. In one hop, every
rank sends to the rank at one of these distances, and receives from the rank as far before it. This
is Bruck's pattern, and it works for any N. On CPUs it is faster than TensorFlow's collectives,
which make an RPC of each hop.

Every operation starts with the distance 1, and every hop with a header that names the operation.
So ranks that are out of step always find out, and never just wait for each other.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._base.slots import spread
from spark_tf_runner._collectives import headers, links
from spark_tf_runner._collectives.headers import Header
from spark_tf_runner._collectives.links import Link, Transfer

_HEADER = struct.Struct("!BQI")
SMALL_BYTES = 1 << 19  # If all ranks' arrays together are no larger, each rank sums them all.


def distances(ranks: int) -> list[int]:
    """The powers of two below the number of ranks. An operation has one hop for each, or two."""
    return [1 << power for power in range((ranks - 1).bit_length())]


class Circle:
    """Every member must make the same calls in the same order, one at a time.

    Attributes:
        outgoing: The links to the `receivers`, by their ranks.
        incoming: Those from the ranks that send to this one.
    """

    def __init__(self, members: Sequence[int], rank: int) -> None:
        self._members, self._index, self.size = members, members.index(rank), len(members)
        self._distances = distances(self.size)
        self.receivers = [members[(self._index + each) % self.size] for each in self._distances]
        self.outgoing: dict[int, Link] = {}
        self.incoming: dict[int, Link] = {}

    def close(self) -> None:
        for link in [*self.outgoing.values(), *self.incoming.values()]:
            link.close()

    def all_reduce(self, header: Header, flat: Array) -> Array:
        """The sum of all members' arrays, which is the same on each of them to the last bit."""
        total = links.empty(flat.size, flat.dtype)
        if flat.nbytes * self.size <= SMALL_BYTES:
            self._sum_whole(header, flat, total)
        else:
            sizes = spread(flat.size, self.size)
            sums = links.cut(total, sizes)
            self._sum_own_part(header, links.cut(flat, sizes), sums)
            self._hand_out(header, sums)
        return total

    def all_gather(self, header: Header, flat: Array) -> list[Array]:
        """Each member's flat array, in their order. The lengths may differ."""
        held = [flat]  # This rank's values, and then those of the ranks before it.

        def receive(link: Link, count: int) -> Transfer:
            sizes = np.empty(count, ">u8")
            yield from self._expect(link, header)
            yield from link.read(links.as_bytes(sizes))
            rooms = [np.empty(size, flat.dtype) for size in sizes.tolist()]
            yield from link.receive(rooms)
            held.extend(rooms)

        for distance in self._distances:
            onward, back = self._links_at(distance)
            parts = held[: self.size - distance]
            sizes = np.array([each.size for each in parts], ">u8").tobytes()
            sending = onward.send(_HEADER.pack(*header) + sizes, parts)
            links.run_together(sending, receive(back, len(parts)))
        return self._by_rank(held)

    def _sum_whole(self, header: Header, flat: Array, total: Array) -> None:
        """Gather all ranks' arrays, and add them up in the order of the ranks."""
        held = np.empty((self.size, flat.size), flat.dtype)
        held[0] = flat
        for distance in self._distances:
            room = held[distance : 2 * distance]
            self._hop(distance, header, [held[: len(room)].ravel()], [room.ravel()])
        so_far, *others = self._by_rank(list(held))
        for each in others:
            so_far = np.add(so_far, each, out=total)

    def _sum_own_part(self, header: Header, parts: list[Array], sums: list[Array]) -> None:
        """Fill `sums[rank]` with the sum of all ranks' `parts[rank]`. The other sums are scratch.

        Each hop passes on every second part that is left, for the receiver to add to its own.
        """
        parts, sums = (each[self._index :] + each[: self._index] for each in (parts, sums))
        for distance in self._distances:
            passed = slice(distance, None, 2 * distance)
            added = slice(0, self.size - distance, 2 * distance)
            self._hop(distance, header, parts[passed], sums[added], parts[added])
            parts[added] = sums[added]

    def _hand_out(self, header: Header, parts: list[Array]) -> None:
        """Fill each part from the rank of its number, by the hops of `_sum_own_part` in reverse."""
        parts = self._by_rank(parts)
        for distance in reversed(self._distances):
            held = parts[: self.size - distance : 2 * distance]
            self._hop(distance, header, held, parts[distance :: 2 * distance])

    def _by_rank(self, items: list[Array]) -> list[Array]:
        """Turn a list that counts back from this rank into one by rank, or the other way round."""
        return [items[self._index - at] for at in range(self.size)]

    def _links_at(self, distance: int) -> tuple[Link, Link]:
        after, before = (
            self._members[(self._index + x) % self.size] for x in (distance, -distance)
        )
        return self.outgoing[after], self.incoming[before]

    def _hop(
        self,
        distance: int,
        header: Header,
        parts: Sequence[Array],
        rooms: Sequence[Array],
        addends: Sequence[Array] = (),
    ) -> None:
        onward, back = self._links_at(distance)

        def receive() -> Transfer:
            yield from self._expect(back, header)
            yield from back.receive(rooms, addends)

        links.run_together(onward.send(_HEADER.pack(*header), parts), receive())

    def _expect(self, link: Link, header: Header) -> Transfer:
        """Read the other rank's header, and raise unless it is the same as this rank's."""
        room = bytearray(_HEADER.size)
        yield from link.read(memoryview(room))
        if (theirs := Header(*_HEADER.unpack(room))) != header:
            raise headers.difference(self._members[self._index], header, link.peer, theirs)
