"""Hooks in the caller's process, while it drives the servers of `start_servers`."""

from __future__ import annotations

import threading
from collections.abc import Callable

import tensorflow as tf

from spark_tf_runner._patches import Patches, availability, features, registry, set_for_good


def install(patches: Patches) -> Callable[[Exception], None]:
    """Hook this process, and return a function that makes each waiting coordinator raise."""
    availability.require(features.SERVERS)
    availability.require(features.SERVER_CLIENT)
    clusters = []  # TensorFlow's private `Cluster` of each coordinator.

    def construct(
        original: Callable[..., None],
        coordinator: tf.distribute.coordinator.ClusterCoordinator,
        *args: object,
        **kwargs: object,
    ) -> None:
        original(coordinator, *args, **kwargs)
        clusters.append(coordinator._cluster)

    def fail(error: Exception) -> None:
        """A coordinator would wait for ever for its workers to come back."""
        for cluster in clusters:
            queue = cluster.closure_queue
            with queue._queue_lock:
                set_for_good(registry.COORDINATOR_ERROR, error, queue)
                queue._stop_waiting_condition.notify_all()

    def stop() -> None:
        for cluster in clusters:
            # It blocks while a worker is being waited for, and a dying coordinator calls it again.
            stopping = threading.Thread(target=cluster.stop, daemon=True)
            set_for_good(registry.COORDINATOR_STOP, lambda: None, cluster)
            stopping.start()
            stopping.join(1)

    patches.wrap(registry.COORDINATOR_CREATION, construct)
    patches.callback(stop)
    return fail
