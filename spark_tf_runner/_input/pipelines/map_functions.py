"""Reading the traced function of a `tf.data` stage, to see whether any rank could run it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from spark_tf_runner._input.batching import batches, hashing

_Function: TypeAlias = tf.types.experimental.ConcreteFunction

_PYTHON_WITH_STATE = {"PyFunc", "EagerPyFunc", "GeneratorDataset"}
PYTHON = {*_PYTHON_WITH_STATE, "PyFuncStateless"}
VARIABLE_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd"}
_LOOKUP = "LookupTableFindV2"
# TensorFlow calls these stateful, but they change nothing. The bodies of calls are read as well.
_HARMLESS = {"Assert", "ReadFile", "If", "While", "Case", "StatefulPartitionedCall", _LOOKUP}
_DRAWS = {
    "Multinomial",
    "ParameterizedTruncatedNormal",
    "RandomGamma",
    "RandomPoissonV2",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "SampleDistortedBoundingBoxV2",
    "TruncatedNormal",
}
# With a constant scalar as any second operand, these work on each number by itself.
_ELEMENTWISE = {"Identity", "Cast", "Neg", "AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum"}


@dataclass(frozen=True)
class Traits:
    """What a function does besides computing its result from its arguments.

    Attributes:
        obstacle: Why only one process may run it, to complete "a map function ...". It is empty
            if nothing does.
        draws: Whether it draws random numbers without a seed, which any rank can do as well.
        sees_steps: Whether it could see or affect the training, through Python or a variable.
    """

    obstacle: str
    draws: bool
    sees_steps: bool


def traits(function: _Function) -> Traits:
    nodes, graph = list(_nodes(function)), function.graph
    kinds = {node.op for node in nodes}
    draws = [node for node in nodes if node.op in _DRAWS]
    stateful = sorted(stateful_ops(function) - _DRAWS)
    if kinds & _PYTHON_WITH_STATE:
        obstacle = "calls Python code that is not marked with stateful=False"
    elif any(node.attr["seed"].i or node.attr["seed2"].i for node in draws):
        obstacle = "draws seeded random numbers, which depend on the rows before"
    elif stateful:
        obstacle = f"uses the op {stateful[0]}, which has state"
    elif not all(_is_comparable(inside) for _, inside in graph.captures):
        obstacle = "uses a resource that the ranks cannot compare"
    else:
        obstacle = ""
    return Traits(obstacle, bool(draws), bool(kinds & (_PYTHON_WITH_STATE | VARIABLE_READS)))


def fingerprint(function: _Function) -> int:
    """A number that is the same on ranks whose functions have the same ops, values and tables.

    The function must have no obstacle.
    """
    values = [outside for outside, inside in function.graph.captures if inside.dtype != tf.resource]
    return of_ops(function) + hashing.digest([values, of_tables(function)])


def of_ops(function: _Function) -> int:
    return sum(hashing.of_bytes(_without_names(node)) for node in _nodes(function))


def of_tables(function: _Function) -> list[int]:
    captures = function.graph.captures
    return [
        _table_digest(x, y) for x, y in captures if y.dtype == tf.resource and _is_comparable(y)
    ]


def op_types(function: _Function) -> set[str]:
    return {node.op for node in _nodes(function)}


def stateful_ops(function: _Function) -> set[str]:
    return {each for each in op_types(function) - _HARMLESS if _is_stateful(function.graph, each)}


def calls_python(function: _Function) -> bool:
    """Whether it calls Python that is said to have no state. Other Python is an obstacle."""
    return "PyFuncStateless" in op_types(function)


def is_elementwise(function: _Function) -> bool:
    """Whether a function of a batch is sure to treat each row alike, however many there are."""
    graph, scalars = function.graph, set()
    for op in graph.get_operations():
        varying = [each for each in op.inputs if each.op.name not in scalars]
        if op.type == "Const" and op.outputs[0].shape.rank == 0:
            scalars.add(op.name)
        elif op.type == "Placeholder":
            if not op.outputs[0].shape.rank or op.outputs[0].shape[0] is not None:
                return False
        elif op.type not in _ELEMENTWISE or len(varying) > 1:
            return False
        elif not varying:
            scalars.add(op.name)
    return not graph.captures and not any(each.op.name in scalars for each in graph.outputs)


def _nodes(function: _Function) -> Iterator[tf.compat.v1.NodeDef]:
    """Its ops, and those of all functions that it calls."""
    graph = function.graph.as_graph_def()
    called = {each.signature.name for each in graph.library.function}
    for nodes in (graph.node, *(each.node_def for each in graph.library.function)):
        yield from (node for node in nodes if node.op not in called)


def _is_stateful(graph: tf.Graph, kind: str) -> bool:
    try:
        return bool(graph.op_def_for_type(kind).is_stateful)
    except tf.errors.NotFoundError:
        return True


def _is_comparable(captured: tf.Tensor) -> bool:
    """Whether a captured tensor is a plain value, or a table whose types can be seen."""
    if captured.dtype == tf.resource:
        return {op.type for op in captured.consumers()} == {_LOOKUP}
    return bool(captured.dtype != tf.variant)


def _table_digest(handle: tf.Tensor, inside: tf.Tensor) -> int:
    lookup = inside.consumers()[0]
    entries = tf.raw_ops.LookupTableExportV2(
        table_handle=handle, Tkeys=lookup.get_attr("Tin"), Tvalues=lookup.get_attr("Tout")
    )
    # A sum of these would not show which key has which value.
    return hashing.digest([np.sort(hashing.of_rows(batches.on_host(list(entries))))])


def _without_names(node: tf.compat.v1.NodeDef) -> bytes:
    """The op and its settings. Names of functions are left out, as each process numbers them."""
    settings = [
        name.encode() + value.SerializeToString(deterministic=True)
        for name, value in sorted(node.attr.items())
        if not (name.startswith("_") or name == "token" or value.func.name or value.list.func)
    ]
    return b"".join([node.op.encode(), *settings])
