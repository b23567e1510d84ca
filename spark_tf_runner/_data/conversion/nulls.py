"""Putting the values that `fill` gives in the place of a column's nulls."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from spark_tf_runner._data.conversion import columns
from spark_tf_runner._data.conversion.columns import ITEMS, Column, ColumnIndex, ColumnPath
from spark_tf_runner.errors import ConfigError


class _Nan(float):
    """A NaN that equals itself, since what has been converted is looked up by its `fill`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Nan)

    def __hash__(self) -> int:
        return 0


def _hashable(value: object) -> object:
    """Return plain Python values, with tuples for lists."""
    plain = getattr(value, "toArray", lambda: value)()
    if isinstance(plain, np.ndarray) and plain.ndim == 1:
        return tuple(plain.tolist())
    plain = plain.tolist() if isinstance(plain, np.ndarray | np.generic) else plain
    if isinstance(plain, float) and math.isnan(plain):
        return _Nan(plain)
    return tuple(map(_hashable, plain)) if isinstance(plain, list | tuple) else plain


def by_path(index: ColumnIndex, fill: object, *, all_known: bool) -> dict[ColumnPath, object]:
    """Look up the columns of `fill`. Unless `all_known`, those that are absent are passed over."""
    if fill is None:
        return {}
    if not isinstance(fill, Mapping):
        raise ConfigError(
            f"fill must map columns to the value for their nulls, as in {{'age': 0}}; got {fill!r}."
        )
    found = {}
    for name, given in fill.items():
        if all_known or index.has(name):
            for leaf in columns.leaves(index.find(name)):
                found[leaf.path] = value = _hashable(given)
                _check(leaf._replace(fill=value))
    return found


def _check(column: Column) -> None:
    depth = column.path.count(ITEMS) + columns.is_vector(column.type)
    is_real = columns.is_real(column.type)
    kind = (
        pa.float64() if is_real else pa.int64() if pa.types.is_decimal(column.type) else column.type
    )
    for _ in range(depth if isinstance(column.fill, tuple) else 0):
        kind = pa.list_(kind)
    try:
        back = pa.scalar(column.fill, kind)
        is_rounded = isinstance(column.fill, float) and not is_real and back.as_py() != column.fill
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        is_rounded = True
    if is_rounded or column.fill is None:
        raise ConfigError(
            f"fill has {column.fill!r} for {column.name!r}, which holds {column.type}. "
            "Give a value of that type, or cast the column."
        )


def whole_list(column: Column) -> tuple[object, ...]:
    """Return what a null list becomes: the given list, or else an empty one."""
    return column.fill if isinstance(column.fill, tuple) else ()


def fills_items(column: Column) -> bool:
    """Return whether `fill` also covers nulls inside the column's lists, if it has any."""
    is_list = isinstance(column.fill, tuple)
    return column.fill is not None and not (is_list and ITEMS in column.path)


def replaced(array: pa.Array, value: object) -> pa.Array:
    """Return an array of any type with `value` in the place of its nulls."""
    if not array.null_count:
        return array
    is_null = array.is_null().to_numpy(zero_copy_only=False)
    longer = pa.concat_arrays([array, pa.array([value], array.type)])
    return longer.take(np.where(is_null, len(array), np.arange(len(array))))


@functools.lru_cache(16)
def vector(fill: object, width: int) -> dict[str, object]:
    """Return the ML vector for a null one, as Arrow takes it. A number fills all its places."""
    numbers = np.broadcast_to(np.array(fill, np.float64), width)
    places = np.flatnonzero(numbers)
    return {"type": 0, "size": width, "indices": places.tolist(), "values": numbers[places]}
