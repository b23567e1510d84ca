"""Going through a function's ops, and putting in an exchange whenever all that are left wait."""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import tensorflow as tf

from spark_tf_runner._partition import integers, joining, sizes, splitting
from spark_tf_runner._partition.early_sums import EarlySums
from spark_tf_runner._partition.graphs.graph import Function, Node, Tensor
from spark_tf_runner._partition.ops import (
    containers,
    control_flow,
    draws,
    moments,
    narrowing,
    shapes,
    sparse,
)
from spark_tf_runner._partition.pieces import Pieces, WaitError
from spark_tf_runner._partition.rules import signatures
from spark_tf_runner._partition.values import Combine, Value

# It returns the values of the op's outputs, or None to leave the op to its rule.
_Handler: TypeAlias = "Callable[[Pieces, Node, Sequence[Value]], list[Value] | None]"

# Applied to the terms of a sum, these give the terms of their result.
_LINEAR = frozenset(
    "AddN AddV2 ConcatV2 Pack Pad Reshape StridedSliceGrad Transpose".split()  # noqa: SIM905
)
_SMALL = 1 << 14  # A sum of so few elements joins any exchange, even if more terms are to come.
# These may give each rank another result. Every rank runs them, and rank 0's result counts.
_UNREPEATABLE = frozenset(
    """EagerPyFunc IteratorGetNext IteratorGetNextSync PyFunc Timestamp""".split()  # noqa: SIM905
)


def writes_summary(node: Node) -> bool:
    return node.op.startswith("Write") and node.op.endswith("Summary")


