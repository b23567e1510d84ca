"""Reading a traced function into a `graph.Function`, with the functions that it calls inlined."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import tensorflow as tf

from spark_tf_runner._partition.graphs import fused_batch_norm
from spark_tf_runner._partition.graphs.graph import (
    READS,
    Function,
    Node,
    StaticShape,
    Tensor,
    definition,
)
from spark_tf_runner._patches import registry

# An Identity with this attribute stands for an op of this package; see `ops/moments.py`.
PIECE_MEAN = "_spark_tf_runner_piece_mean"

_UNCHANGED = frozenset(
    """EnsureShape Identity IdentityN PlaceholderWithDefault PreventGradient Snapshot
    StopGradient""".split()  # noqa: SIM905
)
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
_BODIES = {
    **dict.fromkeys(LOOPS, ("cond", "body")),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
}
# These describe the traced graph, and would be wrong in another.
_DROPPED = ("_class", "_output_shapes", "_read_only_resource_inputs", "_gradient_op_type")


def read(graph: tf.Graph) -> Function:
    """Its parameters are the graph's inputs, of which the last are those that it has captured."""
    return _Reader(graph).function(graph, "")


def _static(tensor: tf.Tensor) -> StaticShape:
    shape: StaticShape = tensor._shape_tuple()
    return shape


def _refine(tensor: Tensor, shape: StaticShape) -> None:
    if tensor.shape is None:
        tensor.shape = shape
    elif shape is not None and len(shape) == len(tensor.shape):
        tensor.shape = tuple(
            b if a is None else a for a, b in zip(tensor.shape, shape, strict=True)
        )


class _Reader:
    def __init__(self, root: tf.Graph) -> None:
        self._root = root

    def function(self, graph: tf.Graph, prefix: str) -> Function:
        made = Function()
        inputs = [made.parameter(each.dtype, _static(each)) for each in graph.inputs]
        made.results = self._inline(graph, inputs, made, prefix)
        made.prune()
        order_effects(made)
        return made

    def _callee(self, op: tf.Operation, name: str, inputs: int, outputs: int) -> tf.Graph:
        called = op.graph._get_function(name) or self._root._get_function(name)
        graph = getattr(called, "graph", None)
        # TensorFlow 1's functions have no graph, and a gradient may have added to that of another.
        if graph is None or (len(graph.inputs), len(graph.outputs)) != (inputs, outputs):
            with self._root.as_default():
                graph = registry.FUNCTION_TO_GRAPH.get()(called.cached_definition)
        return graph

    def _inline(
        self, graph: tf.Graph, inputs: Sequence[Tensor], into: Function, prefix: str
    ) -> list[Tensor]:
        pairs = zip(graph.inputs, inputs, strict=True)
        made: dict[tf.Operation, list[Tensor]] = {each.op: [given] for each, given in pairs}

        def tensor(of: tf.Tensor) -> Tensor:
            if of.op not in made:  # A gradient gives a loop new inputs, which stand after it.
                convert(of.op)
            return made[of.op][int(of.value_index)]

        def convert(op: tf.Operation) -> None:
            made[op] = self._convert(op, list(map(tensor, op.inputs)), into, prefix)
            for theirs, ours in zip(op.outputs, made[op], strict=True):
                _refine(ours, _static(theirs))

        for op in graph.get_operations():
            if op not in made:
                convert(op)
        return list(map(tensor, graph.outputs))

    def _convert(
        self, op: tf.Operation, inputs: list[Tensor], into: Function, prefix: str
    ) -> list[Tensor]:
        described = op.node_def
        kind, given, name = described.op, described.attr, prefix + described.name
        if kind == "Identity" and PIECE_MEAN in given:
            kind = "PieceMean"
        if kind in _UNCHANGED:
            return inputs
        attributes = {key: given[key] for key in given if key not in _DROPPED}
        # A compiled function without results only updates variables, so there is nothing to split.
        if kind in _CALLS and (op.outputs or "_XlaMustCompile" not in given):
            callee = self._callee(op, given["f"].func.name, len(inputs), len(op.outputs))
            return self._inline(callee, inputs, into, f"{name}/")
        if definition(kind) is None and kind != "PieceMean":  # It is the name of a function.
            callee = self._callee(op, kind, len(inputs), len(op.outputs))
            return self._inline(callee, inputs, into, f"{name}/")
        if (stand_in := fused_batch_norm.in_plain_ops(op)) is not None:
            return self._inline(stand_in.graph, inputs[: len(stand_in.inputs)], into, f"{name}/")
        into.scope, into.device = name, described.device
        node = into.add(kind, inputs, attributes, [each.dtype for each in op.outputs])
        for key in _BODIES.get(kind, ()):
            named = attributes.pop(key)
            taken = len(inputs) - (kind not in LOOPS)
            returned = 1 if key == "cond" else len(op.outputs)
            node.bodies[key] = [
                self.function(self._callee(op, each.name, taken, returned), f"{name}/")
                for each in named.list.func or [named.func]
            ]
        if kind not in LOOPS:
            return node.outputs
        body = node.bodies["body"][0]
        return [
            given if result is parameter else output
            for given, parameter, result, output in zip(
                inputs, body.parameters, body.results, node.outputs, strict=True
            )
        ]


def _uses(node: Node) -> dict[Tensor | None, bool]:
    """Return the resources that a node uses, and whether it changes each.

    None stands for the world outside the graph, which a print or a call of Python changes.
    """
    if not node.bodies:
        resources = [each for each in node.inputs if each.dtype == tf.resource]
        if resources:
            return dict.fromkeys(resources, node.op not in READS)
        return {None: True} if node.must_run and node.op not in ("Assert", "CheckNumerics") else {}
    found: dict[Tensor | None, bool] = {}
    for body in (each for bodies in node.bodies.values() for each in bodies):
        passed = node.inputs[len(node.inputs) - len(body.parameters) :]
        outer: dict[Tensor | None, Tensor] = dict(zip(body.parameters, passed, strict=True))
        for inner in body.nodes:
            for resource, changes in _uses(inner).items():
                key = outer.get(resource)
                found[key] = found.get(key, False) or changes
    return found


def order_effects(function: Function) -> None:
    """Have the uses of each resource keep the order of the code, as `tf.function` does."""
    last_change: dict[Tensor | None, Node] = {}
    reads_since: dict[Tensor | None, list[Node]] = defaultdict(list)
    for node in function.nodes:
        node.after = []
        if not node.has_state:
            continue
        for resource, changes in _uses(node).items():
            if resource in last_change:
                node.after.append(last_change[resource])
            if changes:
                node.after += reads_since.pop(resource, [])
                last_change[resource] = node
            else:
                reads_since[resource].append(node)
