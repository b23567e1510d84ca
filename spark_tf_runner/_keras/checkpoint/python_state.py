"""Small state outside TensorFlow that decides what comes next: generators, orders and counters."""

from __future__ import annotations

import pickle
import random
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from spark_tf_runner._input.rows import shard_reads
from spark_tf_runner._input.seeds import Holder, holder_of
from spark_tf_runner._keras.checkpoint.identity import references
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import registry
from spark_tf_runner._storage import snapshot

Values: TypeAlias = "dict[str, Any]"
_COUNTS = {"numbers", "seeds"}  # What follows from these shows in the facts of a state.


def _of_counter(owner: object, name: str) -> Holder:
    """A number that has not changed is a setting, which may differ in the next attempt."""
    initial = getattr(owner, name)

    def get() -> object:
        value = getattr(owner, name, initial)
        return value if isinstance(value, int | float) and value != initial else None

    return Holder(get, lambda value: setattr(owner, name, initial if value is None else value))


class PythonState:
    """The global generators, the run's counters, the shards' orders, and what else is added."""

    def __init__(self, worker: WorkerState) -> None:
        numbers = worker.numbers
        self._left_alone: set[str] = set()
        self._holders = {
            "random": holder_of(random),
            "numpy": Holder(lambda: np.random.get_state(legacy=False), np.random.set_state),
            "numbers": Holder(lambda: dict(numbers), numbers.update),
            "seeds": worker.seeds.holder(),
        }
        # With a global seed, each new dataset or op draws its own seed from this.
        if (of_seeds := getattr(registry.EAGER_CONTEXT.get()(), "_rng", None)) is not None:
            self._holders["tensorflow"] = holder_of(of_seeds)
        for number, reference in enumerate(shard_reads.passes):
            if (passes := reference()) is not None:
                self._holders[f"shard {number}"] = Holder(passes.state, passes.restore)

    def add_generators(self, found: Mapping[str, object]) -> None:
        for path, each in found.items():
            if isinstance(each, references.GENERATORS):
                self._holders[path] = holder_of(each)

    def add_numbers_of(self, name: str, owner: object) -> None:
        """Add the plain numbers of one of the user's objects, such as a `PyDataset`'s counters."""
        if references.is_users(type(owner)):
            for key, value in getattr(owner, "__dict__", {}).items():
                if type(value) in (int, float):
                    self._holders[f"{name}.{key}"] = _of_counter(owner, key)

    def read(self) -> Values:
        return {name: holder.state() for name, holder in self._holders.items()}

    def take_up(self, before: Values, end: Values, now: Values) -> str:
        """Prepare for the saved values of a call that began with `before`, and now with `now`.

        A generator that began otherwise keeps today's state. If the call has drawn from it, this
        returns words for that difference.
        """
        text = snapshot.to_text
        for name in sorted((before.keys() & now.keys()) - _COUNTS):
            if text(before[name]) != text(now[name]):
                if text(before[name]) != text(end[name]):
                    return f"the random generator {name!r} begins in another state"
                self._left_alone.add(name)
        return ""

    def write(self, values: Values, unless_changed_since: Values | None = None) -> None:
        """What has changed since then belongs to an input that is being read, and is left alone."""
        for name, holder in self._holders.items():
            before = unless_changed_since
            if before is not None and pickle.dumps(before[name]) != pickle.dumps(holder.state()):
                continue
            if name in values and name not in self._left_alone:
                holder.restore(values[name])
