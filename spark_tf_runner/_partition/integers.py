"""Working out the step's shapes and indices while it is rewritten.

A step computes the operand of a reshape or a slice from other tensors' shapes. Following those
computations shows which element is the batch size, and so must become a replica's own.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from spark_tf_runner._partition import sizes
from spark_tf_runner._partition.graphs.graph import Node
from spark_tf_runner._partition.sizes import Size
from spark_tf_runner._partition.values import NoRuleError, Numbers, Value

_MOST_ELEMENTS = 64
_Evaluate: TypeAlias = Callable[[Node, Sequence[Value]], Sequence[object]]
_Pairwise: TypeAlias = Callable[[Size, Size], "Size | None"]
_EVALUATORS: dict[str, _Evaluate] = {}


def as_numbers(elements: object) -> Numbers:
    return np.array(elements, object)


def evaluate(node: Node, x: Sequence[Value]) -> list[Numbers] | None:
    """Return the elements of the node's outputs, if they are few integers and any is known."""
    evaluator = _EVALUATORS.get(node.op)
    if evaluator is None or node.outputs[0].dtype not in (tf.int32, tf.int64):
        return None
    try:
        found = list(map(as_numbers, evaluator(node, x)))
    except (NoRuleError, IndexError, ValueError):  # TensorFlow reports a bad index when it runs.
        return None
    return found if all(each.size <= _MOST_ELEMENTS for each in found) else None


def _evaluates(*ops: str) -> Callable[[_Evaluate], _Evaluate]:
    def register(evaluator: _Evaluate) -> _Evaluate:
        _EVALUATORS.update(dict.fromkeys(ops, evaluator))
        return evaluator

    return register


def _array(value: Value) -> Numbers:
    if value.numbers is not None:
        return value.numbers
    known = [each for each in value.axes if isinstance(each, int)]
    if len(known) < value.rank or np.prod(known) > _MOST_ELEMENTS:
        raise NoRuleError
    return np.full(known, None, object)


def _smaller(a: Size, b: Size) -> Size | None:
    return a if sizes.least(b - a) >= 0 else b if sizes.least(a - b) >= 0 else None


def _larger(a: Size, b: Size) -> Size | None:
    return None if (smaller := _smaller(a, b)) is None else a + b - smaller


def _floor_quotient(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else None
    return sizes.quotient(a, b) if sizes.least(b) > 0 else None


def _remainder(a: Size, b: Size) -> Size | None:
    return None if (times := _floor_quotient(a, b)) is None else a - times * b


def _if_known(combine: _Pairwise) -> Callable[[Size | None, Size | None], Size | None]:
    return lambda a, b: None if a is None or b is None else combine(a, b)


_PAIRWISE: dict[str, _Pairwise] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": _floor_quotient,
    "FloorMod": _remainder,
    "Maximum": _larger,
    "Minimum": _smaller,
}


@_evaluates(*_PAIRWISE)
def _pairwise(node: Node, x: Sequence[Value]) -> list[object]:
    return [np.frompyfunc(_if_known(_PAIRWISE[node.op]), 2, 1)(_array(x[0]), _array(x[1]))]


@_evaluates("Neg")
def _negative(node: Node, x: Sequence[Value]) -> list[object]:
    return [np.frompyfunc(_if_known(operator.mul), 2, 1)(_array(x[0]), -1)]


@_evaluates("Const")
def _constant(node: Node, x: Sequence[Value]) -> list[object]:
    content = node.attributes["value"].tensor
    if np.prod([each.size for each in content.tensor_shape.dim]) > _MOST_ELEMENTS:
        raise NoRuleError
    return [tf.make_ndarray(content).astype(object)]


@_evaluates("Shape", "ShapeN")
def _shapes(node: Node, x: Sequence[Value]) -> list[object]:
    return [each.axes for each in x]


@_evaluates("Size", "Rank")
def _count(node: Node, x: Sequence[Value]) -> list[object]:
    return [sizes.product(x[0].axes) if node.op == "Size" else x[0].rank]


@_evaluates("Cast")
def _cast(node: Node, x: Sequence[Value]) -> list[object]:
    if x[0].numbers is None or any(abs(sizes.estimate(n)) >> 31 for n in x[0].numbers.flat):
        raise NoRuleError
    return [x[0].numbers]


@_evaluates("Pack")
def _pack(node: Node, x: Sequence[Value]) -> list[object]:
    return [np.stack(list(map(_array, x)), node.number("axis"))]


