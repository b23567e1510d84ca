"""A supervisor's live channel to the driver.

The driver may be unreachable, slow or cut off, and training never waits for it. Output and
progress are dropped while it is behind. Events and all other messages keep their order.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Literal

from spark_tf_runner._protocol import Message, auth_socket, events, messages
from spark_tf_runner._protocol.framing import Channel
from spark_tf_runner._protocol.spec import Spec
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._supervisor.event_log import EventLog

PATIENCE = 60  # Seconds to wait for a driver that is connected but takes nothing more.
_CONNECT_SECONDS = 5
_BEHIND = 128  # The length of the queue at which the driver counts as behind.


class DriverLink:
    """Passes the driver's messages to `post`, and `DriverLost` when the channel ends."""

    def __init__(
        self,
        spec: Spec,
        credentials: Credentials,
        hello: messages.Hello,
        post: Callable[[Message], None],
    ) -> None:
        self.log = EventLog(hello.rank)
        # "events" stands for all that the log holds unsent when its turn comes.
        self._outbox: queue.SimpleQueue[Message | Literal["events", "end"]] = queue.SimpleQueue()
        self._outbox.put(hello)
        self._events_are_queued = False
        self._channel: Channel | None = None
        self._post = post
        self._down = threading.Event()
        self._sender = threading.Thread(target=self._connect, args=(spec, credentials), daemon=True)
        self._sender.start()

    def _connect(self, spec: Spec, credentials: Credentials) -> None:
        with contextlib.suppress(OSError):
            if spec.live_host is not None:
                channel = auth_socket.connect(
                    spec.live_host, spec.live_port, credentials, _CONNECT_SECONDS
                )
                self._channel = channel
                threading.Thread(target=self._receive_all, args=(channel,), daemon=True).start()
                self._send_all(channel)
        self._down.set()
        if self._channel is None:
            self._post(messages.DriverLost())

    def _send_all(self, channel: Channel) -> None:
        while (item := self._outbox.get()) != "end":
            if isinstance(item, str):
                self._events_are_queued = False
                for chunk in self.log.take_unsent():
                    channel.send(chunk)
            else:
                channel.send(item)

    def _receive_all(self, channel: Channel) -> None:
        for message in channel:
            if isinstance(message, messages.EventsReceived):
                self.log.confirm(message.count)
            else:
                self._post(message)
        self._down.set()
        self._post(messages.DriverLost())

    def tell(self, message: Message) -> None:
        """Queue a message, however far behind the driver is."""
        self._outbox.put(message)

    def offer(self, message: Message) -> None:
        """Queue a message unless the driver is behind."""
        if self._outbox.qsize() < _BEHIND:
            self._outbox.put(message)

    def emit(self, event: events.Event) -> None:
        if isinstance(event, events.Progress | events.RowProgress):
            self.offer(event)
            return
        self.log.add(event)
        if not self._events_are_queued:
            self._events_are_queued = True
            self._outbox.put("events")

    def push(self, message: Message) -> bool:
        """Queue a large message once the queue is short. False if the driver does not take it."""
        is_queued = self._wait_until_below(self._outbox.qsize, 4)
        if is_queued:
            self._outbox.put(message)
        return is_queued

    def wait_for_events_to_fit(self, room: int) -> None:
        """Give a slow driver time, until at most `room` bytes of events are unconfirmed."""
        self._wait_until_below(lambda: self.log.unconfirmed_bytes, room + 1)

    def _wait_until_below(self, backlog: Callable[[], int], limit: int) -> bool:
        """False if the channel ends, or if the backlog does not shrink for a long time."""
        least, since = backlog(), time.monotonic()
        while not self._down.is_set() and time.monotonic() < since + PATIENCE:
            now = backlog()
            if now < limit:
                return True
            if now < least:
                least, since = now, time.monotonic()
            self._down.wait(0.005)
        return False

    def close(self) -> None:
        self._outbox.put("end")
        if self._channel is not None:
            self._sender.join(2)
            self._channel.close()
