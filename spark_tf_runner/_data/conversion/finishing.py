"""The last steps from a batch's arrays to the model's input: making tensors, `map_row` and `pad`.

Training and `predict` both take them here, so that they give the model the same tensors.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import tensorflow as tf

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._base.model_errors import gist_of
from spark_tf_runner._data.conversion import row_mapping
from spark_tf_runner._data.conversion.features import Options
from spark_tf_runner._data.conversion.row_mapping import RowMapper, Tensor, Tensors
from spark_tf_runner._data.conversion.tensors import Converter
from spark_tf_runner._data.conversion.values import Values, size_in_bytes, sliced
from spark_tf_runner._input.batching import batches
from spark_tf_runner.errors import ConfigError

# One converter for each tensor, nested as the model's input is.
Converters: TypeAlias = "Converter | dict[str, Converters]"
_LENGTHS = tf.TensorSpec([None], tf.int64)
# A dataset reads on after `map_row` has failed on a batch, until its buffers are full. So the
# latest batches are kept, to find the row among them.
_FEWEST_KEPT, _MOST_KEPT, _KEPT_BYTES = 8, 1024, 32 << 20


def float_type() -> str:
    """Return the type that real numbers get: float32, unless Keras is set to float64."""
    return "float64" if tf.keras.backend.floatx() == "float64" else "float32"


def _component_specs(converter: Converter) -> list[tf.TensorSpec]:
    dtype, levels = tf.as_dtype(converter.dtype), converter.shape.count(None)
    if converter.is_sparse:
        return [_LENGTHS, _LENGTHS, tf.TensorSpec([None], dtype)]
    return [*[_LENGTHS] * levels, tf.TensorSpec([None, *converter.shape[levels:]], dtype)]


def _tensor(converter: Converter, components: Iterator[tf.Tensor]) -> Tensor:
    parts = [next(components) for _ in _component_specs(converter)]
    if not converter.is_sparse:
        return row_mapping.ragged(*parts) if len(parts) > 1 else parts[0]
    lengths, indices, items = parts
    count = tf.size(lengths, tf.int64)
    places = tf.stack([tf.repeat(tf.range(count), lengths), indices], 1)
    return tf.SparseTensor(places, items, [count, *converter.shape])


def _padded(leaf: Tensor, pad: int) -> Tensor:
    if not pad or not isinstance(leaf, tf.RaggedTensor):
        return leaf
    return leaf.to_tensor(shape=[None, None if pad is True else pad, *leaf.shape[2:]])


class Finisher:
    """Makes batches of the features, and of the label and the weights if there are any.

    Attributes:
        converters: Those of all tensors, in the order in which the methods take their values.
        specs: They describe the arrays that `components` returns.
        is_plain: Whether those arrays are the finished tensors already.
        describe_row: Returns words by which the user can find the row that has these values.
    """

    def __init__(self, parts: Sequence[Converters], options: Options) -> None:
        self._parts, self._pad = tuple(parts), options.pad
        self.converters: list[Converter] = tf.nest.flatten(self._parts)
        self.specs = tuple(spec for each in self.converters for spec in _component_specs(each))
        self.is_plain = options.map_row is None and len(self.specs) == len(self.converters)
        self._map_rows: Callable[[Tensors], Tensors] = lambda features: features
        self._shapes: list[tf.TensorShape] | None = None
        self.describe_row: Callable[[Sequence[Values]], str] = lambda row: "a row"
        self._latest = None if options.map_row else collections.deque[Sequence[Values]](maxlen=0)
        if options.map_row is not None:
            traced = self._traced(lambda *flat: self.assemble(*flat)[0]).structured_outputs
            specs = tf.nest.map_structure(tf.type_spec_from_value, traced)
            self._map_rows = RowMapper(options.map_row, specs, pads=bool(options.pad))

    def _traced(self, function: Callable[..., object]) -> tf.types.experimental.ConcreteFunction:
        with tf.init_scope(), tf.device("CPU:0"):
            return tf.function(function, autograph=False).get_concrete_function(*self.specs)

    def components(self, values: Sequence[Values]) -> tuple[Array, ...]:
        if self._latest is None:
            fitting = _KEPT_BYTES // (sum(map(size_in_bytes, values)) + 1)
            self._latest = collections.deque(maxlen=min(max(fitting, _FEWEST_KEPT), _MOST_KEPT))
        self._latest.append(values)
        return self._components(values)

    def _components(self, values: Sequence[Values]) -> tuple[Array, ...]:
        pairs = zip(self.converters, values, strict=True)
        return tuple(array for converter, each in pairs for array in converter.components(each))

    def assemble(self, *components: tf.Tensor) -> tuple[Tensors, ...]:
        """Return the tensors as the columns have them. It is meant to be traced."""
        flat = iter(components)
        tensors = [_tensor(each, flat) for each in self.converters]
        return tuple(tf.nest.pack_sequence_as(self._parts, tensors))

    def finish(self, features: Tensors, *others: Tensors) -> Tensors:
        """Return a dataset's element, from what `assemble` gave. It is meant to be traced."""
        parts = (self._map_rows(features), *others)
        parts = tf.nest.map_structure(lambda leaf: _padded(leaf, self._pad), parts)
        for leaf, shape in zip(tf.nest.flatten(parts), self._shapes or (), strict=False):
            if leaf.shape.rank is None:
                leaf.set_shape(shape)
        return parts if others else parts[0]

    def from_components(self, *components: tf.Tensor) -> Tensors:
        return self.finish(*self.assemble(*components))

    @functools.cached_property
    def _function(self) -> tf.types.experimental.ConcreteFunction:
        return self._traced(self.from_components)

    @property
    def pads_to_longest(self) -> bool:
        """Whether the shape of a finished row depends on the other rows of its batch."""
        if not self._pad or self.is_plain:
            return False
        leaves = tf.nest.flatten(self._function.structured_outputs)
        return not all(each.shape[1:].is_fully_defined() for each in leaves)

    def learn_ranks(self, example: Callable[[], Sequence[Values]]) -> None:
        """Find the number of axes from real rows, where tracing `map_row` does not show it."""
        if self.is_plain:
            return
        if any(x.shape.rank is None for x in tf.nest.flatten(self._function.structured_outputs)):
            leaves = tf.nest.flatten(self(example()))
            self._shapes = [tf.TensorShape([None] * len(each.shape)) for each in leaves]
            del self._function

    def __call__(self, values: Sequence[Values]) -> Tensors:
        """Return a finished batch, in which dense tensors are NumPy arrays."""
        arrays = self.components(values)
        if self.is_plain:
            parts = tf.nest.pack_sequence_as(self._parts, arrays)
            return parts if len(parts) > 1 else parts[0]
        try:
            return batches.on_host(self._run(arrays))
        except tf.errors.OpError:
            self.explain_latest()
            raise

    def _run(self, arrays: Sequence[Array]) -> Tensors:
        with tf.device("CPU:0"):
            given = [tf.constant(x, spec.dtype) for x, spec in zip(arrays, self.specs, strict=True)]
            return self._function(*given)

    def _fails_on(self, values: Sequence[Values]) -> bool:
        arrays = self._components(values)
        try:
            if len(arrays[0]):
                self._run(arrays)
        except tf.errors.OpError:
            return True
        return False

    def _shapes_of(self, row: Sequence[Values]) -> tuple[tf.TensorShape, ...]:
        """Those of the finished row. If `map_row` fails on it, the error names the row."""
        try:
            return tuple(each.shape for each in tf.nest.flatten(self._run(self._components(row))))
        except tf.errors.OpError as error:
            names = [name for x in tf.nest.flatten(self._parts[0]) for name in x.names]
            raise ConfigError(
                f"map_row failed on {', '.join(map(repr, names))} in {self.describe_row(row)}: "
                f"{gist_of(error)}\nCorrect that row, or filter it out in Spark."
            ) from None

    def explain_latest(self) -> None:
        """Raise an error that names the cause, if `map_row` fails on one of the latest batches."""
        for batch in filter(self._fails_on, list(self._latest or ())):
            places = range(len(self._components(batch)[0]))
            rows = ([sliced(each, at, at + 1) for each in batch] for at in places)
            if len(set(map(self._shapes_of, rows))) > 1 and not self._pad:
                raise ConfigError(row_mapping.UNEVEN) from None
