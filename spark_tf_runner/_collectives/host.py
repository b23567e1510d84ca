"""Sums and gathers between the ranks of one host, through memory that all of them have mapped.

The memory has no name. The first rank passes its descriptor over a Unix socket to each other one,
so the system frees it when all have ended, however they end, and it takes no room in /dev/shm.

Each member has two slots in it, for a header and a chunk. In a round, each fills one of its slots,
all meet, and each reads what it needs. The next round takes the other slots, so nothing is
overwritten while it is read. `_native.c` follows the same protocol, and gives the same bits.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import mmap
import os
import socket
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._collectives import headers, links, native
from spark_tf_runner._collectives.headers import GATHER, SUM, Header
from spark_tf_runner.errors import RunnerError

_HEADER_BYTES = 64  # The memory begins with twice as much, for the native code's counters.
_CHUNK_BYTES = 1 << 18  # So much stays in the processor's cache between its arrival and its sum.
_SMALL_BYTES = 1 << 16  # If all members' chunks together are no larger, each member sums them all.
_SIGNAL = b"."


def _size(members: int) -> int:
    return 2 * _HEADER_BYTES + 2 * members * (_HEADER_BYTES + _CHUNK_BYTES)


@contextlib.contextmanager
def new_memory(members: int) -> Iterator[int]:
    """The descriptor of the memory for one host. Raises OSError where the system has none."""
    if not hasattr(os, "memfd_create"):
        raise OSError("This Python cannot create unnamed shared memory.")
    descriptor = os.memfd_create("spark-tf-runner")
    try:
        os.ftruncate(descriptor, _size(members))
        yield descriptor
    finally:
        os.close(descriptor)


def _add(chunks: Sequence[Array], total: Array) -> None:
    so_far, *others = chunks
    for each in others:
        so_far = np.add(so_far, each, out=total)


class Host:
    """One rank's end. All members must make the same calls in the same order, one at a time.

    Attributes:
        members: The ranks of this host, in their order. There are at least two.
        library: The native code, if all members have it.
        error: What the kernel's latest failure would have raised, were it not in a graph.
    """

    def __init__(
        self,
        members: Sequence[int],
        rank: int,
        sockets: Mapping[int, socket.socket],
        descriptor: int,
        library: ctypes.CDLL | None,
    ) -> None:
        """`sockets` link the first member with the others, by rank. It leaves `descriptor` open."""
        self.members, self.library, self._index = members, library, members.index(rank)
        self._sockets = {members.index(peer): each for peer, each in sorted(sockets.items())}
        self.error: RunnerError | None = None
        memory = np.frombuffer(mmap.mmap(descriptor, _size(len(members))), np.uint8)
        slots = memory[2 * _HEADER_BYTES :].reshape(len(members), 2, -1).swapaxes(0, 1)
        self._headers = slots[..., :32].view(np.uint64)  # Each has a `Header`, and then its rows.
        self._chunks = slots[..., _HEADER_BYTES:]
        watched = [sockets[each].fileno() if each in sockets else -1 for each in members]
        self.state = native.State(
            memory=memory.ctypes.data,
            sockets=(ctypes.c_int32 * len(members))(*watched),
            explain=native.Explain(self._explain),
            members=len(members),
            index=self._index,
            header_bytes=_HEADER_BYTES,
            chunk_bytes=_CHUNK_BYTES,
            small_bytes=_SMALL_BYTES,
            is_open=True,
            culprit=self._index,
        )

    def close(self) -> None:
        self.state.is_open = False
        for each in self._sockets.values():
            links.close(each)

    def all_reduce(self, flat: Array, total: Array) -> None:
        """Fill `total` with the sum of the members' arrays, added in the order of the members."""
        if self.library is not None and (kind := native.SUMMED.get(flat.dtype)):
            addresses = (each.ctypes.data for each in (flat, total))
            if outcome := self.library.sum(self.state, *addresses, flat.nbytes, kind):
                raise self._failure(outcome)
            return
        count, step = len(self.members), _CHUNK_BYTES // flat.itemsize
        for start in range(0, flat.size or 1, step):
            own, room = flat[start : start + step], total[start : start + step]
            posted = self._post(SUM, flat.nbytes, 0, own.view(np.uint8))
            chunks = list(posted[:, : own.nbytes].view(flat.dtype))
            if count == 2 or own.nbytes * count <= _SMALL_BYTES:
                _add(chunks, room)
                continue
            # Each member sums one part of the chunk, and hands that out.
            bounds = (own.size * at // count for at in range(count + 1))
            parts = list(itertools.starmap(slice, itertools.pairwise(bounds)))
            mine = parts[self._index]
            _add([each[mine] for each in chunks], room[mine])
            chunks[self._index][mine] = room[mine]
            self._meet()
            for chunk, part in zip(chunks, parts, strict=True):
                room[part] = chunk[part]

    def all_gather(self, rows: Array) -> tuple[Array, list[int]]:
        """Return the members' rows laid end to end, and how many each has."""
        own = np.ravel(rows).view(np.uint8)
        row_bytes = rows.itemsize * math.prod(rows.shape[1:])
        chunks = self._post(GATHER, row_bytes, len(rows), own[:_CHUNK_BYTES])
        counts: list[int] = self._headers[self.state.rounds % 2, :, -1].tolist()
        joined = links.empty(sum(counts) * row_bytes, own.dtype)
        rooms = links.cut(joined, [each * row_bytes for each in counts])
        for start in range(0, max(counts) * row_bytes, _CHUNK_BYTES):
            span = slice(start, start + _CHUNK_BYTES)
            if start:
                chunks = self._post(GATHER, row_bytes, len(rows), own[span])
            for room, chunk in zip(rooms, chunks, strict=True):
                room[span] = chunk[: room[span].size]
        return joined.view(rows.dtype).reshape(sum(counts), *rows.shape[1:]), counts

    def _post(self, operation: int, size: int, rows: int, chunk: Array) -> Array:
        """Show the others a header and a chunk of bytes, and return all members' chunks."""
        self.state.rounds += 1
        turn, header = self.state.rounds % 2, [operation, size, self.state.failed_steps]
        self._headers[turn, self._index] = [*header, rows]
        self._chunks[turn, self._index, : chunk.size] = chunk
        self._meet()
        for member, theirs in enumerate(self._headers[turn, :, :-1].tolist()):
            if theirs != header:
                self.state.culprit = member
                raise self._failure(native.DIFFERENT)
        chunks: Array = self._chunks[turn]
        return chunks

    def _meet(self) -> None:
        """Return once all have come. Without the native code, they signal through the sockets."""
        if self.library is not None:
            if outcome := self.library.meet(self.state):
                raise self._failure(outcome)
            return
        # The last one can be told at once that all others have come.
        *others, last = self._sockets
        for member in others:
            self._hear(member)
        self._tell(last)
        self._hear(last)
        for member in others:
            self._tell(member)

    def _tell(self, member: int) -> None:
        with contextlib.suppress(OSError):  # That it has gone shows when it is next waited for.
            self._sockets[member].sendall(_SIGNAL)

    def _hear(self, member: int) -> None:
        with contextlib.suppress(OSError):
            if self._sockets[member].recv(1):
                return
        raise headers.loss_of(self.members[member])

    def _failure(self, outcome: int) -> RunnerError:
        culprit = self.state.culprit
        if outcome == native.LOST:
            return headers.loss_of(self.members[culprit])
        said = [Header(*each) for each in self._headers[self.state.rounds % 2, :, :-1].tolist()]
        rank, peer = self.members[self._index], self.members[culprit]
        return headers.difference(rank, said[self._index], peer, said[culprit])

    def _explain(self, outcome: int) -> None:
        self.error = self._failure(outcome)
        self.state.message = str(self.error).encode()
