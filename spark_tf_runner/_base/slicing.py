"""Counting and slicing the rows of a batch whose parts may be dense, ragged or sparse."""

from __future__ import annotations

import tensorflow as tf


def row_count(batch: object) -> tf.Tensor:
    leaves = [each for each in tf.nest.flatten(batch) if each is not None]
    first = next((each for each in leaves if tf.TensorShape(each.shape).rank != 0), leaves[0])
    if isinstance(first, tf.RaggedTensor):
        return first.nrows(tf.int64)
    return (
        first.dense_shape[0] if isinstance(first, tf.SparseTensor) else tf.shape(first, tf.int64)[0]
    )


def rows_of(leaf: tf.Tensor, start: int | tf.Tensor, size: int | tf.Tensor) -> tf.Tensor:
    """Return consecutive rows of a tensor or an array. None and scalars stay as they are."""
    if isinstance(leaf, tf.SparseTensor):
        rows, size = leaf.indices[:, 0], tf.cast(size, tf.int64)
        start = tf.cast(start, tf.int64)
        kept = (rows >= start) & (rows < start + size)
        shift = tf.one_hot(0, leaf.shape.rank, start, tf.constant(0, tf.int64))
        rest = [known or leaf.dense_shape[at] for at, known in enumerate(leaf.shape[1:], 1)]
        return tf.SparseTensor(leaf.indices[kept] - shift, leaf.values[kept], [size, *rest])
    return leaf if leaf is None or len(leaf.shape) == 0 else leaf[start : start + size]


def rows_where(leaf: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Return the rows of a tensor for which the mask is set. None and scalars stay as they are."""
    if not isinstance(leaf, tf.SparseTensor):
        has_rows = leaf is not None and leaf.shape.rank != 0
        return tf.gather(leaf, tf.where(mask)[:, 0]) if has_rows else leaf
    ones, rows = tf.cast(mask, tf.int64), leaf.indices[:, 0]
    new_rows, kept = tf.gather(tf.cumsum(ones, exclusive=True), rows), tf.gather(mask, rows)
    indices = tf.concat([new_rows[:, None], leaf.indices[:, 1:]], 1)
    rest = [known or leaf.dense_shape[at] for at, known in enumerate(leaf.shape[1:], 1)]
    return tf.SparseTensor(indices[kept], leaf.values[kept], [tf.reduce_sum(ones), *rest])


def for_replicas(
    dataset: tf.data.Dataset, replicas: int, kept: slice = slice(None)
) -> tf.data.Dataset:
    """Return the dataset with each batch cut into `replicas` consecutive ones, or some of those."""
    if replicas == 1:
        return dataset

    def pieces(*parts: object) -> tf.data.Dataset:
        batch = parts if isinstance(dataset.element_spec, tuple) else parts[0]
        rows = row_count(batch)

        def piece(index: tf.Tensor) -> object:
            start, stop = rows * index // replicas, rows * (index + 1) // replicas
            return tf.nest.map_structure(lambda leaf: rows_of(leaf, start, stop - start), batch)

        return tf.data.Dataset.range(*kept.indices(replicas)).map(piece)

    return dataset.flat_map(pieces)
