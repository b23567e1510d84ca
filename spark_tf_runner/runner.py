"""Synchronous data-parallel training."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal, TypeVar

from spark_tf_runner._base.options import OnMetrics, Options, whole_number
from spark_tf_runner._driver.base_runner import BaseRunner
from spark_tf_runner._launch.size_policy import Demand
from spark_tf_runner._protocol.spec import Program
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    from spark_tf_runner._launch.spark.session import ClassicOrConnect

__all__ = ["MirroredStrategyRunner"]

_Result = TypeVar("_Result")


class MirroredStrategyRunner(BaseRunner):
    """Runs a function on several workers, inside a `MultiWorkerMirroredStrategy` scope.

    Args:
        num_slots: GPUs in all, or worker processes on CPUs.
        local_mode: Run on this machine, without a Spark job.
        use_gpu: None uses GPUs where Spark (in local mode, this machine) has them.
        gpu_resource_name: Spark's name for the resource.
        use_custom_strategy: The function builds its own strategy.
        spark: The session, classic or Connect. None: the active one, else a new one.
        env: Extra environment variables for the workers. Never logged.
        storage_path: A folder that the caller and all workers reach, for resume state and
            oversized results: a path, or a URL such as `s3://`, `gs://`, `hdfs://` or `abfss://`.
        start_timeout: Seconds for slots to be granted, and for workers to connect.
        timeout: Seconds for the whole run, restarts included.
        stall_timeout: Seconds with no step, output or report from any worker.
        max_restarts: Further attempts after a failure.
        logs: Whose output the caller sees live.
        verify: What happens when the run's own check finds that the ranks do not train one model.
        batch_norm: Whether `BatchNormalization` uses the global batch, or each replica's rows.
        keep_warm: Seconds for which a host keeps TensorFlow imported for the next run.
        cpus_per_slot: Cores for each worker. None: `spark.task.cpus`.
        ports: A range that holds every port that the run opens. None: any.
        encrypt: None encrypts the run's links between hosts, and lets NCCL, which is plain, cross
            hosts unless Spark encrypts. True never lets it. False lets all tensors travel plain.
        open_ports: Let TensorFlow's servers answer, and run code for, anyone who reaches them.
        name: With `storage_path`, a later run of this name goes on from this one's state.
        save_every: Seconds between saves of resume state, also in mid-epoch.
        min_slots: The fewest slots with which the run may start or go on. None: `num_slots`.
        on_metrics: Called in the caller's thread as `on_metrics(step, metrics)`, after each epoch
            and each report. If it raises, the run stops and `run` raises that exception.

    Attributes:
        last_run: History, output and timings of the latest run; None before the first.
    """

    def __init__(
        self,
        num_slots: int,
        *,
        local_mode: bool = False,
        use_gpu: bool | None = None,
        gpu_resource_name: str = "gpu",
        use_custom_strategy: bool = False,
        spark: ClassicOrConnect | None = None,
        env: Mapping[str, str] | None = None,
        storage_path: str | os.PathLike[str] | None = None,
        start_timeout: float = 120,
        timeout: float | None = None,
        stall_timeout: float | None = None,
        max_restarts: int = 0,
        logs: Literal["chief", "all", "none"] = "chief",
        verify: Literal["warn", "error", "off"] = "error",
        batch_norm: Literal["global", "per_replica"] = "global",
        keep_warm: float = 300,
        cpus_per_slot: int | None = None,
        ports: range | None = None,
        encrypt: bool | None = None,
        open_ports: bool = False,
        name: str | None = None,
        save_every: float = 300,
        min_slots: int | None = None,
        on_metrics: OnMetrics | None = None,
    ) -> None:
        demand = Demand(whole_number("num_slots", num_slots, 1))
        super().__init__(demand, Options.among(locals()), spark)
        if min_slots is not None and min_slots > demand.slots:
            raise ConfigError(f"min_slots is {min_slots}, above num_slots={num_slots}. Lower it.")
        self._program = Program.PLAIN if use_custom_strategy else Program.MIRRORED

    def run(self, train_fn: Callable[..., _Result], **kwargs: object) -> _Result:
        """Call `train_fn(**kwargs)` on every worker, and return what it returns on rank 0.

        A keyword whose value is a Spark DataFrame arrives as that worker's `Shard`.

        Raises:
            ConfigError: The arguments or the cluster rule the run out.
            TrainingError: A worker raised, died or was lost.
            RunTimeoutError: A deadline passed.
        """
        return self._run_function(self._program, train_fn, kwargs, may_stay_in_process=True)

    def run_script(self, path: str | os.PathLike[str], *args: str | os.PathLike[str]) -> None:
        """Run a script as `__main__` on every worker. It builds its own strategy.

        The Python files in its folder and below go with it, up to 20 MiB.
        """
        self._run_script(path, args)
