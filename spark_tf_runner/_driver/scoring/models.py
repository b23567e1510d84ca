"""Loading the model that `predict` was given, and getting it to Spark's tasks."""

from __future__ import annotations

import functools
import hashlib
import os
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from spark_tf_runner._data.conversion import finishing
from spark_tf_runner._data.prediction import exported, model_inputs
from spark_tf_runner._data.prediction.scoring import Model, NamedTensors, named_outputs
from spark_tf_runner._keras.results import result_pickling
from spark_tf_runner._launch.spark import private
from spark_tf_runner._shipping import pickling
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_INLINE_BYTES = 1 << 20  # A larger model does not travel inside the task or the query's plan.
_CHOICES = "Pass a built Keras model, the path of a .keras file, or the folder of model.export()."


@dataclass(frozen=True)
class GivenModel:
    """A model on the driver.

    Attributes:
        inputs: What describes its inputs, nested as it takes them, or None if it does not say.
        outputs: The same for its outputs.
        loader: Returns a call that makes the model anew, and that can be pickled.
    """

    model: Model
    inputs: object
    outputs: NamedTensors | None
    loader: Callable[[], Callable[[], object]]

    @property
    def is_exported(self) -> bool:
        return isinstance(self.model, exported.ExportedModel)

    @property
    def float_type(self) -> str:
        """It is float64 if the model was built so, also if only the workers set `floatx`."""
        parts = [self.model, *tf.nest.flatten(self.inputs)]
        is_double = any(getattr(each, "dtype", None) == "float64" for each in parts)
        return "float64" if is_double else finishing.float_type()


def _of_keras(model: Any) -> GivenModel:
    if not (hasattr(model, "predict_on_batch") and model.built):
        raise ConfigError(f"model is a {type(model).__name__} that cannot predict. {_CHOICES}")
    symbolic = result_pickling.symbolic_outputs(model)
    names = getattr(model, "output_names", None)

    def loader() -> Callable[[], object]:
        load, arguments = result_pickling.reduce_model(model)
        return functools.partial(load, *arguments)

    if symbolic is None:
        return GivenModel(model, None, None, loader)
    return GivenModel(model, model_inputs.of(model), named_outputs(symbolic, names), loader)


def given(model: object) -> GivenModel:
    if not isinstance(model, str | os.PathLike):
        return _of_keras(model)
    path = os.fspath(model) if "://" in str(model) else os.path.expanduser(model)
    if not tf.io.gfile.exists(path):
        raise ConfigError(f"There is no model at {path!r} on the driver. {_CHOICES}")
    is_exported = (
        tf.io.gfile.exists(f"{path.rstrip('/')}/saved_model.pb")
        if tf.io.gfile.isdir(path)
        else False
    )
    try:
        if not is_exported:
            return _of_keras(tf.keras.models.load_model(path, compile=False))
        loaded = exported.ExportedModel(path)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"The model at {path!r} cannot be loaded: {error!s:.400}\n{_CHOICES} If it has custom "
            "layers, load it with keras.models.load_model(path, custom_objects=...) first."
        ) from error
    return GivenModel(
        loaded,
        loaded.input,
        named_outputs(loaded.output),
        lambda: functools.partial(exported.unpack, exported.pack(path)),
    )


def ship(model: GivenModel, spark: SparkSession) -> tuple[Callable[[], bytes], uuid.UUID]:
    """Return what gives a task the pickled loader, and a key that stands for its content."""
    data = pickling.by_value(model.loader(), "The model")
    key = uuid.UUID(bytes=hashlib.sha256(data).digest()[:16])
    if len(data) <= _INLINE_BYTES:
        return functools.partial(bytes, data), key
    if not private.is_connect(spark):
        broadcast = spark.sparkContext.broadcast(data)

        def from_broadcast() -> bytes:
            return bytes(broadcast.value)

        return from_broadcast, key
    name = f"spark-tf-runner-model-{key.hex}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data)
        spark.addArtifact(os.path.join(folder, name), file=True)  # It goes in small pieces.

    def from_artifact() -> bytes:
        from pyspark import SparkFiles

        with open(SparkFiles.get(name), "rb") as file:
            return file.read()

    return from_artifact, key
