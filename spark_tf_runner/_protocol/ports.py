"""Opening ports, within the range that the option `ports` allows."""

from __future__ import annotations

import contextlib
import errno
import secrets
import socket
from collections.abc import Callable, Iterator

from spark_tf_runner._protocol import net
from spark_tf_runner.errors import ConfigError

_BACKLOG = 1024


def to_text(allowed: range | None) -> str:
    """The form in which the other functions take a range. An empty text allows any port."""
    return "" if allowed is None else f"{allowed.start}:{allowed.stop}:{allowed.step}"


def _as_range(allowed: str) -> range:
    start, stop, step = map(int, allowed.split(":"))
    return range(start, stop, step)


def describe(allowed: str) -> str:
    """Words for a message, as in "Allow TCP on ..."."""
    if not allowed:
        return "all ports, or on a range that you pass as `ports`"
    return f"ports {min(_as_range(allowed))} to {max(_as_range(allowed))}"


def _first_free(
    ip: str, allowed: str, bind: Callable[[int], socket.socket]
) -> tuple[socket.socket, socket.socket]:
    """A TCP socket on a free port of the range, and a UDP socket of the same number.

    Two TCP sockets that allow reuse can bind one port as long as neither listens. Ranks of one
    host therefore claim the number first, by the UDP socket, which receives nothing.
    """
    candidates = _as_range(allowed)
    first = secrets.randbelow(len(candidates))  # The user's own generators stay as they are.
    for offset in range(len(candidates)):
        port = candidates[(first + offset) % len(candidates)]
        claim = socket.socket(net.family(ip), socket.SOCK_DGRAM)
        try:
            claim.bind(("", port))
            return bind(port), claim
        except OSError as error:
            claim.close()
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
    raise ConfigError(
        f"None of the {describe(allowed)} is free on {socket.gethostname()}. Widen `ports` to "
        "8 for each worker of a host, and use numbers from 1024 on."
    )


def listen(ip: str, allowed: str) -> socket.socket:
    def bind(port: int) -> socket.socket:
        return socket.create_server((ip, port), family=net.family(ip), backlog=_BACKLOG)

    if not allowed:
        return bind(0)
    listener, claim = _first_free(ip, allowed, bind)
    claim.close()
    return listener


@contextlib.contextmanager
def reserve(ip: str, allowed: str) -> Iterator[socket.socket]:
    """A bound socket that does not listen.

    It keeps the port from being handed out, while on Linux gRPC can still bind it.
    """

    def bind(port: int) -> socket.socket:
        with socket.socket(net.family(ip)) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(("", port))
            return sock.dup()

    reserved, claim = _first_free(ip, allowed, bind) if allowed else (bind(0), None)
    with reserved, claim or contextlib.nullcontext():
        yield reserved
