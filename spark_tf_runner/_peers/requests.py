"""Asking another rank a question at any time. A thread there answers, whatever that rank is doing.

A collective needs all ranks to make the same call. A request needs only the rank that asks.
"""

from __future__ import annotations

import contextlib
import pickle
import queue
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from spark_tf_runner._protocol import auth_socket, net, ports
from spark_tf_runner._protocol.framing import MAX_BYTES, Channel
from spark_tf_runner._protocol.messages import PeerData
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner.errors import RunnerError

_CONNECT_SECONDS = 10


class PeerLostError(RunnerError):
    """The connection to a peer broke. That peer's own failure is the one to report."""


class UnreachableError(RunnerError):
    """No connection to a peer could be opened."""


def _send(channel: Channel, topic: str, value: object) -> None:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    for start in range(0, len(data), MAX_BYTES):
        end = start + MAX_BYTES
        channel.send(PeerData(topic, end < len(data), data[start:end]))


def _receive(channel: Channel) -> tuple[str, Any]:
    parts = []
    while isinstance(piece := channel.receive(), PeerData):
        parts.append(piece.data)
        if not piece.more:
            return piece.what, pickle.loads(b"".join(parts))
    raise ConnectionError("The other side sent something else.")


class Requests:
    """One rank's end. Any thread may ask, and each question has a connection to itself."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._answers: dict[str, Callable[..., object]] = {}
        self._idle: dict[int, queue.SimpleQueue[Channel]] = defaultdict(queue.SimpleQueue)
        self._listener: auth_socket.Listener | None = None
        self.addresses: Sequence[tuple[str, int]] = ()

    def listen(self, host: str, credentials: Credentials) -> tuple[str, int]:
        """Return this rank's address. The caller then sets `addresses` to those of all ranks."""
        self._credentials = credentials
        self._listener = auth_socket.Listener(host, credentials, self._serve)
        return host, self._listener.port

    def answer(self, topic: str, function: Callable[..., object]) -> None:
        self._answers[topic] = function

    def forget(self, topic: str) -> None:
        self._answers.pop(topic, None)

    def _serve(self, channel: Channel) -> None:
        with contextlib.suppress(OSError):
            while True:
                topic, arguments = _receive(channel)
                reply: tuple[object, Exception | None]
                try:
                    reply = (self._answers[topic](*arguments), None)
                except Exception as error:
                    reply = (None, error)
                _send(channel, topic, reply)

    def ask(self, rank: int, topic: str, *arguments: object) -> Any:
        """Return what that rank's function for the topic returns, or raise what it raises."""
        if rank == self._rank:
            return self._answers[topic](*arguments)
        channel = self._channel(rank)
        try:
            _send(channel, topic, arguments)
            _, (value, error) = _receive(channel)
        except OSError as broken:
            raise PeerLostError(f"Lost the connection to rank {rank} in {topic}.") from broken
        self._idle[rank].put(channel)
        if error is not None:
            raise error
        return value

    def reaches(self, rank: int) -> bool:
        """Whether this rank can ask that one."""
        try:
            if rank != self._rank:
                self._idle[rank].put(self._channel(rank))
        except UnreachableError:
            return False
        return True

    def _channel(self, rank: int) -> Channel:
        with contextlib.suppress(queue.Empty):
            return self._idle[rank].get_nowait()
        try:
            return auth_socket.connect(*self.addresses[rank], self._credentials, _CONNECT_SECONDS)
        except OSError as error:
            raise UnreachableError(
                f"Rank {self._rank} cannot reach rank {rank} at {net.join(*self.addresses[rank])}. "
                f"Allow TCP between their hosts on {ports.describe(self._credentials.ports)}."
            ) from error

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None
        for idle in self._idle.values():
            while not idle.empty():
                idle.get().close()
