"""What both launchers of local mode need: this machine's GPUs, and the DataFrames' rows on it."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from spark_tf_runner._base import gpu_facts
from spark_tf_runner._base.options import Options
from spark_tf_runner._base.slots import choose_gpus
from spark_tf_runner._data.transfer import large_rows, partitioning
from spark_tf_runner._launch.base import Launcher, Reporter
from spark_tf_runner._launch.size_policy import Plan
from spark_tf_runner._launch.spark import private
from spark_tf_runner._launch.spark.job import SparkJob
from spark_tf_runner._patches import environment
from spark_tf_runner._protocol import Message, events
from spark_tf_runner._protocol.failure import Cause
from spark_tf_runner._supervisor.process import Workspace
from spark_tf_runner.errors import ConfigError, TrainingError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame, SparkSession

# While a run in this process has changed CUDA_VISIBLE_DEVICES, this holds the caller's own value.
_replaced_setting: list[str | None] = []
_SETTING_LOCK = threading.Lock()


@contextlib.contextmanager
def showing_only(gpus: list[str]) -> Iterator[None]:
    """Hide the other GPUs from this process, but not from runs that other threads start."""
    with _SETTING_LOCK:
        _replaced_setting.append(os.environ.get("CUDA_VISIBLE_DEVICES"))
    try:
        with environment({"CUDA_VISIBLE_DEVICES": ",".join(gpus)}):
            yield
    finally:
        with _SETTING_LOCK:
            _replaced_setting.pop()


def _callers_visible_gpus() -> str | None:
    with _SETTING_LOCK:
        return _replaced_setting[0] if _replaced_setting else os.environ.get("CUDA_VISIBLE_DEVICES")


def available_gpus(spark: SparkSession | None, options: Options) -> list[str]:
    """The GPUs that Spark gave the driver, or else all that this process can see."""
    name = options.gpu_resource_name
    if options.use_gpu is False:
        return []
    if spark is not None and not private.is_connect(spark):
        resources = spark.sparkContext.resources
        if name in resources:
            addresses, visible = resources[name].addresses, _callers_visible_gpus()
            setting = f"spark.driver.resource.{name}.amount"
            return choose_gpus(addresses, len(addresses), visible, setting)
    return gpu_facts.usable(_callers_visible_gpus())


class MachineLauncher(Launcher):
    """A launcher whose ranks all run on the caller's machine."""

    def __init__(
        self,
        spark: SparkSession | None,
        plan: Plan,
        gpus: list[str],
        dataframes: Mapping[str, DataFrame],
    ) -> None:
        super().__init__(plan, dataframes)
        free = iter(gpus)
        self._gpus_by_rank = [[next(free) for _ in range(count)] for count in plan.gpus]
        self._spark = spark
        self._rows_file: Path | None = None

    def fetch_rows(
        self, deadline: float | None, cancel: threading.Event, reporter: Reporter
    ) -> bool:
        if self._rows_file is not None:
            return True
        workspace = self._cleanup.enter_context(contextlib.closing(Workspace()))
        path, plan, spark = workspace.path / "rows", self.plan, self._spark
        assert spark is not None  # The DataFrames have one.

        fetched = collections.deque([0], maxlen=1)  # Only the caller's thread may show progress.
        show = events.row_counter(functools.partial(reporter.event, 0), "fetched")

        def fetch() -> list[Message]:
            tasks, holders = len(plan.roles), plan.ranks_with_rows
            with large_rows.small_batches(spark, self.dataframes.values()):
                partitioning.partition_to_file(
                    spark, self.dataframes, tasks, holders, path, fetched.append
                )
            return []

        job = SparkJob(spark, fetch, granted=True)
        try:
            with private.interrupt_cancels_nothing():
                while not job.ended.wait(0.02):
                    if cancel.is_set() or time.monotonic() > (deadline or math.inf):
                        return False
                    show(fetched[0])
        finally:
            job.cancel()
        if job.failure is not None:
            kind = ConfigError if job.failure.cause is Cause.CONFIG else TrainingError
            raise kind(job.failure.message)
        self._rows_file = path
        return True

    def _batches(self, rank: int) -> Iterable[pa.RecordBatch]:
        return () if self._rows_file is None else partitioning.read_partition(self._rows_file, rank)
