"""Letting the ranks take turns to make the batches of a `PyDataset` or `Sequence`.

Keras, on rank 0, draws the order of the indexes and calls the hooks around each epoch. The other
ranks' copies make batches only while they can be seen to make the ones that rank 0's would.
"""

from __future__ import annotations

import contextlib
import copy
import math
import os
import pickle
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from spark_tf_runner._keras import seeds
from spark_tf_runner._keras.adapter import Input, KerasAdapter
from spark_tf_runner._keras.batching import batches, hashing
from spark_tf_runner._keras.batching.batch_specs import Specs
from spark_tf_runner._keras.batching.batches import BatchData
from spark_tf_runner._keras.feeding import handover
from spark_tf_runner._keras.feeding.dealers import Dealer, TurnDealer
from spark_tf_runner._keras.feeding.scattered_feed import BLOCK_STEPS, Sharing
from spark_tf_runner._keras.pipelines import replay
from spark_tf_runner._strategy.replica_set import ReplicaSet

_MOST_SHARED_BYTES = 16 << 20  # Rank 0's order of rows is copied from attributes up to this size.
_NOT_BY_INDEX = "its __getitem__ draws random numbers, or does not depend on the index alone"
_DREW = (
    "The PyDataset of {what} drew random numbers for some batches while the ranks took turns to "
    "make them, so that epoch may differ from one process's. Rank 0 makes all batches from now on. "
    "Shuffle in on_epoch_end, and not in __getitem__."
)


