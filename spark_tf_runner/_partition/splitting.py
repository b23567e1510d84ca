"""Applying a rule: running one op on each replica's rows, or else on whole values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import tensorflow as tf

from spark_tf_runner._partition import sizes
from spark_tf_runner._partition.graphs.graph import Node, Tensor
from spark_tf_runner._partition.pieces import Pieces
from spark_tf_runner._partition.rules import signatures
from spark_tf_runner._partition.rules.arithmetic_rules import HEAVY
from spark_tf_runner._partition.rules.signatures import Label, Signature
from spark_tf_runner._partition.sizes import LooseShape, Size, Unknown
from spark_tf_runner._partition.values import Combine, Layout, Value

# For ops that no signature describes: makes just the replicas' rows of a whole value, or None.
Remake: TypeAlias = "Callable[[Pieces, Node, Sequence[Value], Value, Layout], list[Tensor] | None]"
REMAKES: dict[str, Remake] = {}

_MOST_BATCHES_JOINED = 4
_LONGEST_CHAIN = 40  # It keeps `rows_of` within Python's limit on recursion.
# Given no rows, kernels with these words in their names fail or give another shape, and some of
# oneDNN's crash. So an idle replica gives them a row of zeros, which adds nothing to a gradient.
_FAILS_WITHOUT_ROWS = ("Conv", "Fused", "Image", "LRN", "Mirror", "Pool", "Resize", "Translate")
# Ops that only move elements, and so count for no arithmetic.
_FREE = frozenset("Const ExpandDims ReadVariableOp Reshape Shape Squeeze".split())  # noqa: SIM905


def apply(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value]:
    """Add the ops that stand for this one, or raise `WaitError`."""
    may_split = any(each.is_only_rows for each in x) or (
        node.op in HEAVY and pieces.plan.splits and any(each.from_rows for each in x)
    )
    is_static = all(each.shape is not None and None not in each.shape for each in node.outputs)
    needs_rule = may_split or not is_static or node.op in HEAVY
    signature = signatures.of(node, x) if needs_rule else None
    if signature is not None and may_split:
        for label, layout in _choices(pieces, node, x, signature):
            if (made := _split(pieces, node, x, signature, label, layout)) is not None:
                return made
    return on_wholes(pieces, node, x, signature)


def on_wholes(
    pieces: Pieces, node: Node, x: Sequence[Value], signature: Signature | None = None
) -> list[Value]:
    made = pieces.function.copy(node, pieces.wholes(x))
    from_rows, values = any(each.from_rows for each in x), []
    for at, (traced, tensor) in enumerate(zip(node.outputs, made.outputs, strict=True)):
        known = None if signature is None else signature.output_shape(x, at)
        shape = pieces.shape_of(tensor, traced.shape, known)
        origin = None if node.has_state else (node, x, at)
        values.append(Value(tensor.dtype, shape, tensor, from_rows=from_rows, origin=origin))
    made.work = _work(node, x, values, signature)
    if from_rows:
        pieces.plan.on_all_rows.add(made)
    return values


def _work(
    node: Node, x: Sequence[Value], made: Sequence[Value], signature: Signature | None
) -> int:
    """Return an estimate of the op's arithmetic in one process."""
    if node.op in _FREE:
        return 0
    counts = [sizes.elements(each.shape) for each in (*x, *made)]
    if node.op.startswith("Gather") or node.op not in HEAVY or signature is None:
        return counts[-1] if node.op.startswith("Gather") else max(counts, default=0)
    if "Conv" not in node.op:
        labels = {label for each in signature.inputs for label in each if label is not None}
        return 2 * math.prod(sizes.estimate(signature.lengths(x, each)[0]) for each in labels)
    # Each element of the convolution's output is made from one column of the kernel.
    kernel = (made[0] if "Filter" in node.op else x[1]).shape or ()
    column = kernel[:2] if node.op.startswith("Depthwise") else kernel[:-1]
    return 2 * sizes.elements(column) * counts[2 if "Backprop" in node.op else -1]


def _choices(
    pieces: Pieces, node: Node, x: Sequence[Value], signature: Signature
) -> Iterator[tuple[Label, Layout]]:
    """Yield the labels that might be split, with the one that saves the most traffic first."""
    labelled = [(v, labels) for v, labels in zip(x, signature.inputs, strict=False) if labels]
    labelled.sort(key=lambda pair: -sizes.elements(pair[0].shape))
    for value, labels in labelled:
        if value.is_only_rows and value.layout is not None:
            yield labels[value.layout.axis], value.layout
    if node.op not in HEAVY or not pieces.plan.splits:
        return
    for value, labels in labelled:
        for layout in value.cuts:
            yield labels[layout.axis], layout
    for value, labels in labelled:
        if value.from_rows and (found := layout_for(pieces, value.axes[0])) is not None:
            yield labels[0], found


