"""Running a model over Arrow batches for `predict`, inside one of Spark's own Python processes."""

from __future__ import annotations

import math
import os
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, cast

import numpy as np
import pyarrow as pa

from spark_tf_runner._base import gpu_facts
from spark_tf_runner._base.array_types import Array
from spark_tf_runner._base.model_errors import REFUSALS, gist_of, unpadded_input
from spark_tf_runner._data.conversion import columns, features, tensors, values
from spark_tf_runner._data.conversion.column_stats import ColumnStats
from spark_tf_runner._data.conversion.columns import ITEMS
from spark_tf_runner._data.prediction import scoring_process
from spark_tf_runner._data.prediction.scoring_gpus import GpuSource
from spark_tf_runner._patches import environment
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from spark_tf_runner._data.conversion.finishing import Finisher

# One output of a model. On the driver it may be symbolic.
Tensor: TypeAlias = "Array | tf.Tensor | tf.RaggedTensor | keras.KerasTensor"
# One tensor, or dicts of tensors to any depth. A dict becomes a struct in Spark.
NamedTensors: TypeAlias = "Tensor | dict[str, NamedTensors]"
# What a model returns.
Outputs: TypeAlias = "Tensor | Sequence[Outputs] | Mapping[str, Outputs]"

_CACHED_NUMBERS, _LEAST_PIECE = 1 << 21, 32  # For a layer's output, and for the rows of a piece.
# A task sees only some rows, which may lie close together in a column whose range is wide. So it
# stops only if whole units are lost, and much of the range.
_SPREAD_IN_A_TASK = {"most_lost": 0.1, "least_error": 0.5}


class Model(Protocol):
    def predict_on_batch(self, x: object) -> Outputs: ...


@dataclass(frozen=True)
class Description:
    """How rows become the model's input.

    Attributes:
        lengths: The least and the greatest length of the lists or vectors at some paths. Where
            the two differ, the lists are ragged in every batch, whatever that batch holds.
        names: Those that the user has given the columns.
    """

    selection: features.Selection
    pad: int
    float_type: str
    lengths: Mapping[str, list[int]]
    names: Sequence[str]


