"""The worker's entry point: import, wait for the others, run, report.

A cold start calls only `main`. A fork server calls `preload` and `can_be_forked` once, and then
`after_fork` and `main` in each worker that it forks.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import importlib
import os
import platform
import signal
import sys
from pathlib import Path
from typing import NoReturn

from spark_tf_runner._patches import Patches
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import codec, messages, tls
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._protocol.workspace import WorkspaceFiles
from spark_tf_runner._storage import claims
from spark_tf_runner._storage.run_storage import RunStorage
from spark_tf_runner._worker import failures, spark_state
from spark_tf_runner._worker.result import PickledResult
from spark_tf_runner._worker.supervisor_link import SupervisorLink
from spark_tf_runner.errors import ConfigError

_OFTEN_USED = (
    "_worker.programs",
    "_keras.hooks.model_methods",
    "_data.datasets",
    "_data.opening",
)


def _versions() -> dict[str, str]:
    try:
        import tensorflow as tf
    except ImportError as error:
        raise ConfigError(
            f"{sys.executable} on {platform.node()} cannot import TensorFlow: {error}. "
            "Install it there, or point PYSPARK_PYTHON at a Python that has it."
        ) from None
    from spark_tf_runner._keras.hooks import install

    python = ".".join(platform.python_version_tuple()[:2])
    return {"Python": python, "TensorFlow": tf.__version__, "Keras": install.version()}


def _import_libraries() -> dict[str, str]:
    """Import TensorFlow and Keras, and return the versions that the ranks must agree on."""
    gc.disable()  # The import makes a million objects and little garbage.
    versions = _versions()
    gc.freeze()
    gc.enable()
    return versions


def preload() -> None:
    """Import the libraries, and the parts of this package that workers otherwise load on use."""
    _import_libraries()
    tls.context_for("", True)  # This loads `cryptography`.
    for name in _OFTEN_USED:
        with contextlib.suppress(ImportError):  # A worker that needs it reports that.
            importlib.import_module(f"spark_tf_runner.{name}")
    gc.freeze()


def can_be_forked() -> bool:
    """Whether the import has left the devices alone. A fork cannot use its parent's GPUs."""
    from spark_tf_runner._keras.hooks import strategies

    descriptors = Path("/proc/self/fd")
    held = [os.path.realpath(descriptors / name) for name in os.listdir(descriptors)]
    return not strategies.may_have_opened_devices() and not any("/dev/nvidia" in x for x in held)


def after_fork() -> None:
    """Renew what all workers of a fork server would otherwise share."""
    import numpy

    # Python seeds `random` anew by itself. TensorFlow and Keras draw their seeds on first use.
    numpy.random.seed()


def _work(
    supervisor: SupervisorLink,
    files: WorkspaceFiles,
    setup: messages.WorkerSetup,
    result: PickledResult,
    patches: Patches,
) -> None:
    spec, rank = setup.spec, setup.rank
    credentials = Credentials(
        supervisor.wait_for_token(),
        lambda failure: supervisor.tell(messages.Failed(failure)),
        encrypts_tensors=spec.encrypt is not False,
        ports=spec.ports,
    )
    versions = _import_libraries()

    from spark_tf_runner._worker import programs, server_roles

    # Importing pyspark takes a moment that most functions need not spend.
    patches.when_imported("pyspark", lambda _: spark_state.restore(setup.spark, patches))
    if spec.storage_path is not None:
        storage = RunStorage(spec.storage_path, spec.run_id)
        claims.verify(storage, spec.claim, rank, is_restart=spec.attempt > 0)
    peers, server_role, port = None, None, 0
    if spec.program.has_servers:
        server_role = server_roles.ServerRole(spec, rank)
        port = server_role.port
    elif spec.topology.is_whole:
        peers = PeerGroup(rank, spec.size)
        port = peers.listen(setup.ip, credentials) if rank == 0 else 0
    supervisor.tell(messages.WorkerReady(os.getpid(), sys.executable, versions, port))
    ranks = supervisor.wait_for_start()
    if peers is not None:
        peers.join(ranks[0].address.ip, ranks[0].worker.peer_port, credentials, spec.start_timeout)
    assignment = programs.Assignment(
        spec, rank, ranks, files, supervisor, credentials, peers, server_role
    )
    programs.run(assignment, result, patches)
    spark_state.save_accumulators(files.accumulators)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _schedule_for_throughput() -> None:
    """Keep a thread that wakes from interrupting the one that woke it. New threads inherit this.

    Otherwise, on a busy core, tf.data's tuning thread sees too early that an iterator is being
    closed, and goes back to sleep. The end of an epoch then waits for it, for up to a minute.
    """
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has this.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def main() -> NoReturn:
    faulthandler.enable(all_threads=False)
    _schedule_for_throughput()
    files, supervisor = WorkspaceFiles(Path(sys.argv[1])), SupervisorLink(int(sys.argv[2]))
    # Unlike the answer to `ShowStack`, this needs no GIL. Other processes ignore the signal.
    faulthandler.register(signal.SIGURG, files.stacks.open("w"))
    del sys.argv[1:]
    sys.path.append(str(files.sources))
    setup = codec.from_text(files.setup.read_text(), messages.WorkerSetup)
    pid, result = os.getpid(), PickledResult(files.result, supervisor.tell)
    try:
        _work(supervisor, files, setup, result, Patches())
        _flush()
        supervisor.tell(messages.Returned())
    except BaseException as error:
        if os.getpid() != pid:  # A child that the function forked.
            raise
        _flush()
        supervisor.tell(messages.Failed(failures.describe(error, setup.rank)))
    # Leaving before the others would break their connections and hide the real outcome.
    while supervisor.is_asked_to_store():
        supervisor.tell(messages.Stored(result.store(setup.spec)))
    gc.collect(1)
    atexit._run_exitfuncs()
    _flush()
    os._exit(0)  # Tearing TensorFlow down takes seconds, and a server of its cannot be stopped.
