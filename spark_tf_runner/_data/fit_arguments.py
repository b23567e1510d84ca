"""Letting `validation_split` and `class_weight` work on a shard's dataset, also outside a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from spark_tf_runner._input.rows import DIVISION_ATTRIBUTE
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._patches.entries import KERAS_PACKAGES
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import tensorflow as tf

# On the dataset from `to_tf`, this holds a function from a fraction to two datasets.
SPLIT_ATTRIBUTE = "_spark_tf_runner_split"


def _is_chained_on_a_shard(dataset: object) -> bool:
    import tensorflow as tf

    from spark_tf_runner._input.pipelines.dataset_sources import stages_of

    marks = (SPLIT_ATTRIBUTE, DIVISION_ATTRIBUTE)
    stages = stages_of(dataset) if isinstance(dataset, tf.data.Dataset) else ()
    return any(hasattr(stage, mark) for stage in stages for mark in marks)


def _split(
    original: Callable[..., object], arrays: Sequence[object], validation_split: float
) -> object:
    x = arrays[0] if isinstance(arrays, tuple) else None
    if split := getattr(x, SPLIT_ATTRIBUTE, None):
        return tuple((each, *arrays[1:]) for each in split(validation_split))
    if _is_chained_on_a_shard(x):
        raise ConfigError(
            "validation_split works on the dataset from to_tf, but not after more stages. Divide "
            "the rows first, with `train, held_out = rows.split(0.8)`, and pass validation_data."
        )
    return original(arrays, validation_split)


def _weigher(
    original: Callable[..., Callable[..., tuple[tf.Tensor, ...]]], *args: object
) -> Callable[..., tuple[tf.Tensor, ...]]:
    """Keras rounds a label to find its class, and TensorFlow cannot round a boolean."""
    import tensorflow as tf

    weigh = original(*args)

    def weigh_any(*data: tf.Tensor) -> tuple[tf.Tensor, ...]:
        if len(data) < 2 or getattr(data[1], "dtype", None) != tf.bool:
            return weigh(*data)
        x, _, weights = weigh(data[0], tf.cast(data[1], tf.float32), *data[2:])
        return x, data[1], weights

    return weigh_any


def install(patches: Patches) -> None:
    def hook(keras: ModuleType) -> None:
        patches.wrap(registry.VALIDATION_SPLIT.for_keras(keras.__name__), _split)
        patches.wrap(registry.CLASS_WEIGHTS.for_keras(keras.__name__), _weigher)

    for package in KERAS_PACKAGES:
        patches.when_imported(package, hook)
