"""Lengths of axes that are known only when the graph runs, such as the batch size.

A size is an integer or a polynomial in such unknowns. That is enough to see that an axis of
`2 * batch * steps` elements holds whole rows, whatever the numbers turn out to be.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from spark_tf_runner._partition.graphs.graph import Function, Tensor

_numbers = itertools.count()
_USUAL_LENGTH = 32


@dataclass(eq=False)
class Unknown:
    """A length that is never negative.

    Attributes:
        source: The scalar that holds it, or with an `axis`, a tensor that is so long there.
        estimate: A likely value. It decides only what is cheaper, and never what is right.
        above_one: Whether it is sure to be at least 2, so that it cannot be broadcast.
    """

    source: Tensor
    axis: int | None = None
    estimate: int = _USUAL_LENGTH
    above_one: bool = False
    number: int = field(default_factory=lambda: next(_numbers))

    def as_size(self) -> Polynomial:
        return Polynomial({(self,): 1})


_Product: TypeAlias = tuple[Unknown, ...]


class Polynomial:
    """A sum of products of unknowns, each with a whole factor. It is never just a constant."""

    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[_Product, int]) -> None:
        self.terms = terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        return _sum(
            (tuple(sorted(left + right, key=lambda each: each.number)), factor * other_factor)
            for left, factor in self.terms.items()
            for right, other_factor in _terms(other).items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other


Size: TypeAlias = "int | Polynomial"
Shape: TypeAlias = "tuple[Size, ...]"
# A shape of which some lengths are not known even as polynomials.
LooseShape: TypeAlias = "tuple[Size | None, ...]"


def _terms(size: Size) -> Mapping[_Product, int]:
    return size.terms if isinstance(size, Polynomial) else {(): size} if size else {}


def _sum(terms: Iterable[tuple[_Product, int]]) -> Size:
    total: dict[_Product, int] = {}
    for unknowns, factor in terms:
        total[unknowns] = total.get(unknowns, 0) + factor
    kept = {unknowns: factor for unknowns, factor in total.items() if factor}
    return Polynomial(kept) if any(kept) else kept.get((), 0)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for each in sizes:
        result = result * each
    return result


def quotient(size: Size | None, divisor: Size | None) -> Size | None:
    """Return `size / divisor` if that is a whole number whatever the unknowns are, or else None."""
    if size is None or divisor is None or divisor == 0:
        return None
    if size == divisor:
        return 1
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    if len(_terms(divisor)) > 1:
        return None
    ((removed, by),) = _terms(divisor).items()
    divided = []
    for unknowns, factor in _terms(size).items():
        if factor % by or Counter(removed) - Counter(unknowns):
            return None
        divided.append((tuple((Counter(unknowns) - Counter(removed)).elements()), factor // by))
    return _sum(divided)


def least(size: Size | None) -> float:
    """Return a number that the size is sure to reach, which may be minus infinity."""
    if size is None or any(factor < 0 and unknowns for unknowns, factor in _terms(size).items()):
        return -math.inf
    return sum(
        factor * math.prod(2 * each.above_one for each in unknowns)
        for unknowns, factor in _terms(size).items()
    )


def never_one(size: Size | None) -> bool:
    """Return whether an axis of this length is sure not to be broadcast."""
    if not isinstance(size, Polynomial):
        return size is not None and size != 1
    if len(size.terms) > 1:
        return least(size) > 1
    ((unknowns, factor),) = size.terms.items()
    return factor > 1 or any(each.above_one for each in unknowns)


def estimate(size: Size | None) -> int:
    if not isinstance(size, Polynomial):
        return _USUAL_LENGTH if size is None else size
    return sum(
        factor * math.prod(each.estimate for each in unknowns)
        for unknowns, factor in size.terms.items()
    )


def elements(shape: LooseShape | None) -> int:
    """Return an estimate of how many elements a tensor of this shape has."""
    return math.prod(map(estimate, shape or ()))


def unknowns_of(size: Size | None) -> list[Unknown]:
    return [each for term in size.terms for each in term] if isinstance(size, Polynomial) else []


def is_known_in(size: Size | None, function: Function) -> bool:
    """Return whether the size has a value there. One from inside a loop has none outside it."""
    return all(function.can_see(each.source.function) for each in unknowns_of(size))
