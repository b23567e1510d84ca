"""The peer group and its tree, with threads for ranks."""

import contextlib
import itertools
import math
import threading
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_tf_runner._peers import group, tree
from spark_tf_runner._peers.group import OutOfStepError, PeerGroup, PeerLostError
from tests.collectives.threads import joined, on_each

pytestmark = pytest.mark.fast


def assert_all_operations_work(peers):
    ranks = list(range(len(peers)))

    def work(rank, each):
        return (
            each.all_gather(rank, "test"),
            each.gather(rank, "test"),
            each.scatter(None if rank else [-at for at in ranks], "test"),
            each.broadcast(f"from {rank}", "test"),
        )

    assert on_each(peers, work) == [(ranks, None if at else ranks, -at, "from 0") for at in ranks]


@pytest.mark.parametrize("size", [1, 2, 5, 6, 23])
def test_values_reach_their_ranks_and_no_rank_talks_to_more_than_five(size):
    with joined(size) as peers:
        assert_all_operations_work(peers)
    assert max(len(each._channels) for each in peers) <= 5


@pytest.mark.parametrize("size", [2, 6, 64, 100, 512])
def test_the_way_up_the_tree_and_down_again_has_about_log_n_hops(size):
    places = [tree.place_of(rank, ["here"] * size) for rank in range(size)]
    depths = [0]
    for rank, place in enumerate(places[1:], start=1):
        assert rank in places[place.parent].children
        depths.append(depths[place.parent] + 1)
    assert 2 * max(depths) <= math.ceil(math.log2(size)) + 1


@given(st.lists(st.sampled_from("abcdefg"), min_size=1, max_size=40))
def test_a_value_reaches_each_other_host_once(hosts):
    places = [tree.place_of(rank, hosts) for rank in range(len(hosts))]
    entered = [host for host, x in zip(hosts, places, strict=True) if hosts[x.parent or 0] != host]
    assert sorted(entered) == sorted({*hosts} - {hosts[0]})
    assert max(len(each.children) for each in places) <= tree.MAX_CHILDREN
    assert [0, *itertools.chain(*places[0].branches)] == tree.order_of(hosts)


def test_values_reach_their_ranks_if_the_hosts_take_turns():
    join, here = PeerGroup.join, threading.local()

    def join_from_one_of_three_hosts(peers, *arguments):
        here.address = f"127.0.0.{1 + peers.rank % 3}"
        join(peers, *arguments)

    with (
        mock.patch.object(PeerGroup, "join", join_from_one_of_three_hosts),
        mock.patch.object(group.net, "source_toward", lambda host: here.address),
        joined(8) as peers,
    ):
        assert_all_operations_work(peers)
        assert [each._place.parent for each in peers] == [None, 0, 0, 0, 1, 2, 3, 1]


def test_ranks_that_can_reach_only_rank_0_talk_through_it(monkeypatch):
    greet = PeerGroup._greet

    def firewalled(peers, *arguments):
        if peers.rank == 2 and peers._channels:
            raise TimeoutError
        return greet(peers, *arguments)

    monkeypatch.setattr(group, "_PARENT_SECONDS", 0.2)
    with mock.patch.object(PeerGroup, "_greet", firewalled), joined(9) as peers:
        assert_all_operations_work(peers)
    assert [len(each._channels) for each in peers] == [8, *[1] * 8]


@pytest.mark.parametrize(
    ("instead", "kind", "text"),
    [
        (PeerGroup.leave, OutOfStepError, "Rank 2 returned while rank 1 was waiting for it in fit"),
        (lambda each: each.gather(0, "save"), OutOfStepError, "Rank 2 called save while rank 1"),
        (lambda each: None, PeerLostError, "Lost the connection to rank 2 in fit"),
    ],
)
def test_a_rank_deep_in_the_tree_that_does_something_else_is_named(instead, kind, text):
    def work(rank, each):
        with contextlib.closing(each):
            return instead(each) if rank == 2 else each.all_gather(0, "fit")

    with joined(9) as peers:
        errors = on_each(peers, work)
    assert (type(errors[1]), text in str(errors[1])) == (kind, True)
    assert {type(each) for each in (errors[0], *errors[3:])} == {PeerLostError}


def test_ranks_that_have_all_left_can_make_calls_together_again():
    with joined(9) as peers:
        on_each(peers, lambda _, each: (each.leave(), each.wait_until_all_left()))
        assert_all_operations_work(peers)
