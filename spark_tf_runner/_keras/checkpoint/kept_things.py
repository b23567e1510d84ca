"""The kinds of things that a loop of the user's own may ask to have kept."""

from __future__ import annotations

import copy
from typing import Any, cast

import numpy as np
import tensorflow as tf

from spark_tf_runner._keras import variables
from spark_tf_runner._keras.checkpoint.identity import references
from spark_tf_runner._keras.keras_types import Variable
from spark_tf_runner._storage import snapshot
from spark_tf_runner.errors import ConfigError

_PLAIN = (dict, list, set, np.ndarray)


def variables_of(thing: Any) -> list[Variable]:
    if references.is_variable(thing):
        return [thing]
    if isinstance(thing, tf.random.Generator):
        return [thing.state]
    own = getattr(thing, "variables", None)
    if own is None:
        found = references.find({"": thing}).values()
        return [cast("Variable", each) for each in found if references.is_variable(each)]
    return variables.among(own() if callable(own) else own)


def is_optimizer(thing: object) -> bool:
    return hasattr(thing, "apply_gradients")


def is_plain(thing: object) -> bool:
    if not isinstance(thing, _PLAIN):
        return False
    return not references.find({"": thing}) and snapshot.is_storable(plain_copy(thing))


def check(thing: object) -> None:
    kind = type(thing).__name__
    if is_plain(thing) or is_optimizer(thing) or isinstance(thing, references.GENERATORS):
        return
    if getattr(thing, "built", True) is False and hasattr(thing, "call"):
        raise ConfigError(
            f"resumable() got a {kind} that is not built, so its weights could not be put back. "
            "Give it a keras.Input, or call it on a batch before the loop."
        )
    if not (hasattr(thing, "variables") or variables_of(thing)):
        raise ConfigError(
            f"resumable() cannot keep a {kind}. Pass models, optimizers, metrics, variables and "
            "random generators, and put plain values in a dict."
        )


def plain_copy(value: object) -> Any:
    """Tensors become arrays, as a loop may well note its losses as they come."""
    if isinstance(value, dict):
        return {key: plain_copy(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(plain_copy, value))
    if isinstance(value, tuple):
        return tuple(map(plain_copy, value))
    return np.asarray(value)[()] if isinstance(value, tf.Tensor) else copy.deepcopy(value)
