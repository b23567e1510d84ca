"""What a training function can know about its run, and do with its peers."""

from __future__ import annotations

import atexit
import contextlib
import functools
import numbers
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, TypeVar, overload

from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import events
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["Context", "get_context"]

_Value = TypeVar("_Value")


def _discard(event: events.Event) -> None:
    """Outside a run there is no caller to tell."""


@dataclass
class Context:
    """What `get_context()` returns.

    Attributes:
        rank: This process's place in the run, from 0.
        world_size: How many processes the run has.
        role: "worker"; with parameter servers also "chief", "ps" or "evaluator".
        attempt: 0, and one more after each restart.
        storage_path: The runner's `storage_path`.
        scratch_dir: A private folder for this rank, removed when the attempt ends.
        coordinator: On a `ParameterServerRunner`'s chief, the `ClusterCoordinator`.
        data_service: There too, the tf.data service's address if it has data workers.
    """

    scratch_dir: str
    rank: int = 0
    world_size: int = 1
    role: str = "worker"
    attempt: int = 0
    storage_path: str | None = field(default=None, repr=False)  # A URL may hold a secret.
    coordinator: tf.distribute.coordinator.ClusterCoordinator | None = None
    data_service: str | None = None
    _peers: PeerGroup | None = field(default_factory=PeerGroup, repr=False)
    _emit: events.Emit = field(default=_discard, repr=False)
    _alone: Callable[[], contextlib.AbstractContextManager[object]] = field(
        default=contextlib.nullcontext, repr=False
    )
    _inputs: str | None = field(default=None, repr=False)
    _loops: Callable[[Iterable[Any], Sequence[object]], Iterator[Any]] | None = field(
        default=None, repr=False
    )

    @property
    def is_chief(self) -> bool:
        return self.rank == 0 and self.role in ("worker", "chief")

    def _gather(self, value: _Value, what: str) -> list[_Value]:
        if self._peers is None:
            raise ConfigError(
                f"{what} needs every rank to run the function, so it is only there under "
                "MirroredStrategyRunner. Exchange values through the strategy or storage_path."
            )
        return self._peers.all_gather(value, what)

    def all_gather(self, obj: _Value) -> list[_Value]:
        """Every rank's `obj`, in rank order. All ranks must call it."""
        return self._gather(obj, "all_gather")

    def barrier(self) -> None:
        """Wait until all ranks have called this."""
        self._gather(None, "barrier")

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Inside, this rank is one plain process: its models are its own, and it waits for none.

        `rank` and `world_size` stay as they are, so that they can pick this rank's work.
        """
        before = self._peers, self._loops
        self._peers, self._loops = PeerGroup(), None
        try:
            with self._alone():
                yield
        finally:
            self._peers, self._loops = before

    @contextlib.contextmanager
    def inputs(self, whose: Literal["own", "chief"]) -> Iterator[None]:
        """Say what the inputs of `fit`, `evaluate` and `adapt` are inside, if the ranks' differ.

        Args:
            whose: With "own", each rank passes its own part of the rows, and all parts count.
                With "chief", rank 0's input counts and the others' is ignored.
        """
        if whose not in ("own", "chief"):
            raise ConfigError(f"inputs() takes 'own' or 'chief'; got {whose!r}.")
        before, self._inputs = self._inputs, whose
        try:
            yield
        finally:
            self._inputs = before

    @overload
    def resumable(
        self, items: Iterable[_Value], *keep: object, numbered: Literal[False] = False
    ) -> Iterator[_Value]: ...

    @overload
    def resumable(
        self, items: Iterable[_Value], *keep: object, numbered: Literal[True]
    ) -> Iterator[tuple[int, _Value]]: ...

    def resumable(
        self, items: Iterable[object], *keep: object, numbered: bool = False
    ) -> Iterator[object]:
        """Go through `items` in a loop that a restarted or named run takes up where it was.

        Args:
            items: Such as `range(epochs)`. All ranks must go through equally many.
            keep: All that the loop changes: models, optimizers, metrics, variables, random
                generators, and dicts or lists of plain data. A loop inside it needs none.
            numbered: Give pairs, as `enumerate` does. That would count from 0 after a restart.
        """
        pairs = enumerate(items) if self._loops is None else self._loops(items, keep)
        return pairs if numbered else (item for _, item in pairs)

    def report(self, **metrics: SupportsFloat) -> None:
        """Send numbers to the caller, who sees them live and finds them in `last_run.history`."""
        values: dict[str, float] = {}
        for name, value in metrics.items():
            try:
                if isinstance(value, str | bytes):
                    raise TypeError
                values[name] = int(value) if isinstance(value, numbers.Integral) else float(value)
            except (TypeError, ValueError):
                raise ConfigError(
                    f"report() takes single numbers, but {name} is a {type(value).__name__}. "
                    "Print other things, or return them from the function."
                ) from None
        self._emit(events.Reported(values))


_current: Context | None = None


@functools.cache
def _world_of_one() -> Context:
    scratch = tempfile.mkdtemp(prefix="spark-tf-runner-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return Context(scratch)


def get_context() -> Context:
    """This worker's context. Outside a run it is a world of one."""
    return _current or _world_of_one()


@contextlib.contextmanager
def _entered(context: Context) -> Iterator[None]:
    global _current
    before, _current = _current, context
    try:
        yield
    finally:
        _current = before
