"""Cutting a `tf.data` pipeline into the stages that choose the rows and the maps that work on them.

A stage such as `shuffle`, `batch` or `take` does not look into an element. So a map that has no
state can be moved past it, to the end of the pipeline, and the batches stay the same.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from spark_tf_runner._input.pipelines import dataset_sources, map_functions, restaging
from spark_tf_runner._input.pipelines.dataset_sources import MAPS, kind
from spark_tf_runner._input.pipelines.restaging import Stage

_BATCHES = {"BatchDataset", "ParallelBatchDataset"}
_PADDED = "PaddedBatchDataset"
_SHUFFLE, _REPEAT, _CACHE = "ShuffleDataset", "RepeatDataset", "CacheDataset"
# Given such an input, these stages give the same elements each time that they are read.
_REPEATABLE = {
    *MAPS,
    *(restaging.INDIFFERENT.keys() - {_SHUFFLE, _CACHE}),
    "ConcatenateDataset",
    "FixedLengthRecordDatasetV2",
    "RangeDataset",
    "TensorSliceDataset",
    "TextLineDatasetV2",
    "TFRecordDatasetV2",
    "ZipDataset",
}
# What a TensorFlow whose stages have other private attributes would raise.
UNKNOWN_LAYOUT = (AttributeError, IndexError, KeyError, TypeError, ValueError, tf.errors.OpError)
# Reaching a shuffle's seed generator briefly takes a few copies of all the arrays beneath it.
_MOST_COPIED_BYTES = 256 << 20


@dataclass(frozen=True)
class Cut:
    """A pipeline in two parts.

    Attributes:
        base: The stage up to which the pipeline is left as it is.
        above: The stages after it, in their order. The maps among them are moved to the end.
        by_position: Whether `base` is arrays in memory, for whose rows their positions can stand.
        reason: Why `base` is no lower, to complete "... because".
    """

    base: Stage
    above: Sequence[Stage]
    by_position: bool
    reason: str

    @property
    def maps(self) -> list[Stage]:
        return [each for each in self.above if is_map(each)]

    @property
    def by_rows(self) -> bool:
        """Whether the maps give the same on a piece of a batch as on the whole."""
        if not any(kind(each) in (*_BATCHES, _PADDED) for each in (self.base, *self.above)):
            return False  # The parts of a batch may have different numbers of rows.
        of_batches = [each for each in self.maps if not self.takes_rows(each)]
        return all(map_functions.is_elementwise(function_of(each)) for each in of_batches)

    @property
    def cache(self) -> Stage | None:
        return next((each for each in self.above if kind(each) == _CACHE), None)

    def takes_rows(self, stage: Stage) -> bool:
        """Whether the stage comes before `batch`."""
        return any(kind(each) in _BATCHES for each in self.above[self.above.index(stage) :])


def is_map(stage: Stage) -> bool:
    return kind(stage) in MAPS


def function_of(stage: Stage) -> tf.types.experimental.ConcreteFunction:
    """A map's function. It takes and returns flat lists of tensors."""
    return stage._map_func.function


def is_dense(stage: Stage) -> bool:
    return all(
        isinstance(each, tf.TensorSpec) and each.dtype not in (tf.variant, tf.resource)
        for each in tf.nest.flatten(stage.element_spec)
    )


def has_fixed_shapes(stage: Stage, *, from_axis: int = 0) -> bool:
    specs = tf.nest.flatten(stage.element_spec)
    return is_dense(stage) and all(each.shape[from_axis:].is_fully_defined() for each in specs)


def find(dataset: Stage, *, same_arrays: bool) -> Cut:
    """The lowest safe cut. `same_arrays` says that all ranks' sources hold the same arrays."""
    if not is_dense(dataset):
        return Cut(dataset, [], False, "its batches have parts that are not dense tensors")
    stages = [dataset]  # From the lowest one that has been reached, upward.
    while not (reason := _obstacle(stages[0], stages[1:])):
        stages.insert(0, stages[0]._input_dataset)
    while len(stages) > 1:
        base, *above = stages
        by_position = same_arrays and kind(base) == "TensorSliceDataset"
        cut = Cut(base, above, by_position, reason)
        if by_position or is_map(above[0]):
            if not (problem := _problem(cut)):
                return cut
            reason = problem
        stages = above
    return Cut(dataset, [], False, reason)


