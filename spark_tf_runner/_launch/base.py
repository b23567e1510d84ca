"""The interface between the driver and a way of launching ranks.

There are three: `tasks.launcher.SparkLauncher`, `local.LocalLauncher` and
`in_process.InProcessLauncher`. `choice.py` picks one for a run.
"""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from spark_tf_runner._launch.size_policy import Plan
from spark_tf_runner._protocol import Message, net
from spark_tf_runner._protocol.events import Event
from spark_tf_runner._protocol.failure import Failure
from spark_tf_runner._protocol.spec import Spec, UserCode
from spark_tf_runner._shipping import pickling

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class Job:
    """The ranks of one attempt, once they are launched. All is final when `ended` is set.

    Attributes:
        returned: What the supervisors returned.
        failure: What went wrong with the job as a whole, such as a lost executor.
        value: What the function returned, if it ran in the caller's process.
        exception: What it raised there.
    """

    def __init__(self) -> None:
        self.ended = threading.Event()
        self.returned: list[Message] = []
        self.failure: Failure | None = None
        self.value: object = None
        self.exception: Exception | None = None

    def is_granted(self) -> bool:
        """Whether the wait for slots is over."""
        return True

    def is_running(self) -> bool:
        """Whether supervisors may be running."""
        return True

    def cancel(self) -> None:
        """End the job by force. Does nothing to one that has ended."""


class Reporter(Protocol):
    """How a rank that runs in the caller's own thread reports, since it has no live channel."""

    def event(self, rank: int, event: Event) -> None: ...

    def keep_output(self, rank: int, stream: str, texts: list[str]) -> None: ...

    def clear_progress(self) -> None: ...


class Launcher(abc.ABC):
    """Launches the attempts of one run. The driver calls the methods in the order they stand.

    Attributes:
        where: Words for the log, as in "Running 2 processes on CPUs, on Spark".
        application: What tells this Spark application from the caller's earlier ones.
        may_wait_for_slots: Whether slots have to be granted before ranks can start.
        bind_host: Where the driver listens for the live channel; None if there is to be none.
        live_host: The name by which the supervisors reach that address.
        encrypts: Whether the platform is set to encrypt its own traffic.
        result_limit: The most bytes of a result that a job can return.
    """

    where = "on this machine"
    application = "local"
    may_wait_for_slots = False
    bind_host: str | None = net.LOOPBACK
    live_host = net.LOOPBACK
    encrypts = False
    result_limit = 1 << 62

    def __init__(self, plan: Plan, dataframes: Mapping[str, DataFrame]) -> None:
        self.plan = plan
        self.dataframes = dataframes
        self._cleanup = contextlib.ExitStack()

    def pack(self, function: Callable[..., object], kwargs: Mapping[str, object]) -> UserCode:
        """The call, in the form that `start` takes."""
        return pickling.pack(function, kwargs)

    def prepare(self, warn: Callable[[str], None]) -> None:  # noqa: B027
        """Called once, before the first attempt. Raises ConfigError if no attempt could work."""

    def describe_tasks(self) -> str:
        """How the ranks are launched, in words for the report of `check`."""
        return "processes on this machine"

    def wait_for_slots(self, deadline: float | None, cancel: threading.Event) -> bool:
        """False if the run's own deadline came first. In an elastic run it may change `plan`."""
        return True

    def fetch_rows(
        self, deadline: float | None, cancel: threading.Event, reporter: Reporter
    ) -> bool:
        """Get the DataFrames' rows, unless Spark brings them. False if the deadline came first."""
        return True

    @abc.abstractmethod
    def start(self, spec: Spec, code: UserCode, reporter: Reporter) -> Job:
        """Launch one attempt."""

    def has_waited_too_long(self, *, is_granted: bool) -> bool:
        """Whether a started job should be given up because its slots have not come."""
        return False

    def has_shrunk(self) -> bool:
        """Whether a started job of an elastic run waits for slots that are not going to come."""
        return False

    def can_grow(self) -> bool:
        """Whether an elastic run could get more slots than its attempt has. It is asked often."""
        return False

    def expects_a_loss(self) -> bool:
        """Whether Spark has begun to take an executor away since the last call."""
        return False

    def why_no_slots(self) -> str:
        """The message for a job that has waited too long."""
        return "No slots were granted."

    def close(self) -> None:
        self._cleanup.close()
