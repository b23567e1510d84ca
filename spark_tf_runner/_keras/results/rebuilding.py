"""Loading a model that `object_graph.py` pickled.

Results that were kept on disk name the classes and functions here, so these must keep their names
and their module. This is version 1 of that form. Another version gets other functions beside these.
"""

from __future__ import annotations

import importlib
import io
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from spark_tf_runner._base.log import log
from spark_tf_runner._patches import registry

if TYPE_CHECKING:
    import keras
    from keras.src.utils.tracking import Tracker
    from tf_keras.src.engine.node import Node

COPIED = "_spark_tf_runner_copied"  # An attribute of each object that was loaded here.
# Where an optimizer finds its state for a variable, by that variable's unique id.
_BY_VARIABLE = ("_trainable_variables_indices", "_index_dict", "_slots")


class LeftOut:
    """Stands in for an object that could not be pickled."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        return f"<a {vars(self).get('_kind')} that could not be sent with the model>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"This is {self!r}. Create it anew and assign it in its place.")

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"This is {self!r}. Create it anew and assign it in its place.")


@dataclass
class Identities:
    """The objects that Keras indexes by identity, which no copy keeps."""

    variables: dict[str, tf.Variable] = field(default_factory=dict)  # By their former unique ids.
    trackers: list[Tracker] = field(default_factory=list)  # Keras 3's lists of a layer's parts.
    nodes: list[Node] = field(default_factory=list)  # Only tf-keras's nodes keep ids.


def blank(base: type[object], cls: type[object]) -> object:
    """Return an instance of `cls` on which no `__init__` has run."""
    return base.__new__(cls)


def variable(value: NDArray[np.generic], options: Mapping[str, object], casts: bool) -> tf.Variable:
    """Return a plain variable, which `casts` itself if it is tf-keras's for mixed precision."""
    plain = tf.Variable(value, **options)
    if not casts:
        return plain
    return registry.TF_KERAS_CASTING_VARIABLE.get()(plain)


def table(
    keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor, mutable: bool
) -> tf.lookup.StaticHashTable | tf.lookup.experimental.MutableHashTable:
    """Return a lookup table with these entries."""
    if not mutable:
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)
    made = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    made.insert(keys, values)
    return made


def exported(name: str) -> object:
    """Return the function of TensorFlow's API that has this name, such as `math.add`."""
    return operator.attrgetter(name)(tf)


def function(
    python_function: Callable[..., object],
    signature: Sequence[tf.TypeSpec] | None,
    jit_compile: bool | None,
) -> tf.types.experimental.PolymorphicFunction:
    """Return a `tf.function` that has not been traced."""
    return tf.function(python_function, input_signature=signature, jit_compile=jit_compile)


def _reindex(owners: Sequence[keras.Operation], identities: Identities) -> None:
    """Rebuild the tables that Keras keys by `id()`, since the copies have other ids."""
    for tracker in identities.trackers:
        tracker.stored_ids = {name: set(map(id, each[1])) for name, each in tracker.config.items()}
    for node in identities.nodes:
        node.flat_input_ids[:] = [str(id(each)) for each in node._keras_inputs]
        node.flat_output_ids[:] = [str(id(each)) for each in tf.nest.flatten(node.outputs)]
        places = [place for _, place in node._keras_inputs_ids_and_indices]
        node._keras_inputs_ids_and_indices = list(zip(node.flat_input_ids, places, strict=True))
    renamed = {old: each._unique_id for old, each in identities.variables.items()}
    for owner in owners:
        state = vars(owner)
        for name in state.keys() & _BY_VARIABLE:
            state[name] = {renamed.get(key, key): each for key, each in state[name].items()}
        if "_tensor_usage_count" in state:
            owner._compute_tensor_usage_count()
        elif "_nodes_by_depth" in state and "_nodes" in state:
            key = registry.KERAS3_NODE_KEY.get()
            state["_nodes"] = {
                key(node.operation, node.operation._inbound_nodes.index(node))
                for nodes in state["_nodes_by_depth"].values()
                for node in nodes
            }


def _make_functional(kind: type, model: type) -> None:
    """Keras changes a class's bases like this in `__init__`, which does not run for a copy."""
    subclasses: list[type] = model.__subclasses__()
    functional = next(each for each in subclasses if each.__name__ == "Functional")
    for each in () if issubclass(kind, functional) else kind.__mro__:
        if model in each.__bases__:
            each.__bases__ = tuple(functional if x is model else x for x in each.__bases__)


def load(pickled: bytes, package: str, version: str) -> object:
    """Return the model. The pickles are the model, lists of attributes, and its `Identities`."""
    keras = importlib.import_module(package)
    if (here := keras.__version__) != version:
        log.warning(
            "A model that its config does not describe was copied from %s %s to %s, where it may "
            "not work. Install one version on the driver and the executors.",
            *(package, version, here),
        )
    unpickler, owners = pickle.Unpickler(io.BytesIO(pickled)), []
    model = unpickler.load()
    while not isinstance(batch := unpickler.load(), Identities):
        for owner, attributes in batch:
            vars(owner).update(attributes, **{COPIED: True})
            owners.append(owner)
            if "_nodes_by_depth" in attributes and isinstance(owner, keras.Model):
                _make_functional(type(owner), keras.Model)
    _reindex(owners, batch)
    return model
