"""The number of replicas, which a step's arithmetic takes for 1.

In TensorFlow's convention each replica divides its own loss by that number. The step that `fit`
traces is one process's, so there the number is 1, wherever the code has read it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

from spark_tf_runner._base.per_thread import PerThread

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf

# While a thread runs a step's Python code, this is the number of rows in a full global batch.
rows_of_step = PerThread[int]()


class _OneInAStep:
    """A number that is 1 inside a step, and `outside` anywhere else."""

    outside: float

    def _now(self) -> float:
        return self.outside if rows_of_step.value is None else type(self.outside)(1)

    def __int__(self) -> int:
        return int(self._now())

    def __float__(self) -> float:
        return float(self._now())

    def __hash__(self) -> int:
        return hash(self.outside)

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return type(self.outside), (self.outside,)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        import tensorflow as tf

        return tf.convert_to_tensor(self._now(), dtype, name=name)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> object:
        """NumPy would widen a float32 array to float64 for any number but a plain one."""
        plain = [each._now() if isinstance(each, _OneInAStep) else each for each in inputs]
        return getattr(ufunc, method)(*plain, **options)


class _Reciprocal(_OneInAStep, float):
    """`1 / count`, by which a step may scale its loss. Other quotients count rows or steps."""

    dtype = float

    def __init__(self, outside: float) -> None:
        self.outside = outside


class ReplicaCount(_OneInAStep, int):
    dtype = int  # Keras looks here for an operand's type, and otherwise knows only plain numbers.

    def __new__(cls, count: int) -> ReplicaCount:
        made = super().__new__(cls, count if rows_of_step.value is None else 1)
        made.outside = count
        return made

    def __mul__(self, other: int) -> int:
        """A replica's batch size times this is the global one, in a step too."""
        if type(other) is int and other * self.outside == rows_of_step.value:
            return other * int(self.outside)
        return self.__int__() * other

    __rmul__ = __mul__

    def __rtruediv__(self, other: float) -> float:
        if type(other) in (int, float) and other == 1 and rows_of_step.value is None:
            return _Reciprocal(1 / self.outside)
        return other / self._now()


def _forward(name: str) -> Callable[[_OneInAStep, object], object]:
    return lambda number, other: getattr(operator, name)(number._now(), other)


def _reflected(name: str) -> Callable[[_OneInAStep, object], object]:
    return lambda number, other: getattr(operator, name)(other, number._now())


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(_OneInAStep, f"__{_name}__", _forward(_name))
    setattr(_OneInAStep, f"__r{_name}__", _reflected(_name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_OneInAStep, f"__{_name}__", _forward(_name))
