"""Making plain variables behave in `strategy.run` as TensorFlow's distributed ones do.

A variable gets rank 0's value when a run first uses it. A metric's totals are each rank's own
during a run, and are added up at its end, where variables with `MEAN` aggregation are averaged too.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.per_thread import PerThread
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._strategy.loop_exchange import LoopExchange
from spark_tf_runner.errors import ConfigError

# Notes on a variable: that the ranks have made it equal, and a checksum of what the user has last
# assigned to it since.
_SHARED, _ASSIGNED = "_spark_tf_runner_shared", "_spark_tf_runner_assigned"
_SUM, _MEAN = tf.VariableAggregation.SUM, tf.VariableAggregation.MEAN


def _read(variable: tf.Variable) -> tf.Tensor:
    """The variable's own methods would come back to the hooks here."""
    value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    value.set_shape(variable.shape)
    return value


def _write(variable: tf.Variable, value: tf.Tensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def _checksum(variable: tf.Variable) -> int:
    return zlib.crc32(np.ascontiguousarray(_read(variable)._numpy()).view(np.uint8).data)


def is_as_assigned(variable: tf.Variable) -> bool:
    """Whether the user has assigned it outside `strategy.run`, and no step has changed it since."""
    return _ASSIGNED in vars(variable) and vars(variable)[_ASSIGNED] == _checksum(variable)


class SharedVariables:
    """The variables that the runs of one worker have used.

    Attributes:
        by_number: Those that are still in use, numbered in an order that all ranks share.
    """

    def __init__(self, peers: PeerGroup, exchange: LoopExchange) -> None:
        self.peers, self.exchange = peers, exchange
        self.by_number = weakref.WeakValueDictionary[int, tf.Variable]()
        self._numbers = itertools.count()
        # An inner function keeps its trace, so a later run does not see what it writes.
        self.used_in_functions: dict[int, tf.Variable] = {}

    def share(self, variable: tf.Variable) -> None:
        if _SHARED in vars(variable):
            return
        with tf.init_scope():
            if not tf.raw_ops.VarIsInitializedOp(resource=variable.handle):
                return  # A tf.function has just made it, and will be traced again.
            mine = _read(variable).numpy()
            first = self.peers.broadcast(mine, "strategy.run")
            if np.shape(first) != np.shape(mine):
                raise ConfigError(
                    f"In strategy.run, '{variable.name}' has the shape {np.shape(mine)} on rank "
                    f"{self.peers.rank}, and {np.shape(first)} on rank 0. Build the same model on "
                    "every rank."
                )
            _write(variable, tf.constant(first, variable.dtype))
        vars(variable)[_SHARED] = True
        self.by_number[next(self._numbers)] = variable


@dataclass
class Run:
    """One call of `strategy.run`. Without other ranks, it has no `shared`."""

    shared: SharedVariables | None
    graph: tf.Graph | None  # It is None if the call is eager.
    aggregated: dict[int, tf.Variable] = field(default_factory=dict)

    def note(self, variable: tf.Variable) -> None:
        """Call it before the first use of totals, or the first write to a variable to average."""
        if self.shared is None or id(variable) in self.aggregated:
            return
        self.aggregated[id(variable)] = variable
        if not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is not self.graph:
            self.shared.used_in_functions[id(variable)] = variable
        if variable.aggregation == _SUM and self.shared.peers.rank:
            with tf.init_scope() if self.graph is None else self.graph.as_default():
                _write(variable, tf.zeros_like(_read(variable)))

    def finish(self) -> None:
        if self.shared is None or not self.aggregated:
            return
        variables = list(self.aggregated.values())
        # In float64, the mean of equal values is exactly that value.
        own = [tf.cast(_read(each), tf.float64) for each in variables]
        for each, total in zip(variables, self.shared.exchange.sum(own), strict=True):
            divisor = self.shared.peers.size if each.aggregation == _MEAN else 1
            _write(each, tf.cast(total / divisor, each.dtype))


@dataclass(frozen=True)
class _Place:
    run: Run
    local_replica: int | None  # It is None in an update that is made once for all replicas.


_place = PerThread[_Place]()


@contextlib.contextmanager
def running(shared: SharedVariables | None) -> Iterator[Run]:
    run = Run(shared, None if tf.executing_eagerly() else tf.compat.v1.get_default_graph())
    if shared is not None and run.graph is None:  # In a graph, a call reports its variables.
        for each in list(shared.used_in_functions.values()):
            run.note(each)
    with _place.set_to(_Place(run, None)):
        yield run
    run.finish()


def as_replica(run: Run, local_replica: int) -> contextlib.AbstractContextManager[None]:
    return _place.set_to(_Place(run, local_replica))


def once_for_all_replicas() -> contextlib.AbstractContextManager[None]:
    return _place.set_to(_place.value and _Place(_place.value.run, None))


def _is_totals(variable: tf.Variable) -> bool:
    return variable.aggregation == _SUM and not variable.trainable


def _accessed(original: Callable[[tf.Variable], None], variable: tf.Variable) -> None:
    place = _place.value
    if place is not None and place.run.shared is not None:
        place.run.shared.share(variable)
        is_written = _is_totals(variable) or id(variable) in place.run.shared.used_in_functions
        if place.local_replica is not None and is_written:
            place.run.note(variable)
    original(variable)


def _assign(
    original: Callable[..., object], variable: tf.Variable, /, *args: object, **kwargs: object
) -> object:
    place = _place.value
    if place is None:
        result = original(variable, *args, **kwargs)
        if _SHARED in vars(variable) and variable.trainable and tf.executing_eagerly():
            vars(variable)[_ASSIGNED] = _checksum(variable)
        return result
    if place.local_replica and not _is_totals(variable):
        return variable  # The replicas of a rank have one copy, which the first of them writes.
    if place.run.shared is not None:
        place.run.shared.share(variable)
    if place.local_replica is not None and (_is_totals(variable) or variable.aggregation == _MEAN):
        place.run.note(variable)
    return original(variable, *args, **kwargs)


def install(patches: Patches) -> None:
    patches.wrap(registry.VARIABLE_ACCESS, _accessed)
    patches.wrap(registry.VARIABLE_WRITES, _assign)
