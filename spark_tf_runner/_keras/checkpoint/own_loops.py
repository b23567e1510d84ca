"""`get_context().resumable`: loops of the user's own that go on where they were."""

from __future__ import annotations

import contextlib
import copy
import gc
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tensorflow as tf

from spark_tf_runner._input.pipelines import origins, replay
from spark_tf_runner._input.rows import ROWS_ATTRIBUTE
from spark_tf_runner._keras.checkpoint import kept_things, pace, variable_state
from spark_tf_runner._keras.checkpoint.callback_state import fill
from spark_tf_runner._keras.checkpoint.comparison import Comparison, StartsOver
from spark_tf_runner._keras.checkpoint.identity import (
    facts,
    input_facts,
    loop_facts,
    references,
    row_sums,
)
from spark_tf_runner._keras.checkpoint.python_state import PythonState, Values
from spark_tf_runner._keras.checkpoint.state_file import StateFile
from spark_tf_runner._keras.keras_types import Variable
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import events
from spark_tf_runner._storage import snapshot
from spark_tf_runner.errors import ConfigError

_Item = TypeVar("_Item")
_WHAT = "resumable()"
_OF_FORMAT_2 = "a loop's start values or its code, as the state has format 2"
_COUNTED = (
    "resumable() cannot go on, because enumerate() around it counts from 0 again. Pass "
    "numbered=True instead, and run again."
)
_ITERATOR = (
    "resumable() cannot go on, because an inner loop got an iterator, whose earlier passes cannot "
    "be made again. Pass the dataset itself, with numbered=True in the place of enumerate."
)


@dataclass
class _Level:
    """One loop that is under way.

    Attributes:
        key: Which loop it is: for each enclosing loop, how many had begun in that loop's item.
        python: The state of the generators before it read its first item.
        python_at_item: The same as the current item began, in a loop that has inner ones.
        done: The items that are finished.
        inner: How many loops have begun within the current item.
    """

    key: tuple[int, ...]
    python: Values
    done: int = 0
    inner: int = 0
    python_at_item: Values = field(default_factory=dict)


@dataclass
class _Source:
    """The shuffles that a loop reads through, and what it has read of them.

    Attributes:
        lengths: How many items each earlier pass took, or -1 for all.
        is_renewed: Whether the loop has had other shuffles before, and so gets new ones each time.
    """

    stages: list[tf.data.Dataset]
    lengths: list[int] = field(default_factory=list)
    is_renewed: bool = False

    def seeds(self) -> list[int]:
        return [int(seed) for each in self.stages for seed in (each._seed, each._seed2)]


def _is_counted_from_outside() -> bool:
    """Whether `enumerate` goes through one of the loops that `Context.resumable` has returned."""
    counted = (each.__reduce__()[1][0] for each in gc.get_objects() if type(each) is enumerate)
    return any(getattr(x, "__qualname__", "").startswith("Context.resumable") for x in counted)


