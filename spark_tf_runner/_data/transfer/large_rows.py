"""Keeping Arrow batches small on Spark 3, which limits their rows but not their bytes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from spark_tf_runner._data.transfer import partitioning, spark_types

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

SETTING = "spark.sql.execution.arrow.maxRecordsPerBatch"
# Arrow allows 2 GiB, so later rows may be a hundred times as large as the first ones.
_BATCH_BYTES = 16 << 20
_SAMPLED_ROWS = 8


def rows_in_a_batch(dataframes: Iterable[DataFrame]) -> int | None:
    """Return what the setting must be lowered to, if it must. This computes a few rows."""
    largest, current = 1, 0
    for dataframe in dataframes:
        spark, kinds = dataframe.sparkSession, [each.dataType for each in dataframe.schema]
        if not spark.version.startswith("3.") or dataframe.isStreaming:
            continue
        if any(map(spark_types.varies_in_size, kinds)):
            current = int(spark.conf.get(SETTING) or 0)
            sample = spark_types.carried(dataframe.limit(_SAMPLED_ROWS))
            for batch in partitioning.fetch_batches(sample):
                rows = (batch.slice(at, 1) for at in range(len(batch)))
                largest = max(largest, *(each.nbytes for each in rows), 1)
    fitting = max(1, _BATCH_BYTES // largest)
    return fitting if largest > 1 and not 0 < current <= fitting else None


@contextlib.contextmanager
def small_batches(spark: SparkSession, dataframes: Iterable[DataFrame]) -> Iterator[bool]:
    """Give whether the setting is lowered. Spark reads it as it plans, so plan inside the block."""
    if (rows := rows_in_a_batch(dataframes)) is None:
        yield False
        return
    before = str(spark.conf.get(SETTING))
    spark.conf.set(SETTING, str(rows))
    try:
        yield True
    finally:
        spark.conf.set(SETTING, before)
