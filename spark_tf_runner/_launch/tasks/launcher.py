"""Launching the supervisors as the tasks of one stage, on classic Spark or over Spark Connect.

It is a barrier stage wherever Spark allows one. Under dynamic allocation it is an ordinary stage,
whose tasks `Gathering` starts together.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from spark_tf_runner._base.log import log
from spark_tf_runner._base.options import Options
from spark_tf_runner._data.transfer import large_rows, partitioning
from spark_tf_runner._launch import size_policy
from spark_tf_runner._launch.base import Job, Launcher, Reporter
from spark_tf_runner._launch.size_policy import Demand
from spark_tf_runner._launch.spark import checks, private, resources
from spark_tf_runner._launch.spark.job import SparkJob
from spark_tf_runner._launch.tasks import single_machine, stage, task
from spark_tf_runner._launch.tasks.gathering import Caller, Gathering
from spark_tf_runner._launch.tasks.slot_watch import SlotWatch
from spark_tf_runner._launch.tasks.turns import Turn
from spark_tf_runner._protocol import Message, net, ports
from spark_tf_runner._protocol.failure import Cause, Failure
from spark_tf_runner._protocol.messages import MeetingPlace, MeetingSetup
from spark_tf_runner._protocol.spec import Program, Spec, UserCode
from spark_tf_runner.errors import ConfigError, TrainingError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_MORE_SLOTS = "Ask for fewer, add executors, raise start_timeout, or pass local_mode=True."
_advised: set[tuple[str, str]] = set()  # Each application hears each kind of advice once.


def settings_of(spark: SparkSession) -> checks.Settings:
    """The application's settings come first: a session cannot override those that matter here."""
    fixed = {} if private.is_connect(spark) else dict(spark.sparkContext.getConf().getAll())

    def get(key: str) -> str | None:
        if key in fixed:
            return str(fixed[key])
        try:
            value = spark.conf.get(key, None)
        except Exception:
            return None  # A managed Connect server hides some settings.
        return None if value is None else str(value)

    return get


def _describe(spark: SparkSession, settings: checks.Settings) -> resources.Cluster:
    cores, executors = int(checks.number(settings, "spark.executor.cores")) or None, None
    if not private.is_connect(spark):
        is_local = checks.is_single_jvm(settings)  # Such a master ignores spark.executor.cores.
        cores = (None if is_local else cores) or private.executor_cores(spark.sparkContext)
        with contextlib.suppress(Exception):
            executors = private.executors(spark.sparkContext)
    version = int(spark.version.partition(".")[0])
    return resources.Cluster(version, checks.is_dynamic(settings), cores, executors)


