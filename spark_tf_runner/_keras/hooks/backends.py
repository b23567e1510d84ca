"""Refusing to train on several workers with a Keras backend that no strategy connects."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner.errors import ConfigError


def install(worker: WorkerState, patches: Patches) -> None:
    """Guard the Keras that this worker has imported or will import."""

    def guard(keras: ModuleType) -> None:
        def train(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            # Without a strategy, the workers are the user's to connect or leave apart.
            if worker.links is not None and not worker.is_alone:
                workers = worker.links.shared.peers.size
                raise ConfigError(
                    f"Keras uses its {keras.backend.backend()} backend on the workers, which "
                    f"ignores TensorFlow's strategy, so they would train {workers} unconnected "
                    "models. Pass env={'KERAS_BACKEND': 'tensorflow'} to the runner, or use "
                    "num_slots=1."
                )
            return original(*args, **kwargs)

        if keras.backend.backend() != "tensorflow":
            patches.wrap(registry.KERAS3_TRAINING_ON_OTHER_BACKENDS, train)

    patches.when_imported("keras", guard)
