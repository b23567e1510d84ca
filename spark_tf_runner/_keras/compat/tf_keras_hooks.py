"""What is changed in tf-keras for code outside `fit` in a strategy's scope."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf
import tf_keras as keras

from spark_tf_runner._keras.compat import optimizers
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._strategy import scopes


def is_built(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether the optimizer has its variables. It may be a legacy one, or wrap another."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return bool(getattr(inner, "_built", False) or getattr(inner, "_slots", None))


def build(optimizer: keras.optimizers.Optimizer, targets: list[tf.Variable]) -> None:
    """Create the optimizer's variables. It may be a legacy one, or wrap another."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    (inner.build if hasattr(inner, "build") else inner._create_all_weights)(targets)


def _apply(
    worker: WorkerState,
    original: Callable[..., object],
    optimizer: keras.optimizers.Optimizer,
    grads_and_vars: Iterable[tuple[optimizers.Gradient, tf.Variable]],
    *args: object,
    **kwargs: object,
) -> object:
    pairs = list(grads_and_vars)
    are_summed = bool(kwargs.get("skip_gradients_aggregation")) or not kwargs.get(
        "experimental_aggregate_gradients", True
    )

    def update(gradients: Sequence[optimizers.Gradient]) -> object:
        paired = [(each, target) for each, (_, target) in zip(gradients, pairs, strict=True)]
        return original(optimizer, paired, *args, **kwargs)

    return optimizers.apply(worker, update, [each for each, _ in pairs], are_summed=are_summed)


def install(worker: WorkerState, patches: Patches) -> None:
    """Hook tf-keras until `patches` is closed."""
    patches.wrap(registry.TF_KERAS_APPLY, functools.partial(_apply, worker))
    patches.wrap(registry.KERAS_LOSSES.for_keras("tf_keras"), scopes.as_one_process)
    patches.wrap(registry.TF_KERAS_RNN, scopes.as_one_process)
