"""What the driver gives each supervisor when an attempt starts: its settings and the code."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from spark_tf_runner._protocol import Message
from spark_tf_runner._protocol.topology import Topology

if TYPE_CHECKING:
    from pyspark import Accumulator, Broadcast

EVALUATOR = "<evaluator>"  # The evaluator travels among the function's keywords, under this name.


class Program(enum.Enum):
    """What the workers run."""

    MIRRORED = "mirrored"  # The function, inside the runner's strategy.
    PLAIN = "plain"  # The function or a script, which builds its own strategy.
    COORDINATED = "coordinated"  # The function on the chief; the other ranks serve it.
    SERVERS = "servers"  # Servers only, for a client outside the run.

    @property
    def has_servers(self) -> bool:
        """Whether some ranks only serve, rather than all running the user's code."""
        return self in (Program.COORDINATED, Program.SERVERS)


@dataclass(frozen=True)
class Spec(Message):
    """The settings of one attempt. Fields that are named like a runner's options hold those.

    Attributes:
        gpus: How many GPUs each rank uses.
        token: The secret that every connection of this attempt must prove that it holds.
        seed: What the global generators of all ranks start from, in every attempt.
        warm_key: The secret that the fork servers of this application ask for.
        task_gpus: How many GPUs one Spark task can have; 0 for a run on CPUs.
        ports: The range that the run may listen on, as the module `ports` writes it.
        encrypt: The option, which is True also if it was None and Spark encrypts its traffic.
        resumable: Whether `fit` keeps state for a later attempt or run.
        claim: What tells this run from others of its `run_id`, which is its name.
        is_named: Whether the user chose that name.
        is_elastic: Whether a later attempt may have another size.
        seconds_left: What is left of the run's `timeout` when the attempt starts.
        quiet_warning: The seconds without activity after which the caller gets a warning.
        variable_partitioner: Its pickle in hexadecimal, as it is needed before the call is loaded.
        live_host: Where the driver listens for output and events, or None if it does not.
        result_limit: The most bytes of a result that may return through Spark.
        dataframes: The names of the columns of each DataFrame keyword.
    """

    run_id: str
    program: Program
    topology: Topology
    gpus: list[int]
    token: str = field(default="", repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    seed: int | None = None
    keep_warm: float = 0
    warm_key: str = field(default="", repr=False)
    attempt: int = 0
    use_gpu: bool | None = None
    gpu_resource_name: str = "gpu"
    task_gpus: int = 0
    cpus_per_slot: int | None = None
    ports: str = ""
    encrypt: bool | None = None
    open_ports: bool = False
    storage_path: str | None = field(default=None, repr=False)
    resumable: bool = False
    claim: str = ""
    is_named: bool = False
    is_elastic: bool = False
    save_every: float = 300
    start_timeout: float = 120
    seconds_left: float | None = None
    stall_timeout: float | None = None
    quiet_warning: float = 300
    logs: str = "chief"
    verify: str = "error"
    batch_norm: str = "global"
    variable_partitioner: str = field(default="", repr=False)
    live_host: str | None = None
    live_port: int = 0
    result_limit: int = 0
    dataframes: dict[str, list[str]] = field(default_factory=dict)

    @property
    def roles(self) -> list[str]:
        return self.topology.roles

    @property
    def size(self) -> int:
        """How many ranks this attempt launches."""
        return len(self.topology.roles)

    def shows(self, rank: int) -> bool:
        """Whether the caller sees this rank's output."""
        return self.logs == "all" or (self.logs == "chief" and rank == 0)


@dataclass(frozen=True)
class UserCode:
    """The user's code: a pickled call, and a zip of the modules beside it."""

    call: bytes = field(default=b"", repr=False)
    sources: bytes = field(default=b"", repr=False)
    # Spark must meet these while it pickles the task, or it will not serve them.
    broadcasts: list[Broadcast[object]] = field(default_factory=list)
    accumulators: list[Accumulator[object]] = field(default_factory=list)
