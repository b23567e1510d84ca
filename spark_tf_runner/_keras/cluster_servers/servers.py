"""Closing the port of each TensorFlow server that this process starts, whoever starts it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection

import tensorflow as tf

from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._protocol import net, ports
from spark_tf_runner._tunnels.closed_ports import ClosedPorts


def _addresses(server: tf.train.ServerDef) -> list[str]:
    return [address for job in server.cluster.job for address in job.tasks.values()]


def _own_job(server: tf.train.ServerDef) -> tf.train.JobDef:
    return next(job for job in server.cluster.job if job.name == server.job_name)


def install(closed: ClosedPorts, given: Collection[str], patches: Patches) -> None:
    """`given` are the cluster's addresses, as the run or the user has laid it out."""

    def free_port(ip: str) -> int:
        with ports.reserve(ip, closed.credentials.ports) as reserved:
            return int(reserved.getsockname()[1])

    def with_closed_port(server: tf.train.ServerDef) -> tf.train.ServerDef:
        server = copy.deepcopy(server)
        tasks, index = _own_job(server).tasks, server.task_index
        if not (server.port or net.port_of(tasks[index])):
            tasks[index] = net.join(net.host_of(tasks[index]), free_port(net.LOOPBACK))
        cluster = _addresses(server)
        closed.close(server.port or net.port_of(tasks[index]), cluster)
        for job in server.cluster.job:
            for task, address in list(job.tasks.items()):
                job.tasks[task] = closed.name_for(address, cluster)
        return server

    def as_a_client(server: tf.train.ServerDef) -> tf.train.ServerDef:
        """TensorFlow tells the servers that a client outside their cluster is at localhost."""
        server = copy.deepcopy(server)
        tasks, index = _own_job(server).tasks, server.task_index
        if tasks[index].startswith("localhost:") and tasks[index] not in given:
            here = net.own_address("localhost", map(net.host_of, _addresses(server)))
            tasks[index] = net.join(here, free_port(here))
        return with_closed_port(server)

    def connect(original: Callable[..., None], server: tf.train.ServerDef) -> None:
        server = as_a_client(server)
        closed.wait_for(_addresses(server))
        original(server)

    def join_collectives(
        original: Callable[..., None], context: object, server: tf.train.ServerDef
    ) -> None:
        original(context, with_closed_port(server))

    patches.wrap(registry.CLUSTER_CONNECTION, connect)
    patches.wrap(registry.CLUSTER_UPDATE, lambda original, server: original(as_a_client(server)))
    patches.wrap(registry.COLLECTIVE_SERVER, join_collectives)
    patches.wrap(registry.SERVER_DEFINITION, lambda original, *x: with_closed_port(original(*x)))
