"""`predict`, which adds a model's output to a DataFrame.

`_driver/scoring` has the rest of the driver's half. `_data/prediction` runs in Spark's tasks.
"""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from spark_tf_runner._base import gpu_facts
from spark_tf_runner._base.log import log
from spark_tf_runner._base.options import whole_number
from spark_tf_runner._data.shard import Columns
from spark_tf_runner._data.transfer import large_rows, partitioning, spark_types
from spark_tf_runner._launch.spark import private
from spark_tf_runner._patches import environment
from spark_tf_runner._shipping import pickling
from spark_tf_runner._shipping.spark_objects import spark_class
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import keras
    from pyspark.sql import DataFrame
    from pyspark.sql.types import DataType

    from spark_tf_runner._data.conversion.features import Selection
    from spark_tf_runner._data.prediction.scoring import NamedTensors, Predictor

__all__ = ["predict"]


def _spark_type(output: NamedTensors) -> DataType:
    """Return the type of the column that holds this output."""
    from pyspark.sql import types

    if isinstance(output, dict):
        return types.StructType([types.StructField(k, _spark_type(v)) for k, v in output.items()])
    name = str(getattr(output.dtype, "name", output.dtype))
    kind: DataType = types.LongType() if "int" in name else types.FloatType()
    others = {"float64": types.DoubleType(), "bool": types.BooleanType()}
    kind = types.StringType() if name in ("string", "object") else others.get(name, kind)
    shape = tuple(output.shape)[1:]
    for _ in () if shape == (1,) else shape:
        kind = types.ArrayType(kind)
    return kind


def _look_at_rows(
    predictor: Predictor, rows: DataFrame, count: int, *, always_predicts: bool
) -> NamedTensors | None:
    """Return the model's outputs for the first rows, or None if their shapes leave no doubt."""
    import numpy as np

    for batch in partitioning.fetch_batches(rows.limit(count)):
        stats = predictor.measure(batch)
        if always_predicts or predictor.misfit(predictor.converters(stats)):
            return next(predictor.outputs(batch, stats, count))
        return None
    return np.zeros((0, 0), np.float32)  # There are no rows, so any type will do.


def _may_not_fit(selection: Selection) -> bool:
    """Whether only a row can show that the features have the shapes that the model takes."""
    from spark_tf_runner._data.conversion import columns, features
    from spark_tf_runner._data.prediction import model_inputs

    for tensor in features.tensors_of(selection):
        has_sizes = any(columns.ITEMS in x.path or columns.is_vector(x.type) for x in tensor.parts)
        shape = (len(tensor.parts),) * tensor.side_by_side
        is_stated = tensor.taken_shape is not None and not tensor.is_padded
        if is_stated and (has_sizes or not model_inputs.fits(shape, tensor)):
            return True
    return False


def _check_dataframe(df: DataFrame, output_col: str) -> None:
    package = type(df).__module__
    if package.startswith(("pandas", "pyspark.pandas")):
        cure = "df.to_spark()" if package.startswith("pyspark") else "spark.createDataFrame(df)"
        raise ConfigError(
            f"df must be a Spark DataFrame, but this is a pandas {type(df).__name__}. Pass {cure}, "
            "or call the model's own predict."
        )
    if spark_class(df) != "DataFrame":
        raise ConfigError(f"df must be a Spark DataFrame; got a {package}.{type(df).__name__}.")
    partitioning.check_columns("df", df)
    if not isinstance(output_col, str) or output_col.lower() in map(str.lower, df.columns):
        raise ConfigError(f"output_col must be a new column's name; got {output_col!r}.")


def _warn_of_misspelled_fill(unknown: list[str], selection: Selection) -> None:
    from spark_tf_runner._data.conversion import features

    parts = [part for each in features.tensors_of(selection) for part in each.parts]
    unfilled = [each.name for each in parts if each.fill is None]
    for name in unknown:
        for near in difflib.get_close_matches(name, unfilled, 1, 0.75):
            log.warning(
                f"fill names {name!r}, which is no column of the DataFrame. Did you mean {near!r}?"
            )


