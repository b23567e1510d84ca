"""Rows that can be read in any order, and how many of them each rank gives to a batch.

The rows are either NumPy arrays that were passed to `fit`, or a shard on disk.
"""

from __future__ import annotations

import contextlib
import hashlib
import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from spark_tf_runner._base.per_thread import PerThread

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf
    from numpy.typing import NDArray

# The attributes by which a dataset from Shard.to_tf leads back to its `Rows`, and by which that
# dataset and those that are chained on it show their `Division`.
ROWS_ATTRIBUTE, DIVISION_ATTRIBUTE = "_spark_tf_runner_rows", "_spark_tf_runner_division"
# It is set while a thread runs the function that `distribute_datasets_from_function` was given.
building_for_one_worker = PerThread[bool]()


# The positions of rows, in the order in which they are read. A range takes no memory.
Order: TypeAlias = "NDArray[np.int64] | range"
Positions: TypeAlias = "Order | slice"


class Orders(Protocol):
    """What decides the order of the next pass over some rows. Its state is plain data."""

    def state(self) -> Any: ...
    def restore(self, state: Any) -> None: ...


class ShardPasses(Orders, Protocol):
    """The passes of a dataset from `to_tf`, as resume state sees them."""

    name: str  # The DataFrame's keyword.
    batch_size: int
    options: dict[str, object]  # Those of `to_tf` that change the values after they are read.
    sums: tuple[int, int, int] | None  # A place to keep the hashes of this rank's rows.

    explain_bad_row: Callable[[], None]  # It raises if `map_row` fails on a row that was just read.

    def held_values(self) -> Iterator[tuple[NDArray[np.int64], Sequence[Any]]]:
        """Yield blocks of this rank's rows: where each stands among all, and their values."""


@dataclass(frozen=True)
class Rows:
    """A rank's rows, and what it must know of the other ranks' to cut them into batches.

    Attributes:
        counts: Each rank's number of rows, or one number if all ranks hold the same rows.
        batch_size: The number of rows in a global batch.
        take: Returns this rank's rows at the given positions, nested as the model takes them.
        next_pass: Begins a pass. It returns a function that reads a stretch of the rows which this
            rank goes through in that pass.
        orders: What `next_pass` draws from.
        own_shares: Takes the place of `batch_shares`, if the ranks do not give rows in turn.
        pads: Whether each rank pads its rows only to the longest among them, so that the ranks
            must still agree on the longest of the global batch.
        owners: Called after `next_pass`, it yields the rank that works on each row of each batch.
            It yields nothing if the ranks' rows follow each other.
        trades: Whether ranks hand rows to each other, and so must all draw the same order.
    """

    counts: Sequence[int]
    batch_size: int
    take: Callable[[Positions], Any]
    next_pass: Callable[[], Callable[[slice], Any]]
    orders: Orders
    own_shares: Callable[[], Iterator[list[int]]] | None = None
    pads: bool = False
    trades: bool = False
    owners: Callable[[], Iterator[NDArray[np.int64]]] = lambda: iter(())

    def shares(self) -> Iterator[list[int]]:
        """Yield, for each step of an epoch, how many rows each rank gives to the global batch."""
        if self.own_shares is not None:
            return self.own_shares()
        return batch_shares(self.counts, self.batch_size)


@dataclass(frozen=True)
class Division:
    """How the elements of a dataset that was made from a shard are divided between the ranks.

    Attributes:
        whole: The dataset that one process would have. Reading it fetches the other ranks' rows.
        own: This rank's part of each batch of that, or its share of the rows if it is not batched.
        is_local: Whether `own` is made from this rank's rows alone. Otherwise it reads all rows.
        batch_size: The size that was given to `to_tf`.
        starts_on_all_ranks: Whether `own` is local, and every rank is sure to find rows in it.
        with_owners: If `own` is local, this returns its parts, each paired with the rank that works
            on each row of the whole batch.
        diverges: Why the ranks' `own` may not add up to `whole`, to complete "... because".
        order: If they add up only while the ranks read in step, this says where this rank is.
        step_together: All ranks call it together before they read `own`. They then follow one
            order, and get equal parts of each batch.
    """

    whole: tf.data.Dataset
    own: tf.data.Dataset
    is_local: bool
    batch_size: int
    starts_on_all_ranks: bool = False
    with_owners: Callable[[], tf.data.Dataset] | None = None
    diverges: str = ""
    order: Callable[[], object] | None = None
    step_together: Callable[[], None] = lambda: None


@dataclass
class ShardReads:
    """What this process has read of shards that are divided between several ranks.

    Attributes:
        has_shards: Whether the run has any. This is the same on all ranks.
        most_rows: The most rows that a rank has of any such shard, or 0 if none was read.
        batches: It grows whenever the user's code reads this rank's parts of global batches.
        first_part: Returns the number of rows in the first of the parts that were read last.
        passes: Those of each dataset that `to_tf` has made in this run, in that order.
    """

    has_shards: bool = False
    most_rows: int = 0
    batches: int = 0
    first_part: Callable[[], int] = int
    passes: list[weakref.ref[ShardPasses]] = field(default_factory=list)

    @contextlib.contextmanager
    def explaining_bad_rows(self) -> Iterator[None]:
        """Name the row, if one of TensorFlow's errors comes from `map_row` inside a dataset."""
        import tensorflow as tf

        try:
            yield
        except tf.errors.OpError:
            for reference in self.passes:
                if (passes := reference()) is not None:
                    passes.explain_bad_row()
            raise


shard_reads = ShardReads()


def draw_seed(salt: int) -> int:
    """Return a seed that follows `keras.utils.set_random_seed`.

    It does not advance `random`, from which Keras seeds the layers that are built later.
    """
    digest = hashlib.sha256(repr((random.getstate(), salt)).encode()).digest()
    return int.from_bytes(digest[:8], "big")


def batch_shares(counts: Sequence[int], batch_size: int) -> Iterator[list[int]]:
    """Yield, for each step of an epoch, how many rows each rank gives to the global batch.

    `counts` has each rank's number of rows. Rows are taken from the ranks in turn, passing over
    those that have run out, so every batch but the last is full.
    """
    left, turn, ranks = list(counts), 0, len(counts)
    while needed := min(batch_size, sum(left)):
        sizes = [0] * ranks
        while needed:
            active = [each % ranks for each in range(turn, turn + ranks) if left[each % ranks]]
            share = min(needed // len(active), *(left[rank] for rank in active))
            if share == 0:
                share, active = 1, active[:needed]
                turn = (active[-1] + 1) % ranks
            for rank in active:
                sizes[rank] += share
                left[rank] -= share
            needed -= share * len(active)
        yield sizes
