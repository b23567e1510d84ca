"""`model.fit`: the epochs, with their validation, callbacks, checks and resume state."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

from spark_tf_runner._input.counting import rule
from spark_tf_runner._input.counting.rule import Relation
from spark_tf_runner._input.feeding.feeds import Batch, RowsFeed
from spark_tf_runner._input.pipelines import origins
from spark_tf_runner._keras.adapter import Input, KerasAdapter
from spark_tf_runner._keras.calls.callbacks import AgreedCallbacks
from spark_tf_runner._keras.calls.model_call import ModelCall
from spark_tf_runner._keras.calls.progress import ProgressReporter
from spark_tf_runner._keras.checkpoint.formats import FitState
from spark_tf_runner._keras.checkpoint.python_state import Values
from spark_tf_runner._keras.checkpoint.resume import FitCheckpoint
from spark_tf_runner._keras.keras_types import History, Logs
from spark_tf_runner._keras.loops import replay
from spark_tf_runner._keras.loops.arguments import FitArguments
from spark_tf_runner._keras.loops.evaluate import run_test_pass
from spark_tf_runner._keras.step.runner import is_eager
from spark_tf_runner._keras.verify.drift import DriftMonitor

_HELD_OUT = "validation_data"


def _inputs(given: FitArguments, adapter: KerasAdapter) -> tuple[Input, Input | None]:
    """The training input, and the validation input if there is one."""
    data, held_out = (given.x, given.y, given.sample_weight), given.validation_data
    if given.validation_split and held_out is None:
        data, held_out = adapter.split(data, given.validation_split)
    train = Input(
        *data,
        batch_size=given.batch_size,
        steps=given.steps_per_epoch,
        shuffle=given.shuffle,
        class_weight=given.class_weight,
        epochs=given.epochs,
    )
    if held_out is None:
        return train, None
    x, y, weights = adapter.keras.utils.unpack_x_y_sample_weight(held_out)
    size = given.validation_batch_size or given.batch_size
    return train, Input(x, y, weights, size, given.validation_steps)


def _inputs_that_count(given: FitArguments, call: ModelCall) -> tuple[Input, Input | None]:
    """Inside `inputs("chief")`, the other ranks may have passed anything, or nothing."""
    peers = call.replicas.peers
    if rule.declared_for(peers) is not Relation.CHIEFS or origins.division_of(given.x):
        return _inputs(given, call.adapter)
    mine = _inputs(given, call.adapter) if peers.rank == 0 else (Input(None), None)
    train, held_out = peers.broadcast([x and x.without_rows() for x in mine], call.what)
    assert train is not None
    if held_out is not None and origins.division_of(given.validation_data):
        held_out = replace(held_out, x=given.validation_data)
    return (train, held_out) if peers.rank else mine


def _with_history(logs: Logs, history: History) -> Logs:
    """An epoch's logs, with the values that callbacks have put straight into the history."""
    added = {
        name: values[-1]
        for name, values in history.history.items()
        if name not in logs and not name.startswith("val_")
    }
    return {**logs, **added}