class SparkLauncher(Launcher):
    where = "on Spark"
    may_wait_for_slots = True

    def __init__(
        self,
        spark: SparkSession,
        demand: Demand,
        options: Options,
        dataframes: Mapping[str, DataFrame],
    ) -> None:
        self._spark, self._options = spark, options
        self._connect = private.is_connect(spark)
        self._settings = settings = settings_of(spark)
        self.application = settings("spark.app.id") or "Spark"
        self._cluster = _describe(spark, settings)
        self._machine_gpus: list[str] = []
        self._unused_gpus: str | None = None  # A warning, for when the run stays on Spark.
        if checks.is_single_jvm(settings) and not resources.schedules_gpus(settings, options):
            found = single_machine.gpus_for(spark, self.application, demand, options)
            self._machine_gpus, self._unused_gpus = found
            self._shape = resources.TaskShape(options.cpus_per_slot or 1, len(self._machine_gpus))
        else:
            self._shape = resources.task_shape(settings, options, self._cluster)
        super().__init__(size_policy.plan_tasks(demand, self._shape.gpus), dataframes)
        self.result_limit, self.encrypts = checks.result_limit(settings), checks.encrypts(settings)
        self._watch = SlotWatch(spark)
        self._tasks = self._fewest_tasks = len(self.plan.roles)
        self._started_at: float | None = None
        self._stage = stage.Stage(spark, is_barrier=True, profile=None)
        self._gathering: Gathering | None = None
        self._driver_host = (settings("spark.driver.host") or net.LOOPBACK).strip("[]")
        if self._connect:  # There spark.driver.host is the server, not the caller.
            here = net.source_toward(private.connect_host(spark))
            self.bind_host = self.live_host = here or net.LOOPBACK
        else:
            self.live_host = self._driver_host
            bound = settings("spark.driver.bindAddress") or self._driver_host
            self.bind_host = net.resolve(bound) or net.LOOPBACK

    def prepare(self, warn: Callable[[str], None]) -> None:
        settings, options, self._warn = self._settings, self._options, warn
        may_span_hosts = not str(settings("spark.master")).startswith("local")
        if options.encrypt and may_span_hosts and not self.encrypts:
            warn(checks.SPARK_IS_PLAIN)
        if self._unused_gpus is not None:
            warn(self._unused_gpus)
        resources.check_growth(settings, options, self._cluster, self._shape, self._fewest_tasks)
        # A `local[...]` master has no profiles. There, cpus_per_slot only sets a worker's threads.
        if self._shape.needs_profile and not checks.is_single_jvm(settings):
            wanted = (self._shape, options.gpu_resource_name, settings)
            profile = stage.profile_for(
                self._spark, self.application, *wanted, is_dynamic=self._cluster.is_dynamic
            )
            self._stage = replace(self._stage, profile=profile)
        self._cleanup.enter_context(private.interrupt_cancels_nothing())
        self._turn = Turn(self.application, options.start_timeout)
        self._cleanup.callback(self._turn.close)
        if self._cluster.is_dynamic:
            self._use_ordinary_tasks()

    def _use_ordinary_tasks(self) -> None:
        self._stage, options = replace(self._stage, is_barrier=False), self._options
        setup = MeetingSetup(self._tasks, options.start_timeout, ports.to_text(options.ports))
        assert self.bind_host is not None
        caller = Caller(self.bind_host, self.live_host, self._driver_host, not self._connect)
        self._gathering = Gathering(self._stage, setup, caller, self._turn, self.why_no_slots)

    def describe_tasks(self) -> str:
        shape = self._shape
        kind = "ordinary tasks, under dynamic allocation" if self._gathering else "a barrier stage"
        if self._stage.profile is None:
            return kind
        gpus = f" and {shape.gpus} whole GPU{'s' * (shape.gpus > 1)}" * bool(shape.gpus)
        return f"{kind}, with a profile of {shape.cpus} core{'s' * (shape.cpus > 1)}{gpus} a task"

    def _slots(self) -> int | None:
        if self._connect:
            return None
        return private.concurrent_tasks(self._spark.sparkContext, self._stage.profile)

    def outgrows_single_jvm(self) -> str | None:
        """Why a `local[...]` master cannot run this, if it cannot."""
        if checks.is_single_jvm(self._settings):
            have = self._slots()
            if have is not None and have < self._fewest_tasks:
                master = self._settings("spark.master")
                return f"Spark's master {master} has {have} of the {self._tasks} task slots needed"
        return None

    def _shortage(self) -> str | None:
        """What is missing, if the executors that there are now could not run all tasks."""
        have = self._slots()
        if have is None or have >= self._tasks:
            return None
        return checks.too_few_slots(self._settings, self._options.cpus_per_slot, self._tasks, have)

    def _choose_size(self, may_wait: Callable[[], bool]) -> None:
        """An elastic run sizes its next attempt here, and then waits for those slots."""

    def expects_a_loss(self) -> bool:
        return self._watch.another_is_leaving()

    def wait_for_slots(self, deadline: float | None, cancel: threading.Event) -> bool:
        """Spark itself would retry for ten minutes, and then fail without the numbers."""
        began = time.monotonic()
        self._turn.begin_waiting()

        def keep_waiting(is_out_of_time: bool) -> bool:
            if is_out_of_time:
                raise ConfigError(self.why_no_slots())
            return not cancel.wait(0.1) and time.monotonic() < (deadline or math.inf)

        self._choose_size(lambda: keep_waiting(is_out_of_time=False))
        told, allowed = False, self._options.start_timeout
        while (shortage := self._shortage()) is not None:
            if self._gathering is not None:
                log.info("%s Waiting for dynamic allocation to add executors.", shortage)
                break
            if not told:
                told = True
                self._warn(f"{shortage} Waiting up to {allowed:g} s.")
            if not keep_waiting(time.monotonic() > began + allowed):
                return False
        if self._turn.is_behind_another():
            log.info("Another run of this program holds slots. This one waits if both do not fit.")
        if self._connect or self.dataframes or self._gathering is not None:
            if not self._try_empty_stage(lambda: keep_waiting(self._turn.is_out_of_time())):
                return False
            self._turn.begin_waiting()
        self._advise()
        return True

    def _try_empty_stage(self, keep_waiting: Callable[[], bool]) -> bool:
        """Wait for slots by running a stage that does nothing.

        The real job's wait cannot be timed: Connect hides it, and its input takes time too.
        """
        size = self._tasks
        count = resources.tasks_to_grow_to(self._settings, size) if self._gathering else size
        job = self._job(lambda place: self._stage.run(task.only_meeting(size, place), count))
        began = time.monotonic()
        try:
            while not job.ended.wait(0.01):
                if time.monotonic() > began + 1 and not keep_waiting():
                    return False
        finally:
            job.cancel()
        match job.failure:
            case Failure(Cause.CONFIG, message):
                raise ConfigError(message)
            case Failure(Cause.CANCELLED, message):
                raise TrainingError(message)
            case Failure() if self._connect and self._gathering is None and not self._started_at:
                # A managed server may hide its dynamic allocation, and refuse barrier stages.
                self._use_ordinary_tasks()
                return self._try_empty_stage(keep_waiting)
        return True

    def _advise(self) -> None:
        """Warn of settings that waste the executors, now that these exist."""
        kind = "memory" if self._shape.gpus else "cores"
        if (self.application, kind) in _advised:
            return
        if self._shape.gpus:
            advice = resources.gpu_memory_held_by_rapids(self._settings)
        elif self._options.cpus_per_slot is None and set(self.plan.roles) == {"worker"}:
            shape = replace(self._shape, cpus=resources.usual_cpus(self._settings))
            advice = resources.idle_cores(
                _describe(self._spark, self._settings), shape, self._tasks
            )
        else:
            return
        if advice is not None:
            _advised.add((self.application, kind))
            self._warn(advice)

    def has_waited_too_long(self, *, is_granted: bool) -> bool:
        if is_granted:
            # A job with input counts as granted from its start. Dynamic allocation may let the
            # ranks' executors go while the input is computed, and then find no room for new ones.
            return (
                self._gathering is not None
                and self._watch.seconds_without_a_task() > self._options.start_timeout
                and self._shortage() is not None
            )
        # A short start_timeout must not end a job that Spark has only just been given.
        return self._turn.is_out_of_time() and time.monotonic() > (self._started_at or 0) + 5

    def why_no_slots(self) -> str:
        waited = f"{self._options.start_timeout:g} s (start_timeout)"
        if (shortage := self._shortage()) is not None:
            growth = ""
            if self._gathering is not None:
                growth = f" Check {resources.MAX_EXECUTORS}, and the room in the cluster's queue."
            if self._gathering is not None and self._stage.profile is not None:
                growth += " A run with a resource profile needs executors beside the usual ones."
            return f"{shortage} No more came within {waited}.{growth} {_MORE_SLOTS}"
        why = "Other jobs hold them" if self._slots() else "It has fewer, or other jobs hold them"
        return (
            f"The cluster did not grant {self._tasks} task slots at once within {waited}. "
            f"{why}. {_MORE_SLOTS}"
        )

    def _job(
        self, submit: Callable[[MeetingPlace | None], list[Message]], *, has_input: bool = False
    ) -> SparkJob:
        spark, gathering = self._spark, self._gathering
        if gathering is None:
            return SparkJob(spark, lambda: submit(None), granted=has_input or self._connect)
        gathering.forget_the_last_stage()
        return SparkJob(
            spark,
            lambda: gathering.run(submit, has_input=has_input),
            granted=has_input,
            may_have_started=gathering.may_have_started,
        )

    def start(self, spec: Spec, code: UserCode, reporter: Reporter) -> Job:
        spark, tasks, dataframes, rows = self._spark, self._tasks, self.dataframes, None
        if dataframes:
            rows = partitioning.partition(spark, dataframes, tasks, self.plan.ranks_with_rows)

        def submit(place: MeetingPlace | None) -> list[Message]:
            entry = task.training(spec, code, self._driver_host, self._machine_gpus, place)
            with large_rows.small_batches(spark, dataframes.values()):
                return self._stage.run(entry, tasks, rows)

        self._started_at = time.monotonic()
        self._watch.forget_idle_time()
        job = self._job(submit, has_input=bool(dataframes))
        if spec.program is not Program.SERVERS:
            self._turn.job = job
        return job