@_evaluates("Unpack")
def _unpack(node: Node, x: Sequence[Value]) -> list[object]:
    return list(np.moveaxis(_array(x[0]), node.number("axis"), 0))


@_evaluates("ConcatV2")
def _concatenate(node: Node, x: Sequence[Value]) -> list[object]:
    return [np.concatenate(list(map(_array, x[:-1])), x[-1].constants()[0])]


@_evaluates("ConcatOffset")
def _offsets(node: Node, x: Sequence[Value]) -> list[object]:
    axis, shapes = x[0].constants()[0], list(map(_array, x[1:]))
    offsets = [np.zeros_like(each) for each in shapes]
    for at in range(1, len(shapes)):
        offsets[at][axis] = _if_known(operator.add)(offsets[at - 1][axis], shapes[at - 1][axis])
    return list(offsets)


@_evaluates("Reshape")
def _reshape(node: Node, x: Sequence[Value]) -> list[object]:
    return [_array(x[0]).reshape(x[1].constants())]


@_evaluates("Transpose")
def _transpose(node: Node, x: Sequence[Value]) -> list[object]:
    return [_array(x[0]).transpose(x[1].constants())]


@_evaluates("ExpandDims")
def _expand(node: Node, x: Sequence[Value]) -> list[object]:
    return [np.expand_dims(_array(x[0]), x[1].constants()[0])]


@_evaluates("Squeeze")
def _squeeze(node: Node, x: Sequence[Value]) -> list[object]:
    return [np.squeeze(_array(x[0]), tuple(node.attributes["squeeze_dims"].list.i) or None)]


@_evaluates("Fill")
def _fill(node: Node, x: Sequence[Value]) -> list[object]:
    if np.prod(x[0].constants()) > _MOST_ELEMENTS:
        raise NoRuleError
    return [np.full(x[0].constants(), _array(x[1]).item(), object)]


@_evaluates("Range")
def _range(node: Node, x: Sequence[Value]) -> list[object]:
    return [list(range(*(each.constants()[0] for each in x))[: _MOST_ELEMENTS + 1])]


@_evaluates("GatherV2")
def _gather(node: Node, x: Sequence[Value]) -> list[object]:
    if node.number("batch_dims") or min(x[1].constants(), default=0) < 0:
        raise NoRuleError
    return [np.take(_array(x[0]), _array(x[1]).astype(int), x[2].constants()[0])]


@_evaluates("Prod", "Sum")
def _reduce(node: Node, x: Sequence[Value]) -> list[object]:
    if x[0].rank != 1 or len(x[1].constants()) != 1:
        raise NoRuleError
    combine = _if_known(operator.mul if node.op == "Prod" else operator.add)
    total: Size | None = int(node.op == "Prod")
    for each in _array(x[0]):
        total = combine(total, each)
    return [[total] if node.flag("keep_dims") else total]


@_evaluates("InvertPermutation")
def _invert(node: Node, x: Sequence[Value]) -> list[object]:
    return [np.argsort(x[0].constants()).tolist()]


@_evaluates("DynamicStitch")
def _stitch(node: Node, x: Sequence[Value]) -> list[object]:
    placed: dict[int, object] = {}
    for indices, data in zip(x[: len(x) // 2], x[len(x) // 2 :], strict=True):
        placed.update(zip(indices.constants(), _array(data).flat, strict=True))
        if indices.rank != data.rank:
            raise NoRuleError
    return [[placed.get(at) for at in range(max(placed) + 1)]]


@_evaluates("Slice")
def _slice(node: Node, x: Sequence[Value]) -> list[object]:
    spans = zip(x[1].constants(), x[2].constants(), strict=True)
    return [_array(x[0])[tuple(slice(at, None if n < 0 else at + n) for at, n in spans)]]


@_evaluates("StridedSlice")
def _strided_slice(node: Node, x: Sequence[Value]) -> list[object]:
    def index(at: int, begin: int, end: int, step: int) -> int | slice | EllipsisType | None:
        def has(mask: str) -> bool:
            return bool(node.number(f"{mask}_mask") >> at & 1)

        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        if has("shrink_axis"):
            return begin
        return slice(None if has("begin") else begin, None if has("end") else end, step)

    spans = zip(*(each.constants() for each in x[1:]), strict=True)
    indices = tuple(index(at, *span) for at, span in enumerate(spans))
    return [_array(x[0])[indices]]
