"""Having XLA compile the parts of a rewritten step that lie between its exchanges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from spark_tf_runner._partition.graphs.graph import Function, Node, Tensor, attribute


@dataclass(frozen=True)
class Group:
    """Ops that could be compiled as one. An update's results go only into variables."""

    nodes: list[Node]
    is_update: bool

    @property
    def work(self) -> int:
        return sum(node.work for node in self.nodes)


@dataclass(frozen=True)
class Choice:
    """What XLA gets.

    Attributes:
        takes: Whether it may have this op. It never gets one that changes state.
        pays: Whether a group of such ops is worth compiling.
    """

    takes: Callable[[Node], bool]
    pays: Callable[[Group], bool]


def _can_compile(node: Node, choice: Choice) -> bool:
    if node.must_run or (node.has_state and not node.bodies):
        return False
    nodes = [node, *node.inner_nodes()]
    devices = {each.device for each in nodes} - {""}
    has_text = any(x.dtype == tf.string for each in nodes for x in (*each.inputs, *each.outputs))
    return len(devices) < 2 and not has_text and all(map(choice.takes, nodes))


def _groups(function: Function, choice: Choice) -> list[tuple[bool, list[Node]]]:
    """Return the nodes in groups that can run one after the other, and which XLA can have.

    A node joins the earliest group of its kind that comes after all that it needs.
    """
    places: dict[Node, tuple[int, str | None]] = {}
    groups: dict[tuple[int, str | None], list[Node]] = defaultdict(list)
    lists: set[Node | None] = set()
    while True:
        for node in function.nodes:
            if node.op == "Const":
                continue
            kind = node.device if node not in lists and _can_compile(node, choice) else None
            earlier = [each.node for each in node.inputs if each.node in places] + node.after
            found = [places[each] for each in earlier if each is not None]
            # Compiled groups start late, so that they take in what is ready early.
            level = max((at + (other != kind) for at, other in found), default=0)
            places[node] = (max(level, int(kind is not None)), kind)
            groups[places[node]].append(node)
        # XLA has a form of its own for lists, so none may enter or leave a compiled group.
        crossing = {
            end
            for node in places
            for each in node.inputs
            if each.dtype == tf.variant and (each.node is None or places[each.node] != places[node])
            for end in (node, each.node)
        }
        if crossing <= lists:
            return [(key[1] is not None, groups[key]) for key in sorted(groups, key=lambda k: k[0])]
        lists |= crossing
        places.clear()
        groups.clear()


def compile_parts(function: Function, choice: Choice) -> None:
    """Replace each group of nodes that pays with the call of a compiled function."""
    groups = _groups(function, choice)
    group_of = {node: at for at, (_, nodes) in enumerate(groups) for node in nodes}
    used_outside = set(function.results) | {
        each
        for node, at in group_of.items()
        for each in node.inputs
        if each.node in group_of and group_of[each.node] != at
    }
    feed_arithmetic = {
        group_of[each.node]
        for node, at in group_of.items()
        if not node.must_run or not any(each.dtype == tf.resource for each in node.inputs)
        for each in node.inputs
        if each.node in group_of and group_of[each.node] != at
    }
    tensors: dict[Tensor, Tensor] = {}
    calls: dict[Node, Node] = {}
    function.nodes = [node for node in function.nodes if node.op == "Const"]
    for at, (can_compile, nodes) in enumerate(groups):
        for node in nodes:
            node.inputs = [tensors.get(each, each) for each in node.inputs]
            node.after = [calls.get(each, each) for each in node.after]
        if not (can_compile and choice.pays(Group(nodes, at not in feed_arithmetic))):
            function.nodes += nodes
            continue
        results = [each for node in nodes for each in node.outputs if each in used_outside]
        call = _call(function, nodes, results)
        tensors.update(zip(results, call.outputs, strict=True))
        calls.update(dict.fromkeys(nodes, call))
    function.results = [tensors.get(each, each) for each in function.results]
    function.prune()


def _call(function: Function, nodes: list[Node], results: list[Tensor]) -> Node:
    part, members = Function(function), set(nodes)
    own: dict[Tensor, Tensor] = {}

    def inside(tensor: Tensor) -> Tensor:
        if tensor not in own and tensor.node is not None and tensor.node.op == "Const":
            own[tensor] = part.copy(tensor.node, []).outputs[0]
        return own.get(tensor, tensor)

    for node in nodes:
        part.scope = node.name
        made = part.copy(node, list(map(inside, node.inputs)))
        made.device = ""
        own.update(zip(node.outputs, made.outputs, strict=True))
    part.parameters, part.results = list(part.captures.values()), [own[each] for each in results]
    taken, returned = (tuple(x.dtype for x in each) for each in (part.parameters, results))
    settings = {"Tin": taken, "Tout": returned, "_XlaMustCompile": True}
    texts = dict.fromkeys(("config", "config_proto", "executor_type"), "")
    attributes = {key: attribute(value) for key, value in {**settings, **texts}.items()}
    function.scope, function.device = "compiled", nodes[0].device
    op = "Stateful" * any(node.has_state for node in nodes) + "PartitionedCall"
    call = function.add(op, list(part.captures), attributes, returned)
    call.bodies = {"f": [part]}
    call.after = [each for node in nodes for each in node.after if each not in members]
    return call
