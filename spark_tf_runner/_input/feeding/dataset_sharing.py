"""Sharing the maps of a `tf.data` pipeline between the ranks, where that changes no batch."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from spark_tf_runner._input.batching import batches, hashing
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.feeding import handover, read_ahead
from spark_tf_runner._input.feeding.dealers import Dealer, RowDealer, TurnDealer
from spark_tf_runner._input.feeding.scattered_feed import BLOCK_STEPS, Sharing
from spark_tf_runner._input.pipelines import dataset_sources, lent_maps, map_functions, pipeline_cut
from spark_tf_runner._input.pipelines.dataset_sources import static_rows
from spark_tf_runner._input.pipelines.moved_maps import MovedMaps
from spark_tf_runner._input.pipelines.pipeline_cut import UNKNOWN_LAYOUT, Cut, function_of
from spark_tf_runner._strategy.replica_set import ReplicaSet

_TRIAL_ROWS = 2
_shared = itertools.count()  # It numbers the datasets, for the requests about their maps.


def share(
    dataset: tf.data.Dataset, replicas: ReplicaSet, what: str, *, same_arrays: bool
) -> tuple[tf.data.Dataset, Sharing]:
    """The dataset that rank 0 should read, and who finishes its batches. All ranks must call it.

    `same_arrays` says that all ranks' sources hold the same arrays, in the same order.
    """
    peers, reason, mine = replicas.peers, "the runner does not know one of its stages", None
    topic, lent = peers.broadcast(f"map {next(_shared)}", what), {}
    with contextlib.ExitStack() as lending:
        with contextlib.suppress(*UNKNOWN_LAYOUT):
            cut, recipes = pipeline_cut.find(dataset, same_arrays=same_arrays), dataset
            reason, maps = cut.reason, list(lent_maps.lendable(cut.base)) * (peers.size > 1)
            for at, stage in enumerate(maps):
                lent[id(stage)] = lent_maps.LentMap(stage, peers, f"{topic}.{at}")
                lending.callback(lent[id(stage)].close)
            if peers.rank == 0:
                recipes = lent_maps.with_lent(cut.base, lent)
                if cut.above:
                    recipes = pipeline_cut.without_maps(replace(cut, base=recipes))
            sharing = Sharing(replicas, reason, block_steps(dataset))
            sharing = _MapSharing(replicas, what, cut) if cut.above else sharing
            if recipes.cardinality() == dataset.cardinality():
                mine = _description(cut, maps)
        if len(set(peers.all_gather(mine, what))) == 1 and mine is not None:
            sharing.on_close = lending.pop_all()
            return recipes, sharing
    if mine is not None:
        reason = "its map functions or their tables differ between the ranks"
    return dataset, Sharing(replicas, reason, block_steps(dataset))


def block_steps(dataset: tf.data.Dataset) -> int:
    """How far it may be read ahead. Python code or a variable could follow the steps."""
    stages = dataset_sources.stages_of(dataset)
    with contextlib.suppress(*UNKNOWN_LAYOUT):
        functions = [each.function for stage in stages for each in stage._functions()]
        if not any(map_functions.traits(each).sees_steps for each in functions):
            return BLOCK_STEPS
    return 1


def _description(cut: Cut, lent: list[tf.data.Dataset]) -> tuple[object, ...]:
    """All that must be the same for one rank to finish another's batches."""
    kinds = tuple(map(dataset_sources.kind, cut.above))
    functions = tuple(map_functions.fingerprint(function_of(each)) for each in cut.maps + lent)
    return kinds, functions, cut.by_position


class _MapSharing(Sharing):
    """Each rank maps its own rows, or they take turns if a map needs the whole batch."""

    def __init__(self, replicas: ReplicaSet, what: str, cut: Cut) -> None:
        self._replicas, self._what, self._cut, self._make = replicas, what, cut, MovedMaps(cut)
        self._by_rows = cut.by_rows
        self._chosen: Dealer | None = None
        reason = "it alone reads and orders the rows" if cut.by_position else cut.reason
        super().__init__(replicas, reason, block_steps(cut.base), self._make)

    def rows(self, of_recipes: int | None) -> int | None:
        return static_rows(self._cut.above[-1])

    def dealer(self, upcoming: Callable[[], BatchData]) -> Dealer:
        if self._chosen is None:
            self._shared = self._shared_dealer(upcoming)
            self._chosen = self._shared or self.whole
        return self._chosen

    def _shared_dealer(self, upcoming: Callable[[], BatchData]) -> Dealer | None:
        if self._cut.maps and not self._ranks_agree(upcoming()):
            self.reason = "other ranks get other results from its maps, or lack its files"
            return None
        if self._by_rows:
            return RowDealer(self._replicas, self._make)
        if self._replicas.peers.broadcast(self._is_quicker_than_sending(upcoming()), self._what):
            return None
        if connected := handover.between(self._replicas.peers, self._what):
            return TurnDealer(self._replicas, self._make, connected)
        self.reason = handover.UNREACHABLE
        return None

    def _is_quicker_than_sending(self, recipe: BatchData) -> bool:
        """Whether rank 0 maps a batch in less time than it takes to pass it to another rank."""
        sending = batches.size_in_bytes(recipe) / lent_maps.SENT_BYTES_A_SECOND
        if sending <= read_ahead.SLOW_SECONDS:
            return False
        began = time.perf_counter()
        self._make(recipe)
        return time.perf_counter() - began < sending

    def _ranks_agree(self, recipe: BatchData) -> bool:
        """Whether all ranks make the same of rank 0's first rows. A map may read local files."""
        peers, mine = self._replicas.peers, None
        if recipe is not None and self._by_rows:
            (recipe,) = batches.cut(recipe, [_TRIAL_ROWS])
        recipe = peers.broadcast(recipe, self._what)
        functions = [function_of(each) for each in self._cut.maps]
        draws = any(map_functions.traits(each).draws for each in functions)
        if draws and any(map(map_functions.calls_python, functions)):
            return False  # Python code can be compared only by its results, which the draws hide.
        if recipe is not None:
            with contextlib.suppress(
                tf.errors.OpError
            ):  # Rank 0 will meet it again, if it is real.
                made = self._make(recipe)
                mine = draws or hashing.digest([made])
        return len(set(peers.all_gather(mine, self._what))) == 1 and mine is not None
