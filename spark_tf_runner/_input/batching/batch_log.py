"""A running sum over a stream's batches, which is the same however the ranks divide them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._input.batching import batches, hashing
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.batching.hashing import Hashes

WRAP = 1 << 64


@functools.lru_cache(maxsize=64)
def _factors(length: int, salt: int) -> Hashes:
    return hashing.mixed(np.arange(length) + (salt << 32)) | np.uint64(1)


def _of_rows(piece: BatchData) -> Hashes:
    """A product with fixed numbers is many times as fast as `hashing.of_rows`."""
    of_leaves = []
    for number, leaf in enumerate(tf.nest.flatten(piece)):
        leaf = leaf if isinstance(leaf, np.ndarray) else batches.on_host(leaf)
        if isinstance(leaf, np.ndarray) and leaf.ndim and leaf.dtype.kind not in "OSU":
            words = np.ascontiguousarray(leaf).reshape(len(leaf), -1)
            words = words.view(np.uint8 if leaf.itemsize % 4 else np.uint32)
            of_leaves.append(np.einsum("ij,j->i", words, _factors(words.shape[1], number + 1)))
        elif batches.has_rows(leaf):
            of_leaves.append(hashing.of_rows(leaf) * _factors(1, number + 1))
    total: Hashes = functools.reduce(np.add, of_leaves)
    return total


class BatchLog:
    """This rank's share of the sum.

    Attributes:
        count: How many batches it covers.
        limit: It ignores the batches beyond so many.
    """

    def __init__(self) -> None:
        self.count = self.total = 0
        self.limit: int | None = None

    def go_on_from(self, count: int, total: int) -> None:
        self.count, self.total, self.limit = count, total, None

    def add(
        self,
        pieces: Sequence[BatchData],
        sizes: Sequence[int],
        start: int,
        rows: int,
        places: Array | None,
    ) -> None:
        """The pieces' rows follow `start` others in a batch of `rows`; see `Batch` for `places`."""
        if self.count == self.limit:
            return
        self.count += 1
        factors = _factors(rows, 0)[slice(None) if places is None else np.asarray(places, int)]
        for piece, size in zip(pieces, sizes, strict=True):
            if size:
                of_piece = int(_of_rows(piece)[:size] @ factors[start : start + size])
                self.total, start = (self.total + self.count * of_piece) % WRAP, start + size
