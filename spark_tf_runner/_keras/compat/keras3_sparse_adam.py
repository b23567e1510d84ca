"""Adam's update of a large embedding table under Keras 3, in fewer passes over its memory.

Adam changes every row at every step, as the moments of the rows without a gradient decay. Keras
makes the gradient dense for that, and then makes a dozen temporary tables. Here the gradient's rows
are first added to the moments, and Keras's own update then runs with a gradient of zero, which XLA
compiles into loops without temporary tables. The result differs only by rounding.

Only `update_step` is replaced. Clipping, weight decay, loss scaling, EMA and constraints come
before or after it, and stay Keras's own.
"""

from __future__ import annotations

from collections.abc import Callable

import keras
import tensorflow as tf

from spark_tf_runner._keras.compat.optimizers import Gradient

MIN_ELEMENTS = 1 << 20  # A smaller table's update would take long to win back its compiling.


def is_plain_adam(optimizer: keras.Optimizer) -> bool:
    """Whether it is Keras's own Adam or AdamW, with decay rates that are safe to divide by."""
    return type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW) and all(
        isinstance(beta, float) and beta >= 0.5 for beta in (optimizer.beta_1, optimizer.beta_2)
    )


def _is_large_table_on_cpu(variable: tf.Variable) -> bool:
    return bool(
        variable.dtype == tf.float32
        and variable.shape.num_elements() >= MIN_ELEMENTS
        and "CPU" in variable.device
    )


def update_step(
    original: Callable[..., None],
    optimizer: keras.Optimizer,
    gradient: Gradient,
    variable: tf.Variable,
    learning_rate: tf.Tensor,
) -> None:
    if not (
        isinstance(gradient, tf.IndexedSlices)
        and not tf.executing_eagerly()
        and is_plain_adam(optimizer)
        and _is_large_table_on_cpu(variable)
    ):
        original(optimizer, gradient, variable, learning_rate)
        return

    def add_to(moment: keras.Variable, term: tf.IndexedSlices, beta: float) -> None:
        """The update that follows multiplies the moment by beta, which leaves (1 - beta) * term."""
        # A scatter would add a row's repeats in any order, and so set the replicas apart.
        rows, places = tf.unique(term.indices)
        sums = tf.math.unsorted_segment_sum(term.values, places, tf.size(rows))
        optimizer.assign_add(moment, tf.IndexedSlices(sums * ((1 - beta) / beta), rows))

    def without_gradient(rate: tf.Tensor) -> None:
        original(optimizer, tf.zeros(variable.shape, variable.dtype), variable, rate)

    gradient, at = tf.cast(gradient, variable.dtype), optimizer._get_variable_index(variable)
    add_to(optimizer._momentums[at], gradient, optimizer.beta_1)
    add_to(optimizer._velocities[at], keras.ops.square(gradient), optimizer.beta_2)
    rate = keras.ops.cast(learning_rate, variable.dtype)
    tf.function(without_gradient, jit_compile=True, autograph=False)(rate)
