"""Summing the replicas' gradients in as few collectives as can be, and then applying them.

Keras sums them deep inside the optimizer, after it has clipped them and checked them for
overflow. Here the sum comes first, so all that follows is what one process would do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import config

from spark_tf_runner._core import buckets
from spark_tf_runner._keras import replica, variables

BUCKET_BYTES = 32 << 20


def _bucket_elements() -> int:
    options = getattr(tf.distribute.get_strategy().extended, "_communication_options", None)
    return max(1, (getattr(options, "bytes_per_pack", 0) or BUCKET_BYTES) // 4)


@dataclass
class Update:
    """One call of an optimizer, in three parts that XLA can take the first and last of."""

    apply: Callable[[list[Any]], Any]
    targets: Sequence[Any]
    step: replica.Step | None

    def pack(self, gradients: Sequence[Any]) -> list[Any]:
        """What to sum: flat buffers, then the sparse gradients as they are."""
        step = self.step
        self._count = len(gradients)
        self._sparse = [
            at for at, each in enumerate(gradients) if isinstance(each, tf.IndexedSlices)
        ]
        self._dense = [
            at for at, each in enumerate(gradients) if each is not None and at not in self._sparse
        ]
        tensors = [tf.convert_to_tensor(gradients[at]) for at in self._dense]
        slices = [gradients[at] for at in self._sparse]
        self._shapes = [tf.TensorShape(self.targets[at].shape) for at in self._dense]
        self._statistics: list[Any] = []
        if step is not None:
            if not step.weighted:  # An idle replica works on a stand-in row.

                def unless_idle(tensor: Any) -> Any:
                    return tf.where(step.share > 0, tensor, tf.zeros((), tensor.dtype))

                tensors = [unless_idle(each) for each in tensors]
                slices = [
                    tf.IndexedSlices(unless_idle(each.values), each.indices, each.dense_shape)
                    for each in slices
                ]
            self._statistics = [
                variables.copies(each)[replica.local_id()] for each in step.statistics
            ]
            tensors += [each * tf.cast(step.share, each.dtype) for each in self._statistics]
            self._shapes += [each.shape for each in self._statistics]
        sizes = [shape.num_elements() for shape in self._shapes]
        self._buckets = buckets.plan(sizes, [each.dtype for each in tensors], _bucket_elements())
        flat = [tf.reshape(each, [size]) for each, size in zip(tensors, sizes, strict=True)]
        buffers = [
            tf.concat(
                [
                    flat[at] if stop - start == sizes[at] else flat[at][start:stop]
                    for at, start, stop in bucket
                ],
                0,
            )
            for bucket in self._buckets
        ]
        return [*buffers, *slices]

    def _sum(self, packed: list[Any]) -> list[Any]:
        if not replica.among_peers():
            return packed
        # Reading the clock is an error when TensorFlow is told to be deterministic.
        timed = self.step is not None and not config.is_op_determinism_enabled()
        if timed:
            with tf.control_dependencies(_tensors(packed)):
                before = tf.timestamp()
        summed = [replica.all_sum(each) for each in packed]
        if timed and self.step is not None:
            with tf.control_dependencies(_tensors([before, *summed])):
                self.step.waits.append(tf.timestamp() - before)
        return summed

    def _unpack_and_apply(self, *summed: Any) -> None:
        parts: list[list[Any]] = [[] for _ in self._shapes]
        for bucket, buffer in zip(self._buckets, summed, strict=False):
            pieces = tf.split(buffer, [span.stop - span.start for span in bucket])
            for span, piece in zip(bucket, pieces, strict=True):
                parts[span.tensor].append(piece)
        tensors = [
            tf.reshape(tf.concat(each, 0), shape)
            for each, shape in zip(parts, self._shapes, strict=True)
        ]
        gradients: list[Any] = [None] * self._count
        for at, tensor in zip(self._dense, tensors, strict=False):
            gradients[at] = tensor
        for at, slices in zip(self._sparse, summed[len(self._buckets) :], strict=True):
            gradients[at] = slices
        for statistic, mean in zip(self._statistics, tensors[len(self._dense) :], strict=True):
            statistic.assign(mean)
        with replica.alone():
            self.apply(gradients)

    def finish(self, packed: list[Any]) -> None:
        summed = self._sum(packed)
        mean = sum(shape.num_elements() for shape in self._shapes) / (len(self._shapes) or 1)
        # XLA would compile anew for each number of sparse rows.
        if self.step is not None and mean >= self.step.compile_update and not self._sparse:
            tf.function(self._unpack_and_apply, jit_compile=True, autograph=False)(*summed)
        else:
            self._unpack_and_apply(*summed)


def _tensors(values: list[Any]) -> list[Any]:
    return [each.values if isinstance(each, tf.IndexedSlices) else each for each in values]


def is_ours() -> bool:
    """Whether an optimizer's call should come through here."""
    return not replica.is_alone() and (replica.current() is not None or replica.among_peers())


def build_once(build: Callable[[], Any]) -> None:
    """Create an optimizer's variables from inside a replica, which may be one of several."""

    def outside(strategy: Any) -> None:
        with tf.init_scope():
            build()

    tf.distribute.get_replica_context().merge_call(outside)


def apply(
    call: Callable[[list[Any]], Any], gradients: Sequence[Any], targets: Sequence[Any]
) -> None:
    step = replica.current()
    update = Update(call, targets, step)
    packed = update.pack(gradients)
    if step is not None and step.deferred is not None:
        step.deferred.append((update, packed))
    else:
        update.finish(packed)
