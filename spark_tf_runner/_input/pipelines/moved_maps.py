"""Applying the maps that were moved to the end of a `tf.data` pipeline, to rows or to a batch."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._input.batching import batches
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.pipelines import pipeline_cut
from spark_tf_runner._input.pipelines.pipeline_cut import Cut, function_of
from spark_tf_runner._input.pipelines.restaging import Stage

# The parts of a batch, as a flat list.
_Columns: TypeAlias = "list[Array]"
# The parts of finished rows, by a hash of what each was made from.
_Kept: TypeAlias = "dict[bytes, tuple[Array, ...]]"

# In the place of each cache stage, and while it lives, a rank keeps the rows that it has made.
_kept: weakref.WeakKeyDictionary[Stage, dict[tuple[int, bool], _Kept]] = weakref.WeakKeyDictionary()
_LEAST_FREE_MEMORY = 0.25  # No more rows are kept once the host has only this share left.


class MovedMaps:
    """Call it with a batch of `pipeline_cut.without_maps`, or a piece of one, to finish that."""

    def __init__(self, cut: Cut) -> None:
        self._pack = batches.packer(cut.above[-1].element_spec)
        self._arrays: _Columns = batches.on_host(list(cut.base._tensors)) if cut.by_position else []
        at = cut.above.index(cut.cache) if cut.cache else 0
        self._before_cache = _compiled(cut, cut.above[:at])
        self._after_cache = _compiled(cut, cut.above[at:])
        # Pipelines that share a cache may be cut in different places beneath it.
        by_cut = _kept.setdefault(cut.above[at], {}) if self._before_cache else {}
        self._kept = by_cut.setdefault((id(cut.base), cut.by_position), {})

    def __call__(self, recipe: BatchData) -> BatchData:
        keys: _Columns = tf.nest.flatten(recipe)
        columns = [each[keys[0].astype(np.intp, copy=False)] for each in self._arrays] or keys
        if self._before_cache:
            columns = self._through_cache(self._before_cache, keys, columns)
        if self._after_cache:
            columns = self._after_cache(columns)
        return self._pack(columns)

    def _through_cache(
        self, make: Callable[[_Columns], _Columns], sources: _Columns, columns: _Columns
    ) -> _Columns:
        keys = list(_row_keys(sources))
        rows = [self._kept.get(key) for key in keys]
        if missing := [at for at, row in enumerate(rows) if row is None]:
            made = make([each[missing] for each in columns])
            keep = _free_memory() > _LEAST_FREE_MEMORY
            for index, at in enumerate(missing):
                row = rows[at] = tuple(each[index : index + 1] for each in made)
                if keep:
                    self._kept[keys[at]] = row
        return [np.concatenate(parts) for parts in zip(*filter(None, rows), strict=True)]


def _free_memory() -> float:
    """The share of the host's memory that is available, or 1 if the system does not say."""
    try:
        sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        return int(sizes["MemAvailable:"]) / int(sizes["MemTotal:"])
    except (OSError, KeyError):
        return 1.0


def _row_keys(columns: _Columns) -> Iterator[bytes]:
    for at in range(len(columns[0])):
        digest = hashlib.blake2b(digest_size=16)
        for row in (each[at : at + 1] for each in columns):
            parts: list[bytes] = row.ravel().tolist() if row.dtype.hasobject else [row.tobytes()]
            for part in parts:
                digest.update(len(part).to_bytes(8, "big") + part)
        yield digest.digest()


def _compiled(cut: Cut, stages: Sequence[Stage]) -> Callable[[_Columns], _Columns] | None:
    """One function that applies the maps among these stages, or None if there are none."""
    maps = list(filter(pipeline_cut.is_map, stages))
    if not maps:
        return None
    signature = tf.nest.flatten(maps[0]._input_dataset.element_spec)
    if any(map(cut.takes_rows, maps)):
        signature = [tf.TensorSpec([None, *each.shape], each.dtype) for each in signature]

    def apply(*columns: tf.Tensor) -> list[tf.Tensor]:
        # tf.data runs its maps on the CPU too.
        with tf.device(tf.data.experimental.to_variant(cut.base).device):
            return applied(cut, maps, columns)

    traced = tf.function(apply, autograph=False).get_concrete_function(*signature)

    def call(columns: _Columns) -> _Columns:
        with tf.device("CPU:0"):
            tensors = [
                tf.constant(x, spec.dtype) for x, spec in zip(columns, signature, strict=True)
            ]
        return batches.on_host(list(traced._call_flat(tensors, traced.captured_inputs)))

    return call


def applied(cut: Cut, maps: Sequence[Stage], columns: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Inside a graph, the parts of a batch after these maps."""
    of_rows, group = list(filter(cut.takes_rows, maps)), []
    for stage in of_rows:
        group.append(stage)
        # Rows can be put together between two maps only if they have the same shape.
        if stage is of_rows[-1] or pipeline_cut.has_fixed_shapes(stage):
            columns, group = _on_each_row(group, columns), []
    return _in_turn(maps[len(of_rows) :], columns)


def _in_turn(maps: Sequence[Stage], tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    for stage in maps:
        tensors = function_of(stage)(*tensors)
    return list(tensors)


def _on_each_row(maps: Sequence[Stage], columns: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
    """`MapDefun` runs a function on all rows in parallel, in a third of the time of `tf.map_fn`."""
    function = function_of(maps[0])
    if len(maps) > 1:
        joined = tf.function(lambda *row: _in_turn(maps, row), autograph=False)
        function = joined.get_concrete_function(
            *tf.nest.flatten(maps[0]._input_dataset.element_spec)
        )
    specs = tf.nest.flatten(maps[-1].element_spec)
    return tuple(
        tf.raw_ops.MapDefun(
            arguments=list(columns),
            captured_inputs=function.captured_inputs,
            output_types=[each.dtype for each in specs],
            output_shapes=[each.shape for each in specs],
            f=function,
        )
    )
