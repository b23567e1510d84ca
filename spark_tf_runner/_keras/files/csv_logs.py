"""`CSVLogger`'s file: growing it where nothing can be appended, and cutting it after a restart."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Protocol

import tensorflow as tf

from spark_tf_runner._keras.files import saving, sequential_folders
from spark_tf_runner._patches import Patches, registry


class _CsvLogger(Protocol):
    filename: str
    append: bool
    append_header: bool
    csv_file: IO[str] | io.TextIOBase


class _RewrittenFile(io.TextIOBase):
    """A text file that is written anew, as a whole, whenever it is flushed or closed."""

    def __init__(self, path: Path, content: bytes) -> None:
        self._path, self._content, self._has_grown = path, bytearray(content), False

    def writable(self) -> bool:
        return True

    def write(self, text: str, /) -> int:
        self._content += text.encode()
        self._has_grown = True
        return len(text)

    def flush(self) -> None:
        if self._has_grown:
            self._has_grown = False
            sequential_folders.replace_content(self._path, bytes(self._content))


def _begin(
    original: Callable[..., object], logger: _CsvLogger, /, *args: object, **kwargs: object
) -> object:
    path = saving.local_path(logger.filename)
    if (
        path is None
        or path.is_dir()
        or not (path.parent.is_dir() and sequential_folders.holds(path))
    ):
        return original(logger, *args, **kwargs)
    continues = logger.append and path.exists()
    earlier = path.read_bytes() if continues else b""
    if not continues:
        sequential_folders.replace_content(path, b"")
    filename, logger.filename = logger.filename, os.devnull
    try:
        result = original(logger, *args, **kwargs)
    finally:
        logger.filename = filename
    logger.csv_file.close()
    logger.csv_file = _RewrittenFile(path.absolute(), earlier)
    if continues:
        logger.append_header = not earlier
    return result


def size(filename: str) -> int | None:
    """The bytes in the log, which may be at a URL, or None if there is no such file."""
    return int(tf.io.gfile.stat(filename).length) if tf.io.gfile.exists(filename) else None


def cut(filename: str, length: int) -> None:
    """Drop what the log has after its first `length` bytes."""
    if (size(filename) or 0) <= length:
        return
    path = saving.local_path(filename)
    if path is None:
        with tf.io.gfile.GFile(filename, "rb") as file:
            kept = file.read(length)
        with tf.io.gfile.GFile(filename, "wb") as file:
            file.write(kept)
    elif sequential_folders.holds(path):
        sequential_folders.replace_content(path, path.read_bytes()[:length])
    else:
        os.truncate(path, length)


def install(package: str, patches: Patches) -> None:
    """Hook the `CSVLogger` of one Keras package."""
    patches.wrap(registry.CSV_LOG.for_keras(package), _begin)
