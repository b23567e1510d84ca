"""Reading from Spark's settings where the tasks of `predict` get their GPUs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from spark_tf_runner._base.log import log
from spark_tf_runner._base.options import Options
from spark_tf_runner._data.prediction.scoring_gpus import GpuSource
from spark_tf_runner._launch.spark import checks, private
from spark_tf_runner._launch.tasks import launcher

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def of(spark: SparkSession, resource_name: str) -> GpuSource:
    setting = launcher.settings_of(spark)
    name = Options(gpu_resource_name=resource_name).gpu_resource_name  # This checks it.
    if checks.is_single_jvm(setting):
        own = None if private.is_connect(spark) else spark.sparkContext.resources.get(name)
        return GpuSource(name, True, tuple(own.addresses) if own else ())
    if name != GpuSource.resource_name and not setting(key := f"spark.task.resource.{name}.amount"):
        log.warning(
            f"{key} is not set, so predict runs on CPUs. Set it, or correct gpu_resource_name."
        )
    return GpuSource(name)
