"""Sums over the rows that a state was trained on. None depends on the number of ranks.

Their keys are a stored format.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from spark_tf_runner._input.batching import hashing
from spark_tf_runner._input.feeding.feeds import Batch, Feed, RowsFeed
from spark_tf_runner._input.rows import ShardPasses, shard_reads
from spark_tf_runner._peers.group import PeerGroup

# For each source of rows: their number, the batch size, and hashes of the rows and of their order.
Data: TypeAlias = "dict[str, tuple[int, int, int, int]]"
_WRAP = 1 << 64


def of_shard(passes: ShardPasses) -> tuple[int, int, int, int]:
    if passes.sums is None:
        count = rows = order = 0
        for numbers, tensors in passes.held_values():
            of_rows, of_order = hashing.sums(hashing.of_values(tensors), numbers)
            count, rows, order = count + len(numbers), rows + of_rows, order + of_order
        passes.sums = (count, rows, order)
    return passes.sums[0], passes.batch_size, *passes.sums[1:]


def of_data(feed: Feed | None, peers: PeerGroup, what: str) -> Data:
    """Describe the shards that all ranks have, and the feed's arrays. All ranks must call it."""
    mine: Data = {}
    for number, reference in enumerate(shard_reads.passes):
        if (passes := reference()) is not None:
            mine[f"{number} the DataFrame {passes.name}"] = of_shard(passes)
    if isinstance(feed, RowsFeed) and feed.arrays is not None:
        mine["0 the arrays"] = (0, feed.rows.batch_size, 0, 0)
        if feed.follows_ranks or peers.rank == 0:
            hashes = hashing.of_rows(feed.arrays)
            rows, order = hashing.sums(hashes, np.arange(len(hashes)))
            order *= not feed.follows_ranks
            mine["0 the arrays"] = (len(hashes), feed.rows.batch_size, rows, order)
    said = peers.all_gather(mine, what)
    return {
        key: (count, mine[key][1], rows % _WRAP, order % _WRAP)
        for key in said[0]
        if all(key in theirs for theirs in said)
        for count, _, rows, order in [map(sum, zip(*(x[key] for x in said), strict=True))]
    }


def of_batch(batch: Batch, peers: PeerGroup, what: str) -> int:
    """A hash of the rows of a global batch, in any order. All ranks must call it."""
    mine = 0
    for piece, size in zip(batch.pieces, batch.sizes, strict=True):
        if size and not batch.uncut:
            mine += int(hashing.of_rows(piece)[:size].sum())
    return sum(peers.all_gather(mine, what)) % _WRAP
