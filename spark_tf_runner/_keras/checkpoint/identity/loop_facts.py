"""The facts of a loop of the user's own: what it starts from, its steps and its rows."""

from __future__ import annotations

import argparse
import traceback
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from spark_tf_runner._input.pipelines import origins
from spark_tf_runner._keras.checkpoint.identity import (
    bytecode,
    facts,
    input_facts,
    loop_bodies,
    model_facts,
    references,
)
from spark_tf_runner._keras.checkpoint.identity.facts import Fact
from spark_tf_runner._keras.checkpoint.identity.references import Place
from spark_tf_runner._keras.keras_types import Variable

_TRAINING = {"apply", "apply_gradients", "gradient", "minimize", "train_on_batch", "train_step"}
_SETTINGS = (int, float, str, tuple, list, dict, types.SimpleNamespace, argparse.Namespace)


class Caller(NamedTuple):
    """The user's function, as it begins a loop.

    Attributes:
        named: All that it has at hand.
        body: The facts of the loop's statements that its training depends on.
    """

    named: list[Place]
    body: list[Fact]


def read_the_caller() -> Caller:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    caller = next(x for x in frames if not x.f_globals.get("__name__", "").startswith("spark_tf_r"))
    known = {**caller.f_globals, **caller.f_locals}
    code = caller.f_code
    used = [*code.co_varnames, *code.co_cellvars, *bytecode.read(code).outside]
    named = {name: references.root(name, known[name]) for name in used if name in known}
    return Caller(list(named.values()), _of_body(caller, named))


def _of_body(frame: types.FrameType, named: Mapping[str, Place]) -> list[Fact]:
    def acts(statement: loop_bodies.Statement) -> bool:
        called = [named[x] for x in statement.reads if x in named and _is_function(named[x])]
        code = [statement.code, *references.code_in(facts.within_reach(called))]
        return any(each.assigned or each.members & (bytecode.CHANGING | _TRAINING) for each in code)

    statements = loop_bodies.leading_to(frame, acts)
    code = bytecode.read_part(frame.f_code, [x for each in statements for x in each.instructions])
    written: set[str] = set()
    from_before: dict[str, None] = {}  # The variables whose values come from before the loop.
    for each in statements:
        from_before.update({name: None for name in each.reads if name not in written})
        written |= each.writes
    settings = [named[name] for name in from_before if name in named and _is_setting(named[name])]
    places = facts.within_reach(settings, code.members)
    return [Fact("the loop's body", code.digest), *facts.of_places(places)]


def _is_setting(place: Place) -> bool:
    is_users = references.is_users(type(place.value))
    return _is_function(place) or is_users or isinstance(place.value, _SETTINGS)


def _is_function(place: Place) -> bool:
    return isinstance(place.value, types.FunctionType | tf.types.experimental.PolymorphicFunction)


def of_steps(named: Iterable[Place]) -> list[Fact]:
    """Those of the functions that train, with all that they refer to."""
    found = []
    for each in filter(_is_function, named):
        places = facts.within_reach([each])
        if any(code.words & _TRAINING for code in references.code_in(places)):
            found.append(list(facts.of_places(places)))
    return _in_order(found)


def _in_order(groups: list[list[Fact]]) -> list[Fact]:
    """By their values, as the order of a function's variables follows their names."""
    return [
        x for group in sorted(groups, key=lambda one: repr([y.value for y in one])) for x in group
    ]


def of_kept(keep: Sequence[Any], state: Sequence[Variable]) -> list[Fact]:
    parts = [x for each in keep for x in getattr(each, "_flatten_layers", lambda x=each: [x])()]
    settings = model_facts.settings_of(filter(references.is_part_of_a_model, parts))
    classes = [type(each) for each in parts if references.is_part_of_a_model(each)]
    roots = [references.root(x.__name__, x) for x in classes if references.is_users(x)]
    roots += [references.root(f"what is kept at {at}", x) for at, x in enumerate(keep)]
    code = facts.of_places(facts.within_reach(roots))
    return [*settings, *code, *model_facts.of_values(state, [])]


def of_inputs(items: object, named: Iterable[Place]) -> list[Fact]:
    """Those of the datasets and arrays at hand. A range may grow."""
    found = []
    if isinstance(items, range):
        found.append([facts.setting("the loop's start and step", (items.start, items.step))])
    for place in (references.root("the loop's input", items), *named):
        value = getattr(place.value, "__dict__", {}).get(origins.SOURCE_ATTRIBUTE, place.value)
        if isinstance(value, tf.data.Dataset):
            found.append(input_facts.of_stream(value, place.path).sure)
        elif isinstance(place.value, np.ndarray):
            found.append(list(facts.of_places([place])))
    return _in_order(found)
