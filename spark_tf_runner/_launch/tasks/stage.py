"""Running one function as all tasks of a Spark stage, and reading the messages that they return."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from spark_tf_runner._data.transfer import partitioning
from spark_tf_runner._launch.spark import checks, error_texts, private
from spark_tf_runner._launch.spark.resources import TaskShape
from spark_tf_runner._launch.tasks.task import TaskCall, make_task
from spark_tf_runner._protocol import Message, framing
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.resource import ExecutorResourceRequests, ResourceProfile
    from pyspark.sql import DataFrame, Row, SparkSession

# Under dynamic allocation each profile gets executors of its own, so runs share equal ones.
_profiles: dict[tuple[str, TaskShape, str], ResourceProfile] = {}
_PROFILES_LOCK = threading.Lock()


def _executor_gpus(settings: checks.Settings, name: str) -> ExecutorResourceRequests:
    """An executor that is started for a profile inherits cores and memory, but no GPUs."""
    from pyspark.resource import ExecutorResourceRequests

    key = f"spark.executor.resource.{name}"
    script, vendor = (settings(f"{key}.{each}") or "" for each in ("discoveryScript", "vendor"))
    amount = int(checks.number(settings, f"{key}.amount"))
    return ExecutorResourceRequests().resource(name, amount, script, vendor)


def profile_for(
    spark: SparkSession,
    application: str,
    shape: TaskShape,
    gpu_name: str,
    settings: checks.Settings,
    *,
    is_dynamic: bool,
) -> ResourceProfile:
    """The task resource profile that gives this shape. Raises ConfigError if Spark has none."""
    from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

    is_connect, key = private.is_connect(spark), (application, shape, gpu_name)
    if is_connect and spark.version.startswith("3."):
        raise ConfigError(error_texts.no_profile("Spark Connect has them only from Spark 4 on."))
    with _PROFILES_LOCK:
        if key not in _profiles:
            requests = TaskResourceRequests().cpus(shape.cpus)
            if shape.gpus:
                requests = requests.resource(gpu_name, shape.gpus)
            builder = ResourceProfileBuilder().require(requests)
            if shape.gpus and is_dynamic:
                builder = builder.require(_executor_gpus(settings, gpu_name))
            profile = builder.build
            try:
                if is_connect:
                    private.register_profile(spark, profile)
                else:  # This is where Spark checks a profile.
                    spark.sparkContext.emptyRDD().withResources(profile)
            except Exception as error:
                raise ConfigError(error_texts.no_profile(error_texts.gist(error))) from None
            _profiles[key] = profile
        return _profiles[key]


def _decode(frames: list[bytes]) -> list[Message]:
    """Empties `frames` as it goes, so that a large result is not in memory twice."""
    return [framing.decode(io.BytesIO(frames.pop(0)).read) for _ in range(len(frames))]


def _as_batches() -> Callable[[Iterable[Row]], Iterator[pa.RecordBatch]]:
    # This runs on executors that may lack this package, so it must use nothing from it.
    def read(rows: Iterable[Row]) -> Iterator[pa.RecordBatch]:
        import pyarrow as pa

        for row in rows:
            yield from pa.ipc.open_stream(bytes(row.batch))

    return read


@dataclass(frozen=True)
class Stage:
    """A kind of stage: a barrier stage or an ordinary one, with or without a resource profile."""

    spark: SparkSession
    is_barrier: bool
    profile: ResourceProfile | None

    def run(self, entry: TaskCall, tasks: int, rows: DataFrame | None = None) -> list[Message]:
        """Run a task for each partition of `rows`, or `tasks` tasks without input."""
        spark = self.spark
        if rows is None and not private.is_connect(spark):
            # An RDD starts seconds sooner than a session's first query, and needs no Arrow.
            source = spark.sparkContext.parallelize(range(tasks), tasks)
        elif rows is not None and self.profile is not None and spark.version.startswith("3."):
            # There, only an RDD can take a profile.
            source = partitioning.serialized(rows).rdd.mapPartitions(_as_batches())
        else:
            return self._query(entry, spark.range(0, tasks, 1, tasks) if rows is None else rows)
        task = make_task(entry, is_barrier=self.is_barrier, arrow=False)
        returned = (source.barrier() if self.is_barrier else source).mapPartitions(task)
        if self.profile is not None:
            returned = returned.withResources(self.profile)
        return _decode(returned.collect())

    def _query(self, entry: TaskCall, rows: DataFrame) -> list[Message]:
        task = make_task(entry, is_barrier=self.is_barrier, arrow=True)
        profile = {} if self.profile is None else {"profile": self.profile}
        returned = rows.mapInArrow(task, "frame binary", barrier=self.is_barrier, **profile)
        return _decode([bytes(row.frame) for row in returned.collect()])
