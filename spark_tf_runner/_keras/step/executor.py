"""Choosing which of TensorFlow's executors runs a step's graph.

The default one hands ops to a pool of threads. On a worker with one core that gains nothing, and
costs a model of many small ops a quarter of its step.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable

import tensorflow as tf

# The single-threaded executor refuses collectives, and is not meant for branches, loops or ops
# that wait for other threads. Ops with these words in their types keep a graph from it.
_NEEDS_THREADS = (
    "Case",
    "Collective",
    "Dataset",
    "EagerPyFunc",
    "If",
    "Iterator",
    "Queue",
    "While",
)


def _threads(kind: str, configured: int) -> int:
    """The size of one of TensorFlow's pools, or 0 if it follows the machine's cores."""
    given = os.environ.get(f"TF_NUM_{kind}_THREADS", "")
    return configured or (int(given) if given.isdecimal() else 0)


def _has_one_core() -> bool:
    """Whether the pools are those of a worker with one core, and no worker has other devices."""
    threading = tf.config.threading
    return (
        _threads("INTRAOP", threading.get_intra_op_parallelism_threads()) == 1
        and _threads("INTEROP", threading.get_inter_op_parallelism_threads()) in (1, 2)
        and all(each.name.endswith("CPU:0") for each in tf.config.list_logical_devices())
    )


def suits_one_thread(ops: Iterable[str]) -> bool:
    return _has_one_core() and not any(word in op for op in set(ops) for word in _NEEDS_THREADS)


def choose(ops: Iterable[str]) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """What makes the context in which to call a function that has ops of these types."""
    if suits_one_thread(ops):
        return functools.partial(tf.experimental.function_executor_type, "SINGLE_THREADED_EXECUTOR")
    return contextlib.nullcontext
