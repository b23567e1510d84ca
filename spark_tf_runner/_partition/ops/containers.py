"""Lists and optionals, in which loops and branches keep values for their gradients.

A container is split as its elements are. The `item` of its value says what they have in common.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from spark_tf_runner._partition import integers, sizes, splitting
from spark_tf_runner._partition.graphs.graph import Node, Tensor
from spark_tf_runner._partition.ops import shapes
from spark_tf_runner._partition.pieces import Pieces
from spark_tf_runner._partition.sizes import LooseShape, Unknown
from spark_tf_runner._partition.values import Item, Layout, Value


def in_common(a: LooseShape | None, b: LooseShape | None) -> LooseShape | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def merged(a: Item, b: Item) -> Item:
    length = a.length if a.length == b.length else None
    if a.is_blank or b.is_blank:
        return replace(b if a.is_blank else a, length=length)
    shape, numbers = in_common(a.shape, b.shape), in_common(a.numbers, b.numbers)
    return replace(a, shape=shape, numbers=numbers, length=length)


def _item_of(value: Value, *, is_list: bool = True) -> Item:
    numbers = None if value.numbers is None else tuple(value.numbers.flat)
    return Item(value.dtype, value.shape, numbers, is_list=is_list)


def can_be_cut(item: Item, layout: Layout) -> bool:
    return item.is_blank or (item.can_be_stacked and fits(item.shape, layout))


def fits(shape: LooseShape | None, layout: Layout) -> bool:
    return shape is not None and len(shape) > layout.axis and shape[layout.axis] == layout.length


def rows_of(pieces: Pieces, value: Value, layout: Layout) -> Sequence[Tensor]:
    """Return each replica's rows of a value, which may be a container."""
    if (item := value.item) is None:
        return splitting.rows_of(pieces, value, layout)
    if splitting.has_rows(value, layout):
        return value.parts
    function, (whole,) = pieces.function, pieces.wholes([value])
    if item.is_blank:
        return [whole] * len(pieces.parts)
    element = tuple(each for each in item.shape or () if each is not None)
    stack = function.op("TensorListStack", whole, pieces.vector(element), element_dtype=item.dtype)
    cut = pieces.cut(stack, (Unknown(stack, 0).as_size(), *element), layout.on(layout.axis + 1))
    any_shape = function.constant(-1)
    return pieces.each(lambda part: function.op("TensorListFromTensor", cut[part], any_shape))


def _run(
    pieces: Pieces, node: Node, layout: Layout | None, inputs: Callable[[int], Sequence[Tensor]]
) -> list[list[Tensor]]:
    """Return each output's tensors: one for each replica if there is a layout, or else one."""

    def copy(part: int) -> list[Tensor]:
        return pieces.function.copy(node, inputs(part)).outputs

    return list(map(list, zip(*([copy(0)] if layout is None else pieces.each(copy)), strict=True)))


def _container(made: list[Tensor], layout: Layout | None, item: Item, from_rows: bool) -> Value:
    whole, parts = (made[0], []) if layout is None else (None, made)
    return Value(tf.variant, (), whole, parts, layout, from_rows=from_rows, item=item)


def _taken(
    pieces: Pieces, made: list[Tensor], traced: Tensor, of: Value, *, stacked: bool = False
) -> Value:
    """Return the value of one element of a container, or of all of them stacked."""
    item, layout = of.item, _layout(of)
    assert item is not None
    known = item.shape
    if stacked:
        known, layout = known and (None, *known), layout and layout.on(layout.axis + 1)
    numbers = None
    if item.numbers is not None and known is not None and not stacked:
        numbers = integers.as_numbers(item.numbers).reshape(list(map(sizes.estimate, known)))
        if None not in item.numbers:
            return shapes.of_numbers(pieces, numbers, traced)
    shape = pieces.shape_of(made[0], traced.shape, known or (None if stacked else known))
    if layout is None:
        return Value(traced.dtype, shape, made[0], from_rows=of.from_rows, numbers=numbers)
    return Value(traced.dtype, shape, None, made, layout, from_rows=True)


def _layout(container: Value) -> Layout | None:
    return container.layout if container.whole is None else None


def _own(container: Value, part: int) -> Tensor:
    return container.parts[part] if container.whole is None else container.whole


