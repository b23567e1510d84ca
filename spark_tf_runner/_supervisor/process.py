"""A worker process and its private folder, neither of which can outlive the supervisor."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from spark_tf_runner._protocol import Message, python_command
from spark_tf_runner._protocol.failure import Cause, Failure, users_frames
from spark_tf_runner._protocol.framing import Channel
from spark_tf_runner._protocol.messages import Failed, WorkerExited
from spark_tf_runner._protocol.workspace import WorkspaceFiles
from spark_tf_runner._supervisor import reaper
from spark_tf_runner._supervisor.output import Output
from spark_tf_runner._supervisor.warm.client import ForkClient, ForkedWorker

# The module whose `main()` the worker process runs. Tests put a stand-in here.
WORKER_MODULE = "spark_tf_runner._worker.main"


class Workspace:
    """A temporary folder, with a reaper process that removes it however this process ends."""

    def __init__(self, parent: str | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="spark-tf-runner-", dir=parent)).resolve()
        source = Path(reaper.__file__)
        # The package may be imported from a zip, where the file cannot be run.
        script = [str(source)] if source.is_file() else ["-c", inspect.getsource(reaper)]
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", *script, str(self.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def guard(self, group: int) -> None:
        """Have the reaper kill this process group too; 0 for none."""
        assert self._reaper.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._reaper.stdin.write(b"%d\n" % group)

    def close(self) -> None:
        assert self._reaper.stdin is not None
        self._reaper.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.wait(5)  # A forked child of the caller may still hold the pipe.
        shutil.rmtree(self.path, ignore_errors=True)


class WorkerProcess:
    """Starts a worker, passes its messages to `post`, and at last posts `WorkerExited`.

    The worker is forked through `forking` if that is given and works, and else started cold.
    Either happens in a thread, because a fork may have to wait for the server's import.
    """

    def __init__(
        self,
        workspace: Workspace,
        env: Mapping[str, str],
        output: Output,
        post: Callable[[Message], None],
        forking: ForkClient | None,
    ) -> None:
        self._workspace, self._env, self._post, self._forking = workspace, env, post, forking
        self._lock = threading.Lock()
        self._group = 0  # The id of the worker's process group, while it is ours to kill.
        self._is_ended = False
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self._readers = [_start(self._relay)]
        descriptors = [theirs.detach()]
        for stream in ("stdout", "stderr"):
            reading, writing = os.pipe()
            descriptors.append(writing)
            self._readers.append(_start(_copy, reading, stream, output))
        self._waiter = _start(self._run, descriptors)

    def _relay(self) -> None:
        for message in self.channel:
            self._post(message)

    def _launch(self, descriptors: list[int]) -> ForkedWorker | subprocess.Popen[bytes] | None:
        forked = None if self._forking is None else self._forking.fork(descriptors)
        if forked is not None or self._is_ended:
            return forked
        link, stdout, stderr = descriptors
        return subprocess.Popen(
            python_command.calling_main(WORKER_MODULE, str(self._workspace.path), str(link)),
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[link],
            start_new_session=True,
        )

    def _run(self, descriptors: list[int]) -> None:
        try:
            process = self._launch(descriptors)
        except Exception as error:
            text = f"{type(error).__name__}: {error}. Its worker process could not be started."
            self._post(Failed(Failure(Cause.RAISED, text)))
            return
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        if process is None:
            return
        with self._lock:
            self._group = process.pid
            self._workspace.guard(process.pid)
        if self._is_ended:
            self._kill_group()
        code = process.wait()
        self._kill_group()
        for reader in self._readers:
            reader.join(0.5)  # A child that left the group may keep the pipes open.
        self._post(WorkerExited(code))

    def _kill_group(self) -> None:
        with self._lock:
            if self._group:  # Once only: afterwards the id may be someone else's.
                reaper.kill_group(self._group)
                self._group = 0
                self._workspace.guard(0)

    def stack_by_signal(self) -> str:
        """Where the main thread stands, even if it holds the GIL. It is empty if nothing comes."""
        file = WorkspaceFiles(self._workspace.path).stacks
        with self._lock:
            if self._group and file.exists():
                reaper.kill_group(self._group, signal.SIGURG)
        time.sleep(0.3)
        # The main thread comes last, and each thread's innermost frame first.
        dump = file.read_text(errors="replace").split("\n\n")[-1] if file.exists() else ""
        found = re.findall(r'File "(.*)", line (\d+) in (.*)', dump)
        frames = [traceback.FrameSummary(path, int(line), name) for path, line, name in found[::-1]]
        return "".join(traceback.format_list(users_frames(frames)))

    def end(self, grace: float = 0) -> None:
        """Kill the worker and its children, unless it exits within `grace` seconds."""
        self._waiter.join(grace)
        self._is_ended = True
        if self._forking is not None:
            self._forking.give_up()
        self._kill_group()
        self._waiter.join(10)
        self.channel.close()


def _copy(descriptor: int, stream: str, output: Output) -> None:
    try:
        output.follow(stream, iter(lambda: os.read(descriptor, 1 << 16), b""))
    finally:
        os.close(descriptor)


def _start(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
