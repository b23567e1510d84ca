"""Logging to the caller's active MLflow run, if there is one."""

from __future__ import annotations

import contextlib
import hashlib
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from spark_tf_runner._protocol.events import MetricValue

if TYPE_CHECKING:
    from mlflow import ActiveRun, MlflowClient


_FLUSH_SECONDS = 30
_BATCH = 900  # MLflow takes 1,000 entries a call.
_LONGEST_NAME, _LONGEST_VALUE = 250, 500
_ENDINGS = {"succeeded": "FINISHED", "cancelled": "KILLED"}


class _Point(NamedTuple):
    name: str
    value: float
    timestamp: int
    step: int
    replayed: bool = False  # Whether it is of an epoch that an earlier run has made.


def accepted_name(name: str) -> str:
    """The name as MLflow takes it: a short relative path that has one spelling."""
    plain = "".join(each if each.isalnum() or each in "_-./ " else "_" for each in name)
    parts = ["_" * len(each) if set(each) == {"."} else each for each in plain.split("/") if each]
    key = "/".join(parts) or "_"
    key = "_" + key if key.startswith("..") else key
    if len(key) > _LONGEST_NAME:  # Names that begin alike must stay apart.
        return key[: _LONGEST_NAME - 8] + hashlib.sha256(name.encode()).hexdigest()[:8]
    return key


def _run_of_another_thread(mlflow: ModuleType) -> ActiveRun | None:
    """The main thread's active run, or else the only one. Spark's tuning fits in a pool."""
    of_threads = mlflow.tracking.fluent._active_run_stack  # Before 2.18 it is one plain list.
    stacks = {} if isinstance(of_threads, list) else of_threads.get_all_thread_values()
    alive = {each.ident for each in threading.enumerate()}
    runs = {thread: stack[-1] for thread, stack in stacks.items() if stack and thread in alive}
    only = next(iter(runs.values())) if len(runs) == 1 else None
    return runs.get(threading.main_thread().ident, only)


class MlflowLogger:
    """Sends from a thread of its own, so that a slow or broken server holds nothing up."""

    def __init__(self, params: Mapping[str, object], warn: Callable[[str], None]) -> None:
        self._warn, self._has_warned, self._status = warn, False, "failed"
        self._queue: queue.SimpleQueue[_Point | None] = queue.SimpleQueue()
        self._steps: dict[tuple[int, int], int] = {}
        self._first_steps: dict[str, int] = {}
        self._queued = self._sent = 0
        self._thread: threading.Thread | None = None
        self._params = params
        # With a run active the caller has imported MLflow; otherwise it is not worth importing.
        if (mlflow := sys.modules.get("mlflow")) is not None:
            with self._warning_of_failure():
                own = mlflow.active_run()
                if (run := own or _run_of_another_thread(mlflow)) is not None:
                    arguments = (mlflow, run, own is None)
                    self._thread = threading.Thread(target=self._send, args=arguments, daemon=True)
                    self._thread.start()

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                # The error's text may hold the tracking URI, password and all.
                self._warn(
                    f"Logging to MLflow failed with {type(error).__name__}; the run goes on."
                )

    def _send(self, mlflow: ModuleType, run: ActiveRun, as_child: bool) -> None:
        with self._warning_of_failure():
            client, entities, run_id = mlflow.MlflowClient(), mlflow.entities, run.info.run_id
            if as_child:
                tags = {"mlflow.parentRunId": run_id}
                run_id = client.create_run(run.info.experiment_id, tags=tags).info.run_id
            logged: set[str] = set()
            with self._warning_of_failure():
                # MLflow refuses to change a parameter, and one MLflow run may see several of ours.
                earlier = client.get_run(run_id).data
                logged.update(earlier.metrics)
                new = {accepted_name(x): str(y)[:_LONGEST_VALUE] for x, y in self._params.items()}
                params = [entities.Param(x, y) for x, y in new.items() if x not in earlier.params]
                client.log_batch(run_id, params=params)
            for points in self._batches():
                with self._warning_of_failure():
                    shifted = [self._after_earlier(x, client, run_id, logged) for x in points]
                    client.log_batch(
                        run_id, metrics=[entities.Metric(*x[:4]) for x in shifted if x]
                    )
                    self._sent += len(points)
            if as_child:
                client.set_terminated(run_id, _ENDINGS.get(self._status, "FAILED"))

    def _batches(self) -> Iterator[list[_Point]]:
        items: list[_Point | None] = []
        while None not in items:
            items = [self._queue.get()]
            while len(items) < _BATCH and not self._queue.empty():
                items.append(self._queue.get())
            if points := [each for each in items if each is not None]:
                yield points

    def _after_earlier(
        self, point: _Point, client: MlflowClient, run_id: str, logged: set[str]
    ) -> _Point | None:
        """A curve goes on where an earlier run in the same MLflow run has left it."""
        if point.name in logged and point.name not in self._first_steps:
            steps = (each.step for each in client.get_metric_history(run_id, point.name))
            self._first_steps[point.name] = max(steps, default=-1) + 1
        if point.replayed and self._first_steps.get(point.name):  # It is in the curve already.
            self._first_steps[point.name] -= 1
            return None
        return point._replace(step=point.step + self._first_steps.get(point.name, 0))

    def report(self, name: str, value: MetricValue, step: int, *, replayed: bool = False) -> None:
        if self._thread is not None and self._thread.is_alive() and isinstance(value, int | float):
            self._queued += 1
            now = int(time.time() * 1000)
            self._queue.put(_Point(accepted_name(name), float(value), now, step, replayed))

    def epoch(
        self, key: tuple[int, int], logs: Mapping[str, MetricValue], *, replayed: bool
    ) -> None:
        if key not in self._steps:
            self._steps[key] = len(self._steps)
            for name, value in logs.items():
                self.report(name, value, self._steps[key], replayed=replayed)

    def close(self, status: str) -> None:
        if self._thread is not None:
            self._status = status
            self._queue.put(None)
            self._thread.join(_FLUSH_SECONDS)
            if self._thread.is_alive() and (missing := self._queued - self._sent):
                self._warn(
                    f"MLflow has not taken {missing:,} values within {_FLUSH_SECONDS:g} s of "
                    "the run's end. They are in last_run.history."
                )
