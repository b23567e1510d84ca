"""Taking rows by position from arrays that are in memory, whether dense, ragged or sparse."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from spark_tf_runner._input.batching import batches
from spark_tf_runner._input.batching.batches import BatchData, Leaf, on_host
from spark_tf_runner._input.rows import Positions, Rows
from spark_tf_runner._input.seeds import holder_of


def of(
    data: BatchData,
    counts: Sequence[int],
    batch_size: int,
    floatx: str,
    seed: Sequence[int],
    *,
    shuffles: bool,
) -> Rows:
    """This rank's arrays as `Rows`, whose attributes `counts` and `batch_size` are."""
    generator, size = np.random.default_rng(seed), batches.count(data)
    pickers, pack = [_picker(leaf, floatx) for leaf in tf.nest.flatten(data)], batches.packer(data)

    def take(positions: Positions) -> BatchData:
        return pack([pick(positions) for pick in pickers])

    def next_pass() -> Callable[[slice], BatchData]:
        order = generator.permutation(size) if shuffles else np.arange(size)
        return lambda span: take(order[span])

    return Rows(counts, batch_size, take, next_pass, holder_of(generator))


def _picker(leaf: Leaf, floatx: str) -> Callable[[Positions], Leaf]:
    """A function from positions to those rows of `leaf`. Floats get the type `floatx`."""
    if leaf is None:
        return lambda positions: None
    if isinstance(leaf, np.ndarray):
        dtype = floatx if leaf.dtype.kind == "f" else leaf.dtype
        return lambda positions: leaf[positions].astype(dtype, copy=False)
    if isinstance(leaf, tf.SparseTensor):
        return _sparse_picker(tf.sparse.reorder(leaf))
    return lambda at: leaf[at] if isinstance(at, slice) else tf.gather(leaf, at)


def _sparse_picker(leaf: tf.SparseTensor) -> Callable[[Positions], tf.SparseTensor]:
    """`leaf` must have its entries in order, so that each row's lie together."""
    indices, values = on_host([leaf.indices, leaf.values])
    rows = np.arange(leaf.shape[0])
    bounds = np.searchsorted(indices[:, 0], np.arange(len(rows) + 1))

    def pick(positions: Positions) -> tf.SparseTensor:
        chosen = rows[positions]
        lengths = bounds[chosen + 1] - bounds[chosen]
        owners = np.repeat(np.arange(len(chosen)), lengths)
        entries = np.arange(len(owners)) + (bounds[chosen + 1] - np.cumsum(lengths))[owners]
        return tf.SparseTensor(
            np.column_stack([owners, indices[entries, 1:]]),
            tf.constant(values[entries], leaf.dtype),
            [len(chosen), *leaf.shape[1:]],
        )

    return pick