class FitLoop:
    """One call of `fit`. The constructor opens the input and loads any resume state."""

    def __init__(self, call: ModelCall, given: FitArguments) -> None:
        self._call, self._given = call, given
        worker = call.worker
        self._epochs = call.adapter.capped(given.epochs)
        self._input, self._held_out = train, held_out = _inputs_that_count(given, call)
        self._feed = call.open_feed(train)
        # If only some ranks have validation data, the first of them scores it for all.
        said = call.replicas.peers.all_gather(held_out is not None, call.what)
        self._validator = said.index(True) if any(said) and not all(said) else None
        self._scoring = call if self._validator is None else call.on_this_rank()
        self._validation = None
        if held_out is not None and self._validator in (None, call.replicas.peers.rank):
            self._validation = self._scoring.open_feed(held_out)
        self._checkpoint: FitCheckpoint | None = None
        if worker.storage is not None and not call.is_alone:
            self._checkpoint = FitCheckpoint(call, self._epochs)
            call.feeds.enter_context(self._checkpoint.saving())
        number = worker.next_number("reported fit")
        self._progress = ProgressReporter(
            worker, fit=number, epochs=self._epochs, speaks=worker.leads(), verbose=given.verbose
        )
        # The first epoch's batches, if that epoch has been opened in order to build the model.
        self._opened: Iterator[Batch] | None = None
        # If the input is being read when it resumes, the generators as they were before that.
        self._python_in_use: Values | None = None

    def run(self) -> History:
        call, model, checkpoint = self._call, self._call.model, self._checkpoint
        if checkpoint is not None:
            checkpoint.watch_input("x", self._input, self._feed, call)
            if self._held_out is not None and self._validation is not None:
                checkpoint.watch_input(_HELD_OUT, self._held_out, self._validation, self._scoring)
            checkpoint.note_start()
        first, self._opened = replay.peeked(call.build_from_first(self._feed.epoch(), "train"))
        if checkpoint is not None and first is not None:
            names = ("initial_epoch", "validation_freq")
            checkpoint.watch_model(first, {name: getattr(self._given, name) for name in names})
        call.compare_settings(batch_size=self._given.batch_size or 0)
        callbacks = call.agree_on_callbacks(
            self._given.callbacks, self._feed, epochs=self._epochs, verbose=self._given.verbose
        )
        if callbacks.restores and not getattr(model.optimizer, "built", True):
            model.optimizer.build(model.trainable_variables)  # Or Keras would leave its state out.
        model.stop_training = False
        if checkpoint is not None:
            checkpoint.watch_callbacks(callbacks.calls.callbacks)
        saved = checkpoint.saved if checkpoint else None
        if saved is not None and saved["finished"]:
            model.history.on_train_begin()
        else:
            callbacks.calls.on_train_begin()
        epochs = self._epochs - self._given.initial_epoch
        if saved is not None:  # The step is traced in order to compare it.
            call.step_runner("train").expect((self._feed.steps or 0) * epochs)
        if checkpoint is not None:
            checkpoint.begin()
        logs = self._replay(checkpoint, saved) if checkpoint and saved else None
        if checkpoint is not None and saved is not None and saved["step"] is None:
            checkpoint.announce()
        if saved is None or not saved["finished"]:
            self._train(callbacks, saved, logs)
        return model.history

    def _replay(self, checkpoint: FitCheckpoint, saved: FitState) -> Logs | None:
        """Bring the inputs and the history to the saved epoch. Returns the logs before it."""
        model, feed, mine = self._call.model, self._feed, checkpoint.mine
        before, position = checkpoint.python.read(), mine["position"]
        seeks = isinstance(feed, RowsFeed) and position is not None
        if seeks or saved["epoch"] > self._given.initial_epoch:
            assert self._opened is not None
            with self._call.worker.activity.compiling():
                was_read = replay.finished_epochs(
                    feed,
                    self._opened,
                    self._validation,
                    range(self._given.initial_epoch, saved["epoch"]),
                    lambda epoch: model._should_eval(epoch, self._given.validation_freq),
                    self._call.worker.activity,
                    seeks=seeks,
                    rereads=checkpoint.rereads,
                )
            self._opened = None
            checkpoint.check_replay(dict(zip(("x", _HELD_OUT), was_read, strict=True)))
            checkpoint.restore()  # A map of the input may have drawn from a layer of the model.
        self._python_in_use = before if not seeks and (feed.continues or self._opened) else None
        checkpoint.python.write(mine["python_at_epoch"], self._python_in_use)
        if isinstance(feed, RowsFeed) and position is not None and not saved["finished"]:
            feed.seek(position, 0)
        checkpoint.note_position()
        logs = None
        model.history.epoch, model.history.history = [], {}
        for epoch, logs in checkpoint.saved_logs().items():
            model.history.on_epoch_end(epoch, logs)
            self._progress.end(epoch, logs, replayed=True)
        return logs

    def _train(self, callbacks: AgreedCallbacks, saved: FitState | None, logs: Logs | None) -> None:
        call, model, checkpoint = self._call, self._call.model, self._checkpoint
        peers, initial, steps = call.replicas.peers, self._given.initial_epoch, self._feed.steps
        call.align_replicas()
        epoch = saved["epoch"] if saved else call.adapter.first_epoch(model, initial, steps)
        epoch = peers.broadcast(epoch, call.what)
        if saved is None:
            call.step_runner("train").expect((steps or 0) * (self._epochs - initial))
        stopped, drift = saved is not None and saved["stopped"], self._monitor_drift()

        while epoch < self._epochs and not stopped:
            logs = self._run_epoch(epoch, callbacks, drift)
            stopped = call.any_rank_stops("train")
            shown = _with_history(logs, model.history)
            self._progress.end(epoch, shown)
            if not steps:  # Only now is it known how long an epoch is.
                steps = self._progress.steps_done
                call.step_runner("train").expect(steps * (self._epochs - epoch - 1))
            if checkpoint is not None:
                checkpoint.after_epoch(epoch, shown, stopped=stopped)
            epoch += 1

        with checkpoint.finishing(epoch, stopped=stopped) if checkpoint else nullcontext():
            if self._epochs > 0 and hasattr(model.optimizer, "finalize_variable_values"):
                model.optimizer.finalize_variable_values(model.trainable_weights)
            callbacks.calls.on_train_end(logs)
            if not callbacks.alike:
                call.align_replicas()
        peers.all_gather(None, call.what)  # After this, all ranks can read what a callback wrote.

    def _monitor_drift(self) -> DriftMonitor | None:
        call = self._call
        if call.worker.verify == "off" or call.replicas.peers.size == 1:
            return None
        return DriftMonitor(call.model, call.adapter, call.replicas.peers, call.worker, call.what)

    def _run_epoch(
        self, epoch: int, callbacks: AgreedCallbacks, drift: DriftMonitor | None
    ) -> Logs:
        call, last = self._call, epoch + 1 == self._epochs
        call.model.reset_metrics()
        saved = self._checkpoint.saved if self._checkpoint else None
        self._progress.begin(epoch, self._feed.steps, (saved["step"] or 0) if saved else 0)
        callbacks.calls.on_epoch_begin(epoch)
        if not callbacks.alike:
            call.align_replicas()
        if self._checkpoint is None:
            logs = call.run_steps("train", self._open_epoch(), callbacks, self._progress)
        else:
            logs = self._run_steps_and_save(epoch, callbacks, self._checkpoint)
        if is_eager(call.model):
            # Every rank has computed the whole step, and unseeded draws may have set them apart.
            call.align_replicas()
        if drift is not None:
            drift.after_epoch(epoch, last=last)
        logs.update({f"val_{name}": x for name, x in self._validate(epoch, callbacks).items()})
        callbacks.calls.on_epoch_end(epoch, logs)
        return logs

    def _validate(self, epoch: int, callbacks: AgreedCallbacks) -> Logs:
        call, scores = self._call, {}
        if self._validation and call.model._should_eval(epoch, self._given.validation_freq):
            scores = run_test_pass(self._scoring, self._validation, callbacks)
        if self._validator is None:
            return scores
        return call.replicas.peers.all_gather(scores, call.what)[self._validator]

    def _open_epoch(self) -> Iterator[Batch]:
        batches, self._opened = self._opened or self._feed.epoch(), None
        return batches

    def _run_steps_and_save(
        self, epoch: int, callbacks: AgreedCallbacks, checkpoint: FitCheckpoint
    ) -> Logs:
        call, saved = self._call, checkpoint.saved
        done = saved["step"] if saved else None
        if done is None:
            checkpoint.note_start_of_steps()
            batches = self._open_epoch()
        else:
            batches = self._go_on_in_epoch(checkpoint, done)
        checkpoint.saved = None
        before_step = functools.partial(checkpoint.before_step, epoch)
        return call.run_steps("train", batches, callbacks, self._progress, done or 0, before_step)

    def _go_on_in_epoch(self, checkpoint: FitCheckpoint, done: int) -> Iterator[Batch]:
        """The callbacks have begun this epoch a second time, and what that changed is undone."""
        feed, mine, python = self._feed, checkpoint.mine, checkpoint.python
        checkpoint.restore()
        python.write(mine["python_at_epoch"], self._python_in_use)
        checkpoint.note_start_of_steps()
        before = self._python_in_use or python.read()
        if isinstance(feed, RowsFeed) and mine["position"] is not None:
            feed.seek(mine["position"], done)
            batches = self._open_epoch()
        else:
            batches = self._open_epoch()
            replay.drain(itertools.islice(batches, done), self._call.worker.activity)
        _, batches = replay.peeked(batches)
        python.write(mine["python"], None if isinstance(feed, RowsFeed) else before)
        checkpoint.restore_in_epoch()
        checkpoint.announce()
        return batches