def _with_small_batches(df: DataFrame, score: Callable[[], DataFrame]) -> DataFrame:
    """Spark 3 reads its limit on a batch's rows as it plans a query, so this may plan it now."""
    spark = df.sparkSession
    with large_rows.small_batches(spark, [df]) as is_lowered:
        if is_lowered and not private.is_connect(spark):
            return private.planned_now(score())
    if is_lowered:
        log.warning(
            f"These rows are large. If a batch of them overflows, lower {large_rows.SETTING}."
        )
    return score()


def predict(
    model: keras.Model | str | os.PathLike[str],
    df: DataFrame,
    *,
    features: Columns,
    output_col: str = "prediction",
    batch_size: int = 1024,
    map_row: Callable[..., object] | None = None,
    pad: bool | int = False,
    sparse: bool = False,
    fill: Mapping[str, object] | None = None,
    gpu_resource_name: str = "gpu",
) -> DataFrame:
    """Return `df` with a Keras model's output added.

    One number a row becomes a number, more become an array, and several outputs a struct.

    Args:
        model: A built Keras model, or the path on the driver of a `.keras` file or of the folder
            that `model.export` wrote.
        df: A Spark DataFrame, classic or Connect.
        features: The model's input, as for `Shard.to_tf`.
        output_col: The new column's name.
        batch_size: The most rows that the model gets at once.
        map_row: As for `Shard.to_tf`, and so are `pad`, `sparse` and `fill`.
        gpu_resource_name: Spark's name for the resource. On a `local[...]` master, tasks that get
            none of it share the machine's GPUs.
    """
    batch_size = whole_number("batch_size", batch_size, 1)
    _check_dataframe(df, output_col)
    import pyarrow as pa
    from pyspark.sql.types import StructField, StructType

    from spark_tf_runner._data.conversion import columns, nulls
    from spark_tf_runner._data.conversion.features import Options, select
    from spark_tf_runner._data.prediction import model_inputs, scoring
    from spark_tf_runner._driver.scoring import gpu_source, models, uneven_lists

    gpus = gpu_source.of(df.sparkSession, gpu_resource_name)
    schema = pa.schema(list(spark_types.arrow_type(df.schema)))
    index = columns.ColumnIndex(schema, "The DataFrame")
    # The same `fill` may name the label, which rows that are to be scored need not have.
    options = Options(map_row, pad, sparse, nulls.by_path(index, fill, all_known=False))
    selection = select(index, features, options)
    # The model may start TensorFlow here, and the driver's GPUs may be the tasks' too.
    with environment(gpu_facts.memory_growth()):
        given = models.given(model)
    if map_row is None:
        selection = model_inputs.noted(selection, given.inputs)
    _warn_of_misspelled_fill([name for name in fill or () if not index.has(name)], selection)
    rows = spark_types.carried(df)
    lengths = uneven_lists.lengths(rows, selection, options, given.inputs)
    uneven = any(low != high for low, high in lengths.values())
    description = scoring.Description(selection, options.pad, given.float_type, lengths, df.columns)
    outputs, may_refuse = given.outputs, (uneven and not pad) or (sparse and given.is_exported)
    # A subclassed model shows its outputs only when it is called, and few models take ragged lists.
    must_predict = outputs is None or may_refuse
    if df.isStreaming and outputs is None:
        outputs = scoring.Predictor(given.model, description, map_row).traced_outputs()
    elif not df.isStreaming and (must_predict or _may_not_fit(selection)):
        predictor, count = scoring.Predictor(given.model, description, map_row), 8 if uneven else 1
        sampled = _look_at_rows(
            predictor, rows, min(batch_size, count), always_predicts=must_predict
        )
        outputs = sampled if outputs is None else outputs
    kind = _spark_type(outputs)
    scorer = scoring.Scorer(
        *models.ship(given, df.sparkSession),
        description,
        None if map_row is None else pickling.by_value(map_row, "map_row"),
        spark_types.arrow_type(kind),
        batch_size,
        gpus,
        df.isStreaming,
    )
    scored_schema = StructType([*rows.schema, StructField("output", kind)])
    scored = _with_small_batches(df, lambda: rows.mapInArrow(scorer.score, scored_schema))
    return spark_types.restored(scored, df.schema, output_col)
