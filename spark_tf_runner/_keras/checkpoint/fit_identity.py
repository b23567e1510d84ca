"""Deciding whether a stored state is of the `fit` that the program now makes."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from spark_tf_runner._input.batching.batch_log import BatchLog
from spark_tf_runner._input.feeding.feeds import Batch, Feed, RowsFeed
from spark_tf_runner._keras.adapter import Input
from spark_tf_runner._keras.calls.model_call import ModelCall
from spark_tf_runner._keras.checkpoint.comparison import Comparison
from spark_tf_runner._keras.checkpoint.formats import FitState
from spark_tf_runner._keras.checkpoint.identity import (
    facts,
    input_facts,
    model_facts,
    references,
    row_sums,
)
from spark_tf_runner._keras.checkpoint.identity.callback_kinds import Known
from spark_tf_runner._keras.checkpoint.identity.facts import Fact
from spark_tf_runner._keras.checkpoint.identity.model_facts import StepFacts
from spark_tf_runner._keras.step.runner import is_eager
from spark_tf_runner._patches import registry
from spark_tf_runner._storage import snapshot

Parts: TypeAlias = "dict[str, list[Fact]]"
# The parts that decide, in the order in which they explain a difference best.
_SURE = ("call", "x", "validation_data", "callbacks", "optimizers", "start")
_UNSURE = ("x, unsure", "validation_data, unsure")
_SET_BY_ANY = {"stop_training", "learning_rate", "lr"}


class FitIdentity:
    """The facts of one call of `fit`. All ranks must call its methods together.

    Attributes:
        texts: On rank 0, the `Parts` of each rank in the form in which they are stored.
        varies_in_order: Whether an epoch that is read again may have its rows in another order.
    """

    def __init__(self, call: ModelCall) -> None:
        self._call, self._peers = call, call.replicas.peers
        self._parts: Parts = {}
        self._step: StepFacts | None = None
        self._left_out: list[str] = []
        self.varies_in_order = False
        self.first_batch: int | None = None

    def note_input(self, key: str, given: Input, feed: Feed, call: ModelCall) -> None:
        """Call it before any batch is read. `call` is that of the ranks which read this input."""
        name = "the input" if key == "x" else "the validation data"
        found = input_facts.of_input(given, feed, call.replicas.peers, name, call.what)
        steps = facts.setting("steps_per_epoch" if key == "x" else "validation_steps", given.steps)
        self._parts[key] = [steps] * (not feed.follows_ranks) + found.sure
        self._parts[f"{key}, unsure"] = found.unsure
        if key == "x":
            self._input, self._feed, self.varies_in_order = given, feed, found.varies_in_order
        if found.hides_rows and found.varies:
            self._left_out.append(f"the batches of {name}, which vary from run to run")
        elif found.hides_rows:
            feed.log = BatchLog()

    def note_model(self, first: Batch, settings: Mapping[str, object]) -> None:
        """Call it once the model has been built from the input's first batch."""
        call, given, model = self._call, self._input, self._call.model
        self._first, self._runner = first, call.step_runner("train")
        if self._feed.log is not None:
            self.first_batch = row_sums.of_batch(first, self._peers, call.what)
        seed = registry.GLOBAL_SEED.get()()
        of_call = {
            "the seed": None if seed is None else int(seed),
            **settings,
            "shuffle": None if isinstance(given.x, tf.data.Dataset) else given.shuffle,
            "class_weight": given.class_weight and sorted(given.class_weight.items()),
            "steps_per_execution": call.adapter.steps_per_execution(model),
            "run_eagerly": is_eager(model),
            "the number of replicas with batch statistics of their own": (
                call.replicas.count if call.worker.batch_norm == "per_replica" else 1
            ),
        }
        if self._peers.rank == 0:
            self._parts["call"] = list(itertools.starmap(facts.setting, of_call.items()))
            self._parts["settings"] = model_facts.of_settings(model, call.adapter)
            self._parts["python"] = model_facts.of_python(model, call.adapter)
            optimizers = call.adapter.optimizers(model).values()
            self._parts["optimizers"] = model_facts.settings_of(optimizers)

    def note_start(self, callbacks: Sequence[Known], start: list[Fact], epochs: int) -> None:
        """Call it before `on_train_begin`. `start` has the values of the variables."""
        model, acting = self._call.model, [each for each in callbacks if each.acts]
        mine = self._parts["callbacks"] = []
        for each in acting:
            kind = type(each.callback)
            name = "" if references.is_users(kind) else kind.__name__
            mine += [Fact(f"the callback {kind.__name__}", name)]
            mine += facts.of_places(each.places[1:])
        if any("params" in each.words for each in acting):
            mine.append(facts.setting("epochs, which a callback reads,", epochs))
        step = getattr(type(model), "test_step", None)
        if acting and references.is_users(step):  # Its logs steer the callbacks.
            mine += facts.of_places(facts.within_reach([references.root("test_step", step)]))
        if self._peers.rank == 0:
            self._parts["start"] = start + model_facts.of_tables(model)
            self._parts["versions"] = [
                facts.setting("Python", sys.version_info[:2]),
                facts.setting("TensorFlow", tf.__version__),
                facts.setting("Keras", getattr(self._call.adapter.keras, "__version__", "")),
            ]
        self._assigned = sorted({x for each in acting for x in each.assigned} - _SET_BY_ANY)
        self._sets_any = any("setattr" in each.words for each in acting)
        self._attributes = self._read_attributes()
        plain = {key: list(map(tuple, part)) for key, part in self._parts.items()}
        self.texts = self._peers.gather(snapshot.to_text(plain), self._call.what)

    def _read_attributes(self) -> dict[tuple[int, str], object]:
        """The settings of the model's parts that a callback might assign."""
        model, adapter = self._call.model, self._call.adapter
        if not (self._assigned or self._sets_any):
            return {}
        parts = [*model._flatten_layers(), *adapter.optimizers(model).values()]
        found: dict[tuple[int, str], object] = {}
        for number, part in enumerate([*parts, getattr(model, "loss", None)]):
            own = getattr(part, "__dict__", ()) if references.is_users(type(part)) else ()
            names = ["trainable", *(x for x in own if x[0] != "_")] * self._sets_any
            for name in {*self._assigned, *names} - _SET_BY_ANY:
                if isinstance(value := getattr(part, name, None), int | float | str):
                    found[number, name] = value
        return found

    def lost(self) -> list[str]:
        """What the steps so far have depended on that no state holds."""
        now, runner = self._read_attributes(), self._runner
        changed = (x for x in {**now, **self._attributes} if now.get(x) != self._attributes.get(x))
        return [
            *(f"a callback has changed the attribute {name} in the model" for _, name in changed),
            *["a callback has compiled the model"]
            * (self._call.step_runner("train") is not runner),
        ][:1]

    def step(self) -> tuple[object, ...] | None:
        """The `StepFacts`, or None until the step has been traced."""
        if self._step is None and (trace := self._runner.known_trace(self._first)) is not None:
            self._step = StepFacts.of(self._runner, trace)
        return None if self._step is None else tuple(self._step)

    # Comparing

    def _difference(self, before: Parts, *keys: str) -> str:
        found = (facts.difference(before.get(x, []), self._parts.get(x, [])) for x in keys)
        return next(filter(None, found), "")

    def _saved_parts(self, saved: FitState) -> Parts:
        """With another number of ranks, only rank 0 has the same part to play."""
        texts = saved["facts"]
        is_alike = self._peers.rank == 0 or len(texts) == self._peers.size
        return snapshot.from_text(texts[self._peers.rank]) if is_alike else self._parts

    def compare(self, saved: FitState, comparison: Comparison) -> None:
        """Compare all but the step and a stream's later batches. Nothing is changed by that."""
        follows_ranks = self._feed.follows_ranks or saved["follows_ranks"]
        if follows_ranks and len(saved["ranks"]) != self._peers.size:
            comparison.cannot_go_on(
                "each rank reads rows of its own, so the batches change with the number of ranks"
            )
        if not saved["facts"]:
            self._compare_earlier_format(saved, comparison)
            return
        before = self._saved_parts(saved)
        reason = self._difference(before, *_SURE[:-1])
        if not reason and (reason := self._difference(before, "start")):
            reason = self._difference(before, "settings") or reason
        comparison.differs(self._with_versions(before, reason))
        comparison.cannot_go_on(self._difference(before, *_UNSURE))
        if self.first_batch is not None and saved["first_batch"] not in (None, self.first_batch):
            comparison.cannot_go_on("the input begins with other rows than before")
        for each in self._left_out:
            comparison.leaves_out(each)

    def _with_versions(self, before: Parts, reason: str) -> str:
        other = reason and self._difference(before, "versions")
        return f"{reason} ({other})" if other else reason

    def compare_step(self, saved: FitState, comparison: Comparison) -> None:
        """This traces the step, as its first call would."""
        if not saved["facts"] or (comparison.is_own and saved["finished"]):
            return
        before, reason = self._saved_parts(saved), ""
        step = StepFacts._make(saved["step_facts"]) if saved["step_facts"] else None
        if step:
            with self._call.worker.activity.compiling():
                reason = step.difference(self._runner, self._first, self._call.what)
            # The ranks may have traced with other seeds, of which rank 0's count.
            reason *= self._peers.rank == 0
        if reason or is_eager(self._call.model):
            reason = self._difference(before, "settings", "python") or reason
        elif step and step.calls_python:
            reason = self._difference(before, "python")
        comparison.differs(self._with_versions(before, reason))

    def _compare_earlier_format(self, saved: FitState, comparison: Comparison) -> None:
        """Format 2 holds some settings and the sums of rows. Format 1 holds nothing to compare."""
        call, feed, given = self._call, self._feed, self._input
        unknown = "the step, the start weights, the callbacks or a stream's later batches"
        if (lines := saved.get("model")) is None:
            comparison.leaves_out("anything but the variables' shapes, as the state has format 1")
            return
        comparison.leaves_out(f"{unknown}, as the state has format 2")
        pairs = itertools.zip_longest(
            lines, model_facts.lines_of_format_2(call.model, call.adapter)
        )
        reasons = [f"the model had {x} where it now has {y}" for x, y in pairs if x != y]
        steps = None if feed.follows_ranks or isinstance(feed, RowsFeed) else feed.steps
        seed = self._peers.broadcast(registry.GLOBAL_SEED.get()(), call.what)
        for name, was, has in (
            ("steps_per_epoch", saved["settings"]["steps_per_epoch"], given.steps or steps),
            ("the seed", saved.get("seed") or seed, seed or saved.get("seed")),
        ):
            reasons += [f"{name} was {was} and is now {has}"] * (was != has)
        comparison.differs(next(iter(reasons), ""))
        comparison.of_rows(saved.get("data", {}), row_sums.of_data(feed, self._peers, call.what))
        if saved["first_batch"] not in (
            None,
            row_sums.of_batch(self._first, self._peers, call.what),
        ):
            comparison.cannot_go_on("the input begins with other rows than before")
