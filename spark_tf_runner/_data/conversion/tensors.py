"""Converting the columns of an Arrow batch to NumPy arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._data.conversion import columns, exactness, features, nulls, values
from spark_tf_runner._data.conversion.column_stats import ColumnStats
from spark_tf_runner._data.conversion.columns import ITEMS, Column, path_text
from spark_tf_runner._data.conversion.values import Integers, Ragged, Shape, Values
from spark_tf_runner.errors import ConfigError

_WIDE = 1024  # Sparse vectors wider than this are made dense only a batch at a time.


def _length_bounds(column: Column, stats: ColumnStats) -> Iterator[list[int]]:
    """Yield the least and the greatest length at each level of lists, once nulls are filled."""
    filler: Sequence[object] = []  # The lists that `fill` adds at this level.
    for level, path in enumerate(columns.list_paths(column)):
        if stats.nulls.get(path):
            filler = [*filler, nulls.whole_list(column) if level == 0 else ()]
        lists = [each for each in filler if isinstance(each, tuple)]
        yield [*stats.lengths.get(path, []), *map(len, lists)] or [0]
        filler = [item for each in lists for item in each]


def _row_shape(column: Column, stats: ColumnStats, *, is_padded: bool) -> Shape:
    """As in a RaggedTensor, only the axes after the last uneven one have a size."""
    bounds = list(_length_bounds(column, stats))
    uneven = [at + 1 for at, each in enumerate(bounds) if min(each) != max(each)]
    ragged = max(uneven, default=int(is_padded and bool(bounds)))
    shape = (*[None] * ragged, *(each[0] for each in bounds[ragged:]))
    if not columns.is_vector(column.type):
        return shape
    sizes = list(stats.lengths.get(path_text(column.path), []))
    if isinstance(column.fill, tuple) and not bounds:
        sizes.append(len(column.fill))
    if len(set(sizes)) > 1:
        raise ConfigError(
            f"The vectors in {column.name!r} have sizes from {min(sizes)} to {max(sizes)}. "
            "Give them one size."
        )
    if not sizes and stats.nulls.get(path_text(column.path)):
        raise ConfigError(
            f"The vectors in {column.name!r} are all null, so their size is not known. "
            "Give a whole vector for that column in fill."
        )
    return (*shape, max(sizes, default=0))


def _refuse_nulls(column: Column, stats: ColumnStats) -> None:
    items = 0 if nulls.fills_items(column) else stats.nulls.get(path_text(column.path), 0)
    lists = [stats.nulls.get(path, 0) for path in columns.list_paths(column)]
    if count := items + (sum(lists) if column.fill is None else 0):
        as_nan = ' With float("nan") as that value, they become NaN.' * columns.is_real(column.type)
        raise ConfigError(
            f"The column {column.name!r} has {count:,} null{'s' * (count != 1)}, which a tensor "
            f"cannot hold. Pass a single value for them, as in fill={{{column.name!r}: ...}}, or "
            f"use fillna or dropna on the DataFrame.{as_nan}"
        )


def _items(batch: pa.RecordBatch, column: Column, shape: Shape) -> tuple[pa.Array, list[Integers]]:
    """Return the column's innermost items, and the lengths of its lists at each uneven level."""
    lengths: list[Integers] = []
    array, filler = batch.column(column.path[0]), nulls.whole_list(column)
    for step in column.path[1:]:
        if step == ITEMS:
            array, filler = nulls.replaced(array, filler), ()
            if len(lengths) < shape.count(None):
                lengths.append(pc.list_value_length(array).to_numpy().astype(np.int64))
        array = array.flatten() if step == ITEMS else array.flatten()[step]
    if columns.is_vector(array.type) and array.null_count:
        array = nulls.replaced(array, nulls.vector(column.fill, shape[-1] or 0))
    return array, lengths


def _scalars(array: pa.Array, column: Column, dtype: np.dtype[np.generic]) -> Array:
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.float64() if columns.is_real(array.type) else pa.int64(), safe=False)
    is_float = pa.types.is_floating(array.type)
    if not is_float:
        array = nulls.replaced(array, column.fill)
    if pa.types.is_temporal(array.type):
        array = array.view(f"int{array.type.bit_width}")
    elif dtype.hasobject:
        array = array.cast(pa.large_binary())
    flat: Array = array.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    if is_float and nulls.fills_items(column):  # Like Spark's fillna, this covers NaN too.
        return np.where(np.isnan(flat), np.array(column.fill, dtype), flat)
    return flat


