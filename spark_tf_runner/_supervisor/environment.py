"""The environment variables of a worker process: its GPUs, threads and memory allocator."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Mapping

from spark_tf_runner._protocol import auth_socket
from spark_tf_runner._protocol.spec import Spec

# glibc hands large buffers back to the kernel after each step and faults them in again at the
# next. These limits make it keep them, up to the size of a gradient bucket with room to spare.
_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(64 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


def worker_environment(
    spec: Spec, gpus: list[str], cpus: int, inherited: Mapping[str, str]
) -> dict[str, str]:
    """The runner's defaults, then what is inherited, then `env=`: the user's settings win."""
    # A node of a given cluster has its machine to itself, as it would under plain `python`.
    shares_machine = spec.topology.is_whole
    defaults = {
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_CPP_MIN_LOG_LEVEL": "1",
        "KERAS_BACKEND": "tensorflow",
        "MALLOC_ARENA_MAX": str(cpus + 1),  # Or each thread would keep buffers of its own.
        **_ALLOCATOR,
    }
    if not gpus and shares_machine:  # Beside a GPU, TensorFlow's own choice of threads is better.
        defaults["TF_NUM_INTRAOP_THREADS"] = defaults["OMP_NUM_THREADS"] = str(cpus)
        defaults["TF_NUM_INTEROP_THREADS"] = str(max(2, min(cpus, 4)))
    if not gpus and (sys.platform, platform.machine()) == ("linux", "x86_64"):
        # TensorFlow turns oneDNN on only for newer CPUs, but older ones gain by it too.
        # `_keras/step/onednn.py` keeps training away from a kernel of it that is not safe.
        defaults["TF_ENABLE_ONEDNN_OPTS"] = "1"
    if spec.cpus_per_slot:  # Spark sets this one itself, from the cores that it thinks a task has.
        inherited = {x: y for x, y in inherited.items() if x != "OMP_NUM_THREADS"}
    env = {**defaults, **inherited, **spec.env}
    for name in ("TF_CONFIG", "PS_CONFIG", auth_socket.TOKEN_VARIABLE):
        env.pop(name, None)
    if shares_machine:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return env


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
