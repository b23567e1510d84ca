"""The coordinator runs beside rank 0's supervisor, and decides when an attempt starts and ends.

It starts the workers when all ranks are ready, and finishes when all are done. It stops them all
when one fails or is lost, when the run's time is up, and when no worker makes progress
(`stall_timeout`). Spark's own barrier calls are not used for this, because they take a second
each and cost the executor if its task is killed in one.
"""

from __future__ import annotations

import threading
import time

from spark_tf_runner._protocol import Message, auth_socket, messages
from spark_tf_runner._protocol.failure import OUT_OF_TIME, Cause, Failure
from spark_tf_runner._protocol.framing import Channel
from spark_tf_runner._protocol.spec import Spec
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._supervisor.coordination import liveness
from spark_tf_runner._supervisor.coordination.stalls import StallWatch


class Coordinator:
    def __init__(self, spec: Spec, ip: str, credentials: Credentials) -> None:
        self._spec = spec
        self._lock = threading.Lock()
        self._channels: dict[int, Channel] = {}
        self._hosts: dict[int, str] = {}
        self._silence: dict[int, float] = {}  # Seconds, for each rank that is still connected.
        self._ready: dict[int, messages.RankReady] = {}
        self._running: set[int] = set()
        self._done: set[int] = set()
        self._ending: messages.Finish | messages.Stop | None = None
        self._began = time.monotonic()
        self._stalls = StallWatch(spec)
        self._listener = auth_socket.Listener(ip, credentials, self._serve)
        self.port = self._listener.port
        self._ticker = liveness.Ticker(self._tick)

    def _broadcast(self, message: Message) -> None:
        for channel in self._channels.values():
            channel.tell(message)

    def _end(self, ending: messages.Finish | messages.Stop) -> None:
        """The first ending stands, so that all ranks hear the same."""
        if self._ending is None:
            self._ending = ending
            self._broadcast(ending)

    def _stop(self, failure: Failure) -> None:
        self._end(messages.Stop(failure))

    def _serve(self, channel: Channel) -> None:
        rank = None
        for message in channel:
            with self._lock:
                if isinstance(message, messages.Hello):
                    rank = message.rank
                    self._channels[rank], self._hosts[rank] = channel, message.host
                    if self._ending is not None:
                        channel.tell(self._ending)
                if rank is not None:
                    self._silence[rank] = 0
                    self._handle(rank, message)
        if rank is not None:
            with self._lock:
                self._stop(liveness.lost(rank, self._hosts[rank], silent=False))
                del self._silence[rank]

    def _handle(self, rank: int, message: Message) -> None:
        size = self._spec.size
        match message:
            case messages.Heartbeat(active=True):
                self._stalls.note_progress()
            case messages.RankReady():
                self._ready[rank] = message
                if len(self._ready) == size:
                    self._broadcast(messages.Start([self._ready[each] for each in range(size)]))
            case messages.Running():
                self._running.add(rank)
            case messages.Failed(failure):
                self._stop(failure)
            case messages.Done():
                self._done.add(rank)
                if len(self._done) == size:
                    self._end(messages.Finish())
                elif rank == 0:
                    self._broadcast(messages.ChiefDone())

    def _tick(self, seconds: float) -> None:
        spec = self._spec
        with self._lock:
            self._broadcast(messages.Heartbeat())
            for rank in self._silence:
                self._silence[rank] += seconds
                if self._silence[rank] > liveness.SILENCE_SECONDS:
                    self._stop(liveness.lost(rank, self._hosts[rank], silent=True))
            age = time.monotonic() - self._began
            missing = sorted(set(range(spec.size)) - set(self._channels))
            if missing and age > spec.start_timeout + 5:
                text = f"Ranks {missing} did not reach rank 0 within start_timeout."
                self._stop(Failure(Cause.LOST, text, missing[0], collateral=True))
            if spec.seconds_left is not None and age > spec.seconds_left:
                self._stop(OUT_OF_TIME)
            if len(self._running) == spec.size:
                match self._stalls.note_time(seconds):
                    case messages.Stop() as stop:
                        self._end(stop)
                    case messages.ShowStack() as request:
                        self._broadcast(request)

    def close(self) -> None:
        """Wait a moment for the supervisors to hang up, so that each has heard how it ended."""
        for _ in range(300):
            if len(self._channels) == self._spec.size and not self._silence:
                break
            time.sleep(0.01)
        self._ticker.stop()
        self._listener.close()
