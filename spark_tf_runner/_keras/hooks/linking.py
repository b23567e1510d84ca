"""Making a thin strategy of each mirrored one, whoever creates it, and linking its workers."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import tensorflow as tf

from spark_tf_runner._base import gpu_facts
from spark_tf_runner._collectives import nccl_trial
from spark_tf_runner._collectives.background import BackgroundSums
from spark_tf_runner._collectives.collective import Collective, Nccl
from spark_tf_runner._collectives.mesh import Mesh
from spark_tf_runner._collectives.relay import Relay
from spark_tf_runner._keras import worker_devices
from spark_tf_runner._keras.worker_devices import WorkerDevices
from spark_tf_runner._keras.worker_state import Links, WorkerState
from spark_tf_runner._patches import Patches, availability, features, registry
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import net, ports
from spark_tf_runner._strategy.extended import Place, ThinExtended
from spark_tf_runner._strategy.loop_exchange import LoopExchange
from spark_tf_runner._strategy.replica_set import BUCKET_BYTES, ReplicaSet
from spark_tf_runner._strategy.shared_variables import SharedVariables
from spark_tf_runner.context import get_context

_CREATING = "creating a strategy"
_JOBS = ("chief", "worker")


def _local_devices() -> list[str]:
    """This worker's GPUs, or else its CPU. It starts TensorFlow."""
    found = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    # Once it has a server, TensorFlow lists the devices of the whole cluster.
    own = tf.DeviceSpec.from_string(tf.constant(0).device)
    specs = (tf.DeviceSpec.from_string(each.name) for each in found)
    return [x.to_string() for x in specs if (x.job, x.task) in ((None, None), (own.job, own.task))]


def _describe_devices() -> WorkerDevices:
    """This leaves TensorFlow unstarted, since its collectives can be set up only before that."""
    found = tf.config.get_visible_devices("GPU") or tf.config.get_visible_devices("CPU")
    count = sum(len(tf.config.get_logical_device_configuration(x) or [x]) for x in found)
    if gpu_facts.is_cpu(found[0].name.replace("physical_", "")):
        return WorkerDevices(count, on_cpus=True)
    return WorkerDevices(count, False, _whole_gpu(found[0].name.rpartition(":")[2]))


