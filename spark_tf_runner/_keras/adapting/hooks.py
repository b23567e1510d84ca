"""Putting the merge of the ranks' statistics into Keras's own `adapt`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from spark_tf_runner._input.rows import DIVISION_ATTRIBUTE, Division, shard_reads
from spark_tf_runner._keras.adapting import sources, statistics
from spark_tf_runner._keras.adapting.sources import Merge
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._peers.group import PeerGroup


@dataclass(frozen=True)
class _Call:
    """The user's call of `adapt`, which may adapt several layers. Alone, it has no `peers`."""

    peers: PeerGroup | None = None
    merge: Merge = Merge.FIRST


def _is_a(layer: object, name: str) -> bool:
    return any(each.__name__ == name for each in type(layer).__mro__)


def _first_part(batch: object) -> tf.Tensor:
    return batch[0] if isinstance(batch, tuple | list) else batch


def _counting(data: object) -> tuple[object, Callable[[], float]]:
    """Return the same data, and a function that says afterwards how many numbers were read."""
    if isinstance(data, tf.data.Dataset):
        total = tf.Variable(0, dtype=tf.int64)

        def count(*parts: tf.Tensor) -> object:
            total.assign_add(tf.size(parts[0], tf.int64))
            return parts if type(data.element_spec) is tuple else parts[0]

        return data.map(tf.autograph.experimental.do_not_convert(count)), lambda: float(
            total.numpy()
        )
    if not isinstance(data, Iterable) or hasattr(data, "shape"):
        return data, lambda: float(np.prod(getattr(data, "shape", 0)))
    sizes: list[int] = []

    def counted() -> Iterator[object]:
        for batch in data:
            sizes.append(np.size(_first_part(batch)))
            yield batch

    if hasattr(data, "__getitem__"):  # Keras asks what kind of sequence it is, so it goes as it is.
        return data, lambda: float(sum(np.size(_first_part(each)) for each in data))
    return counted(), lambda: float(sum(sizes))


def _as_keras_takes_parts(layer: Any, division: Division, steps: int | None) -> object:
    """`steps` counts global batches, so it must be applied before the parts are regrouped."""
    parts = division.own if steps is None else division.own.take(steps)
    parts = sources.in_full_batches(parts, division.batch_size)
    is_over_all_axes = _is_a(layer, "Normalization") and not layer.axis
    if is_over_all_axes and _is_keras3(layer) and _first_part(parts.element_spec).shape.rank == 1:
        # Keras 3 would stack these batches, and a rank's last one is shorter.
        return parts.map(lambda *batch: batch[0][:, None])
    return parts


def _is_keras3(layer: object) -> bool:
    return not _is_a(layer, "PreprocessingLayer")


def _adapt(
    worker: WorkerState,
    calls: dict[int, _Call],
    original: Callable[..., None],
    layer: Any,
    /,
    *args: object,
    **kwargs: object,
) -> None:
    peers = worker.peers
    if peers is None or peers.size == 1 or not tf.executing_eagerly():
        return original(layer, *args, **kwargs)
    given = inspect.signature(original).bind(layer, *args, **kwargs)
    name = list(given.arguments)[1]
    call, data, steps = calls.get(id(layer)), given.arguments[name], given.arguments.get("steps")
    if not (call or worker.links or shard_reads.most_rows or hasattr(data, DIVISION_ATTRIBUTE)):
        return original(layer, *args, **kwargs)  # Each rank may be training a model of its own.
    # Counts are exact however the rows are divided, and the other statistics are not.
    counts = _is_a(layer, "IndexLookup") or _is_a(layer, "TextVectorization")
    if call is None and worker.all_ranks_call(type(layer).__name__):
        # For tf-idf, a lookup may take a whole batch for one document.
        may_divide = counts and not steps and getattr(layer, "output_mode", "") != "tf_idf"
        mine, merge = sources.for_all_ranks(data, peers, may_divide=may_divide)
        if merge is Merge.SUM and hasattr(data, DIVISION_ATTRIBUTE):
            mine = _as_keras_takes_parts(layer, getattr(data, DIVISION_ATTRIBUTE), steps)
            given.arguments.pop("steps", None)
        call, data = _Call(peers, merge), mine
    elif call is None:
        call, data = _Call(), sources.for_one_rank(data, worker.warn_once)
    has_moments = call.peers is not None and _is_a(layer, "Normalization")

    def read() -> float:
        return float(layer.count.numpy())

    if has_moments and _is_keras3(layer):
        data, read = _counting(data)
    given.arguments[name] = data
    with contextlib.ExitStack() as stack, worker.activity.compiling():
        for key in set(map(id, layer._flatten_layers())) - calls.keys():
            calls[key] = call
            stack.callback(calls.pop, key)
        original(*given.args, **given.kwargs)
        if has_moments and layer.input_mean is None:
            count = statistics.merge_moments(layer, read(), peers, call.merge)
            if not _is_keras3(layer):  # Keras 3 leaves it at 0.
                layer.count.assign(int(count))


def install(package: str, worker: WorkerState, patches: Patches) -> None:
    calls: dict[int, _Call] = {}  # By the id of each layer that is being adapted, or is in one.

    def before_finishing(
        merge_into: Callable[[Any, PeerGroup, Merge], None],
        original: Callable[[Any], None],
        layer: Any,
    ) -> None:
        if (call := calls.get(id(layer))) and call.peers is not None and tf.executing_eagerly():
            merge_into(layer, call.peers, call.merge)
        original(layer)

    patches.wrap(registry.ADAPT.for_keras(package), functools.partial(_adapt, worker, calls))
    for entry, merge_into in (
        (registry.FINISHING_A_VOCABULARY, statistics.merge_vocabulary),
        (registry.FINISHING_QUANTILES, statistics.merge_quantiles),
    ):
        patches.wrap(entry.for_keras(package), functools.partial(before_finishing, merge_into))
