"""Sockets that take every connection to a port, except those from loopback to loopback.

TensorFlow's servers always listen on all interfaces. So a gate listens on the port first, in a way
that lets the server share it (SO_REUSEPORT), and has the kernel choose between the two by a small
BPF program. The server is thus never within reach of another host, not even as it starts.
None of this needs a privilege.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import socket
import struct
import sys
from collections.abc import Sequence

from spark_tf_runner._protocol import net
from spark_tf_runner.errors import ConfigError, RunnerError

SHARING = {"TF_GRPC_REUSE_PORT": "true"}  # Without this, TensorFlow's server fails to start.

# These numbers are those of <asm-generic/socket.h> and <linux/filter.h>.
_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_LOAD_WORD, _LOAD_BYTE, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x30, 0x15, 0x06
_INTERFACE, _IPV4_DESTINATION = -0x1000 + 8, -0x100000 + 16
_LOOPBACK_INTERFACE = 1

# Each has an operation, how many to skip if it is true and if it is false, and an operand.
_Program = Sequence[tuple[int, int, int, int]]
# It returns a socket's place among those of the port. The destination counts too, because a
# service mesh's proxy passes outsiders' connections on through the loopback interface.
_GATE_OR_SERVER: _Program = (
    (_LOAD_WORD, 0, 0, _INTERFACE),
    (_JUMP_IF_EQUAL, 0, 3, _LOOPBACK_INTERFACE),
    (_LOAD_BYTE, 0, 0, _IPV4_DESTINATION),
    (_JUMP_IF_EQUAL, 0, 1, 127),
    (_RETURN, 0, 0, 1),
    (_RETURN, 0, 0, 0),
)
# It returns how many of a packet's bytes to keep.
_ONLY_FROM_THIS_HOST: _Program = (
    (_LOAD_WORD, 0, 0, _INTERFACE),
    (_JUMP_IF_EQUAL, 0, 1, _LOOPBACK_INTERFACE),
    (_RETURN, 0, 0, -1),
    (_RETURN, 0, 0, 0),
)
_BACKLOG = 1024
_TRIALS = 32

# A gate must last as long as its server, which nothing but the end of the process can stop.
_kept: list[socket.socket] = []


class PortTakenError(RunnerError):
    """Another process listens on the port that was meant for a server."""

    def __str__(self) -> str:
        (port,) = self.args
        return f"TensorFlow's server needs port {port}, which is in use. Stop what holds it."


def require_free(port: int) -> None:
    """A gate would share the port unnoticed, and TensorFlow's own error has no type of its own."""
    try:
        socket.create_server(("", port)).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortTakenError(port) from None


def _attach(sock: socket.socket, option: int, program: _Program) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBi", *each) for each in program))
    sock.setsockopt(
        socket.SOL_SOCKET, option, struct.pack("HP", len(program), ctypes.addressof(code))
    )


def _shared_listener(port: int) -> socket.socket:
    return socket.create_server(("", port), backlog=_BACKLOG, reuse_port=True)


def _try_out(port: int) -> None:
    """Raise unless the kernel obeys the program. A sandbox may accept it and then ignore it."""
    with _shared_listener(port) as server:
        server.settimeout(1)
        for _ in range(_TRIALS):
            with socket.create_connection((net.LOOPBACK, port), 1):
                server.accept()[0].close()


def _listen(port: int, opened: contextlib.ExitStack) -> list[socket.socket]:
    gates = [opened.enter_context(_shared_listener(port))]
    _attach(gates[0], _SO_ATTACH_REUSEPORT_CBPF, _GATE_OR_SERVER)
    _try_out(port)
    # This one is not shared, so gRPC falls back to IPv4, where the program chooses.
    try:
        for_ipv6 = socket.create_server(("::", port), family=socket.AF_INET6, backlog=_BACKLOG)
        gates.append(opened.enter_context(for_ipv6))
    except OSError as error:
        if error.errno != errno.EAFNOSUPPORT:
            raise
    return gates


def open_gate(port: int) -> list[socket.socket]:
    """Return the listening sockets that get what is not for the server. Start the server next."""
    try:
        if sys.platform != "linux":
            raise OSError("only Linux has the means")
        with contextlib.ExitStack() as opened:
            gates = _listen(port, opened)
            opened.pop_all()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortTakenError(port) from None
        raise ConfigError(
            f"{socket.gethostname()} cannot keep other hosts away from TensorFlow's server: "
            f"{error}. If a firewall does that, pass open_ports=True or --open-ports."
        ) from None
    _kept.extend(gates)
    return gates


def ignore_other_hosts(gates: Sequence[socket.socket]) -> None:
    for each in gates:
        _attach(each, _SO_ATTACH_FILTER, _ONLY_FROM_THIS_HOST)
