"""A Spark job that can be watched and cancelled without touching the application's others."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from spark_tf_runner._launch.base import Job
from spark_tf_runner._launch.spark import error_texts, private
from spark_tf_runner._protocol import Message
from spark_tf_runner._protocol.failure import Failure

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class JobFailure(Exception):
    """Raised by a job's `collect` for a failure that Spark itself did not see."""

    def __init__(self, failure: Failure, returned: list[Message]) -> None:
        super().__init__(failure.message)
        self.failure, self.returned = failure, returned


class SparkJob(Job):
    """Runs `collect` in a thread, under a tag that only this job has.

    `may_have_started` is for ordinary tasks, which run for a while before all have their slots.
    """

    def __init__(
        self,
        spark: SparkSession,
        collect: Callable[[], list[Message]],
        *,
        granted: bool,
        may_have_started: Callable[[], bool] | None = None,
    ) -> None:
        super().__init__()
        self._may_have_started = may_have_started
        self._spark = spark
        self._connect = private.is_connect(spark)
        self._tag = f"spark-tf-runner-{secrets.token_hex(8)}"
        self._granted = granted
        self._asked = time.monotonic()
        if self._connect:
            thread = threading.Thread(target=self._run, args=(collect, spark.getTags()))
        else:
            from pyspark import InheritableThread

            # So the caller's job group and scheduler pool hold for this job too.
            thread = InheritableThread(target=self._run, args=(collect, ()))
        thread.daemon = True
        thread.start()

    def _run(self, collect: Callable[[], list[Message]], inherited_tags: Iterable[str]) -> None:
        try:
            tag = self._spark.addTag if self._connect else self._spark.sparkContext.addJobTag
            for each in (*inherited_tags, self._tag):
                tag(each)
            self.returned = collect()
        except JobFailure as error:
            self.failure, self.returned = error.failure, error.returned
        except Exception as error:
            self.failure = error_texts.explain(error)
        finally:
            self.ended.set()

    def is_granted(self) -> bool:
        if self._may_have_started is not None:
            return self._granted or self._may_have_started()
        if not self._granted and not self._connect and time.monotonic() > self._asked + 0.5:
            self._asked = time.monotonic()
            self._granted = self.is_running()
        return self._granted

    def is_running(self) -> bool:
        if self._may_have_started is not None:
            return self._may_have_started()
        if not self._connect:
            with contextlib.suppress(Exception):
                return private.has_running_tasks(self._spark.sparkContext, self._tag)
        return True

    def cancel(self) -> None:
        # This is repeated, because a job that is still being submitted has nothing to cancel yet.
        for _ in range(10):
            if self.ended.is_set():
                return
            with contextlib.suppress(Exception):
                if self._connect:
                    self._spark.interruptTag(self._tag)
                else:
                    self._spark.sparkContext.cancelJobsWithTag(self._tag)
            self.ended.wait(0.5)
