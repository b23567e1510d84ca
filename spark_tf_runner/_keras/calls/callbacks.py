"""Deciding which of the user's callbacks run on which rank, and what the ranks must agree on."""

from __future__ import annotations

import os
from types import ModuleType
from typing import NamedTuple

import tensorflow as tf

from spark_tf_runner._base.array_types import Nested
from spark_tf_runner._keras.adapter import KerasAdapter
from spark_tf_runner._keras.keras_types import Callback, CallbackList, Model, Phase
from spark_tf_runner._peers.group import PeerGroup

_BATCH_HOOKS: dict[Phase, tuple[str, ...]] = {
    "train": ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
}
# What these do after a batch is known: none calls the other ranks, and only the first one stops.
_KNOWN = ("TerminateOnNaN", "ModelCheckpoint", "TensorBoard", "BackupAndRestore")


class _Destination(NamedTuple):
    """Where one of Keras's own callbacks writes its files."""

    kind: str
    path: str


class _RankCallbacks(NamedTuple):
    """What a rank tells the others about its callbacks."""

    destinations: list[_Destination | None]  # One for each callback.
    per_batch: dict[Phase, bool]
    own_per_batch: dict[Phase, bool]
    kinds: list[str]  # The classes of the callbacks that might change the model.


def _watches_batches(callback: Callback, phase: Phase, keras: ModuleType) -> bool:
    """Whether it does anything at the start or the end of a batch."""
    if hasattr(callback, f"_implements_{phase}_batch_hooks"):
        return bool(getattr(callback, f"_implements_{phase}_batch_hooks")())
    base = keras.callbacks.Callback
    if getattr(callback, "save_freq", None) == "epoch":  # Then the two below do nothing per batch.
        savers = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)
        base = next((each for each in savers if isinstance(callback, each)), base)
    return any(
        name in vars(callback) or getattr(type(callback), name) is not getattr(base, name)
        for name in _BATCH_HOOKS[phase]
    )


def _is_known(callback: Callback, keras: ModuleType) -> bool:
    return type(callback) in [getattr(keras.callbacks, name) for name in _KNOWN] and not any(
        name in vars(callback) for names in _BATCH_HOOKS.values() for name in names
    )


def _per_batch(callbacks: list[Callback], keras: ModuleType) -> dict[Phase, bool]:
    return {
        phase: any(_watches_batches(each, phase, keras) for each in callbacks)
        for phase in _BATCH_HOOKS
    }


def _destination(callback: Callback, adapter: KerasAdapter) -> _Destination | None:
    for name, attribute in adapter.writers.items():
        if isinstance(callback, getattr(adapter.keras.callbacks, name)):
            return _Destination(name, os.path.normpath(getattr(callback, attribute)))
    return None


def _describe(callbacks: list[Callback], adapter: KerasAdapter) -> _RankCallbacks:
    destinations = [_destination(each, adapter) for each in callbacks]
    keras = adapter.keras
    own = [each for each in callbacks if not _is_known(each, keras)]
    kinds = [
        type(each).__name__
        for each, where in zip(callbacks, destinations, strict=True)
        if where is None or where.kind == "BackupAndRestore"
    ]
    return _RankCallbacks(destinations, _per_batch(callbacks, keras), _per_batch(own, keras), kinds)


class AgreedCallbacks:
    """The callbacks of one call of `fit` or `evaluate`. All ranks must create it together.

    Attributes:
        calls: The callbacks that this rank runs.
        alike: Whether all ranks run the same kinds, so that their weights stay the same.
        restores: Whether any rank has a `BackupAndRestore`.
        per_batch: For each phase, whether any rank has a hook for single batches.
        own_per_batch: The same, without those of Keras's callbacks whose effects are known.
    """

    def __init__(
        self,
        given: Nested[Callback] | CallbackList | None,
        model: Model,
        adapter: KerasAdapter,
        peers: PeerGroup,
        what: str,
        *,
        verbose: int | str,
        epochs: int,
        steps: int | None,
    ) -> None:
        keras = adapter.keras
        if isinstance(given, keras.callbacks.CallbackList):
            given = given.callbacks
        callbacks = list(tf.nest.flatten(given)) if given else []
        mine = _describe(callbacks, adapter)
        ranks: list[_RankCallbacks] = peers.all_gather(mine, what)
        # Of the ranks that would write to one path, only the lowest does.
        taken = {where for rank in ranks[: peers.rank] for where in rank.destinations if where}
        kept = [
            each
            for each, where in zip(callbacks, mine.destinations, strict=True)
            if where not in taken
        ]
        self.restores = any("BackupAndRestore" in rank.kinds for rank in ranks)
        self.alike = all(rank.kinds == mine.kinds for rank in ranks) and not self.restores
        self.per_batch = {
            phase: any(rank.per_batch[phase] for rank in ranks) for phase in _BATCH_HOOKS
        }
        self.own_per_batch = {
            phase: any(rank.own_per_batch[phase] for rank in ranks) for phase in _BATCH_HOOKS
        }
        calls = keras.callbacks.CallbackList(
            kept,
            add_history=what == "model.fit",
            model=model,
            verbose=verbose,
            epochs=epochs,
            steps=steps,
        )
        # Keras may end a batch on another thread; a decision to stop must not come a step late.
        calls._async_train = calls._async_test = False
        self.calls: CallbackList = calls
