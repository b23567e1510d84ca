"""Loading a result, and the functions that this package's pickles call as they load.

Results that were kept on disk name them, so they must keep their names and their module.
"""

from __future__ import annotations

import importlib
import linecache
import marshal
import pickle
from collections.abc import Callable
from types import CodeType
from typing import IO, TypeVar

from spark_tf_runner._base import gpu_facts
from spark_tf_runner._patches import environment

_Loaded = TypeVar("_Loaded")


def load_result(file: IO[bytes]) -> object:
    """Unpickle it. Its first tensor starts TensorFlow, which would take all memory of all GPUs.

    The GPUs are not hidden, because that would last for the whole process. Nor is a model put on
    the CPU, because XLA on a GPU cannot read it there.
    """
    with environment(gpu_facts.memory_growth()):
        return pickle.load(file)


def rebuild_code(compiled: bytes, lines: list[str]) -> CodeType:
    """Return the code, and make its file's source known to tracebacks and to AutoGraph."""
    code: CodeType = marshal.loads(compiled)
    if lines and code.co_filename not in linecache.cache:
        # Without a modification time, linecache never drops the entry for lack of a file.
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


def rebuild_keras_object(
    package: str,
    custom: dict[str, object],
    load: Callable[..., _Loaded],
    arguments: tuple[object, ...],
) -> _Loaded:
    """Load an archive of `package`, where `custom` has the user's classes and functions by name."""
    with importlib.import_module(package).utils.custom_object_scope(custom):
        return load(*arguments)


def load_keras_archive(archive: IO[bytes]) -> object:
    """Load the bytes of a `.keras` file. Spark ML models of format 1 name this function."""
    return importlib.import_module("keras").Model._unpickle_model(archive)
