"""The meeting of ordinary tasks, with threads in the place of Spark's tasks."""

import concurrent.futures
import contextlib
import threading

import pytest

from spark_tf_runner._launch.base import Job
from spark_tf_runner._launch.tasks import meeting as meeting_module
from spark_tf_runner._launch.tasks import meeting_link
from spark_tf_runner._launch.tasks.meeting import Meeting
from spark_tf_runner._launch.tasks.turns import Turn
from spark_tf_runner._protocol import auth_socket, codec, messages, net
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._supervisor.coordination import liveness
from tests import watching

pytestmark = pytest.mark.fast


class Tasks(contextlib.ExitStack):
    def __init__(self, size, patience=60, must_give_way=lambda: False):
        super().__init__()
        self.pool = self.enter_context(concurrent.futures.ThreadPoolExecutor(8))
        setup = messages.MeetingSetup(size, 60, "", patience, net.LOOPBACK, "token")
        self.meeting = self.enter_context(contextlib.closing(Meeting(setup, must_give_way)))
        self.place = messages.MeetingPlace(net.LOOPBACK, self.meeting.port, "token")
        self.ran, self.may_end = [], threading.Event()
        self.callback(self.may_end.set)

    def start(self, rank, text="text"):
        def work(hosts, all_gather):
            self.ran.append(rank)
            said = all_gather(text)
            self.may_end.wait()
            return [said]

        return self.pool.submit(lambda: list(meeting_link.attend(self.place, rank, work)))

    def arrive_and_hold(self, rank):
        channel = auth_socket.connect(self.place.host, self.place.port, Credentials("token"), 5)
        channel.send(messages.Hello(rank, "doomed"))
        watching.wait_until(lambda: self.meeting.is_partly_filled)
        return channel


@pytest.fixture(autouse=True)
def quick_clock(monkeypatch):
    monkeypatch.setattr(liveness, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(meeting_module, "_GIVE_WAY_SECONDS", 0.05)
    monkeypatch.setattr(meeting_module, "_RESULT_SECONDS", 0.2)


def test_no_rank_goes_on_before_all_have_come_and_then_each_hears_all():
    with Tasks(2) as tasks:
        tasks.may_end.set()
        first = tasks.start(1, "b")
        watching.wait_until(lambda: tasks.meeting.is_partly_filled)
        assert tasks.ran == []
        assert tasks.start(0, "a").result() == first.result() == [["a", "b"]]


def test_a_second_copy_of_a_task_neither_runs_nor_ends_before_the_first():
    with Tasks(1) as tasks:
        first = tasks.start(0)
        watching.wait_until(lambda: tasks.ran)
        copy = tasks.start(0)
        assert not concurrent.futures.wait([copy], 0.4).done
        tasks.may_end.set()
        assert first.result() == [["text"]]
        assert isinstance(copy.result()[0], messages.Failed)
        assert tasks.ran == [0]


def test_a_task_that_is_lost_before_all_have_come_is_replaced_by_sparks_next_try():
    with Tasks(2) as tasks:
        tasks.may_end.set()
        tasks.arrive_and_hold(0).close()
        watching.wait_until(lambda: not tasks.meeting.is_partly_filled)
        both = [tasks.start(0), tasks.start(1)]
        assert [each.result() for each in both] == [[["text", "text"]]] * 2


def test_a_task_that_is_lost_later_is_named_to_the_others_and_is_not_run_again():
    with Tasks(2) as tasks:
        tasks.may_end.set()
        doomed, other = tasks.arrive_and_hold(0), tasks.start(1)
        doomed.receive()
        doomed.close()
        assert "Rank 0 on doomed went away" in codec.decode(other.result()[0][0]).failure.message
        assert "Rank 0 on doomed went away" in tasks.start(0).result()[0].failure.message
        assert tasks.ran == [1]


@pytest.mark.parametrize("why", [{"patience": 0.1}, {"must_give_way": lambda: True}])
def test_waiting_tasks_are_dismissed_and_so_are_those_that_come_later(why):
    with Tasks(2, **why) as tasks:
        for rank in (0, 1):
            assert isinstance(tasks.start(rank).result()[0], messages.Dismissed)
        assert tasks.ran == []


def test_a_task_that_cannot_reach_the_meeting_says_so_and_runs_nothing():
    with Tasks(1) as tasks:
        tasks.meeting.close()
        assert "cannot reach 127.0.0.1" in tasks.start(0).result()[0].problem
        assert tasks.ran == []


@pytest.fixture
def turns():
    made = [Turn("one", 0), Turn("one", 0), Turn("another", 0)]
    yield made
    for each in made:
        each.close()


def test_time_behind_another_run_of_the_application_does_not_count(turns):
    first, second, unrelated = turns
    second._seconds = 0.2
    second._since -= 9
    first.job = Job()
    assert not second.is_out_of_time()
    assert unrelated.is_out_of_time()
    first.job.ended.set()
    assert not second.is_out_of_time()
    watching.wait_until(second.is_out_of_time)


def test_of_two_runs_that_each_hold_some_slots_only_the_later_gives_way(turns):
    with Tasks(2) as first, Tasks(2) as second:
        for turn, tasks in zip(turns, (first, second), strict=False):
            turn.meeting, turn.job = tasks.meeting, Job()
            tasks.callback(tasks.arrive_and_hold(0).close)
        assert [each.must_give_way() for each in turns] == [False, True, False]
        assert not any(each.is_behind_another() for each in turns)
