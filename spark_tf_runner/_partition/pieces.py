"""Writing one function of the rewritten step: lengths, replicas' pieces, and whole values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import tensorflow as tf

from spark_tf_runner._base.slots import spread
from spark_tf_runner._partition import sizes
from spark_tf_runner._partition.graphs.graph import Function, Node, StaticShape, Tensor
from spark_tf_runner._partition.sizes import LooseShape, Polynomial, Shape, Size, Unknown
from spark_tf_runner._partition.values import Division, Layout, Value

_Made = TypeVar("_Made")


class Exchange(Protocol):
    """Completes each tensor with those of the other ranks, in TensorFlow's ops.

    `ways` has, for each, the value of a `Combine`, or "rows" to lay them end to end.
    """

    def __call__(self, tensors: Sequence[tf.Tensor], ways: Sequence[str]) -> list[tf.Tensor]: ...


@dataclass(frozen=True)
class Overlap:
    """The means to sum a flat tensor while the step goes on.

    Attributes:
        begin: It takes the tensor, and returns a ticket.
        finish: It takes that and the tensor's type, waits, and returns the sum.
        least_bytes: Gradients are collected until they have this size.
    """

    begin: Callable[[tf.Tensor], tf.Tensor]
    finish: Callable[[tf.Tensor, tf.DType], tf.Tensor]
    least_bytes: int


@dataclass(frozen=True)
class Team:
    """The replicas that share a step, as one rank sees them.

    Attributes:
        devices: That of each of this rank's replicas. Whole values are on the first.
        first: The number of this rank's first replica.
        size: The number of replicas on all ranks.
        exchange: It is None if there is no other rank.
        bucket_bytes: Sums travel in buffers of at most this size, unless one alone is larger.
        alone_bytes: A sum of this size or more is not copied into a buffer with others.
        overlap: It is set where a network would otherwise be idle during the backward pass.
    """

    devices: Sequence[str]
    first: int
    size: int
    exchange: Exchange | None = None
    bucket_bytes: int = 32 << 20
    alone_bytes: int = 32 << 20
    overlap: Overlap | None = None


@dataclass
class Plan:
    """What the functions of one rewritten step share.

    Attributes:
        splits: Whether whole values may be split for the sake of a heavy op.
        draws_in_parts: Whether a replica may draw only its own rows' random numbers.
        weight_shapes: The sorted lengths of each variable, by which gradients are recognised.
        gathered: For each tensor that is made of all replicas' rows, its bytes and who needs it.
        on_all_rows: The ops that every rank runs on the rows of all.
        exchanges: One op of each exchange.
        kept_alive: The traces whose ops have been copied, and whose callbacks they need.
    """

    team: Team
    splits: bool = True
    draws_in_parts: bool = True
    weight_shapes: frozenset[tuple[int, ...]] = frozenset()
    divisions: dict[Size, Division] = field(default_factory=dict)
    gathered: dict[Node | None, tuple[int, Node]] = field(default_factory=dict)
    on_all_rows: set[Node] = field(default_factory=set)
    exchanges: set[Node | None] = field(default_factory=set)
    kept_alive: dict[object, tuple[object, Function]] = field(default_factory=dict)


class WaitError(Exception):
    """An op needs whole values that an exchange must first make."""

    def __init__(self, values: list[Value]) -> None:
        self.values = values


class Pieces:
    """A function that is being written, with the means to address replicas' parts of values."""

    def __init__(self, plan: Plan, function: Function) -> None:
        self.plan, self.function = plan, function
        self.parts = range(len(plan.team.devices))
        self.last_exchange: Node | None = None
        self.in_loop = False
        self._sizes: dict[object, Tensor] = {}

    def inner(self, *, is_loop: bool) -> Pieces:
        made = Pieces(self.plan, Function(self.function))
        made.in_loop, made.function.device = self.in_loop or is_loop, self.function.device
        return made

    def each(self, make: Callable[[int], _Made]) -> list[_Made]:
        """Call `make` for each replica of this rank, and put the ops that it adds on its device."""
        function, before, made = self.function, self.function.device, []
        first = len(function.nodes)
        for part, device in enumerate(self.plan.team.devices):
            function.device = device
            made.append(make(part))
        function.device = before
        for node in function.nodes[first:]:
            node.is_piece = True
        return made

    # Lengths

    def size(self, size: Size, dtype: tf.DType = tf.int32) -> Tensor:
        function = self.function
        if not isinstance(size, Polynomial):
            return function.constant(size, dtype)
        if (size, dtype) not in self._sizes:
            terms = []
            for unknowns, factor in size.terms.items():
                factors = [function.cast(self._unknown(each), dtype) for each in unknowns]
                factors += [function.constant(factor, dtype)] * (factor != 1 or not factors)
                terms.append(functools.reduce(functools.partial(function.op, "Mul"), factors))
            total = functools.reduce(functools.partial(function.op, "AddV2"), terms)
            self._sizes[size, dtype] = total
        return self._sizes[size, dtype]

    @staticmethod
    def _unknown(unknown: Unknown) -> Tensor:
        """It is read where its tensor is, so that a loop takes a number and not that tensor."""
        if unknown.axis is not None:
            function = unknown.source.function
            shape = function.op("Shape", unknown.source)
            place = (function.constant(unknown.axis), function.constant(0))
            unknown.source, unknown.axis = function.op("GatherV2", shape, *place), None
        return unknown.source

    def vector(
        self, elements: LooseShape, dtype: tf.DType = tf.int32, others: Tensor | None = None
    ) -> Tensor:
        """Return these sizes as a tensor. One that is None is taken from `others`, or else -1."""
        function = self.function
        if others is None or None not in elements:
            others, elements = None, tuple(-1 if each is None else each for each in elements)
        if constants := [each for each in elements if isinstance(each, int)]:
            if len(constants) == len(elements):
                return function.constant(constants, dtype)
        elif not elements:
            return function.constant([], dtype)
        key = (elements, dtype, others)
        if key not in self._sizes:
            given: list[Tensor] = []
            if others is not None:
                flat = function.op("Reshape", others, function.constant([-1]))
                given = function.ops("Unpack", flat, num=len(elements))
            scalars = [
                given[at] if each is None else self.size(each, dtype)
                for at, each in enumerate(elements)
            ]
            self._sizes[key] = function.op("Pack", scalars)
        return self._sizes[key]

    def reshape(self, tensor: Tensor, shape: LooseShape) -> Tensor:
        return self.function.op("Reshape", tensor, self.vector(shape))

    def shape_of(
        self, tensor: Tensor, static: StaticShape, known: LooseShape | None = None
    ) -> Shape | None:
        """Return a shape from what the trace and the rule know, with new unknowns for the rest."""
        if known is None or (static is not None and len(static) != len(known)):
            known = static
        if known is None:
            return None
        lengths: list[Size] = []
        for axis, length in enumerate(known):
            if length is None and static is not None:
                length = static[axis]
            lengths.append(Unknown(tensor, axis).as_size() if length is None else length)
        return tuple(lengths)

    # Rows

    def even_division(self, total: Size) -> Division:
        """Return the division of so many rows into consecutive, even parts."""
        plan, team = self.plan, self.plan.team
        if total in plan.divisions:
            return plan.divisions[total]
        numbers = range(team.first, team.first + len(self.parts) + 1)
        if isinstance(total, int):
            bounds: list[Size] = [sum(spread(total, team.size)[:at]) for at in numbers]
        else:
            # They are worked out as far outside as can be, so that every loop can use them.
            function = self.function
            while function.parent is not None and sizes.is_known_in(total, function.parent):
                function = function.parent
            rows, replicas = Pieces(plan, function).size(total), function.constant(team.size)
            share, extra = (function.op(op, rows, replicas) for op in ("FloorDiv", "FloorMod"))
            bounds = []
            for at in numbers:
                number = function.constant(at)
                terms = function.op("Mul", share, number), function.op("Minimum", extra, number)
                likely = sizes.estimate(total) * at // team.size
                bounds.append(Unknown(function.op("AddV2", *terms), None, likely).as_size())
        counts = [bounds[at + 1] - bounds[at] for at in self.parts]
        plan.divisions[total] = Division(
            total, counts, bounds[:-1], may_be_empty=sizes.least(total) < team.size
        )
        return plan.divisions[total]

    def positions(self, division: Division, part: int) -> Tensor:
        """Return where each of a replica's rows stands among all."""
        if division.positions:
            return division.positions[part]
        start = division.starts[part]
        bounds = (start, start + division.counts[part], 1)
        return self.function.op("Range", *map(self.size, bounds))

    def cut(self, whole: Tensor, shape: Shape, layout: Layout) -> list[Tensor]:
        """Return each replica's rows of a whole tensor."""
        function, division, axis = self.function, layout.division, layout.axis
        is_plain = (layout.outer, layout.inner, shape[axis]) == (1, 1, division.total)
        if not is_plain:
            before, after = around(shape, layout)
            whole, axis = self.reshape(whole, (before, division.total, after)), 1

        def own(part: int) -> Tensor:
            places = self.positions(division, part)
            rows = function.op("GatherV2", whole, places, function.constant(axis))
            return rows if is_plain else self.reshape(rows, layout.own_shape(shape, part))

        return self.each(own)

    # Whole values

    def need(self, values: Iterable[Value]) -> None:
        """Raise `WaitError` unless this rank has all of each of these values."""
        if missing := [each for each in values if each.whole is None]:
            raise WaitError(missing)

    def wholes(self, values: Sequence[Value]) -> list[Tensor]:
        self.need(values)
        return [each.whole for each in values if each.whole is not None]

    def as_sum(self, value: Value) -> Sequence[Tensor]:
        """Return parts whose sum over all replicas is the value."""
        if value.is_plain_sum:
            return value.parts
        (whole,) = self.wholes([value])
        first = self.plan.team.first
        return self.each(lambda at: self.function.op("ZerosLike", whole) if first + at else whole)


def around(shape: Shape, layout: Layout) -> tuple[Size, Size]:
    """Return how many elements lie before and after the rows, were the value flattened so."""
    before, after = shape[: layout.axis], shape[layout.axis + 1 :]
    return sizes.product(before) * layout.outer, layout.inner * sizes.product(after)
