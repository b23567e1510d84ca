"""Exchanging arrays by way of rank 0, for ranks that cannot all reach each other."""

from __future__ import annotations

import contextlib
import functools

import numpy as np

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._peers.group import PeerGroup

_WHAT = "the exchange of gradients"


class Relay:
    """It has the methods of a `Mesh`, and is slower."""

    def __init__(self, peers: PeerGroup) -> None:
        self._peers = peers

    def transports(self) -> set[str]:
        return {"rank 0"}

    def used_by(self, what: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def note_failed_step(self) -> None:
        pass

    def all_reduce(self, array: Array) -> Array:
        parts = self._peers.gather(array, _WHAT) or [array]
        with np.errstate(all="ignore"):
            return self._peers.broadcast(np.asarray(functools.reduce(np.add, parts)), _WHAT)

    def all_gather(self, flat: Array) -> list[Array]:
        return self._peers.all_gather(flat, _WHAT)
