"""Deciding how many processes a run gets, and how many GPUs each has. These are pure functions."""

from __future__ import annotations

from dataclasses import dataclass

from spark_tf_runner._base.options import Options
from spark_tf_runner._base.slots import gpus_per_task
from spark_tf_runner._protocol import topology
from spark_tf_runner.errors import ConfigError


@dataclass(frozen=True)
class Demand:
    """What was asked for: `slots` to mirror over, or as many workers among other `roles`."""

    slots: int
    roles: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    """The tasks of a run: each one's role, and how many GPUs it uses of the `task_gpus` it has."""

    roles: list[str]
    gpus: list[int]
    task_gpus: int = 0

    @property
    def ranks_with_rows(self) -> int:
        return topology.ranks_with_rows(self.roles)

    def describe(self) -> str:
        count = len(self.roles)
        tasks = f"{count} process{'es' * (count != 1)}"
        gpus = sum(self.gpus)
        return f"{tasks} with {gpus} GPU{'s' * (gpus != 1)}" if gpus else f"{tasks} on CPUs"


def plan_tasks(demand: Demand, task_gpus: int) -> Plan:
    """`task_gpus` is how many GPUs one task can have; 0 for a run on CPUs."""
    if demand.roles:
        gpus = [int(task_gpus > 0 and role == "worker") for role in demand.roles]
        return Plan(list(demand.roles), gpus, task_gpus)
    gpus = gpus_per_task(demand.slots, task_gpus) if task_gpus else [0] * demand.slots
    return Plan(["worker"] * len(gpus), gpus, task_gpus)


def plan_within(demand: Demand, task_gpus: int, tasks: int) -> Plan:
    """The largest plan of an elastic run that takes at most so many tasks."""
    return plan_tasks(Demand(min(demand.slots, tasks * max(task_gpus, 1))), task_gpus)


def plan_on_one_machine(demand: Demand, machine_gpus: int, options: Options) -> Plan:
    """The plan for local mode, on a machine with this many GPUs that the run may use."""
    is_short_of_gpus = machine_gpus < demand.slots and (machine_gpus or options.use_gpu)
    if not is_short_of_gpus:
        return plan_tasks(demand, machine_gpus)
    if options.min_slots is not None and options.min_slots <= machine_gpus:
        return plan_tasks(Demand(machine_gpus), machine_gpus)
    if options.local_mode or options.use_gpu:
        setting = f"spark.driver.resource.{options.gpu_resource_name}.amount"
        raise ConfigError(
            f"{demand.slots} GPUs were asked for, but there are {machine_gpus} here, going by "
            f"{setting}, CUDA_VISIBLE_DEVICES or nvidia-smi. "
            "Ask for fewer, correct gpu_resource_name, or pass use_gpu=False."
        )
    # A program that was sized for a cluster, and fell back to local mode, should still run.
    return plan_tasks(demand, 0) if demand.roles else plan_tasks(Demand(machine_gpus), machine_gpus)


def fits_in_the_callers_process(plan: Plan, options: Options) -> bool:
    """Whether one process is enough, and no option needs one that can be killed or set up anew."""
    has_deadline = options.timeout is not None or options.stall_timeout is not None
    is_set_up_anew = options.env or options.cpus_per_slot or options.ports
    may_be_ended = has_deadline or options.max_restarts or options.on_metrics
    return len(plan.roles) == 1 and not (is_set_up_anew or may_be_ended)
