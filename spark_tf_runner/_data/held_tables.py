"""Holding a table that is in memory, as `Shard.from_pandas` gives one, in the form of a shard."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from spark_tf_runner._data import fit_arguments
from spark_tf_runner._data.conversion import pandas_tables
from spark_tf_runner._data.conversion.column_stats import ColumnStats
from spark_tf_runner._data.held_rows import HeldRows
from spark_tf_runner._patches import Patches
from spark_tf_runner._peers.group import PeerGroup

_BATCH_ROWS = 10_000


def hold(name: str, table: pa.Table, folder: Path | None, peers: PeerGroup) -> HeldRows:
    """Deal a table that every rank has, as if it were one partition of a DataFrame."""
    stats = ColumnStats()
    for batch in table.to_batches(_BATCH_ROWS):
        stats.add(batch)
    stats.partitions["0"] = len(table)
    mine = table if peers.size == 1 else table.take(np.arange(peers.rank, len(table), peers.size))
    # Each is copied, because the pickle of a slice would hold all of the table's bytes.
    compact = [each.take(np.arange(len(each))) for each in mine.to_batches(_BATCH_ROWS)]

    def batches(*, mapped: bool = False) -> Iterator[pa.RecordBatch]:
        yield from compact

    return HeldRows(name, table.schema, batches, stats, folder, peers)


@functools.cache
def _patch_for_good() -> None:
    """A shard from pandas may be used outside any run, so there is no end at which to undo this."""
    fit_arguments.install(Patches())


def hold_all(frame: object) -> HeldRows:
    table = pandas_tables.to_table(frame)
    _patch_for_good()
    return hold("the frame", table, None, PeerGroup())
