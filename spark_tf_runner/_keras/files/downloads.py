"""Having one worker of a host download a file, such as pretrained weights, for all of them.

Keras writes a download straight to its place in the cache, and unpacks an archive at every call.
Without this, a second worker would fetch the file too, or read a part of it.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._patches.entries import KERAS_PACKAGES

_REMEMBERED = 32  # A lock's file lists so many of the latest calls that have been made.


def _folder_for_locks() -> Path:
    """It is inside the cache that Keras uses by default."""
    home = os.path.expanduser(os.environ.get("KERAS_HOME", "~/.keras"))
    folder = Path(home if os.access(home, os.W_OK) else "/tmp/.keras", "spark-tf-runner-locks")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def install(attempt: str, patches: Patches) -> None:
    """`attempt` is a text that the workers of this attempt share with no others."""
    calls = collections.Counter[str]()

    def get_file(original: Callable[..., str], *args: object, **kwargs: object) -> str:
        key = hashlib.sha256(repr((args, kwargs)).encode()).hexdigest()[:32]
        calls[key] += 1
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context((_folder_for_locks() / key).open("a+"))
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError:  # The caller may have named a cache of its own, which does work.
                return original(*args, **kwargs)
            lock.seek(0)
            done = lock.read().splitlines()[-_REMEMBERED:]
            for *call, path in map(json.loads, done):
                if call == [attempt, calls[key]] and os.path.exists(path):
                    return str(path)
            path = original(*args, **kwargs)
            lock.truncate(0)
            lock.writelines(f"{x}\n" for x in (*done, json.dumps([attempt, calls[key], path])))
        return path

    for package in KERAS_PACKAGES:
        patches.when_imported(
            package,
            lambda keras: patches.wrap(registry.DOWNLOADS.for_keras(keras.__name__), get_file),
        )
