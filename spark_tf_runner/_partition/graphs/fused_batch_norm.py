"""TensorFlow's fused batch normalization, written in ops that have rules.

The fused op takes its statistics and applies them in one go, so no exchange fits in between.
"""

from __future__ import annotations

import functools
import math

import tensorflow as tf

_FORWARD, _BACKWARD = "FusedBatchNormV3", "FusedBatchNormGradV3"


def in_plain_ops(op: tf.Operation) -> tf.types.experimental.ConcreteFunction | None:
    """Return a function of the op's first five inputs with its results, if it is such an op."""
    if op.type not in (_FORWARD, _BACKWARD) or not op.get_attr("is_training"):
        return None
    factor = op.get_attr("exponential_avg_factor") if op.type == _FORWARD else 1.0
    settings = (op.get_attr("data_format").decode(), op.get_attr("epsilon"), factor)
    return _traced(op.type, op.inputs[0].dtype, *settings)


@functools.cache
def _traced(
    kind: str, dtype: tf.DType, layout: str, epsilon: float, factor: float
) -> tf.types.experimental.ConcreteFunction:
    axes = [at for at, letter in enumerate(layout) if letter != "C"]

    def spread(per_channel: tf.Tensor) -> tf.Tensor:
        return tf.reshape(per_channel, [-1 if letter == "C" else 1 for letter in layout])

    def count(x: tf.Tensor) -> tf.Tensor:
        return tf.cast(math.prod(tf.shape(x)[at] for at in axes), tf.float32)

    def forward(
        x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, *moving: tf.Tensor
    ) -> list[tf.Tensor]:
        x = tf.cast(x, tf.float32)
        mean, variance = tf.nn.moments(x, axes)
        gain = scale * tf.math.rsqrt(variance + epsilon)
        y = (x - spread(mean)) * spread(gain) + spread(offset)
        latest = [mean, variance * count(x) / tf.maximum(count(x) - 1, 1)]
        if factor != 1:
            pairs = zip(moving, latest, strict=True)
            latest = [(1 - factor) * old + factor * new for old, new in pairs]
        return [tf.cast(y, dtype), *latest, mean, variance, tf.zeros([0])]

    def backward(
        upstream: tf.Tensor, x: tf.Tensor, scale: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor
    ) -> list[tf.Tensor]:
        upstream, inverse = tf.cast(upstream, tf.float32), tf.math.rsqrt(variance + epsilon)
        normal = (tf.cast(x, tf.float32) - spread(mean)) * spread(inverse)
        of_offset, of_scale = (tf.reduce_sum(each, axes) for each in (upstream, upstream * normal))
        centred = upstream - spread(of_offset / count(x)) - normal * spread(of_scale / count(x))
        of_x = tf.cast(centred * spread(scale * inverse), dtype)
        return [of_x, of_scale, of_offset, tf.zeros([0]), tf.zeros([0])]

    images, channels = tf.TensorSpec([None] * len(layout), dtype), tf.TensorSpec([None])
    with tf.init_scope():
        if kind == _FORWARD:
            traced = tf.function(forward, autograph=False)
            return traced.get_concrete_function(images, *[channels] * 4)
        traced = tf.function(backward, autograph=False)
        return traced.get_concrete_function(images, images, *[channels] * 3)
