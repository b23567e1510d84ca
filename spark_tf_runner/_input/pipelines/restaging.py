"""Putting a stage of one pipeline on another input. Its function is not traced again."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from spark_tf_runner._input.pipelines.dataset_sources import MAPS, kind
from spark_tf_runner._input.seeds import FROM_THE_RUN

Stage: TypeAlias = tf.data.Dataset
as_written = tf.autograph.experimental.do_not_convert


def _as_arguments(stage: Stage, element: object) -> list[tf.Tensor]:
    """An element of a stage's input, as the stage's traced function takes it."""
    specs = tf.nest.flatten(stage._input_dataset.element_spec)
    pairs = zip(specs, tf.nest.flatten(element), strict=True)
    return [each for spec, leaf in pairs for each in spec._to_tensor_list(leaf)]


def mapped(stage: Stage, element: object) -> tf.Tensor:
    """What a map makes of an element."""
    results = iter(stage._map_func.function(*_as_arguments(stage, element)))
    return tf.nest.map_structure(
        lambda spec: spec._from_compatible_tensor_list(
            [next(results) for _ in spec._flat_tensor_specs]
        ),
        stage.element_spec,
    )


def keeps(stage: Stage, element: object) -> tf.Tensor:
    """Whether a filter lets an element through."""
    return stage._predicate.function(*_as_arguments(stage, element))[0]


def map_like(stage: Stage, dataset: Stage, function: Callable[..., object]) -> Stage:
    """A map that is as parallel as this one."""
    return dataset.map(as_written(function), getattr(stage, "_num_parallel_calls", None))


def same_map(stage: Stage, dataset: Stage) -> Stage:
    return map_like(stage, dataset, lambda *element: mapped(stage, element))


def keeps_a_generator(stage: Stage) -> bool:
    """Whether it is a shuffle whose orders a new one with the same arguments would not give."""
    return (
        kind(stage) == "ShuffleDataset"
        and not hasattr(stage, FROM_THE_RUN)
        and _has_a_generator(stage)
    )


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
    return _shuffle(shuffle, dataset, seed2, keeps_a_generator(shuffle))


def shuffle_with_its_orders(shuffle: Stage, dataset: Stage) -> Stage:
    """The same, but even a shuffle that only the run has seeded goes on with its own orders."""
    return _shuffle(shuffle, dataset, shuffle._seed2, _has_a_generator(shuffle))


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


def _batch_like(old: Stage, new: Stage) -> Stage:
    return new.batch(old._batch_size, old._drop_remainder)


# How to put each kind of stage on another input. These kinds do not look into their elements.
INDIFFERENT: dict[str, Callable[[Stage, Stage], Stage]] = {
    "AssertCardinalityDataset": lambda old, new: new.apply(
        tf.data.experimental.assert_cardinality(old._expected_cardinality)
    ),
    "BatchDataset": _batch_like,
    "CacheDataset": lambda old, new: new.cache(),
    "OptionsDataset": lambda old, new: new.with_options(old.options()),
    "ParallelBatchDataset": _batch_like,
    "PrefetchDataset": lambda old, new: new.prefetch(int(old._buffer_size)),
    "RepeatDataset": lambda old, new: new.repeat(old._count),
    "ShardDataset": lambda old, new: new.shard(old._num_shards, old._index),
    "ShuffleDataset": _shuffle_like,
    "SkipDataset": lambda old, new: new.skip(old._count),
    "TakeDataset": lambda old, new: new.take(old._count),
}
KNOWN: dict[str, Callable[[Stage, Stage], Stage]] = {
    **INDIFFERENT,
    **dict.fromkeys(MAPS, same_map),
    "FilterDataset": lambda old, new: new.filter(as_written(lambda *element: keeps(old, element))),
    "PaddedBatchDataset": lambda old, new: new.padded_batch(
        old._batch_size, old._padded_shapes, old._padding_values, old._drop_remainder
    ),
    "UnbatchDataset": lambda old, new: new.unbatch(),
}
