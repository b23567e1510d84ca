"""What a model's inputs say about the tensors that are made for it: their types and shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import tensorflow as tf

from spark_tf_runner._data.conversion import features
from spark_tf_runner._data.conversion.features import Selection, TensorColumns
from spark_tf_runner._data.conversion.values import Shape


def of(model: object) -> object:
    """Return what describes a Keras model's inputs, or None if it does not say."""
    return getattr(getattr(model, "_functional", None) or model, "input", None)


def by_tensor(selection: Selection, inputs: object) -> dict[TensorColumns, object]:
    """Return the model's input for each tensor, as far as that can be told."""
    tensors, flat = features.tensors_of(selection), tf.nest.flatten(inputs)
    if len(tensors) == len(flat) == 1:
        return {tensors[0]: flat[0]}
    if not isinstance(selection, dict) or inputs is None:
        return {}
    named = inputs if isinstance(inputs, Mapping) else {each.name: each for each in flat}
    found = (by_tensor(each, named.get(name)) for name, each in selection.items())
    return {tensor: its for each in found for tensor, its in each.items()}


def noted(selection: Selection, inputs: object) -> Selection:
    """Return the selection with the type and the shape that the model takes each tensor in."""
    declared = by_tensor(selection, inputs)

    def note(tensor: TensorColumns) -> TensorColumns:
        if (its := declared.get(tensor)) is None:
            return tensor
        spec = getattr(its, "type_spec", its)
        dtype, shape = tf.as_dtype(getattr(spec, "dtype", "string")), getattr(spec, "shape", None)
        # A model of half precision asks for that rounding.
        is_checked = dtype.is_integer or dtype in (tf.float32, tf.float64)
        has_shape = shape is not None and getattr(shape, "rank", 0) is not None
        return replace(
            tensor,
            taken_as=dtype.name if is_checked else None,
            taken_shape=tuple(shape or ())[1:] if has_shape else None,
        )

    noted: Selection = tf.nest.map_structure(note, selection)
    return noted


def unfolded(shape: Shape, tensor: TensorColumns) -> Shape:
    """Return a row's shape for the model, which may take a flat row as an image or the like."""
    wanted = tensor.taken_shape or ()
    is_flat = len(shape) == 1 and len(wanted) > 1 and None not in wanted and not tensor.is_sparse
    return wanted if is_flat and shape[0] == math.prod(x or 0 for x in wanted) else shape


def fits(shape: Shape, tensor: TensorColumns) -> bool:
    """Whether rows of this shape are what the model says that it takes."""
    if (wanted := tensor.taken_shape) is None:
        return True
    shape = unfolded(shape, tensor)
    ways = [(shape, wanted), ((*shape, 1), wanted), (shape, (*wanted, 1))]  # Keras allows these.
    return any(tf.TensorShape(x).is_compatible_with(y) for x, y in ways)
