"""The adapter for tf-keras, the Keras 2 that `TF_USE_LEGACY_KERAS=1` selects.

The registry lists the private names that it imports.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras.src.engine import data_adapter, training
from tf_keras.src.mixed_precision import loss_scale_optimizer

from spark_tf_runner._input.batching import batch_specs, batches
from spark_tf_runner._input.batching.batches import BatchData, Leaf
from spark_tf_runner._input.pipelines.dataset_sources import static_rows
from spark_tf_runner._input.pipelines.replay import Replay, needed_by
from spark_tf_runner._keras.adapter import Arguments, Data, Input, KerasAdapter, Result
from spark_tf_runner._keras.compat import tf_keras_hooks
from spark_tf_runner._keras.keras_types import Logs, Variable
from spark_tf_runner._strategy import extended, scopes

_OPTIMIZERS = (
    keras.optimizers.Optimizer,
    keras.optimizers.legacy.Optimizer,
    loss_scale_optimizer.LossScaleOptimizer,
    loss_scale_optimizer.LossScaleOptimizerV3,
)
_ARRAY_ADAPTERS = (data_adapter.TensorLikeDataAdapter, data_adapter.ListsOfScalarsDataAdapter)


class _Reader:
    """tf-keras's own iteration over the input, in this process and without a strategy."""

    def __init__(self, given: Input, model: keras.Model | None) -> None:
        self._given, self._model = given, model
        self._open()
        self.steps: int | None = self._handler.inferred_steps and int(self._handler.inferred_steps)
        self.continues = not self._handler._adapter.should_recreate_iterator()
        self.rows = static_rows(given.x) if isinstance(given.x, tf.data.Dataset) else None

    def _open(self) -> None:
        given = self._given
        with scopes.no_strategy():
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

    def epoch(self) -> Iterator[BatchData]:
        self._fresh = False
        iterator: tf.data.Iterator = next(self._epochs, (None, None))[1]
        with self._handler.catch_stop_iteration():
            for _ in self._handler.steps() if iterator is not None else ():
                yield next(iterator)

    def replay(self) -> Replay:
        return needed_by(self._given.x, continues=self.continues)

    def skip(self) -> Iterator[object]:
        return iter(()) if self.replay() is Replay.NOTHING else self.epoch()

    def rewind(self) -> None:
        if not self._fresh:
            self._epochs = self._handler.enumerate_epochs()


def _stand_in(leaf: Leaf, rows: int | None) -> Leaf:
    """Return a placeholder in the place of an array, so that tracing the model runs nothing."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    spec: tf.TensorSpec = batch_specs.exact_specs(leaf, rows)
    return tf.compat.v1.placeholder(spec.dtype, spec.shape)


class TfKeras(KerasAdapter):
    repeats_arrays = True
    writers = {"ModelCheckpoint": "filepath", "CSVLogger": "filename", "TensorBoard": "log_dir"}  # noqa: RUF012

    def __init__(self) -> None:
        self.keras = keras

    def jit_asked(self, model: keras.Model) -> bool | None:
        asked: bool | None = model._jit_compile
        return asked

    def converted(self, step: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        return extended.converted(step)

    def arrays(self, given: Input, model: keras.Model) -> BatchData:
        chosen = data_adapter.select_data_adapter(given.x, given.y)
        if not issubclass(chosen, _ARRAY_ADAPTERS):
            return None
        rows = len(given.x) if chosen is _ARRAY_ADAPTERS[1] else len(tf.nest.flatten(given.x)[0])
        whole = replace(given, batch_size=rows, steps=None, shuffle=False, epochs=1)
        return batches.on_host(next(_Reader(whole, model).epoch()))

    def reader(self, given: Input, model: keras.Model | None) -> _Reader:
        return _Reader(given, model)

    def dataset(self, given: Input) -> tf.data.Dataset:
        return _Reader(given, None)._handler._dataset

    def standardizer(self, given: Input) -> Callable[[object], object] | None:
        return None if given.class_weight else lambda batch: batch

    def split(self, data: Data, fraction: float) -> tuple[Data, Data]:
        train, validation = data_adapter.train_validation_split(data, validation_split=fraction)
        return train, validation

    def build_from(
        self, model: keras.Model, piece: BatchData, rows: int | None, *, training: bool
    ) -> None:
        if not self.is_stock(model, "train_step" if training else "test_step"):
            return
        x, y, _ = data_adapter.unpack_x_y_sample_weight(piece)
        if (
            model.built
            and model.compiled_loss.built
            and (model.compiled_metrics.built or y is None)
        ):
            if training and not tf_keras_hooks.is_built(model.optimizer):
                tf_keras_hooks.build(model.optimizer, model.trainable_variables)
            return
        # The model is only traced, since running it would change a stateful RNN's state. Plain
        # tf-keras also traces it once more to build these, which moves its layers' seeds on.
        with tf.__internal__.FuncGraph("building").as_default():
            x, y = tf.nest.map_structure(lambda leaf: _stand_in(leaf, rows), (x, y))
            predicted = model(x, training=training)
        if self.is_stock(model, "compute_loss"):
            model.compiled_loss.build(predicted)
        if y is not None:
            model.compiled_metrics.build(
                predicted, model.compiled_metrics._conform_to_outputs(predicted, y)
            )
        if training:
            tf_keras_hooks.build(model.optimizer, model.trainable_variables)

    def is_optimizer(self, value: object) -> bool:
        return isinstance(value, _OPTIMIZERS)

    def optimizer_variables(self, optimizer: keras.optimizers.Optimizer) -> list[Variable]:
        found = optimizer.variables
        return list(found if isinstance(found, list) else found())

    def steps_per_execution(self, model: keras.Model) -> int:
        steps = model._steps_per_execution
        return 1 if steps is None else int(steps.numpy())

    def first_epoch(self, model: keras.Model, given: int, steps: int | None) -> int:
        return int(model._maybe_load_initial_counters_from_ckpt(steps, given)[0])

    def in_order(self, model: keras.Model, logs: Logs) -> object:
        return training.flatten_metrics_in_order(logs, model.metrics_names)

    def resets_on_batch(self, asked: bool | None) -> bool:
        return bool(asked)

    def assert_compiled(self, model: keras.Model, method: str) -> None:
        model._assert_compile_was_called()
