"""Sending messages on a socket. Each is one frame: two lengths, its JSON, and its bytes."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
from collections.abc import Callable, Iterator

from spark_tf_runner._protocol import Message, codec, net

MAX_JSON = 16 << 20
MAX_BYTES = 4 << 20
_LENGTHS = struct.Struct("!II")


def encode(message: Message) -> bytes:
    text, attached = codec.encode(message)
    if len(text) > MAX_JSON or len(attached) > MAX_BYTES:
        raise ValueError(f"A {type(message).__name__} message is too large for one frame.")
    return b"".join((_LENGTHS.pack(len(text), len(attached)), text.encode("ascii"), attached))


def decode(read: Callable[[int], bytes]) -> Message:
    """Read one frame. `read(n)` returns fewer than `n` bytes only at the end of the stream."""

    def exactly(size: int) -> bytes:
        data = read(size) if size else b""
        if len(data) < size:
            raise ConnectionError("The connection was closed.")
        return data

    json_size, attached_size = _LENGTHS.unpack(exactly(_LENGTHS.size))
    if json_size > MAX_JSON or attached_size > MAX_BYTES:
        raise codec.BadMessageError(f"A frame claims {json_size} + {attached_size} bytes.")
    return codec.decode(exactly(json_size), exactly(attached_size))


class Channel:
    """Messages over a connected socket. Any thread may send; one thread receives."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)
        net.send_at_once(sock)
        self._socket = sock
        self._reader = sock.makefile("rb", buffering=1 << 16)
        self._sending = threading.Lock()

    def keep_alive(self) -> None:
        net.keep_alive(self._socket)

    def send(self, message: Message) -> None:
        frame = encode(message)
        with self._sending:
            self._socket.sendall(frame)

    def tell(self, message: Message) -> None:
        """Send, and leave it to the receiving thread to notice a broken connection."""
        with contextlib.suppress(OSError):
            self.send(message)

    def receive(self) -> Message:
        try:
            return decode(self._reader.read)
        except ValueError as error:  # Another thread closed the reader.
            raise ConnectionError("The connection was closed.") from error

    def __iter__(self) -> Iterator[Message]:
        """Messages, until the connection ends or carries junk."""
        with contextlib.suppress(OSError):
            while True:
                yield self.receive()

    def detach(self) -> socket.socket:
        """Give up the bare socket. The channel must not have received anything yet."""
        self._reader.close()
        return self._socket

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Wakes a blocked reader or sender.
        self._reader.close()
        self._socket.close()
