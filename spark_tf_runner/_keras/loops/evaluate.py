"""`model.evaluate`, and the validation after an epoch of `fit`."""

from __future__ import annotations

from spark_tf_runner._input.feeding.feeds import Feed
from spark_tf_runner._keras.adapter import Input
from spark_tf_runner._keras.calls.callbacks import AgreedCallbacks
from spark_tf_runner._keras.calls.model_call import ModelCall
from spark_tf_runner._keras.keras_types import Logs
from spark_tf_runner._keras.loops.arguments import EvaluateArguments


def run_test_pass(call: ModelCall, feed: Feed, callbacks: AgreedCallbacks) -> Logs:
    """Score one epoch of the feed, and leave it ready for the next pass."""
    batches = call.build_from_first(feed.epoch(), "test")
    call.model.stop_evaluating = False
    callbacks.calls.on_test_begin()
    call.model.reset_metrics()
    logs = dict(sorted(call.run_steps("test", batches, callbacks, None).items()))
    callbacks.calls.on_test_end(logs)
    feed.rewind()
    return logs


def evaluate(call: ModelCall, given: EvaluateArguments) -> object:
    if given.kwargs:
        raise ValueError(f"Arguments not recognized: {given.kwargs}")
    data = Input(given.x, given.y, given.sample_weight, given.batch_size, given.steps)
    feed = call.open_feed(data)
    call.align_replicas()
    callbacks = call.agree_on_callbacks(given.callbacks, feed, epochs=1, verbose=given.verbose)
    logs = run_test_pass(call, feed, callbacks)
    if given.verbose != 0:
        scalars = (f"{name} {x:.4g}" for name, x in logs.items() if isinstance(x, float))
        print("  ".join(scalars))
    return call.as_returned(logs, return_dict=given.return_dict)
