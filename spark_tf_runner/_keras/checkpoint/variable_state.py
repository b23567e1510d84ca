"""Reading and restoring variables by name."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._keras import variables
from spark_tf_runner._keras.keras_types import Variable


def read(named: Mapping[str, Variable]) -> dict[str, Array]:
    values = {name: np.asarray(variables.unwrap(each).numpy()) for name, each in named.items()}
    return {name: value for name, value in values.items() if not value.dtype.hasobject}


def write(named: Mapping[str, Variable], values: Mapping[str, Array]) -> list[str]:
    """Assign the values. Returns the names of those that have no place."""
    left = []
    for name, value in values.items():
        each = variables.unwrap(named[name]) if name in named else None
        if each is None or not each.shape.is_compatible_with(np.shape(value)):
            left.append(name)
        else:
            each.assign(value)
    return left
