"""One attempt as the driver sees it: start the job, follow it, stop it if need be, and collect."""

from __future__ import annotations

import contextlib
import io
import queue
import threading
import time
from dataclasses import replace
from typing import IO

from spark_tf_runner._driver import root_cause
from spark_tf_runner._driver.live_channel import LiveChannel
from spark_tf_runner._driver.reporting.observer import Observer
from spark_tf_runner._driver.reporting.run_state import Phase
from spark_tf_runner._launch.base import Job, Launcher
from spark_tf_runner._protocol import Message, events, messages
from spark_tf_runner._protocol.failure import OUT_OF_TIME, Cause, Failure
from spark_tf_runner._protocol.messages import Outcome, Route
from spark_tf_runner._protocol.spec import Spec, UserCode

_GRACE = 6  # Seconds for the supervisors to return by themselves before the job is cancelled.
_CANCELLED = Failure(Cause.CANCELLED, "The run was cancelled.")


class Attempt:
    """Runs one launch of all ranks.

    All output is shown from the thread that calls `run`, because a notebook routes it by thread.

    Attributes:
        job: Set by `run`.
        outcomes: What each rank's supervisor returned.
        hosts: Where each rank ran.
    """

    job: Job

    def __init__(self, spec: Spec, launcher: Launcher, observer: Observer) -> None:
        self._spec, self._launcher, self._observer = spec, launcher, observer
        self._live = LiveChannel()
        self._saves = observer.state.saves
        self._said: dict[int, str] = {}
        self._past_all_gather: set[int] = set()
        self._own_failure: Failure | None = None
        self._give_up_at: float | None = None
        self._result_from_task = io.BytesIO()
        self.outcomes: dict[int, Outcome] = {}
        self.hosts: dict[int, str] = {}

    def run(self, code: UserCode, cancel: threading.Event) -> Failure | None:
        """Returns the root cause if the attempt failed."""
        spec, launcher = self._spec, self._launcher
        try:
            if launcher.bind_host is not None:
                with contextlib.suppress(OSError):  # The live channel is optional.
                    port = self._live.listen(launcher.bind_host, spec.token, spec.ports)
                    spec = replace(spec, live_host=launcher.live_host, live_port=port)
            self.job = launcher.start(spec, code, self._observer)
            failure_of_job = self._follow(cancel)
            self._collect()
        finally:
            self._live.hang_up()
        failure = root_cause.root_cause(
            [outcome for _, outcome in sorted(self.outcomes.items())],
            self._own_failure or next(iter(self._live.failures), failure_of_job),
        )
        if failure is None and len(self.outcomes) != spec.size:
            text = f"Spark ran {len(self.outcomes)} tasks instead of {spec.size}."
            return Failure(Cause.LOST, text)
        return failure

    def result_file(self) -> IO[bytes]:
        """The pickled result, if it came with the task or on the live channel."""
        is_live = self.outcomes[0].route is Route.LIVE
        file = self._live.result_file if is_live else self._result_from_task
        assert file is not None
        file.seek(0)
        return file

    def close(self) -> None:
        self._live.close()

    def _follow(self, cancel: threading.Event) -> Failure | None:
        """Returns the job's failure as it was before any cancelling of ours."""
        try:
            self._watch(cancel)
            return self.job.failure
        except BaseException:  # Such as Ctrl-C.
            self._observer.stop_telling_the_caller()
            self._stop(_CANCELLED)
            self._watch(cancel)
            raise
        finally:
            self.job.cancel()

    def _watch(self, cancel: threading.Event) -> None:
        spec, job, began = self._spec, self.job, time.monotonic()
        is_granted = False
        while not job.ended.is_set():
            self._handle_next(0.05)
            now = time.monotonic()
            if self._give_up_at is not None:
                # A task that is killed in the rendezvous takes its executor down with it.
                in_rendezvous = len(self._past_all_gather) < len(self._live.channels)
                if now > self._give_up_at + _GRACE * in_rendezvous:
                    return
                continue
            if not is_granted and (self._live.channels or job.is_granted()):
                is_granted = True
                self._observer.slots_granted()
            if cancel.is_set():
                self._stop(_CANCELLED)
            elif self._live.failures:
                self._stop(self._live.failures[0])
            elif spec.seconds_left is not None and now - began > spec.seconds_left:
                self._stop(OUT_OF_TIME)
            elif self._launcher.has_waited_too_long(is_granted=is_granted):
                self._stop(Failure(Cause.CONFIG, self._launcher.why_no_slots()))
            elif (reason := self._reason_to_resize(is_granted)) is not None:
                self._stop(Failure(Cause.RESIZED, reason))
            else:
                self._observer.warn_if_quiet(self.hosts)
                if spec.resumable and self._launcher.expects_a_loss():
                    self._live.tell_all(messages.SaveNow())
        if job.failure is not None:
            self._hear_the_survivors()

    def _reason_to_resize(self, is_granted: bool) -> str | None:
        if not self._spec.is_elastic:
            return None
        if not is_granted:
            return (
                "Slots went away before they were granted." if self._launcher.has_shrunk() else None
            )
        has_saved, self._saves = (
            self._observer.state.saves > self._saves,
            self._observer.state.saves,
        )
        # Before all tasks run, a slot that is free may be one of this attempt's own.
        can_grow = len(self._past_all_gather) == self._spec.size and self._launcher.can_grow()
        return "More slots are free again." if can_grow and has_saved else None

    def _hear_the_survivors(self) -> None:
        """Spark has given the job up, but supervisors that live on can still send outcomes."""
        until = time.monotonic() + 1.5
        while time.monotonic() < until and len(self.outcomes) < len(self._live.channels):
            self._handle_next(0.05)
        self._live.tell_all(messages.Stop(_CANCELLED))

    def _stop(self, failure: Failure) -> None:
        self._own_failure = failure
        self._live.tell_all(messages.Stop(failure))
        # Tasks that have only just started need a moment to connect and hear of it.
        has_started = self._live.channels or self.job.is_running()
        self._give_up_at = time.monotonic() + (_GRACE if has_started else 0)

    def _handle_next(self, wait: float) -> None:
        try:
            rank, message = self._live.inbox.get(timeout=wait)
        except queue.Empty:
            return
        match message:
            case messages.Hello(host=host):
                self.hosts[rank] = host
                self._observer.state.reached_driver.add(rank)
                if self._own_failure is not None:
                    self._live.channels[rank].tell(messages.Stop(self._own_failure))
            case messages.Said(text):
                self._said[rank] = text
                if len(self._said) == self._spec.size:
                    texts = [self._said[each] for each in sorted(self._said)]
                    self._live.tell_all(messages.Gathered(texts))
            case messages.AllGatherDone():
                self._past_all_gather.add(rank)
            case messages.Stopping():
                self._give_up_at = self._give_up_at or time.monotonic() + _GRACE
            case messages.Lines():
                self._observer.lines(rank, message)
            case events.Progress() | events.RowProgress():
                self._observer.event(rank, message)
            case _:
                self._take_returned(message)

    def _take_returned(self, message: Message) -> None:
        """Take one of the messages that a task can return."""
        match message:
            case messages.Events():
                self._observer.new_events(message)
            case messages.ResultChunk(data):
                self._result_from_task.write(data)
            case messages.CannotStart(rank, host):
                self.outcomes[rank] = Outcome(rank, host, message.failure)
            case Outcome(rank):
                self.outcomes[rank] = message

    def _collect(self) -> None:
        # The inbox comes first, because tasks return only the events that follow those in it.
        for _ in range(self._live.inbox.qsize()):
            self._handle_next(0)
        self._observer.phase(Phase.FINISHING)
        while self.job.returned:  # Each chunk of a result is let go as soon as it is copied.
            self._take_returned(self.job.returned.pop(0))
        for rank, outcome in sorted(self.outcomes.items()):
            self.hosts[rank] = outcome.host
            self._observer.outcome(outcome)
