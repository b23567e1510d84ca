"""Choosing the GPU on which one of Spark's Python processes scores rows for `predict`."""

from __future__ import annotations

import errno
import functools
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from spark_tf_runner._base import gpu_facts
from spark_tf_runner._base.slots import choose_gpus

# Each process holds a model and a CUDA context there, and `local[*]` starts one for every core.
PROCESSES_PER_GPU = 4
_held: list[socket.socket] = []


@dataclass(frozen=True)
class GpuSource:
    """Where the tasks' GPUs come from.

    Attributes:
        resource_name: Spark's name for them.
        shares_machine: Whether tasks that get none from Spark share the machine's.
        driver_addresses: If there are any, the tasks share only these.
    """

    resource_name: str = "gpu"
    shares_machine: bool = False
    driver_addresses: Sequence[str] = ()

    def for_task(self, granted: Mapping[str, Sequence[str]]) -> str:
        """The task's CUDA_VISIBLE_DEVICES, given the addresses of each of its resources."""
        visible, name = os.environ.get("CUDA_VISIBLE_DEVICES"), self.resource_name
        if addresses := granted.get(name):
            return choose_gpus(addresses, 1, visible, f"spark.task.resource.{name}.amount")[0]
        if not self.shares_machine:
            return ""
        if addresses := self.driver_addresses:
            setting = f"spark.driver.resource.{name}.amount"
            return _claim(*choose_gpus(addresses, len(addresses), visible, setting))
        return _claim(*_usable(visible))


_usable = functools.cache(gpu_facts.usable)  # nvidia-smi takes longer than a small task.


@functools.cache
def _claim(*gpus: str) -> str:
    """One of the GPUs that the fewest processes have, or "" if all are full.

    CUDA binds a process for good, so the claim is the process's, not the task's. It is the name
    of a Unix socket that never listens, which the kernel frees however the process ends.
    """
    for place in range(PROCESSES_PER_GPU):
        for gpu in gpus:
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0spark-tf-runner-gpu-{gpu}-{place}")
            except OSError as error:
                claim.close()
                if error.errno != errno.EADDRINUSE:  # Only Linux has such names.
                    return gpus[os.getpid() % len(gpus)]
            else:
                _held.append(claim)
                return gpu
    return ""
