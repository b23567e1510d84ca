"""BatchNormalization in a step: in few exchanges, or on request with each replica's own rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from spark_tf_runner._partition.graphs.reading import PIECE_MEAN

_EPSILON = 1e-7  # Keras adds it to the number of elements that the mask lets through.


def _piece_mean(rows: tf.Tensor) -> tf.Tensor:
    """Give each row the mean of its replica's rows. That map is its own transpose."""

    def marked(tensor: tf.Tensor) -> tf.Tensor:
        same = tf.raw_ops.Identity(input=tensor)
        same.op._set_attr(PIECE_MEAN, tf.compat.v1.AttrValue(b=True))
        return same

    return tf.custom_gradient(lambda tensor: (marked(tensor), marked))(rows)


def per_replica(
    original: Callable[..., tf.Tensor],
    layer: tf.keras.layers.BatchNormalization,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    """Stand in for the layer's `call`. The moving statistics follow the mean over all rows."""
    is_usual = not (layer.synchronized or getattr(layer, "renorm", False))
    if not (training is True and layer.trainable and is_usual):
        return original(layer, inputs, training, mask)
    x = tf.cast(inputs, tf.float64 if inputs.dtype == tf.float64 else tf.float32)
    kept = [each % x.shape.rank for each in tf.nest.flatten(layer.axis)]
    others = [at for at in range(1, x.shape.rank) if at not in kept]
    weights = None if mask is None else tf.cast(mask, x.dtype)[..., None] * tf.ones_like(x)

    def mean_of(values: tf.Tensor) -> tf.Tensor:
        return _piece_mean(tf.reduce_mean(values, others, keepdims=True))

    def weighted_mean(values: tf.Tensor) -> tf.Tensor:
        if weights is None:
            return mean_of(values)
        return tf.math.divide_no_nan(mean_of(values * weights), mean_of(weights))

    def spread(weight: tf.Variable | None) -> tf.Tensor | None:
        shape = [length if at in kept else 1 for at, length in enumerate(x.shape)]
        return None if weight is None else tf.reshape(tf.cast(weight, x.dtype), shape)

    mean = weighted_mean(x)
    variance = weighted_mean(tf.math.squared_difference(x, tf.stop_gradient(mean)))
    for moving, own in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        latest = tf.cast(tf.reshape(tf.reduce_mean(own, 0), moving.shape), moving.dtype)
        moving.assign(moving * layer.momentum + latest * (1 - layer.momentum))
    beta, gamma = (spread(getattr(layer, name, None)) for name in ("beta", "gamma"))
    outputs = tf.nn.batch_normalization(x, mean, variance, beta, gamma, layer.epsilon)
    return tf.cast(outputs, layer.compute_dtype)


def moments(
    original: Callable[..., tuple[tf.Tensor, tf.Tensor]],
    x: tf.Tensor,
    axes: Sequence[int],
    shift: object = None,
    keepdims: bool = False,
    name: str | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Write `tf.nn.moments` in the form that the partitioner completes in one exchange."""
    if getattr(x, "dtype", None) != tf.float32 or not isinstance(x, tf.Tensor):
        return original(x, axes, shift, keepdims, name)
    with tf.name_scope(name or "moments"):
        mean = tf.reduce_mean(x, axes, keepdims=True)
        squares = tf.math.squared_difference(x, tf.stop_gradient(mean))
        variance = tf.reduce_mean(squares, axes, keepdims=True)
        if keepdims:
            return mean, variance
        return tf.squeeze(mean, axes), tf.squeeze(variance, axes)


def masked_moments(
    original: Callable[..., tuple[tf.Tensor, tf.Tensor]],
    layer: tf.keras.layers.BatchNormalization,
    inputs: tf.Tensor,
    mask: tf.Tensor | None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Take Keras 3's moments from sums that need not wait for each other, and so in float64."""
    if mask is None:
        return original(layer, inputs, mask)
    counted = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
    x = tf.cast(tf.where(counted, inputs, tf.zeros((), inputs.dtype)), tf.float64)
    terms = (tf.cast(counted, tf.float64), x, x * x)
    count, total, squares = (tf.reduce_sum(each, layer._reduction_axes) for each in terms)
    mean = total / (count + _EPSILON)
    variance = tf.nn.relu(squares - 2 * mean * total + count * mean * mean) / (count + _EPSILON)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
