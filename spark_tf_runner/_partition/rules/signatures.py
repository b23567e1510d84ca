"""What a rule says of an op: a label for each axis of its inputs and outputs, as in an einsum.

Axes with one label run in step. So if one is split, all are. A split label that reaches the output
stays split, and one that does not has been reduced over, which leaves a partial result.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from spark_tf_runner._partition import sizes
from spark_tf_runner._partition.graphs.graph import Node
from spark_tf_runner._partition.sizes import LooseShape, Size
from spark_tf_runner._partition.values import Combine, NoRuleError, Value

Label: TypeAlias = Hashable
Labels: TypeAlias = Sequence[Label]  # None is an axis that no other runs in step with.


@dataclass
class Signature:
    """One use of an op.

    Attributes:
        inputs: The labels of each input. An input that has none, or is left out, is taken whole.
        fixed: Labels that cannot be split. They only say how long an output's axis is.
        combine: How the results for the parts of an axis that was reduced over are put together.
        broadcasts: Whether an axis whose length turns out to be 1 is repeated to fit the others.
        shapes: The outputs' shapes, where they do not follow from the labels.
        operands: For each input that holds lengths or offsets, its elements and their labels.
        resized: Labels whose axes differ in length, as along a concatenation. Such a label can be
            split if all its lengths and offsets are whole batches.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    fixed: Collection[Label] = ()
    combine: Combine = Combine.SUM
    broadcasts: bool = False
    shapes: Sequence[LooseShape] = ()
    operands: Mapping[int, tuple[LooseShape, Labels]] = field(default_factory=dict)
    resized: Collection[Label] = ()

    def lengths(self, x: Sequence[Value], label: Label) -> list[Size]:
        """Return the length of each input's axis that has this label."""
        return [
            value.axes[list(labels).index(label)]
            for value, labels in zip(x, self.inputs, strict=False)
            if label in labels
        ]

    def output_shape(self, x: Sequence[Value], output: int) -> LooseShape:
        if self.shapes:
            return self.shapes[output]
        return tuple(
            None if label is None else self._common(self.lengths(x, label))
            for label in self.outputs[output]
        )

    def _common(self, lengths: list[Size]) -> Size | None:
        sure = [each for each in lengths if sizes.never_one(each)]
        if sure or not self.broadcasts or len(set(lengths)) == 1:
            return next(iter(sure or lengths), None)
        return None

    def can_split(self, label: Label) -> bool:
        tensors = (*self.inputs, *self.outputs)
        return (
            label is not None
            and label not in self.fixed
            and all(list(labels).count(label) < 2 for labels in tensors)
        )


Rule: TypeAlias = Callable[[Node, Sequence[Value]], Signature]
RULES: dict[str, Rule] = {}


def rule(ops: str) -> Callable[[Rule], Rule]:
    """Register a rule for these ops. It raises `NoRuleError` for a use that it does not cover."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops.split(), function))
        return function

    return register


def of(node: Node, x: Sequence[Value]) -> Signature | None:
    if node.op not in RULES or any(each.item is not None for each in x):
        return None
    try:
        found = RULES[node.op](node, x)
        pairs = zip(x, found.inputs, strict=False)
        return found if all(not labels or len(labels) == v.rank for v, labels in pairs) else None
    except NoRuleError:
        return None


def each_axis(value: Value) -> list[Label]:
    return list(range(value.rank))


def first_axis(rank: int) -> list[Label]:
    return [None if at else 0 for at in range(rank)]


def from_the_right(shape: LooseShape, rank: int) -> list[Label]:
    """Return the labels of an operand that is broadcast to so many axes."""
    return [None if n == 1 else at for at, n in enumerate(shape, rank - len(shape))]


def axes_in(operand: Value, rank: int) -> list[int]:
    """Return the axes that an operand names, counted from the first."""
    axes = operand.constants()
    if not all(-rank <= each < rank for each in axes):
        raise NoRuleError
    return [each % rank for each in axes]
