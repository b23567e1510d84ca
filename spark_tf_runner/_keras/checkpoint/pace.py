"""Agreeing between the ranks on when to save: after `save_every`, on request, and on SIGTERM."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from spark_tf_runner._base.saving import Saving
from spark_tf_runner._peers.group import PeerGroup

_ASKING_SECONDS = 0.25  # About this often, the ranks ask each other whether to save.
_TERMINATION_SECONDS = 25  # Kubernetes allows 30 between SIGTERM and SIGKILL.


class Pace:
    """All ranks must make the same calls. Most steps cost only a count."""

    def __init__(self, saving: Saving, peers: PeerGroup, what: str) -> None:
        self._saving, self._peers, self._what = saving, peers, what
        self._saved_at = self._asked_at = time.monotonic()
        self._steps = self._steps_left = 1

    def note_save(self) -> None:
        self._saved_at = time.monotonic()

    def before_step(self, save: Callable[[], None], wait: Callable[[], None]) -> None:
        """Call `save` if it is time. `wait` returns when that state is written."""
        self._steps_left -= 1
        if self._steps_left:
            return
        now, saving = time.monotonic(), self._saving
        fitting = self._steps * min(_ASKING_SECONDS, saving.every) / max(now - self._asked_at, 1e-9)
        is_due = saving.is_asked.is_set() or now >= self._saved_at + saving.every
        mine = (is_due, saving.is_terminated, max(1, min(int(fitting), 2 * self._steps)))
        due, terminated, steps = zip(*self._peers.all_gather(mine, self._what), strict=True)
        self._steps = self._steps_left = steps[0]
        if any(due) or any(terminated):
            saving.is_asked.clear()
            save()
            self.note_save()
        if any(terminated):
            wait()
            self._peers.all_gather(None, self._what)
            if saving.is_terminated:
                _end_by_sigterm()
        self._asked_at = time.monotonic()


def _end_by_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def saving_before_termination(saving: Saving) -> Iterator[None]:
    """Put SIGTERM off until the next save, unless the user's code handles that signal itself."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    pid = os.getpid()

    def put_off(number: int, frame: object) -> None:
        if saving.is_terminated or os.getpid() != pid:  # A forked child has nothing to save.
            _end_by_sigterm()
        saving.is_terminated = True
        again = threading.Timer(_TERMINATION_SECONDS, os.kill, (pid, signal.SIGTERM))
        again.daemon = True
        again.start()

    signal.signal(signal.SIGTERM, put_off)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():  # Any thread may close a loop.
            if signal.getsignal(signal.SIGTERM) is put_off:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if saving.is_terminated:
                _end_by_sigterm()
