"""A traced step, and the programs that it is rewritten into for the ways in which batches come."""

from __future__ import annotations

import enum
import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from spark_tf_runner._partition import costs, integers, rewriting
from spark_tf_runner._partition.agreement import Outline, Trace
from spark_tf_runner._partition.graphs import compiling, reading, writing
from spark_tf_runner._partition.graphs.graph import Function, Node, Tensor
from spark_tf_runner._partition.ops import control_flow, draws
from spark_tf_runner._partition.pieces import Pieces, Plan, Team
from spark_tf_runner._partition.sizes import Size, Unknown, unknowns_of
from spark_tf_runner._partition.values import CannotJoinError, Division, Layout, Value

Seeds = tuple[int, int]


class Rows(enum.Enum):
    """How the rows of a batch come to the replicas."""

    EVEN = "Each has a stretch of them, and these are as even as can be."
    LISTED = "Each has any of them, and their positions come with the batch."
    WHOLE = "Each rank has all of them, and heavy ops are split all the same."
    UNSPLIT = "Each rank has all of them, and runs the whole step."

    @property
    def come_whole(self) -> bool:
        return self in (Rows.WHOLE, Rows.UNSPLIT)


@dataclass(frozen=True)
class Arrival:
    """How a program gets its batches.

    Attributes:
        split: Whether each input comes as the replicas' pieces, and not as a whole.
        usual_rows: A likely number of rows in the batch.
        row_counts: The inputs that are the shapes of sparse tensors, and so start with that number.
        has_idle_replicas: Whether a replica may have no rows.
    """

    rows: Rows
    split: Sequence[bool]
    usual_rows: int
    row_counts: Sequence[int] = ()
    has_idle_replicas: bool = True


