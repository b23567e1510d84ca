"""Timing a call, or the calls that the runner makes to one of its own functions."""

from __future__ import annotations

import contextlib
import pkgutil
import time
from collections.abc import Callable, Iterator
from unittest import mock

# The runner's private functions that are timed or replaced. A test checks that each exists.
INTERNALS = {
    "trace": "spark_tf_runner._keras.step.tracing.ModelStep.trace",
    "read and compare": "spark_tf_runner._keras.step.tracing.ModelStep.agreed",
    "rewrite": "spark_tf_runner._partition.program.Step.program",
    "epoch check": "spark_tf_runner._keras.verify.drift.DriftMonitor.after_epoch",
    "save after an epoch": "spark_tf_runner._keras.checkpoint.resume.FitCheckpoint.after_epoch",
    "describe the input": "spark_tf_runner._keras.checkpoint.resume.FitCheckpoint.watch_input",
    "describe the rest": "spark_tf_runner._keras.checkpoint.resume.FitCheckpoint.watch_callbacks",
    "sum up a batch": "spark_tf_runner._input.batching.batch_log.BatchLog.add",
    "reporting progress": "spark_tf_runner._keras.calls.progress.ProgressReporter.step",
    "drawing progress": "spark_tf_runner._driver.reporting.console.Console.progress",
    "worker environment": "spark_tf_runner._supervisor.preparation.worker_environment",
}


def seconds(function: Callable[..., object], *args: object, **kwargs: object) -> float:
    began = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - began


@contextlib.contextmanager
def calls_of(internal: str) -> Iterator[list[float]]:
    """Gives a list that gets the seconds of each call to this one of `INTERNALS`."""
    original, spent = pkgutil.resolve_name(INTERNALS[internal]), []

    def timed(*args: object, **kwargs: object) -> object:
        began = time.perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            spent.append(time.perf_counter() - began)

    with mock.patch(INTERNALS[internal], timed):
        yield spent
