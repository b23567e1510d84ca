"""The number of replicas, which a step's arithmetic takes for 1.

In TensorFlow's convention each replica divides its own loss by that number. The step that `fit`
traces is one process's, so there the number is 1, wherever the code has read it.
"""

from __future__ import annotations

import contextlib
import gc
import numbers
import operator
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from spark_tf_runner._base.per_thread import PerThread

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf
    from numpy.typing import DTypeLike, NDArray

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


class _AnyCount(_OneInAStep):
    dtype = int  # Keras looks here for an operand's type, and otherwise knows only plain numbers.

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


class _Count(_AnyCount):
    """The count as an object that is no `int`, so that Python always asks it for its value."""

    def __index__(self) -> int:
        return self.__int__()

    def __repr__(self) -> str:
        return repr(self._now())

    def __format__(self, form: str) -> str:
        return format(self._now(), form)

    def __neg__(self) -> int:
        return -self.__int__()

    def __array__(self, dtype: DTypeLike | None = None, copy: object = None) -> NDArray[np.generic]:
        import numpy as np

        return np.array(self._now(), dtype)


numbers.Integral.register(_Count)


class _IntCount(_AnyCount, int):
    """The count as the program gets it, since JSON and many checks of arguments need an `int`."""


# Both forms of each count. They stay, as Python's cache of class attributes may point to one.
_forms: dict[int, tuple[_IntCount, _Count]] = {}


def as_given_out(count: int) -> int:
    """Return the number of replicas or workers, for the user's code."""
    if count not in _forms:
        kept, in_step = _IntCount(count), _Count()
        kept.outside = in_step.outside = count
        _forms.setdefault(count, (kept, in_step))
    if rows_of_step.value is None:
        return _forms[count][0]
    one = _IntCount(1)
    one.outside = count
    return one


class KeptCounts:
    """The variables and attributes in which the program has kept a count.

    In `1.0 / count` and `range(count)`, Python reads an `int` without calling its methods. So
    while a step's code runs, they hold a `_Count`, which is right on other threads too.
    """

    def __init__(self) -> None:
        self._forms = [forms for count, forms in _forms.items() if count > 1]
        self._holders = [each for kept, _ in self._forms for each in gc.get_referrers(kept)]

    def _replace(self, old: object, new: object) -> None:
        for each in self._holders:
            if isinstance(each, types.CellType):
                with contextlib.suppress(ValueError):  # Its variable has been deleted.
                    if each.cell_contents is old:
                        each.cell_contents = new
                continue
            names = each if isinstance(each, dict) else getattr(each, "__dict__", {})
            for name in [name for name, value in list(names.items()) if value is old]:
                dict.__setitem__(names, name, new)

    @contextlib.contextmanager
    def replaced(self) -> Iterator[None]:
        with contextlib.ExitStack() as afterwards:
            for kept, in_step in self._forms:
                afterwards.callback(self._replace, in_step, kept)
                self._replace(kept, in_step)
            yield


def _forward(name: str) -> Callable[[_OneInAStep, object], object]:
    return lambda number, other: getattr(operator, name)(number._now(), other)


def _reflected(name: str) -> Callable[[_OneInAStep, object], object]:
    return lambda number, other: getattr(operator, name)(other, number._now())


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(_OneInAStep, f"__{_name}__", _forward(_name))
    setattr(_OneInAStep, f"__r{_name}__", _reflected(_name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_OneInAStep, f"__{_name}__", _forward(_name))
