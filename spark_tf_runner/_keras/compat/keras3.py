"""The adapter for Keras 3. The registry lists the private names that it imports."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing
from keras.src.trainers.trainer import model_supports_jit

from spark_tf_runner._input.batching import batch_specs, batches
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.pipelines.dataset_sources import static_rows
from spark_tf_runner._input.pipelines.replay import Replay, needed_by
from spark_tf_runner._keras import quiet_warnings
from spark_tf_runner._keras.adapter import JIT_ATTRIBUTE, Data, Input, KerasAdapter
from spark_tf_runner._keras.compat import keras3_hooks
from spark_tf_runner._keras.keras_types import Logs, Variable
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._patches.entries import installed_version

_NO_STRATEGY = types.SimpleNamespace(experimental_distribute_dataset=lambda dataset: dataset)


def _adapter_arguments(given: Input) -> dict[str, object]:
    return {
        "x": given.x,
        "y": given.y,
        "sample_weight": given.sample_weight,
        "batch_size": given.batch_size,
        "steps_per_epoch": given.steps,
        "shuffle": given.shuffle,
        "class_weight": given.class_weight,
    }


class _Reader:
    """Keras's own iterator. A seeded shuffle's order depends on when a dataset is opened anew."""

    def __init__(self, given: Input) -> None:
        with quiet_warnings.in_this_thread("`shuffle=True` was passed"):  # It is the default.
            self._epochs = TFEpochIterator(_NO_STRATEGY, **_adapter_arguments(given))
        if given.steps:  # Keras's cap has been applied already, before rounding up.
            self._epochs.steps_per_epoch = given.steps
        self._given = given
        self._dataset = self._epochs._distributed_dataset
        self.steps: int | None = self._epochs.num_batches
        self._length = self.steps  # Otherwise it is known once an epoch has been read.
        self.continues = bool(given.steps) and not isinstance(given.x, keras.utils.PyDataset)
        self.rows = static_rows(self._dataset) if isinstance(given.x, tf.data.Dataset) else None

    def epoch(self) -> Iterator[BatchData]:
        count = 0
        with self._epochs.catch_stop_iteration():
            for *_, iterator in self._epochs:
                yield next(iterator)
                count += 1
        self._length = count

    def replay(self) -> Replay:
        return needed_by(self._given.x, continues=self.continues)

    def skip(self) -> Iterator[object]:
        needed = self.replay()
        if needed is Replay.OPEN and self._length:
            with self._epochs.catch_stop_iteration():
                for step, (*_, iterator) in enumerate(self._epochs):
                    if step == self._length:  # Unless Keras meets the end, it opens another pass.
                        raise StopIteration
                    yield None if step else next(iterator)
        elif needed is not Replay.NOTHING:
            yield from self.epoch()

    def rewind(self) -> None:
        self._epochs.reset()


def _build(model: keras.Model, piece: BatchData, rows: int | None) -> None:
    """Keras's own symbolic build would put dense tensors in the place of ragged and sparse ones."""
    composites = (tf.RaggedTensor, tf.SparseTensor)
    if not any(isinstance(leaf, composites) for leaf in tf.nest.flatten(piece)):
        model._symbolic_build(data_batch=batch_specs.exact_specs(piece, rows))
        return

    def as_tensor(leaf: object) -> object:
        return tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf

    def forward() -> None:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(
            tf.nest.map_structure(as_tensor, piece)
        )
        predicted = model(x, training=False)
        model.compute_metrics(x, y, predicted, sample_weight=weights)
        model._compute_loss(x, y, predicted, sample_weight=weights, training=False)

    parts = (model, model._compile_loss, model._compile_metrics)
    if not all(part is None or part.built for part in parts):
        backend.compute_output_spec(forward)
    if model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


