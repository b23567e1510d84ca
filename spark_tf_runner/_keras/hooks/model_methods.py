"""Putting our loops in the place of Keras's, or refusing where they could not be right."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import cast

from spark_tf_runner._keras.adapter import KerasAdapter
from spark_tf_runner._keras.adapting import hooks as adapting
from spark_tf_runner._keras.calls.progress import ProgressReporter
from spark_tf_runner._keras.checkpoint import backups
from spark_tf_runner._keras.compat import selection
from spark_tf_runner._keras.hooks import prediction
from spark_tf_runner._keras.keras_types import Callback, Model
from spark_tf_runner._keras.loops.dispatch import run_loop
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._patches.entries import LIBRARIES, installed_version
from spark_tf_runner.context import get_context
from spark_tf_runner.errors import ConfigError

_KNOWN_ARGUMENTS = frozenset(
    """self x y sample_weight class_weight batch_size epochs verbose callbacks validation_split
    validation_data shuffle initial_epoch steps_per_epoch validation_steps validation_batch_size
    validation_freq steps return_dict kwargs reset_metrics max_queue_size workers
    use_multiprocessing""".split()  # noqa: SIM905
)


def _with_our_callbacks(
    given: Sequence[Callback],
    epochs: int,
    keras: ModuleType,
    worker: WorkerState,
    digest: Callable[[], int],
) -> list[Callback]:
    """Return the callbacks for a fit that Keras runs itself, so that it reports and resumes."""
    callbacks, number = list(given), worker.next_number("fit")
    backup = keras.callbacks.BackupAndRestore
    has_backup = any(isinstance(each, backup) for each in callbacks)
    if worker.storage and get_context().coordinator and not has_backup:
        callbacks.append(backup(backups.folder(worker.storage, number, digest())))
    progress = ProgressReporter(
        worker,
        fit=worker.next_number("reported fit"),
        epochs=epochs,
        speaks=worker.leads(),
        verbose=0,
    )
    reporter = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: progress.begin(epoch, None),
        on_epoch_end=lambda epoch, logs: progress.end(epoch, logs or {}),
    )
    return [*callbacks, reporter]


def install(keras: ModuleType, worker: WorkerState, patches: Patches) -> None:
    """Hook one Keras package, unless it is Keras 3 on a backend other than TensorFlow."""
    package = keras.__name__
    version = installed_version(package)
    is_keras3 = package == "keras" and version >= (3, 0)
    if is_keras3 and keras.backend.backend() != "tensorflow":
        return
    adapter = selection.hook(keras, worker, patches)

    def loop(
        original: Callable[..., object], model: Model, /, *args: object, **kwargs: object
    ) -> object:
        method, strategy = original.__name__, model.distribute_strategy
        if method in ("fit", "train_on_batch"):
            worker.gpus.check_before_training()
        bound = inspect.signature(original).bind(model, *args, **kwargs)
        unknown = sorted(set(bound.arguments) - _KNOWN_ARGUMENTS)
        bound.apply_defaults()
        arguments = bound.arguments
        if getattr(strategy, "_should_use_with_coordinator", False) and is_keras3:
            raise ConfigError(
                f"Keras 3 cannot {method} under a ParameterServerStrategy. Write a custom loop "
                "with get_context().coordinator, or install tf-keras and set TF_USE_LEGACY_KERAS=1."
            )
        replicas = worker.replicas_under(strategy)
        is_refused = isinstance(adapter, selection.Refusal)
        if replicas is None or (replicas.count == 1 and (unknown or is_refused)):
            if method == "fit" and isinstance(given := arguments["callbacks"] or [], list):
                epochs = arguments["epochs"]
                digest = functools.partial(
                    backups.digest_of, model, arguments, cast(KerasAdapter, adapter)
                )
                arguments["callbacks"] = _with_our_callbacks(given, epochs, keras, worker, digest)
            return original(*bound.args, **bound.kwargs)
        if isinstance(adapter, selection.Refusal):
            raise ConfigError(adapter.message)
        if unknown:
            raise ConfigError(f"{method} cannot take {unknown} on several replicas. Leave it out.")
        if is_keras3 and version > LIBRARIES["keras"].newest and worker.leads():
            worker.warn_once(
                f"Keras {keras.__version__} is newer than any that this package was tested with. "
                "The hooks that it needs are there."
            )
        adapter.assert_compiled(model, method)
        return run_loop(method, model, arguments, adapter, worker, replicas)

    patches.wrap(registry.MODEL_LOOPS.for_keras(package), loop)
    supported = None if isinstance(adapter, selection.Refusal) else adapter
    prediction.install(package, supported, patches)
    adapting.install(package, worker, patches)
