"""One rank's rows of a DataFrame: converting them once, and reading them for any rank that asks."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from spark_tf_runner._data import stores
from spark_tf_runner._data.conversion import columns, values
from spark_tf_runner._data.conversion.column_stats import ColumnStats
from spark_tf_runner._data.conversion.columns import ColumnIndex
from spark_tf_runner._data.conversion.features import TensorColumns
from spark_tf_runner._data.conversion.tensors import Converter
from spark_tf_runner._data.conversion.values import Integers, Values
from spark_tf_runner._data.layout import POSITION, RANK, Layout
from spark_tf_runner._input.rows import Order
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import events
from spark_tf_runner.context import get_context


@dataclass(frozen=True)
class Reading:
    """Which tensors are wanted of which rows. It is all that another rank needs to read them."""

    layout: Layout
    tensors: tuple[TensorColumns, ...]
    float_type: str


_SEARCHED_ROWS = 256
# The seed of a shuffle, and the number of the pass over the rows.
Shuffle = tuple[int, int]


class HeldRows:
    """The shards that are split from one DataFrame share it. Any thread may call its methods.

    Attributes:
        name: The keyword that the DataFrame was passed as.
        batches: Yields the rows in their order. With `mapped=True` they take no memory.
        stats: The totals of all ranks' rows.
        layout: Where all of the DataFrame's rows are.
    """

    def __init__(
        self,
        name: str,
        schema: pa.Schema,
        batches: Callable[..., Iterator[pa.RecordBatch]],
        stats: ColumnStats,
        folder: Path | None,
        peers: PeerGroup,
    ) -> None:
        self.name, self.schema, self.batches, self.stats = name, schema, batches, stats
        self.index, self.rank = ColumnIndex(schema, name), peers.rank
        sizes = sorted((int(number), size) for number, size in stats.partitions.items())
        self.layout = Layout(tuple(sizes), peers.size)
        self._folder, self._requests, self._lock = folder, peers.requests, threading.RLock()
        self._stores: dict[tuple[TensorColumns, str], stores.Store] = {}
        self._agreed: dict[object, object] = {}
        self._proposals: Counter[object] = Counter()
        self.counts = functools.cache(Layout.counts)
        self.positions = functools.cache(self._positions)
        self._indices = functools.cache(lambda rows: stores.on_disk(folder, rows.indices()))
        self._shuffled = functools.lru_cache(4)(self._permutation)
        self._requests.answer(f"reading {name}", self._read)
        self._requests.answer(f"finding {name}", self._find)
        self._requests.answer(f"shuffling {name}", self._agreed.setdefault)

    def _positions(self, layout: Layout) -> Integers | None:
        """Return where these rows lie among all of this rank's, or None if they are all."""
        if not layout.choices:
            return None
        return stores.on_disk(self._folder, layout.positions(self.rank))

    def _permutation(self, layout: Layout, shuffle: Shuffle) -> Integers:
        generator = np.random.default_rng(shuffle)
        return stores.permutation(self._folder, sum(self.counts(layout)), generator)

    def shuffled(self, layout: Layout, shuffle: Shuffle) -> Callable[[slice], Integers]:
        """Return a function that gives the places of the rows in a stretch of this pass."""
        with self._lock:
            order, locate = self._shuffled(layout, shuffle), layout.locator()
            indices = self._indices(layout) if layout.choices else None
        return lambda span: locate(order[span] if indices is None else indices[order[span]])

    def taker(self, reading: Reading) -> Callable[[Order], list[Values]]:
        """Convert what has not been, and return a function that reads rows by their positions."""
        keys = [(each, reading.float_type) for each in reading.tensors]
        with self._lock:
            if new := [key for key in dict.fromkeys(keys) if key not in self._stores]:
                converters = [Converter(each, self.stats, kind) for each, kind in new]
                filled = stores.fill(self._folder, converters, self._batches_with_progress())
                self._stores.update(zip(new, filled, strict=True))
            mine, found = self.positions(reading.layout), [self._stores[key] for key in keys]

        def take(order: Order) -> list[Values]:
            at = np.arange(order.start, order.stop) if isinstance(order, range) else order
            return [store.take(at if mine is None else mine[at]) for store in found]

        return take

    def _batches_with_progress(self) -> Iterator[pa.RecordBatch]:
        note, done = events.row_counter(get_context()._emit, "converted", self.stats.rows), 0
        for batch in self.batches():
            yield batch
            done += len(batch)
            note(done)

    def _read(self, reading: Reading, positions: Order) -> list[Values]:
        return self.taker(reading)(positions)

    def fetch(self, rank: int, reading: Reading, positions: Order) -> Sequence[Values]:
        """Return any rank's rows, by their positions among its rows of this reading."""
        fetched: list[Values] = self._requests.ask(rank, f"reading {self.name}", reading, positions)
        return fetched

    def gather(self, reading: Reading, places: Integers) -> Sequence[Values]:
        """Return the rows at these places, from whichever ranks hold them."""
        unsplit, holders = replace(reading, layout=self.layout), places[:, RANK]
        parts = [
            self.fetch(int(rank), unsplit, places[holders == rank, POSITION])
            for rank in (np.unique(holders) if len(places) else [self.rank])
        ]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.argsort(holders, kind="stable"))
        return [values.taken(values.concatenated(x), order) for x in zip(*parts, strict=True)]

    def _find(self, reading: Reading, row: Sequence[Values]) -> tuple[int, str] | None:
        """The position of this rank's first row with these values, and what else that row holds."""
        take, start = self.taker(replace(reading, layout=self.layout)), 0
        for batch in self.batches():
            for first in range(0, len(batch), _SEARCHED_ROWS):
                count = min(_SEARCHED_ROWS, len(batch) - first)
                block = take(range(start + first, start + first + count))
                for at in range(count):
                    its = (values.sliced(each, at, at + 1) for each in block)
                    if all(map(values.is_equal, its, row)):
                        return start + first + at, columns.short_values(batch, first + at)
            start += len(batch)
        return None

    def describe(self, reading: Reading, row: Sequence[Values]) -> str:
        """Words by which the user can find a row, whichever rank holds it. This is for errors."""
        for rank in sorted(range(self.layout.ranks), key=lambda each: each != self.rank):
            if found := self._requests.ask(rank, f"finding {self.name}", reading, row):
                is_it = (np.all(each == (rank, found[0]), axis=1) for each in self.layout.places())
                number = int(np.concatenate(list(is_it)).argmax())
                return f"row {number:,} of {self.name}, counted from 0{found[1]}"
        return f"a row of {self.name}"

    def agreement(self, about: object) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
        """Return a function that takes this rank's seeds, and gives those that all ranks use.

        The ranks' nth agreements about the same thing belong together. The first to ask decides.
        """
        self._proposals[about] += 1
        key = (about, self._proposals[about])
        return functools.partial(self._requests.ask, 0, f"shuffling {self.name}", key)
