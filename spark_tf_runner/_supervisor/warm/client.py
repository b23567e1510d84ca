"""A supervisor's side of `keep_warm`: finding or starting the fork server, and asking it."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import threading
import time
from collections.abc import Sequence

from spark_tf_runner._protocol import Message, codec, messages, net, python_command
from spark_tf_runner._protocol.framing import Channel
from spark_tf_runner._supervisor.warm import address, process_table, server

_TRIES = 3
_unfit: set[str] = set()  # Addresses whose server said that it cannot fork.


class ForkedWorker:
    """A worker that a fork server made. It has `pid` and `wait`, as a `Popen` has."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self.pid, self._channel = pid, channel
        self._started = process_table.start_time(pid)

    def wait(self) -> int | None:
        """The exit status, or None if the server was killed, since only a parent learns it."""
        with contextlib.closing(self._channel):
            for message in self._channel:
                if isinstance(message, messages.WorkerExited):
                    return message.code
        while self._started is not None and process_table.start_time(self.pid) == self._started:
            time.sleep(0.05)
        return None


class ForkClient:
    """Gets one worker. `give_up` may be called from another thread."""

    def __init__(self, setup: messages.ForkServerSetup, request: messages.ForkRequest) -> None:
        self._setup, self._request = setup, request
        self._connection: socket.socket | None = None
        self._lock = threading.Lock()
        self._has_given_up = False

    def fork(self, descriptors: Sequence[int]) -> ForkedWorker | None:
        """Waits for the server's import if need be. None if the worker has to start cold.

        `descriptors` are the worker's link to its supervisor, its stdout and its stderr.
        """
        with contextlib.suppress(OSError):
            where = address.of_server(self._setup.key, self._setup.module, self._request.env)
            for _ in range(_TRIES):  # A server that is found may be out of date, or about to end.
                if self._has_given_up or where in _unfit:
                    break
                is_new = self._start_unless_running(where)
                if (worker := self._ask(where, descriptors)) is not None:
                    return worker
                if is_new:
                    break
        return None

    def give_up(self) -> None:
        """Make `fork` return, if it is still waiting."""
        with self._lock, contextlib.suppress(OSError):
            self._has_given_up = True
            if self._connection is not None:
                self._connection.shutdown(socket.SHUT_RDWR)

    def _ask(self, where: str, descriptors: Sequence[int]) -> ForkedWorker | None:
        connection = socket.socket(socket.AF_UNIX)
        channel = Channel(connection)
        try:
            connection.connect(where)
            with self._lock:
                if self._has_given_up:
                    raise ConnectionError
                self._connection = connection
            _send(connection, self._setup.key, self._request, descriptors)
            if isinstance(answer := channel.receive(), messages.Forked):
                return ForkedWorker(answer.pid, channel)
        except OSError:
            time.sleep(0.01)  # Another supervisor may have bound the name and not yet listen.
        finally:
            with self._lock:
                self._connection = None
        channel.close()
        return None

    def _start_unless_running(self, where: str) -> bool:
        """The socket listens before the server has started, so requests wait in its backlog."""
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(where)
            except OSError:
                return False
            listener.listen(1024)
            process = subprocess.Popen(
                python_command.calling_main(server.__name__, str(listener.fileno())),
                env=self._request.env,
                stdin=subprocess.PIPE,
                # Python must see pipes at its start, because the workers inherit its streams.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

        def attend() -> None:
            process.communicate(codec.to_text(self._setup).encode())
            if process.returncode == server.CANNOT_FORK:
                _unfit.add(where)

        threading.Thread(target=attend, daemon=True).start()
        for other in address.of_all_servers(self._setup.key) - {where}:
            _retire_if_idle(other, self._setup.key)
        return True


def _send(
    connection: socket.socket, key: str, request: Message, descriptors: Sequence[int]
) -> None:
    if not net.is_own_user(connection):
        raise ConnectionError("Another user holds the fork server's address.")
    socket.send_fds(connection, [key.encode()], descriptors)
    connection.sendall(f"{codec.to_text(request)}\n".encode())


def _retire_if_idle(where: str, key: str) -> None:
    """Servers for settings that are not in use go, so that a sweep does not fill the memory."""
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError):
        connection.settimeout(1)
        connection.connect(where)
        _send(connection, key, messages.RetireIfIdle(), [])
