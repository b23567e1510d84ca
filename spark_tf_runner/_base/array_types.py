"""The types of NumPy's arrays, and of the structures that hold several."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

_Leaf = TypeVar("_Leaf")
# What `tf.nest` walks: a value, or tuples, lists and dicts of values to any depth.
Nested: TypeAlias = "_Leaf | Sequence[Nested[_Leaf]] | Mapping[str, Nested[_Leaf]]"
Array: TypeAlias = NDArray[np.generic]
