"""Listening and connecting, where both sides must prove that they hold the run's token.

The proof is a TLS handshake (`tls.py`), and until it is over only OpenSSL sees a peer's bytes. The
client then says whether the connection stays encrypted. Within one host it goes on plain.
"""

from __future__ import annotations

import contextlib
import secrets
import select
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Callable

from spark_tf_runner._protocol import net, ports, tls
from spark_tf_runner._protocol.framing import Channel
from spark_tf_runner._protocol.tls import Credentials, TlsSocket
from spark_tf_runner.errors import ConfigError, RunTimeoutError

TOKEN_VARIABLE = "SPARK_TF_RUNNER_TOKEN"
HANDSHAKE_SECONDS = 10
MAX_UNPROVEN = 128  # Well below the usual limit of 1,024 open files.
_TRIES = 3
_BACKLOG = 1024
_PLAIN, _ENCRYPTED, _ADMITTED = b"p", b"e", b"+"


class StrangerError(ConnectionError):
    """Something answered, but did not prove that it holds the token."""


class NoAnswerError(RunTimeoutError):
    """Nothing answered at a peer's address in time."""


def _stays_on_this_host(sock: socket.socket) -> bool:
    if sock.family == socket.AF_UNIX:
        return True
    there = sock.getpeername()[0]
    return net.is_loopback(there) or there == sock.getsockname()[0]


def _as_client(plain: socket.socket, credentials: Credentials, may_be_plain: bool) -> Channel:
    secure = TlsSocket(plain, credentials, server_side=False)
    sock: socket.socket = secure
    try:
        goes_plain = may_be_plain or _stays_on_this_host(secure)
        net.send_at_once(secure)
        try:
            secure.shake_hands()
        except ssl.SSLError as error:
            raise StrangerError("The other side does not belong to this run.") from error
        secure.sendall(_PLAIN if goes_plain else _ENCRYPTED)
        sock = secure.as_plain() if goes_plain else secure
        if sock.recv(len(_ADMITTED)) != _ADMITTED:
            raise ConnectionResetError("The other side hung up during the handshake.")
        return Channel(sock)
    except BaseException:
        sock.close()
        raise


def connect(
    host: str, port: int, credentials: Credentials, timeout: float, *, for_tensors: bool = False
) -> Channel:
    def try_once() -> Channel:
        may_be_plain = for_tensors and not credentials.encrypts_tensors
        with socket.create_connection((host, port), timeout) as sock:
            return _as_client(sock, credentials, may_be_plain)

    for _ in range(_TRIES - 1):
        with contextlib.suppress(ConnectionResetError, BrokenPipeError):  # The listener was full.
            return try_once()
    return try_once()


def connect_locally(name: str, credentials: Credentials, timeout: float) -> Channel:
    """Connect to a `LocalListener`. This fails at once if it is on another host."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(timeout)
        sock.connect(name)
        return _as_client(sock, credentials, True)


def wait_for_peer(host: str, port: int, credentials: Credentials, seconds: float) -> None:
    """Return once a process with the token answers there. It may not have been started yet."""
    address, deadline = net.join(host, port), time.monotonic() + seconds
    while True:
        try:
            return connect(host, port, credentials, min(seconds, HANDSHAKE_SECONDS)).close()
        except StrangerError:
            raise ConfigError(
                f"What answers at {address} does not hold this run's token. Give all nodes the "
                f"same {TOKEN_VARIABLE}. If it is a plain TensorFlow server, pass open_ports=True "
                "or --open-ports."
            ) from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise NoAnswerError(
                    f"Nothing answered at {address} within {seconds:g} s ({error}). Start that "
                    "node, allow TCP to its port, or raise start_timeout."
                ) from None
        time.sleep(0.05)


class Acceptor:
    """Accepts connections. `serve` runs in a thread of its own for each proven one.

    One thread does all handshakes without blocking, so a stranger's connection costs no thread.
    """

    def __init__(
        self, listener: socket.socket, credentials: Credentials, serve: Callable[[Channel], None]
    ) -> None:
        tls.context_for(credentials.token, True)  # Any error is then the caller's to report.
        self._listener = listener
        self._listener.setblocking(False)
        self._woken, self._wake = socket.socketpair()  # A shutdown does not wake every listener.
        self._credentials = credentials
        self._serve = serve
        self._unproven: dict[TlsSocket, float] = {}  # Each with its deadline, the oldest first.
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._closed.is_set():
            events = select.poll()
            for each in (self._listener, self._woken, *self._unproven):
                events.register(each, select.POLLIN)
            ready = dict(events.poll(1000 if self._unproven else None))
            now = time.monotonic()
            for sock, deadline in list(self._unproven.items()):
                if sock.fileno() in ready:
                    self._go_on_with(sock)
                elif now > deadline:
                    self._drop(sock)
            if self._listener.fileno() in ready:
                self._accept()
        for sock in list(self._unproven):
            self._drop(sock)

    def _accept(self) -> None:
        try:
            plain, _ = self._listener.accept()
        except OSError:
            self._closed.wait(0.01)
            return
        if len(self._unproven) >= MAX_UNPROVEN:  # Idle strangers must not keep a worker out.
            self._drop(next(iter(self._unproven)))
        plain.setblocking(False)
        sock = TlsSocket(plain, self._credentials, server_side=True)
        self._unproven[sock] = time.monotonic() + HANDSHAKE_SECONDS

    def _drop(self, sock: TlsSocket) -> None:
        del self._unproven[sock]
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        sock.close()

    def _go_on_with(self, sock: TlsSocket) -> None:
        try:
            sock.shake_hands()
            wish = sock.recv(len(_PLAIN))
        except BlockingIOError:
            return
        except OSError:
            wish = b""
        if wish not in (_PLAIN, _ENCRYPTED):
            self._drop(sock)
            return
        del self._unproven[sock]
        proven = sock.as_plain() if wish == _PLAIN else sock
        with contextlib.suppress(OSError):  # If the peer has left, `serve` finds that out.
            proven.sendall(_ADMITTED)
        self._channels.add(channel := Channel(proven))
        threading.Thread(target=self._serve, args=(channel,), daemon=True).start()

    def stop_listening(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._wake.send(b".")
            self._listener.shutdown(socket.SHUT_RDWR)  # A forked child may hold it too.
        self._thread.join()
        for each in (self._listener, self._woken, self._wake):
            each.close()

    def close(self) -> None:
        self.stop_listening()
        for channel in list(self._channels):
            channel.close()


class Listener(Acceptor):
    """A listening port among those that the credentials allow."""

    def __init__(
        self, host: str, credentials: Credentials, serve: Callable[[Channel], None]
    ) -> None:
        listener = ports.listen(host, credentials.ports)
        self.port: int = listener.getsockname()[1]
        super().__init__(listener, credentials, serve)


class LocalListener(Acceptor):
    """A Unix socket with an abstract name, which leaves no file. Only Linux has such names."""

    def __init__(self, credentials: Credentials, serve: Callable[[Channel], None]) -> None:
        self.name = f"\0spark-tf-runner-{secrets.token_hex(16)}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.name)
            listener.listen(_BACKLOG)
            super().__init__(listener.dup(), credentials, serve)
