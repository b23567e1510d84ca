"""Handing the parts of a batch, which one rank has made, to the ranks that work on them."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from spark_tf_runner._input.feeding.read_ahead import THREAD_NAME
from spark_tf_runner._peers.group import PeerGroup, PeerLostError

UNREACHABLE = "the other ranks cannot all reach each other over TCP"
_numbers = itertools.count()


class Handover:
    """One rank's end. Each rank asks the maker for its part, and so notices if that is gone."""

    def __init__(self, peers: PeerGroup, what: str) -> None:
        self._peers, self._what = peers, what
        self._topic = peers.broadcast(f"handover {next(_numbers)} of {what}", what)
        self._changed, self._is_closed = threading.Condition(), False
        self._parts: dict[tuple[int, int], object] = {}  # By turn and rank, until each is fetched.
        peers.requests.answer(self._topic, self._part_for)

    def offer(self, turn: int, parts: Sequence[object]) -> None:
        """`parts` has one for each rank."""
        with self._changed:
            others = (rank for rank in range(len(parts)) if rank != self._peers.rank)
            self._parts.update({(turn, rank): parts[rank] for rank in others})
            self._changed.notify_all()

    def fetch(self, turn: int, maker: int) -> Callable[[], object]:
        """Begin to fetch this rank's part. The returned function waits for it."""
        part = Future[object]()

        def ask() -> None:
            try:
                part.set_result(
                    self._peers.requests.ask(maker, self._topic, turn, self._peers.rank)
                )
            except Exception as error:
                part.set_exception(error)

        # After a failure the part may never come, and Python must still be able to exit.
        threading.Thread(target=ask, name=THREAD_NAME, daemon=True).start()
        return part.result

    def _part_for(self, turn: int, rank: int) -> object:
        with self._changed:
            self._changed.wait_for(lambda: (turn, rank) in self._parts or self._is_closed)
            with contextlib.suppress(KeyError):
                return self._parts.pop((turn, rank))
        raise PeerLostError(
            f"Rank {self._peers.rank} left the exchange of batches in {self._what}. It caught an "
            "error from its input and went on. See its output."
        )

    def close(self) -> None:
        """What has been offered can still be fetched, as another rank may be a step behind."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


def between(peers: PeerGroup, what: str) -> Handover | None:
    """All ranks must call it. All get None if any two cannot reach each other."""
    handover = Handover(peers, what)
    reaches_all = all(map(peers.requests.reaches, range(peers.size)))
    return handover if all(peers.all_gather(reaches_all, what)) else None
