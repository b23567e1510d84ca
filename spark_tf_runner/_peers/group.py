"""Exchanging Python values between the workers: small decisions, metrics and batches.

The values pass along a tree (`tree.py`), so that no rank talks to more than a few others. Gradients
do not travel here, but through a `Collective`.
"""

from __future__ import annotations

import contextlib
import pickle
import queue
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar, cast

import cloudpickle

from spark_tf_runner._peers import tree
from spark_tf_runner._peers.meetings import Meetings
from spark_tf_runner._peers.requests import PeerLostError as PeerLostError
from spark_tf_runner._peers.requests import Requests
from spark_tf_runner._protocol import auth_socket, net, ports
from spark_tf_runner._protocol.framing import MAX_BYTES, Channel
from spark_tf_runner._protocol.messages import PeerData, PeerHello, PeerLeft
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner.errors import RunnerError

_Value = TypeVar("_Value")

_PARENT_SECONDS = 10  # The time allowed to reach a parent other than rank 0.
_JOINING = "connecting the workers"


class OutOfStepError(RunnerError):
    """The ranks did not all make the same call."""


def _dumps(value: object) -> bytes:
    return bytes(cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL))


def _bundle(parts: list[bytes]) -> bytes:
    """One message with a part for each rank of a branch. A single part is not copied."""
    return parts[0] if len(parts) == 1 else pickle.dumps(parts, pickle.HIGHEST_PROTOCOL)


def _unbundle(data: bytes, count: int) -> list[bytes]:
    return [data] if count == 1 else list(pickle.loads(data))


