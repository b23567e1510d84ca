"""How a supervisor learns what all ranks have to say before they start.

Spark's `allGather` always works, but looks for its answer only once a second. So each rank also
tells the driver, which passes the texts on as soon as it has them all. The first answer counts.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from spark_tf_runner._protocol import Message, messages

_LEAVING_SECONDS = 5


class Rendezvous:
    def __init__(self, all_gather: Callable[[str], list[str]]) -> None:
        self._all_gather = all_gather
        self._answers: queue.SimpleQueue[list[str] | Exception] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def meet(self, text: str, tell_driver: Callable[[Message], None]) -> list[str]:
        """Gives the texts of all ranks, in their order."""

        def gather() -> None:
            try:
                self._answers.put(self._all_gather(text))
            except Exception as error:
                self._answers.put(error)
            tell_driver(messages.AllGatherDone())

        self._thread = threading.Thread(target=gather, daemon=True)
        self._thread.start()
        tell_driver(messages.Said(text))
        answer = self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def take_answer(self, answer: messages.Gathered) -> None:
        """Takes the driver's answer, on any thread."""
        self._answers.put(answer.texts)

    def leave(self) -> None:
        """Waits for the all-gather to return, so that the task does not end inside it."""
        if self._thread is not None:
            self._thread.join(_LEAVING_SECONDS)
