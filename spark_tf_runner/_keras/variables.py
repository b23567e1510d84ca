"""The TensorFlow variables behind Keras's, and giving all ranks rank 0's values."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._keras.keras_types import Variable
from spark_tf_runner._peers.group import PeerGroup

# An attribute of a table of Keras 3 that is spread over servers. It lists the shards as variables.
SHARDS = "_spark_tf_runner_shards"


def among(weights: Iterable[Variable]) -> list[Variable]:
    """Return only the variables. tf-keras lists a lookup layer's vocabulary among the weights."""
    return [x for each in weights if hasattr(each, "assign") for x in getattr(each, SHARDS, [each])]


def unwrap(variable: Variable) -> tf.Variable:
    """Return the TensorFlow variable behind a Keras one."""
    given: tf.Variable = variable
    return given if isinstance(given, tf.Variable) else given.value


def name_of(variable: Variable) -> str:
    """Return the variable's name for a message, with its layer's name if Keras knows it."""
    return str(getattr(variable, "path", variable.name)).removesuffix(":0")


def may_be_random_state(variable: Variable) -> bool:
    """Return whether it is a few integers, as the state of any random generator is."""
    plain = unwrap(variable)
    return bool(plain.dtype.is_integer and plain.shape.rank == 1 and (plain.shape[0] or 0) <= 3)


def value_of(variable: Variable) -> Array:
    """The op is several times as fast as the variable's own `numpy()`, and makes no copy."""
    plain = unwrap(variable)
    return np.asarray(tf.raw_ops.ReadVariableOp(resource=plain.handle, dtype=plain.dtype)._numpy())


def digest(variables: Iterable[Variable]) -> int:
    """Return one checksum of the values of all these variables."""
    total = 0
    for array in map(value_of, variables):
        is_text = array.dtype.kind in "OSU"
        data = repr(array.tolist()).encode() if is_text else array.reshape(-1).view("u1").data
        total = zlib.crc32(data, total)
    return total


def differing(variables: Sequence[Variable], peers: PeerGroup, what: str) -> list[Variable]:
    """Return those that are not the same on all ranks. All ranks must call it."""
    if peers.size == 1 or not variables:
        return []
    said = zip(*peers.all_gather([digest([each]) for each in variables], what), strict=False)
    return [each for each, theirs in zip(variables, said, strict=False) if len(set(theirs)) > 1]


def take_rank_0s(variables: Iterable[Variable], peers: PeerGroup, what: str) -> None:
    for each in variables:
        first = peers.broadcast(None if peers.rank else value_of(each), what)
        if peers.rank:
            unwrap(each).assign(first)
