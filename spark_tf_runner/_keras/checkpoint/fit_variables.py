"""All the variables that a `fit` keeps: those of its model, and those that lie outside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._keras import model_state, variables
from spark_tf_runner._keras.calls.model_call import ModelCall
from spark_tf_runner._keras.checkpoint import variable_state
from spark_tf_runner._keras.checkpoint.formats import FitState
from spark_tf_runner._keras.checkpoint.identity import model_facts, references
from spark_tf_runner._keras.checkpoint.identity.callback_kinds import Known
from spark_tf_runner._keras.checkpoint.identity.facts import Fact
from spark_tf_runner._keras.checkpoint.identity.references import Place
from spark_tf_runner._keras.keras_types import Variable

_DRAWS = "draws of "  # How the names of the counters of the step's stateful random ops start.
_GENERATOR = "global_seed_generator"
_TALLIES = ("_train_counter", "_test_counter", "_predict_counter")  # tf-keras only counts in these.


class FitVariables:
    """It is made once the model has been built.

    Attributes:
        places: Those of the variables and generators within reach, as `find` last saw them.
    """

    def __init__(self, call: ModelCall) -> None:
        self._call, self._model, self._adapter = call, call.model, call.adapter
        self.places: list[Place] = []

    def _within_reach(self, callbacks: Sequence[Known], *, with_metrics: bool) -> list[Place]:
        """The roots' names are a stored format."""
        model, root = self._model, references.root
        roots = [root("model", model)]
        lambdas = ("LambdaCallback", "LearningRateScheduler")
        own = [x for x in callbacks if references.is_users(type(x.callback)) or x.key[0] in lambdas]
        roots += [root(f"callbacks.{at}", x.callback, x.alias) for at, x in enumerate(own)]
        roots += [root(f"layers.{at}", x) for at, x in enumerate(model._flatten_layers())]
        places = references.walk(
            roots, lambda place: with_metrics or not hasattr(type(place.value), "update_state")
        )
        known = [*model_state.of_model(model, self._adapter), *self.of_metrics().values()]
        inside = {id(variables.unwrap(each)) for each in known}
        return [
            each
            for each in references.holding_state(places)
            if not references.is_variable(each.value)
            or id(variables.unwrap(cast("Variable", each.value))) not in inside
        ]

    def start_values(self, acting: Sequence[Known]) -> list[Fact]:
        places = self._within_reach(acting, with_metrics=False)
        outside = [x for x in places if references.is_variable(x.value)]
        generator = self._adapter.shared_state().get(_GENERATOR)
        state = model_state.of_model(self._model, self._adapter)
        state += [generator.state] if generator else []
        return model_facts.of_values(state, [x for x in outside if not x.path.endswith(_TALLIES)])

    def find(self, callbacks: Sequence[Known], paths: Mapping[str, str]) -> None:
        """`paths` has those of an earlier run, by their aliases."""
        self.places = references.as_before(self._within_reach(callbacks, with_metrics=True), paths)

    def of_metrics(self) -> dict[str, Variable]:
        found = {id(each): each for metric in self._model.metrics for each in metric.variables}
        return {str(number): each for number, each in enumerate(found.values())}

    def _others(self, *, wanted: Mapping[str, object] | None = None) -> dict[str, Variable]:
        shared = self._adapter.shared_state()
        if wanted is not None and _GENERATOR in wanted and shared.get(_GENERATOR) is None:
            shared[_GENERATOR] = self._adapter.keras.random.SeedGenerator(0)  # The step would.
        counters = self._call.step_runner("train").counters
        for key in wanted or ():
            if key.startswith(_DRAWS) and key.removeprefix(_DRAWS) not in counters:
                counters[key.removeprefix(_DRAWS)] = tf.Variable(0, False, dtype=tf.int64)
        found = {x.path: x.value for x in self.places if references.is_variable(x.value)}
        found.update({_DRAWS + key: each for key, each in counters.items()})
        if (generator := shared.get(_GENERATOR)) is not None:
            found[_GENERATOR] = generator.state
        return cast("dict[str, Variable]", found)

    def read(self) -> tuple[list[Array], dict[str, Array]]:
        """The values of the model's variables, and of the others."""
        state = model_state.of_model(self._model, self._adapter)
        return model_state.read(state), variable_state.read(self._others())

    def targets(self) -> dict[str, list[int]]:
        """For each optimizer, the places in `model.variables` of what it trains."""
        places = {id(each): at for at, each in enumerate(self._model.variables)}
        return {
            name: [
                places[id(x)] for x in getattr(one, "_trainable_variables", ()) if id(x) in places
            ]
            for name, one in self._adapter.optimizers(self._model).items()
        }

    def misfit(self, saved: FitState) -> str:
        """Build the optimizers as they were. It is empty if the saved values then fit."""
        model, adapter = self._model, self._adapter
        for name, targets in saved["optimizers"].items():
            optimizer = adapter.optimizers(model).get(name)
            is_unbuilt = optimizer is not None and not getattr(optimizer, "built", True)
            if optimizer and is_unbuilt and targets and max(targets) < len(model.variables):
                optimizer.build([model.variables[index] for index in targets])
        shapes = [tuple(each.shape) for each in model_state.of_model(model, adapter)]
        fits = shapes == [np.shape(each) for each in saved["variables"]]
        return "" if fits else "its model differs from the one that was saved"

    def write(self, saved: FitState) -> None:
        model_state.write(model_state.of_model(self._model, self._adapter), saved["variables"])
        others = saved["other_variables"]
        variable_state.write(self._others(wanted=others), others)
