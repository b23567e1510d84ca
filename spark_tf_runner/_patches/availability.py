"""Telling whether the installed libraries have all that a feature needs, and reporting if not."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from spark_tf_runner._base.log import log
from spark_tf_runner._patches import registry
from spark_tf_runner._patches.entries import Entry, Feature, Missing
from spark_tf_runner.errors import ConfigError


@dataclass(eq=False)
class _Listener:
    warn: Callable[[str], None]
    told: dict[Feature, Missing] = field(default_factory=dict)


# The last one gets the warnings. It serves all threads, since replicas run in their own.
_listeners = [_Listener(log.warning)]


def entries() -> dict[str, Entry]:
    """Return the whole registry, by name."""
    return {name: each for name, each in vars(registry).items() if isinstance(each, Entry)}


@functools.cache
def _entries_of(feature: Feature) -> list[Entry]:
    return [each for each in entries().values() if each.feature is feature]


def first_missing(feature: Feature, keras: str | None = None) -> Missing | None:
    """Return a target that the feature lacks. Of the two Keras packages only `keras` counts."""
    needed = (each.for_keras(keras) for each in _entries_of(feature))
    return next((missing for entry in needed for missing in entry.resolve()[1]), None)


def require(feature: Feature, keras: str | None = None) -> None:
    """Raise ConfigError unless the feature has all its targets. Call it where it is used."""
    if missing := first_missing(feature, keras):
        raise ConfigError(str(missing))


def has_or_warns(feature: Feature, keras: str | None = None) -> bool:
    """Return whether the feature has all its targets, for a caller that can do without it."""
    if missing := first_missing(feature, keras):
        warn_once(missing)
    return missing is None


def optional(entry: Entry) -> Any:
    """Return the value of the entry's only target, or None with a warning if it is missing."""
    places, missing = entry.resolve()
    if missing:
        warn_once(missing[0])
        return None
    return getattr(places[0].owner, places[0].name)


def warn_once(missing: Missing) -> None:
    """Warn that a feature is lost, unless that has been said already."""
    listener = _listeners[-1]
    if listener.told.setdefault(missing.feature, missing) is missing:
        listener.warn(str(missing))


@contextlib.contextmanager
def warnings_to(warn: Callable[[str], None]) -> Iterator[None]:
    """Inside, the warnings of all threads go to `warn`, and not to this process's log."""
    listener = _Listener(warn)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
