"""Running the function in the caller's own process, where a debugger can follow it."""

from __future__ import annotations

import bdb
import contextlib
import functools
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from spark_tf_runner._base import gpu_facts
from spark_tf_runner._base.activity import Activity
from spark_tf_runner._base.saving import NewAttemptNeeded
from spark_tf_runner._launch.base import Job, Reporter
from spark_tf_runner._launch.machine import MachineLauncher, showing_only
from spark_tf_runner._launch.spark import private
from spark_tf_runner._patches import Patches, environment
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import events
from spark_tf_runner._protocol.messages import Outcome, Route
from spark_tf_runner._protocol.spec import Program, Spec, UserCode
from spark_tf_runner._protocol.workspace import WorkspaceFiles
from spark_tf_runner._supervisor.environment import usable_cpus
from spark_tf_runner._supervisor.output import LineSplitter
from spark_tf_runner._worker import failures, spark_state

if TYPE_CHECKING:
    from spark_tf_runner._keras.worker_state import WorkerState

# The environment and the patches are the whole process's, so only one run can have them.
_PROCESS_IN_USE = threading.Lock()


class InProcessLauncher(MachineLauncher):
    """Runs one rank in the calling thread, without a supervisor. `start` returns when it ends."""

    bind_host = None

    def claim_process(self) -> bool:
        """Whether this process can take the run. If so, it is this run's until `close`."""
        gpus = self._gpus_by_rank[0]
        if gpus and "tensorflow" in sys.modules:
            from spark_tf_runner._keras.hooks import strategies

            if strategies.gpus_already_seen() not in (0, len(gpus)):
                return False  # CUDA reads CUDA_VISIBLE_DEVICES only once.
        if not _PROCESS_IN_USE.acquire(blocking=False):
            return False
        self._cleanup.callback(_PROCESS_IN_USE.release)
        return True

    def pack(self, function: Callable[..., object], kwargs: Mapping[str, object]) -> UserCode:
        self._function, self._kwargs = function, kwargs
        return UserCode()  # Nothing has to travel, so nothing is pickled.

    def start(self, spec: Spec, code: UserCode, reporter: Reporter) -> Job:
        job, failure = Job(), None
        with Patches() as patches:
            folder = patches.enter_context(tempfile.TemporaryDirectory(prefix="spark-tf-runner-"))
            files = WorkspaceFiles(Path(folder))
            files.scratch.mkdir()
            kwargs = {**self._kwargs, **self._shards(spec, files, reporter, patches)}
            worker = self._become_worker(spec, files, reporter, patches)
            from spark_tf_runner._keras.hooks import install

            try:
                job.value = self._function(**kwargs)
                install.compare_replicas(worker, has_left=False)
            except bdb.BdbQuit:
                raise
            except NewAttemptNeeded as error:
                failure = failures.describe(error, 0)
            except Exception as error:
                job.exception, failure = error, failures.describe(error, 0)
        job.returned.append(Outcome(0, socket.gethostname(), failure, route=Route.MEMORY))
        job.ended.set()
        return job

    def _shards(
        self, spec: Spec, files: WorkspaceFiles, reporter: Reporter, patches: Patches
    ) -> Mapping[str, object]:
        if not spec.dataframes:
            return {}
        from spark_tf_runner._data import opening
        from spark_tf_runner._data.transfer import spool

        note = events.row_counter(functools.partial(reporter.event, 0), "received")
        summaries = spool.write(files.spool, spec.dataframes, self._batches(0), 1, note)
        reporter.event(0, events.RowsWritten())
        return opening.open_shards(files.spool, [summaries], {}, PeerGroup(), patches)

    def _become_worker(
        self, spec: Spec, files: WorkspaceFiles, reporter: Reporter, patches: Patches
    ) -> WorkerState:
        """Set this process up as a worker, until `patches` is closed."""
        gpus, emit = self._gpus_by_rank[0], functools.partial(reporter.event, 0)
        patches.enter_context(showing_only(gpus))
        patches.enter_context(environment({**gpu_facts.memory_growth(), "TF_CONFIG": None}))
        # Importing TensorFlow and Keras sets variables of their own.
        before = dict(os.environ)
        from spark_tf_runner._keras.hooks import strategies
        from spark_tf_runner._worker import startup

        for name in set(os.environ) - set(before):
            patches.callback(os.environ.pop, name, None)
        if "pyspark" in sys.modules:
            task = private.describe_local_task(0, 1, usable_cpus())
            spark_state.restore_task_context(task, patches)
        if not spec.resumable:  # With nothing to agree with, the caller's generators stay in use.
            spec = replace(spec, seed=None)
        worker = startup.become_worker(spec, 0, files, PeerGroup(), emit, Activity(), patches)
        if spec.program is Program.MIRRORED:
            patches.enter_context(strategies.for_this_process(use_gpus=bool(gpus)).scope())
        emit(events.Started(os.getpid(), gpus))
        reporter.clear_progress()
        show = spec.logs != "none"
        patches.enter_context(contextlib.redirect_stdout(_Tee("stdout", reporter, show=show)))
        patches.enter_context(contextlib.redirect_stderr(_Tee("stderr", reporter, show=show)))
        return worker


class _Tee:
    """Passes writes on untouched, so that a debugger's prompt works, and keeps them too."""

    def __init__(self, name: str, reporter: Reporter, *, show: bool) -> None:
        self._stream, self._name = getattr(sys, name), name
        self._reporter, self._show = reporter, show
        self._splitter = LineSplitter()
        self._thread = threading.current_thread()

    def write(self, text: str) -> int:
        is_from_the_run = threading.current_thread() is self._thread
        if is_from_the_run:
            lines = self._splitter.feed(text.encode(errors="replace"))
            self._reporter.keep_output(0, self._name, lines)
        if self._show or not is_from_the_run:
            self._reporter.clear_progress()
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)
