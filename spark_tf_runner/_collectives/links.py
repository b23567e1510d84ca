"""Carrying arrays one way between two ranks, through a socket that never blocks.

Each transfer is a generator. Whenever it cannot go on, it yields what it must wait for, and
`run_together` sleeps until then.
"""

from __future__ import annotations

import contextlib
import itertools
import select
import socket
from collections.abc import Generator, Sequence
from typing import TypeAlias

import numpy as np

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._collectives import headers

Wait: TypeAlias = tuple[socket.socket, int]  # A socket, and the event of `select.poll` on it.
Transfer: TypeAlias = Generator[Wait, None, None]

_ALIGNMENT = 64  # TensorFlow takes over an array with this alignment without copying it.
_COPIED_BYTES = 1 << 16  # Copying so little is faster than finding its address.
_CHUNK_BYTES = 1 << 19  # So much stays in the processor's cache between its arrival and its sum.
_LOOK_AGAIN_MS = 1000  # An encrypted link gives up on a record that stays incomplete.
_MAX_BUFFERS = 512  # The systems take 1,024 in one call of `sendmsg`.


def empty(count: int, dtype: np.dtype[np.generic]) -> Array:
    size = count * dtype.itemsize
    if size <= _COPIED_BYTES:
        return np.empty(count, dtype)
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype)


def cut(array: Array, sizes: Sequence[int]) -> list[Array]:
    bounds = itertools.accumulate(sizes, initial=0)
    return [array[start:stop] for start, stop in itertools.pairwise(bounds)]


def close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)  # A forked child may hold the socket too.
    sock.close()


def as_bytes(flat: Array) -> memoryview:
    return flat.view(np.uint8).data  # A bfloat16 array has no buffer of its own.


def run_together(*transfers: Transfer) -> None:
    """Send and receive at once. If all sent first, all would wait for room in a full buffer."""
    while waits := [wait for each in transfers if (wait := next(each, None))]:
        poll = select.poll()
        for wait in waits:
            poll.register(*wait)
        poll.poll(_LOOK_AGAIN_MS)


class Link:
    """One end of a connection to the rank `peer`. One end only sends, and the other only receives.

    All arrays are flat, and those of one transfer have one type.
    """

    def __init__(self, sock: socket.socket, peer: int) -> None:
        sock.setblocking(False)
        self._socket, self.peer = sock, peer

    def send(self, header: bytes, parts: Sequence[Array]) -> Transfer:
        """The other end must `read` the header, and then `receive` parts of the same sizes."""
        return self._write([memoryview(header), *map(as_bytes, parts)])

    def receive(self, rooms: Sequence[Array], addends: Sequence[Array] = ()) -> Transfer:
        """Fill the rooms with what arrives, plus the addends if any. An addend may be its room."""
        if not addends:
            for room in rooms:
                yield from self.read(as_bytes(room))
            return
        scratch = np.empty(_CHUNK_BYTES, np.uint8).view(rooms[0].dtype)
        for room, addend in zip(rooms, addends, strict=True):
            for start in range(0, room.size, scratch.size):
                span, arrived = slice(start, start + scratch.size), scratch[: room.size - start]
                yield from self.read(as_bytes(arrived))
                np.add(arrived, addend[span], out=room[span])

    def read(self, room: memoryview) -> Transfer:
        """Fill the room with the next bytes on the socket."""
        while room:
            try:
                count = self._socket.recv_into(room)
            except BlockingIOError:
                yield self._socket, select.POLLIN
                continue
            except OSError as error:
                raise headers.loss_of(self.peer) from error
            if not count:
                raise headers.loss_of(self.peer)
            room = room[count:]

    def close(self) -> None:
        close(self._socket)

    def _write(self, buffers: list[memoryview]) -> Transfer:
        while buffers:
            try:
                count = self._socket.sendmsg(buffers[:_MAX_BUFFERS])
            except BlockingIOError:
                yield self._socket, select.POLLOUT
                continue
            except OSError as error:
                raise headers.loss_of(self.peer) from error
            while buffers and count >= len(buffers[0]):
                count -= len(buffers.pop(0))
            if count:
                buffers[0] = buffers[0][count:]