def _rows_that_fit_the_cache(model: Any) -> int | None:
    """Return how many rows to give the model at once, or None if its batches must stay whole.

    Only Keras's own layers are sure to treat rows apart.
    """
    import tensorflow as tf

    layers = list(getattr(model, "_flatten_layers", list)())
    is_own = [type(each).__module__.startswith(("keras.", "tf_keras.")) for each in layers]
    is_opaque = any(type(x).__name__ == "Lambda" or getattr(x, "stateful", False) for x in layers)
    if not (layers and all(is_own)) or is_opaque or tf.config.list_physical_devices("GPU"):
        return None
    outputs = tf.nest.flatten([getattr(each, "output", None) for each in layers])
    shapes = [tuple(each.shape) for each in outputs if each is not None]
    if not shapes or any(each[:1] != (None,) for each in shapes):
        return None
    largest = max(math.prod(size or 1 for size in each) for each in shapes)
    return max(_LEAST_PIECE, _CACHED_NUMBERS // largest)


class Predictor:
    """A model, and what makes its input."""

    def __init__(
        self, model: Model, description: Description, map_row: features.MapRow | None
    ) -> None:
        self._model, self._description = model, description
        self._options = features.Options(map_row, description.pad)
        self._tensors = features.tensors_of(description.selection)
        self._piece_rows = _rows_that_fit_the_cache(model)
        self._finishers: dict[object, Finisher] = {}

    def measure(self, batch: pa.RecordBatch) -> ColumnStats:
        stats = ColumnStats()
        stats.add(batch, {part.path[0] for each in self._tensors for part in each.parts})
        return stats

    def converters(self, stats: ColumnStats) -> list[tensors.Converter]:
        """This raises if the rows that were measured cannot become the tensors."""
        for path, bounds in self._description.lengths.items():
            stats.widen_bounds(path, bounds)
        return [tensors.Converter(x, stats, self._description.float_type) for x in self._tensors]

    def misfit(self, converters: Sequence[tensors.Converter]) -> str | None:
        """Words for the first tensor whose shape is not the one that the model says it takes."""
        from spark_tf_runner._data.prediction import model_inputs

        for tensor, each in zip(self._tensors, converters, strict=True):
            if not (tensor.is_padded or model_inputs.fits(each.shape, tensor)):
                return (
                    f"A row of {', '.join(map(repr, each.names))} has the shape {each.shape}, but "
                    f"the model takes {tensor.taken_shape}. Check the features, or reshape them "
                    "with map_row."
                )
        return None

    def _unfolded(self, x: NamedTensors) -> NamedTensors:
        import tensorflow as tf

        from spark_tf_runner._data.prediction import model_inputs

        def unfold(leaf: Tensor, tensor: features.TensorColumns) -> Tensor:
            if not isinstance(leaf, np.ndarray):
                return leaf
            shape = model_inputs.unfolded(leaf.shape[1:], tensor)
            return leaf.reshape(len(leaf), *(size or 0 for size in shape))

        selection = self._description.selection
        return x if self._options.map_row else tf.nest.map_structure(unfold, x, selection)

    def traced_outputs(self) -> NamedTensors:
        """Return the model's outputs as symbols, for a stream, of which no row can be had."""
        import tensorflow as tf

        model = cast(Any, self._model)
        built_for = (model.get_build_config() or {}).get("input_shape")
        width = built_for[-1] if isinstance(built_for, list | tuple) and built_for else None
        stats = ColumnStats()
        for tensor in self._tensors:
            length = width - len(tensor.parts) + 1 if isinstance(width, int) else 2
            for part in tensor.parts:
                for path in [*columns.list_paths(part), columns.path_text(part.path)]:
                    stats.widen_bounds(path, [max(length, 1)] * 2)
        finisher = self._finisher(self.converters(stats))
        call = tf.function(lambda *x: model(finisher.from_components(*x), training=False))
        try:
            return named_outputs(call.get_concrete_function(*finisher.specs).structured_outputs)
        except REFUSALS as error:
            raise ConfigError(
                "A stream has no row to try the model on, and the shapes of its inputs are not "
                "known. Pass keras.Model(inputs, model(inputs)), with a keras.Input for each.\n"
                f"{gist_of(error)}"
            ) from None

    def _finisher(self, converters: list[tensors.Converter]) -> Finisher:
        import tensorflow as tf

        from spark_tf_runner._data.conversion.finishing import Finisher

        key = tuple((each.shape, each.gives_entries) for each in converters)
        if key not in self._finishers:
            nested = tf.nest.pack_sequence_as(self._description.selection, converters)
            self._finishers[key] = Finisher([nested], self._options)
        return self._finishers[key]

    def _pieces(self, x: NamedTensors) -> list[NamedTensors]:
        import tensorflow as tf

        leaves, size = tf.nest.flatten(x), self._piece_rows
        if size is None or not all(isinstance(each, np.ndarray) for each in leaves):
            return [x]
        starts = range(0, len(leaves[0]), size)
        return [tf.nest.pack_sequence_as(x, [y[at : at + size] for y in leaves]) for at in starts]

    def outputs(
        self, rows: pa.RecordBatch, stats: ColumnStats, batch_size: int
    ) -> Iterator[NamedTensors]:
        """Yield the model's outputs for each batch of these rows, which `stats` is of."""
        import tensorflow as tf

        converters = self.converters(stats)
        finish, names = self._finisher(converters), getattr(self._model, "output_names", None)
        converted = [each.convert(rows) for each in converters]

        def describe(row: Sequence[values.Values]) -> str:
            for at in range(len(rows)):
                if all(
                    map(values.is_equal, (values.sliced(x, at, at + 1) for x in converted), row)
                ):
                    return f"this row{columns.short_values(rows, at, self._description.names)}"
            return "a row"

        finish.describe_row = describe
        for start in range(0, len(rows), batch_size):
            x = finish([values.sliced(each, start, start + batch_size) for each in converted])
            x = tf.nest.map_structure(_as_keras_takes_it, self._unfolded(x))
            try:
                outputs = [self._model.predict_on_batch(each) for each in self._pieces(x)]
            except (*REFUSALS, tf.errors.InvalidArgumentError) as error:
                has_lists = any(ITEMS in part.path for x in self._tensors for part in x.parts)
                is_ragged = any(isinstance(each, tf.RaggedTensor) for each in tf.nest.flatten(x))
                if is_ragged:
                    raise unpadded_input(error) from None
                if misfit := self.misfit(converters):
                    pad = " If its lists differ in length, pass pad=." * has_lists
                    raise ConfigError(misfit + pad) from None
                states_no_shape = all(each.taken_shape is None for each in self._tensors)
                if has_lists and states_no_shape and not self._description.pad:
                    raise ConfigError(
                        f"The model failed on these features: {gist_of(error)}\nIf their lists "
                        "differ in length, pass pad= with the length that it was built for."
                    ) from error
                raise
            yield from (named_outputs(each, names) for each in outputs)


def _as_keras_takes_it(leaf: Tensor) -> Tensor:
    import tensorflow as tf

    holds_strings = isinstance(leaf, np.ndarray) and leaf.dtype.hasobject
    return tf.constant(leaf, tf.string) if holds_strings else leaf


def named_outputs(outputs: Outputs, names: Sequence[str] | None = None) -> NamedTensors:
    """Return a single output as it is, and several as a dict, under `names` if those fit."""
    if isinstance(outputs, Mapping):
        return {str(name): named_outputs(outputs[name]) for name in sorted(outputs)}
    if not isinstance(outputs, list | tuple):
        return outputs
    if len(outputs) == 1:
        return named_outputs(outputs[0])
    if names is None or len(set(names)) != len(outputs):
        names = [f"output_{at}" for at in range(len(outputs))]
    return {name: named_outputs(each) for name, each in zip(names, outputs, strict=True)}


def _as_arrow(value: NamedTensors, kind: pa.DataType) -> pa.Array:
    if pa.types.is_struct(kind):
        children = [_as_arrow(value[each.name], each.type) for each in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind))
    if hasattr(value, "row_splits"):
        ragged: tf.RaggedTensor = value
        offsets = pa.array(ragged.row_splits.numpy(), pa.int32())
        return pa.ListArray.from_arrays(offsets, _as_arrow(ragged.values, kind.value_type), kind)
    array = np.asarray(value)
    if not pa.types.is_list(kind):
        if array.dtype == np.uint64 and array.max(initial=0) >> np.uint64(63):
            raise ConfigError("The model gave a uint64 that Spark's long cannot hold. Cast it.")
        return pa.array(array.reshape(len(array)).astype(kind.to_pandas_dtype()), kind)
    rows, width, *rest = array.shape
    items = _as_arrow(array.reshape(rows * width, *rest), kind.value_type)
    return pa.ListArray.from_arrays(pa.array(np.arange(rows + 1) * width, pa.int32()), items, kind)


