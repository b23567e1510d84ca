"""Predicting in a strategy's scope, which needs no other rank."""

from __future__ import annotations

from collections.abc import Callable

from spark_tf_runner._base import gpu_facts
from spark_tf_runner._base.array_types import Array, Nested
from spark_tf_runner._keras.adapter import KerasAdapter
from spark_tf_runner._keras.keras_types import Model
from spark_tf_runner._keras.step import xla
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._strategy import scopes


def _lost_xla(model: Model, adapter: KerasAdapter) -> bool:
    """Whether only its strategy keeps Keras from compiling the model's predictions."""
    on_cpus = gpu_facts.is_cpu(model.distribute_strategy.extended.worker_devices[0])
    return not on_cpus and adapter.compiles_on_gpus(model)


def install(keras_package: str, adapter: KerasAdapter | None, patches: Patches) -> None:
    """Make it safe to call `predict` and `predict_on_batch` on one rank only."""
    model_strategy = registry.MODEL_STRATEGY.for_keras(keras_package)
    predict_step = registry.PREDICT_STEP.for_keras(keras_package)

    def predict(
        original: Callable[..., Nested[Array]], model: Model, /, *args: object, **kwargs: object
    ) -> object:
        strategy = model.distribute_strategy
        if scopes.replicas_of(strategy) is None:
            return original(model, *args, **kwargs)
        if original.__name__ == "predict" and len(args) < 3:
            kwargs.setdefault("verbose", 0)
        with Patches() as stack:
            stack.enter_context(scopes.no_strategy())
            compiles = adapter is not None and model.built and _lost_xla(model, adapter)
            stack.set_on(model, model_strategy, None)
            if compiles and not model.jit_compile:
                stack.set_on(model, predict_step, xla.if_it_can(model.predict_step))
            return original(model, *args, **kwargs)

    patches.wrap(registry.MODEL_PREDICTION.for_keras(keras_package), predict)
