"""Deciding which lists `predict` gives the model as ragged tensors, the same in every batch.

In training that follows from all of the DataFrame's rows. Here it follows from the model's inputs
where they settle it, and else from one pass over those columns.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import tensorflow as tf

from spark_tf_runner._data.conversion import columns, features
from spark_tf_runner._data.conversion.column_stats import ColumnStats
from spark_tf_runner._data.conversion.columns import ITEMS, Column
from spark_tf_runner._data.conversion.features import Options, Selection
from spark_tf_runner._data.prediction import model_inputs
from spark_tf_runner._data.transfer import partitioning

if TYPE_CHECKING:
    from pyspark.sql import Column as Expression
    from pyspark.sql import DataFrame


def _is_ragged(given: object) -> bool:
    spec = getattr(given, "type_spec", given)
    return isinstance(spec, tf.RaggedTensorSpec) or getattr(given, "ragged", False) is True


def _length_bounds(rows: DataFrame, column: Column) -> Iterator[Expression]:
    """Yield, for each level of lists, the least and the greatest length once nulls are filled."""
    from pyspark.sql import functions as sql
    from pyspark.sql import types

    first, *steps = column.path
    items, kind = sql.array(rows[f"c{first}"]), rows.schema[first].dataType
    filled = len(column.fill) if isinstance(column.fill, tuple) else 0

    def length(each: Expression) -> Expression:
        return sql.when(each.isNull(), filled).otherwise(sql.size(each))

    for step in steps:
        if isinstance(kind, types.StructType):
            items, kind = items.getField(kind[step].name), kind[step].dataType
        elif isinstance(kind, types.ArrayType):
            lengths = sql.transform(items, length)
            yield sql.array(sql.min(sql.array_min(lengths)), sql.max(sql.array_max(lengths)))
            items = sql.flatten(sql.filter(items, lambda each: each.isNotNull()))
            kind, filled = kind.elementType, 0


def _vector_sizes(rows: DataFrame, selection: Selection) -> dict[str, list[int]]:
    """To fill a null vector with a number, its size must be known, also in a batch of nulls."""
    stats = ColumnStats()
    for column in (part for each in features.tensors_of(selection) for part in each.parts):
        is_number = isinstance(column.fill, int | float)
        if is_number and columns.is_vector(column.type) and len(column.path) == 1:
            first = rows.where(rows[f"c{column.path[0]}"].isNotNull()).limit(1)
            for batch in partitioning.fetch_batches(first):
                stats.add(batch, column.path)
    return stats.lengths


def lengths(
    rows: DataFrame, selection: Selection, options: Options, inputs: object
) -> dict[str, list[int]]:
    """Return bounds for `Description.lengths`. `rows` comes from `spark_types.carried`."""
    declared = {} if options.map_row else model_inputs.by_tensor(selection, inputs)
    uneven: list[str] = []
    to_measure: list[Column] = []
    for tensor in features.tensors_of(selection):
        column, its = tensor.parts[0], declared.get(tensor)
        if tensor.side_by_side or ITEMS not in column.path:
            continue
        paths, shape = columns.list_paths(column), tuple(getattr(its, "shape", (None, None)))
        if options.pad and len(paths) == 1:
            continue
        if _is_ragged(its) and not options.pad:
            uneven += paths[: max(1, *(at for at, size in enumerate(shape) if size is None))]
        elif rows.isStreaming:
            uneven += paths[: None in shape[1:]]
        elif options.pad or None in shape[1:]:
            to_measure.append(column)
    found = {path: [0, 1] for path in uneven}
    found.update({} if rows.isStreaming else _vector_sizes(rows, selection))
    if to_measure:
        paths = [path for each in to_measure for path in columns.list_paths(each)]
        (bounds,) = rows.agg(
            *(x for each in to_measure for x in _length_bounds(rows, each))
        ).collect()
        found.update({path: x for path, x in zip(paths, bounds, strict=True) if None not in x})
    return found
