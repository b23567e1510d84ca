"""The fork server: it imports the worker's libraries once, and forks a worker for each request.

It ends when it has been idle for `keep_warm` seconds, when its owner (the executor, or in local
mode the caller) ends, or when its import is out of date. It then takes no more requests, but
stays until its workers have ended, to tell their supervisors how they did.
"""

from __future__ import annotations

import contextlib
import hmac
import importlib
import os
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from spark_tf_runner._protocol import Message, codec, messages, net
from spark_tf_runner._protocol.framing import Channel
from spark_tf_runner._supervisor import reaper
from spark_tf_runner._supervisor.warm import import_record, process_table

CANNOT_FORK = 3  # The exit status if the import left the process unfit to be forked.
_POLL_SECONDS = 0.2
_REQUEST_SECONDS = 10  # A supervisor sends its request as soon as it has connected.


def main() -> NoReturn:
    """Reads its setup from standard input. Only a forked worker gets past `serve`."""
    setup = codec.from_text(sys.stdin.read(), messages.ForkServerSetup)
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.set_inheritable(False)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    # Without `dir`, `tempfile` would remember this TMPDIR for all workers.
    printed = tempfile.TemporaryFile(dir=setup.folder)  # noqa: SIM115
    for stream in (1, 2):
        os.dup2(printed.fileno(), stream)
    with _ending_if_abandoned(setup):
        worker = importlib.import_module(setup.module)
        record = import_record.record(worker.preload)
    if threading.active_count() > 1 or not worker.can_be_forked():
        os._exit(CANNOT_FORK)
    os.chdir("/")  # So that it holds no folder of a run.
    _Server(setup, listener, record).serve()
    # What the import printed belongs to each worker's output, as after a cold start.
    os.write(2, os.pread(printed.fileno(), 1 << 15, 0))
    printed.close()
    worker.after_fork()
    worker.main()
    os._exit(0)


def _owner_lives(setup: messages.ForkServerSetup) -> bool:
    return process_table.start_time(setup.owner) == setup.owner_started


@contextlib.contextmanager
def _ending_if_abandoned(setup: messages.ForkServerSetup) -> Iterator[None]:
    """An import that hangs must not keep this process for ever."""
    done, until = threading.Event(), time.monotonic() + setup.import_seconds

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            if time.monotonic() > until or not _owner_lives(setup):
                os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield
    done.set()
    watcher.join()


class _Server:
    """It has a single thread, as a process that forks must."""

    def __init__(
        self,
        setup: messages.ForkServerSetup,
        listener: socket.socket,
        record: import_record.ImportRecord,
    ) -> None:
        self._setup, self._record = setup, record
        self._listener: socket.socket | None = listener
        self._keep_warm = setup.keep_warm
        self._idle_since = time.monotonic()
        self._workers: set[int] = set()
        self._supervisors: dict[socket.socket, int] = {}  # With the id of each one's worker.
        self._last_checked: tuple[str, list[str]] | None = None
        self._woken, self._wake = socket.socketpair()

    def serve(self) -> None:
        """Returns in each forked worker. The server itself exits."""
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while self._listener is not None or self._workers:
            watched = [self._woken, *self._supervisors, *filter(None, [self._listener])]
            for ready in _readable(watched):
                if ready is self._woken:
                    ready.recv(4096)
                elif ready is not self._listener:  # A supervisor has hung up.
                    reaper.kill_group(self._supervisors.pop(ready))
                    ready.close()
                elif self._answer(ready.accept()[0]):
                    return
            self._report_exits()
            is_due = not self._workers and time.monotonic() > self._idle_since + self._keep_warm
            if is_due or not _owner_lives(self._setup):
                self._stop_listening()
        os._exit(0)

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def _report_exits(self) -> None:
        for pid in list(self._workers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._workers.remove(pid)
                self._idle_since = time.monotonic()
                for connection in [each for each, its in self._supervisors.items() if its == pid]:
                    del self._supervisors[connection]
                    channel = Channel(connection)
                    channel.tell(messages.WorkerExited(os.waitstatus_to_exitcode(status)))
                    channel.close()

    def _answer(self, connection: socket.socket) -> bool:
        """Handle one connection. True in the worker, if one was forked."""
        descriptors: list[int] = []
        try:
            match self._read(connection, descriptors):
                case messages.RetireIfIdle() if not self._workers:
                    self._stop_listening()
                case messages.ForkRequest() as request if self._is_current(request):
                    if (pid := os.fork()) == 0:
                        self._become_worker(request, connection, descriptors)
                        return True
                    self._keep_warm = request.keep_warm
                    self._workers.add(pid)
                    self._supervisors[connection.dup()] = pid
                case messages.ForkRequest():
                    self._stop_listening()  # The supervisor then starts a new server.
        except OSError:
            pass  # Being hung up on makes the supervisor try again, or start its worker cold.
        for descriptor in descriptors:
            os.close(descriptor)
        connection.close()
        return False

    def _read(self, connection: socket.socket, descriptors: list[int]) -> Message | None:
        """The request, if it comes from this user and application."""
        if not net.is_own_user(connection):
            return None
        connection.settimeout(_REQUEST_SECONDS)
        key = self._setup.key.encode()
        given, received, _, _ = socket.recv_fds(connection, len(key), 3)
        descriptors += received
        if not hmac.compare_digest(given, key):
            return None
        with connection.makefile("rb") as reader:
            return codec.decode(reader.readline())

    def _is_current(self, request: messages.ForkRequest) -> bool:
        """The files are looked at once for all the ranks of an attempt that share a path."""
        if (request.attempt, request.path) != self._last_checked:
            if not self._record.holds_for(request.env, request.path):
                return False
            self._last_checked = (request.attempt, request.path)
        return self._record.holds_for_variables(request.env)

    def _become_worker(
        self, request: messages.ForkRequest, connection: socket.socket, descriptors: list[int]
    ) -> None:
        """In the child: drop all that is the server's, and take what a cold start would have."""
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._stop_listening()
            for each in (self._woken, self._wake, *self._supervisors):
                each.close()
            os.setsid()
            link, stdout, stderr = descriptors
            for descriptor, stream in ((stdout, 1), (stderr, 2)):
                os.dup2(descriptor, stream)
                os.close(descriptor)
            os.chdir(request.cwd)
            os.environ.clear()
            os.environ.update({**request.env, **self._record.variables_set})
            sys.path[:] = [*request.path, *self._record.path_added]
            importlib.invalidate_caches()
            sys.argv[1:] = [request.workspace, str(link)]
            channel = Channel(connection)
            channel.send(messages.Forked(os.getpid()))
            channel.detach().close()
        except BaseException:
            os._exit(1)


def _readable(sockets: list[socket.socket]) -> list[socket.socket]:
    poller = select.poll()  # `select.select` fails on descriptors above 1023.
    for each in sockets:
        poller.register(each, select.POLLIN)
    ready = {descriptor for descriptor, _ in poller.poll(_POLL_SECONDS * 1000)}
    return [each for each in sockets if each.fileno() in ready]
