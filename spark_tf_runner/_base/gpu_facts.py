"""What can be known of this machine's GPUs without TensorFlow, which opens them by looking."""

from __future__ import annotations

import os
import re
import socket
import subprocess
from collections.abc import Iterable, Mapping

# `local_cluster` sets this variable where Spark's GPUs need not exist.
STAND_INS = "SPARK_TF_RUNNER_STAND_IN_GPUS"


def is_cpu(device: str) -> bool:
    """Whether TensorFlow's device of this name is a CPU.

    All code that treats GPUs differently asks here, so that tests can run it on logical CPUs.
    """
    return "CPU:" in device.upper()


def memory_growth() -> dict[str, str]:
    """The variable that keeps TensorFlow from taking all of a GPU's memory as it opens the GPU."""
    name = "TF_FORCE_GPU_ALLOW_GROWTH"
    return {name: os.environ.get(name, "true")}


def installed() -> dict[str, str]:
    """The UUID of each GPU that nvidia-smi lists, by its number."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    return dict(re.findall(r"^GPU (\d+):.*UUID: ([\w-]+)", listing, re.MULTILINE))


def usable(visible: str | None) -> list[str]:
    """The GPUs of a process whose CUDA_VISIBLE_DEVICES is `visible`, as entries for another's."""
    if visible is None:
        return list(installed())
    entries = (entry.strip() for entry in visible.split(","))
    return [entry for entry in entries if re.match(r"\d|GPU-|MIG-", entry)]


def identities(entries: Iterable[str], uuids: Mapping[str, str]) -> list[str]:
    """A name for each whole GPU among these, which is the same in every process that has it.

    A number alone will not do: containers and cgroups each count their own GPUs from 0.
    """
    return [
        uuids.get(entry, f"{socket.gethostname()}:{entry}") if entry.isdecimal() else entry
        for entry in entries
        if not entry.startswith("MIG-")
    ]
