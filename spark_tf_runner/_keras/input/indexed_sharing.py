"""Letting the ranks take turns to make the batches of a `PyDataset` or `Sequence`.

Keras, on rank 0, draws the order of the indexes and calls the hooks around each epoch. The other
ranks' copies make batches only while they can be seen to make the ones that rank 0's would.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
import zlib
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType

import numpy as np
import tensorflow as tf

from spark_tf_runner._input.batching import batches, hashing
from spark_tf_runner._input.batching.batch_specs import Specs
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.counting.indexed_trials import (
    Indexed,
    count_of,
    follows_index,
    random_state,
    small_attributes,
)
from spark_tf_runner._input.feeding import handover
from spark_tf_runner._input.feeding.dealers import Dealer, TurnDealer
from spark_tf_runner._input.feeding.scattered_feed import BLOCK_STEPS, Sharing
from spark_tf_runner._input.pipelines import replay
from spark_tf_runner._keras.adapter import Input, KerasAdapter
from spark_tf_runner._strategy.replica_set import ReplicaSet

_NOT_BY_INDEX = "its __getitem__ draws random numbers, or does not depend on the index alone"
_DREW = (
    "The PyDataset of {what} drew random numbers for some batches while the ranks took turns to "
    "make them, so that epoch may differ from one process's. Rank 0 makes all batches from now on. "
    "Shuffle in on_epoch_end, and not in __getitem__."
)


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
    if not all(peers.all_gather(peers.rank == 0 or follows_index(dataset), what)):
        return given, Sharing(replicas, _NOT_BY_INDEX)
    specs = peers.broadcast(None if peers.rank else adapter.dataset(given).element_spec, what)
    if not all(isinstance(each, tf.TensorSpec) for each in tf.nest.flatten(specs)):
        return given, Sharing(replicas, "its batches have parts that are not dense tensors")
    maker = _Maker(dataset, standardize, specs)
    sharing = _TurnSharing(replicas, what, maker, 1 if processes else max(workers, 1), warn)
    indexes = _indexes_of(dataset, adapter.keras, sharing.run_hook, queued=workers > 1 or processes)
    return replace(given, x=indexes, class_weight=None), sharing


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
        state = random_state(dataset)
        leaves = batches.leaves(self._standardize(dataset[index]))
        if state != random_state(dataset):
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
        drew = suspect is not None and not follows_index(self._maker.dataset, suspect)
        if any(self._replicas.peers.all_gather(drew, self._what)):
            self._give_up(_NOT_BY_INDEX)
            self._warn(_DREW)
        self._run_hooks_on_others()
