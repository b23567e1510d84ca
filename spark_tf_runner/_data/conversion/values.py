"""The values of one tensor for some rows, as NumPy arrays: dense, ragged or sparse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spark_tf_runner._base.array_types import Array

Integers: TypeAlias = NDArray[np.int64]
Values: TypeAlias = "Array | Ragged"
# The shape of one row. None marks an axis whose length differs from row to row.
Shape = tuple["int | None", ...]


class Ragged(NamedTuple):
    """Lists of unequal length: the length of each, and all their items one after another.

    Sparse vectors are lists too. Their items are entries, as `entries` makes them.
    """

    lengths: Integers
    values: Values


def entry_type(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    return np.dtype([("index", np.int64), ("value", dtype)])


def entries(indices: Array, numbers: Array, dtype: np.dtype[np.generic]) -> Array:
    """Return the items of sparse vectors, each with its `index` and its `value`."""
    both = np.empty(len(indices), entry_type(dtype))
    both["index"], both["value"] = indices, numbers
    return both


def row_of_each_item(lengths: Integers) -> Integers:
    return np.repeat(np.arange(len(lengths)), lengths)


def item_positions(stops: Integers, lengths: Integers) -> Integers:
    """Return the positions of all the items of lists that end at `stops`."""
    return np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())


def sparse_of(matrix: Array) -> Ragged:
    rows, indices = np.nonzero(matrix)
    lengths = np.bincount(rows, minlength=len(matrix))
    return Ragged(lengths, entries(indices, matrix[rows, indices], matrix.dtype))


def dense_of(sparse: Ragged, width: int) -> Array:
    items = np.asarray(sparse.values).view(np.recarray)
    matrix = np.zeros((len(sparse.lengths), width), items["value"].dtype)
    matrix[row_of_each_item(sparse.lengths), items["index"]] = items["value"]
    return matrix


def sparse_vectors(array: pa.StructArray, dtype: np.dtype[np.generic]) -> Ragged:
    """Return the entries of ML vectors. A dense vector's zeros are left out."""
    kind, _, indices, numbers = array.flatten()
    lengths = pc.list_value_length(numbers).to_numpy().astype(np.int64)
    flat, rows = numbers.flatten().to_numpy(), row_of_each_item(lengths)
    is_sparse = (kind.to_numpy() == 0)[rows]
    places = np.arange(len(flat)) - (np.cumsum(lengths) - lengths)[rows]
    places[is_sparse] = indices.flatten().to_numpy()
    kept = is_sparse | (flat != 0)
    counts = np.bincount(rows[kept], minlength=len(array))
    return Ragged(counts, entries(places[kept], flat[kept], dtype))


def dense_vectors(array: pa.StructArray, width: int, dtype: np.dtype[np.generic]) -> Array:
    kind, _, _, numbers = array.flatten()
    if (kind.to_numpy() == 0).any():
        return dense_of(sparse_vectors(array, dtype), width)
    flat: Array = numbers.flatten().to_numpy()
    return flat.astype(dtype, copy=False).reshape(len(array), width)


def side_by_side(parts: Sequence[Ragged], widths: Sequence[int]) -> Ragged:
    """Join each row's sparse vectors, which have these widths, into one."""
    items = np.concatenate([np.asarray(each.values) for each in parts])
    offsets = np.cumsum([0, *widths[:-1]])
    items["index"] += np.repeat(offsets, [len(each.values) for each in parts])
    rows = np.concatenate([row_of_each_item(each.lengths) for each in parts])
    lengths = np.bincount(rows, minlength=len(parts[0].lengths))
    return Ragged(lengths, items[np.argsort(rows, kind="stable")])


def concatenated(parts: Sequence[Values]) -> Values:
    if lists := [each for each in parts if isinstance(each, Ragged)]:
        lengths = np.concatenate([each.lengths for each in lists])
        return Ragged(lengths, concatenated([each.values for each in lists]))
    return np.concatenate([np.asarray(each) for each in parts])


def taken(values: Values, positions: Integers) -> Values:
    if not isinstance(values, Ragged):
        return values[positions]
    lengths, stops = values.lengths[positions], np.cumsum(values.lengths)[positions]
    return Ragged(lengths, taken(values.values, item_positions(stops, lengths)))


def sliced(values: Values, start: int, stop: int) -> Values:
    if not isinstance(values, Ragged):
        return values[start:stop]
    first, lengths = int(values.lengths[:start].sum()), values.lengths[start:stop]
    return Ragged(lengths, sliced(values.values, first, first + int(lengths.sum())))


def components(values: Values) -> list[Array]:
    """Return the plain arrays that hold the values: the lengths at each level, then the items."""
    if isinstance(values, Ragged):
        return [values.lengths, *components(values.values)]
    if values.dtype.names:
        records = values.view(np.recarray)
        return [np.ascontiguousarray(records[name]) for name in values.dtype.names]
    return [values]


def is_equal(one: Values, other: Values) -> bool:
    pairs = zip(components(one), components(other), strict=True)
    return all(np.array_equal(x, y, equal_nan=x.dtype.kind == "f") for x, y in pairs)


def size_in_bytes(values: Values) -> int:
    arrays = components(values)
    return sum(sum(map(len, x.ravel().tolist())) if x.dtype.hasobject else x.nbytes for x in arrays)
