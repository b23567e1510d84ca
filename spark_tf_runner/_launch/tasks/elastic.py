"""Launching a run that has `min_slots`. Each attempt takes the slots that there are."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from spark_tf_runner._base.options import Options
from spark_tf_runner._launch import size_policy
from spark_tf_runner._launch.size_policy import Demand
from spark_tf_runner._launch.spark import private
from spark_tf_runner._launch.spark.job import SparkJob
from spark_tf_runner._launch.tasks import task

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

from spark_tf_runner._launch.tasks.launcher import SparkLauncher

# How long it waits for all its slots: where they are there or not, and where they come on demand.
_SETTLING_SECONDS, _GROWING_SECONDS = 3.0, 60.0


class ElasticLauncher(SparkLauncher):
    def __init__(
        self,
        spark: SparkSession,
        demand: Demand,
        options: Options,
        dataframes: Mapping[str, DataFrame],
    ) -> None:
        super().__init__(spark, demand, options, dataframes)
        assert options.min_slots is not None
        self._demand, self._most_tasks = demand, self._tasks
        self._fewest_tasks = math.ceil(options.min_slots / max(self._shape.gpus, 1))
        self._has_free_slots = False
        self._probe: SparkJob | None = None
        self._cleanup.callback(self._forget_free_slots)

    def _free_slots(self) -> int:
        return (self._slots() or 0) - private.running_tasks(self._spark.sparkContext)

    def _forget_free_slots(self) -> None:
        probe, self._probe, self._has_free_slots = self._probe, None, False
        if probe is not None:
            probe.cancel()

    def _resize(self, tasks: int) -> None:
        self.plan = size_policy.plan_within(self._demand, self._shape.gpus, tasks)
        self._tasks = len(self.plan.roles)
        if self._gathering is not None:
            self._gathering.resize(self._tasks)

    def _choose_size(self, may_wait: Callable[[], bool]) -> None:
        if self._fewest_tasks == self._most_tasks:
            return
        self._forget_free_slots()
        self._resize(self._most_tasks)
        may_grow = self._gathering is not None and self._started_at is None
        patience = _GROWING_SECONDS if may_grow else _SETTLING_SECONDS
        patience = min(patience, self._options.start_timeout / 2)

        def for_a_while() -> Callable[[], bool]:
            until = time.monotonic() + patience
            return lambda: may_wait() and time.monotonic() < until

        if self._connect:  # The only way to count there is to try.
            while self._tasks > self._fewest_tasks and not self._try_empty_stage(for_a_while()):
                patience = min(patience, _SETTLING_SECONDS)
                self._resize(max(self._fewest_tasks, self._tasks - 1 - self._tasks // 8))
            return
        if may_grow and self._try_empty_stage(for_a_while()):
            return
        patience = min(patience, _SETTLING_SECONDS)
        is_patient = for_a_while()
        # After a failure, only the slots that the last attempt is giving back are worth a wait.
        expected = self._most_tasks if self._started_at is None else self._slots() or 0
        while self._free_slots() < min(expected, self._most_tasks) and is_patient():
            pass
        self._resize(max(self._fewest_tasks, self._free_slots()))

    def has_shrunk(self) -> bool:
        can_shrink = not self._connect and self._tasks > self._fewest_tasks
        return can_shrink and self._watch.is_time_for("lost") and self._shortage() is not None

    def can_grow(self) -> bool:
        if self._tasks == self._most_tasks or self._options.storage_path is None:
            return False
        if self._connect or self._gathering is not None:
            return self._has_run_beside()
        if self._watch.is_time_for("free"):
            self._has_free_slots = self._free_slots() > 0
        return self._has_free_slots

    def _has_run_beside(self) -> bool:
        """Whether tasks that do nothing have found a slot.

        Spark Connect does not count slots, and dynamic allocation adds them only for waiting tasks.
        """
        if self._probe is None:
            beside, count = replace(self._stage, is_barrier=False), self._most_tasks - self._tasks
            entry = task.only_meeting(0, None)
            self._probe = SparkJob(self._spark, lambda: beside.run(entry, count), granted=True)
        return self._probe.ended.is_set() and self._probe.failure is None
