"""A graph of TensorFlow's ops as plain Python objects.

Both the traced step and its rewritten form are held in this way. TensorFlow's own graph objects
take several times as long to build, as they infer shapes that the rewrite knows already.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from spark_tf_runner._patches import registry

Attribute: TypeAlias = "tf.compat.v1.AttrValue"
Setting: TypeAlias = "bool | int | str | tf.DType | tuple[tf.DType, ...]"
StaticShape: TypeAlias = "tuple[int | None, ...] | None"

# These have state, but running one changes nothing that a later op could see.
READS = frozenset(
    """LookupTableExportV2 LookupTableFindV2 LookupTableSizeV2 ReadVariableOp ResourceGather
    ResourceGatherNd VarIsInitializedOp VariableShape""".split()  # noqa: SIM905
)


@dataclass(eq=False, slots=True)
class Tensor:
    """An output of a node, or without a `node`, a parameter of a function."""

    function: Function
    dtype: tf.DType
    shape: StaticShape = None
    node: Node | None = None


@dataclass(eq=False, slots=True)
class Node:
    """One op.

    Attributes:
        after: The nodes that must have run before it, beside those that make its inputs.
        bodies: For a loop, a branch or a call, the functions that each attribute names.
        work: An estimate of its arithmetic. For a loop, that of one turn is in the body.
        is_piece: Whether it works on one replica's part only.
    """

    op: str
    name: str
    inputs: list[Tensor]
    attributes: Mapping[str, Attribute]
    device: str = ""
    outputs: list[Tensor] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)
    bodies: dict[str, list[Function]] = field(default_factory=dict)
    work: int = 0
    is_piece: bool = False

    @property
    def has_state(self) -> bool:
        return has_state(self.op)

    @property
    def must_run(self) -> bool:
        """Whether it has an effect, so that it runs even if nothing uses its outputs."""
        if self.bodies:
            return any(each.must_run for each in self.inner_nodes())
        return self.has_state and self.op not in READS and not self.op.startswith(_UNUSED_DRAWS)

    def inner_nodes(self) -> Iterator[Node]:
        for bodies in self.bodies.values():
            for body in bodies:
                yield from body.all_nodes()

    def flag(self, name: str) -> bool:
        return name in self.attributes and bool(self.attributes[name].b)

    def number(self, name: str) -> int:
        return int(self.attributes[name].i) if name in self.attributes else 0

    def text(self, name: str) -> str:
        return str(self.attributes[name].s.decode()) if name in self.attributes else ""


_UNUSED_DRAWS = ("Random", "TruncatedNormal")  # TensorFlow skips such a draw if nothing uses it.


@functools.cache
def definition(op: str) -> tf.compat.v1.OpDef | None:
    """Return what TensorFlow knows of an op, or None for one of this package's own."""
    return registry.OP_DEFINITIONS.get()(op)


@functools.cache
def has_state(op: str) -> bool:
    found = definition(op)
    return found is not None and bool(found.is_stateful)


def attribute(value: Setting) -> Attribute:
    made = tf.compat.v1.AttrValue()
    if isinstance(value, bool):
        made.b = value
    elif isinstance(value, int):
        made.i = value
    elif isinstance(value, str):
        made.s = value.encode()
    elif isinstance(value, tuple):
        made.list.SetInParent()
        made.list.type.extend(each.as_datatype_enum for each in value)
    else:
        made.type = value.as_datatype_enum
    return made


@functools.cache
def _inferred(
    op: str,
    inputs: tuple[tf.DType | tuple[tf.DType, ...], ...],
    given: tuple[tuple[str, Setting], ...],
) -> tuple[dict[str, Attribute], list[tf.DType]]:
    """Return all attributes of an op with such inputs, and the types of its outputs."""
    known, settings = definition(op), dict(given)
    assert known is not None, op
    for argument, kind in zip(known.input_arg, inputs, strict=True):
        if isinstance(kind, tuple):
            settings[argument.number_attr], kind = len(kind), kind[0]
        if argument.type_attr:
            settings[argument.type_attr] = kind
    attributes = {x.name: x.default_value for x in known.attr if x.HasField("default_value")}
    attributes.update({name: attribute(value) for name, value in settings.items()})
    outputs = []
    for argument in known.output_arg:
        kind = attributes[argument.type_attr].type if argument.type_attr else argument.type
        count = attributes[argument.number_attr].i if argument.number_attr else 1
        outputs += [tf.as_dtype(kind)] * count
    return attributes, outputs