def _whole_gpu(number: str) -> str | None:
    visible = gpu_facts.usable(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    entry = visible[int(number)] if int(number) < len(visible) else number
    return next(iter(gpu_facts.identities([entry], gpu_facts.installed())), None)


def _transport(peers: PeerGroup, address: str, worker: WorkerState) -> Mesh | Relay:
    if (mesh := Mesh(peers, address)).connect(_CREATING):
        return mesh
    if peers.rank == 0:
        worker.warn_once(
            "Some workers cannot reach each other, so gradients take the slower way through rank "
            f"0. Allow TCP between their hosts on {ports.describe(peers.credentials.ports)}."
        )
    return Relay(peers)


def _links(peers: PeerGroup, address: str, nccl: Nccl | None, worker: WorkerState) -> Links:
    for_fit = _transport(peers, address, worker)
    is_linked = isinstance(for_fit, Mesh)
    for_loops = Collective(_transport(peers, address, worker) if is_linked else for_fit, nccl)
    shared = SharedVariables(peers, LoopExchange(for_loops))
    background = None
    if isinstance(for_fit, Mesh) and len(for_fit.route.hosts) > 1:
        mesh = Mesh(peers, address)
        background = BackgroundSums(mesh) if mesh.connect(_CREATING) else None
    return Links(for_fit, background, shared)


def _wants_nccl(
    workers: Sequence[WorkerDevices],
    options: tf.distribute.experimental.CommunicationOptions,
    worker: WorkerState,
) -> bool:
    is_used, warning = worker_devices.choose_nccl(
        workers,
        options.implementation.name,
        ports_are_confined=worker.ports_are_confined,
        must_encrypt=worker.must_encrypt,
    )
    if warning is not None and worker.leads():
        worker.warn_once(warning)
    return is_used


def _spanning_workers(
    worker: WorkerState,
    original: Callable[..., None],
    strategy: tf.distribute.Strategy,
    cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None,
    communication_options: tf.distribute.experimental.CommunicationOptions | None = None,
) -> None:
    resolver = cluster_resolver or tf.distribute.cluster_resolver.TFConfigClusterResolver()
    options = communication_options or tf.distribute.experimental.CommunicationOptions()
    jobs, place = resolver.cluster_spec().as_dict(), Place(resolver)
    addresses = [address for job in _JOBS for address in jobs.get(job, ())]
    if addresses:
        place = Place(resolver, resolver.task_type, resolver.task_id)
    if len(addresses) < 2 or place.task_type not in _JOBS or worker.is_alone:
        _of_one_worker(strategy, None, place)
        return
    hosts = list(map(net.host_of, addresses))
    rank = len(jobs.get("chief", ())) * (place.task_type == "worker") + resolver.task_id

    if worker.peers is None:
        assert worker.join_given_cluster is not None
        get_context()._peers = worker.peers = worker.join_given_cluster(rank, addresses)
    peers, nccl = worker.peers, None
    mine = replace(_describe_devices(), is_beside_all=all(map(net.is_this_host, hosts)))
    workers = peers.all_gather(mine, _CREATING)
    if _wants_nccl(workers, options, worker):
        if is_first := worker.server is None:
            availability.require(features.SERVERS)
            if all(each.is_beside_all for each in workers):  # NCCL's port asks for no secret.
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            worker.server = object.__new__(tf.distribute.MultiWorkerMirroredStrategy)
            original(worker.server, resolver)
        nccl = Nccl(_local_devices()[0], peers.size, options.timeout_seconds or 0)
        if is_first:
            worker.why_no_nccl = nccl_trial.why_not(nccl, peers, _CREATING)
        if worker.why_no_nccl is not None:
            nccl = None
            if worker.leads():
                worker.warn_once(worker.why_no_nccl)
    address = net.own_address(hosts[rank], hosts)
    worker.links = worker.links or _links(peers, address, nccl, worker)
    replicas = ReplicaSet(
        _local_devices(),
        [each.replicas for each in workers],
        peers,
        Collective(worker.links.for_fit, nccl, worker.links.background),
        options.bytes_per_pack or BUCKET_BYTES,
    )
    extended = ThinExtended(strategy, replicas, place, worker.links.shared)
    tf.distribute.Strategy.__init__(strategy, extended)


def _of_one_worker(
    strategy: tf.distribute.Strategy, devices: Sequence[object] | None, place: Place
) -> None:
    named = [
        tf.DeviceSpec.from_string(getattr(each, "name", each)).to_string() for each in devices or ()
    ]
    own = named or _local_devices()
    extended = ThinExtended(strategy, ReplicaSet(own, [len(own)]), place, None, *named[:1])
    tf.distribute.Strategy.__init__(strategy, extended)


def install(worker: WorkerState, patches: Patches) -> None:
    def local(
        original: Callable[..., None],
        strategy: tf.distribute.Strategy,
        devices: Sequence[object] | None = None,
        cross_device_ops: object = None,
    ) -> None:
        _of_one_worker(strategy, devices, Place())
        # A model may outlive the run, and its strategy needs our hooks for more than one replica.
        patches.callback(strategy.extended.keep_first_replica)

    def spanning(
        original: Callable[..., None],
        strategy: tf.distribute.Strategy,
        /,
        *args: tf.distribute.cluster_resolver.ClusterResolver,
        **kwargs: tf.distribute.experimental.CommunicationOptions,
    ) -> None:
        _spanning_workers(worker, original, strategy, *args, **kwargs)
        patches.callback(strategy.extended.keep_first_replica)

    patches.wrap(registry.LOCAL_STRATEGY_CREATION, local)
    patches.wrap(registry.STRATEGY_CREATION, spanning)
