"""What a supervisor sets up on its host before it meets the other ranks."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import replace

from spark_tf_runner._protocol import Message, codec, ports, python_command
from spark_tf_runner._protocol.messages import (
    ForkRequest,
    ForkServerSetup,
    RankAddress,
    WorkerSetup,
)
from spark_tf_runner._protocol.spec import Spec, UserCode
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._protocol.workspace import WorkspaceFiles
from spark_tf_runner._shipping import sources
from spark_tf_runner._supervisor import process
from spark_tf_runner._supervisor.coordination.coordinator import Coordinator
from spark_tf_runner._supervisor.environment import worker_environment
from spark_tf_runner._supervisor.output import Output
from spark_tf_runner._supervisor.task_slot import TaskSlot
from spark_tf_runner._supervisor.warm import process_table
from spark_tf_runner._supervisor.warm.client import ForkClient


class Preparation:
    """The worker's folder with the user's code in it, its port, and on rank 0 the coordinator.

    All of them last until `cleanup` is closed.
    """

    def __init__(
        self,
        spec: Spec,
        code: UserCode,
        slot: TaskSlot,
        credentials: Credentials,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._spec, self._slot = spec, slot
        gpus = slot.gpus()
        self._env = worker_environment(spec, gpus, spec.cpus_per_slot or slot.cpus, os.environ)
        self._workspace = cleanup.enter_context(
            contextlib.closing(process.Workspace(slot.temp_root))
        )
        self.files = files = WorkspaceFiles(self._workspace.path)
        files.scratch.mkdir()
        files.call.write_bytes(code.call)
        if code.sources:
            sources.unpack(code.sources, files.sources)
        shown = replace(spec, env={}, warm_key="", token="")  # No secret goes into a file.
        setup = WorkerSetup(shown, slot.rank, slot.ip, slot.spark_state(files.root))
        files.setup.write_text(codec.to_text(setup))
        self._reserved = cleanup.enter_context(ports.reserve(slot.ip, spec.ports))
        self.address = RankAddress(slot.host, slot.ip, self._reserved.getsockname()[1], gpus)
        if slot.rank == 0:
            coordinator = Coordinator(spec, slot.ip, credentials)
            cleanup.callback(coordinator.close)
            self.address = replace(self.address, coordinator_port=coordinator.port)

    def spawn(
        self, output: Output, post: Callable[[Message], None], import_seconds: float
    ) -> process.WorkerProcess:
        forking = self._fork_client(import_seconds)
        return process.WorkerProcess(self._workspace, self._env, output, post, forking)

    def _fork_client(self, import_seconds: float) -> ForkClient | None:
        """None for a cold start. On systems other than Linux, a fork after an import can crash."""
        spec, owner = self._spec, self._slot.owner
        if not spec.keep_warm or owner is None or sys.platform != "linux":
            return None
        started = process_table.start_time(owner)
        try:
            cwd = os.getcwd()
        except FileNotFoundError:  # Only a cold start can inherit a folder that has been removed.
            return None
        if started is None:
            return None
        # The server waits longer than the supervisor, so that the supervisor reports a slow import.
        setup = ForkServerSetup(
            key=spec.warm_key,
            module=process.WORKER_MODULE,
            folder=str(self._workspace.path.parent),
            owner=owner,
            owner_started=started,
            import_seconds=import_seconds + 5,
            keep_warm=spec.keep_warm,
        )
        request = ForkRequest(
            attempt=f"{spec.claim}-{spec.attempt}",
            workspace=str(self._workspace.path),
            cwd=cwd,
            path=python_command.search_path(),
            env=self._env,
            keep_warm=spec.keep_warm,
        )
        return ForkClient(setup, request)