def _obstacle(stage: Stage, above: Sequence[Stage]) -> str:
    """Why no map beneath this stage can be moved, or nothing if one can."""
    name, whole = kind(stage), above[-1] if above else stage
    if name in MAPS:
        obstacle = map_functions.traits(function_of(stage)).obstacle
        return obstacle and f"a map function {obstacle}"
    if name in _BATCHES and any(kind(each) in _BATCHES for each in above):
        return "it is batched twice"
    if name == _CACHE and (
        stage._filename.numpy() or not _is_repeatable(stage._input_dataset, whole)
    ):
        return "its cache is a file, or holds rows that were shuffled or drawn"
    return (
        "" if name in restaging.INDIFFERENT else f"only the maps after its {name} can be shared out"
    )


def _is_repeatable(dataset: Stage, whole: Stage) -> bool:
    """Whether reading this part of `whole` again gives what a cache of it holds."""
    stages = list(dataset_sources.stages_of(dataset))
    traits = [map_functions.traits(function_of(each)) for each in stages if is_map(each)]
    return (
        all(kind(each) in _REPEATABLE for each in stages)
        and not any(each.obstacle or each.draws for each in traits)
        and whole.options().deterministic is not False
        and all(getattr(each, "_deterministic", None) != "false" for each in stages)
    )


def _problem(cut: Cut) -> str:
    """Why this cut cannot be made, though no stage above it is an obstacle."""
    batch = next((each for each in cut.above if kind(each) in _BATCHES), None)
    if not is_dense(cut.base) or (batch and not is_dense(batch)):
        return "its rows have parts that are not dense tensors"
    if batch and not has_fixed_shapes(cut.base):
        return "its rows may differ in shape before they are mapped"
    if batch is None and cut.by_position:
        return "its arrays are batched already"
    if cut.cache and cut.maps:
        if not (batch and cut.by_rows):
            return "it has a cache, and a map that needs whole batches"
        if not has_fixed_shapes(cut.cache, from_axis=0 if cut.takes_rows(cut.cache) else 1):
            return "the rows in its cache may differ in shape"
    if _would_fuse(cut) and _fusions(list(dataset_sources.stages_of(cut.above[-1]))[::-1]):
        return "it shuffles and repeats twice"
    if any(map(restaging.keeps_a_generator, cut.above)) and (
        dataset_sources.size_in_bytes(cut.above[-1]) > _MOST_COPIED_BYTES
    ):
        return "it has a seeded shuffle of large arrays"
    return ""


def _fusions(stages: Sequence[Stage]) -> int:
    """How often `repeat` directly follows `shuffle`. TensorFlow fuses those, with other orders."""
    return list(itertools.pairwise(map(kind, stages))).count((_SHUFFLE, _REPEAT))


def _would_fuse(cut: Cut) -> bool:
    stages = [cut.base, *cut.above]
    return _fusions([cut.base, *itertools.filterfalse(is_map, cut.above)]) > _fusions(stages)


def can_keep_orders(cut: Cut) -> bool:
    """Whether `without_maps` can give the very orders of the pipeline's own shuffles cheaply."""
    shuffles = any(kind(each) == _SHUFFLE for each in cut.above)
    return not shuffles or dataset_sources.size_in_bytes(cut.above[-1]) <= _MOST_COPIED_BYTES


def without_maps(cut: Cut, *, keeps_orders: bool = False) -> Stage:
    """The pipeline whose batches the maps are still to be applied to.

    With `keeps_orders`, even a shuffle that only the run has seeded goes on with its own orders.
    """
    dataset = Stage.range(cut.base.cardinality()) if cut.by_position else cut.base
    for stage in itertools.filterfalse(is_map, cut.above):
        if keeps_orders and kind(stage) == _SHUFFLE:
            dataset = restaging.shuffle_with_its_orders(stage, dataset)
        else:
            dataset = restaging.INDIFFERENT[kind(stage)](stage, dataset)
    options = tf.data.Options()
    if _would_fuse(cut):
        options.experimental_optimization.shuffle_and_repeat_fusion = False
    if cut.by_position:
        # Autotuning would time every position, which takes longer than shuffling it.
        options.autotune.enabled = False
        if any(kind(each) == _REPEAT for each in cut.above):
            # TensorFlow's own prefetching goes with it, and that begins the next shuffle early.
            dataset = dataset.prefetch(2)
    return dataset.with_options(options)
