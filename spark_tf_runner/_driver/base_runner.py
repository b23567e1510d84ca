"""What all runners do alike: check a call, choose a launcher, and hand both to the controller."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar, cast

from spark_tf_runner._base.log import log
from spark_tf_runner._base.options import Options
from spark_tf_runner._data.transfer import partitioning, spark_types
from spark_tf_runner._driver import controller
from spark_tf_runner._driver.reporting.record import RunRecord
from spark_tf_runner._driver.reporting.run_state import RunState
from spark_tf_runner._launch import choice, scripts
from spark_tf_runner._launch.base import Launcher
from spark_tf_runner._launch.size_policy import Demand
from spark_tf_runner._launch.spark import private, session
from spark_tf_runner._protocol.spec import Program, Spec, UserCode
from spark_tf_runner._protocol.topology import Topology
from spark_tf_runner._shipping.spark_objects import spark_class
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame, SparkSession

_Result = TypeVar("_Result")


class _Records(threading.local):
    def __init__(self) -> None:
        self.records = weakref.WeakKeyDictionary["BaseRunner", RunRecord]()


_of_this_thread = _Records()


def _dataframes_among(kwargs: Mapping[str, object]) -> dict[str, DataFrame]:
    dataframes = {
        name: cast("DataFrame", value)
        for name, value in kwargs.items()
        if spark_class(value) == "DataFrame" and hasattr(type(value), "sparkSession")
    }
    for name, dataframe in dataframes.items():
        partitioning.check_columns(name, dataframe)
        spark_types.require_arrow_types(name, dataframe)
        if dataframe.isStreaming:
            raise ConfigError(f"{name} is a streaming DataFrame. Call run() from foreachBatch.")
    return dataframes


@dataclass(frozen=True)
class PlannedRun:
    launcher: Launcher
    spec: Spec
    state: RunState


class BaseRunner:
    def __init__(
        self, demand: Demand, options: Options, spark: session.ClassicOrConnect | None
    ) -> None:
        if spark is not None and not hasattr(type(spark), "createDataFrame"):
            raise ConfigError(f"spark must be a SparkSession; got a {type(spark).__name__}.")
        self._demand = demand
        self._options = options
        self._spark = cast("SparkSession | None", spark)  # Both kinds have the same methods.
        self._token = ""  # Unless processes outside the run need it, each attempt has its own.
        self._partitioner = ""
        self._logged_params: Mapping[str, object] = {}
        self._latest: RunRecord | None = None

    @property
    def last_run(self) -> RunRecord | None:
        """The record of this thread's latest run. A thread that has made none sees the latest."""
        return _of_this_thread.records.get(self, self._latest)

    @property
    def sc(self) -> SparkContext:
        """The session's SparkContext. Starts Spark if it is not running."""
        spark = session.get_or_start(self._spark)
        if private.is_connect(spark):
            raise ConfigError(
                "Spark Connect has no SparkContext, so there is no `sc`. Use the session, and "
                "pass data to run() as keywords."
            )
        return spark.sparkContext

    def get_num_tasks(self) -> int:
        """How many Spark tasks, or local processes, a run takes."""
        launcher, _ = choice.choose(self._spark, self._demand, self._options, {})
        launcher.close()
        return len(launcher.plan.roles)

    def _topology(self, roles: list[str]) -> Topology:
        return Topology(roles)

    @contextlib.contextmanager
    def _planned(
        self,
        program: Program,
        dataframes: Mapping[str, DataFrame],
        *,
        may_stay_in_process: bool = False,
    ) -> Iterator[PlannedRun]:
        """Decide where the run goes, and say so. Its launcher is closed when the block ends."""
        options = self._options
        launcher, reason = choice.choose(
            self._spark, self._demand, options, dataframes, may_stay_in_process=may_stay_in_process
        )
        with contextlib.closing(launcher):
            topology, size = self._topology(launcher.plan.roles), launcher.plan.describe()
            spec = controller.make_spec(program, topology, options, launcher)
            spec = replace(spec, token=self._token, variable_partitioner=self._partitioner)
            state = RunState(spec.roles, self._logged_params)
            if reason is not None:
                state.warn(f"{reason}, so this runs in local mode: {size}.")
            elif topology.is_whole:
                log.info("Running %s, %s.", size, launcher.where)
            yield PlannedRun(launcher, spec, state)

    def _run_function(
        self,
        program: Program,
        function: Callable[..., _Result],
        kwargs: Mapping[str, object],
        *,
        may_stay_in_process: bool = False,
    ) -> _Result:
        if not callable(function):
            raise ConfigError(
                f"run() takes a function, but got a {type(function).__name__}. "
                "Pass the function itself, as in run(train, epochs=5), without calling it."
            )
        dataframes = _dataframes_among(kwargs)
        plain = {name: value for name, value in kwargs.items() if name not in dataframes}
        with self._planned(program, dataframes, may_stay_in_process=may_stay_in_process) as run:
            return cast(_Result, self._execute(run, run.launcher.pack(function, plain)))

    def _run_script(self, path: str | os.PathLike[str], args: Sequence[object]) -> None:
        code = scripts.pack(path, args)  # First, so that a wrong path does not start Spark.
        with self._planned(Program.PLAIN, {}) as run:
            self._execute(run, code)

    def _execute(self, run: PlannedRun, code: UserCode) -> object:
        self._latest = _of_this_thread.records[self] = RunRecord(run.state)
        never = threading.Event()
        return controller.execute(run.spec, code, self._options, run.launcher, run.state, never)
