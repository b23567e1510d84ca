"""Pickling what the user's function returns, and the model that `predict` sends to Spark's tasks.

A Keras model travels in the first of three forms that gives it back: the archive that Keras writes
from its config, a copy of its objects (`object_graph.py`), or the bare list of its weights.
"""

from __future__ import annotations

import contextlib
import copy
import math
import pickle
import sys
import threading
from collections.abc import Callable
from types import FunctionType
from typing import IO, TYPE_CHECKING, NamedTuple, Protocol, TypeGuard

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from spark_tf_runner._base.array_types import Nested
from spark_tf_runner._base.log import log
from spark_tf_runner._keras import quiet_warnings
from spark_tf_runner._keras.keras_types import Layer
from spark_tf_runner._keras.results import model_equality, object_graph, rebuilding
from spark_tf_runner._patches import Patches, availability, features, registry
from spark_tf_runner._shipping.pickling import SourcePickler
from spark_tf_runner._shipping.unpacking import rebuild_keras_object

if TYPE_CHECKING:
    from keras import KerasTensor

# What pickle stores for an object: a function and the arguments from which it makes the object.
Reduced = tuple[Callable[..., object], tuple[object, ...]]
Warn = Callable[[str], None]

# A larger model of Keras's own layers is trusted to load, since a trial doubles its memory.
_TRIED_WEIGHTS = 20_000_000
# Writing an archive patches Keras for the whole process, so threads take turns.
_ARCHIVE_LOCK = threading.RLock()


class SavableLayer(Layer, Protocol):
    """A model or a layer that Keras pickles by saving it to an archive."""

    def get_weights(self) -> list[NDArray[np.generic]]: ...


class _KerasArchive(NamedTuple):
    """A model as Keras pickles it, with the user's code that the archive only names.

    The fields are the arguments of `rebuild_keras_object`.
    """

    package: str
    custom: dict[str, object]
    load: Callable[..., object]
    arguments: tuple[object, ...]

    def reduced(self) -> Reduced:
        return rebuild_keras_object, tuple(self)


def _package_of(value: object) -> str | None:
    """Return the name of the Keras that would pickle the value by saving it to an archive."""
    # A package is in sys.modules before it has its classes, while another thread imports it.
    if isinstance(value, getattr(sys.modules.get("keras"), "Layer", ())):
        return "keras"
    is_legacy_model = isinstance(value, getattr(sys.modules.get("tf_keras"), "Model", ()))
    return "tf_keras" if is_legacy_model and getattr(value, "built", False) else None


def _is_savable(value: object) -> TypeGuard[SavableLayer]:
    return _package_of(value) is not None


class _ResultPickler(SourcePickler):
    """Pickles models and variables so that they load where there is no strategy."""

    def __init__(self, file: IO[bytes], warn: Warn) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._warn = warn

    def reducer_override(self, obj: object) -> object:
        if _is_savable(obj):
            return _reduce_result(obj, self._warn)
        keras = sys.modules.get("keras")
        if isinstance(obj, tf.Variable) and isinstance(obj, tf.distribute.DistributedValues):
            return tf.Variable, (obj.numpy(), obj.trainable)
        if keras is not None and isinstance(obj, keras.Variable):
            return keras.Variable, (obj.numpy(), None, obj.dtype, obj.trainable)
        return super().reducer_override(obj)


def _write_archive(model: SavableLayer) -> _KerasArchive | None:
    """Have Keras save the model, and note the user's classes and functions that it names.

    Returns None if the archive cannot describe that code: two things have one name, or a lambda
    needs more than its bytecode.
    """
    package = _package_of(model)
    assert package is not None
    if not availability.has_or_warns(features.MODEL_ARCHIVES, package):
        return None
    custom: dict[str, object] = {}
    enough = True
    # Another thread may save a model of its own through the patches, and its names are not ours.
    thread = threading.get_ident()

    def note_name(original: Callable[[object], str], obj: object) -> str:
        nonlocal enough
        name = original(obj)
        # For a loss that is a function, Keras 3.12 also asks for the name of its type.
        is_users = not model_equality.is_stock(obj) and obj is not FunctionType
        if threading.get_ident() == thread and is_users:
            enough = custom.setdefault(name, obj) is obj and enough
        return name

    def note_lambda(original: Callable[[FunctionType], object], function: FunctionType) -> object:
        nonlocal enough
        if threading.get_ident() == thread:
            enough = enough and model_equality.is_self_contained(function)
        return original(function)

    with _ARCHIVE_LOCK, Patches() as patches:
        patches.wrap(registry.REGISTERED_NAME.for_keras(package), note_name)
        patches.wrap(registry.LAMBDA_DUMP.for_keras(package), note_lambda)
        reduced = model.__reduce__()
    assert isinstance(reduced, tuple)
    load, arguments = reduced[:2]
    if package == "keras":
        load = sys.modules["keras"].Model._unpickle_model
    return _KerasArchive(package, custom, load, arguments) if enough else None


