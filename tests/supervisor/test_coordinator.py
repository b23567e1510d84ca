"""The coordinator, with the test speaking for each supervisor on a real socket."""

import contextlib
import threading
import time

import pytest

from spark_tf_runner._protocol import auth_socket, messages, net
from spark_tf_runner._protocol.failure import OUT_OF_TIME, Cause, Failure
from spark_tf_runner._protocol.spec import Program, Spec
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._protocol.topology import Topology
from spark_tf_runner._supervisor.coordination import liveness
from spark_tf_runner._supervisor.coordination.coordinator import Coordinator

pytestmark = [pytest.mark.fast, pytest.mark.timeout(30)]
BROKE = Failure(Cause.RAISED, "It broke.", 1)


@pytest.fixture
def join(monkeypatch):
    """Gives a function that connects a rank. Its first call starts a coordinator of two."""
    monkeypatch.setattr(liveness, "BEAT_SECONDS", 0.02)
    with contextlib.ExitStack() as cleanup:
        started = []

        def connect(rank, **settings):
            if not started:
                spec = Spec("id", Program.PLAIN, Topology(["worker"] * 2), [0, 0], "t", **settings)
                started.append(Coordinator(spec, net.LOOPBACK, Credentials("t")))
                # Closing waits for ranks that never came, which no test needs to sit through.
                cleanup.callback(threading.Thread(target=started[0].close, daemon=True).start)
            channel = auth_socket.connect(net.LOOPBACK, started[0].port, Credentials("t"), 10)
            cleanup.callback(channel.close)
            channel.send(messages.Hello(rank, f"host{rank}"))
            return channel

        yield connect


def next_order(channel):
    return next(each for each in channel if not isinstance(each, messages.Heartbeat))


def ready(rank):
    address = messages.RankAddress(f"host{rank}", net.LOOPBACK, 0, [])
    return messages.RankReady(address, messages.WorkerReady(rank, "python", {}), {})


def test_all_ranks_get_the_start_in_rank_order_whichever_was_ready_first(join):
    first, second = join(0), join(1)
    second.send(ready(1))
    first.send(ready(0))
    assert next_order(first) == next_order(second) == messages.Start([ready(0), ready(1)])


def test_the_others_hear_that_the_chief_is_done_and_then_that_all_are(join):
    first, second = join(0), join(1)
    second.receive()  # A heartbeat, so the coordinator knows of this rank.
    first.send(messages.Done())
    assert next_order(second) == messages.ChiefDone()
    second.send(messages.Done())
    assert next_order(second) == messages.Finish()


def test_a_rank_that_joins_late_hears_the_first_failure(join):
    second = join(1)
    second.send(messages.Failed(BROKE))
    second.send(messages.Failed(OUT_OF_TIME))
    assert next_order(second) == messages.Stop(BROKE)
    assert next_order(join(0)) == messages.Stop(BROKE)


def test_a_rank_that_hangs_up_is_named_to_the_others(join):
    first = join(0)
    join(1).close()
    assert next_order(first).failure.message.startswith("Rank 1 on host1 went away.")


def test_a_rank_that_goes_silent_is_named(join, monkeypatch):
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 0.2)
    assert "Rank 1 on host1 has not answered" in next_order(join(1)).failure.message


def test_a_rank_that_never_comes_is_named(join):
    first = join(0, start_timeout=-4.9)  # The coordinator allows 5 s more than start_timeout.
    assert next_order(first).failure.message.startswith("Ranks [1] did not reach rank 0")


def test_the_run_stops_when_its_time_is_up_without_the_driver(join):
    assert next_order(join(0, seconds_left=0.1)) == messages.Stop(OUT_OF_TIME)


def test_ranks_that_run_without_progress_are_stopped(join):
    ranks = join(0, stall_timeout=0.1), join(1)
    for each in ranks:
        each.send(messages.Running())
    assert "(stall_timeout)" in next_order(ranks[0]).failure.message


def test_progress_on_one_rank_is_no_stall(join):
    ranks = join(0, stall_timeout=1), join(1)
    for each in ranks:
        each.send(messages.Running())
    for _ in range(30):
        ranks[1].send(messages.Heartbeat(active=True))
        time.sleep(0.05)
    ranks[1].send(messages.Failed(BROKE))
    assert next_order(ranks[0]) == messages.Stop(BROKE)
