"""Calling a custom loop's step, and reading its distributed dataset, with little overhead."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable

import tensorflow as tf

from spark_tf_runner._base import gpu_facts
from spark_tf_runner._input.batching import batches
from spark_tf_runner._input.pipelines import origins
from spark_tf_runner._input.pipelines.map_functions import op_types
from spark_tf_runner._keras.step import executor
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._strategy import calling, reading
from spark_tf_runner._strategy.loop_exchange import LoopExchange

# Notes on TensorFlow's objects: on a tf.function, an iterator and a traced function.
_SUMS, _READER, _EXECUTOR = (f"_spark_tf_runner_{x}" for x in ("sums", "reader", "executor"))
# With these, TensorFlow reads through a plain iterator, and not one that serves several devices.
_PLAIN_READING = tf.distribute.InputOptions(
    experimental_fetch_to_device=False,
    experimental_replication_mode=tf.distribute.InputReplicationMode.PER_REPLICA,
)


def _exchange_of(strategy: tf.distribute.Strategy) -> LoopExchange | None:
    return getattr(getattr(strategy.extended, "shared", None), "exchange", None)


def _install_calls(worker: WorkerState, patches: Patches) -> None:
    def call(
        original: Callable[..., object], function: object, /, *args: object, **kwargs: object
    ) -> object:
        """Note which functions use the exchange. One that fails may have skipped a sum."""
        if worker.links is None:
            return original(function, *args, **kwargs)
        exchange = worker.links.shared.exchange
        traced_before = exchange.traced
        if _SUMS in vars(function) and not tf.executing_eagerly():
            exchange.traced += 1  # Its caller uses the exchange too.
        is_a_step = _SUMS in vars(function) and tf.executing_eagerly() and not kwargs
        direct = calling.known_trace(function, args) if is_a_step else None
        worker.activity.beat()
        try:
            return original(function, *args, **kwargs) if direct is None else direct()
        except tf.errors.OpError:
            exchange.collective.raise_own_error()
            if _SUMS in vars(function) or exchange.traced != traced_before:
                exchange.collective.transport.note_failed_step()
            raise
        finally:
            if exchange.traced != traced_before:
                vars(function)[_SUMS] = True

    patches.wrap(registry.FUNCTION_CALL_IN_A_LOOP, call)


def _run_traced(
    original: Callable[..., object],
    traced: tf.types.experimental.ConcreteFunction,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """Give a step of the user's that sums through our exchange the executor that suits it."""
    if not tf.executing_eagerly():
        return original(traced, *args, **kwargs)
    if (executing := vars(traced).get(_EXECUTOR)) is None:
        graph = traced.graph
        sums = any(op.type == "PyFunc" and "Exchange" in op.name for op in graph.get_operations())
        executing = executor.choose(op_types(traced)) if sums else contextlib.nullcontext
        vars(traced)[_EXECUTOR] = executing
    with executing():
        return original(traced, *args, **kwargs)


def _quick_next(iterator: tf.data.Iterator) -> Callable[[], object]:
    """Return a call for its next batch. For dense ones, it skips most of TensorFlow's Python."""
    specs = tf.nest.flatten(iterator.element_spec)
    if not all(type(each) is tf.TensorSpec for each in specs):
        return iterator.get_next  # type: ignore[no-any-return]
    pack, types = batches.packer(iterator.element_spec), [each.dtype for each in specs]
    read, shapes = tf.raw_ops.IteratorGetNext, [each.shape for each in specs]
    return lambda: pack(
        read(iterator=iterator._iterator_resource, output_types=types, output_shapes=shapes)
    )


def _iterate(
    original: Callable[..., tf.distribute.DistributedIterator],
    distributed: tf.distribute.DistributedDataset,
) -> tf.distribute.DistributedIterator:
    division = origins.division_of(getattr(distributed, origins.SOURCE_ATTRIBUTE, None))
    if division is not None and division.is_local and tf.executing_eagerly():
        division.step_together()
    exchange = _exchange_of(distributed._strategy)
    devices = distributed._strategy.extended.worker_devices
    on_one_cpu = len(devices) == 1 and gpu_facts.is_cpu(devices[0])
    if exchange is None or not on_one_cpu or distributed._options is not None:
        return original(distributed)
    plain = copy.copy(distributed)
    plain._options = _PLAIN_READING
    iterator = original(plain)
    if tf.executing_eagerly() and iterator._enable_get_next_as_optional:  # Else it never ends.
        own = iterator._iterators[0]._iterator
        empty_batch = functools.partial(registry.EMPTY_BATCH.get(), own.element_spec)
        vars(iterator)[_READER] = reading.Reader(_quick_next(own), empty_batch, exchange.collective)
    return iterator


def _read_as_tensorflow_does(
    original: Callable[..., object],
    iterator: tf.distribute.DistributedIterator,
    *args: object,
    **kwargs: object,
) -> object:
    """The end of the data raises in a graph, and no later sum may have begun on any rank then."""
    exchange = _exchange_of(iterator._strategy)
    if exchange is None:
        return original(iterator, *args, **kwargs)
    return exchange.in_turn(lambda: original(iterator, *args, **kwargs))


def _read(
    original: Callable[..., object],
    iterator: tf.distribute.DistributedIterator,
    *args: object,
    **kwargs: object,
) -> object:
    reader: reading.Reader | None = vars(iterator).get(_READER)
    in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    if reader is None or in_replica or not tf.executing_eagerly():
        return _read_as_tensorflow_does(original, iterator, *args, **kwargs)
    return registry.AS_PER_REPLICA.get()([reader.read()], iterator._strategy)


def install(worker: WorkerState, patches: Patches) -> None:
    _install_calls(worker, patches)
    patches.wrap(registry.TRACED_CALL, _run_traced)
    patches.wrap(registry.ITERATE_DISTRIBUTED, _iterate)
    patches.wrap(registry.NEXT_BATCH, _read)
    patches.wrap(registry.NEXT_OPTIONAL_BATCH, _read_as_tensorflow_does)
