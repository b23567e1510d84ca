"""Copying each piece of a batch to its replica's GPU, while the step before it runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from spark_tf_runner._input.batching import batches
from spark_tf_runner._input.batching.batches import BatchData, Leaf


def on_device(leaf: Leaf, device: str) -> Leaf:
    """The leaf as a tensor there. Left to itself, TensorFlow would put it on the first GPU."""
    if not isinstance(leaf, np.ndarray | np.generic | tf.Tensor):
        return leaf  # The ops that take ragged and sparse tensors mostly run on the host.
    host = tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0)
    with tf.device(host.to_string()):
        tensor = tf.convert_to_tensor(leaf)
    if tensor.dtype == tf.string:
        return tensor
    with tf.device(device):
        return tf.identity(tensor)


def place(pieces: Sequence[BatchData], devices: Sequence[str]) -> list[list[Leaf]]:
    """The leaves of each piece, on the device of its replica."""
    return [
        [on_device(leaf, device) for leaf in batches.leaves(piece)]
        for piece, device in zip(pieces, devices, strict=True)
    ]
