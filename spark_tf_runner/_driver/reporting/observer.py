"""Taking what the ranks say to the run's state, the console and MLflow."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from spark_tf_runner._base.log import log
from spark_tf_runner._base.options import OnMetrics, Options
from spark_tf_runner._driver import root_cause
from spark_tf_runner._driver.reporting.console import Console, format_metrics
from spark_tf_runner._driver.reporting.mlflow import MlflowLogger
from spark_tf_runner._driver.reporting.run_state import Phase, RunState
from spark_tf_runner._protocol import events
from spark_tf_runner._protocol.messages import Events, Lines, Outcome
from spark_tf_runner._protocol.spec import Program, Spec

_SECONDS_FOR_STACKS = 3  # The ranks' stacks are collected for this long, to show them together.


def _why_unchecked(spec: Spec) -> str:
    """What the run's summary says until a worker has checked something."""
    if spec.program.has_servers:
        return "Not checked: servers train asynchronously, so no one process is their equal."
    if spec.verify == "off":
        return "Not checked: verify is off."
    return "Not checked: nothing was trained on several replicas."


@contextlib.contextmanager
def observing(state: RunState, options: Options, spec: Spec) -> Iterator[Observer]:
    """An observer for the run in the block. How the block ends becomes the run's status."""
    # Neither env nor storage_path is logged: a value or a URL may hold a secret.
    left_out = ("env", "storage_path", "on_metrics")
    settings = {name: value for name, value in vars(options).items() if name not in left_out}
    settings.update(num_slots=sum(spec.gpus) or spec.size, num_tasks=spec.size)
    mlflow = MlflowLogger(
        {**{f"runner.{x}": y for x, y in settings.items()}, **state.params}, state.warn
    )
    observer = Observer(state, Console(quiet=options.logs == "none"), mlflow, options.on_metrics)
    state.checked = _why_unchecked(spec)
    try:
        yield observer
        state.status = "succeeded"
    except BaseException as error:
        is_asked_for = isinstance(error, KeyboardInterrupt) or observer.has_stopped_the_run
        state.status = "cancelled" if is_asked_for else "failed"
        raise
    finally:
        observer.phase(None)
        mlflow.close(state.status)


