"""The feed for a stream that only rank 0 reads.

The ranks' own copies could not be trusted to agree: any of them may shuffle without a seed. So
rank 0 always decides which rows make a batch, and a `Sharing` decides who does the work on them.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from spark_tf_runner._input.batching import batches
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.feeding import read_ahead
from spark_tf_runner._input.feeding.dealers import Dealer, Make, RankPart, WholeDealer
from spark_tf_runner._input.feeding.feeds import Batch, Feed, Reader
from spark_tf_runner._input.pipelines.replay import Replay
from spark_tf_runner._strategy.replica_set import ReplicaSet

# Rank 0 sends the tasks of many steps in one message. It adds no more once one of these is reached.
BLOCK_STEPS = 64
_BLOCK_BYTES = 16 << 20
_BLOCK_SECONDS = 0.1

# Rank 0's reading counts as the limit once the steps have waited this long, and this share of
# their time.
_LIMIT_SECONDS = 2.0
_LIMIT_SHARE = 0.25


class Sharing:
    """How the ranks share the work on a stream's batches. In this base class, rank 0 does it all.

    Attributes:
        reason: Why the other ranks do no more of the work, to complete "... because".
        block_steps: The most steps that rank 0 reads at once.
        whole: The dealer by which rank 0 does all the work.
        first_by_rank_0: Whether `whole` deals each epoch's first batch, so that `dealer` is asked
            only after the callbacks for the start of the epoch have run.
    """

    first_by_rank_0 = False

    def __init__(
        self, replicas: ReplicaSet, reason: str, block_steps: int = 1, make: Make | None = None
    ) -> None:
        self.reason, self.block_steps = reason, block_steps
        self.whole: Dealer = WholeDealer(replicas, make)
        self._shared: Dealer | None = None
        self.on_close = contextlib.ExitStack()

    def rows(self, of_recipes: int | None) -> int | None:
        """The size of every global batch, if it is known, given that of the recipes."""
        return of_recipes

    def dealer(self, upcoming: Callable[[], BatchData]) -> Dealer:
        """The dealer for this epoch. All ranks call it together.

        On rank 0, `upcoming` returns the next recipe, or None if there is none.
        """
        return self.whole

    def after_epoch(self) -> None:
        """All ranks call it together."""

    def settle(self) -> None:
        if self._shared is not None:
            self._shared.settle()

    def close(self, *, failed: bool) -> None:
        self.on_close.close()
        if self._shared is not None:
            self._shared.close(failed=failed)


class _After(enum.Enum):
    """What follows a block of steps."""

    MORE = enum.auto()
    # The epoch should be over. Looking for another batch runs the input's hook for the end of an
    # epoch, so that must wait until these steps have run.
    PAUSE = enum.auto()
    END = enum.auto()


# For each rank, its tasks for some steps, and what follows them.
_Block: TypeAlias = "Sequence[tuple[list[object], _After]]"


class _Recipes:
    """One epoch of rank 0's reader. Only one thread at a time may use it."""

    def __init__(self, reader: Reader, ranks: int) -> None:
        self._stream = map(batches.on_host, reader.epoch())
        self._peeked: list[BatchData] = []
        self._left, self._ranks = reader.steps, ranks

    def peek(self) -> BatchData:
        self._peeked = self._peeked or list(itertools.islice(self._stream, 1))
        return self._peeked[0] if self._peeked else None

    def block(self, dealer: Dealer, steps: int) -> _Block:
        tasks: list[Sequence[object]] = []
        after, size, deadline = _After.END, 0, time.perf_counter() + _BLOCK_SECONDS
        peeked, self._peeked = self._peeked, []
        for recipe in itertools.chain(peeked, self._stream):
            tasks.append(dealer.tasks(recipe))
            self._left = None if self._left is None else self._left - 1
            size += batches.size_in_bytes(recipe) if steps > 1 else 0
            full = len(tasks) >= steps or size > _BLOCK_BYTES or time.perf_counter() > deadline
            if full or self._left == 0:
                after = _After.PAUSE if self._left == 0 else _After.MORE
                break
        return [([step[rank] for step in tasks], after) for rank in range(self._ranks)]


