"""One rank of one attempt, from the rendezvous to its outcome.

The worker, the coordinator and the driver all post their messages to one inbox, which a single
loop handles. The supervisor returns failures instead of raising them: an exception would make
Spark kill the other tasks, and bury the cause under its own.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import queue
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from spark_tf_runner._protocol import Message, codec, events, messages, net, topology
from spark_tf_runner._protocol.failure import Cause, Failure
from spark_tf_runner._protocol.messages import Outcome, Route
from spark_tf_runner._protocol.row_summary import RowSummary
from spark_tf_runner._protocol.spec import Program, Spec, UserCode
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._supervisor import diagnosis, driver_link, result_routes
from spark_tf_runner._supervisor.coordination.coordinator_link import CoordinatorLink
from spark_tf_runner._supervisor.output import Output
from spark_tf_runner._supervisor.preparation import Preparation
from spark_tf_runner._supervisor.process import WorkerProcess
from spark_tf_runner._supervisor.rendezvous import Rendezvous
from spark_tf_runner._supervisor.task_slot import TaskSlot

if TYPE_CHECKING:
    import pyarrow as pa

_IMPORT_SECONDS = 120  # The least that importing TensorFlow gets, however short start_timeout is.
_MAX_REPLACEMENTS = 5
_WRITING_SECONDS = 4  # How long the end of an attempt waits for resume state that is being written.


class State(enum.Enum):
    """Where a supervisor stands. It goes through these in order, and may stop at any point."""

    PREPARING = enum.auto()
    IMPORTING = enum.auto()  # A worker that is replaced comes back here.
    WAITING_FOR_START = enum.auto()
    CONNECTING = enum.auto()  # A worker that builds its own strategy comes back here.
    RUNNING = enum.auto()
    SENDING_RESULT = enum.auto()  # Only on rank 0, and only for a large result.
    STORING_RESULT = enum.auto()  # Likewise, if sending it failed.
    WAITING_FOR_FINISH = enum.auto()
    FINISHED = enum.auto()
    STOPPED = enum.auto()


def supervise(spec: Spec, code: UserCode, slot: TaskSlot) -> Iterator[Message]:
    """Run this rank, and give what its task returns to the driver. The last is an `Outcome`."""
    with contextlib.ExitStack() as cleanup:
        supervisor = _Supervisor(spec, slot, cleanup)
        outcome = supervisor.run(code)
        yield from supervisor.undelivered()
    yield outcome


class _Supervisor:
    def __init__(self, spec: Spec, slot: TaskSlot, cleanup: contextlib.ExitStack) -> None:
        self._spec, self._slot, self._cleanup = spec, slot, cleanup
        self._import_seconds = max(spec.start_timeout, _IMPORT_SECONDS)
        self._state = State.PREPARING
        self._entered_state_at = time.monotonic()
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._hello = messages.Hello(slot.rank, slot.host)
        self._rendezvous = Rendezvous(slot.all_gather)
        self._credentials = Credentials(
            spec.token, lambda failure: self._inbox.put(messages.Failed(failure)), ports=spec.ports
        )
        self._driver = driver_link.DriverLink(
            spec, self._credentials, self._hello, self._post_from_driver
        )
        cleanup.callback(self._driver.close)
        cleanup.callback(self._rendezvous.leave)
        self._output = Output(self._forward_lines)
        self._outcome = Outcome(slot.rank, slot.host)
        self._worker: WorkerProcess | None = None
        self._coordinator: CoordinatorLink | None = None
        self._worker_ready: messages.WorkerReady | None = None
        self._rows: dict[str, RowSummary] | None = None
        self._start: messages.Start | None = None
        self._last_activity = self._last_activity_told = 0.0
        self._replacements = self._writes = 0

    def run(self, code: UserCode) -> Outcome:
        try:
            self._meet(code)
            if not self._is_over:
                self._write_rows()
            while not self._is_over:
                self._handle_next()
        except Exception as error:
            self._fail(diagnosis.own_failure(error, self._slot))
        if self._outcome.stopped_by is not None:
            self._driver.tell(messages.Stopping())
            self._hear_the_worker_out(self._outcome.stopped_by)
            self._let_the_worker_write()
        if self._worker is not None:
            self._worker.end(grace=10 if self._state is State.FINISHED else 0)
        outcome = replace(
            self._outcome, lines=self._output.tail(), event_count=self._driver.log.count
        )
        self._driver.tell(outcome)
        return outcome

    def undelivered(self) -> Iterator[Message]:
        """The result and the events that the driver has not got by another way."""
        result_size = 0
        if self._outcome.route is Route.TASK and self._state is State.FINISHED:
            result_size = self._result.size
            yield from self._result_chunks()
        room = result_routes.room_for_events(self._spec, self._slot.rank, result_size)
        self._driver.wait_for_events_to_fit(room)
        yield from self._driver.log.unconfirmed(room)

    # The state

    @property
    def _is_over(self) -> bool:
        return self._state in (State.FINISHED, State.STOPPED)

    def _enter(self, state: State) -> None:
        if self._state is not State.STOPPED:
            self._state, self._entered_state_at = state, time.monotonic()

    def _check_deadline(self) -> None:
        spent, allowed = time.monotonic() - self._entered_state_at, self._spec.start_timeout
        slot, ports = self._slot, self._spec.ports
        if self._state is State.IMPORTING and spent > self._import_seconds:
            self._fail(diagnosis.too_slow(slot, "import TensorFlow", self._import_seconds, ports))
        elif self._state is State.CONNECTING and spent > allowed:
            self._fail(diagnosis.too_slow(slot, "connect to its peers", allowed, ports))
        elif self._state is State.SENDING_RESULT and spent > driver_link.PATIENCE:
            self._try_next_route()

    def _stop(self, reason: Failure) -> None:
        self._outcome = replace(self._outcome, stopped_by=self._outcome.stopped_by or reason)
        self._enter(State.STOPPED)
        # Also for another's failure, since the driver may have reached only this rank.
        self._tell_coordinator(messages.Failed(replace(reason, exception="")))

    def _fail(self, failure: Failure) -> None:
        """Stop for a failure of this rank."""
        self._outcome = replace(self._outcome, failure=self._outcome.failure or failure)
        self._stop(failure)

    # Getting started

    def _meet(self, code: UserCode) -> None:
        """The one all-gather. Every rank takes part, even one that has already failed."""
        mine: Message
        try:
            self._prepared = Preparation(
                self._spec, code, self._slot, self._credentials, self._cleanup
            )
            self._result = result_routes.Result(self._prepared.files.result)
            self._spawn()  # It imports TensorFlow while the ranks meet.
            mine = self._prepared.address
        except Exception as error:
            mine = messages.Failed(diagnosis.own_failure(error, self._slot))
            self._outcome = replace(self._outcome, failure=mine.failure)
        texts = self._rendezvous.meet(codec.to_text(mine), self._driver.tell)
        said = [codec.decode(text) for text in texts]
        for each in said:
            if isinstance(each, messages.Failed | messages.CannotStart):
                self._stop(each.failure)
                return
        assert isinstance(said[0], messages.RankAddress)
        self._coordinator = CoordinatorLink(
            self._spec, self._credentials, self._hello, said[0], self._inbox.put, self._was_active
        )
        self._cleanup.callback(self._coordinator.close)

    def _spawn(self) -> None:
        self._worker = self._prepared.spawn(self._output, self._inbox.put, self._import_seconds)
        self._tell_worker(messages.Token(self._spec.token))
        self._enter(State.IMPORTING)

    def _write_rows(self) -> None:
        rows = {}
        if self._spec.dataframes:
            from spark_tf_runner._data.transfer import spool

            folder, batches = self._prepared.files.spool, self._batches_until_stopped()
            note = events.row_counter(self._driver.emit, "received")
            holders = topology.ranks_with_rows(self._spec.topology.roles)
            rows = spool.write(folder, self._spec.dataframes, batches, holders, note)
            self._driver.emit(events.RowsWritten())
        self._rows = rows
        self._announce_if_ready()

    def _batches_until_stopped(self) -> Iterator[pa.RecordBatch]:
        for batch in self._slot.batches:
            while not self._inbox.empty():
                self._handle_next()
            if self._is_over:
                return
            yield batch

    def _announce_if_ready(self) -> None:
        if self._worker_ready is not None and self._rows is not None:
            address = self._prepared.address
            self._tell_coordinator(messages.RankReady(address, self._worker_ready, self._rows))

    def _start_worker(self, start: messages.Start) -> None:
        if conflict := diagnosis.version_conflict(start.ranks):
            self._fail(conflict)
            return
        self._start = start
        self._tell_worker(start)
        self._enter(State.CONNECTING)

    # Handling messages

    def _post_from_driver(self, message: Message) -> None:
        if isinstance(message, messages.Gathered):  # The loop begins only after the rendezvous.
            self._rendezvous.take_answer(message)
        else:
            self._inbox.put(message)

    def _handle_next(self) -> None:
        try:
            message = self._inbox.get(timeout=0.25)
        except queue.Empty:
            self._check_deadline()
        else:
            self._handle(message)

    def _handle(self, message: Message) -> None:
        match message:
            # From the worker, and `Failed` from a connection too
            case events.Event():
                self._last_activity = time.monotonic()
                self._driver.emit(message)
            case messages.Active():
                self._last_activity = time.monotonic()
            case messages.Writing(is_under_way):
                self._writes += 1 if is_under_way else -1
            case messages.WorkerReady():
                self._worker_ready = message
                self._enter(State.WAITING_FOR_START)
                if self._start is None:
                    self._announce_if_ready()
                else:  # It replaces a worker that died.
                    self._start_worker(self._start)
            case messages.Connecting():
                self._enter(State.CONNECTING)
            case messages.Connected():
                self._enter(State.RUNNING)
            case messages.Running():
                self._enter(State.RUNNING)
                self._tell_coordinator(message)
                self._driver.emit(self._started())
            case messages.Stack(text):
                self._outcome = replace(self._outcome, stack=text)
                if not self._is_over:
                    self._driver.emit(events.WentQuiet(text))
            case messages.ResultChunk():
                self._result.add(message)
            case messages.Returned():
                self._deliver_result()
            case messages.Stored(None):
                self._done(Route.STORAGE)
            case messages.Stored(str(error)):
                self._try_next_route(error)
            case messages.Failed(failure):
                self._fail(replace(failure, rank=self._slot.rank))
            case messages.WorkerExited(code):
                self._writes = 0
                self._after_exit(code)
            # From the coordinator, and `Stop` from the driver too
            case messages.Start():
                self._start_worker(message)
            case messages.ShowStack() | messages.ChiefDone() | messages.SaveNow():
                self._tell_worker(message)
            case messages.Finish():
                self._finish()
            case messages.Stop(failure):
                self._stop(failure)
            # From the driver
            case messages.ResultReceived() if self._state is State.SENDING_RESULT:
                self._done(Route.LIVE)
            case messages.DriverLost() if self._state is State.SENDING_RESULT:
                self._try_next_route()
            case messages.DriverLost() if self._spec.program is Program.SERVERS:
                self._stop(Failure(Cause.CANCELLED, "The servers cannot reach their client."))

    def _tell_coordinator(self, message: Message) -> None:
        if self._coordinator is not None:
            self._coordinator.tell(message)

    def _tell_worker(self, message: Message) -> None:
        if self._worker is not None:
            self._worker.channel.tell(message)

    def _forward_lines(self, lines: messages.Lines) -> None:
        if self._spec.shows(self._slot.rank):
            self._driver.offer(lines)

    def _was_active(self) -> bool:
        """Whether the worker has made progress or printed since the last call."""
        latest = max(self._last_activity, self._output.last_written)
        told, self._last_activity_told = self._last_activity_told, latest
        return latest > told

    def _started(self) -> events.Started:
        assert self._worker_ready is not None
        worker, address = self._worker_ready, self._prepared.address
        server = net.join(address.ip, address.port)
        return events.Started(worker.pid, address.gpus, server, worker.versions)

    # Delivering the result

    def _result_chunks(self) -> Iterator[Message]:
        for chunk in self._result.chunks():
            self._last_activity = time.monotonic()
            yield chunk

    def _deliver_result(self) -> None:
        if self._slot.rank == 0:
            self._routes = iter(result_routes.in_order(self._result.size, self._spec))
            self._try_next_route()
        else:
            self._done(None)

    def _try_next_route(self, storage_error: str = "no storage_path is set") -> None:
        match next(self._routes, None):
            case Route.TASK:
                self._done(Route.TASK)
            case Route.LIVE:
                chunks = itertools.chain(self._result_chunks(), [messages.ResultEnd()])
                if all(map(self._driver.push, chunks)):
                    self._enter(State.SENDING_RESULT)
                else:
                    self._try_next_route()
            case Route.STORAGE:
                self._enter(State.STORING_RESULT)
                self._tell_worker(messages.StoreResult())
            case _:
                raise self._result.keep(self._slot.host, storage_error)

    def _done(self, route: Route | None) -> None:
        self._outcome = replace(self._outcome, route=route)
        self._enter(State.WAITING_FOR_FINISH)
        self._tell_coordinator(messages.Done())

    # Ending

    def _finish(self) -> None:
        added = self._prepared.files.accumulators
        if added.exists():
            self._slot.add_to_accumulators(added.read_bytes())
        self._enter(State.FINISHED)
        self._tell_worker(messages.Finish())

    def _after_exit(self, code: int | None) -> None:
        spec, rank = self._spec, self._slot.rank
        if not spec.topology.is_whole and self._outcome.route is not None:
            return  # TensorFlow aborts a node whose peers finished a moment sooner.
        failure = diagnosis.death(rank, code, uses_gpus=any(spec.gpus))
        is_replaceable = spec.program.has_servers and spec.topology.can_replace(rank)
        is_under_way = self._start is not None and not self._is_over
        if is_replaceable and is_under_way and self._replacements < _MAX_REPLACEMENTS:
            assert self._worker is not None
            self._replacements += 1
            self._worker.end()
            self._driver.emit(events.Warned(f"Starting again: it {failure.message}"))
            self._spawn()
        else:
            self._fail(failure)

    def _hear_the_worker_out(self, reason: Failure) -> None:
        """Give the worker a moment to show its stack, or to turn out to be the real cause."""
        wants_stack = reason.cause is Cause.TIMEOUT and self._worker is not None
        if wants_stack:
            self._outcome = replace(self._outcome, stack="")
            self._tell_worker(messages.ShowStack())
        may_be_the_cause = reason.collateral and self._outcome.failure is None
        until = time.monotonic() + (3 if wants_stack else 1 if may_be_the_cause else 0)
        # The half second is for messages that are already waiting.
        while not (wants_stack and self._outcome.stack) and time.monotonic() < until + 0.5:
            try:
                message = self._inbox.get(timeout=max(0, until - time.monotonic()))
            except queue.Empty:
                break
            if isinstance(
                message,
                messages.Stack
                | messages.Failed
                | messages.WorkerExited
                | messages.Writing
                | events.Event,
            ):
                self._handle(message)
        if wants_stack and not self._outcome.stack and self._worker is not None:
            self._outcome = replace(self._outcome, stack=self._worker.stack_by_signal())

    def _let_the_worker_write(self) -> None:
        until = time.monotonic() + _WRITING_SECONDS
        while self._writes > 0 and time.monotonic() < until:
            with contextlib.suppress(queue.Empty):
                match self._inbox.get(timeout=0.05):
                    case messages.WorkerExited() | messages.Writing(is_under_way=False):
                        return
