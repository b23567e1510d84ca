"""What all the loops share: opening the input, building the model, and running a pass of steps."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from spark_tf_runner._base.array_types import Nested
from spark_tf_runner._input.feeding.feeds import Batch, Feed
from spark_tf_runner._input.pipelines import origins
from spark_tf_runner._keras import model_state
from spark_tf_runner._keras.adapter import Input, KerasAdapter
from spark_tf_runner._keras.calls.batch_hooks import STOP_FLAG, BatchEnd
from spark_tf_runner._keras.calls.callbacks import AgreedCallbacks
from spark_tf_runner._keras.calls.progress import ProgressReporter
from spark_tf_runner._keras.input import selection
from spark_tf_runner._keras.keras_types import Callback, CallbackList, Logs, Model, Phase
from spark_tf_runner._keras.step import step_logs
from spark_tf_runner._keras.step.runner import StepRunner
from spark_tf_runner._keras.step.tracing import ModelStep
from spark_tf_runner._keras.verify import settings
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._protocol import events
from spark_tf_runner._strategy.replica_set import ReplicaSet
from spark_tf_runner.errors import ConfigError


@dataclass(frozen=True)
class ModelCall:
    """One call of `fit` or the like. All ranks must call its methods in the same order."""

    model: Model
    adapter: KerasAdapter
    replicas: ReplicaSet
    worker: WorkerState
    what: str  # The call's name in messages, such as "model.fit".
    is_alone: bool = False  # Whether this rank makes the call without the others.
    # Leaving it closes the feeds that the call has opened.
    feeds: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def on_this_rank(self) -> ModelCall:
        """The same call, for a part of it that the other ranks do not make."""
        return replace(self, replicas=self.replicas.alone, is_alone=True)

    def open_feed(self, given: Input) -> Feed:
        """The feed for the epochs of an input."""
        steps, taken = self.adapter.epoch_steps(self.model, given.steps)
        source = getattr(given.x, origins.SOURCE_ATTRIBUTE, given.x)
        if self.is_alone and (division := origins.division_of(source)) is not None:
            given = replace(given, x=division.whole)
        with self.worker.activity.compiling():
            feed = selection.open_feed(
                replace(given, steps=steps),
                self.replicas,
                self.worker,
                self.what,
                self.adapter,
                self.model,
                steps_taken=taken,
            )
        self.feeds.push(lambda kind, error, traceback: feed.close(failed=error is not None))
        feed.rewind()
        return feed

    def agree_on_callbacks(
        self,
        given: Nested[Callback] | CallbackList | None,
        feed: Feed,
        *,
        epochs: int,
        verbose: int | str,
    ) -> AgreedCallbacks:
        return AgreedCallbacks(
            given,
            self.model,
            self.adapter,
            self.replicas.peers,
            self.what,
            verbose=verbose,
            epochs=epochs,
            steps=feed.steps,
        )

    def step_runner(self, phase: Phase) -> StepRunner:
        """The model's runner for this phase. A callback that compiles the model discards it."""
        name = f"{phase}_function"
        runner = getattr(self.model, name, None)
        if not isinstance(runner, StepRunner):
            runner = self._new_runner(phase)
            self.worker.set_step_function(self.model, name, runner)
        if (runner.model_step.replicas.count > 1) == (self.replicas.count > 1):
            return runner
        runner.other = runner.other or self._new_runner(phase)
        return runner.other

    def _new_runner(self, phase: Phase) -> StepRunner:
        model_step = ModelStep(
            self.model, self.adapter, self.replicas, self.worker, phase == "train"
        )
        return StepRunner(model_step)

    def build_from_first(self, batches: Iterator[Batch], phase: Phase) -> Iterator[Batch]:
        """Build the model and its optimizer from the first batch, and return all the batches."""
        first = next(batches, None)
        if first is None:
            raise ConfigError(f"{self.what} got no batches. Check that its input is not empty.")
        with self.worker.activity.compiling():
            self.adapter.build(self.model, first, training=phase == "train")
        runner = self.step_runner(phase)
        if not runner.has_run:
            settings.refuse_other_layers(self.model, self.replicas.peers, self.what)
        runner.note_first(first)
        return itertools.chain([first], batches)

    def compare_settings(self, **of_call: float) -> None:
        peers, worker = self.replicas.peers, self.worker
        if peers.size > 1 and worker.verify != "off":
            settings.compare(self.model, self.adapter, of_call, peers, worker.findings, self.what)

    def any_rank_stops(self, phase: Phase) -> bool:
        """If a callback on any rank has asked the model to stop, it stops on all."""
        flag = STOP_FLAG[phase]
        mine = bool(getattr(self.model, flag, False))
        stop = any(self.replicas.peers.all_gather(mine, self.what))
        setattr(self.model, flag, stop)
        return stop

    def align_replicas(self) -> None:
        """Give all ranks rank 0's state, and report statistics that this overwrites."""
        for name in model_state.align(self.model, self.adapter, self.replicas.peers, self.what):
            if self.worker.verify != "off":
                self.worker.findings.found(
                    name,
                    f"'{name}' was adapted on different rows",
                    f"{self.what} differs from one process because of the layer '{name}': the "
                    "ranks adapted it on different rows, and all now have rank 0's statistics. "
                    "Call adapt() from the same line on every rank, or pass the statistics.",
                )

    def run_steps(
        self,
        phase: Phase,
        batches: Iterator[Batch],
        callbacks: AgreedCallbacks,
        progress: ProgressReporter | None,
        first_step: int = 0,
        before_step: Callable[[int, Batch], None] | None = None,
    ) -> Logs:
        """Run a step on each batch, with the callbacks for batches. Returns the global logs."""
        runner, calls = self.step_runner(phase), callbacks.calls
        # Keras calls the batch hooks once for each group of `steps_per_execution` steps.
        group, hooked = self.adapter.steps_per_execution(self.model), callbacks.per_batch[phase]
        runner.align(self.what)
        end = None
        if hooked:
            end = BatchEnd(phase, callbacks, runner, self.what)
        busy = waited = 0.0
        for start, first in zip(itertools.count(first_step, group), batches, strict=False):
            if before_step is not None:
                before_step(start, first)
            if hooked:
                getattr(calls, f"on_{phase}_batch_begin")(start)
                self.replicas.peers.meetings.note_step()  # No hook need wait for this rank now.
            for done, batch in enumerate(
                itertools.chain([first], itertools.islice(batches, group - 1))
            ):
                began = time.perf_counter()
                waiting = runner(batch, self.what)
                if start + done > first_step:  # The first step may include compiling.
                    busy, waited = busy + time.perf_counter() - began, waited + waiting
                if progress is not None:
                    progress.step(batch.total, runner.loss)
            if end is not None and end.stops_after(start + group - 1):
                break
        if progress is not None:
            self.worker.emit(events.StepTimes(busy, waited))
        # After a pass, Keras prefers the metrics' results if they are named like the step's logs.
        logs, results = runner.logs(), step_logs.as_tensors(self.model.get_metrics_result())
        is_listed = not logs or set(logs) == set(results)
        return self.agreed_logs(step_logs.plain(results) if is_listed else logs)

    def agreed_logs(self, logs: Logs) -> Logs:
        """Ranks that each ran the whole step may have drawn other numbers, and rank 0's count."""
        return self.replicas.peers.broadcast(logs, self.what) if self.model.run_eagerly else logs

    def as_returned(self, logs: Logs, *, return_dict: bool) -> object:
        """The logs in the form that Keras returns: a dict, a list or a single number."""
        return logs if return_dict else self.adapter.in_order(self.model, logs)
