"""Measuring whether a `map` over batches gives the same on a part of a batch as on the whole."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.slicing import row_count, rows_of
from spark_tf_runner._data.conversion.row_mapping import Tensors
from spark_tf_runner._input.pipelines import map_functions, restaging
from spark_tf_runner._patches import registry

_REDUCTIONS = ("Cumsum", "Max", "Mean", "Min", "Prod", "Sum")
_LEAST_ROWS = 4


def _stateful_ops(stage: tf.data.Dataset) -> set[str]:
    """Those that a trial could disturb. Reading a variable or a table's size changes nothing."""
    found = (map_functions.stateful_ops(each.function) for each in stage._functions())
    return set().union(*found) - map_functions.VARIABLE_READS - {"LookupTableSizeV2"}


def draws(stage: tf.data.Dataset) -> bool:
    """Return whether the stage's own functions draw random numbers without a seed."""
    is_seeded = registry.GLOBAL_SEED.get()() is not None
    return not is_seeded and any(re.search("Random|Shuffle", x) for x in _stateful_ops(stage))


def _relates_rows(op: tf.Operation) -> bool:
    """Whether it is a sum or the like over the rows, which an example may give no effect."""
    if op.type in ("Unique", "UniqueWithCounts"):
        return True
    if op.type in ("Bincount", "DenseBincount"):
        return bool(op.inputs[0].shape.rank != 2)
    if op.type not in _REDUCTIONS:
        return False
    given, axes = op.inputs[0], tf.get_static_value(op.inputs[1])
    # TensorFlow itself takes the greatest of integers, to find sizes.
    if not (given.dtype.is_floating or op.type in ("Mean", "Sum")):
        return False
    if axes is None or given.shape.rank is None:
        return True
    return any(each % given.shape.rank == 0 for each in np.ravel(axes)) and given.shape[0] is None


def _may_relate_rows(graph: tf.Graph) -> bool:
    """The shapes inside a branch or an inner function are not known, so any reduction counts."""
    inner = (node for each in graph.as_graph_def().library.function for node in each.node_def)
    return any(map(_relates_rows, graph.get_operations())) or any(
        node.op in _REDUCTIONS and tf.as_dtype(node.attr["T"].type).is_floating for node in inner
    )


def _are_equal(first: Tensors, second: Tensors) -> bool:
    def equal(one: tf.Tensor, other: tf.Tensor) -> bool:
        if one is None or one.shape != other.shape:
            return one is other
        if not one.dtype.is_floating:
            return bool(np.array_equal(one, other))
        one, other = tf.cast(one, tf.float64), tf.cast(other, tf.float64)
        return bool(np.allclose(one, other, rtol=1e-5, atol=1e-6, equal_nan=True))

    flat = (tf.nest.flatten(each, expand_composites=True) for each in (first, second))
    return all(itertools.starmap(equal, zip(*flat, strict=True)))


def mapped(stage: tf.data.Dataset, example: Callable[[], Tensors]) -> Callable[[], Tensors] | None:
    """Return what gives the example after this map, or None unless the map treats rows apart.

    A function that has state or draws random numbers cannot be tried, so it counts as one that
    needs the whole batch. So does one whose results' shapes may depend on the batch.
    """
    kinds = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)
    for spec in tf.nest.flatten(stage.element_spec):
        if type(spec).__name__ == "NoneTensorSpec":
            continue
        if not isinstance(spec, kinds) or not spec.shape.rank:
            return None
        if not isinstance(spec, tf.RaggedTensorSpec) and not spec.shape[1:].is_fully_defined():
            return None
    if not tf.executing_eagerly() or _stateful_ops(stage):
        return None
    if _may_relate_rows(stage._map_func.function.graph):
        return None
    batch = example()
    if (count := int(row_count(batch))) < _LEAST_ROWS:
        return None
    spans = [(0, count), (0, 0), (0, 1), (1, count // 2), (count // 2 + 1, count - count // 2 - 1)]

    def part(batch: Tensors, start: int, size: int) -> Tensors:
        return tf.nest.map_structure(lambda leaf: rows_of(leaf, start, size), batch)

    parts = tf.data.Dataset.from_generator(
        lambda: (part(batch, *each) for each in spans),
        output_signature=stage._input_dataset.element_spec,
    )
    try:
        whole, *results = restaging.same_map(stage, parts)
    except tf.errors.OpError:
        return None
    pairs = zip(results, spans[1:], strict=True)
    if int(row_count(whole)) == count and all(_are_equal(x, part(whole, *at)) for x, at in pairs):
        return lambda: whole
    return None
