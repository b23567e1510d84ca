"""Converting between pandas and the Arrow tables that Spark sends, ML vectors included."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._data.conversion import columns
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import pandas as pd

_WIDE = 4096  # In pandas, sparse vectors wider than this stay sparse.
_VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def _as_spark_has_it(kind: pa.DataType) -> pa.DataType:
    types = pa.types
    if types.is_dictionary(kind):
        return _as_spark_has_it(kind.value_type)
    if types.is_fixed_size_list(kind) or columns.is_list(kind):
        items = _as_spark_has_it(kind.value_type)
        return kind if columns.is_list(kind) and items == kind.value_type else pa.large_list(items)
    if columns.is_record(kind):
        return pa.struct([each.with_type(_as_spark_has_it(each.type)) for each in kind])
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    if types.is_duration(kind):
        return pa.duration("us")
    others = {"date64[ms]": pa.date32(), "string_view": pa.large_string()}
    is_binary = types.is_fixed_size_binary(kind) or str(kind) == "binary_view"
    return pa.large_binary() if is_binary else others.get(str(kind), kind)


def _as_plain_value(cell: object) -> object:
    if hasattr(cell, "toArray"):  # An ML vector.
        if hasattr(cell, "indices"):
            return {"type": 0, **{x: getattr(cell, x) for x in ("size", "indices", "values")}}
        return {"type": 1, "values": cell.toArray()}
    return list(map(_as_plain_value, cell)) if getattr(cell, "ndim", 0) > 1 else cell  # type: ignore[call-overload]


def _from_series(name: str, series: pd.Series) -> pa.Array:
    first = series.dropna().iloc[:1].tolist() if series.dtype == object else []
    try:
        if any(hasattr(each, "toArray") for each in first):
            return pa.array(list(map(_as_plain_value, series)), _VECTOR, from_pandas=True)
        if any(getattr(each, "ndim", 0) > 1 for each in first):
            return pa.array(list(map(_as_plain_value, series)), from_pandas=True)
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, TypeError) as error:
        raise ConfigError(
            f"The column {name!r} has no one type that Spark could hold: {error}. "
            "Convert it with astype, or leave it out."
        ) from None


def to_table(frame: object) -> pa.Table:
    """Return a pandas frame or an Arrow table with the types that a Spark DataFrame would have."""
    import pandas as pd

    if isinstance(frame, pd.DataFrame):
        arrays = [_from_series(str(name), series) for name, series in frame.items()]
        frame = pa.Table.from_arrays(arrays, names=list(map(str, frame.columns)))
    if not isinstance(frame, pa.Table):
        kind = type(frame)
        raise ConfigError(
            "from_pandas takes a pandas.DataFrame or a pyarrow.Table; got a "
            f"{kind.__module__.partition('.')[0]} {kind.__name__}. Pass a Spark DataFrame to run() "
            "as it is, or call its toPandas()."
        )
    if not (frame.num_rows and frame.num_columns):
        raise ConfigError("from_pandas got no rows. Check the frame's source and its filters.")
    kinds = map(_as_spark_has_it, frame.schema.types)
    cast = [
        each if each.type == kind else each.cast(kind, safe=False)
        for each, kind in zip(frame.columns, kinds, strict=True)
    ]
    return pa.Table.from_arrays(cast, names=frame.column_names)


@functools.cache
def _wide_vector_class() -> type:
    from pyspark.ml.linalg import SparseVector

    class WideVector(np.lib.mixins.NDArrayOperatorsMixin, SparseVector):
        """A SparseVector that acts as a read-only NumPy array where it is used as one."""

        def __init__(self, size: int, indices: Array, numbers: Array) -> None:
            """Spark has checked the indices, and checking them again takes most of the time."""
            vars(self).update(size=size, indices=indices, values=numbers)

        def __reduce_ex__(
            self, protocol: object
        ) -> tuple[Callable[..., object], tuple[object, ...]]:
            return wide_vector, (self.size, self.indices, self.values)

        def __array__(
            self, dtype: np.dtype[np.generic] | None = None, copy: object = None
        ) -> Array:
            dense: Array = np.asarray(self.toArray(), dtype)
            return dense

        def __array_ufunc__(
            self, ufunc: np.ufunc, how: str, *given: object, **options: Any
        ) -> object:
            dense = [np.asarray(each) if isinstance(each, WideVector) else each for each in given]
            if any(isinstance(each, WideVector) for each in options.get("out", ())):
                return NotImplemented
            return getattr(ufunc, how)(*dense, **options)

        def __getitem__(self, index: Any) -> Any:
            return super().__getitem__(index) if type(index) is int else self.toArray()[index]

        def __getattr__(self, name: str) -> object:
            if name.startswith("_") or not hasattr(np.ndarray, name):
                raise AttributeError(name)
            dense = self.toArray()
            dense.flags.writeable = False  # A change to this copy would be lost.
            return getattr(dense, name)

    return WideVector


def wide_vector(size: int, indices: Array, numbers: Array) -> object:
    """Results that were kept on disk may name this function, so it must keep its name."""
    return _wide_vector_class()(size, indices, numbers)


def _lists(array: pa.ListArray) -> list[Array]:
    ends = np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy())
    flat = array.flatten().to_numpy().copy()
    return [flat[start:stop] for start, stop in itertools.pairwise([0, *ends.tolist()])]


def _cell(size: int | None, indices: Array, numbers: Array) -> object:
    if size is None:
        return numbers
    if size > _WIDE:
        return wide_vector(size, indices, numbers)
    dense = np.zeros(size)
    dense[indices.astype(np.intp)] = numbers
    return dense


def _vector_cells(column: pa.ChunkedArray) -> Array:
    cells, at = np.full(len(column), None, object), 0
    for chunk in column.chunks:
        _, sizes, indices, numbers = chunk.flatten()
        parts = chunk.is_valid().to_pylist(), sizes.to_pylist(), _lists(indices), _lists(numbers)
        for is_valid, size, places, values in zip(*parts, strict=True):
            cells[at] = _cell(size, places, values) if is_valid else None
            at += 1
    return cells


def to_frame(table: pa.Table, with_nulls: Collection[int]) -> pd.DataFrame:
    """`with_nulls` are the positions of the columns in which any rank has a null."""
    import pandas as pd

    vectors = {at: x for at, x in enumerate(table.columns) if columns.is_vector(x.type)}
    for at in vectors:
        table = table.set_column(at, table.column_names[at], pa.nulls(len(table)))
    frame = table.to_pandas(integer_object_nulls=True)  # Floats would round large ones.
    for at in with_nulls:
        if pa.types.is_integer(kind := table.schema.types[at]) or pa.types.is_boolean(kind):
            name = "boolean" if kind == pa.bool_() else str(kind).title().replace("Uint", "UInt")
            nullable = pd.api.types.pandas_dtype(name)
            column = table.column(at).to_pandas(types_mapper={kind: nullable}.get)
            frame.isetitem(at, column.array)
    for at, column in vectors.items():
        frame.iloc[:, at] = _vector_cells(column)
    return frame
