"""Comparing the ranks' traces of a step, and allowing for what only some of them report.

The *core* of a step is all that leads to its results or changes a variable. It must be the same on
all ranks. The rest, such as prints, summaries and assertions, need not be.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from spark_tf_runner._partition.graphs import reading
from spark_tf_runner._partition.graphs.graph import READS, Function, Node, Tensor, attribute
from spark_tf_runner._partition.rewriting import OWN, writes_summary

# These attributes are names, or are made the same by other means.
_NOT_COMPARED = frozenset({"f", "message", "seed", "seed2", "shared_name", "token"})
_Place = tuple[
    int, int
]  # The number of a node of the core and of its output; or -1 and an input's.


def _changes_state(node: Node) -> bool:
    if node.bodies:
        return any(_changes_state(each) for each in node.inner_nodes() if not each.bodies)
    has_resource = any(each.dtype == tf.resource for each in node.inputs)
    return has_resource and node.op not in READS and not writes_summary(node)


def core_of(function: Function) -> list[Node]:
    used, kept = {each.node for each in function.results}, []
    for node in reversed(function.nodes):
        if node in used or (node.has_state and _changes_state(node)):
            kept.append(node)
            used.update(each.node for each in node.inputs)
    return kept[::-1]


def _checksums(
    nodes: Iterable[Node], known: dict[Tensor, int], *, with_settings: bool
) -> list[int]:
    """Return a checksum for each node, which covers its inputs. Inputs count by their first use."""
    found = []
    for node in nodes:
        parts: list[object] = [node.op, [each.shape for each in node.outputs]]
        for each in node.inputs:
            parts.append(known.get(each) or known.setdefault(each, len(known) + 1))
        for body in (each for bodies in node.bodies.values() for each in bodies):
            inner = core_of(body) if with_settings else body.nodes
            parts.append(_checksums(inner, {}, with_settings=with_settings))
            parts.append(_checksums(body.nodes, {}, with_settings=False))
        checksum = zlib.crc32(repr(parts).encode())
        for key in sorted(node.attributes) if with_settings else ():
            if key not in _NOT_COMPARED and key[0] != "_" and not node.attributes[key].func.name:
                checksum = zlib.crc32(node.attributes[key].SerializeToString(), checksum)
        known.update({each: checksum + at for at, each in enumerate(node.outputs)})
        found.append(checksum)
    return found


@dataclass(frozen=True)
class Outline:
    """What a rank tells the others of its trace.

    Attributes:
        core: A checksum for each node of the core.
        rest: One for all other nodes, which leaves out their texts and settings.
        reported: The tensors of the core that the rest uses.
    """

    core: Sequence[int]
    rest: int
    reported: Sequence[_Place]


class Trace:
    """One rank's trace of a step.

    Attributes:
        core: The nodes of its core.
        captured: The parameters after the batch's that the core uses, in the order of first use.
    """

    def __init__(self, function: Function, batch_inputs: int) -> None:
        self.function, self.core = function, core_of(function)
        self._batch = function.parameters[:batch_inputs]
        outside = set(function.parameters[batch_inputs:])
        used = (each for node in self.core for each in node.inputs if each in outside)
        self.captured = list(dict.fromkeys(used))
        self._places: dict[Tensor, _Place] = {x: (-1, at) for at, x in enumerate(self._batch)}
        for number, node in enumerate(self.core):
            self._places.update({each: (number, at) for at, each in enumerate(node.outputs)})
        members = set(self.core)
        self._rest = [node for node in function.nodes if node not in members]

    def outline(self, contents: Mapping[Tensor, int]) -> Outline:
        """`contents` has a checksum for each captured tensor that is a constant."""
        known = {**{each: at + 1 for at, each in enumerate(self._batch)}, **contents}
        core = _checksums(self.core, known, with_settings=True)
        rest = zlib.crc32(repr(_checksums(self._rest, known, with_settings=False)).encode())
        used = (each for node in self._rest for each in node.inputs)
        return Outline(core, rest, sorted({self._places[x] for x in used if x in self._places}))

    def allow_for_others(self, outlines: Sequence[Outline]) -> None:
        """If the ranks' rests differ, give all ranks the exchanges that any of them needs.

        The rest then takes only whole values, and the core does not wait for it.
        """
        if len({each.rest for each in outlines}) < 2:
            return
        function, wanted = self.function, {place for each in outlines for place in each.reported}
        nodes, function.nodes = function.nodes, []
        wholes: dict[Tensor, Tensor] = {}
        members = set(self.core)

        def make_whole(tensors: Sequence[Tensor]) -> None:
            for each in tensors:
                if self._places[each] in wanted and each.dtype != tf.resource:
                    wholes[each] = function.add("Whole", [each], {}, [each.dtype]).outputs[0]

        make_whole(self._batch)
        for node in nodes:
            function.nodes.append(node)
            if node in members:
                make_whole(node.outputs)
                continue
            node.inputs = [wholes.get(each, each) for each in node.inputs]
            for each in (node, *node.inner_nodes()):
                each.attributes = {**each.attributes, OWN: attribute(True)}
        reading.order_effects(function)
        for node in self.core:
            node.after = list(_in_core(node.after, members))


def _in_core(nodes: Iterable[Node], core: set[Node]) -> Iterable[Node]:
    """Yield those that the core may wait for. A read of a variable itself waits only for writes."""
    for node in nodes:
        if node in core or node.op == "ReadVariableOp":
            yield node
        else:
            yield from _in_core(node.after, core)
