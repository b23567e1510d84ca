"""Deciding which parts of a step XLA compiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from spark_tf_runner._input.pipelines.map_functions import op_types
from spark_tf_runner._partition.graphs.compiling import Choice, Group
from spark_tf_runner._partition.graphs.graph import Node
from spark_tf_runner._partition.rules.arithmetic_rules import HEAVY
from spark_tf_runner._patches import registry

# A shorter fit would spend more on compiling than it got back. The gradients take about as long to
# compile as 200 steps take to run, and gain up to a fifth. The update has few ops to compile.
MIN_STEPS_FOR_GRADIENTS, MIN_STEPS_FOR_UPDATE = 2000, 200
_LARGE = 100_000  # An update gains only where memory traffic, not the number of ops, is its cost.

# Ops that XLA runs about as fast as TensorFlow's CPU kernels, or faster by fusing them.
# Convolutions, gathers and string ops are missing on purpose. So are random ops, which take
# several times as long under XLA, and draw other numbers from the same seed.
_GAINS = frozenset(
    """Abs AddN AddV2 All Any ArgMax BiasAdd BiasAddGrad BroadcastGradientArgs BroadcastTo Cast
    ConcatOffset ConcatV2 Const DivNoNan DynamicStitch Elu EluGrad Equal Erf Exp ExpandDims Fill
    Floor FloorDiv FloorMod Greater GreaterEqual Identity LeakyRelu LeakyReluGrad Less LessEqual Log
    Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr MatMul Max Maximum Mean Min Minimum Mul
    MulNoNan Neg NotEqual OneHot OnesLike Pack Pad Pow Prod Range Rank ReadVariableOp RealDiv
    Reciprocal Relu Relu6 Relu6Grad ReluGrad Reshape Round Rsqrt RsqrtGrad Select SelectV2 Selu
    SeluGrad Shape ShapeN Sigmoid SigmoidGrad Sign Size Slice Softmax SoftmaxCrossEntropyWithLogits
    Softplus SoftplusGrad SparseSoftmaxCrossEntropyWithLogits Split SplitV Sqrt SqrtGrad Square
    SquaredDifference Squeeze StridedSlice StridedSliceGrad Sub Sum Tanh TanhGrad Tile Transpose
    Unpack ZerosLike ArgMin BatchMatMulV2 Bitcast BitwiseAnd BitwiseOr Ceil ClipByValue Cos Einsum
    Erfc Expm1 IsFinite IsNan L2Loss Sin Softsign SoftsignGrad Xdivy Xlogy InvertPermutation
    ReverseV2
    """.split()  # noqa: SIM905
)
# What the loop of a recurrent layer consists of. Other loops may lack the bound that XLA needs.
_LOOPS = frozenset({"While", "StatelessWhile"})
_IN_LOOPS = frozenset(
    """EmptyTensorList TensorListElementShape TensorListFromTensor TensorListGetItem
    TensorListLength TensorListPopBack TensorListPushBack TensorListReserve TensorListSetItem
    TensorListStack VariableShape
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class XlaPolicy:
    """What XLA compiles of a step. By default it compiles nothing."""

    everything: bool = False  # All that it can, as plain Keras would.
    update: bool = False  # The update of large weights.
    gradients: bool = False  # The forward and backward pass, if all of their ops gain by it.


def on_cpus(steps: float, *, fixed_shapes: bool) -> XlaPolicy:
    """The policy where the user has left the choice open, and so many steps are expected."""
    gradients = fixed_shapes and steps >= MIN_STEPS_FOR_GRADIENTS
    return XlaPolicy(update=steps >= MIN_STEPS_FOR_UPDATE, gradients=gradients)


def _gains(node: Node) -> bool:
    """One gather is let through: that from a shape, which costs nothing."""
    if node.op == "GatherV2":
        source = node.inputs[0]
        return source.dtype == tf.int32 and source.node is not None and source.node.op == "Shape"
    return node.op in _GAINS


def _all_gain(core: Sequence[Node], recurrent_layers: int) -> bool:
    """Whether the step's arithmetic would be compiled in one piece, and run faster for it."""
    nodes = [each for node in core for each in (node, *node.inner_nodes())]
    others = [x.op for x in nodes if not x.must_run or x.bodies if not _gains(x)]
    loops = sum(each in _LOOPS for each in others)
    return set(others) <= _LOOPS | _IN_LOOPS and loops in (0, 2 * recurrent_layers)


@functools.cache
def _has_kernel(op: str) -> bool:
    if op not in _GAINS:
        # TensorFlow lists XLA's kernels only once it has compiled something.
        with tf.init_scope():
            _start_xla()
        kernels = registry.KERNELS_OF_AN_OP.get()(op).kernel
        return any(each.device_type.startswith("XLA_") for each in kernels)
    return True


@functools.cache
def _start_xla() -> None:
    tf.function(lambda x: -x, jit_compile=True, autograph=False)(tf.constant(0.0))


def can_compile(traced: tf.types.experimental.ConcreteFunction) -> bool:
    """Whether XLA has a kernel for each op of a trace."""
    has_text = any(each.dtype == tf.string for each in (*traced.inputs, *traced.outputs))
    return not has_text and all(map(_has_kernel, op_types(traced) - {"Placeholder"}))


def if_it_can(function: Callable[[object], object]) -> Callable[[object], object]:
    """Return the function so that, inside a trace, XLA compiles it if it has all of its ops."""

    def call(data: object) -> object:
        if tf.executing_eagerly():
            return function(data)
        traced = tf.function(function, jit_compile=True, autograph=False).get_concrete_function(
            data
        )
        return traced(data) if can_compile(traced) else function(data)

    return call


def choice(policy: XlaPolicy, core: Sequence[Node], recurrent_layers: int) -> Choice | None:
    """What the partitioner gives to XLA of a step with these ops, or None if nothing."""
    if policy.everything:
        return Choice(lambda node: _has_kernel(node.op), lambda group: group.work > 0)
    gradients = policy.gradients and _all_gain(core, recurrent_layers)

    def pays(group: Group) -> bool:
        nodes = [each for node in group.nodes for each in (node, *node.inner_nodes())]
        if any(each.op in HEAVY for each in nodes):
            return gradients
        return group.is_update and sum(each.work >= _LARGE for each in nodes) > 2

    def takes(node: Node) -> bool:
        return _gains(node) or (gradients and node.op in _LOOPS | _IN_LOOPS)

    return Choice(takes, pays) if policy.update else None
