"""What the ranks' `tf.data` pipelines were built from, which is read without running them.

A stage is one dataset of a pipeline. A source is a stage that holds arrays or names of files.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._input.batching import batches, file_hashes, hashing
from spark_tf_runner._input.pipelines import map_functions
from spark_tf_runner._patches import registry

MAPS = {"MapDataset", "ParallelMapDataset"}
_MOST_NUMBERS = 1 << 24  # A longer range counts as no source of rows.
_READABLE = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)

_SourceArray: TypeAlias = "Array | tf.RaggedTensor | tf.SparseTensor"
# A hash for each row, and a mask of the rows whose content is known. Not every file is read.
_RowHashes: TypeAlias = tuple[hashing.Hashes, NDArray[np.bool_]]


class Sources:
    """All the sources of a pipeline.

    Attributes:
        arrays: All that they hold. A label usually comes last.
        as_given: A digest of their arrays, in which a file counts by its name.
        content: A digest of the files that this host has, or None if it has none of them.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset, stages = dataset, list(stages_of(dataset))
        self._by_stage = {id(x): _Source(arrays) for x in stages if (arrays := arrays_of(x))}
        self.arrays = [each for source in self._by_stage.values() for each in source.arrays]
        files = [each for source in self._by_stage.values() for each in source.files.values()]
        ranges = [_bounds(each) for each in stages if kind(each) == "RangeDataset"]
        self.as_given = hashing.digest([[x.arrays for x in self._by_stage.values()], ranges])
        self.content = hashing.digest(files) if files else None

    def rows(self) -> hashing.Hashes:
        """A hash for each row whose content is known."""
        hashes, known = _rows(self._dataset, self._by_stage)
        return hashes[known]

    def hide_the_rows(self) -> bool:
        """Whether Python code makes or picks the rows, so that only reading can show them."""
        in_python = [x for x in stages_of(self._dataset) if _calls_python(x)]
        only_numbers_them = all(
            isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind in "iu" for x in self.arrays
        )
        return any(only_numbers_them or kind(each) not in MAPS for each in in_python)


def _bounds(stage: tf.data.Dataset) -> list[int]:
    return [int(each) for each in (stage._start, stage._stop, stage._step)]


def size_in_bytes(dataset: tf.data.Dataset) -> int:
    """About how much memory the arrays in its sources take."""
    return sum(batches.size_in_bytes(arrays_of(stage)) for stage in stages_of(dataset))


class _Source:
    """The arrays of one source, in which a file's path stands for its content."""

    def __init__(self, arrays: list[_SourceArray]) -> None:
        self.arrays = arrays
        self.files = {
            index: files
            for index, array in enumerate(arrays)
            if isinstance(array, np.ndarray) and array.dtype.hasobject
            if (files := file_hashes.read(array.ravel().tolist())) is not None
        }

    def rows(self) -> _RowHashes:
        columns = [
            self.files[index].reshape(array.shape) if index in self.files else array
            for index, array in enumerate(self.arrays)
        ]
        hashes = hashing.of_rows(columns)
        read = [columns[index].reshape(len(hashes), -1).any(axis=1) for index in self.files]
        return hashes, functools.reduce(np.logical_and, read, np.ones(len(hashes), bool))


def _rows(stage: tf.data.Dataset, sources: dict[int, _Source]) -> _RowHashes:
    """The rows of all the stage's sources: side by side after a `zip`, or else end to end."""
    if id(stage) in sources:
        return sources[id(stage)].rows()
    if kind(stage) == "RangeDataset" and int(stage.cardinality()) in range(_MOST_NUMBERS):
        return _Source([np.arange(*_bounds(stage))]).rows()
    found = [rows for each in parents_with_rows(stage) if len((rows := _rows(each, sources))[0])]
    if not found:
        return np.zeros(0, np.uint64), np.zeros(0, bool)
    hashes, known = zip(*found, strict=True)
    if kind(stage) == "ZipDataset" and len(set(map(len, hashes))) == 1:
        return hashing.joined(hashes), np.all(known, axis=0)
    return np.concatenate(hashes), np.concatenate(known)


def kind(stage: tf.data.Dataset) -> str:
    """The name of TensorFlow's own class, also for a subclass of it."""
    own = next(each for each in type(stage).__mro__ if each.__module__.startswith("tensorflow."))
    return own.__name__.lstrip("_")


def parents_of(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    if isinstance(stage, registry.V1_DATASET.get()):
        return [stage._dataset]
    names = getattr(stage, "_filenames", None)  # Not every reader counts them among its inputs.
    return [names] if isinstance(names, tf.data.Dataset) else list(stage._inputs())


def parents_with_rows(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The same without the input that only chooses among the others."""
    return getattr(stage, "_data_inputs", None) or parents_of(stage)


def stages_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """The dataset, and then all that it was made from."""
    yield dataset
    for parent in parents_of(dataset):
        yield from stages_of(parent)


def arrays_of(stage: tf.data.Dataset) -> list[_SourceArray]:
    """What a source holds, each with one entry for each row. Other stages hold nothing."""
    if tf.is_tensor(names := getattr(stage, "_filenames", None)):
        return [batches.on_host(tf.reshape(names, [-1]))]
    if kind(stage) not in ("TensorSliceDataset", "TensorDataset"):
        return []
    sliced, arrays, encoded = kind(stage) == "TensorSliceDataset", [], iter(stage._tensors)
    for spec in registry.FLATTEN_ELEMENT.get()(stage.element_spec):
        parts = [next(encoded) for _ in spec._flat_tensor_specs]
        if isinstance(spec, _READABLE) and spec.dtype not in (tf.variant, tf.resource):
            whole = spec._batch(len(parts[0])) if sliced else spec
            arrays.append(batches.on_host(whole._from_compatible_tensor_list(parts)))
    with_rows = [array for array in arrays if batches.has_rows(array)]
    # `from_tensors` may hold a batch, to be repeated or taken apart, or anything else.
    return with_rows if len({array.shape[0] for array in with_rows}) == 1 else []


def _calls_python(stage: tf.data.Dataset) -> bool:
    return any(op.type in map_functions.PYTHON for op in _operations([stage]))


def _operations(stages: list[tf.data.Dataset]) -> Iterator[tf.Operation]:
    for stage in stages:
        for function in stage._functions():
            yield from function.function.graph.get_operations()


def constants(stages: list[tf.data.Dataset]) -> Iterator[Array | str | None]:
    """Values beside the sources' rows, such as the rank in a `filter` or an array in a `map`."""
    tensors = [op.outputs[0] for op in _operations(stages) if op.type == "Const"]
    for stage in stages:
        tensors += [each for one in stage._functions() for each in one.function.captured_inputs]
        if kind(stage) == "TensorDataset" and not arrays_of(stage):
            tensors += stage._tensors
        elif kind(stage) == "LoadDataset":
            yield str(stage._path)
    for tensor in tensors:
        if tensor.dtype not in (tf.variant, tf.resource):
            yield tf.get_static_value(tensor)


def static_rows(dataset: tf.data.Dataset) -> int | None:
    """Return the number of rows in each batch, if the dataset's shapes give it."""
    shape = getattr(tf.nest.flatten(dataset.element_spec)[0], "shape", None)
    return shape[0] if shape is not None and shape.rank else None
