"""Ops on shapes, which a signature cannot describe: reshaping, and the gradient of a broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from spark_tf_runner._partition import integers, sizes, splitting
from spark_tf_runner._partition.graphs.graph import Node, Tensor
from spark_tf_runner._partition.pieces import Pieces, around
from spark_tf_runner._partition.sizes import LooseShape, Shape, Size, Unknown
from spark_tf_runner._partition.values import Layout, NoRuleError, Numbers, Value


def of_numbers(pieces: Pieces, numbers: Numbers, like: Tensor) -> Value:
    """Return a value all of whose elements are known. It needs none of the traced op's inputs."""
    if numbers.ndim == 0:
        whole = pieces.size(numbers.item(), like.dtype)
    elif all(isinstance(each, int) for each in numbers.flat):
        whole = pieces.function.constant(numbers, like.dtype)
    else:
        whole = pieces.vector(tuple(numbers.flat), like.dtype)
        whole = whole if numbers.ndim == 1 else pieces.reshape(whole, numbers.shape)
    return Value(like.dtype, numbers.shape, whole, numbers=numbers)


def new_shape(x: Value, operand: Value) -> LooseShape:
    given = operand.sizes()
    others = [each for each in given if each is not None and sizes.least(each) >= 0]
    rest = None
    if len(others) == len(given) - 1 and x.shape is not None:
        rest = sizes.quotient(sizes.product(x.shape), sizes.product(others))
    return tuple(each if each in others else rest for each in given)


def _after_reshape(shape: Shape, layout: Layout, new: LooseShape) -> Layout | None:
    """Return the layout under the new shape, if the rows still lie along a single axis."""
    outer: Size | None = around(shape, layout)[0]
    for axis, length in enumerate(new):
        if outer is None:
            break
        if (inner := sizes.quotient(length, outer * layout.division.total)) is not None:
            return Layout(layout.division, axis, outer, inner)
        outer = sizes.quotient(outer, length)
    return None


def _own_rows(
    pieces: Pieces, parts: Sequence[Tensor], shape: Shape, layout: Layout
) -> list[Tensor]:
    return pieces.each(lambda part: pieces.reshape(parts[part], layout.own_shape(shape, part)))


def _resolved(pieces: Pieces, x: Value, operand: Value, new: LooseShape) -> Shape:
    """Return the new shape with unknowns for the lengths that are found only as the graph runs.

    A replica cannot leave those to a -1, which has no meaning if it has no rows.
    """
    if None not in new:
        return tuple(each for each in new if each is not None)
    function, (given,) = pieces.function, pieces.wholes([operand])
    given = function.cast(given, pieces.size(0).dtype)
    others = function.op("Abs", function.op("Prod", given, function.constant(0)))
    others = function.op("Maximum", others, function.constant(1))
    rest = function.op("FloorDiv", pieces.size(sizes.product(x.axes)), others)
    is_open = function.op("Less", given, function.constant(0))
    lengths = function.ops("Unpack", function.op("SelectV2", is_open, rest, given), num=len(new))
    return tuple(Unknown(lengths[at]).as_size() if n is None else n for at, n in enumerate(new))


def reshape(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    value, static = x[0], node.outputs[0].shape
    try:
        new = new_shape(value, x[1])
    except NoRuleError:
        return None
    if static is not None and len(static) == len(new):
        new = tuple(known if n is None else n for n, known in zip(new, static, strict=True))
    if new == value.shape:
        return [value]
    had = value.layout if value.is_only_rows else None
    if had is not None and (layout := _after_reshape(value.axes, had, new)) is not None:
        shape = _resolved(pieces, value, x[1], new)
        parts = _own_rows(pieces, value.parts, shape, layout)
        return [Value(value.dtype, shape, None, parts, layout, from_rows=True)]
    (made,) = splitting.on_wholes(pieces, node, x)
    assert made.whole is not None
    return [replace(made, shape=pieces.shape_of(made.whole, static, new))]


def _remake_reshape(
    pieces: Pieces, node: Node, x: Sequence[Value], made: Value, layout: Layout
) -> list[Tensor] | None:
    if x[0].shape is None or (before := _after_reshape(made.axes, layout, x[0].shape)) is None:
        return None
    return _own_rows(pieces, splitting.rows_of(pieces, x[0], before), made.axes, layout)


splitting.REMAKES["Reshape"] = _remake_reshape


def broadcast_axes(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    """For two shapes, the axes over which the gradient of each must be summed."""
    try:
        given = [each.sizes() for each in x]
    except NoRuleError:
        return None
    rank, made = max(map(len, given)), splitting.on_wholes(pieces, node, x)
    padded = [(1,) * (rank - len(each)) + each for each in given]
    for at, (mine, theirs) in enumerate((padded, padded[::-1])):
        pairs = list(zip(mine, theirs, strict=True))
        if all(
            a == 1 or b == 1 or sizes.never_one(a) or (a is not None and a == b) for a, b in pairs
        ):
            axes = [axis for axis, (a, b) in enumerate(pairs) if a == 1 and b != 1]
            made[at] = of_numbers(pieces, integers.as_numbers(axes), node.outputs[at])
        else:
            made[at].reduces_to = mine
    return made


def sum_over_no_axis(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    return [x[0]] if x[1].numbers is not None and not x[1].numbers.size else None
