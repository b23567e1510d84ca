"""A value that holds in one thread, for the length of a `with` block.

It is only for what one of our hooks must know when TensorFlow or Keras calls it, since those pass
no argument of ours along.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class PerThread(threading.local, Generic[_Value]):
    """Its `value` is None in each thread, except inside that thread's `set_to`."""

    value: _Value | None = None

    @contextlib.contextmanager
    def set_to(self, value: _Value | None) -> Iterator[None]:
        before, self.value = self.value, value
        try:
            yield
        finally:
            self.value = before
