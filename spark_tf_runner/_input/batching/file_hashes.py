"""Knowing input files by their content, at a bounded cost however large or many they are."""

from __future__ import annotations

import contextlib
import gzip
import heapq
import os
import zlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from spark_tf_runner._input.batching import hashing
from spark_tf_runner._patches import availability, registry

_MOST_FILES = 256
# All the files that are read share these two budgets.
_MOST_BYTES = 32 << 20
_MOST_RECORDS = 8192
_BLOCKS = 16
_GZIP_MAGIC = b"\x1f\x8b"


def read(paths: Sequence[object]) -> hashing.Hashes | None:
    """A hash for each file, which is 0 if it was not read. None unless they are files on this host.

    A remote file needs no reading, because its name means the same on all ranks.
    """
    local = [path.removeprefix(b"file://") for path in paths if isinstance(path, bytes)]
    if not local or not any(map(os.path.isfile, (local[0], local[-1]))):
        return None
    # Chosen by name, so that ranks read the same files whatever their folder and order.
    chosen = heapq.nsmallest(
        _MOST_FILES,
        range(len(local)),
        key=lambda index: (zlib.crc32(os.path.basename(local[index])), local[index]),
    )
    hashes = np.zeros(len(local), np.uint64)
    for index in chosen:
        hashes[index] = _of_file(local[index], len(chosen))
    return hashes


def reads_whole(sizes: Sequence[int]) -> bool:
    """Whether `read` sees every byte of files of these sizes. A record takes at least 16 bytes."""
    most = min(_MOST_BYTES, 16 * _MOST_RECORDS) // max(len(sizes), 1)
    return len(sizes) <= _MOST_FILES and max(sizes, default=0) <= most


def _of_file(path: bytes, files: int) -> int:
    """The file's hash. So many `files` share the budgets."""
    try:
        if not os.path.isfile(path):  # Reading a pipe would take its rows away.
            return hashing.of_bytes(path)
        with open(path, "rb") as file:
            zipped = file.read(2) == _GZIP_MAGIC
        raw = hashing.of_bytes((_unzipped if zipped else _blocks)(path, _MOST_BYTES // files))
    except (OSError, EOFError, zlib.error):  # The dataset will say what is wrong, if it gets there.
        return hashing.of_bytes(path)
    if not (examples := _examples(path, "GZIP" if zipped else "", files)):
        return raw
    return hashing.of_bytes(b"".join([b"%d" % (0 if zipped else os.path.getsize(path)), *examples]))


def _blocks(path: bytes, budget: int) -> bytes:
    """A small file, or the size of a large one with blocks from its start to its end."""
    size, block = os.path.getsize(path), budget // _BLOCKS
    with open(path, "rb") as file:
        if size <= budget:
            return file.read()
        parts = [b"%d" % size]
        for index in range(_BLOCKS):
            file.seek((size - block) * index // (_BLOCKS - 1))
            parts.append(file.read(block))
    return b"".join(parts)


def _unzipped(path: bytes, budget: int) -> bytes:
    """The start of a gzip file's content, and the last 8 bytes, which hold its checksum and size.

    The header is left out, because it holds the file's name and time.
    """
    with open(path, "rb") as file, gzip.open(file) as content:
        start = content.read(budget)
        file.seek(-8, os.SEEK_END)
        return start + file.read()


def _examples(path: bytes, compression: str, files: int) -> list[bytes]:
    """The first `tf.train.Example`s of a TFRecord file, in canonical form.

    Two processes that write the same examples order their features differently.
    """
    if (read_records := availability.optional(registry.RECORD_ITERATOR)) is None:
        return []
    examples: list[bytes] = []
    size = 0
    with contextlib.suppress(Exception):  # It is another kind of file, or of record.
        for record in read_records(path, compression):
            example = tf.train.Example.FromString(record)
            if not example.features.feature:
                break
            examples.append(example.SerializeToString(deterministic=True))
            size += len(record)
            if len(examples) > _MOST_RECORDS // files or size > _MOST_BYTES // files:
                return examples
        else:
            return examples
    return []
