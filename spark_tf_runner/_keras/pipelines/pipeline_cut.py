"""Cutting a `tf.data` pipeline into the stages that choose the rows and the maps that work on them.

A stage such as `shuffle`, `batch` or `take` does not look into an element. So a map that has no
state can be moved past it, to the end of the pipeline, and the batches stay the same.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import tensorflow as tf

from spark_tf_runner._keras.pipelines import dataset_sources, map_functions
from spark_tf_runner._keras.pipelines.dataset_sources import MAPS, kind
from spark_tf_runner._keras.seeds import FROM_THE_RUN

Stage: TypeAlias = tf.data.Dataset

_BATCHES = {"BatchDataset", "ParallelBatchDataset"}
_PADDED = "PaddedBatchDataset"
_SHUFFLE, _REPEAT, _CACHE = "ShuffleDataset", "RepeatDataset", "CacheDataset"
# For each kind of stage that does not look into elements, how to put it on another input.
REBUILD: dict[str, Callable[[Stage, Stage], Stage]] = {
    "AssertCardinalityDataset": lambda old, new: new.apply(
        tf.data.experimental.assert_cardinality(old._expected_cardinality)
    ),
    "OptionsDataset": lambda old, new: new.with_options(old.options()),
    "PrefetchDataset": lambda old, new: new.prefetch(int(old._buffer_size)),
    "ShardDataset": lambda old, new: new.shard(old._num_shards, old._index),
    "SkipDataset": lambda old, new: new.skip(old._count),
    "TakeDataset": lambda old, new: new.take(old._count),
    _CACHE: lambda old, new: new.cache(),
    _REPEAT: lambda old, new: new.repeat(old._count),
    _SHUFFLE: lambda old, new: _shuffle_like(old, new),
    **dict.fromkeys(_BATCHES, lambda old, new: new.batch(old._batch_size, old._drop_remainder)),
}
# Given such an input, these stages give the same elements each time that they are read.
_REPEATABLE = {
    *MAPS,
    *(REBUILD.keys() - {_SHUFFLE, _CACHE}),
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
    return "" if name in REBUILD else f"only the maps after its {name} can be shared out"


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
    if any(map(_keeps_a_generator, cut.above)) and (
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
            dataset = _shuffle(stage, dataset, stage._seed2, _has_a_generator(stage))
        else:
            dataset = REBUILD[kind(stage)](stage, dataset)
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


def _keeps_a_generator(stage: Stage) -> bool:
    """Whether it is a shuffle whose orders a new one with the same arguments would not give."""
    return kind(stage) == _SHUFFLE and not hasattr(stage, FROM_THE_RUN) and _has_a_generator(stage)


def _has_a_generator(shuffle: Stage) -> bool:
    seeded = bool(int(shuffle._seed) or int(shuffle._seed2))
    return seeded == bool(shuffle._reshuffle_each_iteration)


def _shuffle_like(shuffle: Stage, dataset: Stage) -> Stage:
    """A shuffle of `dataset` that shares the seed generator of another.

    So it goes on from the passes that were made before `fit`, and later ones go on from its own.
    """
    seed2 = shuffle._seed2
    if hasattr(shuffle, FROM_THE_RUN) and shuffle._reshuffle_each_iteration:
        # The user expects no particular orders of it, only new ones in each `fit`.
        setattr(shuffle, FROM_THE_RUN, getattr(shuffle, FROM_THE_RUN) + 1)
        seed2 += getattr(shuffle, FROM_THE_RUN)
    return _shuffle(shuffle, dataset, seed2, _keeps_a_generator(shuffle))


def _shuffle(shuffle: Stage, dataset: Stage, seed2: tf.Tensor, shares_generator: bool) -> Stage:
    specs = tf.nest.flatten(dataset.element_spec)
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=shuffle._buffer_size,
        seed=shuffle._seed,
        seed2=seed2,
        seed_generator=_generator_of(shuffle)
        if shares_generator
        else tf.raw_ops.DummySeedGenerator(),
        reshuffle_each_iteration=shuffle._reshuffle_each_iteration,
        output_types=[each.dtype for each in specs],
        output_shapes=[each.shape for each in specs],
    )
    return _Shuffled(shuffle, dataset, variant)


def _generator_of(shuffle: Stage) -> tf.Tensor:
    """The handle of its seed generator, which only the serialized pipeline shows."""
    ignore_state = tf.data.experimental.ExternalStatePolicy.IGNORE.value
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(shuffle), external_state_policy=ignore_state
    )
    nodes = {each.name: each for each in tf.compat.v1.GraphDef.FromString(serialized.numpy()).node}
    (result,) = (each.input[0] for each in nodes.values() if each.op == "_Retval")
    handle = nodes[nodes[result].input[4]].attr["value"].tensor
    return tf.io.parse_tensor(handle.SerializeToString(), tf.resource)


class _Shuffled(tf.data.Dataset):  # type: ignore[misc]
    """It shows its seed and its input, by which a resumed `fit` decides whether to replay it."""

    def __init__(self, original: Stage, dataset: Stage, variant: tf.Tensor) -> None:
        self._original, self._seed, self._input_dataset = original, original._seed, dataset
        super().__init__(variant)

    def _inputs(self) -> list[Stage]:
        return [self._input_dataset]

    @property
    def element_spec(self) -> object:
        return self._input_dataset.element_spec
