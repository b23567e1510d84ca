"""Tensors on disk, from which any rows can be read at once. The system's cache is their memory."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from spark_tf_runner._data.tensors import Ragged, Recipe, Shape

_CHUNK = 1 << 20
_WIDE = 1024  # Sparse vectors wider than this stay sparse on disk.


class Store(Protocol):
    def append(self, rows: Any) -> None: ...
    def seal(self) -> None: ...
    def take(self, positions: Any) -> Any: ...


class _Dense:
    def __init__(self, folder: Path, dtype: Any, shape: Shape = ()) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._dtype, self._shape, self._count = dtype, shape, 0

    def append(self, rows: Any) -> None:
        self._file.write(np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data)
        self._count += len(rows)

    def seal(self) -> None:
        shape: Any = (self._count, *self._shape)
        with self._file as file:
            file.flush()
            mapped = math.prod(shape) and np.memmap(file, self._dtype, "r+", shape=shape)
        self.array = np.asarray(mapped) if math.prod(shape) else np.zeros(shape, self._dtype)

    def take(self, positions: Any) -> Any:
        return self.array.take(positions, axis=0)


class _Lists:
    def __init__(self, folder: Path, items: Store) -> None:
        self._items, self._ends, self._end = items, _Dense(folder, np.int64), 0
        self._ends.append([0])

    def append(self, rows: Ragged) -> None:
        self._ends.append(self._end + np.cumsum(rows.lengths))
        self._end += int(rows.lengths.sum())
        self._items.append(rows.values)

    def seal(self) -> None:
        self._ends.seal()
        self._items.seal()

    def spans(self, positions: Any) -> tuple[Any, Any]:
        return self._ends.take(positions), self._ends.take(positions + 1)

    def take(self, positions: Any) -> Ragged:
        starts, stops = self.spans(positions)
        lengths = stops - starts
        inner = np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
        return Ragged(lengths, self._items.take(inner))


class _Strings:
    def __init__(self, folder: Path, shape: Shape) -> None:
        self._bytes = _Dense(folder, np.uint8)
        self._lists, self._shape = _Lists(folder, self._bytes), shape
        self.seal = self._lists.seal

    def append(self, rows: Any) -> None:
        flat = rows.ravel()
        lengths = np.fromiter(map(len, flat), np.int64, len(flat))
        self._lists.append(Ragged(lengths, np.frombuffer(b"".join(flat), np.uint8)))

    def take(self, positions: Any) -> Any:
        width, data = math.prod(size or 0 for size in self._shape), self._bytes.array.data
        starts, stops = self._lists.spans((positions[:, None] * width + np.arange(width)).ravel())
        strings = [bytes(data[start:stop]) for start, stop in zip(starts, stops, strict=True)]
        return np.array(strings, object).reshape(len(positions), *self._shape)


class _Sparse:
    def __init__(self, folder: Path, dtype: Any, width: int) -> None:
        self._dtype, self._width = dtype, width
        self._indices = _Lists(folder, _Dense(folder, np.int32))
        self._values = _Lists(folder, _Dense(folder, dtype))

    def append(self, rows: Any) -> None:
        row, column = np.nonzero(rows)
        lengths = np.bincount(row, minlength=len(rows))
        self._indices.append(Ragged(lengths, column))
        self._values.append(Ragged(lengths, rows[row, column]))

    def seal(self) -> None:
        self._indices.seal()
        self._values.seal()

    def take(self, positions: Any) -> Any:
        lengths, columns = self._indices.take(positions)
        rows = np.zeros((len(positions), self._width), self._dtype)
        owners = np.repeat(np.arange(len(positions)), lengths)
        rows[owners, columns] = self._values.take(positions).values
        return rows


def _empty(folder: Path, dtype: Any, shape: Shape, *, sparse: bool) -> Store:
    if shape[:1] == (None,):
        return _Lists(folder, _empty(folder, dtype, shape[1:], sparse=sparse))
    if dtype.hasobject:
        return _Strings(folder, shape)
    if sparse and len(shape) == 1 and (width := shape[0] or 0) > _WIDE:
        return _Sparse(folder, dtype, width)
    return _Dense(folder, dtype, shape)


def fill(folder: Path, recipe: Recipe, batches: Any) -> Store:
    store = _empty(folder, recipe.dtype, recipe.shape, sparse=recipe.has_sparse)
    step = max(1, _CHUNK // math.prod(size or 1 for size in recipe.shape))
    for batch in batches:
        for start in range(0, len(batch), step):
            store.append(recipe.make(batch.slice(start, step)))
    store.seal()
    return store


def permutation(folder: Path, count: int, generator: Any) -> Any:
    order = _Dense(folder, np.int64)
    for start in range(0, count, _CHUNK):
        order.append(np.arange(start, min(start + _CHUNK, count)))
    order.seal()
    generator.shuffle(order.array)
    return order.array
