"""Writing a folder that other ranks may be writing at the same moment."""

from __future__ import annotations

import contextlib
import filecmp
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from spark_tf_runner._keras.files import sequential_folders

_LOCK_SECONDS = 30


@contextlib.contextmanager
def _locked(lock: Path) -> Iterator[None]:
    """Hold a lock that is a folder, since mkdir is atomic on network file systems too."""
    deadline = time.monotonic() + _LOCK_SECONDS  # The holder may have been killed.
    while time.monotonic() < deadline:
        with contextlib.suppress(FileExistsError):
            lock.mkdir()
            break
        time.sleep(0.01)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.rmdir()


def _merge(written: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    # Folders go first, since readers take saved_model.pb as the sign that all is there.
    for entry in sorted(written.iterdir(), key=Path.is_file):
        old = target / entry.name
        if entry.is_dir():
            _merge(entry, old)
        elif not (old.is_file() and filecmp.cmp(entry, old, shallow=False)):
            os.replace(entry, old)


@contextlib.contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """Yield a path to write a folder to, and then move what was written to `target`.

    The files of one writer are never mixed with another's. Other files in `target` stay.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    beside = os.access(target.parent, os.W_OK) and not target.is_mount()
    place = target.parent if beside or not target.is_dir() else target
    is_sequential = sequential_folders.holds(target)
    with tempfile.TemporaryDirectory(prefix=sequential_folders.ASIDE, dir=place) as aside:
        written = Path(aside, target.name)
        if is_sequential:
            with sequential_folders.staged(Path(aside)) as local:
                yield local / target.name
        else:
            yield written
        with _locked(place / f"{sequential_folders.ASIDE}{target.name}.lock"):
            # A mounted bucket renames a folder file by file and in any order, if at all.
            if target.exists() or is_sequential:
                _merge(written, target)
            else:
                written.rename(target)
