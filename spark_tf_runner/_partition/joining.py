"""Making whole values of the replicas' parts, with one exchange for all that are waited for."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from spark_tf_runner._partition import sizes
from spark_tf_runner._partition.graphs import reading
from spark_tf_runner._partition.graphs.graph import Node, Tensor
from spark_tf_runner._partition.pieces import Pieces, Team, around
from spark_tf_runner._partition.sizes import Shape, Unknown
from spark_tf_runner._partition.values import CannotJoinError, Combine, Layout, Value

ROWS = "rows"


@dataclass
class Parcel:
    """A tensor that this rank sends, and what it then does with the completed one."""

    tensor: Tensor
    way: str
    unpack: Callable[[Tensor], None]
    length: int | None = None  # It is set for a flat buffer whose length is fixed.


def join(pieces: Pieces, wanted: Mapping[Value, Node]) -> None:
    """Give each of these values its whole. The nodes are those that have asked for them."""
    pieces.function.scope = "exchange"
    parcels: list[Parcel] = []
    sums: dict[tf.DType, list[Value]] = defaultdict(list)
    for value, asker in wanted.items():
        if value.layout is not None:
            parcels.append(_rows(pieces, value, value.layout, asker))
        elif value.combine is Combine.SUM and value.shape is not None:
            sums[value.parts[0].dtype].append(value)
        else:
            assert value.combine is not None
            own = _combined(pieces, value.parts, value.combine)
            parcels.append(Parcel(own, value.combine.value, functools.partial(_settle, value)))
    for values in sums.values():
        parcels += [flat_sum(pieces, each) for each in _buckets(values, pieces.plan.team)]
    for parcel, completed in zip(parcels, _exchanged(pieces, parcels), strict=True):
        parcel.unpack(completed)


def _settle(value: Value, combined: Tensor) -> None:
    value.whole = combined if value.finish is None else value.finish(combined)


def _combined(pieces: Pieces, parts: Sequence[Tensor], combine: Combine) -> Tensor:
    if combine is Combine.FIRST:
        return parts[0]
    return functools.reduce(functools.partial(pieces.function.op, combine.value), parts)


def _buckets(values: list[Value], team: Team) -> list[list[Value]]:
    alone: list[list[Value]] = []
    buckets: list[list[Value]] = []
    room = 0
    for value in values:
        size = sizes.elements(value.shape) * value.dtype.size
        if size >= team.alone_bytes:
            alone.append([value])
            continue
        if size > room or not buckets:
            buckets.append([])
            room = team.bucket_bytes
        buckets[-1].append(value)
        room -= size
    return buckets + alone


def flat_sum(pieces: Pieces, values: list[Value]) -> Parcel:
    """Many sums travel as one flat buffer."""
    function = pieces.function
    # A value that is still to be finished has another shape until then.
    lengths = [sizes.product(each.axes) * (2 if each.finish else 1) for each in values]

    def flat(part: int) -> Tensor:
        each = [pieces.reshape(value.parts[part], (-1,)) for value in values]
        return function.op("ConcatV2", each, function.constant(0)) if each[1:] else each[0]

    def unpack(total: Tensor) -> None:
        cut = [total]
        if values[1:]:
            where = (pieces.vector(tuple(lengths)), function.constant(0))
            cut = function.ops("SplitV", total, *where, num_split=len(values))
        for value, each in zip(values, cut, strict=True):
            _settle(value, each if value.finish else pieces.reshape(each, value.axes))

    own, length = _combined(pieces, pieces.each(flat), Combine.SUM), sum(lengths)
    return Parcel(own, Combine.SUM.value, unpack, length if isinstance(length, int) else None)


def _rows(pieces: Pieces, value: Value, layout: Layout, asker: Node) -> Parcel:
    function, parts, item = pieces.function, value.parts, value.item
    if item is not None:
        if not item.can_be_stacked or item.shape is None:
            raise CannotJoinError
        element = tuple(each for each in item.shape if each is not None)
        shape: Shape = (Unknown(function.op("TensorListLength", parts[0])).as_size(), *element)
        parts = pieces.each(
            lambda part: function.op(
                "TensorListStack",
                value.parts[part],
                pieces.vector(layout.own_shape(element, part)),
                element_dtype=item.dtype,
            )
        )
        layout = layout.on(layout.axis + 1)
    else:
        shape = value.axes
    division, (before, after) = layout.division, around(shape, layout)

    def rows_first(tensor: Tensor) -> Tensor:
        return function.op("Transpose", tensor, function.constant([1, 0, 2]))

    def own(part: int) -> Tensor:
        count = division.counts[part]
        if before == 1:
            return pieces.reshape(parts[part], (count, 1, after))
        return rows_first(pieces.reshape(parts[part], (before, count, after)))

    def unpack(rows: Tensor) -> None:
        if division.order is not None:
            rows = function.op("GatherV2", rows, division.order, function.constant(0))
        value.whole = pieces.reshape(rows if before == 1 else rows_first(rows), shape)
        if item is None:
            value.cuts[layout] = parts
        else:
            value.whole = function.op("TensorListFromTensor", value.whole, function.constant(-1))
        size = sizes.elements(shape) * (item or value).dtype.size
        pieces.plan.gathered[value.whole.node] = (size, asker)

    mine = pieces.each(own)
    joined = function.op("ConcatV2", mine, function.constant(0)) if mine[1:] else mine[0]
    return Parcel(joined, ROWS, unpack)


def _exchanged(pieces: Pieces, parcels: list[Parcel]) -> list[Tensor]:
    plan, function, tensors = pieces.plan, pieces.function, [each.tensor for each in parcels]
    if (exchange := plan.team.exchange) is None:
        plan.exchanges.add(function.ops("Identity", tensors[0])[0].node)
        return [function.nodes[-1].outputs[0], *tensors[1:]]
    key = tuple((each.tensor.dtype, each.length, each.way) for each in parcels)
    specs = [tf.TensorSpec(None if n is None else [n], dtype) for dtype, n, _ in key]
    ways = [each.way for each in parcels]
    results, node = with_others(pieces, key, lambda *given: exchange(given, ways), specs, tensors)
    plan.exchanges.add(node)
    return results


def with_others(
    pieces: Pieces,
    key: Hashable,
    call: Callable[..., object],
    specs: Sequence[tf.TensorSpec],
    tensors: Sequence[Tensor],
) -> tuple[list[Tensor], Node]:
    """Add the ops of a call that talks to other ranks, and return its results and its first op.

    It is traced once for each `key`.
    """
    plan, function = pieces.plan, pieces.function
    if key not in plan.kept_alive:
        with tf.init_scope():
            traced = tf.function(call, autograph=False).get_concrete_function(*specs)
        plan.kept_alive[key] = (traced, reading.read(traced.graph))
    first = len(function.nodes)
    results = function.inline(plan.kept_alive[key][1], tensors)
    added = [node for node in function.nodes[first:] if node.has_state]
    for node in added:
        in_turn(pieces, node)
    return results, added[0]


def in_turn(pieces: Pieces, node: Node) -> None:
    """Have a node that talks to other ranks run after the last that did, so that all agree."""
    if pieces.last_exchange is not None:
        node.after.append(pieces.last_exchange)
    pieces.last_exchange = node
