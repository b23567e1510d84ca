"""Trying out whether the batches of a `PyDataset` or `Sequence` depend on their index alone."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import pickle
import random
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any, Protocol

import numpy as np

from spark_tf_runner._input import seeds
from spark_tf_runner._input.batching import hashing

_MOST_SHARED_BYTES = 16 << 20  # Rank 0's order of rows is copied from attributes up to this size.


class Indexed(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> object: ...


def count_of(dataset: Indexed) -> int | None:
    """The number of batches, or None if there is no end."""
    return dataset.num_batches if hasattr(dataset, "num_batches") else len(dataset)


def _own_generators(dataset: Indexed) -> list[Any]:
    """The random generators that the dataset holds or names."""
    near, method = list(vars(dataset).values()), type(dataset).__getitem__
    if isinstance(method, FunctionType):
        near += [method.__globals__.get(name) for name in method.__code__.co_names]
        for cell in method.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                near.append(cell.cell_contents)
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    return [x for x in near if isinstance(x, kinds) and not isinstance(x, random.SystemRandom)]


def random_state(dataset: Indexed) -> bytes:
    return pickle.dumps((seeds.global_state(), _own_generators(dataset)))


@contextlib.contextmanager
def on_trial(dataset: Indexed, attributes: Mapping[str, bytes]) -> Iterator[Indexed]:
    """Give a copy with these pickled attributes, whose use does not change the dataset."""
    trial, pickled = copy.copy(dataset), {**small_attributes(dataset), **attributes}
    vars(trial).update({name: pickle.loads(data) for name, data in pickled.items()})
    for name, value in vars(dataset).items():
        if isinstance(value, dict) and _plain_size(value) <= _MOST_SHARED_BYTES:
            with contextlib.suppress(Exception):  # It may hold anything.
                vars(trial)[name] = copy.deepcopy(value)
    with seeds.global_state_kept(), contextlib.ExitStack() as stack:
        for each in _own_generators(dataset):
            holder = seeds.holder_of(each)
            stack.callback(holder.restore, holder.state())
        yield trial


def may_vary(dataset: Indexed) -> bool:
    """Whether its batches depend on more than the index and its `small_attributes`."""
    orders = [x for x in vars(dataset).values() if hasattr(x, "__len__")]
    with on_trial(dataset, {}) as trial:
        is_large = any(_MOST_SHARED_BYTES < _plain_size(each) < math.inf for each in orders)
        return is_large or not follows_index(trial)


def small_attributes(dataset: Indexed) -> dict[str, bytes]:
    """The pickles of the lists, arrays and frames that could hold an order of rows."""
    found = {}
    for name, value in vars(dataset).items():
        is_collection = hasattr(value, "__len__") and not isinstance(value, dict | str)
        if is_collection and _plain_size(value) <= _MOST_SHARED_BYTES:
            with contextlib.suppress(Exception):  # It may hold anything.
                found[name] = pickle.dumps(value)
    return found


def follows_index(dataset: Indexed, index: int | None = None) -> bool:
    """Whether it gives one batch for an index each time, without drawing random numbers.

    By default the first and the last index are tried, at which some datasets shuffle.
    """
    # This rank's copy need not work at all.
    with contextlib.suppress(Exception), seeds.global_state_kept():
        state, before = random_state(dataset), _numbers(dataset)
        first, between = (0, (count_of(dataset) or 2) - 1) if index is None else (index, index)
        digest = hashing.digest([dataset[first]])
        dataset[between]
        again = [dataset, *_with_counters_advanced(dataset, before)]
        is_same = all(digest == hashing.digest([each[first]]) for each in again)
        return is_same and state == random_state(dataset)
    return False


def _numbers(dataset: Indexed) -> dict[str, float]:
    kinds = (int, float, np.integer, np.floating)
    return {name: value for name, value in vars(dataset).items() if isinstance(value, kinds)}  # type: ignore[misc]


def _with_counters_advanced(dataset: Indexed, before: dict[str, float]) -> Iterator[Indexed]:
    """Copies in which each number that `__getitem__` has changed is as after many more calls.

    A counter that drives a slow schedule makes no difference to the first few batches.
    """
    now = _numbers(dataset)
    steps = {name: value - before.get(name, 0) for name, value in now.items()}
    for calls in (1009, 1_000_003) if any(steps.values()) else ():
        later = copy.copy(dataset)
        vars(later).update({name: now[name] + calls * x for name, x in steps.items() if x})
        yield later


def _plain_size(value: object) -> float:
    """About how many bytes it has, or infinity unless it is plain data in memory."""
    if isinstance(value, list | tuple):
        return len(value) * _plain_size(value[0]) if value else 0
    if isinstance(value, str | bytes | os.PathLike):
        return len(os.fspath(value))
    if isinstance(value, int | float | np.generic):
        return 8
    if isinstance(value, dict):
        return len(value) * _plain_size(next(iter(value.values()), 0))
    if type(value) is np.ndarray:
        return (
            value.size * _plain_size(value.flat[0])
            if value.dtype.hasobject and value.size
            else value.nbytes
        )
    is_pandas = type(value).__module__.partition(".")[0] == "pandas"
    return 8 * getattr(value, "size", math.inf) if is_pandas else math.inf
