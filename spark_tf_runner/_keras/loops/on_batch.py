"""`model.train_on_batch` and `model.test_on_batch`."""

from __future__ import annotations

from spark_tf_runner._keras.adapter import Input
from spark_tf_runner._keras.calls.model_call import ModelCall
from spark_tf_runner._keras.input import selection
from spark_tf_runner._keras.keras_types import Phase
from spark_tf_runner._keras.loops.arguments import OnBatchArguments


def run_on_batch(call: ModelCall, phase: Phase, given: OnBatchArguments) -> object:
    """Run one step, whose global batch is all the rows that were given."""
    data = Input(given.x, given.y, given.sample_weight, steps=1, class_weight=given.class_weight)
    feed = selection.open_feed(
        data, call.replicas, call.worker, call.what, call.adapter, call.model
    )
    call.feeds.callback(feed.close)
    (batch,) = call.build_from_first(feed.epoch(), phase)
    if not call.step_runner(phase).has_run:
        if phase == "train":
            call.compare_settings()
        call.align_replicas()
    runner = call.step_runner(phase)  # Aligning may have discarded the one before.
    if call.adapter.resets_on_batch(given.reset_metrics):
        call.model.reset_metrics()
    runner(batch, call.what)
    logs = call.agreed_logs(runner.logs())
    return call.as_returned(logs, return_dict=given.return_dict)
