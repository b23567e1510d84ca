"""Rules for ops that compute: elementwise ones, reductions, products and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from spark_tf_runner._partition import sizes
from spark_tf_runner._partition.graphs.graph import Node
from spark_tf_runner._partition.rules.signatures import (
    Label,
    Signature,
    axes_in,
    each_axis,
    first_axis,
    from_the_right,
    rule,
)
from spark_tf_runner._partition.values import Combine, NoRuleError, Value

# Their arithmetic far exceeds their data, so splitting one pays even if its inputs are whole.
HEAVY = frozenset(
    """BatchMatMul BatchMatMulV2 BatchMatMulV3 Conv2D Conv2DBackpropFilter Conv2DBackpropInput
    Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNative
    DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput Einsum
    MatMul""".split()  # noqa: SIM905
)


@rule(
    """Abs Acos Acosh Add AddN AddV2 Angle AsString Asin Asinh Atan Atan2 Atanh BitwiseAnd
    BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs Conj
    Cos Cosh Digamma Div DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv
    FloorMod Greater GreaterEqual Imag Inv Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad
    LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum
    Mod Mul MulNoNan Neg NotEqual OnesLike Polygamma Pow Real RealDiv Reciprocal ReciprocalGrad
    Relu Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad
    Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad
    Square SquaredDifference StaticRegexReplace StringJoin StringLength StringLower StringStrip
    StringToHashBucketFast StringToHashBucketStrong StringToNumber Sub Tan Tanh TanhGrad
    TruncateDiv Xdivy Xlog1py Xlogy ZerosLike"""
)
def _elementwise(node: Node, x: Sequence[Value]) -> Signature:
    is_lenient = node.op in ("Equal", "NotEqual") and not node.flag("incompatible_shape_error")
    if is_lenient and x[0].rank and x[1].rank and x[0].axes != x[1].axes:
        raise NoRuleError  # It gives a single answer if the shapes do not fit.
    rank = max(each.rank for each in x)
    inputs = [from_the_right(each.axes, rank) for each in x]
    used = {label for labels in inputs for label in labels}
    shape = Signature(inputs, [range(rank)], broadcasts=True).output_shape(x, 0)
    ones = tuple(n if at in used else 1 for at, n in enumerate(shape))
    return Signature(inputs, [range(rank)], broadcasts=True, shapes=[ones])


@rule("Bitcast")
def _bitcast(node: Node, x: Sequence[Value]) -> Signature:
    given, made, labels = x[0].dtype.size, node.outputs[0].dtype.size, each_axis(x[0])
    if given < made:
        return Signature([[*labels[:-1], None]], [labels[:-1]])
    return Signature([labels], [labels + [None] * (given > made)])


@rule("Select")
def _select(node: Node, x: Sequence[Value]) -> Signature:
    return Signature(list(map(each_axis, x)), [each_axis(x[1])])


@rule("LookupTableFindV2")
def _look_up(node: Node, x: Sequence[Value]) -> Signature:
    if x[2].rank:
        raise NoRuleError
    return Signature([(), each_axis(x[1])], [each_axis(x[1])])


_COMBINES = {
    "Sum": Combine.SUM,
    "Mean": Combine.SUM,
    "Max": Combine.MAX,
    "Min": Combine.MIN,
    "All": Combine.ALL,
    "Any": Combine.ANY,
    "Prod": Combine.PRODUCT,
}


@rule("All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum")
def _reduction(node: Node, x: Sequence[Value]) -> Signature:
    labels, keeps = each_axis(x[0]), node.flag("keep_dims")
    if x[1].reduces_to is not None and x[1].numbers is None:
        left = x[1].reduces_to
        if not keeps or node.op != "Sum" or len(left) != len(labels):
            raise NoRuleError
        pairs = list(enumerate(zip(left, x[0].axes, strict=True)))
        unsure = [at for at, (n, had) in pairs if n not in (1, had) and not sizes.never_one(n)]
        kept = [None if n == 1 else at for at, (n, _) in pairs]
        return Signature([labels], [kept], fixed=unsure, shapes=[left])
    axes = axes_in(x[1], x[0].rank)
    output = [None if at in axes else at for at in range(x[0].rank) if keeps or at not in axes]
    shape = tuple(1 if at is None else x[0].axes[at] for at in output)
    has_parts = node.op in _COMBINES and (node.op != "Mean" or x[0].dtype.is_floating)
    combine = _COMBINES.get(node.op, Combine.SUM)
    return Signature([labels], [output], () if has_parts else axes, combine, shapes=[shape])


@rule("L2Loss")
def _half_sum_of_squares(node: Node, x: Sequence[Value]) -> Signature:
    return Signature([each_axis(x[0])], [()])


@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul")
def _matrix_product(node: Node, x: Sequence[Value]) -> Signature:
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    rank = max(x[0].rank, x[1].rank) - 2
    left = [*from_the_right(x[0].axes[:-2], rank), *("ki" if node.flag(flags[0]) else "ik")]
    right = [*from_the_right(x[1].axes[:-2], rank), *("jk" if node.flag(flags[1]) else "kj")]
    return Signature([left, right], [[*range(rank), *"ij"]], broadcasts=rank > 0)


@rule("Einsum")
def _einsum(node: Node, x: Sequence[Value]) -> Signature:
    given, made = node.text("equation").replace("...", ".").split("->")
    terms = list(zip(given.split(","), x, strict=True))
    rank = max((v.rank - len(term) + 1 for term, v in terms if "." in term), default=0)

    def labels(term: str, value: Value | None) -> list[Label]:
        before, dots, after = term.partition(".")
        between: Sequence[Label] = range(rank * len(dots))
        if dots and value is not None:
            between = from_the_right(value.axes[len(before) : value.rank - len(after)], rank)
        return [*before, *between, *after]

    return Signature([labels(*each) for each in terms], [labels(made, None)], broadcasts=rank > 0)


@rule("BiasAdd")
def _add_bias(node: Node, x: Sequence[Value]) -> Signature:
    channels = 1 if node.text("data_format") == "NCHW" else x[0].rank - 1
    return Signature([each_axis(x[0])], [each_axis(x[0])], fixed=[channels])


@rule("BiasAddGrad")
def _bias_gradient(node: Node, x: Sequence[Value]) -> Signature:
    channels = 1 if node.text("data_format") == "NCHW" else x[0].rank - 1
    return Signature([each_axis(x[0])], [[channels]], fixed=[channels])


@rule(
    """AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative ExtractImagePatches
    MaxPool MaxPool3D ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor
    ResizeNearestNeighborGrad ScaleAndTranslate SpaceToDepth"""
)
def _each_image(node: Node, x: Sequence[Value]) -> Signature:
    return Signature([first_axis(x[0].rank)], [first_axis(x[0].rank)])


@rule("BatchToSpaceND SpaceToBatchND")
def _dilate(node: Node, x: Sequence[Value]) -> Signature:
    """A dilated convolution works on one copy of the batch for each offset in a block."""
    rows, copies, had = first_axis(x[0].rank), math.prod(x[1].constants()), x[0].axes[0]
    length = had * copies if node.op == "SpaceToBatchND" else sizes.quotient(had, copies)
    return Signature([rows], [rows], shapes=[(length, *[None] * len(rows[1:]))], resized=[0])


@rule("DenseBincount")
def _count_in_each_row(node: Node, x: Sequence[Value]) -> Signature:
    if x[0].rank != 2 or not (x[2].rank == 2 or x[2].axes == (0,)):
        raise NoRuleError
    return Signature([[0, 1], (), [0, 1][: 2 * (x[2].rank == 2)]], [[0, None]], fixed=[1])


@rule("AdjustContrastv2 AdjustHue AdjustSaturation HSVToRGB LRN RGBToHSV")
def _each_image_in_place(node: Node, x: Sequence[Value]) -> Signature:
    labels = each_axis(x[0])
    return Signature([labels], [labels], fixed=labels[-3:])


@rule("LRNGrad MaxPool3DGrad MaxPoolGrad ResizeBicubicGrad ResizeBilinearGrad")
def _each_images_gradient(node: Node, x: Sequence[Value]) -> Signature:
    like = x[node.op.startswith("Resize")]
    return Signature([first_axis(v.rank) for v in x], [first_axis(like.rank)], shapes=[like.axes])


@rule("ImageProjectiveTransformV3")
def _transform_images(node: Node, x: Sequence[Value]) -> Signature:
    if not sizes.never_one(x[0].axes[0]) and x[1].axes[0] not in (1, x[0].axes[0]):
        raise NoRuleError
    transforms = [*from_the_right(x[1].axes[:1], 1), None]
    shape = (x[0].axes[0], *x[2].sizes(), x[0].axes[3])
    return Signature([first_axis(4), transforms], [first_axis(4)], broadcasts=True, shapes=[shape])


@rule("FusedBatchNormV3")
def _normalize_with_given_statistics(node: Node, x: Sequence[Value]) -> Signature:
    if node.flag("is_training"):
        raise NoRuleError
    labels = each_axis(x[0])
    return Signature([labels], [labels, *[[None]] * 5], labels[1:], Combine.FIRST)


@rule("FusedBatchNormGradV3")
def _gradient_with_given_statistics(node: Node, x: Sequence[Value]) -> Signature:
    if node.flag("is_training"):
        raise NoRuleError
    labels = each_axis(x[0])
    return Signature([labels, labels], [labels, *[[None]] * 4], labels[1:])


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def _kernel_gradient(node: Node, x: Sequence[Value]) -> Signature:
    rows = first_axis(x[0].rank)
    return Signature([rows, (), rows], [[None] * len(rows)], shapes=[x[1].sizes()])


@rule(
    """AvgPool3DGrad AvgPoolGrad Conv2DBackpropInput Conv3DBackpropInputV2
    DepthwiseConv2dNativeBackpropInput"""
)
def _input_gradient(node: Node, x: Sequence[Value]) -> Signature:
    rows, shape = first_axis(x[-1].rank), x[0].sizes()
    if len(shape) != len(rows):
        raise NoRuleError
    inputs = [*[()] * (len(x) - 1), rows]
    shapes = [(x[-1].axes[0], *shape[1:])]
    return Signature(inputs, [rows], shapes=shapes, operands={0: (shape, rows)})


@rule("LogSoftmax Softmax")
def _along_the_last_axis(node: Node, x: Sequence[Value]) -> Signature:
    labels = each_axis(x[0])
    return Signature([labels], [labels], fixed=labels[-1:])


@rule("FFT IFFT IRFFT RFFT TopKV2")
def _to_another_last_axis(node: Node, x: Sequence[Value]) -> Signature:
    labels = [*each_axis(x[0])[:-1], None]
    return Signature([labels], [labels] * len(node.outputs))


@rule("Cholesky MatrixBandPart MatrixInverse")
def _each_matrix(node: Node, x: Sequence[Value]) -> Signature:
    labels = each_axis(x[0])
    return Signature([labels], [labels], fixed=labels[-2:])


@rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(node: Node, x: Sequence[Value]) -> Signature:
    if node.op.startswith("Softmax") and (x[1].rank != 2 or 1 in (x[0].axes[0], x[1].axes[0])):
        raise NoRuleError
    inputs = list(map(each_axis, x))
    return Signature(inputs, [[0], [0, 1]], fixed=[1], broadcasts=node.op.startswith("Softmax"))


@rule("InTopKV2")
def _in_top(node: Node, x: Sequence[Value]) -> Signature:
    return Signature([[0, None], [0]], [[0]])


@rule("Cumprod Cumsum CumulativeLogsumexp ReverseV2 Roll")
def _along_given_axes(node: Node, x: Sequence[Value]) -> Signature:
    return Signature([each_axis(x[0])], [each_axis(x[0])], fixed=axes_in(x[-1], x[0].rank))


@rule("ReverseSequence")
def _reverse_sequences(node: Node, x: Sequence[Value]) -> Signature:
    labels = each_axis(x[0])
    rows, steps = (labels[node.number(name)] for name in ("batch_dim", "seq_dim"))
    return Signature([labels, [rows]], [labels], fixed=[steps])


@rule("UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentSum")
def _segments(node: Node, x: Sequence[Value]) -> Signature:
    ids, rest = each_axis(x[1]), each_axis(x[0])[x[1].rank :]
    count = x[2].sizes()[0] if x[2].numbers is not None else None
    # For a large table of which few rows are touched, sending those rows is cheaper.
    fixed = ids if sizes.elements(x[1].axes) < sizes.estimate(count) else ()
    combine = _COMBINES[node.op.removeprefix("UnsortedSegment")]
    shape = (count, *x[0].axes[x[1].rank :])
    return Signature([each_axis(x[0]), ids], [[None, *rest]], fixed, combine, shapes=[shape])


@rule("ScatterNd")
def _scatter_into_zeros(node: Node, x: Sequence[Value]) -> Signature:
    rows, shape = each_axis(x[0])[:-1], x[2].sizes()
    if not x[1].dtype.is_numeric or sizes.elements(x[1].axes) < sizes.elements(shape):
        raise NoRuleError
    updates = rows + [None] * (x[1].rank - len(rows))
    return Signature([[*rows, None], updates], [[None] * len(shape)], shapes=[shape])


@rule(
    """RandomStandardNormal RandomUniform RandomUniformInt StatelessRandomGammaV3
    StatelessRandomNormalV2 StatelessRandomUniformIntV2 StatelessRandomUniformV2
    StatelessTruncatedNormalV2 TruncatedNormal"""
)
def _draw(node: Node, x: Sequence[Value]) -> Signature:
    shape = x[0].sizes()
    return Signature([], [[None] * len(shape)], shapes=[shape])
