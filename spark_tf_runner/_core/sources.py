"""Zipping the modules that lie beside the user's code, so that workers can import them."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from spark_tf_runner.errors import ConfigError

MAX_BYTES = 20 << 20
MAX_ENTRIES = 20_000
_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages", "spark_tf_runner"}


def _modules(root: Path) -> Iterator[Path]:
    seen = 0
    for folder, folders, files in os.walk(root):
        if Path(folder) != root and ("pyvenv.cfg" in files or "conda-meta" in folders):
            folders.clear()
            continue
        # A folder of data can be huge; without modules of its own it is not worth a walk.
        modules = [name for name in files if name.endswith(".py")]
        if not modules and len(files) + len(folders) > 100 and Path(folder) != root:
            folders.clear()
        folders[:] = sorted(n for n in folders if n.isidentifier() and n not in _NOT_SOURCE)
        seen += 1 + len(modules)
        if seen > MAX_ENTRIES:
            raise _too_much(root, f"{MAX_ENTRIES:,} folders and Python files")
        yield from (Path(folder, name) for name in sorted(modules))


def _too_much(root: Path, limit: str) -> ConfigError:
    return ConfigError(
        f"{root} holds more than {limit}, too much to send to the workers. "
        "Move the script and its modules to a folder of their own."
    )


def bundle(root: Path, *extra: Path) -> bytes:
    """The `.py` files under `root`, and `extra`, as a zip."""
    buffer, size = io.BytesIO(), 0
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in dict.fromkeys([*extra, *_modules(root)]):
            if not (path.is_file() and os.access(path, os.R_OK)):
                continue
            size += path.stat().st_size
            if size > MAX_BYTES:
                raise _too_much(root, f"{MAX_BYTES >> 20} MiB of Python files")
            archive.writestr(path.relative_to(root).as_posix(), path.read_bytes())
    return buffer.getvalue()


def unpack(sources: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(sources)) as archive:
        archive.extractall(folder)
