"""Cutting this rank's parts from a dataset that has the rows of all ranks.

Where it can be done, each row goes through the stages beside a tag: the rank that holds it. A rank
then keeps its own rows, so each row is kept once even if the ranks shuffle differently. Otherwise
the ranks cut by position, and must all read the same order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from spark_tf_runner._base.slicing import row_count, rows_where
from spark_tf_runner._data.conversion.row_mapping import Tensors
from spark_tf_runner._data.passes import Passes
from spark_tf_runner._input.pipelines import restaging
from spark_tf_runner._input.pipelines.restaging import as_written

Dataset: TypeAlias = tf.data.Dataset
_Stage: TypeAlias = Callable[[Dataset], Dataset]


def without_auto_sharding(dataset: Dataset) -> Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def _shapes(dataset: Dataset) -> list[tf.TensorShape]:
    """A part that is itself a dataset counts as a scalar."""
    specs = tf.nest.flatten(dataset.element_spec)
    return [getattr(each, "shape", tf.TensorShape([])) for each in specs]


def looks_batched(dataset: Dataset) -> bool:
    """Whether all parts of an element have a first axis that is unknown, or several share one."""
    firsts = [each[0] if each.rank else 0 for each in _shapes(dataset)]
    return len(set(firsts)) == 1 and (firsts[0] is None or (firsts[0] > 0 and len(firsts) > 1))


def _kept(batch: Tensors, mask: tf.Tensor) -> Tensors:
    return tf.nest.map_structure(lambda leaf: rows_where(leaf, mask), batch)


def _in_turn(count: tf.Tensor, ranks: int) -> tf.Tensor:
    """Return tags that give each rank a consecutive part of so many rows."""
    return tf.range(count) * ranks // tf.maximum(count, 1)


def by_position(whole: Dataset, rank: int, ranks: int, *, is_batched: bool) -> Dataset:
    def part(*element: Tensors) -> Tensors:
        batch = element if type(whole.element_spec) is tuple else element[0]
        return _kept(batch, _in_turn(row_count(batch), ranks) == rank)

    if is_batched and any(each.rank != 0 for each in _shapes(whole)):
        return whole.map(as_written(part))
    return whole.shard(ranks, rank)


def by_tags(pairs: Dataset, rank: int, *, is_batched: bool) -> Dataset:
    if is_batched:
        return pairs.map(as_written(lambda batch, tags: _kept(batch, tags == rank)))
    mine = pairs.filter(as_written(lambda row, tag: tag == rank))
    return mine.map(as_written(lambda row, tag: row))


def mapper(stage: Dataset, source: Passes, is_batched: bool) -> _Stage | None:
    """Return the same map for tagged elements. If it changes a batch's size, the tags are new."""

    def on_pair(element: Tensors, tags: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
        result = restaging.mapped(stage, element)
        if not is_batched:
            return result, tags
        count = row_count(result)
        is_same = tf.size(tags, tf.int64) == count
        return result, tf.cond(is_same, lambda: tags, lambda: _in_turn(count, len(source.counts)))

    if is_batched and all(each.rank == 0 for each in _shapes(stage)):
        return None
    return lambda pairs: restaging.map_like(stage, pairs, on_pair)


def on_first(stage: Dataset) -> _Stage:
    """Return the same map for the first of each pair. It leaves the second as it is."""
    return lambda pairs: restaging.map_like(
        stage, pairs, lambda first, second: (restaging.mapped(stage, first), second)
    )


def filterer(stage: Dataset) -> _Stage:
    return lambda pairs: pairs.filter(as_written(lambda row, tags: restaging.keeps(stage, row)))


def padder(
    batch_size: object,
    padded_shapes: object = None,
    padding_values: object = None,
    drop_remainder: object = False,
    name: object = None,
) -> _Stage:
    """Return `padded_batch` with these arguments, for tagged rows."""

    def stage(pairs: Dataset) -> Dataset:
        rows, fillers = pairs.element_spec[0], padding_values
        if not tf.nest.is_nested(fillers):
            fillers = tf.nest.map_structure(lambda _: padding_values, rows)
        shapes: object = None if padded_shapes is None else (padded_shapes, [])
        return pairs.padded_batch(batch_size, shapes, (fillers, None), drop_remainder)

    return stage
