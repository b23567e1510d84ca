"""Rules for ops that move elements about: transposing, joining, slicing, tiling and gathering."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from spark_tf_runner._partition import sizes
from spark_tf_runner._partition.graphs.graph import Node
from spark_tf_runner._partition.rules.signatures import (
    Label,
    Signature,
    axes_in,
    each_axis,
    from_the_right,
    rule,
)
from spark_tf_runner._partition.sizes import LooseShape, Size
from spark_tf_runner._partition.values import NoRuleError, Value

_Item = TypeVar("_Item")


def _inserted(items: Sequence[_Item], axis: int, item: _Item) -> tuple[_Item, ...]:
    axis %= len(items) + 1
    return (*items[:axis], item, *items[axis:])


def _replaced(shape: LooseShape, axis: int, length: Size | None) -> LooseShape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _total(lengths: Sequence[Size | None]) -> Size | None:
    known = [each for each in lengths if each is not None]
    return sum(known) if len(known) == len(lengths) else None


@rule("Transpose")
def _transpose(node: Node, x: Sequence[Value]) -> Signature:
    return Signature([each_axis(x[0])], [axes_in(x[1], x[0].rank)])


@rule("ExpandDims OneHot Pack")
def _new_axis(node: Node, x: Sequence[Value]) -> Signature:
    labels, axis = each_axis(x[0]), node.number("axis")
    length: Size | None = len(x)
    if node.op == "ExpandDims":
        axis, length = x[1].constants()[0], 1
    elif node.op == "OneHot":
        length = None if x[1].numbers is None else x[1].sizes()[0]
    inputs = [labels] * (len(x) if node.op == "Pack" else 1)
    loose: LooseShape = x[0].axes
    return Signature(
        inputs, [_inserted(labels, axis, None)], shapes=[_inserted(loose, axis, length)]
    )


@rule("Squeeze Unpack")
def _fewer_axes(node: Node, x: Sequence[Value]) -> Signature:
    named = [node.number("axis")] if node.op == "Unpack" else node.attributes["squeeze_dims"].list.i
    if not named:  # All axes of length 1 go, and a replica may have just one row.
        if not all(n == 1 or sizes.least(n) > 1 for n in x[0].axes) or x[0].whole is None:
            raise NoRuleError
        shape = tuple(n for n in x[0].axes if n != 1)
        return Signature([], [[None] * len(shape)], shapes=[shape])
    gone = [each % x[0].rank for each in named]
    kept = [at for at in range(x[0].rank) if at not in gone]
    return Signature([each_axis(x[0])], [kept] * len(node.outputs), fixed=gone)


@rule("ConcatV2")
def _concatenate(node: Node, x: Sequence[Value]) -> Signature:
    labels, (axis,) = each_axis(x[0]), axes_in(x[-1], x[0].rank)
    if any(each.rank != len(labels) for each in x[:-1]):
        raise NoRuleError
    inputs = [labels] * (len(x) - 1)
    common = Signature(inputs, [labels]).output_shape(x, 0)
    shape = _replaced(common, axis, _total([each.axes[axis] for each in x[:-1]]))
    return Signature(inputs, [labels], shapes=[shape], resized=[axis])


@rule("Split")
def _split_evenly(node: Node, x: Sequence[Value]) -> Signature:
    labels, (axis,), count = each_axis(x[1]), axes_in(x[0], x[1].rank), len(node.outputs)
    shape = _replaced(x[1].axes, axis, sizes.quotient(x[1].axes[axis], count))
    return Signature([(), labels], [labels] * count, shapes=[shape] * count, resized=[axis])


@rule("SplitV")
def _split(node: Node, x: Sequence[Value]) -> Signature:
    labels, (axis,), given = each_axis(x[0]), axes_in(x[2], x[0].rank), x[1].sizes()
    rest = _total([x[0].axes[axis], *(None if n is None else -n for n in given if n != -1)])
    lengths = tuple(rest if n == -1 else n if sizes.least(n) >= 0 else None for n in given)
    return Signature(
        [labels],
        [labels] * len(lengths),
        shapes=[_replaced(x[0].axes, axis, each) for each in lengths],
        operands={1: (lengths, [axis] * len(lengths))},
        resized=[axis],
    )


@rule("MirrorPad Pad PadV2")
def _pad(node: Node, x: Sequence[Value]) -> Signature:
    if x[1].numbers is None:
        raise NoRuleError
    labels, pairs = each_axis(x[0]), x[1].numbers.tolist()
    padded = [at for at, pair in enumerate(pairs) if pair != [0, 0]]
    shape = tuple(_total([n, *pair]) for n, pair in zip(x[0].axes, pairs, strict=True))
    of_operand = [at if at in padded else None for at in labels for _ in range(2)]
    return Signature(
        [labels],
        [labels],
        fixed=padded if node.op == "MirrorPad" else (),
        shapes=[shape],
        operands={1: (x[1].sizes(), of_operand)},
        resized=padded,
    )


@rule("Slice")
def _slice(node: Node, x: Sequence[Value]) -> Signature:
    labels, begins = each_axis(x[0]), x[1].sizes()
    lengths = tuple(
        had - begin if n == -1 and begin is not None else n if sizes.least(n) >= 0 else None
        for had, begin, n in zip(x[0].axes, begins, x[2].sizes(), strict=True)
    )
    operands = {1: (begins, labels), 2: (lengths, labels)}
    return Signature([labels], [labels], shapes=[lengths], operands=operands, resized=labels)


def _offset(index: Size | None, length: Size) -> Size | None:
    """Return where an index of a slice points, as Python would have it, if that is sure."""
    if index is None:
        return None
    if sizes.least(-index) > 0:
        return _offset(index + length, length) if sizes.least(index + length) >= 0 else None
    if sizes.least(index) < 0:
        return None
    if sizes.least(length - index) >= 0:
        return index
    return length if sizes.least(index - length) >= 0 else None


@rule("StridedSlice StridedSliceGrad")
def _strided_slice(node: Node, x: Sequence[Value]) -> Signature:
    forward = node.op == "StridedSlice"
    shape: LooseShape = x[0].axes if forward else x[0].sizes()
    begins, ends, steps = list(x[1].sizes()), list(x[2].sizes()), x[3].sizes()

    def has(mask: str, at: int) -> bool:
        return bool(node.number(f"{mask}_mask") >> at & 1)

    cut: list[tuple[Label, Size | None]] = []  # The label and the length of each axis of the slice.
    fixed, resized, of_operands = list[Label](), list[Label](), [None] * len(steps)
    labelled: list[Label] = list(of_operands)
    axis = 0
    for at, step in enumerate(steps):
        if has("ellipsis", at):
            later = sum(not has("new_axis", each) for each in range(at + 1, len(steps)))
            cut += [(each, shape[each]) for each in range(axis, len(shape) - later)]
            axis = len(shape) - later
            continue
        if has("new_axis", at):
            cut.append((None, 1))
            continue
        if axis >= len(shape):
            raise NoRuleError
        had, is_whole = shape[axis], has("end", at) and (has("begin", at) or begins[at] == 0)
        if has("shrink_axis", at):
            fixed.append(axis)
        elif step == 1 and is_whole:
            cut.append((axis, had))
        else:
            begin = end = None
            if step == 1 and had is not None:
                begin = 0 if has("begin", at) else _offset(begins[at], had)
                end = had if has("end", at) else _offset(ends[at], had)
            if begin is None or end is None or sizes.least(end - begin) < 0:
                fixed.append(axis)
                cut.append((axis, had if step == -1 and has("begin", at) and is_whole else None))
            else:
                resized.append(axis)
                begins[at], ends[at], labelled[at] = begin, end, axis
                cut.append((axis, end - begin))
        axis += 1
    cut += [(each, shape[each]) for each in range(axis, len(shape))]
    whole, part = list(range(len(shape))), [label for label, _ in cut]
    operands = {1: (tuple(begins), labelled), 2: (tuple(ends), labelled)}
    if forward:
        shapes = [tuple(length for _, length in cut)]
        return Signature([whole], [part], fixed, shapes=shapes, operands=operands, resized=resized)
    return Signature(
        [(), (), (), (), part],
        [whole],
        fixed,
        shapes=[shape],
        operands={0: (shape, whole), **operands},
        resized=resized,
    )


@rule("BroadcastTo")
def _broadcast(node: Node, x: Sequence[Value]) -> Signature:
    shape = x[1].sizes()
    labels = list(range(len(shape)))
    return Signature(
        [from_the_right(x[0].axes, len(shape))],
        [labels],
        broadcasts=True,
        shapes=[shape],
        operands={1: (shape, labels)},
    )


@rule("Fill")
def _fill(node: Node, x: Sequence[Value]) -> Signature:
    shape = x[0].sizes()
    labels = list(range(len(shape)))
    return Signature([], [labels], shapes=[shape], operands={0: (shape, labels)})


@rule("Range")
def _range(node: Node, x: Sequence[Value]) -> Signature:
    if any(each.numbers is None for each in x):
        raise NoRuleError
    start, limit, step = (each.sizes()[0] for each in x)
    if start is None or limit is None or step != 1:
        raise NoRuleError
    return Signature([], [[None]], shapes=[(limit - start,)])


@rule("Tile")
def _tile(node: Node, x: Sequence[Value]) -> Signature:
    axes = list(enumerate(zip(x[0].axes, x[1].sizes(), strict=True)))
    return Signature(
        [from_the_right(x[0].axes, x[0].rank)],
        [each_axis(x[0])],
        shapes=[tuple(None if times is None else had * times for _, (had, times) in axes)],
        operands={1: (x[1].sizes(), [at if had == 1 else None for at, (had, _) in axes])},
        resized=[at for at, (had, times) in axes if had != 1 and times != 1],
    )


@rule("GatherV2 ResourceGather")
def _gather(node: Node, x: Sequence[Value]) -> Signature:
    shared = node.number("batch_dims")
    shared += x[1].rank * (shared < 0)
    indices = [*range(shared), *(f"index {at}" for at in range(shared, x[1].rank))]
    if node.op == "ResourceGather":
        if shared or (made := node.outputs[0].shape) is None:
            raise NoRuleError
        return Signature([(), indices], [[*indices, *[None] * (len(made) - len(indices))]])
    labels, (axis,) = each_axis(x[0]), axes_in(x[2], x[0].rank)
    output = [*labels[:axis], *indices[shared:], *labels[axis + 1 :]]
    return Signature([labels, indices], [output], fixed=[axis])


@rule("GatherNd")
def _gather_by_coordinates(node: Node, x: Sequence[Value]) -> Signature:
    if not x[1].rank or not isinstance(depth := x[1].axes[-1], int):
        raise NoRuleError
    labels, indices = each_axis(x[0]), [f"index {at}" for at in range(x[1].rank - 1)]
    return Signature([labels, [*indices, None]], [[*indices, *labels[depth:]]], labels[:depth])
