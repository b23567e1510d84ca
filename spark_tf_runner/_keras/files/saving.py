"""Saving a model from one rank, or from all of them to one path."""

from __future__ import annotations

import contextlib
import inspect
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from spark_tf_runner._keras.files import atomic_folders, sequential_folders
from spark_tf_runner._keras.keras_types import Model
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._strategy import scopes


def local_path(path: object) -> Path | None:
    """The path, or None if it is a URL or an open file."""
    if not isinstance(path, str | os.PathLike) or "://" in os.fsdecode(path):
        return None
    return Path(os.fsdecode(path))


@contextlib.contextmanager
def _files_aside(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, and afterwards move each of its files into `folder`."""
    with tempfile.TemporaryDirectory(prefix=sequential_folders.ASIDE, dir=folder) as aside:
        yield Path(aside)
        for written in Path(aside).iterdir():  # Sharded weights are several files.
            os.replace(written, (folder / written.name).resolve())


@contextlib.contextmanager
def _file_on_local_disk(target: Path, *, asks_first: bool) -> Iterator[Path]:
    """Yield a path where seeks are allowed, and afterwards copy what was written to `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with _files_aside(target.parent) as aside, sequential_folders.staged(aside) as local:
        path = local / target.name
        if asks_first and target.exists():
            path.touch()  # Keras asks only if it finds a file.
        yield path
        if path.exists() and not path.stat().st_size:  # The answer was no.
            path.unlink()


def whole_file(
    original: Callable[..., object], model: Model, filepath: object, *args: object, **kwargs: object
) -> object:
    """Write aside and rename. The ranks hold the same weights, so it does not matter who wins."""

    def write(path: object) -> object:
        return scopes.as_one_process(original, model, path, *args, **kwargs)

    target = local_path(filepath)
    if target is None:
        return write(filepath)
    given = inspect.signature(original).bind(model, filepath, *args, **kwargs).arguments
    asks_first, is_folder = not given.get("overwrite", True), not given.get("zipped", True)
    if sequential_folders.holds(target):
        with (
            atomic_folders.written_aside(target)
            if is_folder
            else _file_on_local_disk(target, asks_first=asks_first)
        ) as path:
            return write(str(path))
    if asks_first or is_folder or not target.parent.is_dir():
        return write(filepath)
    with _files_aside(target.parent) as aside:
        return write(str(aside / target.name))


def _whole_file_if_hdf5(
    original: Callable[..., object], model: Model, filepath: object, *args: object, **kwargs: object
) -> object:
    """Leave a checkpoint to TensorFlow, which needs no seeks and notes the path beside it."""
    given = inspect.signature(original).bind(model, filepath, *args, **kwargs).arguments
    is_named_so = str(filepath).endswith((".h5", ".hdf5", ".keras"))
    if is_named_so or str(given.get("save_format")).lower().strip() in ("h5", "hdf5", "keras"):
        return whole_file(original, model, filepath, *args, **kwargs)
    return original(model, filepath, *args, **kwargs)


def whole_folder(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Write the SavedModel aside, whose path is the second argument, and then move it."""
    bound = inspect.signature(original).bind(*args, **kwargs)
    name = list(bound.arguments)[1]
    target = local_path(bound.arguments[name])
    if target is None or target.is_file() or not bound.arguments.get("overwrite", True):
        return scopes.as_one_process(original, *args, **kwargs)
    with atomic_folders.written_aside(target) as aside:
        bound.arguments[name] = str(aside)
        return scopes.as_one_process(original, *bound.args, **bound.kwargs)


def install(patches: Patches) -> None:
    """Make TensorFlow's SavedModels safe to write from all ranks."""
    patches.wrap(registry.SAVED_MODEL, whole_folder)


def install_for(package: str, patches: Patches) -> None:
    """Do the same for the files of one Keras package."""
    patches.wrap(registry.MODEL_FILES.for_keras(package), whole_file)
    patches.wrap(registry.TF_KERAS_SAVED_MODEL.for_keras(package), whole_folder)
    patches.wrap(registry.TF_KERAS_LEGACY_WEIGHTS.for_keras(package), _whole_file_if_hdf5)
