"""Watching, while a run trains, for executors that Spark takes away or does not bring back."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from spark_tf_runner._launch.spark import private

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_LOOKING_SECONDS = 1.0


class SlotWatch:
    def __init__(self, spark: SparkSession) -> None:
        self._spark, self._is_connect = spark, private.is_connect(spark)
        self._leaving: set[str] = set()
        self._looked_at: dict[str, float] = {}
        self._idle_since: float | None = None

    def is_time_for(self, question: str) -> bool:
        """The driver asks many times a second, and each answer takes calls to the JVM."""
        is_time = time.monotonic() > self._looked_at.get(question, 0) + _LOOKING_SECONDS
        if is_time:
            self._looked_at[question] = time.monotonic()
        return is_time

    def another_is_leaving(self) -> bool:
        if self._is_connect or not self.is_time_for("leaving"):
            return False
        known, self._leaving = self._leaving, private.decommissioning(self._spark.sparkContext)
        return bool(self._leaving - known)

    def seconds_without_a_task(self) -> float:
        """How long the application has had a job but no running task. Connect does not say."""
        now = time.monotonic()
        if not self._is_connect and self.is_time_for("idle"):
            is_idle = private.has_only_waiting_jobs(self._spark.sparkContext)
            self._idle_since = (self._idle_since or now) if is_idle else None
        return now - (self._idle_since or now)

    def forget_idle_time(self) -> None:
        self._idle_since = None
