"""Sending the rows of DataFrames to the ranks, one row to each rank in turn.

A barrier stage has one input, so all the DataFrames of a run are combined into one. Its first two
columns say which DataFrame a row is from and where it stood there. Each DataFrame's own columns
follow, and are null in the rows of the others.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from spark_tf_runner._data.transfer import full_disk, spark_types
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame, SparkSession

DATAFRAME, ROW_ID = "dataframe", "row_id"  # The names of the first two columns.
NO_DATAFRAME = -1  # The index in a filler row, which is there only to make its task run.
PARTITION_SHIFT = 33  # The bit at which monotonically_increasing_id keeps the partition's number.
_RANK = "receiver"  # In local mode, the last column. It holds the rank that gets the row.
_MASK = 0xFFFFFFFF
_PIECES = 1024  # The most pieces in which the driver fetches one partition.


def check_columns(name: str, dataframe: DataFrame) -> None:
    """Raise a ConfigError if Spark cannot hand this DataFrame over as Arrow batches."""
    if not dataframe.columns:
        raise ConfigError(f"{name} is a DataFrame without columns. Select those that you need.")


def spark_hash(key: int) -> int:
    """Return the hash by which Spark partitions an integer: Murmur3 with the seed 42.

    Spark cannot change it, because bucketed tables on disk depend on it.
    """

    def rotate(value: int, by: int) -> int:
        return (value << by | (value & _MASK) >> 32 - by) & _MASK

    value = rotate(42 ^ rotate(key * 0xCC9E2D51, 15) * 0x1B873593 & _MASK, 13) * 5 + 0xE6546B64
    value = value & _MASK ^ 4
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        value = (value ^ value >> shift) * factor & _MASK
    return value - (value >> 31 << 32)


def keys_for(tasks: int) -> list[int]:
    """Return, for each task, a key that Spark's hash partitioning sends there."""
    keys: dict[int, int] = {}
    for key in itertools.count():
        keys.setdefault(spark_hash(key) % tasks, key)
        if len(keys) == tasks:
            break
    return [keys[task] for task in range(tasks)]


def _combined(spark: SparkSession, dataframes: Mapping[str, DataFrame], tasks: int) -> DataFrame:
    """Return all the DataFrames as one, with a filler row for each task so that none is empty."""
    fillers = spark.range(0, tasks, 1, 1)
    parts = [fillers.selectExpr(f"{NO_DATAFRAME} AS {DATAFRAME}", f"id AS {ROW_ID}")]
    for index, dataframe in enumerate(dataframes.values()):
        names = [f"c{index}_{at}" for at in range(len(dataframe.columns))]
        numbering = (f"{index} AS {DATAFRAME}", f"monotonically_increasing_id() AS {ROW_ID}")
        parts.append(spark_types.carried(dataframe).toDF(*names).selectExpr(*numbering, "*"))
    return functools.reduce(lambda a, b: a.unionByName(b, allowMissingColumns=True), parts)


def _rank_expression(tasks: int, holders: int) -> str:
    """Return SQL for the rank that gets a row.

    Each partition starts with another rank, so that the rows left over do not all go to one.
    """
    turn = f"({ROW_ID} & {(1 << PARTITION_SHIFT) - 1}) + shiftright({ROW_ID}, {PARTITION_SHIFT})"
    return f"CAST(pmod({turn}, IF({DATAFRAME} = {NO_DATAFRAME}, {tasks}, {holders})) AS INT)"


def partition(
    spark: SparkSession, dataframes: Mapping[str, DataFrame], tasks: int, holders: int
) -> DataFrame:
    """Return a DataFrame of `tasks` partitions, with the user's rows in the first `holders`.

    A plain `repartition(n)` would sort the rows first, which takes time and loses their order.
    """
    from pyspark.sql import functions

    keys = ", ".join(map(str, keys_for(tasks)))
    key = functions.expr(f"element_at(array({keys}), {_rank_expression(tasks, holders)} + 1)")
    return _combined(spark, dataframes, tasks).repartition(tasks, key)


def serialized(dataframe: DataFrame) -> DataFrame:
    """Return a DataFrame with one row for each Arrow batch, in the binary column `batch`."""

    # This runs on executors that may lack this package, so it must use nothing from it.
    def serialize(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        import pyarrow as pa

        # Spark sizes partitions by their compressed bytes, and so these must be the real ones.
        options = pa.ipc.IpcWriteOptions(compression="lz4")
        for batch in batches:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
                writer.write_batch(batch)
            yield pa.record_batch([pa.array([sink.getvalue().to_pybytes()])], names=["batch"])

    return dataframe.mapInArrow(serialize, "batch binary")


def fetch_batches(dataframe: DataFrame, *, in_pieces: bool = False) -> Iterator[pa.RecordBatch]:
    """Yield a DataFrame's Arrow batches on the driver, which holds one partition at a time.

    With `in_pieces`, Spark first shuffles the batches into partitions of about 64 MiB, and they
    come in any order.
    """
    import pyarrow as pa

    batches = serialized(dataframe)
    if in_pieces and dataframe.sparkSession.conf.get("spark.sql.adaptive.enabled") == "true":
        batches = batches.hint("rebalance", _PIECES)
    for row in batches.toLocalIterator():
        yield from pa.ipc.open_stream(bytes(row.batch))


def partition_to_file(
    spark: SparkSession,
    dataframes: Mapping[str, DataFrame],
    tasks: int,
    holders: int,
    path: Path,
    note_rows: Callable[[int], None],
) -> None:
    """For local mode, write all rows to one file, each with the rank that `partition` gives it."""
    import pyarrow as pa

    rank, rows = f"{_rank_expression(tasks, holders)} AS {_RANK}", -tasks  # Fillers do not count.
    ranked = _combined(spark, dataframes, tasks).selectExpr("*", rank)
    batches = fetch_batches(ranked, in_pieces=True)
    first = next(batches)
    with full_disk.explained(path.parent), pa.ipc.new_stream(str(path), first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)
            note_rows(max(0, rows := rows + len(batch)))


def read_partition(path: Path, rank: int) -> Iterator[pa.RecordBatch]:
    """Yield one rank's rows from the file that `partition_to_file` wrote."""
    import pyarrow as pa

    with pa.OSFile(str(path)) as file:
        for batch in pa.ipc.open_stream(file):
            yield batch.filter(pa.array(batch.column(_RANK).to_numpy() == rank))
