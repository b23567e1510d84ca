"""Applying Keras 3's Adam with TensorFlow's one op for it.

Keras writes the update as some thirty ops for each weight. They take longer to trace and to run
than a small model's gradients, and they go through a large model's memory ten times.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from spark_tf_runner._keras.compat.optimizers import Gradient

_ROUNDING = 2e-5  # It lets the default `beta_2` through.


def _survives_rounding(beta: object) -> bool:
    """Whether `1 - beta` is about the same in float32, where the op works it out."""
    if not isinstance(beta, float):
        return False
    return abs(float(np.float32(beta)) - beta) <= _ROUNDING * (1 - beta)


def can_fuse(optimizer: keras.Optimizer) -> bool:
    """Whether the op computes what this optimizer would. AdamW decays the weights beforehand."""
    return (
        type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW)
        and "update_step" not in vars(optimizer)
        and not optimizer.amsgrad
        and all(map(_survives_rounding, (optimizer.beta_1, optimizer.beta_2)))
    )


def update_weights(
    original: Callable[..., None],
    optimizer: keras.Optimizer,
    grads: Sequence[Gradient],
    trainable_variables: Sequence[keras.Variable],
    learning_rate: object,
) -> None:
    """Wrap the method that updates each weight. Sparse gradients and other types stay with it."""
    if not can_fuse(optimizer):
        original(optimizer, grads, trainable_variables, learning_rate)
        return
    as_float = functools.partial(keras.ops.cast, dtype="float32")
    step = as_float(optimizer.iterations + 1)
    beta_1, beta_2 = as_float(optimizer.beta_1), as_float(optimizer.beta_2)
    apply_adam = functools.partial(
        tf.raw_ops.ResourceApplyAdam,
        beta1_power=tf.pow(beta_1, step),
        beta2_power=tf.pow(beta_2, step),
        lr=as_float(learning_rate),
        beta1=beta_1,
        beta2=beta_2,
        epsilon=as_float(optimizer.epsilon),
    )
    other_grads, other_weights = [], []
    for gradient, weight in zip(grads, trainable_variables, strict=True):
        is_plain = isinstance(weight, keras.Variable) and weight.dtype == "float32"
        if is_plain and isinstance(gradient, tf.Tensor):
            at = optimizer._get_variable_index(weight)
            apply_adam(
                var=weight.value.handle,
                m=optimizer._momentums[at].value.handle,
                v=optimizer._velocities[at].value.handle,
                grad=tf.cast(gradient, tf.float32),
            )
        else:
            other_grads.append(gradient)
            other_weights.append(weight)
    if other_grads:
        original(optimizer, other_grads, other_weights, learning_rate)
