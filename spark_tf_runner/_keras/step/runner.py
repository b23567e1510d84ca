"""Running this rank's share of a model's steps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import tensorflow as tf

from spark_tf_runner._input.batching import batch_specs, batches
from spark_tf_runner._input.batching.batch_specs import Specs
from spark_tf_runner._input.feeding.feeds import Batch
from spark_tf_runner._keras import model_state, variables
from spark_tf_runner._keras.keras_types import Logs, Model
from spark_tf_runner._keras.step import arrivals, executor, slowness, step_logs, tracing, xla
from spark_tf_runner._keras.step.tracing import ModelStep
from spark_tf_runner._partition.pieces import Overlap, Team
from spark_tf_runner._partition.program import Program, Rows, Step
from spark_tf_runner._strategy.replica_set import ReplicaSet

_MOST_SHAPES = 1024  # The calls for so many shapes of batch are remembered.
_ALONE_BYTES = 1 << 14  # Copying more takes longer than a sum in shared memory takes to start.
_Call = Callable[[list[tf.Tensor]], list[tf.Tensor]]


@dataclass
class Trace:
    """One process's step for batches like `specs`, and this rank's programs of it."""

    specs: Specs
    traced: tf.types.experimental.ConcreteFunction
    step: Step
    for_xla: bool
    programs: dict[Hashable, Program] = field(default_factory=dict)


def is_eager(model: Model) -> bool:
    return bool(model.run_eagerly or tf.config.functions_run_eagerly())


def _team(replicas: ReplicaSet) -> Team:
    devices = replicas.devices if replicas.local_count > 1 else [""]
    if (collective := replicas.collective) is None:
        return Team(devices, replicas.own.start, replicas.count)
    overlap = None
    if collective.background is not None:
        least = min(collective.background.least_bytes, replicas.bucket_bytes)
        overlap = Overlap(collective.begin_sum, collective.finish_sum, least)
    return Team(
        devices,
        replicas.own.start,
        replicas.count,
        collective.exchange,
        replicas.bucket_bytes,
        _ALONE_BYTES if collective.sums_in_place else replicas.bucket_bytes,
        overlap,
    )


class StepRunner:
    """Runs one model's train or test steps, and keeps their traces.

    It is stored as the model's `train_function` or `test_function`, so that `compile` discards it.
    All ranks must call its methods together.

    Attributes:
        counters: The state of the step's stateful random ops, by names that a restart finds again.
        programs: All that have been made, with the latest last.
        seed: If it is set, the step's unseeded draws follow from it.
        has_run: Whether a step has succeeded.
        other: The runner of the same step for a rank alone, or if this is that, for all ranks.
    """

    def __init__(self, model_step: ModelStep) -> None:
        self.model_step = model_step
        self._traces: list[Trace] = []
        self._calls: dict[Hashable, tuple[Trace, _Call]] = {}
        self._first: tuple[Specs, int] | None = None
        self._steps_ahead = 0.0
        self._logs: tuple[dict[str, object], list[tf.Tensor]] = ({}, [])  # Names and values.
        self.counters: dict[str, tf.Variable] = {}
        self.programs: list[Program] = []
        self.seed: int | None = None
        self.has_run = False
        self.other: StepRunner | None = None

    def note_first(self, batch: Batch) -> None:
        """Show it the first batch of the input, which a resumed `fit` may not train on."""
        model, adapter = self.model_step.model, self.model_step.adapter
        if self._first is None:
            is_exact = adapter.traces_first_size and adapter.steps_per_execution(model) == 1
            self._first = (self._specs(batch, is_exact or batch.is_uniform), batch.total)

    def expect(self, steps: float) -> None:
        """Say how many more steps are coming, which decides whether XLA would pay."""
        self._steps_ahead += steps
        self._calls.clear()

    def logs(self) -> Logs:
        """Those of the latest step, which are the global batch's."""
        return step_logs.plain(tf.nest.pack_sequence_as(*self._logs))

    def loss(self) -> float | None:
        loss = self.logs().get("loss")
        return loss if isinstance(loss, float) else None

    def align(self, what: str) -> None:
        """Give all ranks rank 0's value of what one of them may have changed on its own.

        That is a variable outside the model, or a random generator from which only one has drawn.
        The model's weights are not among them, since a difference in those is reported.
        """
        model_step, peers = self.model_step, self.model_step.replicas.peers
        if peers.size == 1 or not self._traces:
            return
        model = model_step.model
        inside = model_state.of_model(model, model_step.adapter)
        inside += [each for metric in model.metrics for each in metric.variables]
        known = {id(variables.unwrap(each).handle) for each in inside}
        loose = {
            id(each): each
            for trace in self._traces
            for each in tracing.variables_of(trace.step, trace.traced)
            if id(each.handle) not in known or variables.may_be_random_state(each)
        }
        variables.take_rank_0s(variables.differing(list(loose.values()), peers, what), peers, what)

    def __call__(self, batch: Batch, what: str) -> float:
        """Run one step, and return the seconds that it spent on exchanges through the host."""
        model_step, replicas = self.model_step, self.model_step.replicas
        if is_eager(model_step.model):
            self._run_eagerly(batch, what)
            return 0.0
        rows, activity = arrivals.rows_of_batch(batch, replicas), model_step.worker.activity
        skipped = 0 if batch.uncut else 1
        shapes = [(type(x), x.dtype, *x.shape[skipped:]) for x in batches.leaves(batch.pieces[0])]
        key = (rows, batch.total, 0 in batch.shares, *shapes)
        collective, is_new = replicas.collective, key not in self._calls
        before = 0.0 if collective is None else collective.seconds
        activity.beat()
        with activity.compiling() if is_new else contextlib.nullcontext():
            if is_new:
                if len(self._calls) >= _MOST_SHAPES:
                    self._calls.clear()
                self._calls[key] = self._prepare(batch, rows, what)
            trace, call = self._calls[key]
            try:
                results = call(arrivals.inputs(batch, rows, replicas, what))
            except tf.errors.OpError:
                if collective is not None:
                    collective.raise_own_error()
                raise
        self._logs = (trace.traced.structured_outputs, results)
        self.has_run = True
        return 0.0 if collective is None else collective.seconds - before

    def _run_eagerly(self, batch: Batch, what: str) -> None:
        """There is no graph to split, so each rank computes the whole batch."""
        model_step = self.model_step
        data = arrivals.whole(batch, model_step.replicas, what)
        model_step.worker.activity.beat()
        with model_step.as_one_process(batch.total if self._first is None else self._first[1]):
            logs = model_step.call(tf.nest.map_structure(arrivals.as_tensor, data))
        self._logs = (logs, tf.nest.flatten(logs))
        self.has_run = True
        slowness.warn_of_eager_step(model_step)

    @staticmethod
    def _specs(batch: Batch, with_rows: bool = True) -> Specs:
        exact = batch_specs.exact_specs(batch.pieces[0], None if batch.uncut else batch.total)
        return exact if with_rows else batch_specs.with_rows(exact, None)

    @property
    def full_rows(self) -> int:
        """The number of rows in the first batch that it has been shown."""
        assert self._first is not None
        return self._first[1]

    def _specs_for(self, batch: Batch) -> Specs:
        """As in Keras, a batch that fits no trace gets one that fits all batches so far."""
        self.note_first(batch)
        assert self._first is not None
        known, given = [self._first[0], *(x.specs for x in self._traces)], self._specs(batch)
        specs = next((each for each in known if batch_specs.fit(given, each)), None)
        return functools.reduce(batch_specs.widened, known, given) if specs is None else specs

    def known_trace(self, batch: Batch) -> Trace | None:
        """The trace for this batch, if it has been made. A rank may call this alone."""
        specs = self._specs_for(batch)
        return next((each for each in self._traces if each.specs is specs), None)

    def trace_for(self, batch: Batch, what: str) -> Trace:
        if (trace := self.known_trace(batch)) is not None:
            return trace
        model_step, specs = self.model_step, self._specs_for(batch)
        for_xla = self._policy(specs).everything
        traced = model_step.trace(specs, self.full_rows, for_xla=for_xla)
        # Where Keras traces again, its stateful random ops start again too.
        prefix = f"{specs} " if model_step.adapter.traces_first_size else ""
        step = model_step.agreed(traced, self.counters, prefix, self.seed, what)
        trace = Trace(specs, traced, step, for_xla)
        peers, used = model_step.replicas.peers, tracing.variables_of(trace.step, trace.traced)
        if not self._traces:  # Tracing may have built layers, each rank with its own weights.
            variables.take_rank_0s(variables.differing(used, peers, what), peers, what)
        self._traces.append(trace)
        return trace

    def _policy(self, specs: Specs) -> xla.XlaPolicy:
        model_step = self.model_step
        model, adapter = model_step.model, model_step.adapter
        if not model_step.replicas.on_cpus:  # Keras turns XLA off under any strategy.
            return xla.XlaPolicy(everything=adapter.compiles_on_gpus(model))
        if (asked := adapter.jit_asked(model)) not in ("auto", None):
            return xla.XlaPolicy(everything=bool(asked))
        fixed_shapes = all(
            isinstance(each, tf.TensorSpec) and each.shape[1:].is_fully_defined()
            for each in batches.leaves(specs)
        )
        return xla.on_cpus(self._steps_ahead, fixed_shapes=fixed_shapes)

    def _prepare(self, batch: Batch, rows: Rows, what: str) -> tuple[Trace, _Call]:
        model_step, replicas = self.model_step, self.model_step.replicas
        trace = self.trace_for(batch, what)
        traced, step, policy = trace.traced, trace.step, self._policy(trace.specs)
        if replicas.count == 1 and policy.everything and xla.can_compile(traced):
            captured = traced.captured_inputs
            return trace, lambda inputs: tf.nest.flatten(traced._call_flat(inputs, captured))
        key = (rows, 0 in batch.shares and not rows.come_whole, policy)
        if key not in trace.programs:
            layers = model_step.model._flatten_layers()
            recurrent = sum(
                isinstance(each, model_step.adapter.keras.layers.RNN) for each in layers
            )
            trace.programs[key] = step.program(
                _team(replicas),
                arrivals.describe(batch, rows),
                xla.choice(policy, step.core, recurrent),
                draws_in_parts=not policy.everything,  # XLA draws other numbers.
            )
            self.programs.append(trace.programs[key])
            slowness.warn_of_missing_rule(model_step, self.programs[-1].costs)
        program = trace.programs[key]
        executing = executor.choose(node.op for node in program.function.nodes)

        def call(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            with executing():
                return program(inputs)

        return trace, call

    def unkept_draws(self) -> list[str]:
        """The types of the seeded random ops whose state is not among the `counters`."""
        return sorted({op for each in self._traces for op in each.step.unkept_draws})
