"""Starting all ranks together as ordinary tasks, where Spark refuses a barrier stage.

Tasks that wait for a slot make dynamic allocation add executors, and running tasks keep them.
The tasks wait for each other in a `Meeting`. If that dismisses them, nothing has run yet, and the
stage is submitted again.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from spark_tf_runner._launch.spark.job import JobFailure, SparkJob
from spark_tf_runner._launch.tasks import task
from spark_tf_runner._launch.tasks.meeting import Meeting
from spark_tf_runner._launch.tasks.stage import Stage
from spark_tf_runner._launch.tasks.turns import Turn
from spark_tf_runner._protocol import Message, messages, ports
from spark_tf_runner._protocol.failure import Cause, Failure
from spark_tf_runner._protocol.messages import MeetingPlace, MeetingSetup
from spark_tf_runner.errors import ConfigError

_CLOSING_SECONDS = 5


@dataclass(frozen=True)
class Caller:
    """Where the caller's process is.

    Attributes:
        bind_host: The address at which it listens.
        live_host: The name by which tasks reach that.
        driver_host: The name of the host of Spark's driver.
        is_alone: Whether no other program can submit runs to the application.
    """

    bind_host: str
    live_host: str
    driver_host: str
    is_alone: bool


class Gathering:
    """Runs the ordinary stages of one run."""

    def __init__(
        self,
        stage: Stage,
        setup: MeetingSetup,
        caller: Caller,
        turn: Turn,
        why_no_slots: Callable[[], str],
    ) -> None:
        self._stage, self._setup, self._caller = stage, setup, caller
        self._turn, self._why_no_slots = turn, why_no_slots
        self._meets_on_an_executor = False

    def resize(self, size: int) -> None:
        self._setup = replace(self._setup, size=size)

    def forget_the_last_stage(self) -> None:
        self._turn.meeting, self._turn.was_dismissed = None, False

    def may_have_started(self) -> bool:
        """False while it is certain that no task of the latest stage has left the meeting."""
        meeting = self._turn.meeting
        return self._meets_on_an_executor or (meeting is not None and meeting.is_complete)

    def run(
        self, submit: Callable[[MeetingPlace], list[Message]], *, has_input: bool = False
    ) -> list[Message]:
        """Call `submit` until its tasks have met, and return what they gave then."""
        dismissals = 0
        while True:
            with self._open(self._patience(dismissals)) as place:
                returned = submit(place)
            dismissed = [each for each in returned if isinstance(each, messages.Dismissed)]
            cut_off = [each for each in returned if isinstance(each, messages.MeetingUnreachable)]
            if cut_off and not self.may_have_started():
                self._meets_on_an_executor = True
            elif dismissed:
                if has_input and not dismissals:  # Computing the input was no wait for slots.
                    self._turn.begin_waiting(dismissed[0].seconds_waited)
                dismissals += 1
                self._turn.was_dismissed = True
                if self._turn.is_out_of_time():
                    raise ConfigError(self._why_no_slots())
            else:
                return self._unless_failed(returned)

    def _unless_failed(self, returned: list[Message]) -> list[Message]:
        for each in returned:
            if isinstance(each, messages.Failed):
                raise JobFailure(each.failure, returned)
            if isinstance(each, messages.MeetingUnreachable):
                allowed = ports.describe(self._setup.ports)
                text = f"{each.problem} Allow TCP between the executors' hosts on {allowed}."
                raise JobFailure(Failure(Cause.LOST, text, collateral=True), returned)
        return returned

    def _patience(self, dismissals: int) -> float:
        """How long tasks hold their slots while no further task arrives."""
        limit = self._setup.start_timeout
        if self._caller.is_alone and not self._meets_on_an_executor:
            return limit  # `Turn` knows every run that could want these slots.
        # Two runs may each hold a part of the slots, unknown to each other. A random time lets
        # one go first. It grows, since a new submission withdraws the requests for executors.
        share = secrets.SystemRandom().uniform(0.1, 0.2) * 2.0 ** min(dismissals, 4)
        return min(max(share * limit, 2), limit)

    @contextlib.contextmanager
    def _open(self, patience: float) -> Iterator[MeetingPlace]:
        setup = replace(self._setup, token=secrets.token_hex(32), patience=patience)
        if not self._meets_on_an_executor:
            try:
                meeting = Meeting(
                    replace(setup, ip=self._caller.bind_host), self._turn.must_give_way
                )
            except OSError:  # The caller has no address at which it could listen.
                self._meets_on_an_executor = True
            else:
                self._turn.meeting = meeting
                with contextlib.closing(meeting):
                    yield MeetingPlace(self._caller.live_host, meeting.port, setup.token)
                return
        (place,) = self._unless_failed(
            self._stage.run(task.opening_a_meeting(setup, self._caller.driver_host), 1)
        )
        assert isinstance(place, MeetingPlace)
        place = replace(place, token=setup.token)
        try:
            yield place
        except Exception:
            self._close_on_executor(place)
            raise

    def _close_on_executor(self, place: MeetingPlace) -> None:
        """A meeting ends by itself when its tasks leave, but a failed job may have sent none."""
        stage, entry = self._stage, task.closing_a_meeting(place)
        job = SparkJob(stage.spark, lambda: stage.run(entry, 1), granted=True)
        job.ended.wait(_CLOSING_SECONDS)
        job.cancel()
