"""Hashes that all ranks compute alike: of whole arrays, and of each row across several arrays."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._input.batching import batches
from spark_tf_runner._input.batching.batches import BatchData

Hashes = NDArray[np.uint64]
_BLOCK_BYTES = 1 << 22


def digest(arrays: Sequence[object]) -> int:
    """One number for all the values, in their order."""
    value = 0
    for array in batches.on_host(tf.nest.flatten(list(arrays), expand_composites=True)):
        if isinstance(array, np.ndarray) and not array.dtype.hasobject:
            for block in _blocks(np.atleast_1d(array)):
                value = zlib.crc32(block.data, value)
        else:
            plain = array.tolist() if isinstance(array, np.ndarray) else array
            value = zlib.crc32(repr(plain).encode(), value)
    return value


def of_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big")


def of_rows(data: BatchData) -> Hashes:
    """One hash for each row of a batch, from all of its dense, ragged and sparse parts."""
    return joined(_of_array(leaf) for leaf in tf.nest.flatten(data) if batches.has_rows(leaf))


def of_values(tensors: Sequence[Any]) -> Hashes:
    """The same for a shard's values, of which lists are pairs of their lengths and their items."""

    def of_one(values: Any) -> Hashes:
        if isinstance(values, np.ndarray):
            return _of_array(values)
        lengths, items = values
        owners = np.repeat(np.arange(len(lengths)), lengths)
        places = np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]
        return _summed(mixed(places) + of_one(items), owners, len(lengths))

    return joined(map(of_one, tensors))


def sums(rows: Hashes, numbers: NDArray[np.int64]) -> tuple[int, int]:
    """Two sums that add up over any parts: of the rows alone, and of each row with its number."""
    return int(mixed(rows).sum()), int(mixed(rows + mixed(numbers)).sum())


def joined(columns: Iterable[Hashes]) -> Hashes:
    """The hashes of the rows that these columns make side by side."""
    first, *others = columns
    for column in others:
        first = mixed(first) + column
    return first


def mixed(values: Hashes | NDArray[np.int64]) -> Hashes:
    """Scramble the bits with SplitMix64, so that sums of similar numbers do not collide."""
    bits: Hashes = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def _blocks(array: Array) -> Iterator[NDArray[np.uint8]]:
    """The bytes of a few rows at a time, as a copy of a whole strided array may not fit."""
    rows = max(1, _BLOCK_BYTES * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array), rows):
        block = np.ascontiguousarray(array[start : start + rows])
        yield block.reshape(len(block), -1).view(np.uint8)


def _of_array(array: Array | tf.RaggedTensor | tf.SparseTensor) -> Hashes:
    """One hash for each row. A value's place in its row goes into the hash too."""
    if isinstance(array, tf.RaggedTensor):
        owners, rows = array.value_rowids().numpy(), int(array.nrows())
        places = np.arange(len(owners)) - array.row_splits.numpy()[owners]
        return _summed(of_rows(batches.on_host([places, array.values])), owners, rows)
    if isinstance(array, tf.SparseTensor):
        indices, values = batches.on_host([array.indices, array.values])
        return _summed(of_rows([indices[:, 1:], values]), indices[:, 0], array.shape[0])
    if array.dtype.kind in "OSU":  # The width of NumPy's strings depends on the other rows.
        return np.array([of_bytes(repr(row).encode()) for row in array.tolist()], np.uint64)
    parts = [np.zeros(0, np.uint64)]
    for block in _blocks(array):
        words = np.pad(block, [(0, 0), (0, -block.shape[1] % 8)]).view(np.uint64)
        parts.append(mixed(words + mixed(np.arange(words.shape[1]))).sum(axis=1))
    return np.concatenate(parts)


def _summed(items: Hashes, owners: NDArray[np.int64], rows: int) -> Hashes:
    """One hash for each row, from those of its items. `owners` has each item's row."""
    totals = np.zeros(rows, np.uint64)
    np.add.at(totals, owners, mixed(items))
    return totals
