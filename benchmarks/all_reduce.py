"""Our all-reduce beside gloo's and Open MPI's, on one host and across a slow network.

All sum NumPy arrays of float32 from Python, without TensorFlow. gloo needs a Python with PyTorch,
and Open MPI needs `mpirun` and a Python with mpi4py. What is missing is skipped.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import all_reduce_ranks, report, slow_network
from benchmarks.all_reduce_ranks import Job

_RANKS = (2, 4, 8, 16)
# Each size in bytes, with the calls of one round.
_ON_ONE_HOST = [(4, 30), (1_000, 30), (100_000, 10), (4_000_000, 2), (100_000_000, 1)]
_ACROSS_HOSTS = [(4, 10), (1_000, 10), (100_000, 2), (1_000_000, 1)]
_TITLES = {"ours": "Ours", "tcp": "Ours over TCP", "gloo": "gloo", "mpi": "Open MPI"}
_SECONDS = 60  # For all sizes of one library and number of ranks.
_ENVIRONMENT = {  # Like a worker, each keeps its freed buffers and computes in one thread.
    "MALLOC_MMAP_THRESHOLD_": str(64 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).parents[1]),
}
# Open MPI calls this in the place of ssh. Its hosts must have different names.
_ENTER_HOST = """#!/bin/sh
name={prefix}-${{1##*.}}
shift
exec ip netns exec "$name" unshare --uts sh -c "hostname $name; $*"
"""


def _python_with(module: str) -> str | None:
    code = f"import importlib.util as u, sys; sys.exit(not u.find_spec({module!r}))"
    for python in (os.environ.get("BENCHMARK_TORCH_PYTHON"), sys.executable, "/usr/bin/python3"):
        if python and shutil.which(python) and subprocess.call([python, "-c", code]) == 0:
            return python
    return None


def _pythons() -> dict[str, str]:
    """The Python that runs each library that is installed."""
    found = {
        "ours": sys.executable,
        "tcp": sys.executable,
        "gloo": _python_with("torch"),
        "mpi": shutil.which("mpirun") and _python_with("mpi4py"),
    }
    if not found["gloo"]:
        print("gloo is skipped. Set BENCHMARK_TORCH_PYTHON to a Python with torch and numpy.")
    if not found["mpi"]:
        print("Open MPI is skipped. Install the packages openmpi-bin and python3-mpi4py.")
    return {library: python for library, python in found.items() if python}


def _mpirun(job: Job, folder: str) -> list[str]:
    count, device = len(job.hosts), "eth0" if job.namespaces else "lo"
    command = ["mpirun", "-n", str(count), "--oversubscribe", "--bind-to", "none"]
    command += ["--allow-run-as-root"] * (os.geteuid() == 0)
    settings = {"pml": "ob1", "oob_tcp_if_include": device, "btl_tcp_if_include": device}
    # A rank spins while it waits, unless it is told that it shares a core with others.
    if job.namespaces or count > len(os.sched_getaffinity(0)):
        settings["mpi_yield_when_idle"] = "1"
    if job.namespaces:
        agent = Path(folder, "enter")
        agent.write_text(_ENTER_HOST.format(prefix=job.namespaces[0].rpartition("-")[0]))
        agent.chmod(0o700)
        settings.update(btl="tcp,self", plm_rsh_agent=str(agent), plm_rsh_no_tree_spawn="1")
        command = ["ip", "netns", "exec", job.namespaces[0], *command, "-H", ",".join(job.hosts)]
    return [*command, *(word for pair in settings.items() for word in ("--mca", *pair))]


def _run(job: Job, python: str) -> list[float] | None:
    """The milliseconds of a call for each size, or None after a note on why there are none."""
    described = json.dumps(dataclasses.asdict(job)).encode().hex()  # It may pass through a shell.
    with tempfile.TemporaryDirectory() as folder:
        command = _mpirun(job, folder) if job.library == "mpi" else []
        with subprocess.Popen(
            [*command, python, "-m", all_reduce_ranks.__name__, described],
            env={**os.environ, **_ENVIRONMENT},
            cwd=_ENVIRONMENT["PYTHONPATH"],
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=_SECONDS)[0]
            except subprocess.TimeoutExpired:
                output = b""
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    if not output.startswith(b"["):
        print(f"{_TITLES[job.library]} failed or took too long with {len(job.hosts)} ranks.")
        return None
    found: list[float] = json.loads(output.splitlines()[0])
    return found


def _compare(
    pythons: dict[str, str],
    hosts: Sequence[slow_network.Host],
    calls: list[tuple[int, int]],
    rounds: int,
) -> None:
    rows = []
    for count in _RANKS:
        addresses = [each.address for each in hosts[:count]]
        namespaces = [each.namespace for each in hosts[:count] if each.namespace]
        found = [
            _run(Job(library, addresses, namespaces, calls, rounds), python)
            for library, python in pythons.items()
        ]
        for at, (size, _) in enumerate(calls):
            rows.append([count, f"{size:,}", *(_short(each[at]) if each else "" for each in found)])
    report.table(["Ranks", "Bytes", *(f"{_TITLES[each]}, ms" for each in pythons)], rows)


def _growth(hosts: Sequence[slow_network.Host]) -> None:
    """What a rank needs as their number grows, with a host for each and with two hosts in all."""
    rows = []
    for count, used in sorted({(ranks, among) for ranks in _RANKS for among in (2, ranks)}):
        namespaces, addresses = zip(
            *(hosts[at * used // count] for at in range(count)), strict=True
        )
        job = Job("ours", list(addresses), list(namespaces), [(1_000_000, 1)], rounds=0)
        rows.append([count, used, *map(_short, _run(job, sys.executable) or ())])
    titles = ["Seconds to connect", "A rank's sockets", "Bytes that a host sends / the sum's"]
    report.table(["Ranks", "Hosts", *titles], rows)


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def all_reduce(repeats: int = 3) -> None:
    pythons = _pythons()
    print("On one host:")
    _compare(pythons, [slow_network.Host("", "127.0.0.1")] * max(_RANKS), _ON_ONE_HOST, repeats)
    if obstacle := slow_network.obstacle():
        print(f"The slow network is skipped, as {obstacle}.")
        return
    del pythons["tcp"]  # Between hosts, that is the same as ours.
    print(f"A host each, {slow_network.DELAY_MS} ms apart, at {slow_network.RATE_MBIT} Mbit/s:")
    with slow_network.hosts(max(_RANKS)) as hosts:
        _compare(pythons, hosts, _ACROSS_HOSTS, repeats)
        _growth(hosts)
