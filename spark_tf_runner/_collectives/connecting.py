"""Opening a rank's links to others: shared memory within its host, and TCP between the hosts.

Each rank listens on a port, and on a Unix socket with a random name. Ranks count as being on one
host if they can reach the Unix socket of the first of them, and all can map the same memory. Host
names are not compared, because containers may share one, or have different ones.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from spark_tf_runner._collectives import host, links, native
from spark_tf_runner._collectives.circle import Circle
from spark_tf_runner._collectives.host import Host
from spark_tf_runner._collectives.links import Link
from spark_tf_runner._collectives.route import Route
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import auth_socket, net
from spark_tf_runner._protocol.framing import Channel

_SECONDS = 10  # The time allowed for each step of reaching another rank.
_RANK = struct.Struct("!I")
_ACCEPTED = b"+"


@dataclass(frozen=True)
class _Address:
    host: str
    port: int
    local_name: str | None  # None if the system gives no Unix socket.
    has_native_code: bool


def connect(peers: PeerGroup, own_host: str, what: str) -> Route | None:
    """All ranks must call it. Returns None on all if any could not reach one that it sends to."""
    near: dict[int, socket.socket] = {}  # Between the first rank of this host and its others.
    far: dict[int, socket.socket] = {}  # From the ranks of other hosts that send to this one.

    def accept(channel: Channel) -> None:
        sock = channel.detach()
        _accept(sock, near if sock.family == socket.AF_UNIX else far)

    with contextlib.ExitStack() as listening, contextlib.ExitStack() as on_failure:
        on_failure.callback(_close_all, near)
        on_failure.callback(_close_all, far)
        listener, local_name = auth_socket.Listener(own_host, peers.credentials, accept), None
        listening.callback(listener.stop_listening)
        with contextlib.suppress(OSError):
            local = auth_socket.LocalListener(peers.credentials, accept)
            listening.callback(local.stop_listening)
            local_name = local.name
        mine = _Address(own_host, listener.port, local_name, native.library() is not None)
        addresses = peers.all_gather(mine, what)
        route = _within_the_host(peers, addresses, near, what)
        on_failure.callback(route.close)
        if len(route.hosts) > 1:
            if not all(peers.all_gather(_open_circle(route, peers, addresses), what)):
                return None
            if route.circle is not None:
                route.circle.incoming = {rank: _link(sock, rank) for rank, sock in far.items()}
        on_failure.pop_all()
    return route


def _close_all(sockets: dict[int, socket.socket]) -> None:
    for each in sockets.values():
        links.close(each)


def _first_of_the_host(
    peers: PeerGroup, addresses: Sequence[_Address], near: dict[int, socket.socket]
) -> int:
    """Connect to the first rank of this host. An attempt for any other host fails at once."""
    for rank, address in enumerate(addresses[: peers.rank]):
        if (name := address.local_name) is not None:
            with contextlib.suppress(OSError):
                channel = auth_socket.connect_locally(name, peers.credentials, _SECONDS)
                near[rank] = _introduce(channel.detach(), peers.rank)
                return rank
    return peers.rank


def _within_the_host(
    peers: PeerGroup, addresses: Sequence[_Address], near: dict[int, socket.socket], what: str
) -> Route:
    """Find out which ranks share hosts. Those of a host that cannot share memory count as apart."""
    first = _first_of_the_host(peers, addresses, near)
    firsts, made = peers.all_gather(first, what), None
    members = [rank for rank, each in enumerate(firsts) if each == first]
    if first in members and len(members) > 1:
        is_native = all(addresses[each].has_native_code for each in members)
        library = native.library() if is_native else None
        sockets = {each: near[each] for each in (members[1:] if first == peers.rank else [first])}
        with contextlib.suppress(OSError), _memory(members, peers.rank, sockets) as memory:
            made = Host(members, peers.rank, sockets, memory, library)
    if made is None:
        _close_all(near)  # The others of this host must not wait for the memory.
    said = zip(firsts, peers.all_gather(made is not None, what), strict=True)
    apart = {each for each, has_memory in said if not has_memory}
    hosts: dict[tuple[int, int], list[int]] = {}
    for rank, each in enumerate(firsts):
        hosts.setdefault((each, rank if each in apart else each), []).append(rank)
    if first in apart:
        _close_all(near)
    return Route(peers.rank, list(hosts.values()), None if first in apart else made)


@contextlib.contextmanager
def _memory(members: list[int], rank: int, sockets: dict[int, socket.socket]) -> Iterator[int]:
    """The descriptor of the host's memory, which its first rank makes and sends to the others."""
    with contextlib.ExitStack() as stack:
        if rank == members[0]:
            memory = stack.enter_context(host.new_memory(len(members)))
            for each in sockets.values():
                socket.send_fds(each, [_ACCEPTED], [memory])
        elif received := socket.recv_fds(sockets[members[0]], len(_ACCEPTED), 1)[1]:
            memory = received[0]
            stack.callback(os.close, memory)
        else:
            raise ConnectionError("The descriptor of the shared memory did not arrive.")
        for each in sockets.values():
            each.settimeout(None)
        yield memory


def _open_circle(route: Route, peers: PeerGroup, addresses: Sequence[_Address]) -> bool:
    """Link this rank to those of other hosts that it sends to, and return whether that worked."""
    if route.index >= route.circles:
        return True
    route.circle = Circle([each[route.index] for each in route.hosts], peers.rank)
    try:
        for rank in route.circle.receivers:
            to = addresses[rank]
            channel = auth_socket.connect(
                to.host, to.port, peers.credentials, _SECONDS, for_tensors=True
            )
            route.circle.outgoing[rank] = _link(_introduce(channel.detach(), peers.rank), rank)
    except OSError:
        return False
    return True


def _introduce(sock: socket.socket, own_rank: int) -> socket.socket:
    """Send this rank's number, and wait until the other end has noted it."""
    try:
        sock.settimeout(_SECONDS)
        sock.sendall(_RANK.pack(own_rank))
        if sock.recv(len(_ACCEPTED)) != _ACCEPTED:
            raise ConnectionError("The other rank could not make its end of the link.")
    except BaseException:
        sock.close()
        raise
    return sock


def _accept(sock: socket.socket, by_rank: dict[int, socket.socket]) -> None:
    """The other end of `_introduce`. If it fails, that end sees the connection close."""
    try:
        sock.settimeout(_SECONDS)
        (peer,) = _RANK.unpack(sock.recv(_RANK.size))
        by_rank[peer] = sock
        sock.sendall(_ACCEPTED)
    except (OSError, struct.error):
        sock.close()


def _link(sock: socket.socket, peer: int) -> Link:
    net.keep_alive(sock)
    return Link(sock, peer)
