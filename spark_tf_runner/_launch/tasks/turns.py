"""The runs of this process that want slots of one application, and whose turn it is.

A run that waits for slots which another run of the same program holds is in a queue, not stuck.
Its `start_timeout` therefore counts only from the moment at which the last of the others ended.
"""

from __future__ import annotations

import threading
import time

from spark_tf_runner._launch.base import Job
from spark_tf_runner._launch.tasks.meeting import Meeting

_turns: list[Turn] = []  # In the order in which the runs began.
_LOCK = threading.Lock()


class Turn:
    """One run's place in the queue.

    Attributes:
        job: The run's latest attempt, unless it only serves and so has no end to wait for.
        meeting: Where its ordinary tasks wait for each other.
        was_dismissed: Whether the tasks of its latest stage have had to give their slots back.
    """

    def __init__(self, application: str, seconds: float) -> None:
        self._application, self._seconds = application, seconds
        self._since = time.monotonic()
        self.job: Job | None = None
        self.meeting: Meeting | None = None
        self.was_dismissed = False
        with _LOCK:
            _turns.append(self)

    def _queue(self) -> list[Turn]:
        with _LOCK:
            return [each for each in _turns if each._application == self._application]

    def _is_training(self) -> bool:
        job, meeting = self.job, self.meeting
        if job is None or job.ended.is_set():
            return False
        if meeting is not None and meeting.is_complete:
            return True
        # Two runs that both wait must not take each other for a reason to go on waiting.
        is_waiting = self.was_dismissed or (meeting is not None and meeting.is_partly_filled)
        return not is_waiting and job.is_granted()

    def begin_waiting(self, seconds_ago: float = 0) -> None:
        self._since = max(self._since, time.monotonic() - seconds_ago)

    def is_behind_another(self) -> bool:
        return any(each._is_training() for each in self._queue() if each is not self)

    def is_out_of_time(self) -> bool:
        if self.is_behind_another():
            self.begin_waiting()
        return time.monotonic() > self._since + self._seconds

    def must_give_way(self) -> bool:
        """Whether an earlier run has only some of its slots, and so may need this one's."""
        queue = self._queue()
        earlier = queue[: queue.index(self)] if self in queue else []
        return any(each.meeting is not None and each.meeting.is_partly_filled for each in earlier)

    def close(self) -> None:
        with _LOCK:
            _turns.remove(self)
        if self.job is not None:
            for each in self._queue():
                each.begin_waiting()
