"""Counting the rows of a batch, and cutting it into one piece for each replica."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.array_types import Array, Nested
from spark_tf_runner._base.slicing import rows_of
from spark_tf_runner.errors import ConfigError

Leaf: TypeAlias = "Array | tf.Tensor | tf.RaggedTensor | tf.SparseTensor | None"
# A batch or a piece of one, in the structure that the model's step takes, such as `(x, y)`.
BatchData: TypeAlias = "Nested[Leaf]"
_Structure = TypeVar("_Structure")


def leaves(structure: Nested[object]) -> list[tf.Tensor]:
    """The arrays of a batch, or the specs that describe them, without those that are None."""
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def packer(structure: Nested[object]) -> Callable[[Sequence[Leaf]], BatchData]:
    """A function that gives leaves this structure. It is quick for the usual, flat tuple."""
    if type(structure) is tuple and not any(map(tf.nest.is_nested, structure)):
        return tuple
    return functools.partial(tf.nest.pack_sequence_as, structure)


def on_host(batch: _Structure) -> _Structure:
    """The batch with NumPy arrays for its dense tensors, as those slice and pickle far faster."""

    def convert(leaf: tf.Tensor) -> Leaf:
        if isinstance(leaf, tf.experimental.Optional):  # Keras's way to carry None in a dataset.
            return None
        if isinstance(leaf, tf.Tensor):
            return np.asarray(leaf._numpy(), object if leaf.dtype == tf.string else None)
        return leaf

    converted: _Structure = tf.nest.map_structure(convert, batch)
    return converted


def has_rows(leaf: Leaf | tf.TypeSpec) -> bool:
    """False for None and for scalars, which go to every replica as they are."""
    return leaf is not None and len(leaf.shape) > 0


def first_axes(batch: BatchData) -> list[int]:
    return [int(leaf.shape[0]) for leaf in tf.nest.flatten(batch) if has_rows(leaf)]


def count(batch: BatchData) -> int:
    """The number of rows."""
    sizes = set(first_axes(batch))
    if len(sizes) != 1:
        raise ConfigError(
            "A batch can only be shared out if all its parts have one row per example, but their "
            f"first axes have sizes {sorted(sizes)}. Call batch() on the dataset, and keep "
            "tensors that are not per example in the model."
        )
    return sizes.pop()


def size_in_bytes(batch: BatchData) -> int:
    """About how much memory a batch on the host takes."""
    arrays = on_host(tf.nest.flatten(batch, expand_composites=True))
    return sum(
        sum(map(len, each.flat)) if each.dtype.hasobject else each.nbytes
        for each in arrays
        if isinstance(each, np.ndarray)
    )


def without_rows(batch: BatchData) -> BatchData:
    return tf.nest.map_structure(lambda leaf: rows_of(leaf, 0, 0), batch)


def refuse_other_shapes(pieces: Sequence[BatchData]) -> None:
    """Raise ConfigError unless these pieces, which have no rows, can form one batch."""
    described = [
        [(each.shape[1:], each.dtype) for each in leaves(piece) if isinstance(each, np.ndarray)]
        for piece in pieces
    ]
    for other in described:
        for (first, kind), (shape, its_kind) in zip(described[0], other, strict=False):
            if (first, kind) != (shape, its_kind):
                raise ConfigError(
                    f"The ranks' own rows cannot form one batch, as some are {kind} of the shape "
                    f"{first} and others {its_kind} of the shape {shape}. Pad them to one length "
                    "on all ranks, or give all ranks the same input."
                )


def cut(batch: BatchData, sizes: Sequence[int]) -> list[BatchData]:
    """Consecutive pieces of these sizes.

    A piece of size 0 holds the batch's first row as a stand-in, since the maps that may still be
    applied to it need one. The step does not get that row.
    """
    pieces, start = [], 0
    if isinstance(batch, np.ndarray):  # Positions of rows come at every step, so they skip `nest`.
        ends = itertools.accumulate(sizes)
        return [
            batch[end - size : end] if size else batch[:1]
            for end, size in zip(ends, sizes, strict=True)
        ]
    for size in sizes:
        span = (start, size) if size else (0, 1)
        pieces.append(tf.nest.map_structure(lambda leaf, span=span: rows_of(leaf, *span), batch))
        start += size
    return pieces