def layout_for(pieces: Pieces, length: Size) -> Layout | None:
    """Return a way to split a first axis of this length, which is the batch's if it can be."""
    if length in pieces.plan.divisions:
        return Layout(pieces.plan.divisions[length])
    for total, division in pieces.plan.divisions.items():
        if times := sizes.quotient(length, total):
            is_few = isinstance(times, int) and times <= _MOST_BATCHES_JOINED
            return Layout(division, outer=times) if is_few else Layout(division, inner=times)
    if isinstance(length, int) and length < pieces.plan.team.size:
        return None
    return Layout(pieces.even_division(length))


def _layouts(
    x: Sequence[Value], signature: Signature, label: Label, lead: Layout
) -> tuple[list[Layout | None], list[Layout | None]] | None:
    """Return how each input and output is split along the label, or None if they cannot be."""
    if not signature.can_split(label):
        return None
    inputs: list[tuple[Sequence[Label], LooseShape]] = [
        (labels, value.axes if labels else ())
        for value, labels in zip(x, signature.inputs, strict=False)
    ]
    outputs = [(each, signature.output_shape(x, at)) for at, each in enumerate(signature.outputs)]
    batch, found = lead.division.total * lead.inner, list[Layout | None]()
    for labels, shape in (*inputs, *outputs):
        if label not in labels:
            found.append(None)
            continue
        axis = list(labels).index(label)
        if label in signature.resized:
            if (times := sizes.quotient(shape[axis], batch)) is None:
                return None
            found.append(replace(lead, axis=axis, outer=times))
        elif shape[axis] == lead.length or sizes.never_one(lead.length) or not signature.broadcasts:
            found.append(lead.on(axis))
        else:
            return None  # The split axis may turn out to be the one that is repeated.
    for elements, of_operand in signature.operands.values() if label in signature.resized else ():
        offsets = [n for n, each in zip(elements, of_operand, strict=True) if each == label]
        if any(sizes.quotient(each, batch) is None for each in offsets):
            return None
    return found[: len(inputs)] + [None] * (len(x) - len(inputs)), found[len(inputs) :]


def has_rows(value: Value, layout: Layout) -> bool:
    """Return whether its parts are those of the layout, given that its axis is as long."""
    own = value.layout
    if own is None or own == layout:
        return own is not None
    return (
        (own.division, own.axis) == (layout.division, layout.axis)
        and (own.outer == layout.outer or own.inner == layout.inner)
        and sizes.never_one(own.length)
    )


def _split(
    pieces: Pieces,
    node: Node,
    x: Sequence[Value],
    signature: Signature,
    label: Label,
    lead: Layout,
    depth: int = 0,
) -> list[Value] | None:
    if (found := _layouts(x, signature, label, lead)) is None:
        return None
    function, (inputs, outputs) = pieces.function, found
    pairs = list(zip(x, inputs, strict=True))
    pieces.need(v for v, layout in pairs if layout is None or not has_rows(v, layout))
    given = [
        pieces.wholes([value]) * len(pieces.parts)
        if layout is None
        else rows_of(pieces, value, layout, may_repeat=signature.broadcasts, depth=depth)
        for value, layout in pairs
    ]

    def own_operand(at: int, part: int, filled: Size) -> Tensor:
        elements, labels = signature.operands[at]

        def own(length: Size | None) -> Size:
            if label not in signature.resized:
                return filled
            return (sizes.quotient(length, lead.division.total) or 0) * lead.division.counts[part]

        mine = tuple(own(n) if of == label else n for n, of in zip(elements, labels, strict=True))
        flat = pieces.vector(mine, x[at].dtype, given[at][part])
        return flat if x[at].rank == 1 else pieces.reshape(flat, x[at].axes)

    def run(part: int) -> list[Tensor]:
        own, length = [each[part] for each in given], lead.own_length(part)
        filler: Size = 0
        if lead.division.may_be_empty and any(each in node.op for each in _FAILS_WITHOUT_ROWS):
            lacking = function.op("Relu", pieces.size(1 - length))
            filler = Unknown(lacking, None, 0).as_size()
            for at, layout in enumerate(inputs):
                if layout is not None:
                    own[at] = _padded(pieces, own[at], x[at].rank, layout.axis, filler)
        for at, (_, labels) in signature.operands.items():
            own[at] = own_operand(at, part, length + filler) if label in labels else own[at]
        if node.op == "Mean" and outputs[0] is None:
            made.append(_share_of_mean(pieces, node, x, own, signature))
        else:
            made.append(function.copy(node, own))
        if filler == 0:
            return made[-1].outputs
        real = function.op("Range", *map(pieces.size, (0, length, 1)))
        return [
            each
            if layout is None
            else function.op("GatherV2", each, real, pieces.size(layout.axis))
            for each, layout in zip(made[-1].outputs, outputs, strict=True)
        ]

    made: list[Node] = []
    results, values = pieces.each(run), []
    for at, (traced, layout) in enumerate(zip(node.outputs, outputs, strict=True)):
        parts, known = [each[at] for each in results], signature.output_shape(x, at)
        if layout is not None:
            known = (*known[: layout.axis], layout.length, *known[layout.axis + 1 :])
            shape = pieces.shape_of(parts[0], traced.shape, known)
            values.append(Value(traced.dtype, shape, None, parts, layout, from_rows=True))
        elif signature.combine is Combine.FIRST:  # It does not depend on the rows.
            values.append(Value(traced.dtype, pieces.shape_of(parts[0], traced.shape), parts[0]))
        else:
            is_known = node.op != "FusedBatchNormGradV3" or traced.shape is not None
            shape = pieces.shape_of(parts[0], traced.shape, known if is_known else None)
            values.append(partial(pieces, parts, shape, signature.combine))
    work = _work(node, x, values, signature) // pieces.plan.team.size
    for each in made:
        each.work = work
    return values


