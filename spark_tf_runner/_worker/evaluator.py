"""Calling the user's evaluator for the chief's newest checkpoint, until the chief is done."""

from __future__ import annotations

import contextlib
import inspect
import posixpath
import threading
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from spark_tf_runner._base import storage_urls
from spark_tf_runner._protocol import events
from spark_tf_runner.context import get_context

_POLL_SECONDS = 0.5


class Checkpoint(NamedTuple):
    written: int
    path: str


def newest(root: str) -> Checkpoint | None:
    """The newest TensorFlow checkpoint or Keras file in `root` or a folder directly in it."""
    found = []
    for pattern in ("checkpoint", "*.keras", "*.h5"):
        for where in (pattern, f"*/{pattern}"):
            with contextlib.suppress(tf.errors.NotFoundError):  # The chief removes old ones.
                escaped = "".join("\\" * (letter in "*?[\\") + letter for letter in root)
                for file in tf.io.gfile.glob(posixpath.join(escaped, where)):
                    folder, name = posixpath.split(file)
                    path = tf.train.latest_checkpoint(folder) if name == "checkpoint" else file
                    if path is not None and "/.saving-" not in path[len(root) :]:
                        found.append(Checkpoint(tf.io.gfile.stat(file).mtime_nsec, path))
    return max(found, default=None)


def follow(
    function: Callable[..., object], stale: Checkpoint | None, chief_done: threading.Event
) -> None:
    """Call `function` for each new checkpoint. `stale` was there before the run, and is not new."""
    context, seen, last_look = get_context(), stale, False
    root = context.storage_path
    assert root is not None
    takes_path = bool(inspect.signature(function).parameters)
    while not last_look:
        last_look = chief_done.wait(_POLL_SECONDS)
        latest = newest(root)
        if latest is None or (
            latest == seen and not (last_look and _may_be_rewritten(seen, stale))
        ):
            continue
        seen = latest
        try:
            function(*[latest.path] * takes_path)
        except Exception:
            # The chief may have removed or replaced the files while they were being read.
            if last_look or newest(root) == latest:
                raise
    if seen == stale:
        shown = storage_urls.shown(root)
        context._emit(events.Warned(f"The evaluator never ran: no checkpoint came to {shown}."))


def _may_be_rewritten(seen: Checkpoint | None, stale: Checkpoint | None) -> bool:
    """Times are in whole seconds, so a Keras file that keeps its name may have changed unseen."""
    return seen is not None and seen != stale and seen.path.endswith((".keras", ".h5"))