class ScatteredFeed(Feed):
    """Rank 0 reads the stream ahead of the steps, and sends every rank its tasks for them."""

    def __init__(
        self,
        replicas: ReplicaSet,
        what: str,
        reader: Reader | None,
        sharing: Sharing,
        warn_of_limit: Callable[[str], None],
    ) -> None:
        """Only rank 0 has a `reader`. It calls `warn_of_limit` with the sharing's reason."""
        self._reader, self._sharing, self._warn_of_limit = reader, sharing, warn_of_limit
        mine = reader and (reader.steps, sharing.rows(reader.rows), reader.continues)
        self.steps, rows, continues = replicas.peers.broadcast(mine, what) or (None, None, False)
        super().__init__(replicas, what, rows, self.steps if continues else None)
        self._after = _After.MORE
        self._waited = self._elapsed = 0.0

    def _one_epoch(self) -> Iterator[Batch]:
        sharing, self._after = self._sharing, _After.MORE
        recipes = _Recipes(self._reader, self._replicas.peers.size) if self._reader else None
        if sharing.first_by_rank_0:
            first = self._receive(recipes.block(sharing.whole, 1) if recipes else None)
            yield from self._batches(sharing.whole.start(task)() for task in first)
        if self._after is not _After.END:
            dealer = sharing.dealer(recipes.peek if recipes else lambda: None)
        while self._after is not _After.END:
            started = map(dealer.start, self._tasks_until_pause(recipes, dealer))
            yield from self._batches(read_ahead.started_ahead(started, dealer.depth))
        sharing.after_epoch()

    def _batches(self, parts: Iterator[RankPart]) -> Iterator[Batch]:
        return (self._batch(x.pieces, x.shares, uncut=x.uncut) for x in parts if x.total)

    def _receive(self, block: _Block | None) -> list[object]:
        tasks, self._after = self._replicas.peers.scatter(block, self._what)
        return tasks

    def _tasks_until_pause(self, recipes: _Recipes | None, dealer: Dealer) -> Iterator[object]:
        # The first batch is asked for before the callbacks that begin an epoch, so it comes alone.
        yield from self._receive(recipes.block(dealer, 1) if recipes else None)
        if recipes is None:
            while self._after is _After.MORE:
                yield from self._receive(None)
            return

        def start() -> Callable[[], _Block] | None:
            if self._after is not _After.MORE:
                return None
            return self._background.start(lambda: recipes.block(dealer, self._sharing.block_steps))

        upcoming, since = start(), time.perf_counter()
        while upcoming is not None:
            began = time.perf_counter()
            tasks = self._receive(upcoming())
            upcoming, now = start(), time.perf_counter()
            self._note_wait(now - began, now - since)
            since = now
            yield from tasks

    def _note_wait(self, waited: float, elapsed: float) -> None:
        self._waited, self._elapsed = self._waited + waited, self._elapsed + elapsed
        if self._waited > max(_LIMIT_SECONDS, _LIMIT_SHARE * self._elapsed):
            self._warn_of_limit(self._sharing.reason)

    def _settle(self) -> None:
        super()._settle()
        self._sharing.settle()

    def replay(self) -> Replay:
        mine = Replay.NOTHING if self._reader is None else self._reader.replay()
        return self._replicas.peers.broadcast(mine, self._what)

    def skip(self) -> Iterator[object]:
        if self._reader is not None:
            yield from self._reader.skip()
        self._sharing.after_epoch()

    def rewind(self) -> None:
        super().rewind()
        if self._reader is not None:
            self._reader.rewind()

    def close(self, *, failed: bool = False) -> None:
        self._sharing.close(failed=failed)
        super().close(failed=failed)
