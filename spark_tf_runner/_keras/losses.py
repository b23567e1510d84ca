"""Making the replicas' losses add up to the loss of the global batch.

Inside a step a loss has the value that one process would expect to see: this replica's estimate
of the global loss. Its gradient is scaled by the replica's share of the rows, so the sum of the
replicas' gradients is exact however unevenly the batch was cut.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from spark_tf_runner._keras import replica


def scale_gradient(value: Any, factor: Any) -> Any:
    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def same_value(x: Any) -> Any:
        return tf.identity(x), lambda upstream: upstream * tf.cast(factor, upstream.dtype)

    return same_value(tf.convert_to_tensor(value))


def weighted(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps whatever computes a loss. Only the outermost one scales the gradient."""
    step = replica.current()
    if step is None:
        return original(*args, **kwargs)
    step.loss_depth += 1
    try:
        value = original(*args, **kwargs)
    finally:
        step.loss_depth -= 1
    if step.loss_depth or value is None:
        return value
    if tf.is_tensor(value) and value.shape.rank != 0:
        step.weighted = False  # One loss a row: the gradient of their sum adds up as it is.
        return value
    return scale_gradient(value, step.share)


def from_sum(value: Any) -> Any:
    """The estimate of a loss that is summed over the batch."""
    step = replica.current()
    if step is None or value.shape.rank != 0:
        return value
    return tf.math.divide_no_nan(value, tf.cast(step.share, value.dtype))


def from_mean(value: Any, divisor: Any) -> Any:
    """The estimate of a mean over something other than rows, such as unmasked time steps."""
    step = replica.current()
    if step is None or not replica.among_peers():
        return value
    mine = tf.stop_gradient(tf.cast(divisor, tf.float32)) * tf.sign(step.share)
    part = tf.math.divide_no_nan(mine, replica.all_sum(mine))
    return from_sum(tf.math.multiply_no_nan(value, tf.cast(part, value.dtype)))


def unscaled(original: Callable[..., Any], value: Any) -> Any:
    """Wraps Keras's own division by the number of replicas, and its inverse."""
    return original(value) if replica.current() is None else value


def already_a_part(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `tf.nn.compute_average_loss` and its kin, which give this replica's part."""
    step, value = replica.current(), original(*args, **kwargs)
    return from_sum(value) if step is not None and step.loss_depth else value


def mean_of_steps(
    original: Callable[..., Any], metric: Any, values: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps `Mean.update_state`: one number a step must count once, not once a replica."""
    step = replica.current()
    if step is None or not tf.is_tensor(values) or values.shape.rank != 0:
        return original(metric, values, *args, **kwargs)
    weight = args[0] if args else kwargs.get("sample_weight")
    if step.loss_depth and "sample_weight" in kwargs and isinstance(weight, int | None):
        weight = step.share * step.static_rows  # Keras is tracking one output's loss.
    return original(metric, values, sample_weight=step.share if weight is None else weight)


def synchronized_moments(
    original: Callable[..., Any], layer: Any, inputs: Any, mask: Any
) -> tuple[Any, Any]:
    """Wraps BatchNormalization's moments: one collective, and no weight for an idle replica."""
    step = replica.current()
    if step is None or not layer.synchronized or not replica.among_peers():
        moments: tuple[Any, Any] = original(layer, inputs, mask)
        return moments
    weights = tf.ones_like(inputs) * tf.cast(tf.sign(step.share), inputs.dtype)
    if mask is not None:
        weights *= tf.cast(mask[..., None], inputs.dtype)
    terms = (weights, weights * inputs, weights * tf.square(inputs))
    sums = replica.all_sum(tf.stack([tf.reduce_sum(each, layer._reduction_axes) for each in terms]))
    mean = tf.math.divide_no_nan(sums[1], sums[0])
    return mean, tf.maximum(tf.math.divide_no_nan(sums[2], sums[0]) - tf.square(mean), 0.0)
