"""Readers for a stream whose first batches have been looked at, and for a rank's own stream."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from spark_tf_runner._base.slots import spread
from spark_tf_runner._input.batching import batches
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.feeding.feeds import Reader
from spark_tf_runner._input.pipelines.replay import Replay


class BegunReader:
    """A reader whose first epoch has been opened already, as `begun`."""

    def __init__(self, reader: Reader, begun: Iterator[BatchData]) -> None:
        self._reader = reader
        self._begun: Iterator[BatchData] | None = begun
        self.steps, self.rows, self.continues = reader.steps, reader.rows, reader.continues

    def epoch(self) -> Iterator[BatchData]:
        begun, self._begun = self._begun, None
        return self._reader.epoch() if begun is None else begun

    def replay(self) -> Replay:
        return Replay.READ

    def skip(self) -> Iterator[object]:
        return self.epoch()

    def rewind(self) -> None:
        if self._begun is None:
            self._reader.rewind()


class CutReader:
    """Cuts each batch of a reader into `parts` consecutive ones.

    The batches of a rank's own stream have the size that one process's would have.

    `steps` is the length of an epoch that the user asked for, in global batches. With it, an epoch
    goes on from where the last one stopped, and into the reader's next epoch.
    """

    def __init__(self, reader: Reader, parts: int, steps: int | None) -> None:
        self._reader, self._parts, self._limit = reader, parts, steps
        self.steps = steps or (reader.steps and reader.steps * parts)
        self.rows: int | None = None
        self.continues = bool(steps)
        self._begun = self._all_epochs()

    def _pieces(self) -> Iterator[BatchData]:
        for batch in map(batches.on_host, self._reader.epoch()):
            sizes = spread(batches.count(batch), self._parts)
            for piece, size in zip(batches.cut(batch, sizes), sizes, strict=True):
                yield piece if size else batches.without_rows(piece)

    def _all_epochs(self) -> Iterator[BatchData]:
        while first := list(itertools.islice(pieces := self._pieces(), 1)):
            yield from itertools.chain(first, pieces)

    def epoch(self) -> Iterator[BatchData]:
        return itertools.islice(self._begun, self._limit) if self._limit else self._pieces()

    def replay(self) -> Replay:
        return Replay.READ

    def skip(self) -> Iterator[object]:
        return self.epoch()

    def rewind(self) -> None:
        self._begun = self._all_epochs()
        self._reader.rewind()
