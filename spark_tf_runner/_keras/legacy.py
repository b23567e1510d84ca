"""tf-keras, the Keras 2 that `TF_USE_LEGACY_KERAS=1` selects."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tensorflow.python.autograph.core import ag_ctx
from tf_keras.src.engine import compile_utils, data_adapter, training
from tf_keras.src.mixed_precision import loss_scale_optimizer
from tf_keras.src.saving import saving_lib
from tf_keras.src.utils import losses_utils

from spark_tf_runner._core.patches import Patches
from spark_tf_runner._keras import (
    batches,
    exchange,
    flavor,
    losses,
    replica,
    saving,
    strategies,
    variables,
)
from spark_tf_runner._keras.flavor import Flavor, Input

_OPTIMIZERS = (
    keras.optimizers.Optimizer,
    keras.optimizers.legacy.Optimizer,
    loss_scale_optimizer.LossScaleOptimizer,
    loss_scale_optimizer.LossScaleOptimizerV3,
)
_ARRAY_ADAPTERS = (data_adapter.TensorLikeDataAdapter, data_adapter.ListsOfScalarsDataAdapter)


class _Reader:
    def __init__(self, given: Input, model: Any) -> None:
        self._given, self._model = given, model
        self._open()
        self.steps: int | None = self._handler.inferred_steps and int(self._handler.inferred_steps)
        self.rows = flavor.static_rows(given.x) if isinstance(given.x, tf.data.Dataset) else None

    def _open(self) -> None:
        given = self._given
        with strategies.no_strategy():
            self._handler = data_adapter.DataHandler(
                given.x,
                given.y,
                given.sample_weight,
                given.batch_size,
                given.steps,
                epochs=max(given.epochs, 1),
                shuffle=given.shuffle,
                class_weight=given.class_weight,
                model=self._model,
                distribute=False,
            )
        self._epochs = self._handler.enumerate_epochs()
        self._fresh = True

    def epoch(self) -> Iterator[Any]:
        self._fresh = False
        iterator: Any = next(self._epochs, (None, None))[1]
        with self._handler.catch_stop_iteration():
            for _ in self._handler.steps() if iterator is not None else ():
                yield next(iterator)

    def skip(self) -> None:
        for _ in self.epoch():
            pass

    def rewind(self) -> None:
        if not self._fresh:
            self._epochs = self._handler.enumerate_epochs()


def _reduce_loss(
    original: Callable[..., Any], loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    def estimate() -> Any:
        value, step = original(loss, y_true, y_pred, sample_weight), replica.current()
        if step is None or value.shape.rank != 0:
            return value
        if loss.reduction == keras.losses.Reduction.SUM:
            value = losses.from_sum(value)
            if step.loss_depth > 1:  # The compiled loss multiplies what it reports by the replicas.
                replicas = tf.distribute.get_strategy().num_replicas_in_sync
                return losses.scale_gradient(value / replicas, replicas)
            return value
        mask = losses_utils.get_mask(y_pred)
        if mask is None:
            return value
        return losses.from_mean(value, tf.reduce_sum(tf.cast(mask, tf.float32)))

    return losses.weighted(estimate)


def _apply(
    original: Callable[..., Any], optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    summed = kwargs.get("skip_gradients_aggregation") or not kwargs.get(
        "experimental_aggregate_gradients", True
    )
    if summed or replica.current() is None or replica.is_alone():
        return original(optimizer, grads_and_vars, *args, **kwargs)
    grads, targets = zip(*grads_and_vars, strict=True)
    if not _is_built(optimizer):
        exchange.build_once(lambda: _build(optimizer, list(targets)))

    def update(gradients: list[Any]) -> Any:
        return original(optimizer, list(zip(gradients, targets, strict=True)), *args, **kwargs)

    return exchange.apply(update, grads, targets)


def _is_built(optimizer: Any) -> bool:
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return bool(getattr(inner, "_built", False) or getattr(inner, "_slots", None))


def _build(optimizer: Any, targets: list[Any]) -> None:
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    (inner.build if hasattr(inner, "build") else inner._create_all_weights)(targets)


class Legacy(Flavor):
    keras = keras
    repeats_arrays = True
    writers = {"ModelCheckpoint": "filepath", "CSVLogger": "filename", "TensorBoard": "log_dir"}  # noqa: RUF012

    def install(self, patches: Patches) -> None:
        for optimizer in _OPTIMIZERS:
            patches.wrap(optimizer, "apply_gradients", _apply)
        patches.wrap(keras.losses.Loss, "__call__", _reduce_loss)
        patches.wrap(compile_utils.LossesContainer, "__call__", losses.weighted)
        patches.wrap(losses_utils, "scale_loss_for_distribution", losses.unscaled)
        patches.wrap(keras.metrics.Mean, "update_state", losses.mean_of_steps)
        for name in ("save", "save_weights", "get_weights"):
            patches.wrap(keras.Model, name, saving.without_peers)
        patches.wrap(saving_lib, "save_model", saving.whole_file)

    def jit_asked(self, model: Any) -> Any:
        return model._jit_compile

    def converted(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
        converted: Callable[[Any], Any] = tf.__internal__.autograph.tf_convert(step, enabled)
        return converted

    def arrays(self, given: Input, model: Any) -> Any:
        adapter = data_adapter.select_data_adapter(given.x, given.y)
        if not issubclass(adapter, _ARRAY_ADAPTERS):
            return None
        rows = len(given.x) if adapter is _ARRAY_ADAPTERS[1] else len(tf.nest.flatten(given.x)[0])
        whole = replace(given, batch_size=rows, steps=None, shuffle=False, epochs=1)
        return batches.on_host(next(_Reader(whole, model).epoch()))

    def reader(self, given: Input, model: Any) -> _Reader:
        return _Reader(given, model)

    def split(self, data: tuple[Any, Any, Any], fraction: float) -> tuple[Any, Any]:
        train, validation = data_adapter.train_validation_split(data, validation_split=fraction)
        return train, validation

    def build(self, model: Any, piece: Any, *, training: bool) -> None:
        if not self.is_stock(model, "train_step" if training else "test_step"):
            return
        x, y, _ = data_adapter.unpack_x_y_sample_weight(piece)
        if (
            model.built
            and model.compiled_loss.built
            and (model.compiled_metrics.built or y is None)
        ):
            if training and not _is_built(model.optimizer):
                _build(model.optimizer, model.trainable_variables)
            return
        x, y = tf.nest.map_structure(
            lambda leaf: tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf, (x, y)
        )
        with variables.local_reads():
            predicted = model(x, training=False)
        if self.is_stock(model, "compute_loss"):
            model.compiled_loss.build(predicted)
        if y is not None:
            model.compiled_metrics.build(
                predicted, model.compiled_metrics._conform_to_outputs(predicted, y)
            )
        if training:
            _build(model.optimizer, model.trainable_variables)

    def own_state(self, layer: Any) -> list[Any]:
        return list(layer._non_trainable_weights)

    def is_optimizer(self, value: Any) -> bool:
        return isinstance(value, _OPTIMIZERS)

    def optimizer_variables(self, optimizer: Any) -> list[Any]:
        found = optimizer.variables
        return list(found if isinstance(found, list) else found())

    def steps_per_execution(self, model: Any) -> int:
        steps = model._steps_per_execution
        return 1 if steps is None else int(steps.numpy())

    def first_epoch(self, model: Any, given: int, steps: int | None) -> int:
        return int(model._maybe_load_initial_counters_from_ckpt(steps, given)[0])

    def in_order(self, model: Any, logs: dict[str, Any]) -> Any:
        return training.flatten_metrics_in_order(logs, model.metrics_names)

    def resets_on_batch(self, arguments: dict[str, Any]) -> bool:
        return bool(arguments["reset_metrics"])

    def assert_compiled(self, model: Any, method: str) -> None:
        model._assert_compile_was_called()
