"""A rank's way to the others for tensors, which is opened anew after an error has spoiled it."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._collectives import connecting, native
from spark_tf_runner._collectives.host import Host
from spark_tf_runner._collectives.route import Route
from spark_tf_runner._peers.group import PeerGroup, PeerLostError


class Mesh:
    """Every rank must make the same calls in the same order, one at a time.

    Attributes:
        route: The links that are open now.
        place: If all ranks share one host and have the native code, where its kernel finds that.
    """

    def __init__(self, peers: PeerGroup, host: str) -> None:
        """`host` is the address at which the others reach this rank."""
        self._peers, self._host = peers, host
        self.route = Route(peers.rank, [[peers.rank]])
        self.place: native.Place | None = None
        self._in_use = self._abandoned = False

    def connect(self, what: str) -> bool:
        """Open new links. Returns False on all ranks if one cannot reach another."""
        self.close()
        made = connecting.connect(self._peers, self._host, what)
        self.route, self._abandoned = made or self.route, made is None
        if (host := self.native_host) is not None and host.library is not None:
            self.place = self.place or native.new_place(host.library)
            self.place.state = ctypes.pointer(host.state)
        return made is not None

    @property
    def native_host(self) -> Host | None:
        """The host, if all ranks are on it and have the native code."""
        host = self.route.host
        return host if host and host.library and len(self.route.hosts) == 1 else None

    def close(self) -> None:
        self.route.close()

    def transports(self) -> set[str]:
        """What this rank's sums travel through, in words."""
        used = {"shared memory": self.route.host is not None, "TCP": len(self.route.hosts) > 1}
        return {name for name, is_used in used.items() if is_used}

    @contextlib.contextmanager
    def used_by(self, what: str) -> Iterator[None]:
        """Surround a call that all ranks make, such as `model.fit`.

        An error may end that call in mid-exchange, and the user may catch it and go on. The
        links then hold stray bytes, so the next call opens new ones.
        """
        if self._in_use:  # A callback has called the model.
            yield
            return
        if any(self._peers.all_gather(self._abandoned, what)) and not self.connect(what):
            raise PeerLostError(f"The workers could not reach each other again in {what}.")
        self._in_use = True
        try:
            yield
        except BaseException:
            # Closing waits: if this error ends the run, it must be reported before any neighbour's.
            self._peers.before_next_use(self.close)
            self._abandoned = True
            raise
        finally:
            self._in_use = False

    def note_failed_step(self) -> None:
        """This rank may have skipped a sum. Its next exchange fails unless all ranks have."""
        self.route.note_failed_step()

    def all_reduce(self, array: Array) -> Array:
        return self.route.all_reduce(array)

    def all_gather(self, flat: Array) -> list[Array]:
        return self.route.all_gather(flat)
