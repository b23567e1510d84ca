"""The facts about a model: its settings, the values that it starts from, and its step."""

from __future__ import annotations

import contextlib
import itertools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._input.feeding.feeds import Batch
from spark_tf_runner._input.pipelines import map_functions
from spark_tf_runner._keras import variables
from spark_tf_runner._keras.adapter import KerasAdapter
from spark_tf_runner._keras.checkpoint.identity import facts, references
from spark_tf_runner._keras.checkpoint.identity.facts import Fact
from spark_tf_runner._keras.checkpoint.identity.references import Place
from spark_tf_runner._keras.keras_types import Model, Variable
from spark_tf_runner._keras.step.runner import StepRunner, Trace
from spark_tf_runner._keras.verify import drift
from spark_tf_runner._partition.program import Step

_NOT_SETTINGS = ("name", "seed", "jit_compile")


def _config(part: Any) -> dict[str, object]:
    if not references.is_users(type(part)) and not hasattr(part, "layers"):
        with contextlib.suppress(Exception):  # It need not have one.
            return dict(part.get_config())
    return {}


def _shown(value: object) -> object:
    return f"{value:.6g}" if isinstance(value, float) else value


def _parts(model: Model, adapter: KerasAdapter) -> list[object]:
    return [*model._flatten_layers(include_self=False), *adapter.optimizers(model).values()]


def lines_of_format_2(model: Model, adapter: KerasAdapter) -> list[str]:
    """The kinds and the plain settings of the layers, the optimizers and the loss."""

    def lines(part: object) -> Iterator[str]:
        yield type(part).__name__
        for name, value in sorted(_config(part).items()):
            if isinstance(value, int | float | str) and name not in _NOT_SETTINGS:
                yield f"{type(part).__name__} with {name}={_shown(value)}"

    loss = getattr(model, "loss", None)
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return [*itertools.chain.from_iterable(map(lines, _parts(model, adapter))), f"the loss {name}"]


def _of_config(owner: str, config: object) -> Iterator[Fact]:
    if isinstance(config, dict):
        for name, value in sorted(config.items(), key=str):
            if name not in (*_NOT_SETTINGS, "module", "registered_name", "shared_object_id"):
                is_wrapper = name in ("config", "class_name")
                if not (name == "config" and config.get("class_name") == "__lambda__"):
                    yield from _of_config(owner if is_wrapper else f"{owner}.{name}", value)
    elif isinstance(config, list | tuple) and len(config) <= 8:
        for each in config:
            yield from _of_config(owner, each)
    elif isinstance(config, np.generic):
        yield from _of_config(owner, config.item())
    elif isinstance(config, int | float | str | None):
        yield Fact(owner, str(_shown(config))[:60], True)


def settings_of(parts: Iterable[object]) -> list[Fact]:
    """Those of Keras's own objects, with their initializers, regularizers and schedules."""
    found = []
    for part in parts:
        is_own = references.is_users(type(part))
        name = part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)
        found.append(Fact("a part of yours", None) if is_own else Fact(name, name))
        found += _of_config(name, _config(part))
    return found


def of_settings(model: Model, adapter: KerasAdapter) -> list[Fact]:
    return settings_of([*_parts(model, adapter), *_losses(model)])


def _losses(model: Model) -> list[object]:
    loss: Any = getattr(model, "loss", None)
    given = loss.values() if isinstance(loss, dict) else loss
    return list(given) if isinstance(loss, dict | list | tuple) else [loss]


def of_python(model: Model, adapter: KerasAdapter) -> list[Fact]:
    """The user's code in the model. It counts where the step's graph does not show all."""
    roots = []
    metrics = [getattr(x, "_user_metrics", None) for x in model.metrics]
    for part in (model, *_parts(model, adapter), *_losses(model), *metrics):
        name, attributes = type(part).__name__, getattr(part, "__dict__", {})
        is_own, is_code = references.is_users(type(part)), types.FunctionType | list
        roots += [references.root(name, part)] * isinstance(part, is_code)
        roots += [references.root(name, type(part))] * is_own
        for key, value in attributes.items():
            is_setting = is_own and isinstance(value, int | float) and key[0] != "_"
            is_own_code = isinstance(value, types.FunctionType) and references.is_users(value)
            if is_own_code or (is_setting and not key.startswith(("stop_", "built", "jit_"))):
                roots.append(references.root(f"{name}.{key}", value))
    return list(facts.of_places(facts.within_reach(roots)))


def of_values(state: Sequence[Variable], places: Iterable[Place]) -> list[Fact]:
    """`places` hold the variables that are not among the `state`."""
    named = [(variables.name_of(each), each) for each in state]
    named += [(x.path, cast("Variable", x.value)) for x in places]
    return [facts.of_variable(each, f"the start value of {name}") for name, each in named]


def of_tables(model: Model) -> list[Fact]:
    return [Fact(name, drift.fingerprint(table)) for name, table in drift.tables(model)]


class StepFacts(NamedTuple):
    """The trace of a step for the input's first batch. As a plain tuple it is a stored format.

    Attributes:
        checksums: One for each op that leads to a result or a variable, with all before it.
        seeds: Those that the program has given its stateful draws.
        is_split, for_xla: How it was traced, which the checksums may depend on.
    """

    checksums: Array
    seeds: list[tuple[int, int]]
    is_split: bool
    for_xla: bool
    calls_python: bool

    @classmethod
    def of(cls, runner: StepRunner, trace: Trace) -> StepFacts:
        step, is_split = trace.step, runner.model_step.replicas.count > 1
        ops = {each.op for node in step.core for each in (node, *node.inner_nodes())}
        checksums = np.sort(np.array(step.checksums, np.uint32))
        return cls(
            checksums, step.given_seeds, is_split, trace.for_xla, bool(ops & map_functions.PYTHON)
        )

    def difference(self, runner: StepRunner, first: Batch, what: str) -> str:
        """How today's step differs, to complete "because ...". All ranks must call it."""
        trace = runner.trace_for(first, what)
        now, step = StepFacts.of(runner, trace), trace.step
        if np.array_equal(now.checksums, self.checksums):
            return "the seeds of the step's draws have changed" * (now.seeds != self.seeds)
        if (now.is_split, now.for_xla) != (self.is_split, self.for_xla):
            traced = runner.model_step.trace(
                trace.specs, runner.full_rows, for_xla=self.for_xla, is_split=self.is_split
            )
            step = Step(traced)
            if sorted(step.checksums) == self.checksums.tolist() and now.seeds == self.seeds:
                return ""
        known = set(self.checksums.tolist())
        new = (x.name for x, y in zip(step.core, step.checksums, strict=True) if y not in known)
        return f"the step computes something else, from '{next(new, 'its end')}' on"
