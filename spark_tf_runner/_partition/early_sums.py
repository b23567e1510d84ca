"""Sending gradients to other hosts while the backward pass goes on.

A weight's gradient is collected as soon as it is complete, and each full bucket is begun at once.
The buckets are waited for, one by one, only when no other op can run.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from spark_tf_runner._partition import joining, sizes
from spark_tf_runner._partition.graphs.graph import Function, Node, Tensor
from spark_tf_runner._partition.joining import Parcel
from spark_tf_runner._partition.pieces import Overlap, Pieces
from spark_tf_runner._partition.values import Value

_SLOW = 100_000  # An op with less arithmetic may run before or after an exchange, as it comes.


def _made_from(source: Function, inputs: Collection[Tensor]) -> set[Tensor]:
    found = set(inputs)
    for node in source.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


class EarlySums:
    """The gradients of one step that have been collected or begun, and are not whole yet."""

    def __init__(
        self, pieces: Pieces, overlap: Overlap, source: Function, inputs: Mapping[Tensor, Value]
    ) -> None:
        self._pieces, self._overlap = pieces, overlap
        self._of_batch = _made_from(source, [x for x, value in inputs.items() if value.from_rows])
        self._values: set[Value] = set()
        self._collected: dict[tf.DType, list[Value]] = collections.defaultdict(list)
        self._under_way: collections.deque[tuple[Parcel, Tensor]] = collections.deque()
        self._latest_begin: Node | None = None
        self._ordered = 0  # So many of the function's nodes have been put in order.
        self._slow_nodes: list[Node] = []

    def holds(self, value: Value) -> bool:
        return value in self._values

    def offer(self, tensor: Tensor, value: Value, users: Sequence[Node]) -> bool:
        """Take a partial sum if it is a kernel's whole gradient, and return whether it was taken.

        A vector is left, since batch normalization's backward pass waits for such sums.
        """
        if value.shape is None or sum(each != 1 for each in value.shape) < 2:
            return False
        if any(self._stays_partial(tensor, user) for user in users):
            return False
        self._values.add(value)
        bucket = self._collected[value.dtype]
        bucket.append(value)
        size = sum(sizes.elements(each.shape) for each in bucket) * value.dtype.size
        if size >= self._overlap.least_bytes:
            self.begin_collected()
        return True

    def _stays_partial(self, tensor: Tensor, user: Node) -> bool:
        """Whether this op would take the terms, as when a weight is used twice."""
        others = [each for each in user.inputs if each is not tensor]
        is_sum_of_terms = user.op in ("AddN", "AddV2") and self._of_batch.issuperset(others)
        return is_sum_of_terms or user.op == "Reshape"

    def begin_collected(self) -> None:
        pieces = self._pieces
        while self._collected:
            dtype, values = self._collected.popitem()
            pieces.function.scope = "exchange"
            parcel = joining.flat_sum(pieces, values)
            specs, begin = [tf.TensorSpec([None], dtype)], self._overlap.begin
            tickets, node = joining.with_others(
                pieces, ("begin", dtype), begin, specs, [parcel.tensor]
            )
            self._put_in_order(self._move_forward(node))
            self._latest_begin = node
            self._under_way.append((parcel, tickets[0]))

    def finish_earliest(self) -> bool:
        """Make the values of one bucket whole. Returns False if none is under way."""
        if not self._under_way:
            return False
        pieces, (parcel, ticket) = self._pieces, self._under_way.popleft()
        dtype, specs = parcel.tensor.dtype, [tf.TensorSpec([], tf.int64)]
        self._put_in_order(len(pieces.function.nodes))
        pieces.function.scope = "exchange"
        totals, node = joining.with_others(
            pieces, ("finish", dtype), lambda x: self._overlap.finish(x, dtype), specs, [ticket]
        )
        node.after += self._slow_nodes
        self._slow_nodes.clear()
        parcel.unpack(totals[0])
        return True

    def _move_forward(self, begin: Node) -> int:
        """Put it before the recent ops that it does not need, and return the place after it.

        The gradient of a layer's input is such an op, and takes as long as that of its kernel.
        """
        nodes, needed = self._pieces.function.nodes, set[Node | None]([begin])
        recent = nodes[self._ordered :]
        for node in reversed(recent):
            if node in needed:
                needed.update(node.after, (each.node for each in node.inputs))
        nodes[self._ordered :] = sorted(recent, key=lambda node: node not in needed)
        return nodes.index(begin, self._ordered) + 1

    def _put_in_order(self, stop: int) -> None:
        """Have the slow ops up to this place run after what was begun, and before a wait.

        TensorFlow might otherwise begin a sum last, or wait for it with work still to do.
        """
        nodes = self._pieces.function.nodes
        if self._latest_begin is not None:
            for node in nodes[self._ordered : stop]:
                if node.bodies or (node.work >= _SLOW and node.op != "Const"):
                    node.after.append(self._latest_begin)
                    self._slow_nodes.append(node)
        self._ordered = stop
