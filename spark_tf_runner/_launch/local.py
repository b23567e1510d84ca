"""Launching worker processes on this machine. Each supervisor is a thread of the caller."""

from __future__ import annotations

import os
import socket
import threading

from spark_tf_runner._base.log import log
from spark_tf_runner._launch.base import Job, Reporter
from spark_tf_runner._launch.machine import MachineLauncher
from spark_tf_runner._launch.spark import private
from spark_tf_runner._protocol import net
from spark_tf_runner._protocol.failure import Cause, Failure
from spark_tf_runner._protocol.messages import SparkState
from spark_tf_runner._protocol.spec import Spec, UserCode
from spark_tf_runner._supervisor.environment import usable_cpus
from spark_tf_runner._supervisor.supervisor import supervise
from spark_tf_runner._supervisor.task_slot import TaskSlot


class _Rendezvous:
    """What Spark's allGather is for tasks, for threads."""

    def __init__(self, size: int) -> None:
        self._texts = [""] * size
        self._barrier = threading.Barrier(size)
        self.abort = self._barrier.abort

    def all_gather(self, rank: int, text: str) -> list[str]:
        self._texts[rank] = text
        self._barrier.wait()
        return self._texts


class LocalLauncher(MachineLauncher):
    def _slot(self, rank: int, spec: Spec, code: UserCode, rendezvous: _Rendezvous) -> TaskSlot:
        cpus = spec.cpus_per_slot or max(1, usable_cpus() // spec.roles.count("worker"))
        task, files_root = private.describe_local_task(rank, spec.size, cpus), private.files_root()
        return TaskSlot(
            rank=rank,
            host=socket.gethostname(),
            ip=net.LOOPBACK,
            cpus=cpus,
            all_gather=lambda text: rendezvous.all_gather(rank, text),
            gpus=lambda: self._gpus_by_rank[rank],
            spark_state=lambda folder: SparkState(
                task, files_root, private.broadcast_files(code.broadcasts, folder)
            ),
            add_to_accumulators=lambda data: private.add_to_accumulators(code.accumulators, data),
            owner=os.getpid(),
            batches=self._batches(rank),
        )

    def start(self, spec: Spec, code: UserCode, reporter: Reporter) -> Job:
        job, rendezvous = Job(), _Rendezvous(spec.size)
        slots = [self._slot(rank, spec, code, rendezvous) for rank in range(spec.size)]

        def run_one(slot: TaskSlot) -> None:
            try:
                job.returned.extend(supervise(spec, code, slot))
            except Exception as error:
                log.exception("Rank %d's supervisor failed.", slot.rank)
                job.failure = Failure(Cause.RAISED, repr(error), slot.rank)
                rendezvous.abort()

        def run_all() -> None:
            threads = [threading.Thread(target=run_one, args=[each], daemon=True) for each in slots]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            job.ended.set()

        threading.Thread(target=run_all, daemon=True).start()
        return job