def _blank_list(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    """It is made for elements of any shape, and the ops that read it are told the shape instead."""
    if x[0].numbers is None or node.attributes["element_dtype"].type == tf.variant:
        return None
    shape = None
    if x[0].numbers.ndim:
        if None in x[0].sizes():
            return None
        shape = tuple(each if sizes.least(each) >= 0 else None for each in x[0].sizes())
    item = Item(tf.as_dtype(node.attributes["element_dtype"].type), shape, is_blank=True)
    inputs = [pieces.function.constant(-1, x[0].dtype), *pieces.wholes(x[1:])]
    return [_container(_run(pieces, node, None, lambda _: inputs)[0], None, item, False)]


def _from_tensor(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    value = x[0]
    if not value.shape or value.dtype == tf.variant:
        return None
    split = value.layout if value.is_only_rows else None
    layout = split.on(split.axis - 1) if split is not None and split.axis else None
    given = pieces.wholes([value]) if layout is None else value.parts
    any_shape = pieces.function.constant(-1, x[1].dtype)
    (made,) = _run(pieces, node, layout, lambda part: [given[part], any_shape])
    item = Item(value.dtype, value.shape[1:], length=value.shape[0])
    return [_container(made, layout, item, value.from_rows)]


def _read(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    """Its last input is the elements' shape, in which zeros are made for those never written."""
    of, layout, others = x[0], _layout(x[0]), pieces.wholes(x[1:])
    if (item := of.item) is None:
        return None

    def inputs(part: int) -> list[Tensor]:
        shape = item.shape
        if shape is None:
            return [_own(of, part), *others]
        given = others[-1] if x[-1].shape == (len(shape),) else None
        own = shape if layout is None else layout.own_shape(shape, part)
        return [_own(of, part), *others[:-1], pieces.vector(own, tf.int32, given)]

    *rest, made = _run(pieces, node, layout, inputs)
    taken = _taken(pieces, made, node.outputs[-1], of, stacked=node.op == "TensorListStack")
    shorter = replace(item, length=None)
    return [*(_container(each, layout, shorter, of.from_rows) for each in rest), taken]


def _write(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    into, new = x[0], x[-1]
    if into.item is None:
        return None
    item, layout = merged(into.item, _item_of(new)), _layout(into)
    if layout is None and new.is_only_rows and new.layout and can_be_cut(into.item, new.layout):
        layout = new.layout
    if layout is not None and not fits(new.shape, layout):
        layout = None
    between = pieces.wholes(x[1:-1])
    if layout is None:
        ends = [[each] for each in pieces.wholes([into, new])]
    else:
        ends = [list(rows_of(pieces, each, layout)) for each in (into, new)]
    (made,) = _run(pieces, node, layout, lambda part: [ends[0][part], *between, ends[1][part]])
    return [_container(made, layout, item, into.from_rows or new.from_rows)]


def _length(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    """XLA needs it as a number, where a loop's gradient makes a list of this length."""
    if x[0].item is not None and (length := x[0].item.length) is not None:
        return [shapes.of_numbers(pieces, np.array(length, object), node.outputs[0])]
    (made,) = _run(pieces, node, None, lambda _: [_own(x[0], 0)])
    return [Value(tf.int32, (), made[0])]


def _element_shape(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    if (item := x[0].item) is None:
        return None
    lengths = -1 if item.shape is None else [-1 if n is None else n for n in item.shape]
    return [shapes.of_numbers(pieces, np.array(lengths, object), node.outputs[0])]


def elementwise(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    """For the sum of lists, and the list of zeros that a gradient starts from."""
    items = [each.item for each in x if each.item is not None and each.item.is_list]
    if len(items) < len(x):
        return None
    item = items[0]
    for each in items[1:]:
        item = merged(item, each)
    layout = next(filter(None, map(_layout, x)), None)
    if layout is not None and not all(
        splitting.has_rows(value, layout) or can_be_cut(each, layout)
        for value, each in zip(x, items, strict=True)
    ):
        layout = None
    given = [pieces.wholes([v]) if layout is None else rows_of(pieces, v, layout) for v in x]
    (made,) = _run(pieces, node, layout, lambda part: [each[part] for each in given])
    return [_container(made, layout, replace(item, numbers=None), any(v.from_rows for v in x))]


def _wrap(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    if not x:
        item = Item(tf.variant, None, is_blank=True, is_list=False)
        return [_container(_run(pieces, node, None, lambda _: [])[0], None, item, False)]
    if len(x) > 1 or x[0].dtype == tf.variant:
        return None
    layout = x[0].layout if x[0].is_only_rows else None
    given = pieces.wholes(x) if layout is None else x[0].parts
    (made,) = _run(pieces, node, layout, lambda part: [given[part]])
    return [_container(made, layout, _item_of(x[0], is_list=False), x[0].from_rows)]


def _unwrap(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    if x[0].item is None or x[0].item.is_blank:
        return None
    any_shape = tf.compat.v1.AttrValue()
    any_shape.list.shape.add(unknown_rank=True)
    loose = replace(node, attributes={**node.attributes, "output_shapes": any_shape})
    (made,) = _run(pieces, loose, _layout(x[0]), lambda part: [_own(x[0], part)])
    return [_taken(pieces, made, node.outputs[0], x[0])]


HANDLERS = {
    "EmptyTensorList": _blank_list,
    "TensorListReserve": _blank_list,
    "TensorListFromTensor": _from_tensor,
    "TensorListGetItem": _read,
    "TensorListPopBack": _read,
    "TensorListStack": _read,
    "TensorListPushBack": _write,
    "TensorListSetItem": _write,
    "TensorListLength": _length,
    "TensorListElementShape": _element_shape,
    "OptionalFromValue": _wrap,
    "OptionalNone": _wrap,
    "OptionalGetValue": _unwrap,
}
