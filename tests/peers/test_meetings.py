"""Ranks find out whether all of them make a call, and none waits for one that will not come."""

import threading
import time

import pytest

from spark_tf_runner._peers import meetings
from tests.collectives.threads import joined, on_each

pytestmark = pytest.mark.fast


def on_all_ranks(size, function):
    with joined(size) as groups:
        return on_each(groups, lambda _, peers: function(peers))


def test_a_slow_rank_is_waited_for():
    def meet(peers):
        time.sleep(0.1 * peers.rank)
        return [peers.meetings.all_come_to("call") for _ in range(2)]

    assert on_all_ranks(3, meet) == [[True, True]] * 3


@pytest.mark.parametrize("caller", [0, 2])
def test_a_rank_goes_on_alone_once_the_others_are_in_a_collective(caller):
    def meet(peers):
        alone = peers.rank == caller and not peers.meetings.all_come_to("first")
        return peers.all_gather(alone, "next")[caller], peers.meetings.all_come_to("second")

    assert on_all_ranks(3, meet) == [(True, True)] * 3


@pytest.mark.parametrize("caller", [0, 1])
def test_a_rank_goes_on_alone_if_the_others_wait_for_it_in_another_way(caller, monkeypatch):
    monkeypatch.setattr(meetings, "_IDLE_SECONDS", 0.1)
    done = threading.Event()

    def meet(peers):
        if peers.rank == caller and not peers.meetings.all_come_to("call"):
            done.set()
        return done.wait(20)

    assert on_all_ranks(2, meet) == [True, True]
