"""Deciding which cores and GPUs each task of a run asks Spark for. These are pure functions."""

from __future__ import annotations

import math
from dataclasses import dataclass

from spark_tf_runner._base.options import Options
from spark_tf_runner._launch.spark.checks import Settings, is_single_jvm, number
from spark_tf_runner.errors import ConfigError

MAX_EXECUTORS = "spark.dynamicAllocation.maxExecutors"
ALLOCATION_RATIO = "spark.dynamicAllocation.executorAllocationRatio"


@dataclass(frozen=True)
class Cluster:
    """What is known of a cluster besides its settings.

    Attributes:
        spark_version: Spark's major version.
        is_dynamic: Whether dynamic allocation is on.
        executor_cores: The cores of one executor, if that is known.
        executors: How many executors there are now, if that is known.
    """

    spark_version: int
    is_dynamic: bool = False
    executor_cores: int | None = None
    executors: int | None = None


@dataclass(frozen=True)
class TaskShape:
    """What one task gets. With `needs_profile`, the application's settings do not give it."""

    cpus: int
    gpus: int
    needs_profile: bool = False


def _gpu_keys(options: Options) -> tuple[str, str]:
    name = options.gpu_resource_name
    return f"spark.task.resource.{name}.amount", f"spark.executor.resource.{name}.amount"


def schedules_gpus(settings: Settings, options: Options) -> bool:
    return any(number(settings, key) > 0 for key in _gpu_keys(options))


def usual_cpus(settings: Settings) -> int:
    return math.ceil(number(settings, "spark.task.cpus", 1))


def task_shape(settings: Settings, options: Options, cluster: Cluster) -> TaskShape:
    """The cores and the whole GPUs of each task. A run on CPUs gets 0 GPUs."""
    cpus = options.cpus_per_slot or usual_cpus(settings)
    has_other_cpus = options.cpus_per_slot not in (None, number(settings, "spark.task.cpus", 1))
    if has_other_cpus and cpus > (cluster.executor_cores or cpus):
        raise ConfigError(
            f"cpus_per_slot is {cpus}, but an executor has {cluster.executor_cores} "
            f"core{'s' * (cluster.executor_cores != 1)}. Lower it, or raise spark.executor.cores "
            "where the application starts."
        )
    task_key, executor_key = _gpu_keys(options)
    if options.use_gpu is False or not (options.use_gpu or schedules_gpus(settings, options)):
        return TaskShape(cpus, 0, has_other_cpus)
    amount, executor_gpus = number(settings, task_key), number(settings, executor_key)
    if amount > 0 and amount.is_integer():
        return TaskShape(cpus, int(amount), has_other_cpus)
    if amount <= 0 and executor_gpus <= 0:
        raise ConfigError(
            f"Tasks get no GPUs, because {task_key} is {settings(task_key) or 'not set'}. Set it "
            f"to 1 and set {executor_key} where the application starts, correct "
            "gpu_resource_name, or pass use_gpu=False."
        )
    # Before Spark 4 (SPARK-45527), an executor splits its GPUs once, by the application's amount,
    # and a task that asks for a whole one gets one such part. With dynamic allocation, a profile
    # gets executors of its own.
    gets_only_a_part = amount > 0 and cluster.spark_version < 4 and not cluster.is_dynamic
    can_be_alone = executor_gpus == 1 and cluster.executor_cores is not None
    if is_single_jvm(settings) or executor_gpus <= 0 or (gets_only_a_part and not can_be_alone):
        raise ConfigError(
            f"{task_key} is {settings(task_key) or 'not set'}, and this Spark cannot give one run "
            "whole GPUs, so two workers might share one. Set it to a whole number such as 1 "
            "where the application starts, or pass use_gpu=False."
        )
    if gets_only_a_part:  # With more than half of the cores, no second worker fits beside it.
        assert cluster.executor_cores is not None
        cpus = max(cpus, cluster.executor_cores // 2 + 1)
    return TaskShape(cpus, 1, needs_profile=True)


def check_growth(
    settings: Settings, options: Options, cluster: Cluster, shape: TaskShape, tasks: int
) -> None:
    """Raise a ConfigError if dynamic allocation can never bring enough executors."""
    most = number(settings, MAX_EXECUTORS, math.inf)
    if not cluster.is_dynamic or cluster.executor_cores is None or most == math.inf:
        return
    each = cluster.executor_cores // shape.cpus
    if not shape.needs_profile:
        each = int(cluster.executor_cores / number(settings, "spark.task.cpus", 1))
    if shape.gpus:
        each = min(each, int(number(settings, _gpu_keys(options)[1], shape.gpus)) // shape.gpus)
    if most * each < tasks:
        raise ConfigError(
            f"The run needs {tasks} task slots at once, but the cluster can grow to only "
            f"{most * each:g} ({MAX_EXECUTORS}={most:g}, with {each} in each executor). "
            f"Ask for fewer, raise {MAX_EXECUTORS}, or pass local_mode=True."
        )


def tasks_to_grow_to(settings: Settings, tasks: int) -> int:
    """How many tasks must be pending for dynamic allocation to bring `tasks` slots."""
    return math.ceil(tasks / number(settings, ALLOCATION_RATIO, 1))


def idle_cores(cluster: Cluster, shape: TaskShape, tasks: int) -> str | None:
    """The advice for a CPU run that leaves most cores of its executors idle, if this one does."""
    cores = cluster.executor_cores
    if cores is None or shape.gpus or cores < shape.cpus:
        return None
    # Spark spreads tasks over the executors that it has, and starts no more than are needed.
    executors = max(min(tasks, cluster.executors or 0), math.ceil(tasks / (cores // shape.cpus)))
    used, offered = tasks * shape.cpus, executors * cores
    fitting = cores // math.ceil(tasks / executors)
    if 2 * used >= offered or fitting <= shape.cpus:
        return None
    return (
        f"This run uses {used} of the {offered} cores of its executors, and leaves the rest idle. "
        f"Pass cpus_per_slot={fitting}, or raise num_slots."
    )


def gpu_memory_held_by_rapids(settings: Settings) -> str | None:
    """The warning for executors whose RAPIDS plugin keeps all GPU memory, if these do."""
    limits = ("pool", "pooling.enabled", "allocFraction", "maxAllocFraction", "allocSize")
    has_plugin = "com.nvidia.spark.SQLPlugin" in (settings("spark.plugins") or "")
    if not has_plugin or any(settings(f"spark.rapids.memory.gpu.{each}") for each in limits):
        return None
    return (
        "The RAPIDS plugin keeps nearly all GPU memory for itself by default. If TensorFlow runs "
        "out of it, set spark.rapids.memory.gpu.pool=NONE where the application starts."
    )
