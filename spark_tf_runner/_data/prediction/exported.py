"""A model that `model.export` or `tf.saved_model.save` wrote, in the form that `predict` calls."""

from __future__ import annotations

import io
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from spark_tf_runner._data.conversion.row_mapping import Tensor, Tensors
from spark_tf_runner.errors import ConfigError


def pack(folder: str) -> bytes:
    """Return the folder's files, for executors that cannot see it."""
    packed, root = io.BytesIO(), folder.rstrip("/")
    with zipfile.ZipFile(packed, "w") as archive:
        for parent, _, names in tf.io.gfile.walk(root):
            for path in (f"{parent.rstrip('/')}/{name}" for name in names):
                with tf.io.gfile.GFile(path, "rb") as file:
                    archive.writestr(path[len(root) + 1 :], file.read())
    return packed.getvalue()


def unpack(packed: bytes) -> ExportedModel:
    folder = tempfile.TemporaryDirectory(prefix="spark-tf-runner-")
    zipfile.ZipFile(io.BytesIO(packed)).extractall(folder.name)
    return ExportedModel(folder.name, keep=folder)


def _fitted(given: Tensor, spec: tf.TypeSpec) -> Tensor:
    """As a Keras model does, cast the numbers and add a last axis of size 1 if it is missing."""
    if isinstance(given, tf.SparseTensor) and isinstance(spec, tf.TensorSpec):
        raise ConfigError(
            "The exported model takes no sparse input. Pass its .keras file, or export it with "
            "input_signature=[tf.SparseTensorSpec(...)]."
        )
    if isinstance(spec, tf.TensorSpec) and not isinstance(given, tf.RaggedTensor | tf.SparseTensor):
        given = tf.convert_to_tensor(given)
        if spec.shape.rank == given.shape.rank + 1 and spec.shape[-1] == 1:
            given = given[..., None]
    return given if tf.string in (given.dtype, spec.dtype) else tf.cast(given, spec.dtype)


class ExportedModel:
    """Its `serve` endpoint, or else its default signature.

    Attributes:
        input: The specs of what it takes.
        output: The specs of what it returns.
    """

    def __init__(self, folder: str | Path, keep: object = None) -> None:
        """`keep` is held for as long as the model, whose assets are read from the folder."""
        self._loaded, self._keep = tf.saved_model.load(str(folder)), keep
        signatures = dict(self._loaded.signatures)
        traces = list(getattr(getattr(self._loaded, "serve", None), "concrete_functions", ()))
        self._by_name = not (traces and len(traces[0].structured_input_signature[0]) == 1)
        if not self._by_name:
            self._call, (self.input,) = self._loaded.serve, traces[0].structured_input_signature[0]
            self.output = traces[0].structured_outputs
        elif "serving_default" in signatures or len(signatures) == 1:
            self._call = signatures.get("serving_default") or signatures.popitem()[1]
            self.input = self._call.structured_input_signature[1]
            self.output = self._unnamed(self._call.structured_outputs)
        else:
            raise ConfigError(
                f"The exported model has no endpoint named serve, and its signatures are "
                f"{sorted(signatures)}. Export it with model.export(path), or with a signature "
                "named serving_default."
            )

    def _unnamed(self, outputs: Mapping[str, Tensor]) -> Tensors:
        """A signature returns a dict even for a single output."""
        return next(iter(outputs.values())) if len(outputs) == 1 else dict(outputs)

    def predict_on_batch(self, x: Tensors) -> Tensors:
        specs, given = tf.nest.flatten(self.input), tf.nest.flatten(x)
        names = sorted(self.input) if isinstance(self.input, Mapping) else [s.name for s in specs]
        if isinstance(x, Mapping) and len(specs) > 1:
            given = tf.nest.flatten([x[name] for name in names]) if set(names) <= set(x) else []
        if len(given) != len(specs):
            raise ConfigError(
                f"The exported model takes the inputs {names}. Give features as a dict with "
                "those keys."
            )
        inputs = tf.nest.pack_sequence_as(self.input, list(map(_fitted, given, specs)))
        return self._unnamed(self._call(**inputs)) if self._by_name else self._call(inputs)
