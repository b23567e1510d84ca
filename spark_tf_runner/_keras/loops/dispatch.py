"""Running one of the user's calls of a Keras method with our own loop for it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from spark_tf_runner._input import seeds
from spark_tf_runner._input.feeding import padding
from spark_tf_runner._input.rows import shard_reads
from spark_tf_runner._keras.adapter import KerasAdapter
from spark_tf_runner._keras.calls.model_call import ModelCall
from spark_tf_runner._keras.keras_types import Model
from spark_tf_runner._keras.loops.arguments import (
    EvaluateArguments,
    FitArguments,
    OnBatchArguments,
    from_call,
)
from spark_tf_runner._keras.loops.evaluate import evaluate
from spark_tf_runner._keras.loops.fit import FitLoop
from spark_tf_runner._keras.loops.on_batch import run_on_batch
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._strategy.replica_set import ReplicaSet


def run_loop(
    method: str,
    model: Model,
    arguments: Mapping[str, object],
    adapter: KerasAdapter,
    worker: WorkerState,
    replicas: ReplicaSet,
) -> object:
    """Return what Keras's method of this name would.

    All ranks must train together. A rank may evaluate by itself, and then reads all rows.
    """
    call = ModelCall(model, adapter, replicas, worker, f"model.{method}", worker.is_alone)
    only_scores = method in ("evaluate", "test_on_batch")
    if only_scores and replicas.peers.size > 1 and not worker.all_ranks_call(call.what):
        call = call.on_this_rank()

    def has_run() -> bool:
        return call.step_runner("train" if method == "fit" else "test").has_run

    with contextlib.ExitStack() as stack:
        if not worker.is_alone:
            stack.enter_context(model.distribute_strategy.scope())
        if (collective := call.replicas.collective) is not None:
            stack.enter_context(collective.used_by(call.what))
        if method in ("fit", "evaluate"):
            stack.enter_context(seeds.together_again(call.replicas.peers, call.what))
        stack.enter_context(shard_reads.explaining_bad_rows())
        stack.enter_context(call.feeds)
        call.feeds.enter_context(padding.explaining_ragged_input(arguments["x"], has_run))
        if method == "fit":
            return FitLoop(call, from_call(FitArguments, arguments)).run()
        if method == "evaluate":
            return evaluate(call, from_call(EvaluateArguments, arguments))
        on_batch = from_call(OnBatchArguments, arguments)
        return run_on_batch(call, "train" if method == "train_on_batch" else "test", on_batch)
