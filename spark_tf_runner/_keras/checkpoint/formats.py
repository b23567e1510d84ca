"""The contents of the state of `fit`, which are a stored format, and reading earlier formats."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict, cast

import numpy as np

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._keras.checkpoint.identity.row_sums import Data
from spark_tf_runner._keras.checkpoint.python_state import Values
from spark_tf_runner._storage import snapshot

# For each stream, by its argument's name: how many batches were read, and their `BatchLog`'s sum.
Marks: TypeAlias = "dict[str, tuple[int, int]]"
_CHANGED_AT_THE_END = ("ranks", "variables", "other_variables")


class RankState(TypedDict):
    callbacks: tuple[Any, ...]  # The fields of `RankCallbacks`.
    whereabouts: dict[tuple[str, int, str], tuple[str, bool]]  # See `CallbackState`.
    lost: list[str]  # Why going on from this state would give another model.
    position: tuple[object, int] | None  # Of arrays or a shard, at the start of the epoch.
    python_at_fit: Values  # Before the first batch of all was read.
    python_at_epoch: Values
    python: Values


class _OfFormat2(TypedDict, total=False):
    model: list[str] | None
    data: Data
    seed: int | None  # TensorFlow's global one.


class FitState(_OfFormat2):
    claim: str  # Of the run that wrote it.
    epoch: int
    step: int | None  # The steps of that epoch that are done, or None if it has not begun.
    stopped: bool
    finished: bool
    logs: list[str]  # For each epoch, its number and its logs, from `snapshot.to_text`.
    ranks: list[RankState]
    variables: list[Array]  # In the order of `model_state.of_model`.
    optimizers: dict[str, list[int]]  # For each, the places of its targets in `model.variables`.
    other_variables: dict[str, Array]  # By the paths of `references.find`.
    paths: dict[str, str]  # The paths of those and of random generators, by their aliases.
    metrics: dict[str, Array]  # By their numbers, in mid-epoch.
    before_end: dict[str, Any] | None  # If it is finished, the fields that were otherwise before.
    facts: list[str]  # For each rank, its `fit_identity.Parts`, from `snapshot.to_text`.
    step_facts: tuple[Any, ...] | None  # The fields of `StepFacts`.
    lost_in_step: list[str]  # As a rank's `lost`, but it matters only if there are more steps.
    settings: dict[str, int | None]
    follows_ranks: bool
    input_lists: dict[str, int | None]  # Checksums of a `PyDataset`'s orders, at an epoch's end.
    first_batch: int | None  # For a stream, the hash of its first batch.
    marks: tuple[Marks, Marks]  # At the epoch's start; and in mid-epoch, with the next batch.


def changed(before: FitState, after: FitState) -> dict[str, Any]:
    """The value of `before_end`. The weights are stored twice only if they have changed."""
    pairs = zip(before["variables"], after["variables"], strict=False)
    is_same = len(before["variables"]) == len(after["variables"])
    is_same = is_same and all(np.array_equal(*pair) for pair in pairs)
    fields: Mapping[str, object] = before
    return {x: fields[x] for x in _CHANGED_AT_THE_END if not (is_same and x == "variables")}


def for_epochs(state: Mapping[str, Any] | None, epochs: int) -> FitState | None:
    """What was stored, in today's format, as a `fit` of so many epochs goes on from it."""
    if state is None:
        return None
    if "claim" not in state:
        state = _from_format_1(state)
    if "facts" not in state:
        state = _from_format_2(state)
    if state["before_end"] and not state["stopped"] and epochs > state["settings"]["epochs"]:
        state = {**state, **state["before_end"], "finished": False}
    return cast(FitState, state)


def _from_format_2(state: Mapping[str, Any]) -> dict[str, Any]:
    ranks = [{**rank, "whereabouts": {}, "lost": []} for rank in state["ranks"]]
    lost = [f"it cannot keep {each}" for rank in ranks for each in rank["callbacks"][2]]
    added: dict[str, object] = {"paths": {}, "before_end": None, "facts": [], "step_facts": None}
    return {**state, **added, "ranks": ranks, "lost_in_step": lost, "marks": ({}, {})}


def _from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """It was written only at the ends of epochs, and says nothing of what it was made of."""
    return {
        **state,
        "claim": "",
        "step": None,
        "logs": list(map(snapshot.to_text, state["logs"].items())),
        "ranks": list(map(_upgraded_rank, state["ranks"])),
        "other_variables": {},
        "metrics": {},
        "settings": {},
        "follows_ranks": False,
        "input_lists": {},
        "first_batch": None,
    }


def _upgraded_rank(rank: Mapping[str, Any]) -> dict[str, Any]:
    counts, own = collections.Counter[str](), {}
    for kind, attributes in rank["callbacks"]:
        own.update({(kind, counts[kind], name): value for name, value in attributes.items()})
        counts[kind] += 1
    (version, numbers, gauss), of_numpy = rank["random"]
    python = {"random": (version, np.array(numbers, np.uint32), gauss), "numpy": of_numpy}
    return {
        "callbacks": (own, [], []),
        "position": None,
        "python_at_fit": {},
        "python_at_epoch": python,
        "python": python,
    }
