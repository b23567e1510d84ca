"""What a worker knows about keeping resume state, and the requests to save that reach it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field


class NewAttemptNeeded(BaseException):
    """A state turned out not to fit when it was partly in use, and has been set aside.

    It is no `Exception`, so that it passes the handlers in the user's function.
    """


@dataclass
class Saving:
    """Any thread may set the requests.

    Attributes:
        every: The option `save_every`.
        claim: The token by which this run's driver holds the run's name.
        is_named: Whether the user chose the name.
        is_elastic: Whether the driver may grow the run at a save, and so must hear of each.
        is_asked: Whether the driver wants a save at once.
        is_terminated: Whether this process has got SIGTERM.
        has_trained: Whether this run, in any attempt so far, has trained with a state.
        note_writing: It is called with True when a write begins, and with False when it is over.
    """

    every: float = 300
    claim: str = ""
    is_named: bool = False
    is_elastic: bool = False
    is_asked: threading.Event = field(default_factory=threading.Event)
    is_terminated: bool = False
    has_trained: bool = False
    note_writing: Callable[[bool], None] = field(default=lambda is_writing: None)
