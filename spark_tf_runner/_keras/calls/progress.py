"""Telling the driver about the progress of `fit`, and about each epoch's logs."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

import numpy as np

from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._protocol import events

_INTERVAL = 0.5  # The fewest seconds between two reports of progress.
_MAX_ELEMENTS = 1000


def _as_json(logs: Mapping[str, object]) -> dict[str, events.MetricValue]:
    """The logs that are numbers or small arrays of numbers, as plain Python values."""
    arrays = {str(name): np.asarray(value) for name, value in logs.items()}
    return {
        name: array.tolist()
        for name, array in arrays.items()
        if array.dtype.kind in "fiub" and array.size <= _MAX_ELEMENTS
    }


class ProgressReporter:
    """Reports on one call of `fit`. Only a rank that `speaks` sends events."""

    def __init__(
        self, worker: WorkerState, *, fit: int, epochs: int, speaks: bool, verbose: int | str
    ) -> None:
        self._emit = worker.emit
        self._fit, self._epochs = fit, epochs
        self._speaks, self._verbose = speaks, verbose != 0
        self._step_seconds: float | None = None

    def begin(self, epoch: int, steps: int | None, done: int = 0) -> None:
        self._epoch, self._steps = epoch, steps
        self._began = self._reported = time.monotonic()
        self._step = self._reported_step = self._first_step = done
        self._rows = 0

    @property
    def steps_done(self) -> int:
        """The steps of the current epoch so far."""
        return self._step

    def step(self, rows: int, loss: Callable[[], float | None]) -> None:
        """Count a step of that many rows. `loss` is called only if a report is due."""
        self._step += 1
        self._rows += rows
        now = time.monotonic()
        if not (self._speaks and self._verbose) or now < self._reported + _INTERVAL:
            return
        seconds = (now - self._reported) / (self._step - self._reported_step)
        left = None
        if self._step > self._first_step + 1:  # The first step may have included compiling.
            self._step_seconds = 0.7 * (self._step_seconds or seconds) + 0.3 * seconds
            if self._steps:
                left = self._step_seconds * (
                    (self._epochs - self._epoch) * self._steps - self._step
                )
        self._emit(
            events.Progress(
                epoch=self._epoch,
                epochs=self._epochs,
                step=self._step,
                steps=self._steps,
                rows_per_second=self._rows / (now - self._reported),
                loss=loss(),
                seconds_left=left,
            )
        )
        self._reported, self._reported_step, self._rows = now, self._step, 0

    def end(self, epoch: int, logs: Mapping[str, object], *, replayed: bool = False) -> None:
        """Report an epoch. One that is `replayed` was run by an earlier attempt."""
        if self._speaks:
            self._emit(
                events.EpochEnded(
                    fit=self._fit,
                    epoch=epoch,
                    epochs=self._epochs,
                    logs=_as_json(logs),
                    seconds=0 if replayed else time.monotonic() - self._began,
                    show=self._verbose and not replayed,
                )
            )
