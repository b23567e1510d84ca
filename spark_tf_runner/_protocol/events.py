"""What happens on a rank that the caller should hear of.

A rank's events form one log, which reaches the driver whole and in order. `Progress` and
`RowProgress` are exceptions: each replaces the last, so it is sent only if the driver keeps up.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from spark_tf_runner._protocol import Message

# A metric's value is a number, or nested lists of numbers if the metric is an array.
MetricValue: TypeAlias = "float | list[MetricValue]"


_ROW_PROGRESS_SECONDS = 1.0


class Event(Message):
    """The base of all events."""


@dataclass(frozen=True)
class RowProgress(Event):
    """How many rows this rank has prepared. `total` is that of all ranks, if it is known."""

    verb: str  # As in "1,000 rows received".
    rows: int
    total: int | None


@dataclass(frozen=True)
class RowsWritten(Event):
    """This rank's rows of the DataFrames are on its disk."""


@dataclass(frozen=True)
class Started(Event):
    """The worker has connected to its peers, and is about to run the user's code."""

    pid: int
    gpus: list[str]
    address: str = ""  # Of its TensorFlow server, if it has one.
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress(Event):
    """Where `fit` stands within an epoch."""

    epoch: int
    epochs: int
    step: int
    steps: int | None
    rows_per_second: float
    loss: float | None
    seconds_left: float | None


@dataclass(frozen=True)
class EpochEnded(Event):
    fit: int  # Which of the function's calls of `fit` this is, from 0.
    epoch: int
    epochs: int
    logs: dict[str, MetricValue]
    seconds: float
    show: bool  # Whether the caller's console should get a line for it.


@dataclass(frozen=True)
class StepTimes(Event):
    """The seconds that this rank spent in steps, and how many of them it waited for its peers."""

    busy: float
    waiting: float


@dataclass(frozen=True)
class Reported(Event):
    """The user's code called `get_context().report`."""

    metrics: dict[str, float]


@dataclass(frozen=True)
class Warned(Event):
    text: str


@dataclass(frozen=True)
class Checked(Event):
    """A summary of all that the run's checks of itself have covered and found so far."""

    text: str


@dataclass(frozen=True)
class Resumed(Event):
    where: str  # To complete "... goes on from".


@dataclass(frozen=True)
class Saved(Event):
    """A whole state is in storage, from which a larger attempt could go on."""


@dataclass(frozen=True)
class WentQuiet(Event):
    """No rank has shown any activity for a long time, and this is where this rank stands."""

    stack: str


Emit: TypeAlias = Callable[[Event], None]


def row_counter(emit: Emit, verb: str, total: int | None = None) -> Callable[[int], None]:
    """Return a function that takes the rows so far, and passes them on once a second."""
    due = time.monotonic() + _ROW_PROGRESS_SECONDS

    def note(rows: int) -> None:
        nonlocal due
        if rows and time.monotonic() >= due:
            due = time.monotonic() + _ROW_PROGRESS_SECONDS
            emit(RowProgress(verb, rows, total))

    return note