class Program:
    """One rank's share of a step.

    Its inputs are the batch's, with a piece for each replica in the place of each split one. Unless
    the rows come whole, the number of all rows follows. For listed rows, so do each replica's
    positions, and the order that sorts all replicas' rows.
    """

    def __init__(
        self,
        function: Function,
        plan: Plan,
        captured: list[tf.Tensor],
        xla: compiling.Choice | None,
        kernels: draws.Kernels,
    ) -> None:
        function.prune()
        self.costs = costs.of(function, plan)
        if xla is not None:
            compiling.compile_parts(function, xla)
        if plan.team.size > 1:
            draws.share_kernels(function, kernels)
        self.function, self._captured = function, captured
        self._kept_alive = [kernels, *(each for each, _ in plan.kept_alive.values())]
        self._run = writing.Registered(function)

    def __call__(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return self._run(inputs + self._captured)


class Step:
    """A one-process step, which all ranks have traced.

    Attributes:
        core: Its ops that lead to a result or change a variable.
        state: The handles of the resources that those use, in an order that all ranks share.
        given_seeds: Those of its stateful draws, which are zeros if the program gave none.
        unkept_draws: After `agree`, the types of its seeded draws whose state no counter holds.
    """

    def __init__(self, traced: tf.types.experimental.ConcreteFunction) -> None:
        self._traced, self._captured = traced, list(traced.captured_inputs)
        self._source = source = reading.read(traced.graph)
        self._inputs = len(source.parameters) - len(self._captured)
        self._trace = Trace(source, self._inputs)
        self._given = dict(zip(source.parameters[self._inputs :], self._captured, strict=True))
        self.core = self._trace.core
        self._kernels: draws.Kernels = {}
        self._outline: Outline | None = None
        self.given_seeds = [(x.number("seed"), x.number("seed2")) for x in self._draws()]
        self.state = [self._given[x] for x in self._trace.captured if x.dtype == tf.resource]

    @property
    def checksums(self) -> Sequence[int]:
        """One for each node of the core. Ask for them, or for the outline, before `agree`."""
        return self.outline().core

    def outline(self) -> Outline:
        if self._outline is None:
            self._outline = self._make_outline()
        return self._outline

    def _make_outline(self) -> Outline:
        def checksum(tensor: tf.Tensor) -> int:
            array = np.asarray(tensor)
            return zlib.crc32(
                repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            )

        constants = [x for x in self._trace.captured if x.dtype not in (tf.resource, tf.variant)]
        return self._trace.outline({each: checksum(self._given[each]) for each in constants})

    def _draws(self) -> list[Node]:
        nodes = (each for node in self.core for each in (node, *node.inner_nodes()))
        return list(filter(draws.has_seeds, nodes))

    def seeds(self, source: str | None = None) -> list[Seeds]:
        """Return those of its stateful draws. For an unseeded one they follow from `source`."""
        own = random.Random(source)
        return [
            x if any(x) else (own.getrandbits(31), own.getrandbits(31)) for x in self.given_seeds
        ]

    def agree(
        self,
        outlines: Sequence[Outline],
        seeds: Sequence[Seeds],
        counters: dict[str, tf.Variable],
        prefix: str = "",
    ) -> None:
        """Take on what the ranks have in common, before the first rewrite.

        `seeds` are rank 0's. `counters` has the state of each stateful draw, and gets those that it
        lacks. Steps that are given one dict and one prefix go on with each other's numbers.
        """
        source, seen = self._source, list[Seeds]()
        seeded = [node for node in self._draws() if node.number("seed") or node.number("seed2")]
        for node, each in zip(self._draws(), seeds, strict=False):
            draws.set_seeds(node, each)
        self._trace.allow_for_others(outlines)

        def counter_for(node: Node) -> Tensor:
            own = (node.number("seed"), node.number("seed2"))
            key = f"{prefix}{own} {seen.count(own)}"
            seen.append(own)
            if key not in counters:
                with tf.init_scope():
                    counters[key] = tf.Variable(0, False, dtype=tf.int64, name="draws")
            self._captured.append(counters[key].handle)
            return source.parameter(tf.resource, ())

        self._counters = counters
        draws.make_stateless(source, counter_for)
        self.unkept_draws = {node.op for node in seeded if draws.has_seeds(node)}

    def program(
        self,
        team: Team,
        arrival: Arrival,
        xla: compiling.Choice | None = None,
        *,
        draws_in_parts: bool = True,
    ) -> Program:
        """Rewrite it. All ranks must do so with the same kind of arrival."""
        shapes = (node.outputs[0].shape for node in self.core if node.op == "ReadVariableOp")
        weights = frozenset(tuple(sorted(filter(None, each or ()))) for each in shapes)
        plan = Plan(team, arrival.rows is not Rows.UNSPLIT, draws_in_parts, weights)
        try:
            function = self._rewritten(plan, arrival)
        except CannotJoinError:
            plan = Plan(team, False, draws_in_parts, weights)
            function = self._rewritten(plan, arrival)
        return Program(function, plan, self._captured, xla, self._kernels)

    def _rewritten(self, plan: Plan, arrival: Arrival) -> Function:
        source, function = self._source, Function()
        pieces, function.device = Pieces(plan, function), plan.team.devices[0]
        inputs = self._batch(pieces, arrival)
        whole_batch = Node("Batch", "the batch", [], {})
        if not plan.splits:
            control_flow.at_once(pieces, whole_batch, lambda: pieces.need(inputs))
        for traced in source.parameters[self._inputs :]:
            tensor = function.parameter(traced.dtype, traced.shape)
            inputs.append(Value(traced.dtype, pieces.shape_of(tensor, traced.shape), tensor))
        results = rewriting.rewrite(pieces, source, inputs)
        logs = Node("Result", "the step's logs", [], {})
        function.results = control_flow.at_once(pieces, logs, lambda: pieces.wholes(results))
        return function

    def _batch(self, pieces: Pieces, arrival: Arrival) -> list[Value]:
        function, traced = pieces.function, self._source.parameters[: self._inputs]
        given = [
            [function.parameter(each.dtype, (None, *each.shape[1:])) for _ in pieces.parts]
            if is_split and each.shape
            else [function.parameter(each.dtype, each.shape)]
            for each, is_split in zip(traced, arrival.split, strict=True)
        ]
        total: Size | None = None
        if not arrival.rows.come_whole:
            count = Unknown(function.parameter(tf.int32, ()), None, arrival.usual_rows, True)
            static = (
                x.shape[0]
                for x, split in zip(traced, arrival.split, strict=True)
                if split and x.shape
            )
            total = next(filter(None, static), None) or count.as_size()
            layout = Layout(_division(pieces, total, arrival))
        values = []
        for at, (each, tensors) in enumerate(zip(traced, given, strict=True)):
            if arrival.split[at] and each.shape:
                shape = pieces.shape_of(tensors[0], each.shape, (total, *each.shape[1:]))
                values.append(Value(each.dtype, shape, None, tensors, layout, from_rows=True))
                continue
            value = Value(each.dtype, pieces.shape_of(tensors[0], each.shape), tensors[0])
            for unknown in unknowns_of(value.shape[0]) if value.shape else ():
                unknown.estimate = arrival.usual_rows
            if at in arrival.row_counts and total is not None:
                value.numbers = integers.as_numbers([total, *value.sizes()[1:]])
            values.append(replace(value, from_rows=True))
        return values


def _division(pieces: Pieces, total: Size, arrival: Arrival) -> Division:
    if arrival.rows is Rows.EVEN:
        made = pieces.even_division(total)
        made.may_be_empty &= arrival.has_idle_replicas
        return made
    function, likely = pieces.function, arrival.usual_rows // pieces.plan.team.size
    positions = [function.parameter(tf.int32, (None,)) for _ in pieces.parts]
    counts = [Unknown(each, 0, likely).as_size() for each in positions]
    order = function.parameter(tf.int32, (None,))
    made = Division(total, counts, (), positions, order, arrival.has_idle_replicas)
    pieces.plan.divisions[total] = made
    return made
