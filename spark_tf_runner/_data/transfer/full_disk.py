"""The error for a local disk that fills up with a DataFrame's rows."""

from __future__ import annotations

import contextlib
import errno
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

from spark_tf_runner.errors import ConfigError


@contextlib.contextmanager
def explained(folder: Path | None) -> Iterator[None]:
    """Name the folder and the cure if a write to it fails for lack of room."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ConfigError(
            f"The rows do not fit in {folder or tempfile.gettempdir()} on {platform.node()}: "
            f"{error}. A worker needs about twice its rows' size there. Free that disk, point "
            "spark.local.dir (TMPDIR in local mode) at a larger one, or select fewer columns."
        ) from error
