"""What the run's checks of itself have covered and found."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from spark_tf_runner._protocol import events
from spark_tf_runner.errors import ConfigError

_MOST_LISTED = 3


def _listed(items: dict[str, None], separator: str) -> str:
    """The first few of these texts. The dict serves as an ordered set."""
    more = len(items) - _MOST_LISTED
    return separator.join(list(items)[:_MOST_LISTED]) + (f"{separator}{more} more" * (more > 0))


class Findings:
    """Sums up the checks in a sentence. All ranks make the calls, and one reports them."""

    def __init__(self, verify: str, leads: Callable[[], bool], emit: events.Emit) -> None:
        self._verify, self._leads, self._emit = verify, leads, emit
        self._checked: dict[str, None] = {}
        self._found: dict[str, None] = {}
        self._left_out: dict[str, None] = {}
        self._causes: set[Hashable] = set()

    def checked(self, what: str) -> None:
        """Note that a check was made, whatever it found."""
        self._add(self._checked, what)

    def left_out(self, what: str) -> None:
        """Note what a check of stored state had no way to compare."""
        self._add(self._left_out, what)

    def found(self, cause: Hashable, headline: str, message: str, *, stops: bool = True) -> None:
        """Warn of a difference, unless one with this cause has been reported.

        `headline` goes into the summary. If it `stops` and `verify` is "error", it raises
        ConfigError instead.
        """
        self._add(self._found, headline)
        if stops and self._verify == "error":
            raise ConfigError(message)
        if self._leads() and cause not in self._causes:
            self._emit(events.Warned(message))
        self._causes.add(cause)

    def _add(self, items: dict[str, None], text: str) -> None:
        if text not in items:
            items[text] = None
            if self._leads():
                self._emit(events.Checked(self._summary()))

    def _summary(self) -> str:
        if not self._checked:
            return f"Found that {_listed(self._found, '; ')}."
        found = _listed(self._found, "; ") or "no difference"
        left_out = f" Could not compare {_listed(self._left_out, '; nor ')}." * bool(self._left_out)
        return f"Checked {_listed(self._checked, ', and ')}: {found}.{left_out}"
