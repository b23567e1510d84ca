"""Running the user's code, once all ranks are ready."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from dataclasses import dataclass

import tensorflow as tf

from spark_tf_runner._data.shard import Shard
from spark_tf_runner._input.rows import shard_reads
from spark_tf_runner._keras.cluster_servers import servers
from spark_tf_runner._keras.files import downloads
from spark_tf_runner._keras.hooks import backends, install, lambdas
from spark_tf_runner._keras.results import result_pickling
from spark_tf_runner._patches import Patches, availability, features
from spark_tf_runner._peers import given_cluster
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import messages, net, topology
from spark_tf_runner._protocol.spec import Program, Spec
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._protocol.workspace import WorkspaceFiles
from spark_tf_runner._shipping import log_settings
from spark_tf_runner._shipping.archive import Manifest
from spark_tf_runner._tunnels.closed_ports import ClosedPorts
from spark_tf_runner._worker import call_loading, child_processes, scratch_files, startup
from spark_tf_runner._worker.result import PickledResult
from spark_tf_runner._worker.server_roles import ServerRole
from spark_tf_runner._worker.supervisor_link import SupervisorLink
from spark_tf_runner.errors import ConfigError


@dataclass(frozen=True)
class Assignment:
    """All that a worker has when the ranks start. `server_role` is set in a run with servers."""

    spec: Spec
    rank: int
    ranks: list[messages.RankReady]
    files: WorkspaceFiles
    supervisor: SupervisorLink
    credentials: Credentials
    peers: PeerGroup | None
    server_role: ServerRole | None


def _load_call(job: Assignment, patches: Patches) -> call_loading.Call:
    log_settings.apply(Manifest.read(job.files.sources).logging, patches)
    try:
        function, kwargs, code = call_loading.load(job.files)
    except ImportError as error:
        raise ConfigError(
            f"The function needs a module that {sys.executable} lacks: {error}. Install it on the "
            "executors, send it with addPyFile, or point PYSPARK_PYTHON at a Python that has it."
        ) from error
    child_processes.share(code, patches)
    with_rows = job.ranks[: topology.ranks_with_rows(job.spec.topology.roles)]
    has_rows = job.spec.dataframes or any(isinstance(each, Shard) for each in kwargs.values())
    if has_rows and job.rank < len(with_rows):
        from spark_tf_runner._data.opening import open_shards

        summaries, peers = [rank.rows for rank in with_rows], job.peers or PeerGroup()
        kwargs.update(open_shards(job.files.spool, summaries, kwargs, peers, patches))
    return function, kwargs


def _call(job: Assignment, patches: Patches) -> object:
    function, kwargs = _load_call(job, patches)
    with shard_reads.explaining_bad_rows():
        return function(**kwargs)


def _describe_cluster_to_tensorflow(job: Assignment) -> list[str]:
    """Set TF_CONFIG, keep gRPC's traffic away from a proxy, and return the servers' addresses."""
    addresses = [net.join(each.address.ip, each.address.port) for each in job.ranks]
    if (config := job.spec.topology.tf_config(job.rank, addresses)) is not None:
        os.environ["TF_CONFIG"] = config
    cluster = [each for role in job.spec.topology.cluster(addresses).values() for each in role]
    os.environ.update(net.without_proxy(map(net.host_of, [*cluster, *addresses]), os.environ))
    return cluster


def _close_ports(job: Assignment, cluster: list[str], patches: Patches) -> ClosedPorts:
    spec = job.spec
    if not spec.open_ports and (spec.program.has_servers or not spec.topology.is_whole):
        availability.require(features.SERVERS)
    closed = ClosedPorts(job.credentials, spec.open_ports, spec.start_timeout, patches)
    servers.install(closed, cluster, patches)
    return closed


def _join_given_cluster(job: Assignment, rank: int, addresses: list[str]) -> PeerGroup:
    layout = job.spec.topology
    assert isinstance(layout, topology.GivenTopology)
    job.supervisor.tell(messages.Connecting())
    # The supervisor's deadline comes first, and shows where the worker stands.
    seconds = job.spec.start_timeout + 5
    peers = given_cluster.join(rank, addresses, job.credentials, layout.shares_token, seconds)
    job.supervisor.tell(messages.Connected())
    return peers


def run(job: Assignment, pickled: PickledResult, patches: Patches) -> None:
    """Run this rank's part, and on rank 0 pickle the result."""
    spec, supervisor = job.spec, job.supervisor
    closed = _close_ports(job, _describe_cluster_to_tensorflow(job), patches)
    worker_state = startup.become_worker(
        spec, job.rank, job.files, job.peers, supervisor.tell, supervisor.activity, patches
    )
    worker_state.join_given_cluster = functools.partial(_join_given_cluster, job)
    worker_state.saving.is_asked = supervisor.asked_to_save
    worker_state.saving.note_writing = lambda busy: supervisor.tell(messages.Writing(busy))
    scratch_files.install(job.files, patches)
    backends.install(worker_state, patches)
    downloads.install(f"{spec.claim} {spec.attempt}", patches)
    lambdas.install(patches)
    child_processes.keep_terminable()

    if job.server_role is not None:
        with call_loading.missing_data_explained(job.files):
            result = job.server_role.run(
                job.ranks, job.supervisor, closed, lambda: _load_call(job, patches), patches
            )
    else:
        scope: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if spec.program is Program.MIRRORED:
            scope = tf.distribute.MultiWorkerMirroredStrategy().scope()
        job.supervisor.tell(messages.Running())
        with scope, call_loading.missing_data_explained(job.files):
            result = _call(job, patches)
    if job.peers is not None:
        job.peers.leave()
    elif worker_state.peers is not None:
        # A given cluster has no coordinator to keep the first node from leaving early.
        worker_state.peers.all_gather(None, "the end of the script")
    if job.rank == 0:
        with job.supervisor.activity.compiling():
            pickled.write(lambda file: result_pickling.dump(result, file, worker_state.warn_once))
    install.compare_replicas(worker_state, has_left=job.peers is not None)