class Keras3(KerasAdapter):
    repeats_arrays = False
    writers = {  # noqa: RUF012
        "ModelCheckpoint": "filepath",
        "CSVLogger": "filename",
        "TensorBoard": "log_dir",
        "BackupAndRestore": "backup_dir",
    }

    def __init__(self) -> None:
        self.keras = keras
        version = installed_version("keras")
        self._resets_on_batch = version >= (3, 15)
        self.traces_first_size = version >= (3, 16)

    def jit_asked(self, model: keras.Model) -> bool | str | None:
        asked: bool | str | None = vars(model).get(JIT_ATTRIBUTE, "auto")
        return asked if asked == "auto" else asked and bool(model_supports_jit(model))

    def compiles_on_gpus(self, model: keras.Model) -> bool:
        return bool(self.jit_asked(model) and model_supports_jit(model))

    def shared_state(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(global_state.GLOBAL_STATE_TRACKER)
        return state

    def prepare_step(self, model: keras.Model, patches: Patches) -> None:
        keras3_hooks.prepare_step(model, list(self.optimizers(model).values()), patches)

    def arrays(self, given: Input, model: keras.Model) -> BatchData:
        if not array_data_adapter.can_convert_arrays((given.x, given.y, given.sample_weight)):
            return None
        inputs = data_adapters.get_data_adapter(**_adapter_arguments(given))._inputs

        sparse: list[object] = []

        def convert(leaf: object) -> object:
            if leaf is None or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub"):
                return leaf
            converted = array_slicing.convert_to_sliceable(leaf, target_backend="tensorflow")
            if isinstance(converted, array_slicing.TensorflowSparseWrapper):
                sparse.append(leaf)
                return None
            return converted

        data = keras.tree.lists_to_tuples(tf.nest.map_structure(convert, inputs))
        return None if sparse else batches.on_host(data)

    def reader(self, given: Input, model: keras.Model | None) -> _Reader:
        return _Reader(given)

    def dataset(self, given: Input) -> tf.data.Dataset:
        return _Reader(given)._dataset

    def standardizer(self, given: Input) -> Callable[[object], object] | None:
        with quiet_warnings.in_this_thread("`shuffle=True` was passed"):
            adapter = data_adapters.get_data_adapter(**_adapter_arguments(given))
        return getattr(adapter, "_standardize_batch", None)

    def split(self, data: Data, fraction: float) -> tuple[Data, Data]:
        train, validation = array_slicing.train_validation_split(data, validation_split=fraction)
        return train, validation

    def build_from(
        self, model: keras.Model, piece: BatchData, rows: int | None, *, training: bool
    ) -> None:
        if self.is_stock(model, "train_step" if training else "test_step"):
            # Keras builds with training=False, which a model that only trains need not allow.
            with contextlib.suppress(*[Exception] * (model.built and training)):
                _build(model, piece, rows)
                return
        # Such a model need not have a call() or a loss; what is missing is built as it is traced.
        # That includes the optimizer, as only the step knows which variables it is for.
        with Patches() as patches, contextlib.suppress(Exception):
            patches.set_on(model, registry.KERAS3_OPTIMIZER, None)
            _build(model, piece, rows)

    def is_optimizer(self, value: object) -> bool:
        return isinstance(value, keras.optimizers.Optimizer)

    def optimizer_variables(self, optimizer: keras.Optimizer) -> list[Variable]:
        return list(optimizer.variables)

    def steps_per_execution(self, model: keras.Model) -> int:
        return int(model.steps_per_execution)

    def epoch_steps(self, model: keras.Model, asked: int | None) -> tuple[int | None, int | None]:
        """Keras finishes the execution in which an epoch's last step falls."""
        cap = getattr(keras.config, "max_steps_per_epoch", lambda: None)()  # Keras 3.9 has none.
        steps = min(asked or cap, cap) if cap else asked
        group = self.steps_per_execution(model)
        return steps, -(-steps // group) * group if steps and steps > 0 else None

    def first_epoch(self, model: keras.Model, given: int, steps: int | None) -> int:
        return int(model._initial_epoch or given)

    def in_order(self, model: keras.Model, logs: Logs) -> object:
        return model._flatten_metrics_in_order(logs)

    def resets_on_batch(self, asked: bool | None) -> bool:
        return self._resets_on_batch

    def assert_compiled(self, model: keras.Model, method: str) -> None:
        model._assert_compile_called(method)
