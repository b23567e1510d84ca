"""The record of why an attempt ended early."""

from __future__ import annotations

import enum
import os
import resource
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

_PLUMBING = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<string>", "<frozen runpy>")


class Cause(enum.Enum):
    CONFIG = "config"  # An argument, a setting or the cluster rules the run out.
    RAISED = "raised"  # The user's code, or ours, raised an exception.
    DIED = "died"  # A worker process exited or was killed.
    LOST = "lost"  # A supervisor, or its executor, cannot be reached.
    TIMEOUT = "timeout"
    PORT_TAKEN = "port taken"  # Another process took the port that was meant for TensorFlow.
    TAMPERED = "tampered"  # Bytes were changed on their way between two hosts.
    STARTS_OVER = "starts over"  # A resume state did not fit, and has been set aside.
    CANCELLED = "cancelled"
    RESIZED = "resized"  # The driver ended the attempt, to make one of another size.


@dataclass(frozen=True)
class Failure:
    """One thing that went wrong. An attempt may have several, of which one is the root cause.

    Attributes:
        exception: The exception, pickled and in base64, or "" if it could not be pickled.
        collateral: Whether another rank's failure would also cause this one.
    """

    cause: Cause
    message: str
    rank: int | None = None
    exit_code: int | None = None
    traceback: str = ""
    exception: str = ""
    collateral: bool = False


def users_frames(frames: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Without this package's own frames, unless there is nothing else."""
    kept = [frame for frame in frames if not frame.filename.startswith(_PLUMBING)]
    return [frame for frame in kept if not frame.filename.endswith("runpy.py")] or list(frames)


def memory_limit_hint() -> str:
    """A sentence to add to a failure for lack of memory, if Spark limits this process's."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return ""
    return (
        f" The worker's address space is limited to {limit >> 20} MiB, as "
        "spark.executor.pyspark.memory does. Raise or unset that setting."
    )


OUT_OF_TIME = Failure(
    Cause.TIMEOUT, "The run did not finish within its timeout. Raise timeout if it needs longer."
)
