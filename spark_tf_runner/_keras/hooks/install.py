"""What a worker calls to make TensorFlow and Keras right and fast on several replicas.

`_patches/registry.py` lists every patch, and `docs/architecture.md` says how they make a step.
"""

from __future__ import annotations

import os
from types import ModuleType

import tensorflow as tf

from spark_tf_runner._keras.files import csv_logs, saving
from spark_tf_runner._keras.hooks import activity, custom_loops, datasets, linking, runtime_settings
from spark_tf_runner._keras.step import onednn
from spark_tf_runner._keras.verify import drift
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import Patches, availability
from spark_tf_runner._patches.entries import KERAS_PACKAGES
from spark_tf_runner._strategy import scopes, shared_variables


def version() -> str:
    """Return the version of the Keras behind `tf.keras`."""
    if os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true"):
        import tf_keras

        return f"tf-keras {tf_keras.__version__}"
    import keras

    return str(keras.__version__)


def compare_replicas(worker: WorkerState, *, has_left: bool) -> None:
    """Once the function has returned, check that custom loops have left the ranks equal.

    `has_left` says whether this rank has already told the others that its function is over.
    """
    if worker.verify == "off" or worker.links is None:
        return
    shared = worker.links.shared
    if has_left:
        shared.peers.wait_until_all_left()
    with worker.activity.compiling():
        drift.compare_at_the_end(worker, shared)


def install(worker: WorkerState, patches: Patches) -> None:
    """Patch TensorFlow, and each Keras that is or will be imported, until `patches` is closed."""

    def warn(text: str) -> None:
        if worker.leads():  # The ranks have the same versions, and so lack the same targets.
            worker.warn_once(text)

    def hook_keras(keras: ModuleType) -> None:
        from spark_tf_runner._keras.hooks import model_methods

        model_methods.install(keras, worker, patches)
        csv_logs.install(keras.__name__, patches)
        saving.install_for(keras.__name__, patches)

    patches.enter_context(availability.warnings_to(warn))
    for module in (linking, activity, runtime_settings, custom_loops):
        module.install(worker, patches)
    for module in (scopes, shared_variables, datasets, onednn, saving):
        module.install(patches)
    _ = tf.keras.Model  # Some TensorFlow versions import Keras only at this point.
    patches.callback(worker.release)
    for package in KERAS_PACKAGES:
        patches.when_imported(package, hook_keras)
