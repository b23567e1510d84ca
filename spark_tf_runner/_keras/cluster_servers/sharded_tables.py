"""Letting a `variable_partitioner` spread the tables of Keras 3's `Embedding` over the servers.

Keras 3 knows nothing of TensorFlow's `ShardedVariable`. Here a table stays one of the model's
weights, so that it is read, assigned and saved whole. Only the lists of trainable variables have
its shards instead, since gradients and an optimizer's state belong to those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

import tensorflow as tf

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._keras.variables import SHARDS
from spark_tf_runner._patches import Patches, availability, features, registry
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import keras

_CHIEF = "/job:chief/task:0/device:CPU:0"
_VALUE = "VARIABLE_VALUE"  # The key of a variable's value in a TensorFlow checkpoint.


@dataclass
class Partitioner:
    """The user's partitioner, which leaves the other variables of Keras 3 whole."""

    given: Callable[..., Sequence[int]]
    is_paused: bool = False

    def __call__(self, shape: tf.TensorShape, dtype: tf.DType) -> Sequence[int]:
        return [1] * len(shape) if self.is_paused else self.given(shape=shape, dtype=dtype)


@dataclass
class _OfATable:
    """It marks a table's initializer, as Keras may create the variable after `build` has ended."""

    initializer: keras.Initializer

    def __call__(self, shape: Sequence[int], dtype: str | None = None) -> tf.Tensor:
        return self.initializer(shape, dtype=dtype)


def _build(
    keras: ModuleType,
    partitioner: Partitioner,
    original: Callable[..., None],
    layer: keras.layers.Embedding,
    input_shape: object = None,
) -> None:
    shape, initializer = (layer.input_dim, layer.output_dim), layer.embeddings_initializer
    is_spread = isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy)
    if not is_spread or partitioner(tf.TensorShape(shape), tf.as_dtype(layer.dtype))[0] == 1:
        original(layer, input_shape)
        return
    adding_up = (type(None), keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)
    is_plain = not (layer.embeddings_constraint or layer.lora_rank or layer.quantization_mode)
    if not (is_plain and type(layer.embeddings_regularizer) in adding_up):
        raise ConfigError(
            f"variable_partitioner cannot spread the table of {layer.name}, because a constraint, "
            "LoRA, quantization or a regularizer other than L1 and L2 needs it whole. Leave that "
            "out, or let the partitioner keep a table of this size in one piece."
        )
    layer.embeddings_initializer = _OfATable(initializer)
    try:
        original(layer, input_shape)
    finally:
        layer.embeddings_initializer = initializer


def _keep_whole(
    partitioner: Partitioner, original: Callable[..., None], variable: keras.Variable, value: object
) -> None:
    before, partitioner.is_paused = partitioner.is_paused, True
    try:
        original(variable, value)
    finally:
        partitioner.is_paused = before


def _save_whole(table: tf.Variable) -> None:
    """A checkpoint holds the table as one tensor, so any number of shards can restore it."""

    def serialize() -> dict[str, tf.Tensor]:
        with tf.device(_CHIEF):
            return {_VALUE: tf.concat([each.read_value() for each in table.variables], 0)}

    def restore(tensors: dict[str, tf.Tensor]) -> None:
        with tf.device(_CHIEF):
            table.assign(tensors[_VALUE])

    vars(table).update(_serialize_to_tensors=serialize, _restore_from_tensors=restore)


def _initialize(
    keras: ModuleType,
    original: Callable[..., None],
    variable: keras.Variable,
    initializer: keras.Initializer,
) -> None:
    if not isinstance(initializer, _OfATable):
        original(variable, initializer)
        return
    shape = tuple(variable.shape)
    with tf.init_scope():
        whole: Array = initializer(shape, variable.dtype).numpy()

    def part(
        partition_shape: Sequence[int] = shape, partition_offset: Sequence[int] = (0,)
    ) -> tf.Tensor:
        """The chief cuts the table, so that a server gets only its own rows."""
        return tf.constant(whole[partition_offset[0] :][: partition_shape[0]])

    table = variable._value = tf.Variable(
        part, variable.trainable, name=variable.name, dtype=variable.dtype, shape=shape
    )
    if not isinstance(table, tf.Variable):
        _save_whole(table)
        shards = vars(variable)[SHARDS] = []
        for each in table.variables:
            shards.append(keras.Variable(each, each.shape, variable.dtype, name=variable.name))
            shards[-1]._value = each


def _with_shards(original: property) -> property:
    def trainable(layer: keras.Layer) -> list[keras.Variable]:
        found = []
        for variable in original.__get__(layer):
            for shard in vars(variable).get(SHARDS, ()):
                shard.regularizer = variable.regularizer
            found += vars(variable).get(SHARDS, [variable])
        return found

    return property(trainable)


def _take(
    original: Callable[..., tf.Tensor], x: object, indices: tf.Tensor, axis: int | None = None
) -> tf.Tensor:
    """Each server looks up its own rows."""
    if axis != 0 or not hasattr(x, SHARDS):
        return original(x, indices, axis)
    table, indices = x._value, tf.cast(indices, tf.int64)  # type: ignore[attr-defined]
    return tf.nn.embedding_lookup(table, indices + table.shape[0] * tf.cast(indices < 0, tf.int64))


def install(partitioner: Partitioner, patches: Patches) -> None:
    def hook(keras: ModuleType) -> None:
        availability.require(features.SHARDED_TABLES, "keras")
        patches.wrap(registry.KERAS3_BUILD_EMBEDDING, functools.partial(_build, keras, partitioner))
        patches.wrap(registry.KERAS3_CREATE_VARIABLE, functools.partial(_keep_whole, partitioner))
        patches.wrap(registry.KERAS3_INITIALIZE_VARIABLE, functools.partial(_initialize, keras))
        patches.derive(registry.KERAS3_TRAINABLE, _with_shards)
        patches.wrap(registry.KERAS3_TAKE_OF_SHARDS, _take)

    patches.when_imported("keras", hook)
