"""Files in `storage_path` as ordinary Python files, whose errors show no secrets."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from spark_tf_runner._base.storage_urls import without_secrets
from spark_tf_runner.errors import ConfigError, RunnerError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_MOST_AT_ONCE = 64 << 20  # Or a large array would be in memory twice.


class StorageError(RunnerError):
    """The file system failed. It is no OSError, which zipfile would take for a damaged file."""


@contextlib.contextmanager
def translated_errors(storage_path: str) -> Iterator[None]:
    """Turn the errors of pyarrow and TensorFlow, which may quote the URL, into StorageError."""
    try:
        yield
    except (ConfigError, StorageError):
        raise
    except Exception as error:
        why = str(getattr(error, "strerror", None) or error)
        raise StorageError(without_secrets(why, storage_path).rstrip(". \n")) from None


class Stream(io.RawIOBase):
    """A file of pyarrow's or TensorFlow's that is open either for reading or for writing."""

    def __init__(self, file: IO[bytes], storage_path: str, *, reads: bool) -> None:
        self._file, self._storage_path, self._reads = file, storage_path, reads

    def readable(self) -> bool:
        return self._reads

    seekable = readable

    def writable(self) -> bool:
        return not self._reads

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        view = memoryview(buffer).cast("B")
        with translated_errors(self._storage_path):
            data = self._file.read(min(len(view), _MOST_AT_ONCE))
        view[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if not self._reads:
            raise io.UnsupportedOperation("A file in storage_path is written from start to end.")
        with translated_errors(self._storage_path):
            if whence == os.SEEK_END:
                self._file.seek(0, os.SEEK_END)
            position = offset + (0 if whence == os.SEEK_SET else self._file.tell())
            if position >= 0:
                self._file.seek(position)
                return position
        # zipfile counts on this error to find that a file is too short.
        raise OSError("The position is before the start of the file.")

    def write(self, data: ReadableBuffer, /) -> int:
        whole = bytes(data)
        with translated_errors(self._storage_path):
            self._file.write(whole)
        return len(whole)

    def close(self) -> None:
        if not self.closed:
            super().close()
            with translated_errors(self._storage_path):
                self._file.close()
