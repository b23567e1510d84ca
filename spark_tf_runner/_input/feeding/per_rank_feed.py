"""The feed for an input of which each rank reads its own part."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._input.batching import batches
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.feeding.feeds import Batch, Feed, Reader
from spark_tf_runner._input.pipelines.replay import Replay
from spark_tf_runner._strategy.replica_set import ReplicaSet

# A piece or None for each local replica, and for a shard, the rank that holds each row.
OwnPieces: TypeAlias = "tuple[list[BatchData], Array | None]"


class PerRankFeed(Feed):
    """Each rank reads a stream of its own. One that runs out idles until all have.

    `pieces` turns an epoch of the reader into this rank's pieces for each step. A dataset from a
    shard has a `step_together`; see `Division`.
    """

    def __init__(
        self,
        replicas: ReplicaSet,
        what: str,
        reader: Reader,
        pieces: Callable[[Iterator[BatchData]], Iterator[OwnPieces]],
        steps: int | None,
        step_together: Callable[[], None] | None = None,
    ) -> None:
        self._reader, self._pieces, self._step_together = reader, pieces, step_together
        self.follows_ranks, self._has_begun = step_together is None, False
        said = replicas.peers.all_gather((steps, reader.continues), what)
        of_each_rank = [each for each, _ in said]
        known = [each for each in of_each_rank if each is not None]
        self.steps = max(known) if known == of_each_rank else None
        continues = all(each for _, each in said)
        super().__init__(replicas, what, None, self.steps if continues else None)

    def _one_epoch(self) -> Iterator[Batch]:
        replicas = self._replicas
        self._begin_epoch()
        stream = self._background.items(self._pieces(self._reader.epoch()))
        ended: OwnPieces = ([None] * replicas.local_count, None)
        for pieces, given in itertools.chain(stream, itertools.repeat(ended)):
            sizes = [0 if piece is None else batches.count(piece) for piece in pieces]
            # A piece without its rows shows their shapes, and is what an idle replica gets.
            shapes = [
                batches.without_rows(x) for x, size in zip(pieces, sizes, strict=True) if size
            ]
            order = None if given is None else zlib.crc32(given.tobytes())
            mine = (sizes, shapes, pieces is ended[0], order)
            all_sizes, all_shapes, ends, orders = zip(
                *replicas.peers.all_gather(mine, self._what), strict=True
            )
            if all(ends):
                return
            # The orders differ if each rank has shuffled the batches with a seed of its own.
            owners = given if len(set(orders)) == 1 else None
            if shapes := [each for theirs in all_shapes for each in theirs]:
                batches.refuse_other_shapes(shapes)
                full = [x if size else shapes[0] for x, size in zip(pieces, sizes, strict=True)]
                yield self._batch(full, [size for theirs in all_sizes for size in theirs], owners)

    def _begin_epoch(self) -> None:
        if self._step_together is not None and not (self._has_begun and self.continues):
            self._step_together()
        self._has_begun = True

    def replay(self) -> Replay:
        return max(self._replicas.peers.all_gather(self._reader.replay(), self._what))

    def skip(self) -> Iterator[object]:
        self._begin_epoch()
        return self._reader.skip()

    def rewind(self) -> None:
        super().rewind()
        self._has_begun = False
        self._reader.rewind()
