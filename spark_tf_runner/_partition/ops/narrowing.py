"""Putting off the exchange of a sum that is only multiplied into something smaller.

With LoRA, the gradient of a frozen kernel is such a sum. Only the gradients of the two small
matrices that follow from it need to be exchanged.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from spark_tf_runner._partition import splitting
from spark_tf_runner._partition.graphs.graph import Node, Tensor
from spark_tf_runner._partition.pieces import Pieces
from spark_tf_runner._partition.values import Combine, Value

# Each is linear in any one of its inputs.
_PRODUCTS = ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "MatMul")
_ON_THE_WAY = ("Identity", "Mul", "Reshape")


def _elements(tensor: Tensor) -> float:
    if tensor.shape is None:
        return math.inf
    return math.prod(math.inf if each is None else each for each in tensor.shape)


def narrows(
    tensor: Tensor, users: Mapping[Tensor, Sequence[Node]], results: Collection[Tensor]
) -> bool:
    """Return whether all its uses lead to products that together have under half its elements."""
    waiting, total = [tensor], 0.0
    while waiting:
        if (current := waiting.pop()) in results:
            return False
        for user in users[current]:
            if user.op in _PRODUCTS:
                total += _elements(user.outputs[0])
            elif user.op in _ON_THE_WAY:
                waiting.append(user.outputs[0])
            elif user.op != "Shape":
                return False
    return 0 < total < _elements(tensor) / 2 < math.inf


def on_terms(pieces: Pieces, node: Node, x: Sequence[Value]) -> list[Value] | None:
    """Run the op on each replica's term of the sum, if all its other inputs are whole."""
    lacking = [each for each in x if each.whole is None]
    if node.op not in (*_PRODUCTS, *_ON_THE_WAY) or len(lacking) != 1:
        return None
    if not lacking[0].is_plain_sum or _elements(node.outputs[0]) == math.inf:
        return None
    count = len(pieces.parts)
    given = [each.parts if each.whole is None else [each.whole] * count for each in x]
    parts = pieces.each(
        lambda part: pieces.function.copy(node, [each[part] for each in given]).outputs[0]
    )
    shape = pieces.shape_of(parts[0], node.outputs[0].shape)
    return [splitting.partial(pieces, parts, shape, Combine.SUM)]
