"""Working out which columns make up each tensor that `features` or `label` asks for.

This needs only the schema, so a mistake is found before any row is read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from spark_tf_runner._base.options import whole_number
from spark_tf_runner._data.conversion import columns
from spark_tf_runner._data.conversion.columns import ITEMS, Column, ColumnIndex, ColumnPath
from spark_tf_runner.errors import ConfigError


@dataclass(frozen=True)
class TensorColumns:
    """The columns of one tensor: a single one as it is, or several side by side in a matrix.

    Attributes:
        is_padded: Whether its outermost lists count as uneven, even if all have one length.
        is_sparse: Whether it becomes a SparseTensor.
        taken_as: The type of the model's input for it, if that is known and holds numbers.
        taken_shape: The shape of a row in that input.
    """

    parts: tuple[Column, ...]
    side_by_side: bool = False
    is_padded: bool = False
    is_sparse: bool = False
    taken_as: str | None = None
    taken_shape: tuple[int | None, ...] | None = None


# The columns of one tensor, or of a dict of tensors to any depth.
Selection: TypeAlias = "TensorColumns | dict[str, Selection]"
# The user's function from one row's features to the model's input.
MapRow: TypeAlias = Callable[..., object]


@dataclass(frozen=True)
class Options:
    """The options that `to_tf` and `predict` share. `fill` has its values by the columns' paths."""

    map_row: MapRow | None = None
    pad: int = False
    sparse: bool = False
    fill: Mapping[ColumnPath, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.map_row is not None and not callable(self.map_row):
            raise ConfigError(
                f"map_row must be a function of one row's features; got {self.map_row!r}."
            )
        if not isinstance(self.pad, bool):
            object.__setattr__(self, "pad", whole_number("pad", self.pad, 1))
        if not isinstance(self.sparse, bool):
            raise ConfigError(f"sparse must be True or False; got {self.sparse!r}.")


def dtype_of(column: Column, float_type: str) -> np.dtype[np.generic]:
    """Return the type of the column's tensor. Strings and bytes have NumPy's `object`."""
    kind, types = column.type, pa.types
    if columns.is_real(kind):
        return np.dtype(float_type)
    if types.is_decimal(kind):
        return np.dtype(np.int64)
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_integer(kind) or (types.is_temporal(kind) and not types.is_interval(kind)):
        return np.dtype(f"{'u' * types.is_unsigned_integer(kind)}int{kind.bit_width}")
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return np.dtype(object)
    raise ConfigError(
        f"The column {column.name!r} holds {kind}, which no tensor can. "
        "Turn it into numbers, strings or arrays of them in Spark."
    )


def unfit_for_a_matrix(column: Column, what_it_holds: str) -> ConfigError:
    """Return the error for a column that cannot stand side by side with others."""
    return ConfigError(
        f"A list of columns becomes one matrix of numbers, but {column.name!r} holds "
        f"{what_it_holds}. Give it an input of its own, with a dict such as "
        "{'a': [...], 'b': ...}. There, pad= can even lists out."
    )


def _tensor(parts: list[Column], options: Options, *, side_by_side: bool) -> TensorColumns:
    for column in parts:
        if dtype_of(column, "float32").hasobject and side_by_side:
            raise unfit_for_a_matrix(column, "strings")
    vectors = [each for each in parts if columns.is_vector(each.type)]
    if options.sparse and not side_by_side and vectors and ITEMS in vectors[0].path:
        raise ConfigError(
            f"sparse=True takes one vector a row, but {vectors[0].name!r} holds lists of them. "
            "Give each a column of its own."
        )
    return TensorColumns(
        tuple(each._replace(fill=options.fill.get(each.path)) for each in parts),
        side_by_side,
        is_padded=bool(options.pad) and not side_by_side and ITEMS in parts[0].path,
        is_sparse=options.sparse and bool(vectors),
    )


def _select_one(column: Column, options: Options) -> Selection:
    if columns.is_record(column.type):
        return {name: _select_one(child, options) for name, child in columns.fields(column)}
    return _tensor([column], options, side_by_side=False)


def select(index: ColumnIndex, wanted: object, options: Options) -> Selection:
    """Look up what the user asked for: a name, a list of names, or a dict of either."""
    if isinstance(wanted, Mapping | list | tuple) and not wanted:
        raise ConfigError(
            f"No column of {index.dataframe_name} is named. Give a name, or a list or dict of them."
        )
    if isinstance(wanted, Mapping):
        return {name: select(index, each, options) for name, each in wanted.items()}
    if not isinstance(wanted, list | tuple):
        return _select_one(index.find(wanted), options)
    parts = [leaf for name in wanted for leaf in columns.leaves(index.find(name))]
    return _tensor(parts, options, side_by_side=True)


def tensors_of(selection: Selection) -> list[TensorColumns]:
    """Return the tensors in the order of `tf.nest.flatten`."""
    if isinstance(selection, TensorColumns):
        return [selection]
    return [each for name in sorted(selection) for each in tensors_of(selection[name])]
