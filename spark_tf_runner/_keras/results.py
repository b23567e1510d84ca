"""Pickling what a function returns, Keras models included."""

from __future__ import annotations

import importlib
import pickle
import sys
from collections.abc import Callable
from typing import IO, Any

import tensorflow as tf
from tensorflow.python.distribute import values

from spark_tf_runner._core.packing import SourcePickler
from spark_tf_runner._core.patches import Patches
from spark_tf_runner._core.unpacking import rebuild_keras_object
from spark_tf_runner._keras import variables

_REGISTRIES = {
    "keras": "keras.src.saving.object_registration",
    "tf_keras": "tf_keras.src.saving.object_registration",
}


def _package_of(value: Any) -> str | None:
    """Which Keras would pickle the value, by saving it to an archive."""
    for name in _REGISTRIES:
        if (keras := sys.modules.get(name)) is None:
            continue
        if isinstance(value, keras.Model if name == "tf_keras" else keras.Layer):
            return name if name == "keras" or value.built else None
    return None


class _Pickler(SourcePickler):
    def reducer_override(self, obj: Any) -> Any:
        if _package_of(obj):
            return reduce_model(obj)
        keras = sys.modules.get("keras")
        if isinstance(obj, values.DistributedVariable):
            return tf.Variable, (obj.numpy(), obj.trainable)
        if keras is not None and isinstance(obj, keras.Variable):
            return keras.Variable, (obj.numpy(), None, obj.dtype, obj.trainable)
        return super().reducer_override(obj)


def reduce_model(model: Any) -> Any:
    """An archive names the user's classes and functions but does not hold them; this adds them."""
    package = _package_of(model)
    assert package is not None
    custom: dict[str, Any] = {}

    def note(original: Callable[[Any], str], obj: Any) -> str:
        name = original(obj)
        if not str(getattr(obj, "__module__", "")).startswith(("keras.", "tf_keras.")):
            custom[name] = obj
        return name

    with Patches() as patches:
        patches.wrap(importlib.import_module(_REGISTRIES[package]), "get_registered_name", note)
        load, arguments = model.__reduce__()[:2]
    if package == "keras":
        load = sys.modules["keras"].Model._unpickle_model
    return rebuild_keras_object, (package, custom, load, arguments)


def symbolic_outputs(model: Any) -> Any:
    """A functional or sequential model's outputs, nested as it returns them; else None."""
    if not getattr(model, "outputs", None):
        return None
    functional = getattr(model, "_functional", model)
    return getattr(functional, "_outputs_struct", getattr(functional, "_nested_outputs", None))


def dump(result: Any, file: IO[bytes]) -> None:
    with variables.local_reads():
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(result)