class PeerGroup:
    """Every rank must make the same calls in the same order. `what` names the call in errors."""

    credentials: Credentials  # `join` sets them.

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self._place = tree.star(rank, size)
        self._order = list(range(size))  # That in which the parts of the ranks arrive on rank 0.
        self._channels: dict[int, Channel] = {}  # To the parent and the children.
        self._arrivals: queue.SimpleQueue[tuple[int, Channel]] = queue.SimpleQueue()
        self._left: set[int] = set()
        self._listener: auth_socket.Listener | None = None
        self._lock = threading.RLock()
        self._pending = contextlib.ExitStack()
        self.requests = Requests(rank)
        self.meetings = Meetings(self.requests, rank, size)

    def listen(self, host: str, credentials: Credentials) -> int:
        """On rank 0: open the port that the others `join`."""

        def greet(channel: Channel) -> None:
            with contextlib.suppress(OSError):
                if isinstance(hello := channel.receive(), PeerHello):
                    self._arrivals.put((hello.rank, channel))

        self._listener = auth_socket.Listener(host, credentials, greet)
        return self._listener.port

    def join(self, host: str, port: int, credentials: Credentials, timeout: float) -> None:
        """Connect all ranks to rank 0, and then as a tree if they can also reach each other."""
        self.credentials = credentials
        try:
            if self.rank:
                self._channels = {0: self._greet(host, port, timeout)}
            else:
                self._channels = self._take_arrivals(self.size - 1, timeout)
        except (OSError, queue.Empty) as error:
            raise PeerLostError(
                f"The workers could not all connect to rank 0 at {net.join(host, port)}. "
                f"Allow TCP between their hosts on {ports.describe(credentials.ports)}."
            ) from error
        finally:
            self._stop_listening()
        own_host = net.source_toward(host) or net.LOOPBACK
        hosts = self.all_gather(own_host, _JOINING) if self.size > 2 else [own_host] * self.size
        if len(tree.place_of(0, hosts).branches) < self.size - 1:
            try:
                self._form_tree(hosts)
            finally:
                self._stop_listening()
        if self.size > 1:
            mine = self.requests.listen(own_host if self.rank else host, credentials)
            self.requests.addresses = self.all_gather(mine, _JOINING)

    def _greet(self, host: str, port: int, timeout: float) -> Channel:
        channel = auth_socket.connect(host, port, self.credentials, timeout)
        channel.send(PeerHello(self.rank))
        return channel

    def _take_arrivals(self, count: int, timeout: float) -> dict[int, Channel]:
        return dict(self._arrivals.get(timeout=timeout) for _ in range(count))

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.stop_listening()
            self._listener = None

    def _form_tree(self, hosts: Sequence[str]) -> None:
        """If any rank cannot reach its parent, all keep their connections to rank 0 instead."""
        place, own_host = tree.place_of(self.rank, hosts), hosts[self.rank]
        new_children = len(place.branches) if self.rank else 0
        port = self.listen(own_host, self.credentials) if new_children else 0
        addresses = self.all_gather((own_host, port), _JOINING)
        opened, linked = {}, False
        with contextlib.suppress(OSError, queue.Empty):
            if place.parent:
                opened[place.parent] = self._greet(*addresses[place.parent], _PARENT_SECONDS)
            opened.update(self._take_arrivals(new_children, 2 * _PARENT_SECONDS))
            linked = True
        channels = {**self._channels, **opened}
        if all(self.all_gather(linked, _JOINING)):
            self._place, self._order = place, tree.order_of(hosts)
        needed = (self._place.parent, *self._place.children)
        self._channels = {rank: channels.pop(rank) for rank in needed if rank is not None}
        for channel in channels.values():
            channel.close()

    def before_next_use(self, callback: Callable[[], None]) -> None:
        """Call `callback` before this rank next exchanges anything with the others, or leaves."""
        self._pending.callback(callback)

    def leave(self) -> None:
        """Say that the function has returned, so that no rank waits for this one."""
        self._pending.close()
        self.meetings.note_end()
        for channel in self._channels.values():
            channel.tell(PeerLeft())

    def wait_until_all_left(self) -> None:
        """After `leave`. When it returns, the ranks can make calls together again."""
        for rank, channel in self._channels.items():
            try:
                while rank not in self._left and not isinstance(channel.receive(), PeerLeft):
                    pass  # That rank waits for this one, and will fail now that it has left.
            except OSError as error:
                raise PeerLostError(f"Lost the connection to rank {rank}.") from error

    def close(self) -> None:
        """Ranks that are waiting for this one then raise `PeerLostError`."""
        self.requests.close()
        for channel in self._channels.values():
            channel.close()

    def _send(self, rank: int, data: bytes, what: str) -> None:
        self._pending.close()
        try:
            for start in range(0, len(data), MAX_BYTES):
                end = start + MAX_BYTES
                self._channels[rank].send(PeerData(what, end < len(data), data[start:end]))
        except OSError as error:
            raise PeerLostError(f"Lost the connection to rank {rank} in {what}.") from error

    def _receive(self, rank: int, what: str) -> bytes:
        self._pending.close()
        parts = []
        while True:
            try:
                message = self._channels[rank].receive()
            except OSError as error:
                raise PeerLostError(f"Lost the connection to rank {rank} in {what}.") from error
            if not isinstance(message, PeerData):
                self._left.add(rank)
                self._out_of_step(f"Rank {rank} returned", what)
            if message.what != what:
                self._out_of_step(f"Rank {rank} called {message.what}", what)
            parts.append(message.data)
            if not message.more:
                return b"".join(parts)

    def _out_of_step(self, they: str, what: str) -> NoReturn:
        raise OutOfStepError(
            f"{they} while rank {self.rank} was waiting for it in {what}. "
            "Make this call on every rank, in the same order."
        )

    def _collect(self, mine: bytes, what: str) -> list[bytes]:
        """The parts of this rank and of all below it, which also go on to its parent.

        On rank 0 they are in the order of the ranks.
        """
        parts = [mine]
        for branch in self._place.branches:
            parts += _unbundle(self._receive(branch[0], what), len(branch))
        if self._place.parent is not None:
            self._send(self._place.parent, _bundle(parts), what)
            return parts
        return [parts[at] for at in sorted(range(self.size), key=self._order.__getitem__)]

    def _pass_down(self, data: bytes, what: str) -> bytes:
        """Rank 0's `data`, on every rank."""
        if self._place.parent is not None:
            data = self._receive(self._place.parent, what)
        for child in self._place.children:
            self._send(child, data, what)
        return data

    def _call(self) -> contextlib.AbstractContextManager[object]:
        self.meetings.note_call()
        return self._lock

    def all_gather(self, value: _Value, what: str) -> list[_Value]:
        if self.size == 1:
            return [value]
        with self._call():
            parts = self._collect(_dumps(value), what)
            mine = b"" if self.rank else _bundle([*parts, b"%d" % self.meetings.calls])
            *everything, calls = _unbundle(self._pass_down(mine, what), self.size + 1)
            self.meetings.calls = int(bytes(calls))
        return [pickle.loads(part) for part in everything]

    def gather(self, value: _Value, what: str) -> list[_Value] | None:
        """Every rank's value on rank 0; None on the others, which do not wait for rank 0."""
        with self._call():
            parts = self._collect(_dumps(value) if self.rank else b"", what)
        return None if self.rank else [value, *map(pickle.loads, parts[1:])]

    def scatter(self, values: Sequence[_Value] | None, what: str) -> _Value:
        """This rank's item of rank 0's `values`."""
        parent, branches = self._place.parent, self._place.branches
        with self._call():
            if parent is None:
                assert values is not None
                for branch in branches:
                    self._send(branch[0], _bundle([_dumps(values[at]) for at in branch]), what)
                return values[0]
            mine, *parts = _unbundle(self._receive(parent, what), 1 + sum(map(len, branches)))
            for branch in branches:
                self._send(branch[0], _bundle(parts[: len(branch)]), what)
                del parts[: len(branch)]
        return cast(_Value, pickle.loads(mine))

    def broadcast(self, value: _Value, what: str) -> _Value:
        if self.size == 1:
            return value
        with self._call():
            data = self._pass_down(b"" if self.rank else _dumps(value), what)
        return cast(_Value, pickle.loads(data)) if self.rank else value
