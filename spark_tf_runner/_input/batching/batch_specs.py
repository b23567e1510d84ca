"""Describing batches by `tf.TypeSpec`s, for which a step is then traced."""

from __future__ import annotations

from typing import TypeAlias

import tensorflow as tf

from spark_tf_runner._base.array_types import Nested
from spark_tf_runner._input.batching.batches import BatchData, Leaf, has_rows

# It has the structure of a batch, with a spec in the place of each array.
Specs: TypeAlias = "Nested[tf.TypeSpec | None]"


def _spec(leaf: Leaf, rows: int | None) -> tf.TypeSpec | None:
    if leaf is None:
        return None
    shape = [rows, *leaf.shape[1:]] if has_rows(leaf) else []
    if isinstance(leaf, tf.RaggedTensor):
        # A slice that happens to be rectangular must get the same spec as the ragged ones.
        return tf.RaggedTensorSpec(shape, leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype)
    if isinstance(leaf, tf.SparseTensor):
        return tf.SparseTensorSpec(shape, leaf.dtype)
    return tf.TensorSpec(shape, tf.as_dtype(leaf.dtype))


def with_rows(specs: Specs, rows: int | None) -> Specs:
    """The same specs, with another first axis."""

    def changed(spec: tf.TypeSpec) -> tf.TypeSpec:
        if not has_rows(spec):
            return spec
        shape = [rows, *spec.shape[1:]]
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        return type(spec)(shape, spec.dtype)

    return tf.nest.map_structure(changed, specs)


def exact_specs(batch: BatchData, rows: int | None = None) -> Specs:
    """The batch's specs with fixed first axes: `rows` if it is given, or else their own sizes."""
    return tf.nest.map_structure(
        lambda leaf: _spec(leaf, rows or (leaf.shape[0] if has_rows(leaf) else None)), batch
    )


def _pairs(a: Specs, b: Specs) -> list[tuple[tf.TypeSpec | None, tf.TypeSpec | None]] | None:
    try:
        tf.nest.assert_same_structure(a, b)
    except (TypeError, ValueError):
        return None
    return list(zip(tf.nest.flatten(a), tf.nest.flatten(b), strict=True))


def fit(given: Specs, into: Specs) -> bool:
    """Whether a trace for the specs `into` takes batches like `given`."""
    pairs = _pairs(given, into)
    return pairs is not None and all(a is b or (a and b and a.is_subtype_of(b)) for a, b in pairs)


def widened(given: Specs, other: Specs) -> Specs:
    """The narrowest specs that fit both, or just `given` if they differ in more than lengths."""
    pairs = _pairs(given, other)
    common = [a and b and a.most_specific_common_supertype([b]) for a, b in pairs or ()]
    if pairs is None or any(
        a and not (both and both.shape.rank == a.shape.rank)
        for (a, _), both in zip(pairs, common, strict=True)
    ):
        return given
    return tf.nest.pack_sequence_as(given, common)
