"""TLS 1.3 between two processes that hold the same token.

Each derives the same key from the token, makes a certificate for it, and trusts no other key.
Python's `ssl` does the handshake and the encryption.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from spark_tf_runner._protocol.failure import Cause, Failure

# How long the rest of a record may take. A changed length would otherwise be waited for without
# end. A host that has been cut off is reported sooner, by the supervisors' heartbeats.
RECORD_SECONDS = 45.0
_CHUNK_BYTES = 1 << 16  # So much is encrypted or received at a time. With more, the link waits.
_HANDSHAKE_BYTES = 1 << 12


@dataclass(frozen=True)
class Credentials:
    """What a process needs to open and accept the connections of its run.

    Attributes:
        report: Called with the failure when bytes have been changed on their way.
        encrypts_tensors: False if the links that carry tensors may be plain between hosts.
        ports: The range that it may listen on, as the module `ports` writes it.
    """

    token: str = field(repr=False)
    report: Callable[[Failure], None] = field(default=lambda failure: None)
    encrypts_tensors: bool = True
    ports: str = ""


def _certificates(token: str) -> tuple[bytes, bytes, bytes]:
    """An authority's certificate, one that it has signed, and the key of both, each as PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    # Hosts in FIPS mode allow P-256, and every number of 31 bytes is below that curve's order.
    derived = HKDF(hashes.SHA256(), 31, None, b"spark-tf-runner TLS key")
    number = int.from_bytes(derived.derive(os.fsencode(token)), "big")
    key = ec.derive_private_key(number + 1, ec.SECP256R1())

    def name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    def certificate(subject: str, serial: int) -> bytes:
        first, last = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 1, 1)  # For any clock.
        return (
            x509.CertificateBuilder(name("run"), name(subject), key.public_key(), serial)
            .not_valid_before(first)
            .not_valid_after(last)
            .add_extension(x509.BasicConstraints(subject == "run", None), critical=True)
            .sign(key, hashes.SHA256())
            .public_bytes(serialization.Encoding.PEM)
        )

    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate("run", 1), certificate("peer", 2), private


@contextlib.contextmanager
def _as_a_path(data: bytes) -> Iterator[str]:
    """`ssl` reads keys only from paths. A pipe keeps them off the disk."""
    reading, writing = os.pipe()
    try:
        with open(writing, "wb") as pipe:
            pipe.write(data)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)


@functools.lru_cache(maxsize=16)
def context_for(token: str, server_side: bool) -> ssl.SSLContext:
    authority, certificate, key = _certificates(token)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    if server_side:
        context.num_tickets = 0  # Nothing may follow the handshake on a link that goes on plain.
    context.load_verify_locations(cadata=authority.decode())
    with _as_a_path(certificate) as certificate_path, _as_a_path(key) as key_path:
        context.load_cert_chain(certificate_path, key_path)
    return context


class TlsSocket(socket.socket):
    """A socket that encrypts. Unlike with `ssl.SSLSocket`, one thread may send while one receives.

    It may be blocking or not. After a `BlockingIOError`, make the same call again.
    """

    def __init__(
        self, plain: socket.socket, credentials: Credentials, *, server_side: bool
    ) -> None:
        """Take over the connection of `plain`. Call `shake_hands` next."""
        timeout = plain.gettimeout()
        super().__init__(fileno=plain.detach())
        self.settimeout(timeout)
        self._report, self._lock = credentials.report, threading.Lock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = context_for(credentials.token, server_side)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side)
        self._unsent, self._taken = memoryview(b""), 0
        self._is_inside_a_record, self._last_arrival = False, 0.0

    def shake_hands(self) -> None:
        """Raise `ssl.SSLError` unless the other end holds the token."""
        while True:
            try:
                self._tls.do_handshake()
                return
            except ssl.SSLWantReadError:
                pass
            finally:
                if self._outgoing.pending:
                    with contextlib.suppress(OSError):  # Reading shows a broken connection.
                        super().sendall(self._outgoing.read())
            if not self._incoming.write(super().recv(_HANDSHAKE_BYTES)):
                raise ConnectionResetError("The other side hung up during the handshake.")

    def as_plain(self) -> socket.socket:
        """Give up the connection as an ordinary socket. Nothing may be on its way."""
        timeout, plain = self.gettimeout(), socket.socket(fileno=self.detach())
        plain.settimeout(timeout)
        return plain

    def sendmsg(self, buffers: Sequence[memoryview]) -> int:  # type: ignore[override]
        """Send the first bytes of the buffers, and return how many."""
        if not self._unsent:
            self._taken = 0
            with self._lock:
                for buffer in buffers:
                    if part := buffer[: _CHUNK_BYTES - self._taken]:
                        self._taken += self._tls.write(part)
                self._unsent = memoryview(self._outgoing.read())
        while self._unsent:
            self._unsent = self._unsent[super().send(self._unsent) :]
        return self._taken

    def sendall(self, data: bytes) -> None:  # type: ignore[override]
        rest = memoryview(data)
        while rest:
            rest = rest[self.sendmsg([rest]) :]

    def recv(self, size: int, flags: int = 0) -> bytes:
        room = memoryview(bytearray(size))
        return bytes(room[: self.recv_into(room)])

    def recv_into(self, room: memoryview, *_: int) -> int:  # type: ignore[override]
        while not (count := self._decrypt_into(room)):
            if not self._take_arrivals():
                return 0
        return count

    def _decrypt_into(self, room: memoryview) -> int:
        count = 0
        try:
            with self._lock:
                while count < len(room) and (self._incoming.pending or self._tls.pending()):
                    self._is_inside_a_record, rest = True, room[count:]
                    if not (size := self._tls.read(len(rest), rest)):
                        raise ConnectionError("The connection was closed.")
                    self._is_inside_a_record, count = False, count + int(size)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            self._fail("failed TLS's check, so something has changed or replayed them")
        return count

    def _take_arrivals(self) -> int:
        """Pass what has arrived to `ssl`, and return its size, which is 0 at the end."""
        cut_short = "stopped inside a TLS record, so something has changed them or holds them back"
        if self._is_inside_a_record and self.getblocking():
            events = select.poll()
            events.register(self, select.POLLIN)
            if not events.poll(RECORD_SECONDS * 1000):
                self._fail(cut_short)
        try:
            arrived = super().recv(_CHUNK_BYTES)
        except BlockingIOError:
            if self._is_inside_a_record and time.monotonic() > self._last_arrival + RECORD_SECONDS:
                self._fail(cut_short)
            raise
        self._last_arrival = time.monotonic()
        with self._lock:
            return self._incoming.write(arrived)

    def _fail(self, what_happened: str) -> NoReturn:
        there = "another host"
        with contextlib.suppress(OSError):
            there = self.getpeername()[0]
        text = (
            f"Bytes on their way from {there} to {self.getsockname()[0]} {what_happened}. None of "
            "them was used. Check the network between these hosts, and any proxy on it."
        )
        self._report(Failure(Cause.TAMPERED, text))
        raise ConnectionError(text)
