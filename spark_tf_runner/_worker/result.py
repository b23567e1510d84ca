"""Rank 0's pickled result, on its way from the function to the supervisor or to `storage_path`."""

from __future__ import annotations

import contextlib
import io
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO

from spark_tf_runner._protocol import Message
from spark_tf_runner._protocol.framing import MAX_BYTES
from spark_tf_runner._protocol.messages import ResultChunk
from spark_tf_runner._protocol.spec import Spec
from spark_tf_runner._storage.run_storage import RESULT, RunStorage
from spark_tf_runner.errors import ConfigError


class PickledResult:
    """It goes to a file that the supervisor reads. If the disk has no room, it stays in memory."""

    def __init__(self, path: Path, tell_supervisor: Callable[[Message], None]) -> None:
        self._path, self._tell = path, tell_supervisor
        self._in_memory: io.BytesIO | None = None

    def write(self, dump: Callable[[IO[bytes]], None]) -> None:
        try:
            try:
                with self._path.open("wb") as file:
                    dump(file)
            except OSError:
                with contextlib.suppress(OSError):
                    self._path.unlink()
                self._send(dump)
        except Exception as error:
            raise ConfigError(
                f"The function finished, but its result cannot be pickled: {error}\n"
                "Return models and plain data, without open files, datasets or other live objects."
            ) from error

    def _send(self, dump: Callable[[IO[bytes]], None]) -> None:
        self._in_memory = file = io.BytesIO()
        dump(file)
        file.seek(0)
        while chunk := file.read(MAX_BYTES):
            self._tell(ResultChunk(chunk))

    def store(self, spec: Spec) -> str | None:
        """Copy it to `storage_path`. Returns why that failed, if it did."""
        assert spec.storage_path is not None
        try:
            storage = RunStorage(spec.storage_path, spec.run_id)
            with (
                self._in_memory or self._path.open("rb") as source,
                storage.write(RESULT) as target,
            ):
                source.seek(0)
                shutil.copyfileobj(source, target, MAX_BYTES)
        except Exception as error:
            return f"storage_path did not take it ({error})"
        return None
