"""The driver's end of the live channel, on which supervisors send output, events and a result."""

from __future__ import annotations

import contextlib
import queue
import tempfile
import threading
from typing import IO

from spark_tf_runner._protocol import Message, auth_socket, messages
from spark_tf_runner._protocol.failure import Failure
from spark_tf_runner._protocol.framing import Channel
from spark_tf_runner._protocol.tls import Credentials

_MAX_QUEUED = 256


class LiveChannel:
    """Collects the supervisors' messages in `inbox`, and a result in `result_file`.

    While the inbox is full nothing more is read, so a slow caller holds no backlog in memory.
    """

    def __init__(self) -> None:
        self.inbox: queue.Queue[tuple[int, Message]] = queue.Queue(_MAX_QUEUED)
        self.channels: dict[int, Channel] = {}
        self.result_file: IO[bytes] | None = None
        self.failures: list[Failure] = []  # For bytes that were changed on their way here.
        self._listener: auth_socket.Listener | None = None
        self._hung_up = threading.Event()

    def listen(self, host: str, token: str, ports: str) -> int:
        """Returns the port."""
        credentials = Credentials(token, self.failures.append, ports=ports)
        self._listener = auth_socket.Listener(host, credentials, self._serve)
        return self._listener.port

    def tell_all(self, message: Message) -> None:
        for channel in list(self.channels.values()):
            channel.tell(message)

    def _serve(self, channel: Channel) -> None:
        rank = None
        for message in channel:
            if isinstance(message, messages.Hello):
                rank = message.rank
                self.channels[rank] = channel
            if rank is None or not self._take(rank, message, channel):
                break
        channel.close()

    def _take(self, rank: int, message: Message, channel: Channel) -> bool:
        """False if it cannot be taken. Hanging up then makes the supervisor use another way."""
        if isinstance(message, messages.ResultChunk):
            return self._append_to_result(message.data)
        if isinstance(message, messages.ResultEnd):
            channel.tell(messages.ResultReceived())
            return True
        while not self._hung_up.is_set():
            with contextlib.suppress(queue.Full):
                self.inbox.put((rank, message), timeout=0.2)
                if isinstance(message, messages.Events):
                    channel.tell(messages.EventsReceived(message.first + len(message.events)))
                return True
        return False

    def _append_to_result(self, data: bytes) -> bool:
        """It goes to an unnamed file, so that its bytes and its value are not both in memory."""
        try:
            if self.result_file is None:
                self.result_file = tempfile.TemporaryFile()  # noqa: SIM115
            self.result_file.write(data)
            self.result_file.flush()
        except OSError:
            return False
        return True

    def hang_up(self) -> None:
        self._hung_up.set()
        if self._listener is not None:
            self._listener.close()

    def close(self) -> None:
        if self.result_file is not None:
            with contextlib.suppress(OSError):  # Closing writes again what a full disk refused.
                self.result_file.close()
