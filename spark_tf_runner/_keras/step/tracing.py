"""Tracing a model's step as one process would, and having the ranks agree on that trace."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf

from spark_tf_runner._base.replica_count import KeptCounts, as_given_out, rows_of_step
from spark_tf_runner._input.batching.batch_specs import Specs
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._keras import variables
from spark_tf_runner._keras.adapter import KerasAdapter
from spark_tf_runner._keras.keras_types import Model
from spark_tf_runner._keras.step import batch_norm, onednn, step_logs
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._partition.agreement import Outline
from spark_tf_runner._partition.program import Step
from spark_tf_runner._patches import Patches, availability, features, registry
from spark_tf_runner._strategy import scopes
from spark_tf_runner._strategy.replica_set import ReplicaSet

CHECKED = "the ranks' steps and settings against each other"


@dataclass(frozen=True)
class ModelStep:
    """A model's `train_step` or `test_step`, together with what is needed to run it."""

    model: Model
    adapter: KerasAdapter
    replicas: ReplicaSet
    worker: WorkerState
    training: bool

    @property
    def name(self) -> str:
        return "train_step" if self.training else "test_step"

    @property
    def full_name(self) -> str:
        """The name in messages, such as "Sequential.train_step"."""
        return f"{type(self.model).__name__}.{self.name}"

    @functools.cached_property
    def _kept_counts(self) -> KeptCounts:
        return KeptCounts()

    @contextlib.contextmanager
    def as_one_process(self, rows: int) -> Iterator[Patches]:
        """The step's Python code runs inside this. `rows` is the size of a full batch."""
        count = property(lambda _: as_given_out(self.replicas.count))
        with Patches() as patches, scopes.no_strategy(), rows_of_step.set_to(rows):
            patches.set(registry.DEFAULT_REPLICA_COUNT, count)
            with self._kept_counts.replaced():
                yield patches

    def call(self, data: BatchData) -> dict[str, tf.Tensor]:
        method = getattr(self.model, self.name)
        converted = method if tf.executing_eagerly() else self.adapter.converted(method)
        return step_logs.as_tensors(converted(data))

    def trace(
        self, specs: Specs, rows: int, *, for_xla: bool = False, is_split: bool | None = None
    ) -> tf.types.experimental.ConcreteFunction:
        """`is_split` asks for the trace that one replica, or several, would make."""
        is_split = self.replicas.count > 1 if is_split is None else is_split
        with self.as_one_process(rows) as patches:
            self.adapter.prepare_step(self.model, patches)
            patches.wrap(registry.CONVOLUTION_INPUT_GRADIENT, onednn.input_gradient)
            if is_split:
                patches.wrap(registry.MOMENTS, batch_norm.moments)
            if self.worker.batch_norm == "per_replica" and is_split:
                package = self.adapter.package
                availability.require(features.BATCH_NORM_PER_REPLICA, package)
                patches.wrap(registry.BATCH_NORM_CALL.for_keras(package), batch_norm.per_replica)
            function = tf.function(
                lambda data: self.call(data), autograph=False, jit_compile=for_xla or None
            )
            return function.get_concrete_function(specs)

    def agreed(
        self,
        traced: tf.types.experimental.ConcreteFunction,
        counters: dict[str, tf.Variable],
        prefix: str,
        seed: int | None,
        what: str,
    ) -> Step:
        """The trace, ready to be rewritten. All ranks must call it."""
        step, peers = Step(traced), self.replicas.peers
        seeds = step.seeds(None if seed is None else f"{seed} {prefix}")
        if self.worker.storage is not None:
            step.outline()  # Resume state holds it.
        if peers.size == 1:
            step.agree([], seeds, counters, prefix)
            return step
        said = peers.all_gather((step.outline(), seeds), what)
        outlines = [outline for outline, _ in said]
        if self.worker.verify != "off":
            self.worker.findings.checked(CHECKED)
            self._report_difference(step, outlines, what)
        step.agree(outlines, said[0][1], counters, prefix)
        return step

    def _report_difference(self, step: Step, outlines: list[Outline], what: str) -> None:
        rank = next((at for at, each in enumerate(outlines) if each.core != outlines[0].core), None)
        if rank is None:
            return
        pairs = enumerate(itertools.zip_longest(outlines[0].core, outlines[rank].core))
        first = next(at for at, (ours, theirs) in pairs if ours != theirs)
        names = self.replicas.peers.all_gather([x.name for x in step.core[first : first + 1]], what)
        where = [*names[0], *names[rank]][0]
        self.worker.findings.found(
            (id(self.model), self.name),
            f"the ranks' {self.full_name} differs",
            f"Ranks 0 and {rank} do not run one model in {what}: their {self.full_name} first "
            f"differs at '{where}'. Build and compile the same model on every rank, with the same "
            "shapes, and seed whatever picks its settings or constants. For a model of each rank's "
            "own, use get_context().alone().",
        )


def variables_of(step: Step, traced: tf.types.experimental.ConcreteFunction) -> list[tf.Variable]:
    """The variables that the step reads, in an order that all ranks share."""
    by_handle = {id(each.handle): each for each in map(variables.unwrap, traced.variables)}
    return [by_handle[id(each)] for each in step.state if id(each) in by_handle]
