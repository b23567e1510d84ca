"""Saving a model from one rank, or from all of them to one path."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from spark_tf_runner._keras import strategies, variables


def without_peers(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Saving creates variables of its own, and in a scope that waits for the other ranks.
    with strategies.no_strategy(), variables.local_reads():
        return original(*args, **kwargs)


def whole_file(
    original: Callable[..., Any], model: Any, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    """Write aside and rename. The ranks hold the same weights, so it does not matter who wins."""
    is_path = isinstance(filepath, str | os.PathLike) and "://" not in os.fspath(filepath)
    target = Path(filepath) if is_path else None
    asks_first = args[:1] == (False,) or kwargs.get("overwrite") is False
    if target is None or asks_first or kwargs.get("zipped") is False or not target.parent.is_dir():
        return without_peers(original, model, filepath, *args, **kwargs)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as aside:
        result = without_peers(original, model, str(Path(aside, target.name)), *args, **kwargs)
        for written in Path(aside).iterdir():  # Sharded weights are several files.
            os.replace(written, (target.parent / written.name).resolve())
    return result
