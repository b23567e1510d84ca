"""What TensorFlow's `Strategy` classes need behind their public methods."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import tensorflow as tf

from spark_tf_runner._base import slicing
from spark_tf_runner._base.replica_count import as_given_out
from spark_tf_runner._patches import availability, features, registry
from spark_tf_runner._strategy import shared_variables
from spark_tf_runner._strategy.loop_exchange import Summand
from spark_tf_runner._strategy.replica_set import ReplicaSet
from spark_tf_runner._strategy.shared_variables import SharedVariables

_Function = Callable[..., object]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Place:
    """Where a rank stands in its cluster, as TensorFlow describes that."""

    resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None
    task_type: str | None = None
    task_id: int | None = None


def converted(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Return the function as `tf.function` runs it, with `if` and `for` on tensors as ops."""
    context, status = registry.AUTOGRAPH_CONTEXTS.get_all()
    result: Callable[_Arguments, _Result] = tf.__internal__.autograph.tf_convert(
        function, context(status.ENABLED)
    )
    return result


def _added(values: Sequence[Summand]) -> Summand:
    if len(values) == 1:
        return values[0]
    if all(isinstance(each, tf.IndexedSlices) for each in values):
        rows, indices = zip(*((each.values, each.indices) for each in values), strict=True)
        return tf.IndexedSlices(tf.concat(rows, 0), tf.concat(indices, 0), values[0].dense_shape)
    return tf.add_n(values)


def _divided(total: Summand, count: int) -> Summand:
    if isinstance(total, tf.IndexedSlices):
        return tf.IndexedSlices(total.values / count, total.indices, total.dense_shape)
    return total / count


