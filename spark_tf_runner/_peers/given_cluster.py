"""Linking the workers of a cluster that someone else laid out, which share no supervisor.

Rank 0 waits for the others at its own address in the cluster. Nodes on several hosts need the
user's token. On one host, rank 0 can make one and hand it to the other processes of its user.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import auth_socket, net, ports
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner.errors import ConfigError

HOW_TO_MAKE_A_TOKEN = (
    "Make one with `python -c 'import secrets; print(secrets.token_hex(32))'`, and set "
    f"{auth_socket.TOKEN_VARIABLE} to it on every node."
)
_TOKEN_BYTES = 32


def require_one_host(addresses: Sequence[str]) -> None:
    """Raise for nodes that have no token in common, unless all are on this host."""
    for host in dict.fromkeys(map(net.host_of, addresses)):
        if not net.is_this_host(host):
            raise ConfigError(
                f"The cluster has a node on another host, {host}, so its nodes need a secret in "
                f"common. {HOW_TO_MAKE_A_TOKEN}"
            )


@contextlib.contextmanager
def _handing_out_a_token(name: str) -> Iterator[str]:
    token = secrets.token_bytes(_TOKEN_BYTES)

    def hand_out() -> None:
        with contextlib.suppress(OSError):  # The listener has been shut down.
            while True:
                with listener.accept()[0] as asking, contextlib.suppress(OSError):
                    if net.is_own_user(asking):
                        asking.sendall(token)

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name)
        listener.listen()
        threading.Thread(target=hand_out, daemon=True).start()
        try:
            yield token.hex()
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def _fetch_the_token(name: str) -> str:
    """Wait for rank 0 to offer it. The supervisor ends the wait at `start_timeout`."""
    while True:
        with socket.socket(socket.AF_UNIX) as sock, contextlib.suppress(OSError):
            sock.connect(name)
            if net.is_own_user(sock) and (token := sock.recv(_TOKEN_BYTES)):
                return token.hex()
        time.sleep(0.05)


def join(
    rank: int, addresses: Sequence[str], credentials: Credentials, is_shared: bool, seconds: float
) -> PeerGroup:
    """`is_shared` says whether all nodes have the token of these credentials."""
    peers, port = PeerGroup(rank, len(addresses)), net.port_of(addresses[0])
    host, *others = map(net.host_of, addresses)
    if rank == 0 or net.is_this_host(host):
        host = net.own_address(host, others)
    with contextlib.ExitStack() as stack:
        if not is_shared:
            require_one_host(addresses)
            name = f"\0spark-tf-runner-{os.geteuid()}-{net.join(host, port)}"
            token = (
                _fetch_the_token(name) if rank else stack.enter_context(_handing_out_a_token(name))
            )
            credentials = replace(credentials, token=token)
        if rank == 0:
            peers.listen(host, replace(credentials, ports=ports.to_text(range(port, port + 1))))
        else:
            auth_socket.wait_for_peer(host, port, credentials, seconds)
        peers.join(host, port, credentials, seconds)
    return peers
