"""Loops and branches. Their conditions are whole, so all ranks take the same way through them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

import tensorflow as tf

from spark_tf_runner._partition import joining, sizes, splitting
from spark_tf_runner._partition.graphs.graph import Function, Node, Tensor, attribute
from spark_tf_runner._partition.ops import containers, shapes
from spark_tf_runner._partition.pieces import Pieces, WaitError
from spark_tf_runner._partition.sizes import LooseShape
from spark_tf_runner._partition.values import Combine, Item, Layout, Value

Rewrite: TypeAlias = Callable[[Pieces, Function, Sequence[Value]], list[Value]]
_Made = TypeVar("_Made")


@dataclass(frozen=True)
class _Form:
    """How a value crosses the edge of a loop or a branch, whichever way was taken to it.

    Attributes:
        stays_whole: It has been found that its rows cannot cross.
    """

    dtype: tf.DType
    shape: LooseShape | None
    item: Item | None
    from_rows: bool
    layout: Layout | None = None
    is_sum: bool = False
    stays_whole: bool = False

    @classmethod
    def of(cls, value: Value, outside: Function) -> _Form:
        def visible(shape: LooseShape | None) -> LooseShape | None:
            return shape and tuple(n if sizes.is_known_in(n, outside) else None for n in shape)

        item, layout = value.item, value.layout if value.is_only_rows else None
        if item is not None:
            length = item.length if sizes.is_known_in(item.length, outside) else None
            item = replace(
                item, shape=visible(item.shape), numbers=visible(item.numbers), length=length
            )
        if layout is not None and not sizes.is_known_in(layout.length, outside):
            layout = None
        shape = visible(value.shape)
        return cls(value.dtype, shape, item, value.from_rows, layout, value.is_plain_sum)

    def takes_rows(self, layout: Layout) -> bool:
        if self.item is None:
            return self.dtype != tf.variant and containers.fits(self.shape, layout)
        return self.layout == layout or containers.can_be_cut(self.item, layout)

    def with_other(self, other: _Form, *, sums: bool) -> _Form:
        """Return a form that both can take. Repeating that in a loop comes to an end."""
        item = self.item and other.item and containers.merged(self.item, other.item)
        shape, layout = containers.in_common(self.shape, other.shape), self.layout or other.layout
        if self.item and item and item.is_blank:
            item = replace(item, shape=containers.in_common(self.item.shape, item.shape))
        stays_whole = self.stays_whole or (
            layout is not None and not (self.takes_rows(layout) and other.takes_rows(layout))
        )
        is_sum = sums and (self.is_sum or other.is_sum) and layout is None
        is_sum = is_sum and shape is not None and None not in shape
        from_rows = self.from_rows or other.from_rows
        layout = None if stays_whole else layout
        return _Form(self.dtype, shape, item, from_rows, layout, is_sum, stays_whole)

    def flat(self, pieces: Pieces, value: Value) -> Sequence[Tensor]:
        if self.layout is not None:
            return containers.rows_of(pieces, value, self.layout)
        return pieces.as_sum(value) if self.is_sum else pieces.wholes([value])

    def value(self, pieces: Pieces, tensors: Iterator[Tensor], traced: Tensor) -> Value:
        is_whole = self.layout is None and not self.is_sum
        own = [next(tensors) for _ in range(1 if is_whole else len(pieces.parts))]
        shape = pieces.shape_of(own[0], traced.shape, self.shape)
        if self.is_sum:
            return splitting.partial(pieces, own, shape, Combine.SUM)
        whole, parts = (own[0], []) if is_whole else (None, own)
        return Value(
            self.dtype, shape, whole, parts, self.layout, from_rows=self.from_rows, item=self.item
        )


def at_once(pieces: Pieces, asker: Node, make: Callable[[], _Made]) -> _Made:
    """Call `make`, after the exchanges that it needs."""
    while True:
        try:
            return make()
        except WaitError as waiting:
            joining.join(pieces, dict.fromkeys(waiting.values, asker))


def _flat(pieces: Pieces, forms: Sequence[_Form], values: Sequence[Value]) -> list[Tensor]:
    pairs = list(zip(forms, values, strict=True))
    pieces.need(value for form, value in pairs if form.layout is None and not form.is_sum)
    return [tensor for form, value in pairs for tensor in form.flat(pieces, value)]


def _finish(inner: Pieces, node: Node, forms: Sequence[_Form], values: Sequence[Value]) -> None:
    made = at_once(inner, node, lambda: _flat(inner, forms, values))
    inner.function.results = list(map(inner.function.local, made))
    inner.function.prune()


def _add(pieces: Pieces, node: Node, inputs: list[Tensor], bodies: dict[str, list[Pieces]]) -> Node:
    """Add the loop or branch. What any of its functions has captured, all of them take."""
    inners, is_loop = [each for some in bodies.values() for each in some], "cond" in bodies
    functions = [each.function for each in inners]
    captured = list(dict.fromkeys(tensor for each in functions for tensor in each.captures))
    for function in functions:
        function.parameters += map(function.local, captured)
    body = functions[-1]
    if is_loop:
        body.results += map(body.local, captured)
    talks = any(each.last_exchange is not None for each in inners)
    taken, returned = (tuple(x.dtype for x in each) for each in (body.parameters, body.results))
    types = {"T": taken} if is_loop else {"Tin": taken, "Tout": returned}
    attributes = {**node.attributes, **{key: attribute(each) for key, each in types.items()}}
    attributes["output_shapes"] = attribute(())
    attributes.pop("_num_original_outputs", None)
    if is_loop and talks:  # Turns that overlapped could reach their exchanges in any order.
        attributes["parallel_iterations"] = attribute(1)
    has_state = any(each.has_state for function in functions for each in function.nodes)
    op = "Stateless" * (not has_state) + node.op.removeprefix("Stateless")
    pieces.function.scope = node.name
    made = pieces.function.add(op, [*inputs, *captured], attributes, returned)
    made.bodies = {key: [each.function for each in some] for key, some in bodies.items()}
    if talks:
        joining.in_turn(pieces, made)
    return made


def _passed_in(inner: Pieces, value: Value, traced: Tensor) -> Value:
    if value.numbers is not None and None not in value.sizes():
        return shapes.of_numbers(inner, value.numbers, traced)
    return value.for_inner_function()


def loop(rewrite: Rewrite, pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value]:
    """The body is rewritten until the forms that it gives are those that it was given."""
    (cond,), (body,), outside = node.bodies["cond"], node.bodies["body"], pieces.function
    pieces.need(each for each in x if each.is_only_partial)
    moving = [at for at, each in enumerate(body.parameters) if body.results[at] is not each]
    forms = [_Form.of(x[at], outside) for at in moving]

    def rewritten(function: Function) -> tuple[Pieces, list[Value]]:
        inner, given = pieces.inner(is_loop=True), {}
        for at, form in zip(moving, forms, strict=True):
            tensors = iter(lambda form=form: inner.function.parameter(form.dtype), None)  # type: ignore[misc]
            given[at] = form.value(inner, tensors, function.parameters[at])
        inputs = [
            given.get(at) or _passed_in(inner, value, node.inputs[at]) for at, value in enumerate(x)
        ]
        results = rewrite(inner, function, inputs)
        # Rows that every turn would gather are gathered once, before the loop.
        pieces.need(v for at, v in enumerate(x) if at not in given and inputs[at].whole is not None)
        return inner, results

    while True:
        turn, results = rewritten(body)
        results = [results[at] for at in moving]
        pairs = zip(forms, results, strict=True)
        wider = [form.with_other(_Form.of(value, outside), sums=True) for form, value in pairs]
        if wider == forms:
            break
        forms = wider
    inputs = _flat(pieces, forms, [x[at] for at in moving])
    _finish(turn, node, forms, results)
    test, verdict = rewritten(cond)
    _finish(test, node, [_Form(tf.bool, (), None, False)], verdict)
    made = _add(pieces, node, inputs, {"cond": [test], "body": [turn]})
    # The second of a loop's inputs is its limit, and a recurrent layer's is its number of steps.
    limit = (
        x[1].numbers.item() if len(x) > 1 and x[1].numbers is not None and not x[1].rank else None
    )
    made.work = sizes.estimate(limit if sizes.least(limit) >= 0 else None)
    outputs, values = iter(made.outputs), list(x)
    for at, form in zip(moving, forms, strict=True):
        values[at] = form.value(pieces, outputs, node.outputs[at])
    return values


def branch(rewrite: Rewrite, pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value]:
    pieces.need([x[0], *(each for each in x if each.is_only_partial)])
    bodies: dict[str, list[Pieces]] = {key: [] for key in node.bodies}
    ways: list[tuple[Pieces, list[Value]]] = []
    for key, functions in node.bodies.items():
        for function in functions:
            bodies[key].append(inner := pieces.inner(is_loop=False))
            given = [_passed_in(inner, *each) for each in zip(x[1:], node.inputs[1:], strict=True)]
            ways.append((inner, rewrite(inner, function, given)))
    forms = []
    for values in zip(*(results for _, results in ways), strict=True):
        found = [_Form.of(each, pieces.function) for each in values]
        form = next((each for each in found if each.layout is not None), found[0])
        for other in found:
            form = form.with_other(other, sums=False)
        forms.append(form)
    for inner, results in ways:
        _finish(inner, node, forms, results)
    made = _add(pieces, node, pieces.wholes(x[:1]), bodies)
    outputs = iter(made.outputs)
    return [
        form.value(pieces, outputs, each) for form, each in zip(forms, node.outputs, strict=True)
    ]
