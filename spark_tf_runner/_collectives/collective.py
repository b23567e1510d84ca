"""Completing tensors with those of the other ranks, from inside a graph or outside one."""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._collectives import headers, kernel, native, route
from spark_tf_runner._collectives.background import BackgroundSums
from spark_tf_runner._collectives.host import Host
from spark_tf_runner._collectives.mesh import Mesh
from spark_tf_runner._collectives.relay import Relay
from spark_tf_runner.errors import RunnerError

_Value = TypeVar("_Value")

SUM, ROWS, FIRST = "AddV2", "rows", ""
# The other ways to combine are named for the TensorFlow op that does so for two tensors, too.
_PAIRWISE: dict[str, Callable[[Array, Array], Array]] = {
    SUM: np.add,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "Mul": np.multiply,
}
_OWN_HOPS_FROM = 1 << 16  # A smaller sum travels in one message with all else that is sent.
_NCCL_TYPES = (tf.float16, tf.float32, tf.float64)
_NCCL_GROUP = 1 << 20  # TensorFlow's own strategies count their groups from 1.


@dataclass(frozen=True)
class Nccl:
    """Sums between the first GPUs of the ranks. TensorFlow's collectives must have been set up."""

    device: str
    ranks: int
    timeout: float = 0

    def takes(self, tensor: tf.Tensor) -> bool:
        return tensor.dtype in _NCCL_TYPES and bool(tensor.shape.num_elements())

    def sum(self, tensor: tf.Tensor) -> tf.Tensor:
        """A key stays bound to one shape and type, so it is made of those."""
        size = tensor.shape.num_elements()
        key = (size * len(_NCCL_TYPES) + _NCCL_TYPES.index(tensor.dtype)) % (1 << 31)
        with tf.device(self.device):
            total = tf.raw_ops.CollectiveReduceV2(
                input=tf.reshape(tensor, [size]),
                group_size=self.ranks,
                group_key=_NCCL_GROUP,
                instance_key=key,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="nccl",
                timeout_seconds=self.timeout,
            )
            return tf.reshape(total, tensor.shape)


def _suits_the_kernel(dtype: tf.DType, way: str) -> bool:
    if way == ROWS:
        return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool)
    return way == SUM and dtype.as_numpy_dtype in [each.type for each in native.SUMMED]


