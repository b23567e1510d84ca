"""The program that times one library's all-reduce. Rank 0 prints the milliseconds as JSON.

It runs under whichever Python has that library, so it imports nothing else but NumPy. Open MPI
starts it once for each rank. For the others it forks the ranks, so that they share one import.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

AllReduce = Callable[[np.ndarray], np.ndarray]  # It may overwrite its argument.


@dataclass(frozen=True)
class Job:
    library: str
    hosts: list[str]  # Each rank's address.
    namespaces: list[str]  # Each rank's network namespace, if they have any.
    calls: list[tuple[int, int]]  # Each size in bytes, with the calls of one round.
    rounds: int  # With none, the ranks count what the first size costs them, and time no calls.


def _measure(job: Job, rank: int, all_reduce: AllReduce) -> None:
    found = []
    for size, calls in job.calls:
        if not (all_reduce(np.ones(size // 4, "f")) == len(job.hosts)).all():
            raise ValueError(f"{job.library} gave a wrong sum of {size} bytes.")
        array, rounds = np.full(size // 4, 0, "f"), []
        for _ in range(job.rounds):
            all_reduce(np.zeros(1, "f"))  # The ranks start together.
            began = time.perf_counter()
            for _ in range(calls):
                all_reduce(array)
            took = np.array([time.perf_counter() - began], "f")
            rounds.append(1000 * float(all_reduce(took)[0]) / len(job.hosts) / calls)
        found.append(statistics.median(rounds))
    if rank == 0:
        print(json.dumps(found), flush=True)


def _bytes_sent_by_this_host() -> int:
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.strip().startswith("eth0:"))


def _count(job: Job, rank: int, join: Callable[[int], AllReduce]) -> None:
    """Prints the most that any rank needs: seconds to connect, sockets, and bytes for each byte."""
    began = time.perf_counter()
    all_reduce, size = join(rank), job.calls[0][0]
    seconds = time.perf_counter() - began
    sockets = sum(each.is_socket() for each in Path("/proc/self/fd").iterdir())
    before = _bytes_sent_by_this_host()
    all_reduce(np.zeros(1, "f"))  # No rank of this host sends before all have read the counter.
    all_reduce(np.ones(size // 4, "f"))
    all_reduce(np.zeros(1, "f"))
    table = np.zeros((len(job.hosts), 3), "f")
    table[rank] = seconds, sockets, (_bytes_sent_by_this_host() - before) / size
    most = all_reduce(table).max(axis=0)
    if rank == 0:
        print(json.dumps(most.tolist()), flush=True)


def _ours(job: Job, folder: str) -> Callable[[int], AllReduce]:
    from spark_tf_runner._collectives.mesh import Mesh
    from spark_tf_runner._peers.group import PeerGroup
    from spark_tf_runner._protocol.tls import Credentials

    ports = multiprocessing.get_context("fork").SimpleQueue()
    credentials = Credentials(os.urandom(32).hex())
    if job.library == "tcp" and hasattr(os, "memfd_create"):
        del os.memfd_create

    def join(rank: int) -> AllReduce:
        peers = PeerGroup(rank, len(job.hosts))
        port = ports.get() if rank else peers.listen(job.hosts[0], credentials)
        ports.put(port)
        peers.join(job.hosts[0], port, credentials, 60)
        mesh = Mesh(peers, job.hosts[rank])
        if not mesh.connect("the benchmark"):
            raise ConnectionError("The ranks could not reach each other.")
        return mesh.all_reduce

    return join


def _gloo(job: Job, folder: str) -> Callable[[int], AllReduce]:
    import torch
    from torch import distributed

    def all_reduce(array: np.ndarray) -> np.ndarray:
        distributed.all_reduce(torch.from_numpy(array))
        return array

    def join(rank: int) -> AllReduce:
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if job.namespaces else "lo"
        store = f"file://{folder}/store"
        distributed.init_process_group("gloo", store, world_size=len(job.hosts), rank=rank)
        return all_reduce

    return join


def _as_mpi_rank(job: Job) -> None:
    from mpi4py import MPI

    def all_reduce(array: np.ndarray) -> np.ndarray:
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array)
        return array

    _measure(job, MPI.COMM_WORLD.rank, all_reduce)


def _as_forked_rank(job: Job, rank: int, join: Callable[[int], AllReduce]) -> None:
    if job.namespaces:
        with open(f"/run/netns/{job.namespaces[rank]}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "Could not enter the network namespace.")
    if job.rounds:
        _measure(job, rank, join(rank))
    else:
        _count(job, rank, join)


def _fork_ranks(job: Job) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        join = (_gloo if job.library == "gloo" else _ours)(job, folder)
        process = functools.partial(multiprocessing.get_context("fork").Process, None)
        ranks = [process(_as_forked_rank, args=(job, at, join)) for at in range(len(job.hosts))]
        for each in ranks:
            each.start()
            running.callback(each.kill)
        for each in ranks:
            each.join()
            if each.exitcode:
                sys.exit("A rank failed.")


if __name__ == "__main__":
    given = Job(**json.loads(bytes.fromhex(sys.argv[1])))
    (_as_mpi_rank if given.library == "mpi" else _fork_ranks)(given)