class _Nest:
    """An outermost loop with all the loops in it. They share one file."""

    def __init__(
        self, worker: WorkerState, items: object, keep: Sequence[object], caller: loop_facts.Caller
    ) -> None:
        self._worker, self._peers = worker, worker.peers or PeerGroup()
        self.keep = list(keep)
        self._file = StateFile(worker, f"loop-{worker.next_number('loop')}", self._peers, _WHAT)
        self._pace = pace.Pace(worker.saving, self._peers, _WHAT)
        self._python = PythonState(worker)
        self._python.add_generators(references.find({"keep": self.keep}))
        self._plain = [at for at, each in enumerate(keep) if kept_things.is_plain(each)]
        for at, each in enumerate(keep):
            if not hasattr(each, "call"):  # A layer's numbers are fixed once its step is traced.
                self._python.add_numbers_of(f"keep.{at}", each)
        self._total: int | None = None
        self._levels: list[_Level] = []
        self._sources: dict[tuple[int, ...], _Source] = {}
        self._data = row_sums.of_data(None, self._peers, _WHAT)
        self._facts: list[facts.Fact] = []
        if self._peers.rank == 0:
            self._facts += loop_facts.of_kept(keep, list(self._variables().values()))
            self._facts += loop_facts.of_steps(caller.named) + caller.body
            self._facts += loop_facts.of_inputs(items, caller.named)
        self._stored_facts = snapshot.to_text(list(map(tuple, self._facts)))
        self._varies_in_order: dict[tuple[int, ...], bool] = {}
        self._saved = self._file.load()
        if self._saved is not None:
            try:
                self._compare(self._saved)
            except StartsOver:
                self._saved = None
        saved = self._saved
        # The passes of earlier processes that each loop's source has yet to catch up on.
        self._owed: dict[tuple[int, ...], tuple[list[int], list[int]]] = (
            dict(saved["passes"]) if saved else {}
        )
        if saved is not None:
            self._mine = saved["ranks"][min(self._peers.rank, len(saved["ranks"]) - 1)]
            if worker.leads():
                where = ", then ".join(f"item {done + 1}" for _, done in saved["levels"])
                worker.emit(events.Resumed(f"{where} of a loop" if where else "the end of a loop"))

    def _compare(self, saved: dict[str, Any]) -> None:
        self._comparison = comparison = Comparison(
            self._worker, self._file, saved, self._peers, _WHAT
        )
        comparison.of_rows(saved["data"], self._data)
        before = saved.get("facts") if self._peers.rank == 0 else None
        comparison.differs(
            facts.difference(snapshot.from_text(before), self._facts) if before else ""
        )
        if "facts" not in saved:
            comparison.leaves_out(_OF_FORMAT_2)
        comparison.is_in_use = True

    def _note_order(self, key: tuple[int, ...], items: Iterable[object]) -> None:
        if key not in self._varies_in_order:
            varies = input_facts.of_stream(items, "").varies_in_order
            self._varies_in_order[key] = any(self._peers.all_gather(varies, _WHAT))

    def outermost(self, items: Iterable[_Item]) -> Iterator[tuple[int, _Item]]:
        self._total = total = len(items) if isinstance(items, Sequence) else None
        if (saved := self._saved) is not None:
            done = saved["levels"][0][1] + (len(saved["levels"]) > 1) if saved["levels"] else 0
            if (saved["finished"] and saved["total"] != total) or done > (total or done):
                was = saved["total"]
                self._comparison.differs(f"the loop had {was} items, and now has {total}")
        with pace.saving_before_termination(self._worker.saving):
            try:
                yield from self.loop(items)
                self._save(finished=True)
            finally:
                self._file.wait()

    def loop(self, items: Iterable[_Item]) -> Iterator[tuple[int, _Item]]:
        key: tuple[int, ...] = ()
        if self._levels:
            outer = self._levels[-1]
            key, outer.inner = (*outer.key, outer.inner), outer.inner + 1
        self._note_order(key, items)
        depth, source = len(self._levels), self._source(key, items)
        target = self._saved["levels"][depth : depth + 1] if self._saved else []
        if self._saved is not None and (not target or key < target[0][0]):
            self._restore(is_last=not self._saved["levels"])  # It had ended before the save.
            return
        if target:
            self._restore(is_last=False)
            self._python.write(self._mine["python_at_loops"][depth][0])
        level = _Level(key, self._python.read(), target[0][1] if target else 0)
        stream = iter(items)
        for _ in itertools.islice(stream, level.done):
            self._worker.activity.beat()
        if self._saved is not None and depth + 1 == len(self._saved["levels"]):
            self._python.write(self._mine["python"], unless_changed_since=level.python)
            if level.done and _is_counted_from_outside():
                raise ConfigError(_COUNTED)
            self._saved = None
        elif self._saved is not None:  # The code before the inner loop may make its dataset.
            self._python.write(self._mine["python_at_loops"][depth][1], level.python)
        self._levels.append(level)
        taken, had_loops = level.done, 1
        try:
            for item in stream:
                taken += 1
                self._worker.saving.has_trained |= self._saved is None
                if had_loops:
                    level.python_at_item = self._python.read()
                yield taken - 1, item
                had_loops, level.inner, level.done = level.inner, 0, taken
                if self._saved is not None:
                    self._comparison.does_not_fit("its loops are not nested as they were")
                if had_loops and not depth:
                    self._save()
                    self._pace.note_save()
                else:
                    self._pace.before_step(self._save, self._file.wait)
            taken = -1
        finally:
            del self._levels[depth:]
            source.lengths.append(taken)

    def _source(self, key: tuple[int, ...], items: Iterable[object]) -> _Source:
        """A seeded shuffle gives the order of a pass only after all the passes before it."""
        dataset = getattr(items, origins.SOURCE_ATTRIBUTE, items)
        # The order of a shard is among the Python state.
        is_stream = isinstance(dataset, tf.data.Dataset) and not hasattr(dataset, ROWS_ATTRIBUTE)
        source, known = (
            _Source(replay.random_stages(dataset) if is_stream else []),
            self._sources.get(key),
        )
        if known is not None and list(map(id, known.stages)) == list(map(id, source.stages)):
            return known
        self._sources[key], source.is_renewed = source, known is not None
        seeds, lengths = self._owed.pop(key, ([], []))
        if lengths and isinstance(items, Iterator) and not isinstance(items, Generator):
            raise ConfigError(_ITERATOR)
        if is_stream and seeds == source.seeds():
            source.lengths, before = lengths, self._python.read()
            needed = replay.needed_by(dataset, continues=False)
            for length in lengths if needed else ():
                count = 1 if needed is replay.Replay.OPEN else None if length < 0 else length
                for _ in itertools.islice(items, count):
                    self._worker.activity.beat()
            self._python.write(before)
        return source

    def _variables(self) -> dict[str, Variable]:
        named = {
            f"{at}.{number}": each
            for at, thing in enumerate(self.keep)
            if at not in self._plain
            for number, each in enumerate(kept_things.variables_of(thing))
        }
        first = {id(each): name for name, each in reversed(named.items())}
        return {name: each for name, each in named.items() if first[id(each)] == name}

    def _restore(self, *, is_last: bool) -> None:
        saved = self._saved
        assert saved is not None
        known = self._variables()
        for at, targets in saved["optimizers"].items():
            optimizer: Any = self.keep[at] if at < len(self.keep) else None
            if targets and set(targets) <= set(known) and not getattr(optimizer, "built", True):
                optimizer.build([known[name] for name in targets])
        fits = not variable_state.write(self._variables(), saved["variables"])
        for at, value in self._mine["plain"].items():
            fits = fits and at < len(self.keep) and fill(self.keep[at], copy.deepcopy(value))
        self._comparison.does_not_fit("" if fits else "what it keeps differs from what was saved")
        self._python.write(self._mine["python"])
        if is_last:
            self._saved = None

    def _save(self, *, finished: bool = False) -> None:
        if any(x.done and self._varies_in_order[x.key] for x in self._levels):
            return  # The rest of that pass would have some rows that it has had already.
        named, peers = self._variables(), self._peers
        plain = {at: kept_things.plain_copy(self.keep[at]) for at in self._plain}
        if not snapshot.is_storable(plain):
            raise ConfigError(
                "A dict or list that resumable() keeps now holds an object that cannot be stored. "
                "Put only numbers, text, arrays and tensors in it."
            )
        at_loops = [(level.python, level.python_at_item) for level in self._levels]
        mine = {"plain": plain, "python": self._python.read(), "python_at_loops": at_loops}
        if (ranks := peers.gather(mine, _WHAT)) is None:
            return
        names = {id(each): name for name, each in named.items()}
        optimizers = {
            at: [names.get(id(each), "") for each in getattr(thing, "_trainable_variables", ())]
            for at, thing in enumerate(self.keep)
            if kept_things.is_optimizer(thing)
        }
        self._file.save(
            {  # The keys here and in `mine` are a stored format.
                "finished": finished,
                "total": self._total,
                "levels": [(level.key, level.done) for level in self._levels],
                "passes": {
                    **self._owed,
                    **{
                        key: (each.seeds(), [] if each.is_renewed else list(each.lengths))
                        for key, each in self._sources.items()
                        if key
                    },
                },
                "variables": variable_state.read(named),
                "optimizers": optimizers,
                "data": self._data,
                "facts": self._stored_facts,
                "ranks": ranks,
            }
        )


class OwnLoops:
    """The resumable loops of one worker."""

    def __init__(self, worker: WorkerState) -> None:
        self._worker = worker
        self._nest: _Nest | None = None

    def __call__(
        self, items: Iterable[_Item], keep: Sequence[object]
    ) -> Iterator[tuple[int, _Item]]:
        for each in keep:
            kept_things.check(each)
        if self._nest is None:
            if not keep:
                raise ConfigError(
                    "resumable() was given nothing to keep, so a restart would skip work that is "
                    "lost. Pass what the loop changes, as in resumable(range(9), model, optimizer)."
                )
            return self._outermost(items, keep, loop_facts.read_the_caller())
        if any(all(each is not known for known in self._nest.keep) for each in keep):
            raise ConfigError("Pass all that is to be kept to the outermost resumable().")
        return self._nest.loop(items)

    def _outermost(
        self, items: Iterable[_Item], keep: Sequence[object], caller: loop_facts.Caller
    ) -> Iterator[tuple[int, _Item]]:
        with contextlib.ExitStack() as stack:
            self._nest = _Nest(self._worker, items, keep, caller)
            stack.callback(setattr, self, "_nest", None)
            yield from self._nest.outermost(items)
