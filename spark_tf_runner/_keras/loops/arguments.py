"""The arguments of Keras's `fit`, `evaluate` and `*_on_batch`, under Keras's own names.

The data is typed as `object`, because Keras takes arrays, datasets, generators and much else.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TypeVar

from spark_tf_runner._base.array_types import Nested
from spark_tf_runner._keras.keras_types import Callback, CallbackList


@dataclass(frozen=True)
class FitArguments:
    x: object
    y: object
    sample_weight: object
    class_weight: Mapping[int, float] | None
    batch_size: int | None
    epochs: int
    initial_epoch: int
    steps_per_epoch: int | None
    shuffle: bool | str
    verbose: int | str
    callbacks: Nested[Callback] | CallbackList | None
    validation_data: object
    validation_split: float
    validation_steps: int | None
    validation_batch_size: int | None
    validation_freq: int | Sequence[int]


@dataclass(frozen=True)
class EvaluateArguments:
    x: object
    y: object
    sample_weight: object
    batch_size: int | None
    steps: int | None
    verbose: int | str
    callbacks: Nested[Callback] | CallbackList | None
    return_dict: bool
    kwargs: Mapping[str, object] = field(default_factory=dict)  # Keywords that Keras does not know.


@dataclass(frozen=True)
class OnBatchArguments:
    x: object
    y: object
    sample_weight: object
    return_dict: bool
    class_weight: Mapping[int, float] | None = None  # `test_on_batch` has none.
    reset_metrics: bool | None = None  # Keras 3 has none.


_Arguments = TypeVar("_Arguments", FitArguments, EvaluateArguments, OnBatchArguments)


def from_call(kind: type[_Arguments], bound: Mapping[str, object]) -> _Arguments:
    """Pick the fields of `kind` from all of a call's arguments, with Keras's defaults filled in."""
    given = {each.name: bound[each.name] for each in fields(kind) if each.name in bound}
    return kind(**given)  # type: ignore[arg-type]  # The user's values are taken on trust.
