"""Keeping a shard's arrays on disk, so that any rows can be read without holding all in memory.

The files are memory-mapped, so the operating system's cache serves them while there is room.
"""

from __future__ import annotations

import contextlib
import math
import resource
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from spark_tf_runner._data.conversion import values
from spark_tf_runner._data.conversion.tensors import Converter
from spark_tf_runner._data.conversion.values import Integers, Ragged, Shape, Values
from spark_tf_runner._data.transfer import full_disk

_CHUNK = 1 << 22  # The number of values that are converted or written at a time.
_MANY = 32  # So many tensors could use up the files that a process may have open.


class Store(Protocol):
    """The values of one tensor for all of a shard's rows."""

    def append(self, rows: Values) -> None: ...

    def finish(self) -> None:
        """End the writing. Only then can rows be taken."""

    def take(self, positions: Integers) -> Values: ...


class _DenseStore:
    """Rows of numbers that all have one shape."""

    def __init__(self, folder: Path | None, dtype: DTypeLike, shape: Shape = ()) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._dtype, self._count = np.dtype(dtype), 0
        self._shape = tuple(size or 0 for size in shape)

    def append(self, rows: Values) -> None:
        self._file.write(np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data)
        self._count += len(rows)

    def finish(self) -> None:
        shape = (self._count, *self._shape)
        with self._file as file:
            file.flush()
            if math.prod(shape):
                self.array = np.asarray(np.memmap(file, self._dtype, "r+", shape=shape))
            else:  # An empty file cannot be mapped.
                self.array = np.zeros(shape, self._dtype)

    def take(self, positions: Integers) -> NDArray[np.generic]:
        return self.array.take(positions, axis=0)


class _ListStore:
    """Lists of unequal length: their items in another store, and the offset where each ends."""

    def __init__(self, folder: Path | None, items: Store) -> None:
        self._items, self._ends, self._end = items, _DenseStore(folder, np.int64), 0
        self._ends.append(np.zeros(1, np.int64))

    def append(self, rows: Values) -> None:
        assert isinstance(rows, Ragged)
        self._ends.append(self._end + np.cumsum(rows.lengths))
        self._end += int(rows.lengths.sum())
        self._items.append(rows.values)

    def finish(self) -> None:
        self._ends.finish()
        self._items.finish()

    def spans(self, positions: Integers) -> tuple[Integers, Integers]:
        """Return where each of these lists starts and stops among the items."""
        return self._ends.array.take(positions), self._ends.array.take(positions + 1)

    def take(self, positions: Integers) -> Ragged:
        starts, stops = self.spans(positions)
        lengths = stops - starts
        return Ragged(lengths, self._items.take(values.item_positions(stops, lengths)))


class _StringStore:
    """Rows of strings that all have one shape. Each string is kept as a list of bytes."""

    def __init__(self, folder: Path | None, shape: Shape) -> None:
        self._bytes = _DenseStore(folder, np.uint8)
        self._lists = _ListStore(folder, self._bytes)
        self._shape = tuple(size or 0 for size in shape)

    def append(self, rows: Values) -> None:
        flat = np.asarray(rows, object).ravel()
        lengths = np.fromiter(map(len, flat), np.int64, len(flat))
        self._lists.append(Ragged(lengths, np.frombuffer(b"".join(flat), np.uint8)))

    def finish(self) -> None:
        self._lists.finish()

    def take(self, positions: Integers) -> NDArray[np.object_]:
        width, data = math.prod(self._shape), self._bytes.array.data
        starts, stops = self._lists.spans((positions[:, None] * width + np.arange(width)).ravel())
        strings = [bytes(data[start:stop]) for start, stop in zip(starts, stops, strict=True)]
        return np.array(strings, object).reshape(len(positions), *self._shape)


def _empty_store(folder: Path | None, dtype: np.dtype[np.generic], shape: Shape) -> Store:
    if shape[:1] == (None,):
        return _ListStore(folder, _empty_store(folder, dtype, shape[1:]))
    return _StringStore(folder, shape) if dtype.hasobject else _DenseStore(folder, dtype, shape)


def _allow_many_files() -> None:
    """Each store keeps a file or two open. A process may raise its limit up to the hard one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 20)), hard))


def fill(
    folder: Path | None, converters: Sequence[Converter], batches: Iterable[pa.RecordBatch]
) -> list[Store]:
    """Convert the batches, and return for each converter a store in `folder` with all the rows."""
    layouts = [
        (values.entry_type(each.dtype), (None,)) if each.gives_entries else (each.dtype, each.shape)
        for each in converters
    ]
    steps = [max(1, _CHUNK // math.prod(size or 1 for size in shape)) for _, shape in layouts]
    if len(converters) > _MANY:
        _allow_many_files()
    with full_disk.explained(folder):
        stores = [_empty_store(folder, *each) for each in layouts]
        for batch in batches:
            for store, converter, step in zip(stores, converters, steps, strict=True):
                for start in range(0, len(batch), step):
                    part = batch if step >= len(batch) else batch.slice(start, step)
                    store.append(converter.convert(part))
        for store in stores:
            store.finish()
    return stores


def on_disk(folder: Path | None, blocks: Iterable[Integers]) -> Integers:
    """Return the numbers of all these blocks as one array, mapped from a file in `folder`."""
    with full_disk.explained(folder):
        store = _DenseStore(folder, np.int64)
        for block in blocks:
            store.append(block)
        store.finish()
    return store.array


def permutation(folder: Path | None, count: int, generator: np.random.Generator) -> Integers:
    """Return the numbers below `count` in random order, mapped from a file in `folder`."""
    starts = range(0, count, _CHUNK)
    order = on_disk(folder, (np.arange(at, min(at + _CHUNK, count)) for at in starts))
    generator.shuffle(order)
    return order
