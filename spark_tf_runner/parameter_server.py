"""Asynchronous training with parameter servers."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar

from spark_tf_runner._base.options import OnMetrics, Options, whole_number
from spark_tf_runner._driver.base_runner import BaseRunner
from spark_tf_runner._launch.size_policy import Demand
from spark_tf_runner._protocol.spec import EVALUATOR, Program
from spark_tf_runner._shipping import pickling
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    from spark_tf_runner._launch.spark.session import ClassicOrConnect

__all__ = ["ParameterServerRunner"]

_Result = TypeVar("_Result")


class ParameterServerRunner(BaseRunner):
    """Runs a function on a chief, inside a `ParameterServerStrategy` scope.

    Each role takes one task. The other arguments are those of `MirroredStrategyRunner`.

    Args:
        num_workers: Tasks that run the steps. Only these use GPUs, one each.
        num_ps: Tasks that hold the variables.
        num_data_workers: Tasks of a tf.data service, at `get_context().data_service`.
        evaluator: Called in a task of its own with the path of the newest checkpoint in
            `storage_path`, whenever there is a new one. The run waits for it to see the last.
        variable_partitioner: Spreads large variables over the servers, by their rows. It is one of
            `tf.distribute.experimental.partitioners`, or a function of `shape` and `dtype`.
    """

    def __init__(
        self,
        num_workers: int,
        num_ps: int = 1,
        *,
        num_data_workers: int = 0,
        evaluator: Callable[..., object] | None = None,
        variable_partitioner: Callable[..., Sequence[int]] | None = None,
        local_mode: bool = False,
        use_gpu: bool | None = None,
        gpu_resource_name: str = "gpu",
        spark: ClassicOrConnect | None = None,
        env: Mapping[str, str] | None = None,
        storage_path: str | os.PathLike[str] | None = None,
        start_timeout: float = 120,
        timeout: float | None = None,
        stall_timeout: float | None = None,
        max_restarts: int = 0,
        logs: Literal["chief", "all", "none"] = "chief",
        keep_warm: float = 300,
        cpus_per_slot: int | None = None,
        ports: range | None = None,
        encrypt: bool | None = None,
        open_ports: bool = False,
        name: str | None = None,
        save_every: float = 300,
        on_metrics: OnMetrics | None = None,
    ) -> None:
        workers = whole_number("num_workers", num_workers, 1)
        roles = (
            "chief",
            *["worker"] * workers,
            *["ps"] * whole_number("num_ps", num_ps, 1),
            *["data"] * whole_number("num_data_workers", num_data_workers, 0),
            *["evaluator"] * (evaluator is not None),
        )
        if evaluator is not None and not callable(evaluator):
            raise ConfigError(f"evaluator must be a function; got a {type(evaluator).__name__}.")
        if evaluator is not None and storage_path is None:
            raise ConfigError("The evaluator reads checkpoints from storage_path. Set that too.")
        super().__init__(Demand(workers, roles), Options.among(locals()), spark)
        if variable_partitioner is not None:
            if not callable(variable_partitioner) or isinstance(variable_partitioner, type):
                raise ConfigError(
                    "variable_partitioner must be a partitioner, such as FixedShardsPartitioner(2) "
                    f"from tf.distribute.experimental.partitioners; got {variable_partitioner!r}."
                )
            self._partitioner = pickling.by_value(
                variable_partitioner, "variable_partitioner"
            ).hex()
        self._extras = {} if evaluator is None else {EVALUATOR: evaluator}

    def run(self, train_fn: Callable[..., _Result], **kwargs: object) -> _Result:
        """Call `train_fn(**kwargs)` on the chief, and return what it returns.

        A keyword whose value is a Spark DataFrame arrives as a `Shard` with all of its rows.
        """
        return self._run_function(Program.COORDINATED, train_fn, {**kwargs, **self._extras})
