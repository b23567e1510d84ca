"""Handing a `graph.Function` to TensorFlow, and calling it."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence

import tensorflow as tf

from spark_tf_runner._partition.graphs.graph import Function, Node, Tensor, definition
from spark_tf_runner._patches import registry

_numbers = itertools.count()


def _output_names(node: Node) -> Iterator[str]:
    """Inside a function, an output is named by its argument and its place in that."""
    known = definition(node.op)
    assert known is not None, node.op
    for argument in known.output_arg:
        count = 1
        if argument.number_attr:
            count = node.attributes[argument.number_attr].i
        elif argument.type_list_attr:
            count = len(node.attributes[argument.type_list_attr].list.type)
        yield from (f"{argument.name}:{at}" for at in range(count))


def _remove(names: list[str]) -> None:
    for name in reversed(names):
        with contextlib.suppress(Exception):  # TensorFlow may be shutting down.
            registry.EAGER_CONTEXT.get()().remove_function(name)


class Registered:
    """A function that TensorFlow can run, for as long as this object lives."""

    def __init__(self, function: Function) -> None:
        self._context, self._names = registry.EAGER_CONTEXT.get()(), list[str]()
        self._context.ensure_initialized()
        weakref.finalize(self, _remove, self._names).atexit = False
        self._name = self._register(function).encode()
        self._results = len(function.results)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return list(self._context.call_function(self._name, inputs, self._results) or ())

    def _register(self, function: Function, *, compiled: bool = False) -> str:
        made = registry.FUNCTION_DEFINITION.get()()
        made.signature.name = f"__partitioned_step_{next(_numbers)}"
        made.signature.is_stateful = any(node.has_state for node in function.nodes)
        if compiled:
            made.attr["_XlaMustCompile"].b = made.attr["_noinline"].b = True
        tensors: dict[Tensor, str] = {}
        for at, each in enumerate(function.parameters):
            tensors[each] = f"input_{at}"
            made.signature.input_arg.add(name=tensors[each], type=each.dtype.as_datatype_enum)
            if each.shape is not None and each.dtype not in (tf.resource, tf.variant):
                shapes = made.arg_attr[at].attr["_output_shapes"].list.shape
                shapes.append(tf.TensorShape(each.shape).as_proto())
        names: dict[Node, str] = {}
        for at, node in enumerate(function.nodes):
            names[node] = name = f"{node.name}/{at}"
            inputs = [tensors[each] for each in node.inputs]
            inputs += [f"^{names[each]}" for each in dict.fromkeys(node.after)]
            written = made.node_def.add(name=name, op=node.op, input=inputs, device=node.device)
            for key, value in node.attributes.items():
                written.attr[key].CopyFrom(value)
            for key, bodies in node.bodies.items():
                for body in bodies:
                    named = written.attr[key]
                    named = named.list.func.add() if key == "branches" else named.func
                    named.name = self._register(body, compiled=node.flag("_XlaMustCompile"))
            for each, output in zip(node.outputs, _output_names(node), strict=True):
                tensors[each] = f"{name}:{output}"
        # The results wait for all effects, so that a loop's next turn and its readers do too.
        waits = []
        if effects := [f"^{names[node]}" for node in function.nodes if _is_awaited(node)]:
            waits = [f"^{made.node_def.add(name='done', op='NoOp', input=effects).name}"]
            made.signature.control_output.append("done")
            made.control_ret["done"] = "done"
        for at, each in enumerate(function.results):
            kind = each.dtype.as_datatype_enum
            inputs = [tensors[each], *waits]
            made.node_def.add(name=f"last_{at}", op="Identity", input=inputs).attr["T"].type = kind
            made.signature.output_arg.add(name=f"result_{at}", type=kind)
            made.ret[f"result_{at}"] = f"last_{at}:output:0"
        self._context.add_function_def(made)
        self._names.append(made.signature.name)
        return self._names[-1]


def _is_awaited(node: Node) -> bool:
    return node.has_state and node.must_run