class Function:
    """Nodes in an order in which they can run.

    A node may take a tensor of an enclosing function, which then becomes one of the `captures`.

    Attributes:
        captures: The parameter that stands for each such tensor.
        scope: The name, and `device` the device, that new nodes get.
    """

    def __init__(self, parent: Function | None = None) -> None:
        self.parent = parent
        self.parameters: list[Tensor] = []
        self.nodes: list[Node] = []
        self.results: list[Tensor] = []
        self.captures: dict[Tensor, Tensor] = {}
        self.scope, self.device = "step", ""
        self._constants: dict[tuple[tf.DType, tuple[int, ...], bytes], Tensor] = {}

    def can_see(self, other: Function) -> bool:
        return other is self or (self.parent is not None and self.parent.can_see(other))

    def all_nodes(self) -> Iterator[Node]:
        """Yield its nodes, and those of the loops and branches among them."""
        for node in self.nodes:
            yield node
            if node.bodies:
                yield from node.inner_nodes()

    def parameter(self, dtype: tf.DType, shape: StaticShape = None) -> Tensor:
        self.parameters.append(Tensor(self, dtype, shape))
        return self.parameters[-1]

    def local(self, tensor: Tensor) -> Tensor:
        if tensor.function is self:
            return tensor
        assert self.parent is not None
        outer = self.parent.local(tensor)
        if outer not in self.captures:
            self.captures[outer] = Tensor(self, outer.dtype)
        return self.captures[outer]

    def add(
        self,
        op: str,
        inputs: Sequence[Tensor],
        attributes: Mapping[str, Attribute],
        outputs: Sequence[tf.DType],
    ) -> Node:
        node = Node(op, self.scope, list(map(self.local, inputs)), attributes, self.device)
        node.outputs = [Tensor(self, dtype, None, node) for dtype in outputs]
        self.nodes.append(node)
        return node

    def copy(self, node: Node, inputs: Sequence[Tensor]) -> Node:
        """Add the same op on other inputs."""
        made = self.add(node.op, inputs, node.attributes, [each.dtype for each in node.outputs])
        made.device, made.bodies = node.device or made.device, node.bodies
        return made

    def ops(self, op: str, *inputs: Tensor | list[Tensor], **settings: Setting) -> list[Tensor]:
        """Add an op by its name in `tf.raw_ops`, and return its outputs."""
        kinds = tuple(
            tuple(x.dtype for x in each) if isinstance(each, list) else each.dtype
            for each in inputs
        )
        flat = [x for each in inputs for x in (each if isinstance(each, list) else [each])]
        return self.add(op, flat, *_inferred(op, kinds, tuple(settings.items()))).outputs

    def op(self, op: str, *inputs: Tensor | list[Tensor], **settings: Setting) -> Tensor:
        return self.ops(op, *inputs, **settings)[0]

    def constant(self, value: ArrayLike, dtype: tf.DType = tf.int32) -> Tensor:
        array = np.asarray(value, dtype.as_numpy_dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            content = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(array))
            node = self.add("Const", [], {"dtype": attribute(dtype), "value": content}, [dtype])
            node.device, self._constants[key] = "", node.outputs[0]
        return self._constants[key]

    def cast(self, tensor: Tensor, dtype: tf.DType) -> Tensor:
        return tensor if tensor.dtype == dtype else self.op("Cast", tensor, DstT=dtype)

    def inline(self, callee: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Add copies of the callee's nodes, and return what stands for its results."""
        tensors, nodes = dict(zip(callee.parameters, inputs, strict=True)), {}
        for node in callee.nodes:
            nodes[node] = made = self.copy(node, [tensors[each] for each in node.inputs])
            made.after = [nodes[each] for each in node.after]
            tensors.update(zip(node.outputs, made.outputs, strict=True))
        return [tensors[each] for each in callee.results]

    def prune(self) -> None:
        """Drop the nodes that neither have an effect nor lead to a result."""
        used, kept = {each.node for each in self.results}, []
        for node in reversed(self.nodes):
            if node in used or node.must_run:
                kept.append(node)
                used.add(node)
                used.update(each.node for each in node.inputs)
        self.nodes = kept[::-1]
        for node in self.nodes:
            if node.after:
                node.after = [each for each in node.after if each in used]