class Observer:
    """Lines and events may come live and again with the task. Their numbers tell which are new."""

    def __init__(
        self,
        state: RunState,
        console: Console,
        mlflow: MlflowLogger,
        on_metrics: OnMetrics | None = None,
    ) -> None:
        self.state = state
        self._console = console
        self._mlflow = mlflow
        self._on_metrics, self.has_stopped_the_run = on_metrics, False
        self._reports_told = 0

    def begin_attempt(self, spec: Spec) -> None:
        self._spec = spec
        self._next_line: Counter[int] = Counter()
        self._next_event: Counter[int] = Counter()
        self._events_taken: Counter[int] = Counter()
        self._have_rows: set[int] = set()
        self._rows_so_far: dict[tuple[str, int | None], dict[int, int]] = {}
        self._have_started: set[int] = set()
        self._quiet_stacks: dict[int, str] = {}
        self._last_stack_at = 0.0
        self.state.attempts, self.state.roles = spec.attempt + 1, spec.roles
        self.state.placement = {x: y for x, y in self.state.placement.items() if x < spec.size}

    # Phases

    @property
    def first_phase(self) -> Phase:
        """The phase in which an attempt begins once it has its slots."""
        return Phase.PREPARING if self._spec.dataframes else Phase.STARTING

    def phase(self, phase: Phase | None) -> None:
        if phase is not self.state.phase:
            self.state.enter(phase)
            self._console.phase(None if phase is None else phase.value)

    def slots_granted(self) -> None:
        if self.state.phase is Phase.WAITING:
            self.phase(self.first_phase)

    # Output

    def lines(self, rank: int, lines: Lines) -> None:
        expected = self._next_line[rank]
        new = lines.texts[max(0, expected - lines.first) :]
        if not new:
            return
        self._next_line[rank] = lines.first + len(lines.texts)
        if lines.first > expected:
            self._output(rank, "stderr", [f"[{lines.first - expected} lines left out]"])
        self._output(rank, lines.stream, new)

    def _output(self, rank: int, stream: str, texts: list[str]) -> None:
        self.keep_output(rank, stream, texts)
        if self._spec.shows(rank):
            self._console.output(self._label(rank), stream, texts)

    def keep_output(self, rank: int, stream: str, texts: list[str]) -> None:
        self.state.output[rank].extend(stream, texts)

    def clear_progress(self) -> None:
        self._console.clear()

    def _label(self, rank: int) -> str:
        place = self._spec.topology.place(rank)
        return f"rank {place.rank}" if place.role == "worker" else f"rank {place.rank} {place.role}"

    # Events

    def new_events(self, chunk: Events) -> None:
        rank = chunk.rank
        for number, event in enumerate(chunk.events, chunk.first):
            if number >= self._next_event[rank]:
                self._next_event[rank] = number + 1
                self._events_taken[rank] += 1
                self.event(rank, event)

    def event(self, rank: int, event: events.Event) -> None:
        state, size = self.state, self._spec.size
        match event:
            case events.RowProgress(verb, rows, of):
                by_rank = self._rows_so_far.setdefault((verb, of), {})
                by_rank[rank] = rows
                self._console.rows(sum(by_rank.values()), of, verb)
            case events.RowsWritten():
                self._have_rows.add(rank)
                if len(self._have_rows) == size and state.phase is Phase.PREPARING:
                    self.phase(Phase.STARTING)
            case events.Started():
                state.placement[rank] = event
                self._have_started.add(rank)
                if len(self._have_started) == size and state.phase is not Phase.FINISHING:
                    only_serves = self._spec.program is Program.SERVERS
                    self.phase(Phase.SERVING if only_serves else Phase.TRAINING)
            case events.Progress():
                self._console.progress(event)
            case events.EpochEnded():
                is_new = (event.fit, event.epoch) not in state.epochs
                state.epochs[event.fit, event.epoch] = event.logs
                self._mlflow.epoch((event.fit, event.epoch), event.logs, replayed=not event.seconds)
                if event.show:
                    self._console.epoch(event)
                if is_new:
                    self._tell_the_caller(len(state.epochs) - 1, event.logs)
            case events.StepTimes(busy, waiting):
                before = state.step_times.get(rank, events.StepTimes(0, 0))
                total = events.StepTimes(before.busy + busy, before.waiting + waiting)
                state.step_times[rank] = total
            case events.Reported(metrics):
                self._report(rank, metrics)
            case events.Warned(text):
                self.warn(f"Rank {rank}: {text}")
            case events.Checked(text):
                state.checked = text
            case events.Resumed(where):
                self._console.clear()
                log.info("The run %r goes on from %s.", state.name, where)
            case events.Saved():
                state.saves += 1
            case events.WentQuiet(stack):
                self._quiet_stacks[rank], self._last_stack_at = stack, time.monotonic()

    def _report(self, rank: int, metrics: Mapping[str, float]) -> None:
        speaks_for_the_run = rank == 0 or self._spec.roles[rank] == "evaluator"
        for name, value in metrics.items():
            key = name if speaks_for_the_run else f"{name}/rank{rank}"
            self.state.reports[key].append(value)
            self._mlflow.report(key, value, len(self.state.reports[key]) - 1)
        if self._spec.shows(rank) or (speaks_for_the_run and self._spec.shows(0)):
            self._console.output(self._label(rank), "stdout", [format_metrics(metrics)])
        if speaks_for_the_run:
            self._reports_told += 1
            self._tell_the_caller(self._reports_told - 1, metrics)

    def stop_telling_the_caller(self) -> None:
        """The run is ending by an exception, whose place none from `on_metrics` may take."""
        self._on_metrics = None

    def _tell_the_caller(self, step: int, metrics: Mapping[str, events.MetricValue]) -> None:
        """What `on_metrics` raises ends the attempt as Ctrl-C does, and so without a retry."""
        if self._on_metrics is None:
            return
        self._console.clear()
        numbers = {name: x for name, x in metrics.items() if isinstance(x, int | float)}
        try:
            self._on_metrics(step, numbers)
        except BaseException:
            self.has_stopped_the_run = True
            raise

    def outcome(self, outcome: Outcome) -> None:
        """Call it after all of that rank's events."""
        for lines in outcome.lines:
            self.lines(outcome.rank, lines)
        if (missing := outcome.event_count - self._events_taken[outcome.rank]) > 0:
            self.warn(
                f"Rank {outcome.rank}: its last {missing:,} reports are not in the history. They "
                "did not fit in spark.driver.maxResultSize, and it could not send them directly. "
                "Allow TCP from the executors to the driver, raise that setting, or report less."
            )

    # Warnings

    def warn_if_quiet(self, hosts: Mapping[int, str]) -> None:
        """Show the stacks that the ranks sent when none of them had made progress for long."""
        if self._quiet_stacks and time.monotonic() > self._last_stack_at + _SECONDS_FOR_STACKS:
            stacks, self._quiet_stacks = self._quiet_stacks, {}
            self.warn(
                "No worker has made a step, printed or reported for "
                f"{self._spec.quiet_warning:g} s. Set stall_timeout to end such a run.\n"
                + root_cause.format_stacks(stacks, hosts)
            )

    def warn(self, text: str) -> None:
        self._console.clear()
        self.state.warn(text)
