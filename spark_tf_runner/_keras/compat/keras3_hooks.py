"""What is changed in Keras 3: for code outside `fit` in a strategy's scope, and for speed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from spark_tf_runner._keras.adapter import JIT_ATTRIBUTE
from spark_tf_runner._keras.compat import fused_adam, keras3_sparse_adam, optimizers
from spark_tf_runner._keras.step import batch_norm
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._strategy import scopes

_SEED_STRIDE = 0x3C6EF35F


def _apply(
    worker: WorkerState,
    original: Callable[..., object],
    optimizer: keras.Optimizer,
    grads: Sequence[optimizers.Gradient],
    trainable_variables: Sequence[keras.Variable] | None = None,
) -> object:
    is_in_a_loop = scopes.replicas_of(tf.distribute.get_strategy()) is not None

    def update(gradients: Sequence[optimizers.Gradient]) -> object:
        with Patches() as patches:
            if is_in_a_loop:  # In `fit`, the step's trace has this already.
                patches.wrap(registry.KERAS3_UPDATE_WEIGHTS, fused_adam.update_weights)
            return original(optimizer, gradients, trainable_variables)

    return optimizers.apply(worker, update, grads)


def _next_seed(original: Callable[..., tf.Tensor], /, *args: object, **kwargs: object) -> tf.Tensor:
    """In `strategy.run` the replicas have one state, and would all draw the same dropout mask."""
    seed, within = original(*args, **kwargs), tf.distribute.get_replica_context()
    if within is None or scopes.replicas_of(within.strategy) is None:
        return seed
    offset = within._replica_id_in_sync_group * _SEED_STRIDE % (1 << 30)
    return seed + tf.constant([offset, 0], seed.dtype)


def _updates_rows(optimizer: keras.Optimizer) -> bool:
    """Whether it writes only a sparse gradient's rows. For the others `_take` would add a copy."""
    kinds = keras.optimizers
    sparse = (kinds.SGD, kinds.RMSprop, kinds.Adagrad, kinds.Adadelta)
    return isinstance(optimizer, sparse) and not getattr(optimizer, "momentum", 0)


def _take(
    original: Callable[..., tf.Tensor],
    x: keras.Variable | tf.Tensor,
    indices: tf.Tensor,
    axis: int | None = None,
) -> tf.Tensor:
    """Keras reads a whole embedding table for a few rows. After a sparse update, that is a copy."""
    rows = isinstance(axis, int) and axis == 0
    rows = rows and isinstance(indices, tf.Tensor) and indices.dtype.is_integer
    if not (rows and isinstance(x, keras.Variable) and isinstance(x.value, tf.Variable)):
        return original(x, indices, axis)
    indices = tf.cast(indices, tf.int64)
    return tf.gather(x.value, tf.where(indices < 0, indices + x.shape[0], indices))


def _compile(
    original: Callable[..., object], model: keras.Model, *args: object, **kwargs: object
) -> object:
    asked = vars(model)[JIT_ATTRIBUTE] = kwargs.get("jit_compile", "auto")
    if asked is True and tf.distribute.get_strategy().num_replicas_in_sync > 1:
        kwargs["jit_compile"] = False  # Keras would warn that it cannot use XLA, but our step can.
    return original(model, *args, **kwargs)


def install(worker: WorkerState, patches: Patches) -> None:
    """Hook Keras 3 until `patches` is closed."""
    patches.wrap(registry.KERAS3_APPLY, functools.partial(_apply, worker))
    patches.wrap(registry.KERAS_LOSSES.for_keras("keras"), scopes.as_one_process)
    patches.wrap(registry.KERAS3_NEXT_SEED, _next_seed)
    patches.wrap(registry.KERAS3_COMPILE, _compile)


def prepare_step(model: keras.Model, found: list[keras.Optimizer], patches: Patches) -> None:
    """Add the hooks that make this model's step faster, while it is traced."""
    if any(map(_updates_rows, found)):
        patches.wrap(registry.KERAS3_TAKE, _take)
    inner = [getattr(each, "inner_optimizer", each) for each in found]
    if vars(model).get(JIT_ATTRIBUTE, "auto") and any(map(keras3_sparse_adam.is_plain_adam, inner)):
        patches.wrap(registry.KERAS3_ADAM_UPDATE, keras3_sparse_adam.update_step)
    patches.wrap(registry.KERAS3_UPDATE_WEIGHTS, fused_adam.update_weights)
    patches.wrap(registry.KERAS3_MOMENTS, batch_norm.masked_moments)
