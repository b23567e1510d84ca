"""Where the tasks of an ordinary stage find each other, as those of a barrier stage do in Spark.

Spark starts ordinary tasks one by one, and may start one twice: after a failure, or to speculate.
So each task first asks here for its rank, and goes on only when all ranks are taken. From then on
no rank is given out again, which is why the user's function cannot run twice.

The meeting is a part of the caller's process. If the tasks cannot reach that, `main` holds it on
an executor.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable

from spark_tf_runner._protocol import auth_socket, codec, messages
from spark_tf_runner._protocol.failure import Failure
from spark_tf_runner._protocol.framing import Channel
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._supervisor.coordination import liveness
from spark_tf_runner._supervisor.warm import process_table

# Spark keeps the result of whichever copy of a task ends first. A second copy therefore ends only
# when the first one's result has had this long to reach the driver.
_RESULT_SECONDS = 30
_GIVE_WAY_SECONDS = 1.0
_LINGER_SECONDS = 1.0


class Meeting:
    """Gives out each rank once, and serves one all-gather.

    Tasks that have waited `setup.patience` seconds for the next one are dismissed, so that their
    slots become free. So are they after a second, if `must_give_way` says so.
    """

    def __init__(
        self, setup: messages.MeetingSetup, must_give_way: Callable[[], bool] = lambda: False
    ) -> None:
        self._setup, self._must_give_way = setup, must_give_way
        self._changed = threading.Condition()
        self._present: dict[int, Channel] = {}
        self._hosts: dict[int, str] = {}
        self._said: dict[int, str] = {}
        self._lost: set[int] = set()
        self._first_arrival, self._last_arrival, self._first_departure = (math.inf,) * 3
        self._dismissal: messages.Dismissed | None = None
        self._is_closed = False
        self.is_complete = False
        # Nothing needs to be reported, since a connection that breaks counts as a lost rank.
        credentials = Credentials(setup.token, ports=setup.ports)
        self._listener = auth_socket.Listener(setup.ip, credentials, self._serve)
        self.port = self._listener.port
        self._ticker = liveness.Ticker(self._tick)

    @property
    def is_partly_filled(self) -> bool:
        return bool(self._present) and not self.is_complete and self._dismissal is None

    @property
    def is_over(self) -> bool:
        """Whether all tasks that came have left, and none that Spark may still send can go on."""
        has_ended = self.is_complete or self._dismissal is not None
        return self._is_closed or (has_ended and not self._present)

    def _serve(self, channel: Channel) -> None:
        channel.keep_alive()
        received = iter(channel)
        match next(received, None):
            case messages.Hello(rank, host) if self._admit(rank, host, channel):
                has_finished = False
                for message in received:
                    if isinstance(message, messages.Said):
                        self._note(rank, message.text)
                    has_finished = isinstance(message, messages.Done)
                self._leave(rank, has_finished)
            case messages.Stop():
                self._is_closed = True
        channel.close()

    def _admit(self, rank: int, host: str, channel: Channel) -> bool:
        with self._changed:
            while rank in self._hosts or self._dismissal is not None:
                if self._dismissal is not None:
                    channel.tell(self._dismissal)
                    return False
                has_waited = time.monotonic() > self._first_departure + _RESULT_SECONDS
                if rank in self._lost or has_waited or self._is_closed:
                    channel.tell(messages.Stop(self._loss(rank)))
                    return False
                self._changed.wait(liveness.BEAT_SECONDS)
            self._present[rank], self._hosts[rank] = channel, host
            self._last_arrival = time.monotonic()
            self._first_arrival = min(self._first_arrival, self._last_arrival)
            if len(self._hosts) == self._setup.size:
                self.is_complete = True
                self._tell_all(self._hosts)
            return True

    def _loss(self, rank: int) -> Failure:
        return liveness.lost(rank, self._hosts[rank], silent=False)

    def _tell_all(self, texts: dict[int, str]) -> None:
        for channel in self._present.values():
            channel.tell(messages.Gathered([texts[rank] for rank in range(self._setup.size)]))

    def _note(self, rank: int, text: str) -> None:
        with self._changed:
            if rank not in self._said:
                self._said[rank] = text
                if len(self._said) == self._setup.size:
                    self._tell_all(self._said)

    def _note_loss(self, rank: int) -> None:
        """Answer the all-gather for a rank that never will, so that the others stop."""
        self._note(rank, codec.to_text(messages.Failed(self._loss(rank))))

    def _leave(self, rank: int, has_finished: bool) -> None:
        with self._changed:
            del self._present[rank]
            if not self.is_complete:
                del self._hosts[rank]  # Nothing has run, so Spark's next try may take the rank.
            elif has_finished:
                self._first_departure = min(self._first_departure, time.monotonic())
            else:
                self._lost.add(rank)
                self._note_loss(rank)
            self._changed.notify_all()

    def _tick(self, seconds: float) -> None:
        with self._changed:
            now = time.monotonic()
            idle = now - self._last_arrival
            if self.is_complete and idle > self._setup.start_timeout + liveness.SILENCE_SECONDS:
                for rank in range(self._setup.size):
                    self._note_loss(rank)
            gives_way = idle > _GIVE_WAY_SECONDS and self.is_partly_filled and self._must_give_way()
            if gives_way or (self.is_partly_filled and idle > self._setup.patience):
                self._dismissal = messages.Dismissed(now - self._first_arrival)
                for channel in self._present.values():
                    channel.tell(self._dismissal)
                self._changed.notify_all()

    def close(self) -> None:
        self._is_closed = True
        self._ticker.stop()
        self._listener.close()


def main() -> None:
    """Hold a meeting until it is over, or until the executor's process has ended."""
    meeting = Meeting(codec.from_text(sys.stdin.read(), messages.MeetingSetup))
    print(meeting.port, flush=True)
    owner = int(sys.argv[1])
    started = process_table.start_time(owner)
    seconds_over = 0.0
    # The tasks that were still pending at a dismissal come now, and must hear of it too.
    while seconds_over < _LINGER_SECONDS and process_table.start_time(owner) == started:
        time.sleep(0.2)
        seconds_over += 0.2 * meeting.is_over
    meeting.close()