def _convert_column(
    batch: pa.RecordBatch, column: Column, shape: Shape, dtype: np.dtype[np.generic]
) -> Values:
    array, lengths = _items(batch, column, shape)
    if columns.is_vector(array.type):
        flat = values.dense_vectors(array, shape[-1] or 0, dtype)
    else:
        flat = _scalars(array, column, dtype)
    count = int(lengths[-1].sum()) if lengths else len(batch)
    converted: Values = flat.reshape(count, *(size or 0 for size in shape[len(lengths) :]))
    for each in reversed(lengths):
        converted = Ragged(each, converted)
    return converted


class Converter:
    """Makes the values of one tensor from Arrow batches.

    `stats` decides the shape, so ranks that have the same statistics make tensors of one shape.

    Attributes:
        names: Those of its columns.
        dtype: The type of the values.
        shape: The shape of one row.
        gives_entries: Whether `convert` gives the entries of sparse vectors.
        is_sparse: Whether the tensor is to be sparse too.
    """

    def __init__(self, source: features.TensorColumns, stats: ColumnStats, float_type: str) -> None:
        self._source, parts = source, source.parts
        self.names = [each.name for each in parts]
        for each in parts:
            _refuse_nulls(each, stats)
        self._shapes = [_row_shape(each, stats, is_padded=source.is_padded) for each in parts]
        self.dtype, self.shape = features.dtype_of(parts[0], float_type), self._shapes[0]
        self._widths = [math.prod(size or 0 for size in shape) for shape in self._shapes]
        taken_as = np.dtype(source.taken_as) if source.taken_as else None
        if source.side_by_side:
            for column, shape in zip(parts, self._shapes, strict=True):
                if None in shape:
                    raise features.unfit_for_a_matrix(column, "lists of unequal length")
            self.dtype, self.shape = np.dtype(float_type), (sum(self._widths),)
            if taken_as and taken_as.kind in "iu":  # By way of floats, large ones would be rounded.
                has_reals = any(columns.is_real(each.type) for each in parts)
                self.dtype = np.dtype(np.float64 if has_reals else np.int64)
        self._types = [self.dtype, *([taken_as] if taken_as else [])]
        self.is_sparse = source.is_sparse
        has_sparse = any(path_text(each.path) in stats.sparse for each in parts)
        is_wide = len(self.shape) == 1 and (self.shape[0] or 0) > _WIDE
        self.gives_entries = self.is_sparse or (has_sparse and is_wide)
        for column, dtype, whole, real in self._measured(stats):
            exactness.require_room(column, dtype, whole, real)
            if pa.types.is_decimal(column.type) and columns.is_whole(column.type):
                exactness.require_room(column, np.dtype(np.int64), whole, real)

    def _measured(
        self, stats: ColumnStats
    ) -> Iterator[tuple[Column, np.dtype[np.generic], list[int] | None, exactness.Spreads | None]]:
        for column, dtype in itertools.product(self._source.parts, self._types):
            path = path_text(column.path)
            yield column, dtype, stats.whole.get(path), stats.real.get(path)

    def require_spread(self, stats: ColumnStats, **limits: float) -> None:
        """Raise if rounding wipes out the differences between the rows that `stats` covers."""
        for column, dtype, whole, real in self._measured(stats):
            exactness.require_spread(column, dtype, whole, real, **limits)

    def convert(self, batch: pa.RecordBatch) -> Values:
        parts = zip(self._source.parts, self._shapes, self._widths, strict=True)
        if self.gives_entries:
            return values.side_by_side([self._entries(batch, *x) for x in parts], self._widths)
        if not self._source.side_by_side:
            return _convert_column(batch, self._source.parts[0], self.shape, self.dtype)
        return np.concatenate([self._matrix(batch, *each) for each in parts], axis=1)

    def _matrix(self, batch: pa.RecordBatch, column: Column, shape: Shape, width: int) -> Array:
        converted = _convert_column(batch, column, shape, self.dtype)
        return np.asarray(converted).reshape(len(batch), width)

    def _entries(self, batch: pa.RecordBatch, column: Column, shape: Shape, width: int) -> Ragged:
        if columns.is_vector(column.type) and len(shape) == 1:
            return values.sparse_vectors(_items(batch, column, shape)[0], self.dtype)
        return values.sparse_of(self._matrix(batch, column, shape, width))

    def components(self, converted: Values) -> list[Array]:
        """Return the plain arrays that `finishing` makes the tensor from."""
        if self.gives_entries and not self.is_sparse:
            assert isinstance(converted, Ragged)
            return [values.dense_of(converted, self.shape[0] or 0)]
        return values.components(converted)