def _complete_archive(model: SavableLayer, *, by_value: bool) -> _KerasArchive | None:
    """Return the archive, if Keras can write it and the code that it names can go along."""
    with contextlib.suppress(Exception), quiet_warnings.in_this_thread():
        if (archive := _write_archive(model)) is not None:
            code = object_graph.dumps(archive.custom, by_value=by_value)
            if not code.has_state and not code.left_out:
                return archive
    return None


def _try_loading(model: SavableLayer, archive: _KerasArchive) -> tuple[bool, bool]:
    """Return whether the archive loads, and whether it gives this very model back."""
    layers = model._flatten_layers()
    stock = not archive.custom and all(model_equality.is_stock(type(each)) for each in layers)
    sizes = (math.prod(x or 1 for x in getattr(each, "shape", ())) for each in model.weights)
    if stock and sum(sizes) > _TRIED_WEIGHTS:
        return True, True
    with contextlib.suppress(Exception), quiet_warnings.in_this_thread():
        arguments = copy.deepcopy(archive.arguments)
        rebuilt = rebuild_keras_object(archive.package, archive.custom, archive.load, arguments)
        return True, stock or model_equality.alike(model, rebuilt)
    return False, False


def _reduced_object_graph(model: SavableLayer, objects: bytes) -> Reduced:
    package = str(_package_of(model))
    return rebuilding.load, (objects, package, sys.modules[package].__version__)


def _as_objects(model: SavableLayer) -> tuple[bytes, list[str]]:
    """Return the model's object graph, and a warning for each part that it lacks."""
    availability.require(features.MODEL_COPIES)
    whole = object_graph.dumps(model, by_value=False)
    if not whole.left_out:
        return whole.data, []
    problems = []
    bare = object_graph.dumps(model, by_value=False, compiled=False)
    if only_compiled := sorted(set(whole.left_out) - set(bare.left_out)):
        whole = bare
        problems.append(
            f"The model {model.name} is sent uncompiled, since its loss, metrics or optimizer hold "
            f"a {only_compiled[0]}, which cannot be pickled. It predicts as before; call compile() "
            "to train or evaluate it."
        )
    if whole.left_out:
        problems.append(
            f"The model {model.name} is sent without its {', '.join(sorted(set(whole.left_out)))}, "
            "which cannot be pickled. If the model needs that, assign it anew."
        )
    return whole.data, problems


def _reduce_result(model: SavableLayer, warn: Warn) -> Reduced:
    """Return the best form of the model that is known to load; at the worst, its weights."""
    archive = _complete_archive(model, by_value=False)
    loads, exact = _try_loading(model, archive) if archive else (False, False)
    if archive and exact:  # It comes first, since other versions of Keras load it too.
        return archive.reduced()
    try:
        data, problems = _as_objects(model)
        load, arguments = _reduced_object_graph(model, data)
        load(*arguments)
    except Exception as error:
        cause = f"The model {model.name} cannot be pickled ({type(error).__name__}: {error!s:.300})"
        if archive and loads:
            warn(f"{cause}, so it is built anew. Check that get_config() holds all that it needs.")
            return archive.reduced()
        warn(
            f"{cause}, so the list from its get_weights() is returned in its place. Build the "
            "model again and call set_weights(), or give its custom layers a get_config()."
        )
        return list, (model.get_weights(),)
    for problem in problems:
        warn(problem)
    return load, arguments


def reduce_model(model: SavableLayer) -> Reduced:
    """Return a call that gives the driver's model to a process that lacks the user's modules."""
    # Loading the archive as a trial would run the user's constructors in the user's own process.
    # So this relies on the worker's trial: a model that it sent as an object graph needs that form.
    copied = any(rebuilding.COPIED in vars(each) for each in model._flatten_layers())
    if not copied and (archive := _complete_archive(model, by_value=True)):
        return archive.reduced()
    availability.require(features.MODEL_COPIES)
    pickled = object_graph.dumps(model, by_value=True, compiled=False)
    if pickled.left_out:
        kinds = ", ".join(sorted(set(pickled.left_out)))
        log.warning("The model is sent without its %s, which cannot be pickled.", kinds)
    return _reduced_object_graph(model, pickled.data)


def symbolic_outputs(model: Layer) -> Nested[KerasTensor] | None:
    """Return a functional or sequential model's outputs, nested as it returns them; else None."""
    if not getattr(model, "outputs", None):
        return None
    functional = getattr(model, "_functional", model)
    return getattr(functional, "_outputs_struct", getattr(functional, "_nested_outputs", None))


def dump(result: object, file: IO[bytes], warn: Warn) -> None:
    """Pickle a function's result, and `warn` of each part of a model that is left out."""
    _ResultPickler(file, warn).dump(result)
