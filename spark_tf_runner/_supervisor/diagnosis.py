"""The messages for what a supervisor finds wrong: a dead or slow worker, or hosts that differ."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Sequence

from spark_tf_runner._protocol import ports
from spark_tf_runner._protocol.failure import Cause, Failure, memory_limit_hint
from spark_tf_runner._protocol.messages import RankReady
from spark_tf_runner._supervisor.task_slot import TaskSlot
from spark_tf_runner.errors import ConfigError


def too_slow(slot: TaskSlot, task: str, seconds: float, allowed_ports: str) -> Failure:
    text = (
        f"Rank {slot.rank} on {slot.host} did not {task} within {seconds:g} s. "
        f"Raise start_timeout, or allow TCP between the hosts on {ports.describe(allowed_ports)}."
    )
    return Failure(Cause.TIMEOUT, text, slot.rank)


def own_failure(error: Exception, slot: TaskSlot) -> Failure:
    """The failure for an exception that the supervisor itself raised."""
    if isinstance(error, ConfigError):
        return Failure(Cause.CONFIG, str(error), slot.rank)
    if isinstance(error, ConnectionError):
        return Failure(Cause.LOST, str(error), slot.rank)
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, OSError):
        text += f". Check the space and permissions of {slot.temp_root or 'TMPDIR'}."
    return Failure(Cause.RAISED, text, slot.rank, traceback=traceback.format_exc())


def death(rank: int, code: int | None, *, uses_gpus: bool) -> Failure:
    """The failure for a worker process that ended with this exit status."""
    if code is None:
        text = (
            "ended before the function returned. Its exit status is unknown, because the process "
            "that keep_warm keeps was killed too. Check whether the host ran out of memory."
        )
    elif code >= 0:
        text = f"exited with code {code} before the function returned."
    else:
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        text = f"was killed by {name}."
        if -code == signal.SIGKILL:
            text += (
                " That usually means that the host ran out of memory: lower the batch size, or"
                " raise spark.executor.memoryOverhead."
            )
    # Once NCCL is set up, TensorFlow aborts a process whose peer has died.
    collateral = code == -signal.SIGABRT and uses_gpus
    return Failure(Cause.DIED, text + memory_limit_hint(), rank, code, collateral=collateral)


def version_conflict(ranks: Sequence[RankReady]) -> Failure | None:
    """The failure for the first rank whose Python, TensorFlow or Keras is not rank 0's."""
    first = ranks[0]
    for rank, other in enumerate(ranks):
        for name, version in first.worker.versions.items():
            if (found := other.worker.versions.get(name)) != version:
                return Failure(
                    Cause.CONFIG,
                    f"Rank 0 on {first.address.host} has {name} {version} ({first.worker.python}), "
                    f"but rank {rank} on {other.address.host} has {found} ({other.worker.python}). "
                    "Install the same version on every host, or point PYSPARK_PYTHON at one "
                    "shared environment.",
                    rank,
                )
    return None
