"""The product of a sparse batch with a dense matrix, and its gradient.

Every rank has all entries of a sparse input, and each replica picks those of its own rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from spark_tf_runner._partition import sizes, splitting
from spark_tf_runner._partition.graphs.graph import Node, Tensor
from spark_tf_runner._partition.pieces import Pieces
from spark_tf_runner._partition.values import Combine, Layout, Value


def _own_entries(pieces: Pieces, x: Sequence[Value], layout: Layout, part: int) -> list[Tensor]:
    """Return the indices, values and shape of a replica's rows."""
    function, division, op = pieces.function, layout.division, pieces.function.op
    indices, values, shape = pieces.wholes(x[:3])
    zero, count = function.constant(0), division.counts[part]
    # For each row, its number among the replica's rows, counted from 1, or else 0.
    numbers = op("Range", *(pieces.size(each, tf.int64) for each in (1, count + 1, 1)))
    places = pieces.positions(division, part)
    own_number = op("UnsortedSegmentSum", numbers, places, pieces.size(division.total))
    rows, columns = function.ops("Unpack", indices, num=2, axis=1)
    rows = op("GatherV2", own_number, rows, zero)
    kept = pieces.reshape(op("Where", rows), (-1,))
    rows = op("Sub", rows, function.constant(1, tf.int64))
    own = [
        op("GatherV2", each, kept, zero) for each in (op("Pack", [rows, columns], axis=1), values)
    ]
    return [*own, pieces.vector((count, None), tf.int64, shape)]


def product(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    dense, function, is_gradient = x[3], pieces.function, node.flag("adjoint_a")
    if x[2].numbers is None or dense.shape is None or node.flag("adjoint_b"):
        return None
    rows, columns = x[2].sizes()
    if rows is None or x[0].dtype != tf.int64 or not (pieces.plan.splits and x[0].from_rows):
        return None
    layout = splitting.layout_for(pieces, rows)
    if layout is None or layout.length != layout.division.total:
        return None
    given = splitting.rows_of(pieces, dense, layout) if is_gradient else None

    def run(part: int) -> Tensor:
        other = pieces.wholes([dense])[0] if given is None else given[part]
        made = function.copy(node, [*_own_entries(pieces, x, layout, part), other])
        entries = sizes.elements(x[1].shape) // pieces.plan.team.size
        made.work = 2 * entries * sizes.estimate(dense.axes[1])
        return made.outputs[0]

    parts, static = pieces.each(run), node.outputs[0].shape
    if is_gradient:
        shape = pieces.shape_of(parts[0], static, (columns, dense.axes[1]))
        return [splitting.partial(pieces, parts, shape, Combine.SUM)]
    return [Value(dense.dtype, (rows, dense.axes[1]), None, parts, layout, from_rows=True)]
