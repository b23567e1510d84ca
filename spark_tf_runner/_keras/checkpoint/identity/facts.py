"""Facts are what a state keeps of the values and the code that it was trained with.

Each has a value that is compared, and words for it that are not. They are a stored format.
"""

from __future__ import annotations

import itertools
import math
import os
import time
import types
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._input.batching import hashing
from spark_tf_runner._keras import variables
from spark_tf_runner._keras.checkpoint.identity import bytecode, references
from spark_tf_runner._keras.checkpoint.identity.references import Place
from spark_tf_runner._keras.keras_types import Variable

# A list of floats has some sums, and then the size against which their rounding is judged.
Value: TypeAlias = "int | str | list[float] | None"
# Statistics that another number of ranks has added up differ by less than this share.
_ROUNDING = 1e-5
_BLOCK, _DAY = 4096, 86400
_MOST_MAPPED_BYTES = 1 << 30  # A larger memory-mapped array counts by the time of its file.
_NOT_COMPARED = {"verbose", "filepath", "monitor_op", "_model"}
_ANY_MEMBER = {"getattr", "vars", "asdict", "attrgetter", "__dict__"}


class Fact(NamedTuple):
    """`words` complete "... differs". If the value means something to a user, it `is_shown`."""

    words: str
    value: Value
    is_shown: bool = False


def setting(name: str, value: object) -> Fact:
    return Fact(name, repr(value), True)


def _are_alike(one: Value, other: Value) -> bool:
    if not (isinstance(one, list) and isinstance(other, list) and len(one) == len(other)):
        return one == other
    return all(abs(x - y) <= _ROUNDING * one[-1] for x, y in zip(one, other, strict=True))


def difference(before: Sequence[Sequence[object]], now: Sequence[Fact]) -> str:
    """The first difference in words, to complete "because ...". It is empty if there is none."""
    for was, has in itertools.zip_longest(map(Fact._make, before), now):
        if was is None or has is None:
            return f"{has.words} is new" if was is None else f"{was.words} is gone"
        if not _are_alike(was.value, has.value):
            if was.is_shown and was.words == has.words:
                return f"{has.words} was {was.value} and is now {has.value}"
            if was.words != has.words:
                return f"it has {has.words} where it had {was.words}"
            return f"{has.words} has changed"
    return ""


def _pattern(length: int, factor: float) -> Array:
    return np.cos(np.square(np.arange(1, length + 1) % 100_003) * factor)


_PATTERNS = np.stack([_pattern(_BLOCK, 0.7), _pattern(_BLOCK, 1.9)], 1).astype(np.float32)


def _sums_of(array: Array) -> Value:
    """Any change of the numbers shows in these sums, but rounding does not."""
    flat = np.asarray(array, np.float32).reshape(-1)
    whole = len(flat) // _BLOCK * _BLOCK
    with np.errstate(all="ignore"):
        rest = flat[whole:] @ _PATTERNS[: len(flat) - whole]
        of_blocks = np.vstack([flat[:whole].reshape(-1, _BLOCK) @ _PATTERNS, rest])
        sums = [*_pattern(len(of_blocks), 0.7) @ of_blocks, math.sqrt(flat @ flat)]
    return list(map(float, sums)) if np.isfinite(sums).all() else hashing.digest([flat])


def of_variable(variable: Variable, words: str) -> Fact:
    array = variables.value_of(variable)
    is_float = variables.unwrap(variable).dtype.is_floating
    return Fact(words, _sums_of(array) if is_float else variables.digest([variable]))


def _digest(value: object) -> int:
    """Raises TypeError unless it is data, as opposed to code or another kind of object."""
    if isinstance(value, np.memmap) and value.filename and value.nbytes > _MOST_MAPPED_BYTES:
        return zlib.crc32(repr([value.shape, os.stat(value.filename).st_mtime_ns]).encode())
    if isinstance(value, tf.Tensor) or hasattr(type(value), "to_numpy"):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(repr(value.shape).encode(), hashing.digest([value]) if value.size else 0)
    if isinstance(value, np.ndarray):
        parts: list[object] = [_digest(each) for each in value.ravel()]
    elif isinstance(value, dict):
        parts = [(_digest(key), _digest(each)) for key, each in value.items()]
    elif isinstance(value, list | tuple):
        is_flat = set(map(type, value)) <= {int, float, bool}
        parts = list(value if is_flat else map(_digest, value))
    elif isinstance(value, set | frozenset):
        parts = list(sorted(map(_digest, value)))  # noqa: C413
    elif _is_incidental(value):
        parts = []
    elif isinstance(value, str | bytes | int | float | range | np.generic | None):
        parts = [value.item() if isinstance(value, np.generic) else value]
    else:
        raise TypeError
    return zlib.crc32(repr(parts).encode())


def _is_incidental(value: object) -> bool:
    """Whether it is a path or the time, which an unchanged program may choose anew."""
    if isinstance(value, float):
        return abs(value - time.time()) < _DAY
    return isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isabs(value))


def _of_value(words: str, value: object) -> Fact:
    if isinstance(value, bool | int | float | str | None) and not _is_incidental(value):
        is_short = len(repr(value)) <= 40 and not isinstance(value, str)  # Text may be a secret.
        return setting(words, value) if is_short else Fact(words, _digest(value))
    if isinstance(value, types.FunctionType) and references.is_users(value):
        return Fact(f"the code of {words}", bytecode.read(value.__code__).digest)
    try:
        return Fact(words, _digest(value))
    except Exception:  # It is no data, and may do anything when it is read as such.
        has_name = isinstance(value, type | types.ModuleType | types.FunctionType | np.ufunc)
        named = value if has_name or isinstance(value, types.BuiltinFunctionType) else type(value)
        return Fact(words, None if references.is_users(named) else getattr(named, "__name__", ""))


def _is_compared(place: Place) -> bool:
    """Keras gives each callback `params` and `validation_data`, but users have such names too."""
    name, value = place.path.rpartition(".")[2], place.value
    is_of_keras = isinstance(value, dict) and value.keys() == {"verbose", "epochs", "steps"}
    if name in ("params", "validation_data"):
        return not (value is None or is_of_keras)
    return name not in _NOT_COMPARED


def within_reach(roots: Sequence[Place], members: Iterable[str] = ()) -> list[Place]:
    """The places that facts are made of. A model's parts show in its step and its weights.

    An attribute that no code within reach names is left out, such as most of a run's settings.
    `members` are the names that other code uses.
    """
    named = set(members)

    def counts(place: Place) -> bool:
        is_used = not place.member or place.member in named or not named.isdisjoint(_ANY_MEMBER)
        return is_used and _is_compared(place)

    def enters(place: Place) -> bool:
        is_data = isinstance(place.value, list | tuple) and len(place.value) > 100
        return counts(place) and not (is_data or references.is_part_of_a_model(place.value))

    while True:
        places = list(filter(counts, references.walk(roots, enters)))
        if (words := {x for code in references.code_in(places) for x in code.words}) <= named:
            return places
        named |= words


def of_places(places: Iterable[Place]) -> Iterator[Fact]:
    known: dict[int, Fact] = {}  # Several functions may refer to one large array.
    for path, _, value, *_ in places:
        if not isinstance(value, np.ndarray):
            yield _of_value(path, value)
        elif id(value) in known:
            yield known[id(value)]._replace(words=path)
        else:
            yield known.setdefault(id(value), _of_value(path, value))
