"""Turning a feed's batch into the inputs of a rewritten step."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._base.slicing import rows_of
from spark_tf_runner._base.slots import spread
from spark_tf_runner._input.batching import batches
from spark_tf_runner._input.batching.batches import BatchData, Leaf
from spark_tf_runner._input.feeding.feeds import Batch
from spark_tf_runner._partition.program import Arrival, Rows
from spark_tf_runner._strategy.replica_set import ReplicaSet


def _is_composite(leaf: Leaf) -> bool:
    return isinstance(leaf, tf.RaggedTensor | tf.SparseTensor)


def rows_of_batch(batch: Batch, replicas: ReplicaSet) -> Rows:
    # A single row could be broadcast, which a split axis cannot.
    if batch.total == 1 or replicas.count == 1:
        return Rows.UNSPLIT
    if batch.uncut:
        return Rows.WHOLE
    is_even = batch.places is None and batch.shares == spread(batch.total, replicas.count)
    return Rows.EVEN if is_even else Rows.LISTED


def describe(batch: Batch, rows: Rows) -> Arrival:
    """Ragged and sparse tensors come whole. They hold little but indices."""
    split, row_counts = list[bool](), []
    for leaf in batches.leaves(batch.pieces[0]):
        is_split = not rows.come_whole and batches.has_rows(leaf) and not _is_composite(leaf)
        split += [is_split] * len(tf.nest.flatten(leaf, expand_composites=True))
        if isinstance(leaf, tf.SparseTensor):
            row_counts.append(len(split) - 1)
    return Arrival(rows, split, batch.total, row_counts, 0 in batch.shares)


def _joined(parts: Sequence[tf.Tensor], places: Array | None) -> Leaf:
    """One array of the whole batch, from that array of each piece."""
    first = parts[0]
    if not batches.has_rows(first):
        return first
    if isinstance(first, tf.SparseTensor):
        whole = tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        if places is None:
            return whole
        indices = whole.indices.numpy()
        indices[:, 0] = places[indices[:, 0]]
        return tf.sparse.reorder(tf.SparseTensor(indices, whole.values, whole.dense_shape))
    if isinstance(first, tf.RaggedTensor):
        whole = tf.concat(parts, 0)
        return whole if places is None else tf.gather(whole, np.argsort(places))
    whole = np.concatenate(parts)
    return whole if places is None else whole[np.argsort(places)]


def _gathered(own: list[list[Leaf]], batch: Batch, replicas: ReplicaSet, what: str) -> list[Leaf]:
    """Each of these leaves for the whole batch. `own` has them for each replica of this rank."""
    mine = [leaves for leaves, size in zip(own, batch.sizes, strict=True) if size]
    pieces = [piece for theirs in replicas.peers.all_gather(mine, what) for piece in theirs]
    return [_joined(parts, batch.places) for parts in zip(*pieces, strict=True)]


def whole(batch: Batch, replicas: ReplicaSet, what: str) -> BatchData:
    """The global batch. All ranks must call it."""
    if batch.uncut or replicas.count == 1:
        return batch.pieces[0]
    leaves = _gathered(list(map(tf.nest.flatten, batch.pieces)), batch, replicas, what)
    return tf.nest.pack_sequence_as(batch.pieces[0], leaves)


def as_tensor(leaf: Leaf) -> tf.Tensor:
    return tf.constant(leaf) if isinstance(leaf, np.ndarray | np.generic | bytes) else leaf


@functools.lru_cache(maxsize=16)
def _count(rows: int) -> tf.Tensor:
    return tf.constant(rows, tf.int32)


def _components(leaves: Sequence[Leaf]) -> list[tf.Tensor]:
    return list(map(as_tensor, tf.nest.flatten(leaves, expand_composites=True)))


def inputs(batch: Batch, rows: Rows, replicas: ReplicaSet, what: str) -> list[tf.Tensor]:
    """What a `Program` takes. All ranks must call it."""
    own = batch.placed or list(map(batches.leaves, batch.pieces))
    if rows.come_whole:
        is_at_hand = batch.uncut or replicas.count == 1
        return _components(own[0] if is_at_hand else batches.leaves(whole(batch, replicas, what)))
    composites = [list(filter(_is_composite, leaves)) for leaves in own]
    joined = iter(_gathered(composites, batch, replicas, what) if composites[0] else ())
    found = []
    for parts in zip(*own, strict=True):
        if _is_composite(parts[0]):
            found += _components([next(joined)])
        elif not batches.has_rows(parts[0]):
            found.append(as_tensor(parts[0]))
        else:
            pairs = zip(parts, batch.sizes, strict=True)
            found += [as_tensor(part if size else rows_of(part, 0, 0)) for part, size in pairs]
    found.append(_count(batch.total))
    if rows is Rows.LISTED:
        places = np.arange(batch.total) if batch.places is None else batch.places
        each = np.split(places, np.cumsum(batch.shares)[:-1])[replicas.own]
        found += [tf.constant(x.astype(np.int32)) for x in (*each, np.argsort(places))]
    return found
