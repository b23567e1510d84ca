"""Calling the callbacks after a batch, and agreeing between the ranks on whether to stop."""

from __future__ import annotations

import math

from spark_tf_runner._keras.calls.callbacks import AgreedCallbacks
from spark_tf_runner._keras.keras_types import Phase
from spark_tf_runner._keras.step.runner import StepRunner
from spark_tf_runner._peers.group import OutOfStepError

STOP_FLAG = {"train": "stop_training", "test": "stop_evaluating"}


class BatchEnd:
    """The end of each batch of one pass. All ranks must call it together.

    Each rank has the global logs, so Keras's own callbacks decide alike on all. The ranks vote only
    where they may not: after the first batch, a loss that is not finite, or a user's own callback.
    """

    def __init__(
        self, phase: Phase, callbacks: AgreedCallbacks, runner: StepRunner, what: str
    ) -> None:
        self._hook = getattr(callbacks.calls, f"on_{phase}_batch_end")
        self._may_do_anything = callbacks.own_per_batch[phase]
        self._phase, self._runner, self._what = phase, runner, what
        self._model, self._replicas = runner.model_step.model, runner.model_step.replicas
        self._in_hook = self._watching = self._has_voted = False

    def stops_after(self, batch: int) -> bool:
        """Call the callbacks with the global logs, and say whether any rank has asked to stop."""
        logs, peers = self._runner.logs(), self._replicas.peers
        # Of Keras's own callbacks, only TerminateOnNaN stops after a batch.
        loss = logs.get("loss", 0.0)
        is_settled = self._has_voted and isinstance(loss, float) and math.isfinite(loss)
        watches = self._may_do_anything and peers.size > 1
        if watches and not self._watching:
            self._watching = True
            peers.before_next_use(self._before_call_to_peers)
        self._in_hook = watches
        try:
            self._hook(batch, logs)
        finally:
            self._in_hook = False
        flag = STOP_FLAG[self._phase]
        mine, has_called_peers = bool(getattr(self._model, flag, False)), not self._watching
        if peers.size == 1 or (watches and has_called_peers):
            stop = any(peers.all_gather(mine, self._what))
        elif is_settled and not (self._may_do_anything or self._model.run_eagerly):
            return False
        else:
            peers.meetings.note_step()  # A hook that evaluates on one rank need not wait for this.
            stop = self._any_stops(stop=mine, calls=False)
        self._has_voted = True
        if stop:
            setattr(self._model, flag, True)
        return stop

    def _before_call_to_peers(self) -> None:
        """If only some ranks' callbacks call the others, those would wait in the vote for ever."""
        self._watching = False
        if self._in_hook:
            self._any_stops(stop=False, calls=True)

    def _any_stops(self, *, stop: bool, calls: bool) -> bool:
        collective, ranks = self._replicas.collective, self._replicas.peers.size
        assert collective is not None
        stops, callers = collective.count(stop, calls)
        if 0 < callers < ranks:
            raise OutOfStepError(
                f"In {self._what}, on_{self._phase}_batch_end made a call that needs all ranks, "
                f"such as barrier(), on only {callers} of {ranks}. "
                "Make this call on every rank, in the same order."
            )
        return bool(stops)
