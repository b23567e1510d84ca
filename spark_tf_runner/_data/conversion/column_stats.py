"""Counting nulls and measuring lists and numbers, so that all ranks agree on shapes and errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_tf_runner._data.conversion import exactness, values
from spark_tf_runner._data.conversion.columns import (
    ITEMS,
    ColumnPath,
    is_list,
    is_vector,
    path_text,
)
from spark_tf_runner._data.conversion.exactness import Spreads
from spark_tf_runner._protocol.row_summary import RowSummary

_MOST_PLACES = 256  # The places of a longer vector are measured together.


def _is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_temporal(kind) and not pa.types.is_interval(kind))


def _bounds(array: pa.Array) -> list[int]:
    """The least and the greatest of integers, times or decimals, each as an integer."""
    if _is_time(array.type):
        array = array.view(f"int{array.type.bit_width}")
    found = pc.min_max(array).as_py().values()
    if not pa.types.is_decimal(array.type):
        return list(found)
    return [int(Fraction(each) * 10**array.type.scale) for each in found]


@dataclass
class ColumnStats:
    """Running totals over Arrow batches. The fields mean the same as those of `RowSummary`."""

    rows: int = 0
    nulls: dict[str, int] = field(default_factory=dict)
    lengths: dict[str, list[int]] = field(default_factory=dict)
    sparse: set[str] = field(default_factory=set)
    whole: dict[str, list[int]] = field(default_factory=dict)
    real: dict[str, Spreads] = field(default_factory=dict)
    partitions: Counter[str] = field(default_factory=Counter)

    def add(self, batch: pa.RecordBatch, columns: Iterable[int] | None = None) -> None:
        """Count the batch in: all its columns, or only those at the given positions."""
        self.rows += len(batch)
        for at in range(batch.num_columns) if columns is None else columns:
            self._add_array(batch.column(at), (at,))

    def _add_array(self, array: pa.Array, path: ColumnPath) -> None:
        if array.null_count:
            self._add_nulls(path_text(path), array.null_count)
        if is_vector(array.type):
            self._add_vectors(array, path)
        elif pa.types.is_struct(array.type):
            for at, child in enumerate(array.flatten()):
                self._add_array(child, (*path, at))
        elif is_list(array.type):
            self._add_lengths(path, pc.list_value_length(array))
            self._add_array(array.flatten(), (*path, ITEMS))
        elif array.null_count == len(array):
            pass
        elif pa.types.is_float64(array.type):
            self._add_real(path_text(path), exactness.spreads_of(array.drop_null().to_numpy()))
        elif (
            pa.types.is_integer(array.type)
            or pa.types.is_decimal(array.type)
            or _is_time(array.type)
        ):
            self._add_whole(path_text(path), _bounds(array))

    def _add_vectors(self, array: pa.StructArray, path: ColumnPath) -> None:
        _, size, _, numbers = array.flatten()  # Only a sparse vector has a size.
        sizes = pc.coalesce(size, pc.list_value_length(numbers))
        self._add_lengths(path, sizes)
        if size.null_count < len(size):
            self.sparse.add(path_text(path))
        least, width = pc.min_max(sizes).as_py().values()
        if width and least == width <= _MOST_PLACES:
            flat = values.dense_vectors(array.drop_null(), width, np.dtype(np.float64))
        else:
            flat = np.append(numbers.flatten().to_numpy(), [0.0] * (size.null_count < len(size)))
        self._add_real(path_text(path), exactness.spreads_of(flat))

    def _add_whole(self, path: str, bounds: list[int]) -> None:
        both = bounds + self.whole.get(path, [])
        self.whole[path] = [min(both), max(both)]

    def _add_real(self, path: str, spreads: Spreads) -> None:
        self.real[path] = exactness.joined(self.real.get(path, spreads), spreads)

    def _add_nulls(self, path: str, count: int) -> None:
        self.nulls[path] = self.nulls.get(path, 0) + count

    def _add_lengths(self, path: ColumnPath, lengths: pa.Array) -> None:
        if lengths.null_count < len(lengths):
            self.widen_bounds(path_text(path), list(pc.min_max(lengths).as_py().values()))

    def widen_bounds(self, path: str, bounds: list[int]) -> None:
        both = bounds + self.lengths.get(path, [])
        self.lengths[path] = [min(both), max(both)]

    def summary(self) -> RowSummary:
        """Return the totals in the form that is sent to the other ranks."""
        real = {path: each.tolist() for path, each in self.real.items()}
        sparse, partitions = sorted(self.sparse), dict(self.partitions)
        return RowSummary(self.rows, self.nulls, self.lengths, sparse, self.whole, real, partitions)

    @classmethod
    def merged(cls, summaries: Iterable[RowSummary]) -> ColumnStats:
        """Return the totals of a whole DataFrame, given each rank's."""
        whole = cls()
        for summary in summaries:
            whole.rows += summary.rows
            whole.sparse.update(summary.sparse)
            for path, bounds in summary.whole.items():
                whole._add_whole(path, bounds)
            for path, spreads in summary.real.items():
                whole._add_real(path, np.array(spreads, np.float64))
            whole.partitions.update(summary.partitions)
            for path, count in summary.nulls.items():
                whole._add_nulls(path, count)
            for path, bounds in summary.lengths.items():
                whole.widen_bounds(path, bounds)
        return whole
