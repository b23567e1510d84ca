"""Writing the rows that reach a rank to its local disk, and reading them back.

The DataFrame with index `i` has two files: `i.arrow` holds its batches as they arrived, and
`i.order` lists those batches in the DataFrame's own order.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from spark_tf_runner._data.conversion.column_stats import ColumnStats
from spark_tf_runner._data.transfer import full_disk
from spark_tf_runner._data.transfer.partitioning import (
    DATAFRAME,
    NO_DATAFRAME,
    PARTITION_SHIFT,
    ROW_ID,
)
from spark_tf_runner._protocol.row_summary import RowSummary


def _stretches(batch: pa.RecordBatch, holders: int) -> Iterator[tuple[int, int, pa.RecordBatch]]:
    """Cut the batch into stretches of rows that follow each other in this rank's shard.

    The ids of such rows are `holders` apart. Cutting between partitions is not enough: Spark
    numbers rows from the driver's memory as one partition, and then sends them in several blocks.

    Yields the DataFrame's index, the id of the first row, and the rows.
    """
    indices, row_ids = batch.column(DATAFRAME).to_numpy(), batch.column(ROW_ID).to_numpy()
    changes = (np.diff(indices) != 0) | (np.diff(row_ids) != holders)
    for start, stop in pairwise([0, *(np.flatnonzero(changes) + 1), len(batch)]):
        if stop > start and indices[start] != NO_DATAFRAME:
            yield int(indices[start]), int(row_ids[start]), batch.slice(start, stop - start)


class _SpoolWriter:
    """Writes one DataFrame, whose columns start at `first` among those of the `combined` schema."""

    def __init__(self, path: Path, combined: pa.Schema, first: int, names: Sequence[str]) -> None:
        self._path, self._columns = path, range(first, first + len(names))
        self._schema = pa.schema(zip(names, combined.types[first:], strict=False))
        self._file = pa.ipc.new_file(str(path), self._schema)
        self._first_row_ids: list[int] = []
        self.stats = ColumnStats()

    def add(self, first_row_id: int, rows: pa.RecordBatch) -> None:
        batch = pa.record_batch([rows.column(at) for at in self._columns], schema=self._schema)
        self._file.write_batch(batch)
        self._first_row_ids.append(first_row_id)
        self.stats.add(batch)
        self.stats.partitions[str(first_row_id >> PARTITION_SHIFT)] += len(batch)

    def close(self) -> None:
        self._file.close()

    def write_order(self) -> None:
        # Stretches arrive in whatever order the network brings them.
        order = np.argsort(self._first_row_ids).tolist()
        self._path.with_suffix(".order").write_text(json.dumps(order))


def write(
    folder: Path,
    column_names: Mapping[str, Sequence[str]],
    batches: Iterable[pa.RecordBatch],
    holders: int,
    note_rows: Callable[[int], None] = lambda rows: None,
) -> dict[str, RowSummary]:
    """Write the batches that `partitioning` sent to this rank, and summarise each DataFrame.

    `column_names` and the result are both keyed by the keyword that the DataFrame was passed as.
    `holders` is the number of ranks that the rows were dealt to. `note_rows` is told after each
    batch how many rows have been written so far.
    """
    folder.mkdir()
    writers: list[_SpoolWriter] = []
    with full_disk.explained(folder), contextlib.ExitStack() as stack:
        for batch in batches:
            if not writers:
                first = len((DATAFRAME, ROW_ID))
                for index, names in enumerate(column_names.values()):
                    writer = _SpoolWriter(folder / f"{index}.arrow", batch.schema, first, names)
                    writers.append(stack.enter_context(contextlib.closing(writer)))
                    first += len(names)
            for index, first_row_id, rows in _stretches(batch, holders):
                writers[index].add(first_row_id, rows)
            note_rows(sum(each.stats.rows for each in writers))
        for writer in writers:
            writer.write_order()
    return {name: each.stats.summary() for name, each in zip(column_names, writers, strict=False)}


def schema(folder: Path, index: int) -> pa.Schema:
    with pa.OSFile(str(folder / f"{index}.arrow")) as file:
        return pa.ipc.open_file(file).schema


def read(folder: Path, index: int, *, mapped: bool = False) -> Iterator[pa.RecordBatch]:
    """Yield one DataFrame's batches in its own order, `mapped` from the file or copied from it."""
    with (pa.memory_map if mapped else pa.OSFile)(str(folder / f"{index}.arrow")) as file:
        reader = pa.ipc.open_file(file)
        for at in json.loads((folder / f"{index}.order").read_text()):
            yield reader.get_batch(at)
