"""Folders in which a file can only be written once, from start to end, as on Databricks Volumes.

Zip archives and HDF5 files are written with seeks. For such a folder they are therefore made on
the local disk, and then copied.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from spark_tf_runner.context import get_context

ASIDE = ".saving-"  # How the names of unfinished files and folders start.
# These are known, so they are spared the trial, each step of which would be a request.
_DATABRICKS_MOUNTS = ("/Volumes", "/dbfs")
_CHUNK = 4 << 20


def holds(path: Path) -> bool:
    """Whether a file or folder at this path, which need not exist, would be in such a folder."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # Such as /dev/stdout.
        return False
    path = path.resolve()
    if any(path.is_relative_to(each) and os.path.ismount(each) for each in _DATABRICKS_MOUNTS):
        return True
    folder = next(each for each in (path, *path.parents) if each.is_dir())
    try:
        descriptor, trial = tempfile.mkstemp(prefix=ASIDE, dir=folder)
    except OSError:
        return False  # The caller's own write will fail, and say why.
    try:
        with open(descriptor, "wb", buffering=0) as file:
            file.write(b"abc")
            file.seek(0)
            file.write(b"A")
            file.truncate(2)
        with open(trial, "ab") as appended:
            appended.write(b"C")
        return Path(trial).read_bytes() != b"AbC"
    except OSError:
        return True
    finally:
        with contextlib.suppress(OSError):
            os.remove(trial)


def _copy(source: str, target: str) -> None:
    # shutil's own functions would also set times and modes, which such a folder may refuse.
    with open(source, "rb") as reader, open(target, "wb") as writer:
        shutil.copyfileobj(reader, writer, _CHUNK)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a folder on the local disk, and afterwards copy what it holds into `folder`."""
    with tempfile.TemporaryDirectory(prefix="saving-", dir=get_context().scratch_dir) as local:
        yield Path(local)
        for parent, _, names in os.walk(local):
            copy = folder / os.path.relpath(parent, local)
            copy.mkdir(exist_ok=True)
            for name in names:
                _copy(os.path.join(parent, name), str(copy / name))


def replace_content(path: Path, content: bytes) -> None:
    """Write the whole file anew. If the writer is killed, the earlier content stays."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=ASIDE, dir=path.parent) as aside:
        Path(aside, path.name).write_bytes(content)
        os.replace(Path(aside, path.name), path)