def _padded(pieces: Pieces, tensor: Tensor, rank: int, axis: int, filler: Size) -> Tensor:
    amounts = tuple(filler if at == 2 * axis + 1 else 0 for at in range(2 * rank))
    return pieces.function.op("Pad", tensor, pieces.reshape(pieces.vector(amounts), (rank, 2)))


def partial(
    pieces: Pieces, parts: Sequence[Tensor], shape: tuple[Size, ...] | None, combine: Combine
) -> Value:
    """A sum over rows may have rows itself, as when rows are compared with each other."""
    plan, first = pieces.plan, shape[0] if shape else None
    is_gradient = tuple(sorted(map(sizes.estimate, shape or ()))) in plan.weight_shapes
    from_rows = not is_gradient and any(sizes.quotient(first, total) for total in plan.divisions)
    return Value(parts[0].dtype, shape, parts=parts, combine=combine, from_rows=from_rows)


def _share_of_mean(
    pieces: Pieces, node: Node, x: Sequence[Value], own: list[Tensor], signature: Signature
) -> Node:
    """The sum of a replica's rows, divided by the number of all. Half precision would overflow."""
    function, dtype = pieces.function, x[0].dtype
    wide = tf.float64 if dtype == tf.float64 else tf.float32
    total = function.op(
        "Sum", function.cast(own[0], wide), own[1], keep_dims=node.flag("keep_dims")
    )
    count = sizes.product(n for at, n in enumerate(x[0].axes) if at not in signature.outputs[0])
    divisor = function.cast(pieces.size(count, tf.int64), wide)
    share = function.cast(function.op("RealDiv", total, divisor), dtype)
    assert share.node is not None
    return share.node


def rows_of(
    pieces: Pieces, value: Value, layout: Layout, *, may_repeat: bool = False, depth: int = 0
) -> Sequence[Tensor]:
    """Return each replica's rows of a value.

    Those of a whole value are made from its own inputs where that can be done. The whole is then
    often not needed, and is dropped.
    """
    if has_rows(value, layout):
        return value.parts
    if layout not in value.cuts:
        (whole,), axis, shape = pieces.wholes([value]), layout.axis, value.axes
        if may_repeat and shape[axis] != layout.length and not sizes.never_one(shape[axis]):
            shape = (*shape[:axis], layout.length, *shape[axis + 1 :])
            whole = pieces.function.op("BroadcastTo", whole, pieces.vector(shape))
            return pieces.cut(whole, shape, layout)
        remade = _remade(pieces, value, layout, depth + 1) if depth < _LONGEST_CHAIN else None
        value.cuts[layout] = remade or pieces.cut(whole, shape, layout)
    return value.cuts[layout]


def _remade(pieces: Pieces, value: Value, layout: Layout, depth: int) -> Sequence[Tensor] | None:
    if value.origin is None:
        return None
    node, x, output = value.origin
    scope, pieces.function.scope = pieces.function.scope, node.name
    try:
        if node.op in REMAKES:
            return REMAKES[node.op](pieces, node, x, value, layout)
        if (signature := signatures.of(node, x)) is None:
            return None
        if len(signature.outputs[output]) != value.rank:
            return None
        label = signature.outputs[output][layout.axis]
        if label in signature.resized and value.axes[layout.axis] != layout.length:
            return None
        made = _split(pieces, node, x, signature, label, layout, depth)
        return None if made is None else made[output].parts
    finally:
        pieces.function.scope = scope
