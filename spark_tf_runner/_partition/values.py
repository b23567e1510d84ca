"""What the rewrite knows of each value of the one-process step, and where its elements are."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import tensorflow as tf
from numpy.typing import NDArray

from spark_tf_runner._partition.graphs.graph import Node, Tensor
from spark_tf_runner._partition.sizes import LooseShape, Shape, Size

# The elements of a small tensor of integers. Each is a size, or None if it is not known.
Numbers: TypeAlias = NDArray[Any]  # NumPy has no type for an array of such objects.


class Combine(enum.Enum):
    """How partial results become the whole one. The values are the ops that do so for two."""

    SUM = "AddV2"
    MAX = "Maximum"
    MIN = "Minimum"
    ALL = "LogicalAnd"
    ANY = "LogicalOr"
    PRODUCT = "Mul"
    FIRST = ""  # Rank 0's counts, since the op that made it may give each rank another.


@dataclass(eq=False)
class Division:
    """Which of `total` rows each replica of this rank has.

    Attributes:
        counts: How many each has.
        starts: Where each one's begin, if all replicas have consecutive rows, in their order.
        positions: Otherwise, where each of their rows stands among all.
        order: In that case, where each row is found once all replicas' are laid end to end.
        may_be_empty: Whether a replica may have no rows.
    """

    total: Size
    counts: Sequence[Size]
    starts: Sequence[Size] = ()
    positions: Sequence[Tensor] = ()
    order: Tensor | None = None
    may_be_empty: bool = True


@dataclass(frozen=True)
class Layout:
    """How a value is split: its `axis` is (outer, rows, inner) flattened, and the rows are divided.

    Two batches that are concatenated have an `outer` of 2. Sequences whose steps have been folded
    into the first axis have their length as `inner`.
    """

    division: Division
    axis: int = 0
    outer: Size = 1
    inner: Size = 1

    @property
    def length(self) -> Size:
        return self.outer * self.division.total * self.inner

    def own_length(self, part: int) -> Size:
        return self.outer * self.division.counts[part] * self.inner

    def on(self, axis: int) -> Layout:
        return replace(self, axis=axis)

    def own_shape(self, shape: LooseShape, part: int) -> LooseShape:
        return (*shape[: self.axis], self.own_length(part), *shape[self.axis + 1 :])


@dataclass(frozen=True)
class Item:
    """What all elements of a list or an optional have in common.

    A blank one has no element yet, so it can stand for any replica's part.
    """

    dtype: tf.DType
    shape: LooseShape | None
    numbers: tuple[Size | None, ...] | None = None  # They are flattened.
    is_blank: bool = False
    is_list: bool = True
    length: Size | None = None  # The number of elements, for a list that was made of a tensor.

    @property
    def can_be_stacked(self) -> bool:
        return self.is_list and self.shape is not None and None not in self.shape


@dataclass(eq=False)
class Value:
    """One tensor of the one-process step.

    Attributes:
        shape: Its shape in one process, or None if even the number of axes is not known.
        whole: All of it, if this rank has that. It may have `parts` too.
        parts: A tensor for each replica of this rank, which are rows or partial results.
        layout: For rows, how they are split. For a list, that applies to its elements.
        combine: For partial results, how they become the whole.
        finish: What is done to the combined results, if they are not the value yet.
        from_rows: Whether it comes from the batch or a random draw, and not only from weights.
        numbers: Its elements, if it is a small tensor of integers such as a shape.
        reduces_to: For the axes that a broadcast's gradient sums over, the shape that is left.
        origin: For a whole value, the op and inputs from which just some rows can be made.
        cuts: The rows that have been cut from the whole.
    """

    dtype: tf.DType
    shape: Shape | None
    whole: Tensor | None = None
    parts: Sequence[Tensor] = ()
    layout: Layout | None = None
    combine: Combine | None = None
    finish: Callable[[Tensor], Tensor] | None = None
    from_rows: bool = False
    numbers: Numbers | None = None
    reduces_to: LooseShape | None = None
    item: Item | None = None
    origin: tuple[Node, Sequence[Value], int] | None = None
    cuts: dict[Layout, Sequence[Tensor]] = field(default_factory=dict)

    @property
    def is_only_rows(self) -> bool:
        return self.whole is None and self.layout is not None

    @property
    def is_only_partial(self) -> bool:
        return self.whole is None and self.combine is not None

    @property
    def is_plain_sum(self) -> bool:
        """Whether its parts only have to be added up."""
        return self.whole is None and self.combine is Combine.SUM and self.finish is None

    @property
    def axes(self) -> Shape:
        """Its shape, for a rule that cannot do without."""
        if self.shape is None:
            raise NoRuleError
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.axes)

    def sizes(self) -> LooseShape:
        """Return its elements, as far as they are known."""
        if self.numbers is not None:
            return tuple(self.numbers.flat)
        if self.rank != 1 or not isinstance(self.axes[0], int):
            raise NoRuleError
        return (None,) * self.axes[0]

    def constants(self) -> list[int]:
        """Return its elements, for a rule that must know them."""
        if self.numbers is None or not all(isinstance(each, int) for each in self.numbers.flat):
            raise NoRuleError
        return list(self.numbers.flat)

    def for_inner_function(self) -> Value:
        """Return a copy, on which a loop's body can note tensors that exist only there."""
        return replace(self, origin=None, cuts=dict(self.cuts))


class NoRuleError(Exception):
    """A rule does not cover this use of its op."""


class CannotJoinError(Exception):
    """An op needs the whole of a list or an optional, whose parts cannot be put together."""
