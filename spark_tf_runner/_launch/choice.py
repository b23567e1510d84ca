"""Choosing a run's launcher: Spark, processes on this machine, or the caller's own process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from spark_tf_runner._base.options import Options
from spark_tf_runner._launch import machine, size_policy
from spark_tf_runner._launch.base import Launcher
from spark_tf_runner._launch.in_process import InProcessLauncher
from spark_tf_runner._launch.local import LocalLauncher
from spark_tf_runner._launch.spark import private, session
from spark_tf_runner._launch.tasks.elastic import ElasticLauncher
from spark_tf_runner._launch.tasks.launcher import SparkLauncher

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


def choose(
    given: SparkSession | None,
    demand: size_policy.Demand,
    options: Options,
    dataframes: Mapping[str, DataFrame],
    *,
    may_stay_in_process: bool = False,
) -> tuple[Launcher, str | None]:
    """The launcher, and the reason if it is local though that was not asked for.

    The caller must close the launcher.
    """
    owners = (dataframe.sparkSession for dataframe in dataframes.values())
    spark = given or next(owners, None) or private.existing_session()
    reason = None
    if not options.local_mode:
        if spark is None and not session.can_start():
            reason = "Spark cannot start without Java"
        else:
            spark = session.get_or_start(spark)
            kind = SparkLauncher if options.min_slots is None else ElasticLauncher
            on_spark = kind(spark, demand, options, dataframes)
            reason = on_spark.outgrows_single_jvm()
            if reason is None:
                return on_spark, None
    gpus = machine.available_gpus(spark, options)
    plan = size_policy.plan_on_one_machine(demand, len(gpus), options)
    if may_stay_in_process and size_policy.fits_in_the_callers_process(plan, options):
        in_process = InProcessLauncher(spark, plan, gpus, dataframes)
        if in_process.claim_process():
            return in_process, reason
    return LocalLauncher(spark, plan, gpus, dataframes), reason
