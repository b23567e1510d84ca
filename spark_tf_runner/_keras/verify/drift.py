"""Checking that all ranks still hold the same variables and lookup tables."""

from __future__ import annotations

import time
import zlib
from collections.abc import Hashable, Iterator
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from spark_tf_runner._keras import model_state, variables
from spark_tf_runner._keras.adapter import KerasAdapter
from spark_tf_runner._keras.keras_types import Model, Variable
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import availability, registry
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._strategy.shared_variables import SharedVariables, is_as_assigned

_REPORTED = "_spark_tf_runner_reported"  # On a variable or table whose drift has been reported.
# After any epoch, this many weights of up to this many elements are compared, in turn.
_AT_ONCE, _SMALL = 32, 1 << 14
_BUDGET = 0.002  # The share of the training time that comparing all the others may take.
# Ranks with other processors, or kernels that add in any order, round what they all compute
# differently. A gap of up to this share of a weight's largest element is closed in silence.
_ROUNDING = 1e-4
_CHECKED = "their variables"
_CURES = {  # By whether it is a table.
    False: "Something changes it on some ranks only, or from their own rows: a callback, or a loop "
    "outside fit. Make the same change on every rank.",
    True: "Each rank filled it from its own rows. Call adapt() from the same line on every rank, "
    "or pass the vocabulary.",
}

_State: TypeAlias = "tf.Variable | tf.lookup.StaticHashTable"
# Variables and tables with their names, under keys that are the same on all ranks.
_NamedStates: TypeAlias = "dict[Hashable, tuple[str, _State]]"


def _is_table(state: object) -> bool:
    # isinstance is slow for such classes.
    return availability.optional(registry.LOOKUP_TABLE) in type(state).__mro__


def tables(model: Model) -> Iterator[tuple[str, tf.lookup.StaticHashTable]]:
    for layer in model._flatten_layers():
        for value in vars(layer).values():
            if _is_table(value) and hasattr(table := getattr(value, "_table", value), "export"):
                yield f"the lookup table of '{layer.name}'", table


def _entries(table: tf.lookup.StaticHashTable) -> set[tuple[object, object]]:
    keys, found = (each.numpy().tolist() for each in table.export())
    return set(zip(map(repr, keys), map(repr, found), strict=True))


def fingerprint(state: _State) -> int:
    if _is_table(state):
        return sum(zlib.crc32(repr(each).encode()) for each in _entries(state))
    return variables.digest([state])


def _largest_gap(state: _State, peers: PeerGroup, what: str) -> tuple[int, str] | None:
    """The rank that is furthest from rank 0, and how far in words; or None if it is rounding."""
    allowed, unit = 0.0, "in {:.0f} entries"
    if _is_table(state):
        entries = _entries(state)
        gap = float(len(entries ^ peers.broadcast(entries, what)))
    else:
        mine = variables.value_of(state)
        first = peers.broadcast(mine, what)
        if first.dtype.kind in "OSU" or first.shape != mine.shape:
            gap = float(np.sum(mine != first) if first.shape == mine.shape else mine.size)
        else:
            gap, unit = (
                np.abs(mine.astype(complex) - first.astype(complex)).max(),
                "by up to {:.3g}",
            )
            allowed = _ROUNDING * float(np.abs(first).max()) * state.dtype.is_floating
    gaps = peers.all_gather(gap, what)
    rank = int(np.argmax(gaps))
    return None if gaps[rank] <= allowed else (rank, unit.format(gaps[rank]))


def _compare(
    states: _NamedStates, worker: WorkerState, peers: PeerGroup, when: str, what: str
) -> None:
    """Report the first that differs."""
    mine = {
        key: fingerprint(state)
        for key, (_, state) in states.items()
        if _REPORTED not in vars(state)
    }
    said = peers.all_gather(mine, what)
    if mine:
        worker.findings.checked(_CHECKED)
    differing = [
        states[key]
        for key in said[0]
        if all(key in theirs for theirs in said) and len({theirs[key] for theirs in said}) > 1
    ]
    for at, (name, state) in enumerate(differing):
        if (gap := _largest_gap(state, peers, what)) is None:
            variables.take_rank_0s([state], peers, what)
            continue
        for _, each in differing[at:]:
            vars(each)[_REPORTED] = True
        more = len(differing) - at - 1
        worker.findings.found(
            id(state),
            f"{name} differs between the ranks",
            f"The ranks no longer hold one model: {when}, {name} on rank {gap[0]} differs from "
            f"rank 0's {gap[1]}{f', and so do {more} more' * (more > 0)}. "
            f"{_CURES[_is_table(state)]}",
        )
        return


def _named(variable: Variable) -> tuple[str, tf.Variable]:
    return f"'{variables.name_of(variable)}'", variables.unwrap(variable)


class DriftMonitor:
    """Compares one model's tables before a `fit`, and its state at the end of each epoch."""

    def __init__(
        self, model: Model, adapter: KerasAdapter, peers: PeerGroup, worker: WorkerState, what: str
    ) -> None:
        self._model, self._adapter, self._peers, self._worker = model, adapter, peers, worker
        self._what, self._due = what, 0.0
        self._small: list[Variable] = []
        _compare(dict(enumerate(tables(model))), worker, peers, "before the first step", what)

    def after_epoch(self, epoch: int, *, last: bool) -> None:
        """Compare some of the small weights, and everything if that is due or they differ.

        When epochs are short, large weights, tables and optimizers are compared only now and then.
        """
        began, groups = time.monotonic(), max(1, -(-len(self._small) // _AT_ONCE))
        mine = (variables.digest(self._small[epoch % groups :: groups]), began >= self._due)
        said = self._peers.all_gather(mine, self._what)
        agree = len({digest for digest, _ in said}) == 1
        if agree and not last and not any(is_due for _, is_due in said):
            return
        # A random generator is left out, as one rank alone may draw from it, in a prediction.
        found = model_state.of_model(self._model, self._adapter)
        found = [each for each in found if not variables.may_be_random_state(each)]
        states: _NamedStates = dict(enumerate([*tables(self._model), *map(_named, found)]))
        _compare(states, self._worker, self._peers, f"after epoch {epoch + 1}", self._what)
        self._small = [
            each
            for each in variables.among(self._model.weights)
            if (each.shape.num_elements() or 0) <= _SMALL
            and _REPORTED not in vars(variables.unwrap(each))
        ]
        self._due = began + (time.monotonic() - began) / _BUDGET


def compare_at_the_end(worker: WorkerState, shared: SharedVariables) -> None:
    """Compare the weights that `strategy.run` has used, unless they were last set by hand.

    Rank 0 may well load the best weights alone, in order to return them.
    """
    states: _NamedStates = {
        number: _named(each)
        for number, each in shared.by_number.items()
        if each.trainable and not is_as_assigned(each)
    }
    _compare(states, worker, shared.peers, "when the function returned", "the end of the function")
