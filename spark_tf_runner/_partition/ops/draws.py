"""Drawing the random numbers that one process would draw.

TensorFlow's generator, Philox, turns a key and a counter into four numbers. So the numbers for some
rows are the whole draw's with the counter moved on, and a stateful op is a stateless one whose
counter is kept in a variable.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from spark_tf_runner._partition import sizes, splitting
from spark_tf_runner._partition.graphs import reading
from spark_tf_runner._partition.graphs.graph import Function, Node, Tensor, attribute, definition
from spark_tf_runner._partition.pieces import Pieces, around
from spark_tf_runner._partition.values import Layout, Value

_PHILOX, _AUTOMATIC = 1, 3
_SKIPPED_FOR_EACH = 256  # A stateful op moves its counter on by so much for each number.
_STATELESS = {
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}


def is_draw(node: Node) -> bool:
    return "Random" in node.op or "TruncatedNormal" in node.op


def has_seeds(node: Node) -> bool:
    """Return whether it is a stateful draw, whose seeds are among its attributes."""
    return "seed2" in node.attributes and definition(node.op) is not None and node.has_state


def set_seeds(node: Node, seeds: tuple[int, int]) -> None:
    node.attributes = {**node.attributes, "seed": attribute(seeds[0]), "seed2": attribute(seeds[1])}


def _bodies(node: Node) -> list[Function]:
    return [each for bodies in node.bodies.values() for each in bodies]


def _pass_in(
    counter_for: Callable[[Node], Tensor], node: Node, body: Function, draw: Node
) -> Tensor:
    """Make a draw's counter one more input of the loop or branch that it is in."""
    node.inputs.append(counter := counter_for(draw))
    inside = {each: each.parameter(tf.resource, ()) for each in _bodies(node)}
    for turn in node.bodies.get("body", ()):
        node.attributes = {**node.attributes, "parallel_iterations": attribute(1)}
        turn.results.append(inside[turn])
        node.outputs.append(Tensor(counter.function, tf.resource, (), node))
    return inside[body]


def make_stateless(function: Function, counter_for: Callable[[Node], Tensor]) -> None:
    """Keep the count of each stateful draw in a variable, so that all rewrites of a step share it.

    Rarer kinds of draw are left to `share_kernels`.
    """
    nodes, function.nodes = function.nodes, []
    for node in nodes:
        for body in _bodies(node):
            make_stateless(body, functools.partial(_pass_in, counter_for, node, body))
        if node.op in _STATELESS:
            function.scope, function.device = node.name, node.device
            shape, counter = node.inputs[0], counter_for(node)
            done = function.op("ReadVariableOp", counter, dtype=tf.int64)
            count = function.op("Prod", function.cast(shape, tf.int64), function.constant(0))
            skipped = function.op("Mul", count, function.constant(_SKIPPED_FOR_EACH, tf.int64))
            function.ops("AssignVariableOp", counter, function.op("AddV2", done, skipped))
            seeds = np.array([node.number("seed"), node.number("seed2")], np.int64)
            both = function.op("Pack", [done, function.constant(seeds[1], tf.int64)])
            state = [
                function.constant(seeds[:1].view(np.uint64), tf.uint64),
                function.op("Bitcast", both, type=tf.uint64),
                function.constant(_PHILOX),
            ]
            node.op, node.inputs = _STATELESS[node.op], [shape, *state, *node.inputs[1:]]
            types = {"dtype": node.outputs[0].dtype, "Tshape": shape.dtype}
            node.attributes = {name: attribute(dtype) for name, dtype in types.items()}
        function.nodes.append(node)


Kernels: TypeAlias = "dict[Hashable, tuple[object, Node]]"


def share_kernels(function: Function, kernels: Kernels) -> None:
    """Have each draw that keeps its state in its kernel call one that all rewrites share.

    Otherwise the rewrite for a last batch of one row would start the numbers again.
    """
    for node in function.nodes:
        if has_seeds(node):
            key = (node.name, node.number("seed"), node.number("seed2"))
            if key not in kernels:
                kernels[key] = _call_of_kernel(node)
            node.op, node.attributes, node.device = "PyFunc", kernels[key][1].attributes, ""
        elif not node.flag("_XlaMustCompile"):
            for body in _bodies(node):
                share_kernels(body, kernels)


def _call_of_kernel(node: Node) -> tuple[object, Node]:
    """Return a Python op that makes this draw, after the trace that keeps its callback alive."""
    v1, types = tf.compat.v1, [each.dtype for each in node.inputs]
    made = [each.dtype for each in node.outputs]
    with tf.Graph().as_default() as graph:
        inputs = list(map(v1.placeholder, types))
        outputs = graph.create_op(node.op, inputs, made, attrs=dict(node.attributes)).outputs
    # A session can run on the calling thread. A function would wait for a pool that may be full.
    config = v1.ConfigProto(inter_op_parallelism_threads=-1, device_count={"GPU": 0})
    draw = v1.Session(graph=graph, config=config).make_callable(outputs, inputs)
    call = tf.function(lambda *given: tf.numpy_function(draw, given, made), autograph=False)
    with tf.init_scope():
        traced = call.get_concrete_function(*(tf.TensorSpec(None, each) for each in types))
    return traced, next(x for x in reading.read(traced.graph).nodes if x.op == "PyFunc")


def _own_numbers(
    pieces: Pieces, node: Node, x: Sequence[Value], made: Value, layout: Layout
) -> list[Tensor] | None:
    """Only these draws take exactly one of Philox's numbers for each of theirs."""
    function, division, (before, row) = pieces.function, layout.division, around(made.axes, layout)
    is_philox = x[3].numbers is not None and x[3].numbers.item() in (_PHILOX, _AUTOMATIC)
    is_one_stretch = before == 1 and division.starts and made.axes[layout.axis] == layout.length
    if not (pieces.plan.draws_in_parts and is_philox and is_one_stretch):
        return None
    if made.dtype != tf.float32 or x[2].shape != (2,):
        return None
    _, key, counter, algorithm = pieces.wholes(x)

    def draw(part: int) -> Tensor:
        first, four = pieces.size(division.starts[part] * row, tf.int64), pieces.size(4, tf.int64)
        blocks, unused = (function.op(op, first, four) for op in ("FloorDiv", "FloorMod"))
        moved = function.op(
            "AddV2",
            function.op("Bitcast", counter, type=tf.int64),
            function.op("Pack", [blocks, pieces.size(0, tf.int64)]),
        )
        wanted, skipped = pieces.vector((division.counts[part] * row,), tf.int64), None
        length = wanted
        if sizes.quotient(division.starts[part] * row, 4) is None:
            skipped = function.op("Pack", [unused])
            length = function.op("AddV2", wanted, skipped)
        state = (key, function.op("Bitcast", moved, type=tf.uint64), algorithm)
        numbers = function.op(node.op, length, *state, dtype=made.dtype)
        if skipped is not None:
            numbers = function.op("Slice", numbers, skipped, wanted)
        return pieces.reshape(numbers, layout.own_shape(made.axes, part))

    return pieces.each(draw)


splitting.REMAKES["StatelessRandomNormalV2"] = _own_numbers
splitting.REMAKES["StatelessRandomUniformV2"] = _own_numbers
