"""Ranks as threads of the test's own process."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

from spark_tf_runner._collectives import connecting
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import net
from spark_tf_runner._protocol.tls import Credentials


def on_each(items, function):
    """What each call returned or raised."""
    with ThreadPoolExecutor(len(items)) as pool:
        futures = [pool.submit(function, *pair) for pair in enumerate(items)]
    return [each.exception() or each.result() for each in futures]


def on_hosts_of(ranks):
    """Inside it, a rank finds the Unix sockets only of those in its own group of so many ranks."""
    original = connecting._first_of_the_host

    def from_a_host(peers, addresses, near):
        seen = [
            each if peers.rank // ranks == rank // ranks else replace(each, local_name="\0absent")
            for rank, each in enumerate(addresses)
        ]
        return original(peers, seen, near)

    return mock.patch.object(connecting, "_first_of_the_host", from_a_host)


@contextlib.contextmanager
def joined(size):
    """Gives the `PeerGroup` of each rank."""
    peers = [PeerGroup(rank, size) for rank in range(size)]
    credentials = Credentials("token")
    port = peers[0].listen(net.LOOPBACK, credentials)
    try:
        errors = on_each(peers, lambda _, each: each.join(net.LOOPBACK, port, credentials, 10))
        assert errors == [None] * size
        yield peers
    finally:
        for each in peers:
            each.close()