class ThinExtended(tf.distribute.StrategyExtended):  # type: ignore[misc]
    """The names with an underscore are those that TensorFlow and Keras call or read.

    Attributes:
        shared: It is None if there is no other rank.
    """

    experimental_between_graph = experimental_should_init = True
    experimental_enable_get_next_as_optional = enable_partial_batch_handling = True
    _global_batch_size = False  # Or tf-keras divides an Input's batch size by the replicas.

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        replicas: ReplicaSet,
        place: Place,
        shared: SharedVariables | None = None,
        default_device: str | None = None,
    ) -> None:
        super().__init__(strategy)
        self.replicas, self.shared, self._default_device = replicas, shared, default_device
        self._cluster_resolver = place.resolver
        self._task_type, self._task_id = place.task_type, place.task_id
        self._num_workers, self._id_in_cluster = replicas.peers.size, replicas.peers.rank
        self._is_chief = self.should_checkpoint = self.should_save_summary = not self._id_in_cluster
        self._traced = weakref.WeakKeyDictionary[object, _Function]()
        self._has_run = False

    def keep_first_replica(self) -> None:
        """Make it a strategy of one replica, which works without any of our hooks."""
        self.replicas, self.shared = self.replicas.alone, None

    # The layout

    @property
    def _num_replicas_in_sync(self) -> int:
        return as_given_out(self.replicas.count)

    @property
    def worker_devices(self) -> tuple[str, ...]:
        return tuple(self.replicas.devices)

    @property
    def parameter_devices(self) -> tuple[str, ...]:
        return self.worker_devices[:1]

    @property
    def worker_devices_by_replica(self) -> list[list[str]]:
        return [[each] for each in self.replicas.devices]

    def _in_multi_worker_mode(self) -> bool:
        return self.replicas.peers.size > 1

    def _use_merge_call(self) -> bool:
        return True

    def _get_replica_id_in_sync_group(self, replica_id: int) -> int:
        return int(self.replicas.own.start + replica_id)

    def _get_local_replica_id(self, replica_id_in_sync_group: int) -> int:
        return int(replica_id_in_sync_group - self.replicas.own.start)

    # Variables are plain, so an optimizer may use these in any scope.

    def _create_variable(
        self, next_creator: Callable[..., tf.Variable], **kwargs: object
    ) -> object:
        return next_creator(**{**kwargs, "distribute_strategy": None})

    def variable_created_in_scope(self, v: tf.Variable) -> bool:
        return True

    def colocate_vars_with(self, variable: tf.Variable) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def value_container(self, value: object) -> object:
        return value

    def read_var(self, variable: tf.Variable) -> tf.Tensor:
        return tf.identity(variable)

    def update(
        self,
        var: tf.Variable,
        fn: _Function,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        group: bool = True,
    ) -> object:
        autograph = tf.__internal__.autograph
        fn = autograph.tf_convert(fn, autograph.control_status_ctx(), convert_by_default=False)
        result = fn(var, *args, **(kwargs or {}))
        return result if group else tf.nest.map_structure(self._local_results, result)

    # Running

    def call_for_each_replica(
        self, fn: _Function, args: Sequence[object], kwargs: Mapping[str, object] | None
    ) -> object:
        strategy, kwargs = self._container_strategy(), kwargs or {}
        if self.replicas.count > 1 and not self._has_run:
            availability.require(features.OWN_LOOPS)
        self._has_run = True
        if isinstance(fn, tf.types.experimental.PolymorphicFunction) and not fn._jit_compile:
            # The run becomes a part of the function, so that its replicas can meet in one graph.
            if fn not in self._traced:
                body = converted(fn.python_function) if fn._autograph else fn.python_function
                inner = functools.partial(self.call_for_each_replica, body)
                self._traced[fn] = tf.function(inner, autograph=False, reduce_retracing=True)
            return self._traced[fn](args, kwargs)
        with shared_variables.running(self.shared) as run:

            def on_replica(*args: object, **kwargs: object) -> object:
                number = tf.distribute.get_replica_context()._replica_id_in_sync_group
                with shared_variables.as_replica(run, self._get_local_replica_id(number)):
                    return fn(*args, **kwargs)

            if self.replicas.local_count > 1:  # They take turns in threads, as in TensorFlow.
                return registry.CALL_IN_THREADS.get()(strategy, on_replica, args, kwargs)
            own_args, own_kwargs = registry.SELECT_REPLICA.get()(0, (args, kwargs))
            with tf.distribute.ReplicaContext(strategy, self.replicas.own.start):
                return on_replica(*own_args, **own_kwargs)

    def _each_local(self, value: object) -> list[Summand]:
        """A value that is not distributed counts for each replica, as in TensorFlow."""
        is_distributed = isinstance(value, tf.distribute.DistributedValues)
        found = value.values if is_distributed else [value] * self.replicas.local_count  # type: ignore[attr-defined]
        return [x if isinstance(x, tf.IndexedSlices) else tf.convert_to_tensor(x) for x in found]

    def sum(self, values: Sequence[object]) -> list[Summand]:
        """Return the sum of each value over all replicas."""
        own = [_added(self._each_local(each)) for each in values]
        return self.shared.exchange.sum(own) if self.shared is not None and own else own

    def _batch_reduce_to(
        self, reduce_op: tf.distribute.ReduceOp, pairs: Sequence[tuple[object, object]], _: object
    ) -> list[Summand]:
        totals = self.sum([value for value, _ in pairs])
        is_mean = reduce_op == tf.distribute.ReduceOp.MEAN
        return [_divided(each, self.replicas.count) if is_mean else each for each in totals]

    def _reduce_to(
        self, reduce_op: tf.distribute.ReduceOp, value: object, destinations: object, _: object
    ) -> Summand:
        return self._batch_reduce_to(reduce_op, [(value, destinations)], None)[0]

    def _gather_to_implementation(
        self, value: object, destinations: object, axis: int, _: object
    ) -> tf.Tensor:
        own = tf.concat(self._each_local(value), axis)
        if self.shared is None:
            return own
        rows_first = tf.experimental.numpy.moveaxis(own, axis, 0) if axis else own
        gathered = self.shared.exchange.gather(rows_first)
        return tf.experimental.numpy.moveaxis(gathered, 0, axis) if axis else gathered

    # Inputs

    def _input_context(self) -> tf.distribute.InputContext:
        return tf.distribute.InputContext(
            self._num_workers, self._id_in_cluster, self.replicas.count
        )

    def _input_workers(self, options: tf.distribute.InputOptions | None) -> object:
        host = tf.DeviceSpec.from_string(self.worker_devices[0])
        host = host.replace(device_type="CPU", device_index=0).to_string()
        to_devices = options is None or options.experimental_fetch_to_device
        devices = self.worker_devices if to_devices else [host] * self.replicas.local_count
        return registry.INPUT_WORKERS.get()([(host, devices)])

    def _experimental_distribute_dataset(
        self, dataset: tf.data.Dataset, options: tf.distribute.InputOptions | None
    ) -> tf.distribute.DistributedDataset:
        if len(set(self.replicas.counts)) > 1:
            return self._unevenly(dataset, options)
        return registry.DISTRIBUTED_DATASET.get()(
            dataset,
            self._input_workers(options),
            self._container_strategy(),
            num_replicas_in_sync=self.replicas.count,
            input_context=self._input_context(),
            options=options,
        )

    def _unevenly(
        self, dataset: tf.data.Dataset, options: tf.distribute.InputOptions | None
    ) -> tf.distribute.DistributedDataset:
        """TensorFlow would give each rank as many rows, so each picks its own from all batches."""
        pieces = slicing.for_replicas(dataset, self.replicas.count, self.replicas.own)
        return self._distribute_datasets_from_function(lambda _: pieces, options)

    def _distribute_datasets_from_function(
        self,
        dataset_fn: Callable[[tf.distribute.InputContext], tf.data.Dataset],
        options: tf.distribute.InputOptions | None,
    ) -> tf.distribute.DistributedDataset:
        return registry.DATASETS_FROM_FUNCTION.get()(
            dataset_fn=dataset_fn,
            input_workers=self._input_workers(options),
            input_contexts=[self._input_context()],
            strategy=self._container_strategy(),
            options=options,
        )

    def _experimental_distribute_values_from_function(
        self, value_fn: Callable[[tf.distribute.experimental.ValueContext], object]
    ) -> object:
        own, describe = self.replicas.own, tf.distribute.experimental.ValueContext
        values = [value_fn(describe(at, self.replicas.count)) for at in range(own.start, own.stop)]
        return registry.REGROUP.get()(values, always_wrap=True)
