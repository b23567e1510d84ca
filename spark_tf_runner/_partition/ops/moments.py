"""Means and variances over the rows, as batch normalization takes them."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from spark_tf_runner._partition import sizes
from spark_tf_runner._partition.graphs.graph import Function, Node, Tensor
from spark_tf_runner._partition.pieces import Pieces
from spark_tf_runner._partition.rules import signatures
from spark_tf_runner._partition.splitting import layout_for, rows_of
from spark_tf_runner._partition.values import Combine, NoRuleError, Value


def variances(function: Function) -> dict[Node, Node]:
    """Return, for each mean that `tf.nn.moments` has taken, the node of its variance."""
    found = {}
    for node in function.nodes:
        squares = node.inputs[0].node if node.op == "Mean" and node.flag("keep_dims") else None
        if squares is not None and squares.op == "SquaredDifference":
            x, mean = squares.inputs[0], squares.inputs[1].node
            if mean is not None and mean.op == "Mean" and mean.flag("keep_dims"):
                axes = [_constant(each.inputs[1]) for each in (mean, node)]
                if mean.inputs[0] is x and axes[0] is not None and axes[0] == axes[1]:
                    found[mean] = node
    return found


def _constant(tensor: Tensor) -> object:
    node = tensor.node
    return node.attributes["value"] if node is not None and node.op == "Const" else None


def mean_and_variance(pieces: Pieces, x: Sequence[Value]) -> tuple[Value, Value] | None:
    """Return both as sums that one exchange completes, if they are over the split axis.

    Each replica takes the deviations from its own mean. These are then shifted to the global mean
    in float64, where the subtraction of two large squares loses nothing that float32 could hold.
    """
    value, function = x[0], pieces.function
    try:
        axes = signatures.axes_in(x[1], value.rank)
    except NoRuleError:
        return None
    layout = value.layout
    if not value.is_only_rows or layout is None or layout.axis not in axes:
        return None
    if value.dtype != tf.float32:
        return None
    shape = tuple(1 if at in axes else n for at, n in enumerate(value.axes))
    others = sizes.product(value.axes[at] for at in axes if at != layout.axis)
    (over,), op = pieces.wholes(x[1:]), function.op

    def count(length: sizes.Size, dtype: tf.DType) -> Tensor:
        return function.cast(pieces.size(length * others, tf.int64), dtype)

    def sums(part: int) -> Tensor:
        own, length = value.parts[part], layout.own_length(part)
        total = op("Sum", own, over, keep_dims=True)
        mean = op("DivNoNan", total, count(length, tf.float32))
        squares = op("Sum", op("SquaredDifference", own, mean), over, keep_dims=True)
        assert total.node is not None
        total.node.work = 3 * sizes.elements(value.shape) // pieces.plan.team.size
        mean, squares = (function.cast(each, tf.float64) for each in (mean, squares))
        first = op("Mul", mean, count(length, tf.float64))
        return op("Pack", [first, op("AddV2", squares, op("Mul", first, mean))])

    def moment(which: int) -> Value:
        def finish(totals: Tensor) -> Tensor:
            means = op("RealDiv", totals, count(layout.length, tf.float64))
            mean, square = function.ops("Unpack", pieces.reshape(means, (2, *shape)), num=2)
            variance = op("Relu", op("Sub", square, op("Square", mean)))
            return function.cast((mean, variance)[which], tf.float32)

        return Value(tf.float32, shape, None, parts, combine=Combine.SUM, finish=finish)

    parts = pieces.each(sums)
    return moment(0), moment(1)


def piece_mean(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value]:
    """Put in the place of each row the mean of the rows that its replica has."""
    value, function = x[0], pieces.function
    layout = value.layout if value.layout and not value.layout.axis else None
    layout = layout or (layout_for(pieces, value.axes[0]) if pieces.plan.splits else None)

    def spread(tensor: Tensor) -> Tensor:
        mean = function.op("Mean", tensor, function.constant(0), keep_dims=True)
        return function.op("BroadcastTo", mean, function.op("Shape", tensor))

    if layout is None:
        return [Value(value.dtype, value.shape, spread(*pieces.wholes(x)), from_rows=True)]
    own = rows_of(pieces, value, layout)
    parts = pieces.each(lambda part: spread(own[part]))
    return [Value(value.dtype, value.shape, None, parts, layout, from_rows=True)]
