"""Hooking a Keras package and choosing its adapter, if it can train on several replicas."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType

from spark_tf_runner._keras.adapter import KerasAdapter
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import Patches, availability, features
from spark_tf_runner._patches.entries import LIBRARIES, installed_version


@dataclass(frozen=True)
class Refusal:
    """Why our loops cannot run. On a single replica, Keras's own loops run instead."""

    message: str


def hook(keras: ModuleType, worker: WorkerState, patches: Patches) -> KerasAdapter | Refusal:
    """Put the hooks of this Keras in place, and return its adapter.

    The adapters import private names, so one is imported only once the registry has found them.
    """
    package, supported = keras.__name__, LIBRARIES["keras"]
    if package == "keras" and installed_version(package) < supported.oldest:
        return Refusal(
            f"keras {keras.__version__} trains wrongly on more than one replica. "
            f"{supported.cure} Or install tf-keras and set TF_USE_LEGACY_KERAS=1."
        )
    if package == "keras":
        from spark_tf_runner._keras.compat import keras3_hooks

        keras3_hooks.install(worker, patches)
    else:
        from spark_tf_runner._keras.compat import tf_keras_hooks

        tf_keras_hooks.install(worker, patches)
    if missing := availability.first_missing(features.KERAS_TRAINING, package):
        return Refusal(str(missing))
    if package == "keras":
        from spark_tf_runner._keras.compat.keras3 import Keras3

        return Keras3()
    from spark_tf_runner._keras.compat.tf_keras import TfKeras

    return TfKeras()