class Indexed(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> object: ...


def share(
    given: Input,
    replicas: ReplicaSet,
    what: str,
    adapter: KerasAdapter,
    warn: Callable[[str], None],
) -> tuple[Input, Sharing]:
    """The input that rank 0 should read, and who makes its batches. All ranks must call it."""
    peers, dataset = replicas.peers, given.x
    # These may follow each host's cores, and all ranks must read equally far ahead.
    own = getattr(dataset, "_use_multiprocessing", False), getattr(dataset, "_workers", 1)
    processes, workers = peers.broadcast(own, what)
    standardize = adapter.standardizer(given)
    if standardize is None:
        return given, Sharing(replicas, "tf-keras applies class_weight")
    if processes and workers > peers.size:
        return given, Sharing(replicas, "it has more processes of its own than there are ranks")
    # Rank 0's copy is left alone, since asking it could change the batches that follow.
    if not all(peers.all_gather(peers.rank == 0 or _follows_index(dataset), what)):
        return given, Sharing(replicas, _NOT_BY_INDEX)
    specs = peers.broadcast(None if peers.rank else adapter.dataset(given).element_spec, what)
    if not all(isinstance(each, tf.TensorSpec) for each in tf.nest.flatten(specs)):
        return given, Sharing(replicas, "its batches have parts that are not dense tensors")
    maker = _Maker(dataset, standardize, specs)
    sharing = _TurnSharing(replicas, what, maker, 1 if processes else max(workers, 1), warn)
    indexes = _indexes_of(dataset, adapter.keras, sharing.run_hook, queued=workers > 1 or processes)
    return replace(given, x=indexes, class_weight=None), sharing


def count_of(dataset: Indexed) -> int | None:
    """The number of batches, or None if there is no end."""
    return dataset.num_batches if hasattr(dataset, "num_batches") else len(dataset)


def _indexes_of(
    dataset: Indexed, keras: ModuleType, run_hook: Callable[[str], None], *, queued: bool
) -> object:
    """A stand-in whose batches are their own indexes. It passes its hooks to `run_hook`."""

    class Indexes(keras.utils.Sequence):  # type: ignore[misc, name-defined]
        num_batches = property(lambda self: count_of(dataset))

        def __len__(self) -> int:
            return len(dataset)

        def __getitem__(self, index: int) -> BatchData:
            return (np.array([index]),)

        def on_epoch_begin(self) -> None:
            run_hook("on_epoch_begin")

        def on_epoch_end(self) -> None:
            run_hook("on_epoch_end")

    setattr(Indexes, replay.FOLLOWS_INDEX, True)
    # Keras orders the indexes in another place if it has workers.
    return Indexes(workers=2) if queued and hasattr(keras.utils, "PyDataset") else Indexes()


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


def _random_state(dataset: Indexed) -> bytes:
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
            stack.callback(holder.set, holder.get())
        yield trial


def may_vary(dataset: Indexed) -> bool:
    """Whether its batches depend on more than the index and its `small_attributes`."""
    orders = [x for x in vars(dataset).values() if hasattr(x, "__len__")]
    with on_trial(dataset, {}) as trial:
        is_large = any(_MOST_SHARED_BYTES < _plain_size(each) < math.inf for each in orders)
        return is_large or not _follows_index(trial)


def small_attributes(dataset: Indexed) -> dict[str, bytes]:
    """The pickles of the lists, arrays and frames that could hold an order of rows."""
    found = {}
    for name, value in vars(dataset).items():
        is_collection = hasattr(value, "__len__") and not isinstance(value, dict | str)
        if is_collection and _plain_size(value) <= _MOST_SHARED_BYTES:
            with contextlib.suppress(Exception):  # It may hold anything.
                found[name] = pickle.dumps(value)
    return found


def _follows_index(dataset: Indexed, index: int | None = None) -> bool:
    """Whether it gives one batch for an index each time, without drawing random numbers.

    By default the first and the last index are tried, at which some datasets shuffle.
    """
    # This rank's copy need not work at all.
    with contextlib.suppress(Exception), seeds.global_state_kept():
        state, before = _random_state(dataset), _numbers(dataset)
        first, between = (0, (count_of(dataset) or 2) - 1) if index is None else (index, index)
        digest = hashing.digest([dataset[first]])
        dataset[between]
        again = [dataset, *_with_counters_advanced(dataset, before)]
        is_same = all(digest == hashing.digest([each[first]]) for each in again)
        return is_same and state == _random_state(dataset)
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


class _Maker:
    """Makes the batch for an index as Keras would.

    Attributes:
        overrides: Rank 0's values of the attributes in which this rank's dataset differs.
        suspect: An index for which random numbers were drawn, perhaps by another thread.
    """

    def __init__(
        self, dataset: Indexed, standardize: Callable[[object], object], specs: Specs
    ) -> None:
        self.dataset, self._standardize, self._specs = dataset, standardize, specs
        self.overrides: dict[str, object] = {}
        self.suspect: int | None = None

    def __call__(self, recipe: BatchData) -> BatchData:
        (index,), dataset = tf.nest.flatten(recipe)[0].tolist(), self.dataset
        if self.overrides:  # The user's own object stays as it is.
            dataset = copy.copy(dataset)
            vars(dataset).update(self.overrides)
        state = _random_state(dataset)
        leaves = batches.leaves(self._standardize(dataset[index]))
        if state != _random_state(dataset):
            self.suspect = index
        specs = tf.nest.flatten(self._specs)
        arrays = [_as_array(leaf, spec.dtype) for leaf, spec in zip(leaves, specs, strict=True)]
        return tf.nest.pack_sequence_as(self._specs, arrays)


def _as_array(leaf: object, dtype: tf.DType) -> BatchData:
    if dtype == tf.string:
        return batches.on_host(tf.convert_to_tensor(leaf, dtype))
    return np.array(leaf, dtype.as_numpy_dtype)  # It is copied, as the dataset may reuse a buffer.


class _TurnSharing(Sharing):
    """Before each epoch, the ranks take over rank 0's order of rows and compare one batch."""

    first_by_rank_0 = True

    def __init__(
        self,
        replicas: ReplicaSet,
        what: str,
        maker: _Maker,
        threads: int,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(replicas, "", 1, maker)
        self._replicas, self._what, self._maker = replicas, what, maker
        self._threads, self._warn = threads, warn
        self._given_up = False
        self._in_turns = False
        # On rank 0, the hooks that it has yet to run, and those that the other ranks have.
        self._held_back: list[str] = []
        self._for_others: list[str] = []

    def run_hook(self, hook: str) -> None:
        """On rank 0. A hook may shuffle, so it waits for the batches that are still being made."""
        if self._in_turns:
            self._held_back.append(hook)
        else:
            self._for_others.append(hook)
            getattr(self._maker.dataset, hook)()

    def _end_turns(self) -> None:
        hooks, self._held_back, self._in_turns = self._held_back, [], False
        for hook in hooks:
            self.run_hook(hook)

    def settle(self) -> None:
        super().settle()
        self._end_turns()

    def dealer(self, upcoming: Callable[[], BatchData]) -> Dealer:
        shared = None if self._given_up else self._shared_dealer(upcoming())
        self._in_turns = shared is not None
        self.block_steps = BLOCK_STEPS if shared else 1
        return shared or self.whole

    def _shared_dealer(self, recipe: BatchData) -> Dealer | None:
        peers = self._replicas.peers
        self._run_hooks_on_others()
        if (recipe := peers.broadcast(recipe, self._what)) is None:
            return None
        self._take_over_order()
        # The others try first, because a draw on rank 0 would shift all of its later ones.
        self._maker.suspect = None
        mine = self._digest_of_batch(recipe) if peers.rank else None
        if any(peers.all_gather(self._maker.suspect is not None, self._what)):
            self._give_up(_NOT_BY_INDEX)
            return None
        mine = mine if peers.rank else self._digest_of_batch(recipe)
        if len(set(peers.all_gather(mine, self._what))) > 1 or mine is None:
            self._give_up("the ranks' copies of it give different batches for one index")
        elif self._shared is None:
            if connected := handover.between(self._replicas.peers, self._what):
                self._shared = TurnDealer(self._replicas, self._maker, connected, self._threads)
            else:
                self._give_up(handover.UNREACHABLE)
        return None if self._given_up else self._shared

    def _digest_of_batch(self, recipe: BatchData) -> int | None:
        with contextlib.suppress(Exception):  # Rank 0 will meet it again, if it is real.
            return hashing.digest([self._maker(recipe)])
        return None

    def _give_up(self, reason: str) -> None:
        self._given_up, self.reason = True, reason

    def _run_hooks_on_others(self) -> None:
        peers = self._replicas.peers
        hooks = peers.broadcast(list(self._for_others), self._what)
        self._for_others.clear()
        for hook in hooks if peers.rank else ():
            with contextlib.suppress(Exception):  # The comparison of a batch will show it.
                getattr(self._maker.dataset, hook)()

    def _take_over_order(self) -> None:
        """Each rank may have shuffled a list of its own, without a seed."""
        peers, mine = self._replicas.peers, small_attributes(self._maker.dataset)
        said = peers.all_gather({name: zlib.crc32(x) for name, x in mine.items()}, self._what)
        differing = [x for x in said[0] if any(each.get(x) != said[0][x] for each in said)]
        first = peers.broadcast(None if peers.rank else {x: mine[x] for x in differing}, self._what)
        if peers.rank and first is not None:
            self._maker.overrides = {name: pickle.loads(data) for name, data in first.items()}

    def after_epoch(self) -> None:
        self._end_turns()
        if self._given_up:
            return
        suspect, self._maker.suspect = self._maker.suspect, None
        drew = suspect is not None and not _follows_index(self._maker.dataset, suspect)
        if any(self._replicas.peers.all_gather(drew, self._what)):
            self._give_up(_NOT_BY_INDEX)
            self._warn(_DREW)
        self._run_hooks_on_others()
