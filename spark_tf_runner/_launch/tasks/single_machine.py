"""The GPUs for a run on a `local[...]` master that does not schedule any, as on a single node."""

from __future__ import annotations

from typing import TYPE_CHECKING

from spark_tf_runner._base.options import Options
from spark_tf_runner._launch import machine
from spark_tf_runner._launch.size_policy import Demand
from spark_tf_runner._launch.spark import error_texts, private
from spark_tf_runner._launch.tasks import task
from spark_tf_runner._launch.tasks.stage import Stage
from spark_tf_runner._protocol.messages import MachineGpus
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_of_connect_servers: dict[str, list[str]] = {}  # By application, since asking takes a job.


def _of_the_server(spark: SparkSession, application: str) -> list[str]:
    if application not in _of_connect_servers:
        try:
            (found,) = Stage(spark, is_barrier=False, profile=None).run(task.listing_gpus(), 1)
        except Exception as error:
            raise ConfigError(error_texts.explain(error).message) from None
        assert isinstance(found, MachineGpus)
        _of_connect_servers[application] = found.gpus
    return _of_connect_servers[application]


def gpus_for(
    spark: SparkSession, application: str, demand: Demand, options: Options
) -> tuple[list[str], str | None]:
    """The machine's GPUs if they are enough for the run, and a warning if some stay unused."""
    if options.use_gpu is False:
        return [], None
    is_connect = private.is_connect(spark)
    gpus = (
        _of_the_server(spark, application) if is_connect else machine.available_gpus(spark, options)
    )
    if len(gpus) >= demand.slots:
        return gpus, None
    name = options.gpu_resource_name
    if options.use_gpu:
        raise ConfigError(
            f"{demand.slots} GPUs were asked for, but spark.task.resource.{name}.amount is not set "
            f"and Spark's one machine has {len(gpus)}, going by CUDA_VISIBLE_DEVICES or "
            "nvidia-smi. Ask for fewer, correct gpu_resource_name, or pass use_gpu=False."
        )
    warning = (
        f"Spark's one machine has GPUs for {len(gpus)} of the {demand.slots} slots, so this run "
        f"uses CPUs. Ask for {len(gpus)} to use the GPUs, or pass use_gpu=False."
    )
    return [], warning if gpus else None