class Collective:
    """All ranks must make the same calls in the same order."""

    def __init__(
        self,
        transport: Mesh | Relay,
        nccl: Nccl | None = None,
        background: BackgroundSums | None = None,
    ) -> None:
        self.transport, self._nccl = transport, nccl
        self.background = background if nccl is None else None
        self._error: RunnerError | None = None
        self._seconds = 0.0

    @property
    def _native_host(self) -> Host | None:
        return self.transport.native_host if isinstance(self.transport, Mesh) else None

    @property
    def seconds(self) -> float:
        """How long this rank has spent in exchanges through its host. Only differences count."""
        host = self._native_host
        return self._seconds + (0 if host is None else host.state.nanoseconds / 1e9)

    @property
    def sums_in_place(self) -> bool:
        """Whether a tensor costs so little by itself that large ones need no common buffer."""
        return self._nccl is None and self._native_host is not None

    def transports(self) -> set[str]:
        """What this rank's gradients travel through, in words for a report."""
        return self.transport.transports() if self._nccl is None else {"NCCL"}

    @contextlib.contextmanager
    def used_by(self, what: str) -> Iterator[None]:
        """Surround a call that all ranks make, so that an error in it cannot spoil the next."""
        with contextlib.ExitStack() as stack:
            for each in filter(None, (self.transport, self.background)):
                stack.enter_context(each.used_by(what))
            yield

    def begin_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        """Hand a tensor to the `background`, and return the ticket for `finish_sum`."""
        assert self.background is not None
        return tf.numpy_function(self.background.begin, [tensor], tf.int64, name="BeginSum")

    def finish_sum(self, ticket: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        assert self.background is not None
        call = functools.partial(self._in_a_graph, self.background.finish)
        return tf.numpy_function(call, [ticket], dtype, name="FinishSum")

    def exchange(self, tensors: Sequence[tf.Tensor], ways: Sequence[str]) -> list[tf.Tensor]:
        """Return each tensor combined with the other ranks' in its way. It has no gradient."""
        results, on_host, last = list(tensors), list[int](), list[tf.Tensor]()
        for at, (tensor, way) in enumerate(zip(tensors, ways, strict=True)):
            if self._nccl is not None and way == SUM and self._nccl.takes(tensor):
                with tf.control_dependencies(last):  # NCCL hangs unless all keep one order.
                    results[at] = self._nccl.sum(tensor)
                last = [results[at]]
            else:
                on_host.append(at)
        if on_host:
            sent = [tensors[at] for at in on_host]
            with tf.control_dependencies(last):
                done = self._through_the_host(sent, [ways[at] for at in on_host])
            for at, each in zip(on_host, done, strict=True):
                shape = tensors[at].shape
                each.set_shape([None, *shape[1:]] if ways[at] == ROWS and shape.rank else shape)
                results[at] = each
        return results

    def _through_the_host(self, sent: list[tf.Tensor], ways: list[str]) -> list[tf.Tensor]:
        complete = self._complete
        if self._native_host and all(map(_suits_the_kernel, (x.dtype for x in sent), ways)):
            assert isinstance(self.transport, Mesh) and self.transport.place is not None
            if not tf.executing_eagerly() and kernel.is_available():
                letters = bytes(headers.SUM if way == SUM else headers.GATHER for way in ways)
                return kernel.exchange(self.transport.place, sent, letters.decode())
            complete = self._as_the_kernel_does  # Another rank may be running the kernel.
        call = functools.partial(self._in_a_graph, lambda *arrays: complete(ways, arrays))
        try:
            done = tf.numpy_function(call, sent, [x.dtype for x in sent], name="Exchange")
        except RunnerError:  # Outside a graph it arrives as it is, and must not come again later.
            self._error = None
            raise
        return list(tf.nest.flatten(done))

    def _in_a_graph(self, call: Callable[..., _Value], *arrays: Array) -> _Value:
        began = time.perf_counter()
        try:
            return call(*arrays)
        except RunnerError as error:
            self._error = error
            raise
        finally:
            self._seconds += time.perf_counter() - began

    def _as_the_kernel_does(self, ways: Sequence[str], arrays: Sequence[Array]) -> list[Array]:
        host = self._native_host
        assert host is not None
        return [
            self.transport.all_reduce(array) if way == SUM else host.all_gather(array)[0]
            for array, way in zip(arrays, ways, strict=True)
        ]

    def _complete(self, ways: Sequence[str], arrays: Sequence[Array]) -> list[Array]:
        """All ranks get the same bits."""
        results, bundled = list(arrays), []
        for at, (array, way) in enumerate(zip(arrays, ways, strict=True)):
            if way == SUM and (len(arrays) == 1 or array.nbytes >= _OWN_HOPS_FROM):
                results[at] = self.transport.all_reduce(array)
            else:
                bundled.append(at)
        said = self.all_gather([arrays[at] for at in bundled]) if bundled else []
        for at, parts in zip(bundled, zip(*said, strict=True), strict=True):
            if ways[at] in _PAIRWISE:
                with np.errstate(all="ignore"):
                    results[at] = functools.reduce(_PAIRWISE[ways[at]], parts)
            else:
                results[at] = np.concatenate(parts) if ways[at] == ROWS else parts[0]
        return results

    def all_gather(self, value: _Value) -> list[_Value]:
        return [pickle.loads(each.data) for each in self.transport.all_gather(route.packed(value))]

    def count(self, *flags: bool) -> list[int]:
        """Return on how many ranks each flag is set."""
        return list(map(int, self.transport.all_reduce(np.array(flags, np.int32))))

    def raise_own_error(self) -> None:
        """After a graph has failed, raise its exchange's error, of which it keeps only text."""
        error, self._error = self._error, None
        if (host := self._native_host) is not None:
            error, host.error = error or host.error, None
        if error is not None:
            raise error from None