@dataclass(frozen=True)
class Scorer:
    """All that a Spark task needs to add a model's output to its rows.

    Attributes:
        fetch_model: Returns a pickled call that returns the model.
        model_key: The name under which a Python process keeps the loaded model for later tasks.
        map_row: The pickled function, if there is one.
        output_type: The type of the new column.
        batch_size: The most rows that the model gets at once.
        gpus: Where the task's GPU comes from.
    """

    fetch_model: Callable[[], bytes] = field(repr=False)
    model_key: uuid.UUID
    description: Description
    map_row: bytes | None = field(repr=False)
    output_type: pa.DataType
    batch_size: int
    gpus: GpuSource
    is_stream: bool
    key: uuid.UUID = field(default_factory=uuid.uuid4)

    def predictor(self) -> Predictor:
        from pyspark.ml.model_cache import ModelCache

        if ModelCache.get(self.model_key) is None:
            ModelCache.add(self.model_key, pickle.loads(self.fetch_model())())
        model = cast(Model, ModelCache.get(self.model_key))
        if (predictor := _latest.get(self.key)) is None:
            map_row = None if self.map_row is None else pickle.loads(self.map_row)
            _latest.clear()
            predictor = _latest[self.key] = Predictor(model, self.description, map_row)
        return predictor

    def score(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the rows of the batches with one more column, `output`."""
        from pyspark import TaskContext

        task = TaskContext.get()
        assert task is not None, "Only a Spark task scores rows."
        granted = {name: each.addresses for name, each in task.resources().items()}
        variables = {
            **gpu_facts.memory_growth(),
            "TF_NUM_INTRAOP_THREADS": os.environ.get("TF_NUM_INTRAOP_THREADS", str(task.cpus())),
            "CUDA_VISIBLE_DEVICES": self.gpus.for_task(granted),
        }
        if granted.get(self.gpus.resource_name):
            yield from scoring_process.score(self, batches, variables)
            return
        # Spark reuses this process for other tasks, which must find its environment unchanged.
        with environment(variables):
            yield from self.score_here(batches)

    def score_here(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        so_far = None
        for rows in filter(len, batches):
            stats = self.predictor().measure(rows)
            so_far = ColumnStats.merged(x.summary() for x in (so_far, stats) if x is not None)
            outputs = self.predictor().outputs(rows, stats, self.batch_size)
            column = pa.concat_arrays([_as_arrow(each, self.output_type) for each in outputs])
            yield self.with_output(rows, column)
        if so_far is not None and not self.is_stream:
            for each in self.predictor().converters(stats):
                each.require_spread(so_far, **_SPREAD_IN_A_TASK)

    @staticmethod
    def with_output(rows: pa.RecordBatch, column: pa.Array) -> pa.RecordBatch:
        return pa.record_batch([*rows.columns, column], [*rows.schema.names, "output"])


# It saves this process's next task of the same job from tracing `map_row` again.
_latest: dict[uuid.UUID, Predictor] = {}
