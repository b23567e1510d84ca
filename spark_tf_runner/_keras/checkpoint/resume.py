"""Keeping the state of one call of `fit`, and putting it back in a later attempt or run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from spark_tf_runner._input.batching import batch_log
from spark_tf_runner._input.feeding.feeds import Batch, Feed, RowsFeed
from spark_tf_runner._keras.adapter import Input
from spark_tf_runner._keras.calls.model_call import ModelCall
from spark_tf_runner._keras.checkpoint import formats, pace, variable_state
from spark_tf_runner._keras.checkpoint.callback_state import (
    CallbackState,
    RankCallbacks,
    checksum_of,
)
from spark_tf_runner._keras.checkpoint.comparison import Comparison, StartsOver
from spark_tf_runner._keras.checkpoint.fit_identity import FitIdentity
from spark_tf_runner._keras.checkpoint.fit_variables import FitVariables
from spark_tf_runner._keras.checkpoint.formats import FitState, Marks, RankState
from spark_tf_runner._keras.checkpoint.identity import callback_kinds, references
from spark_tf_runner._keras.checkpoint.python_state import PythonState
from spark_tf_runner._keras.checkpoint.state_file import StateFile
from spark_tf_runner._keras.keras_types import Callback, Logs
from spark_tf_runner._keras.step.runner import is_eager
from spark_tf_runner._protocol import events
from spark_tf_runner._storage import snapshot

_WHAT = "model.fit"


class FitCheckpoint:
    """The resume state of one call of `fit`. All ranks must call its methods together.

    Attributes:
        saved: What an earlier attempt or run has left, until this one has taken it over.
        mine: This rank's part of that. A rank that is new takes the last one's.
        python: The generators and counters that are kept.
    """

    mine: RankState
    comparison: Comparison

    def __init__(self, call: ModelCall, epochs: int) -> None:
        worker, peers, self._epochs = call.worker, call.replicas.peers, epochs
        self._call, self._worker, self._peers = call, worker, peers
        self._number = worker.next_number("fit")
        self._file = StateFile(worker, f"fit-{self._number}", peers, _WHAT)
        self._pace = pace.Pace(worker.saving, peers, _WHAT)
        self.saved = saved = formats.for_epochs(self._file.load(), epochs)
        if saved is not None:
            self.mine = saved["ranks"][min(peers.rank, len(saved["ranks"]) - 1)]
            self.comparison = Comparison(worker, self._file, saved, peers, _WHAT)
        self.python, self._identity = PythonState(worker), FitIdentity(call)
        self._variables = FitVariables(call)
        self._inputs: dict[str, tuple[Input, Feed]] = {}
        self._logs: list[str] = []
        self._at_epoch: Marks = {}

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """The block in which states are saved. When it ends, they have been written."""
        with pace.saving_before_termination(self._worker.saving):
            try:
                yield
            finally:
                self._file.wait()

    # What the state is of

    def watch_input(self, key: str, given: Input, feed: Feed, call: ModelCall) -> None:
        """Call it before any batch is read. `key` is the argument's name."""
        self._inputs[key] = (given, feed)
        self.python.add_generators(references.find({key: given.x}))
        self.python.add_numbers_of(key, given.x)
        with self._worker.activity.compiling():
            self._identity.note_input(key, given, feed, call)

    def note_start(self) -> None:
        """Call it when the inputs are known."""
        self._lengths = {name: len(value) for name, value in self._lists_of_source().items()}
        if self.saved is not None and not self.saved["facts"]:  # Its run had no seed to repeat.
            self.python.write(self.mine["python_at_fit"])
        self._python_at_fit = self.python.read()
        self.note_position()

    def watch_model(self, first: Batch, settings: Mapping[str, object]) -> None:
        """Call it once the model has been built from the input's first batch."""
        self._identity.note_model(first, settings)
        runner, seeds = self._call.step_runner("train"), self._worker.seeds
        if runner.seed is None and seeds.seed is not None:
            runner.seed = seeds.derived("step", self._number)
        if is_eager(self._call.model):  # Its Python runs at every step, and may count.
            for at, layer in enumerate(self._call.model._flatten_layers()):
                self.python.add_numbers_of(f"layers.{at}", layer)

    def watch_callbacks(self, callbacks: list[Callback]) -> None:
        """Call it before `on_train_begin`. Afterwards `saved` may be None."""
        keras = self._call.adapter.keras
        inputs = [part for x, _ in self._inputs.values() for part in (x.x, x.y, x.sample_weight)]
        self._known = callback_kinds.sort(callbacks, keras, inputs)
        self._callbacks = CallbackState(self._known, keras)
        acting = [each for each in self._known if each.acts]
        with self._worker.activity.compiling():
            start = [] if self._peers.rank else self._variables.start_values(acting)
            self._identity.note_start(self._known, start, self._epochs)
        if (saved := self.saved) is None:
            return
        try:
            self._compare(saved)
        except StartsOver:
            self.saved = None
            return
        self._logs = list(saved["logs"])
        if not saved["finished"]:
            self._callbacks.cut_csv_logs(self._kept_callbacks())

    def _compare(self, saved: FitState) -> None:
        comparison, was = self.comparison, saved["settings"].get("epochs")
        self._identity.compare(saved, comparison)
        done = saved["epoch"] + bool(saved["step"])
        is_past = was != self._epochs and done > self._epochs
        is_closed = saved["finished"] and not saved["stopped"] and was not in (None, self._epochs)
        comparison.differs(
            f"epochs was {was} and is now {self._epochs}, and {done} had been trained or begun"
            * bool(is_past or is_closed)
        )
        is_alike = self._peers.rank == 0 or len(saved["ranks"]) == self._peers.size
        then = self.mine["python_at_fit"], self.mine["python"]
        comparison.differs(self.python.take_up(*then, self._python_at_fit) if is_alike else "")
        lost = [x for rank in saved["ranks"] for x in rank["lost"]]
        lost += [] if saved["finished"] else saved["lost_in_step"]
        comparison.cannot_go_on(next(iter(lost), ""))
        comparison.is_in_use = True
        comparison.does_not_fit(self._variables.misfit(saved))

    def begin(self) -> None:
        """Call it after `on_train_begin`, which resets callbacks and may create their objects."""
        self._callbacks.note_objects()
        saved = self.saved
        self._variables.find(self._known, saved["paths"] if saved else {})
        self.python.add_generators({each.path: each.value for each in self._variables.places})
        if saved is not None:
            self._identity.compare_step(saved, self.comparison)
            self.restore()
            for key, (count, _) in saved["marks"][0].items():
                if key in self._inputs and (log := self._inputs[key][1].log) and count:
                    log.limit = count  # A callback may have ended the last epoch early.

    def _lists_of_source(self) -> dict[str, Any]:
        source = self._inputs["x"][0].x
        is_indexed = isinstance(source, self._call.adapter.keras.utils.Sequence)
        attributes = vars(source) if is_indexed and self._peers.rank == 0 else {}
        return {
            name: value
            for name, value in attributes.items()
            if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1)
        }

    def _input_lists(self) -> dict[str, int | None]:
        """Those that grow are records rather than orders."""
        lists = self._lists_of_source().items()
        return {name: checksum_of(x) for name, x in lists if len(x) == self._lengths.get(name)}

    def _marks(self) -> Marks:
        """For each stream, how many batches the ranks have read, and their sum."""
        logs = {key: feed.log for key, (_, feed) in self._inputs.items()}
        mine = {key: (log.count, log.total) for key, log in logs.items() if log is not None}
        said = self._peers.all_gather(mine, _WHAT)
        return {
            key: (max(counts), sum(totals) % batch_log.WRAP)
            for key in {key for theirs in said for key in theirs}
            for counts, totals in [zip(*(x[key] for x in said if key in x), strict=True)]
        }

    # Restoring

    def rereads(self, feed: Feed) -> bool:
        """Whether all its earlier batches must be read, as nothing else shows what they are."""
        assert self.saved is not None
        is_trusted = self.comparison.is_own or self._worker.verify == "off"
        return feed.log is not None and bool(self.saved["facts"]) and not is_trusted

    def _check_marks(self, before: Marks, was_read: Mapping[str, bool]) -> None:
        now, reason = self._marks(), ""
        for key in sorted(before.keys() & now.keys() & self._inputs.keys()):
            if was_read.get(key) and before[key] != now[key]:
                reason = f"the batches of {'the input' if key == 'x' else key} are not as they were"
        self.comparison.cannot_go_on(reason)

    def check_replay(self, was_read: Mapping[str, bool]) -> None:
        """Call it when the inputs have been brought past the finished epochs."""
        assert self.saved is not None
        self._at_epoch = self.saved["marks"][0]
        self._check_marks(self._at_epoch, was_read)
        for key, (_, feed) in self._inputs.items():
            if feed.log is not None:
                count, total = self._at_epoch.get(key, (0, 0))
                feed.log.go_on_from(count, total * (feed.rank == 0))
        was, now = self.saved["input_lists"], self._input_lists()
        differing = (x for x in was if now.get(x, was[x]) != was[x])
        self.comparison.cannot_go_on(
            next((f"the input's {name} is not as it was" for name in differing), "")
        )

    def saved_logs(self) -> dict[int, Logs]:
        return dict(map(snapshot.from_text, self._logs))

    def announce(self) -> None:
        """Say where it goes on, and what it could not keep of callbacks that only watch."""
        if (saved := self.saved) is None or not self._worker.leads():
            return
        step = f", step {saved['step'] + 1}" if saved["step"] else ""
        where = "the end of a fit" if saved["finished"] else f"epoch {saved['epoch'] + 1}{step}"
        self._worker.emit(events.Resumed(where))
        lost = {
            x for rank in saved["ranks"] for x in RankCallbacks(*rank["callbacks"]).not_storable
        }
        if lost:
            self._worker.warn_once(
                f"model.fit goes on without {', '.join(sorted(lost))}. It keeps what a callback "
                "changes only if that is numbers, text, arrays or plain containers of those."
            )

    def _kept_callbacks(self) -> dict[Any, Any]:
        assert self.saved is not None
        mine = RankCallbacks(*self.mine["callbacks"])
        first = RankCallbacks(*self.saved["ranks"][0]["callbacks"]).own
        return {**mine.own, **{key: first[key] for key in mine.as_rank_0}}

    def restore(self) -> None:
        """Put back the variables and what the callbacks have changed. It may be repeated."""
        assert self.saved is not None
        self._variables.write(self.saved)
        self._callbacks.write(self._kept_callbacks(), self.mine["whereabouts"])

    def restore_in_epoch(self) -> None:
        """Call it in mid-epoch, when the input has come to the next batch."""
        assert self.saved is not None
        left = variable_state.write(self._variables.of_metrics(), self.saved["metrics"])
        self.comparison.cannot_go_on("this epoch's metrics cannot be put back" * bool(left))
        self._check_marks(self.saved["marks"][1], {"x": True})

    # Saving

    def note_position(self) -> None:
        """Call it before an epoch's batches are opened."""
        feed = self._inputs["x"][1]
        self._position = feed.position() if isinstance(feed, RowsFeed) else None

    def note_start_of_steps(self) -> None:
        """Call it after `on_epoch_begin`."""
        self._python_at_epoch = self.python.read()

    def before_step(self, epoch: int, step: int, batch: Batch) -> None:
        def save() -> None:
            if not self._identity.varies_in_order:  # Or the epoch would see some rows twice.
                metrics = variable_state.read(self._variables.of_metrics())
                self._save(epoch, step=step, metrics=metrics, marks=(self._at_epoch, self._marks()))

        self._worker.saving.has_trained = True
        self._pace.before_step(save, self._file.wait)

    def after_epoch(self, epoch: int, logs: Logs, *, stopped: bool) -> None:
        plain = {name: x.numpy() if hasattr(x, "numpy") else x for name, x in logs.items()}
        storable = {name: value for name, value in plain.items() if snapshot.is_storable(value)}
        self._logs.append(snapshot.to_text((epoch, storable)))
        self._at_epoch = self._marks()
        self.note_position()
        self.note_start_of_steps()
        self._save(epoch + 1, stopped=stopped, input_lists=self._input_lists())
        self._pace.note_save()

    @contextlib.contextmanager
    def finishing(self, epoch: int, *, stopped: bool) -> Iterator[None]:
        """Surround what follows the last epoch. A run with more epochs goes on from before that."""
        self.note_start_of_steps()
        before = self._state(epoch)
        yield
        self.note_start_of_steps()
        if (state := self._state(epoch)) is not None and before is not None:
            end = {
                "stopped": stopped,
                "finished": True,
                "before_end": formats.changed(before, state),
            }
            self._file.save({**state, **end})

    def _save(self, epoch: int, **where: object) -> None:
        if (state := self._state(epoch)) is not None:
            self._file.save({**state, **where})

    def _state(self, epoch: int) -> FitState | None:
        """Only rank 0 gets it."""
        callbacks, identity = self._callbacks.read(self._peers, _WHAT), self._identity
        mine = RankState(
            callbacks=callbacks,
            whereabouts=self._callbacks.whereabouts,
            lost=[*self._callbacks.lost, *identity.lost()],
            position=self._position,
            python_at_fit=self._python_at_fit,
            python_at_epoch=self._python_at_epoch,
            python=self.python.read(),
        )
        if (ranks := self._peers.gather(mine, _WHAT)) is None:
            return None
        values, others = self._variables.read()
        return FitState(
            claim="",
            epoch=epoch,
            step=None,
            stopped=False,
            finished=False,
            logs=list(self._logs),
            ranks=ranks,
            variables=values,
            optimizers=self._variables.targets(),
            other_variables=others,
            paths={each.alias: each.path for each in self._variables.places},
            metrics={},
            before_end=None,
            facts=cast("list[str]", identity.texts),
            step_facts=identity.step(),
            lost_in_step=[
                f"the step draws with TensorFlow's {each}, whose state cannot be saved"
                for each in self._call.step_runner("train").unkept_draws()
            ],
            settings={"epochs": self._epochs},
            follows_ranks=self._inputs["x"][1].follows_ranks,
            input_lists={},
            first_batch=identity.first_batch,
            marks=(self._at_epoch, {}),
        )
