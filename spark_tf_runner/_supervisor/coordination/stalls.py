"""Noticing that no worker makes progress, for `stall_timeout` and for the warning without it."""

from __future__ import annotations

from spark_tf_runner._protocol.failure import Cause, Failure
from spark_tf_runner._protocol.messages import ShowStack, Stop
from spark_tf_runner._protocol.spec import Spec
from spark_tf_runner._supervisor.coordination import liveness


class StallWatch:
    """The coordinator tells it of all progress, and of the time that passes once all ranks run."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.note_progress()

    def note_progress(self) -> None:
        self._quiet_seconds, self._has_warned = 0.0, False

    def note_time(self, seconds: float) -> Stop | ShowStack | None:
        """What the ranks should be told, if anything."""
        self._quiet_seconds += seconds
        limit = self._spec.stall_timeout
        # News of progress takes up to two beats to get here.
        if limit is not None and self._quiet_seconds > limit + 2 * liveness.BEAT_SECONDS:
            text = (
                f"No worker made a step, printed or reported for {limit:g} s (stall_timeout). "
                "Look below for a rank that sleeps or skips a collective, or raise stall_timeout."
            )
            return Stop(Failure(Cause.TIMEOUT, text))
        if self._quiet_seconds > self._spec.quiet_warning and not self._has_warned:
            self._has_warned = True
            return ShowStack()
        return None