def _of_partial_sums(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    """Put off the exchange, so that a weight's gradients, or a loop's, travel as one."""
    terms = [each for each in x if each.dtype.is_floating]
    sums = [each for each in terms if each.is_plain_sum]
    if not sums or any(each.is_only_rows for each in x):
        return None
    if not pieces.in_loop and (
        len(sums) < len(terms) or node.op not in ("AddN", "AddV2", "Reshape")
    ):
        return None
    if node.op == "AddV2" and x[0].shape != x[1].shape:
        return None
    given = [pieces.as_sum(v) if v in terms else pieces.wholes([v]) * len(pieces.parts) for v in x]
    parts = pieces.each(
        lambda part: pieces.function.copy(node, [each[part] for each in given]).outputs[0]
    )
    signature = signatures.of(node, x)
    known = None if signature is None else signature.output_shape(x, 0)
    if node.op == "Reshape" and x[1].numbers is not None:
        known = shapes.new_shape(*x)
    shape = pieces.shape_of(parts[0], node.outputs[0].shape, known)
    return [splitting.partial(pieces, parts, shape, Combine.SUM)]


def _by_rank_0(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value]:
    made = splitting.on_wholes(pieces, node, x)
    if pieces.plan.team.exchange is None or node.flag(OWN):
        return made
    return [
        replace(value, whole=None, parts=[value.whole], combine=Combine.FIRST, from_rows=True)
        if value.whole is not None
        else value
        for value in made
    ]


def _summary(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value]:
    """Only the chief writes, but all ranks take part in making the values whole."""
    pieces.need(x)
    return [] if pieces.plan.team.first else splitting.on_wholes(pieces, node, x)


def _whole(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value]:
    """A value for ops that only some ranks have. Nothing that is made of it is split again."""
    (whole,) = pieces.wholes(x)
    return [Value(x[0].dtype, x[0].shape, whole, numbers=x[0].numbers, item=x[0].item)]


OWN = "_spark_tf_runner_own"  # It marks an op that other ranks may not have.
_HANDLERS: dict[str, _Handler] = {
    **containers.HANDLERS,
    **dict.fromkeys(_UNREPEATABLE, _by_rank_0),
    "AddN": containers.elementwise,
    "ZerosLike": containers.elementwise,
    "BroadcastGradientArgs": shapes.broadcast_axes,
    "Reshape": shapes.reshape,
    "Sum": shapes.sum_over_no_axis,
    "PieceMean": moments.piece_mean,
    "SparseTensorDenseMatMul": sparse.product,
    "Whole": _whole,
}


def _convert(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value]:
    numbers = integers.evaluate(node, x)
    if numbers is not None and all(n is not None for each in numbers for n in each.flat):
        return list(map(functools.partial(shapes.of_numbers, pieces), numbers, node.outputs))
    if node.bodies:
        rewrite_as = control_flow.loop if "cond" in node.bodies else control_flow.branch
        return rewrite_as(rewrite, pieces, node, x)
    if writes_summary(node):
        return _summary(pieces, node, x)
    made = _of_partial_sums(pieces, node, x) if node.op in _LINEAR else None
    if made is None and node.op in _HANDLERS:
        made = _HANDLERS[node.op](pieces, node, x)
    if made is None:
        made = splitting.apply(pieces, node, x)
    if draws.is_draw(node) and not node.flag(OWN):
        for value in made:
            value.from_rows |= value.dtype.is_floating
    for value, known in zip(made, numbers or (), strict=False):
        if value.whole is not None and any(each is not None for each in known.flat):
            value.numbers = known
    return made


def rewrite(pieces: Pieces, source: Function, inputs: Sequence[Value]) -> list[Value]:
    """Add the ops that stand for those of `source`, and return the values of its results."""
    return _Rewrite(pieces, source, inputs).run()


class _Rewrite:
    def __init__(self, pieces: Pieces, source: Function, inputs: Sequence[Value]) -> None:
        self._pieces, self._source = pieces, source
        self._values = dict(zip(source.parameters, inputs, strict=True))
        self._effects: dict[Node, list[Node]] = {}  # For each node that is done.
        self._variances = moments.variances(source)
        self._partials: list[Tensor] = []
        self._narrowing: set[Tensor] = set()  # Partial sums that are not exchanged themselves.
        self._users: dict[Tensor, list[Node]] = defaultdict(list)
        self._followers: dict[Node, list[int]] = defaultdict(list)
        self._blockers = []
        for at, node in enumerate(source.nodes):
            before = {each.node for each in node.inputs if each.node is not None}
            before.update(node.after)
            self._blockers.append(len(before))
            for each in before:
                self._followers[each].append(at)
            for tensor in node.inputs:
                self._users[tensor].append(node)
        self._ready = [at for at, count in enumerate(self._blockers) if not count]
        self._early = None
        if pieces.plan.team.overlap is not None and pieces.function.parent is None:
            self._early = EarlySums(pieces, pieces.plan.team.overlap, source, self._values)

    def run(self) -> list[Value]:
        nodes = self._source.nodes
        while self._ready:
            wanted: dict[Value, Node] = {}
            waiting = []
            while self._ready:
                at = heapq.heappop(self._ready)
                try:
                    if nodes[at] not in self._effects:
                        self._add(nodes[at])
                except WaitError as error:
                    wanted.update({each: wanted.get(each, nodes[at]) for each in error.values})
                    waiting.append(at)
            if wanted:
                self._make_whole(wanted)
            self._ready = sorted(waiting)
        while self._early is not None and self._early.finish_earliest():
            pass
        return [self._values[each] for each in self._source.results]

    def _make_whole(self, wanted: dict[Value, Node]) -> None:
        """Do so for all of these values, or for those with which the step can go on first."""
        if (early := self._early) is not None:
            early.begin_collected()
            others = {value: node for value, node in wanted.items() if not early.holds(value)}
            if not others and early.finish_earliest():
                return
            wanted = others or wanted
        joining.join(self._pieces, {**self._wanted_later(), **wanted})

    def _wanted_later(self) -> dict[Value, Node]:
        """Return the partial results that would otherwise need an exchange of their own."""
        found = {}
        self._partials = [each for each in self._partials if self._values[each].is_only_partial]
        for tensor in self._partials:
            value = self._values[tensor]
            is_small = not self._pieces.in_loop and sizes.elements(value.shape) <= _SMALL
            for user in self._users[tensor]:
                if user not in self._effects and (is_small or user.op not in _LINEAR):
                    found[value] = user
            if not self._pieces.in_loop and tensor in self._source.results and tensor.node:
                found[value] = tensor.node
        return found

    def _add(self, node: Node) -> None:
        function, x = self._pieces.function, [self._values[each] for each in node.inputs]
        function.scope, first = node.name, len(function.nodes)
        if node in self._variances and (both := moments.mean_and_variance(self._pieces, x)):
            self._note(node, [both[0]], [])
            self._note(self._variances[node], [both[1]], [])
            return
        is_put_off = not self._narrowing.isdisjoint(node.inputs)
        made = narrowing.on_terms(self._pieces, node, x) if is_put_off else None
        made, effects = made or _convert(self._pieces, node, x), []
        if node.has_state:
            before = [each for earlier in node.after for each in self._effects[earlier]]
            effects = [each for each in function.nodes[first:] if each.has_state]
            for each in effects:
                each.after += before
            effects = effects or before
        self._note(node, made, effects)

    def _note(self, node: Node, made: Sequence[Value], effects: list[Node]) -> None:
        self._effects[node] = effects
        for tensor, value in zip(node.outputs, made, strict=True):
            self._values[tensor] = value
            is_gradient = value.is_plain_sum and not (value.from_rows or self._pieces.in_loop)
            if is_gradient and narrowing.narrows(tensor, self._users, self._source.results):
                self._narrowing.add(tensor)
            elif (
                is_gradient
                and self._early
                and self._early.offer(tensor, value, self._users[tensor])
            ):
                continue
            elif value.is_only_partial and tensor.dtype != tf.variant:
                self._partials.append(tensor)
        for at in self._followers[node]:
            self._blockers[at] -= 1
            if not self._blockers[at]:
                heapq.heappush(self._ready, at)
