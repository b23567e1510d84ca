"""A run of servers only, kept going in the background."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from spark_tf_runner._base.log import log
from spark_tf_runner._base.options import Options
from spark_tf_runner._driver import controller, root_cause
from spark_tf_runner._driver.base_runner import BaseRunner, PlannedRun
from spark_tf_runner._driver.reporting.record import RunRecord
from spark_tf_runner._driver.reporting.run_state import Phase
from spark_tf_runner._launch.size_policy import Demand
from spark_tf_runner._launch.spark.session import ClassicOrConnect
from spark_tf_runner._protocol.failure import Failure
from spark_tf_runner._protocol.spec import Program, UserCode
from spark_tf_runner.errors import RunTimeoutError

_START_ALLOWANCE = 300


class ServerGroup(BaseRunner):
    has_gpus = False
    _error: Exception | None = None
    _expired = False

    def __init__(self, demand: Demand, options: Options, spark: ClassicOrConnect | None) -> None:
        super().__init__(demand, options, spark)
        self._token = secrets.token_hex(32)
        self._cancel = threading.Event()

    @property
    def token(self) -> str:
        """The secret that a client of the servers needs."""
        return self._token

    def fail(self, failure: Failure) -> None:
        """End the servers for something that their client has found."""
        if not self._cancel.is_set():
            self._cancel.set()
            self._error = root_cause.to_error(failure, {}, {}, "")
            self._go_down(self._error)

    def when_down(self, react: Callable[[Exception], None]) -> None:
        """Have `react` called with the error if the servers end before the block does."""
        self._reactions.append(react)

    def wait(self) -> None:
        while not self._ended.wait(0.2):
            pass

    @contextlib.contextmanager
    def up(self, lifetime: float | None) -> Iterator[dict[str, list[str]]]:
        """Gives the servers' addresses by job, once all are listening."""
        with self._planned(Program.SERVERS, {}) as run, self._serving(run, lifetime) as cluster:
            yield cluster

    @contextlib.contextmanager
    def _serving(self, run: PlannedRun, lifetime: float | None) -> Iterator[dict[str, list[str]]]:
        spec, state = run.spec, run.state
        self.has_gpus = any(spec.gpus)
        self._reactions: list[Callable[[Exception], None]] = []
        self._ended, cancel = threading.Event(), self._cancel
        options = self._options
        if lifetime is not None:  # The tasks keep the time too, in case this process is frozen.
            slack = 2 * options.start_timeout + _START_ALLOWANCE
            options = replace(options, timeout=lifetime + slack)
        self._latest = RunRecord(state)

        def execute() -> None:
            try:
                controller.execute(spec, UserCode(), options, run.launcher, state, cancel)
            except Exception as error:
                if self._expired:
                    self._go_down(
                        RunTimeoutError(f"The servers' lifetime of {lifetime:g} s is up.")
                    )
                elif not cancel.is_set():
                    self._error = error
                    self._go_down(error)
            finally:
                self._ended.set()

        def expire() -> None:
            self._expired = True
            cancel.set()

        timer = threading.Timer(lifetime or 0, expire)
        timer.daemon = True
        threading.Thread(target=execute, daemon=True).start()
        try:
            while state.phase is not Phase.SERVING and not self._ended.is_set():
                time.sleep(0.02)
            if self._error is None:
                if lifetime is not None:
                    timer.start()
                placed = [state.placement[rank].address for rank in range(spec.size)]
                yield spec.topology.cluster(placed)
        except Exception:
            # What the client sees of a server's death is only a broken connection.
            self._ended.wait(0.5)
            if self._error is None:
                raise
        finally:
            timer.cancel()
            cancel.set()
            self._ended.wait()
        if self._error is not None:
            raise self._error

    def _go_down(self, error: Exception) -> None:
        for react in self._reactions:
            log.warning("The servers have ended: %s", str(error).partition("\n")[0])
            react(error)
