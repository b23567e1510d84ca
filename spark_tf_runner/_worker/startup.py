"""Making a process a worker. A launched worker and a run in the caller's process both do this."""

from __future__ import annotations

import os

import tensorflow as tf

from spark_tf_runner import context
from spark_tf_runner._base import gpu_facts
from spark_tf_runner._base.activity import Activity
from spark_tf_runner._base.replica_count import as_given_out
from spark_tf_runner._base.saving import Saving
from spark_tf_runner._input.rows import shard_reads
from spark_tf_runner._input.seeds import Seeds
from spark_tf_runner._keras.checkpoint.own_loops import OwnLoops
from spark_tf_runner._keras.gpu_grant import GpuGrant
from spark_tf_runner._keras.hooks import install, strategies
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import events
from spark_tf_runner._protocol.spec import Spec
from spark_tf_runner._protocol.workspace import WorkspaceFiles
from spark_tf_runner._storage.run_storage import RunStorage


def _look_for_gpus(spec: Spec, rank: int) -> GpuGrant:
    if not spec.gpus[rank]:
        return GpuGrant()
    opened_before = strategies.may_have_opened_devices()
    seen = len(tf.config.list_physical_devices("GPU"))
    required = spec.use_gpu is True and not os.environ.get(gpu_facts.STAND_INS)
    return GpuGrant(spec.gpus[rank], seen, required, opened_before)


def become_worker(
    spec: Spec,
    rank: int,
    files: WorkspaceFiles,
    peers: PeerGroup | None,
    emit: events.Emit,
    activity: Activity,
    patches: Patches,
) -> WorkerState:
    """Set what `get_context()` returns, and patch TensorFlow and Keras, until `patches` closes."""
    place = spec.topology.place(rank)
    own_context = context.Context(
        str(files.scratch),
        place.rank,
        as_given_out(place.world_size),
        place.role,
        spec.attempt,
        spec.storage_path,
        _peers=peers,
        _emit=emit,
    )
    patches.enter_context(context._entered(own_context))
    storage = None
    if spec.resumable and spec.storage_path is not None:
        storage = RunStorage(spec.storage_path, spec.run_id)
    worker = WorkerState(peers, emit, activity, storage, spec.verify, spec.batch_norm)
    worker.gpus = _look_for_gpus(spec, rank)
    worker.saving = Saving(spec.save_every, spec.claim, spec.is_named, spec.is_elastic)
    if storage is not None:
        own_context._loops = OwnLoops(worker)
    shard_reads.passes.clear()
    # The user's own seed may have been set in this process, before a run that stays in it.
    if registry.GLOBAL_SEED.get()() is None:
        worker.seeds = Seeds(spec.seed)
    # With servers, each worker reads all of a dataset, and must do so in an order of its own.
    worker.seeds.install(patches, with_shuffles=not spec.program.has_servers)
    if storage is not None and spec.seed is not None and not spec.program.has_servers:
        worker.seeds.repeat_entropy(patches, spec.seed, rank)
    worker.ports_are_confined, worker.must_encrypt = bool(spec.ports), spec.encrypt is True
    # Only `fit` can refuse, and there are other ways to train.
    if worker.gpus.shortage is not None:
        worker.warn_once(worker.gpus.shortage)
    own_context._alone = worker.alone
    install.install(worker, patches)
    return worker
