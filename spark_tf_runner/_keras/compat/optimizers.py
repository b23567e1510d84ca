"""Optimizers that the user's own code calls in a thin strategy's scope, outside `fit`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from spark_tf_runner._input.rows import shard_reads
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._strategy import scopes, shared_variables

Gradient: TypeAlias = "tf.Tensor | tf.IndexedSlices | None"

_OUTSIDE = (
    "An optimizer was called outside fit and strategy.run, so each worker runs the whole loop"
)
_CURE = "To share the work, move the loop's body into a model's train_step and call fit."


def _note_plain_loop(worker: WorkerState) -> None:
    if shard_reads.most_rows and worker.verify != "off":
        worker.findings.found(
            _OUTSIDE,
            "a loop trained on one rank's rows",
            f"{_OUTSIDE}, and trains a model of its own on just its part of the DataFrame. {_CURE} "
            "If that is meant, put the loop inside get_context().alone().",
        )
    elif worker.leads():
        worker.warn_once(f"{_OUTSIDE} on the rows that it has, and more are no faster. {_CURE}")


def apply(
    worker: WorkerState,
    update: Callable[[Sequence[Gradient]], object],
    gradients: Sequence[Gradient],
    *,
    are_summed: bool = False,
) -> object:
    """Make the update once, as one process would. In `strategy.run`, use the replicas' sum."""
    replicas = scopes.replicas_of(tf.distribute.get_strategy())
    if replicas is None:
        return update(gradients)
    if tf.distribute.in_cross_replica_context():
        if replicas.count > 1:
            _note_plain_loop(worker)
        return scopes.as_one_process(update, gradients)

    def for_all(strategy: tf.distribute.Strategy, given: Sequence[Gradient]) -> None:
        present = [each for each in given if each is not None]
        if are_summed:
            sums = iter(strategy.experimental_local_results(present)[0])
        else:
            sums = iter(strategy.extended.sum(present))
        with shared_variables.once_for_all_replicas(), scopes.no_strategy():
            update([None if each is None else next(sums) for each in given])

    return tf.distribute.get_replica_context().merge_call(for_all, (list(gradients),))
