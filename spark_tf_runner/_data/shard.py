"""`Shard`, the form in which the user's function gets a worker's part of a DataFrame.

Importing the package imports this module, so NumPy, pyarrow and TensorFlow are imported on use.
"""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from spark_tf_runner._base.options import whole_number
from spark_tf_runner._input.rows import draw_seed, shard_reads
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    import tensorflow as tf

    from spark_tf_runner._data.held_rows import HeldRows
    from spark_tf_runner._data.layout import Layout

Columns = str | Sequence[str] | Mapping[str, str | Sequence[str]]


class Shard:
    """One worker's rows of a DataFrame that was passed to `run`. They lie on its local disk.

    Attributes:
        num_rows: The number of rows that this worker has.
        total_rows: The number of rows that all workers have together.
    """

    def __init__(self, held: HeldRows, layout: Layout, *, travels: bool = False) -> None:
        """Only the runner and `from_pandas` make shards."""
        self._held, self._layout, self._travels = held, layout, travels
        self._seeds_drawn = itertools.count()
        self.num_rows: int = held.counts(layout)[held.rank]
        self.total_rows: int = sum(held.counts(layout))

    @classmethod
    def from_pandas(cls, frame: pd.DataFrame | pa.Table) -> Shard:
        """Return a shard that has all the rows of a pandas frame or an Arrow table.

        It needs no Spark. Call your function with it, or pass it to `run` as you would a DataFrame.
        """
        from spark_tf_runner._data import held_tables

        held = held_tables.hold_all(frame)
        return cls(held, held.layout, travels=True)

    def __repr__(self) -> str:
        return f"<Shard of {self._held.name}: {self.num_rows:,} of {self.total_rows:,} rows>"

    def __reduce__(self) -> tuple[Callable[..., Shard], tuple[pa.Table]]:
        if not self._travels:
            raise TypeError("a Shard ends with its worker; use its to_arrow() or to_pandas()")
        return Shard.from_pandas, (self.to_arrow(),)

    def split(self, fraction: float, seed: int = 0) -> tuple[Shard, Shard]:
        """Return a shard with this fraction of the rows, drawn at random, and one with the others.

        Which rows go where depends on the seed and the DataFrame's order, and not on the workers.
        """
        from spark_tf_runner._data.layout import Sample

        if not (isinstance(fraction, numbers.Real) and 0 < fraction < 1):
            raise ConfigError(f"fraction must lie between 0 and 1; got {fraction!r}.")
        if round(fraction * self.total_rows) in (0, self.total_rows):
            raise ConfigError(
                f"A fraction of {fraction:g} of {self.total_rows:,} rows leaves one part empty. "
                "Give more rows, or a fraction nearer to 0.5."
            )
        first, second = self._layout.divided(Sample(fraction, whole_number("seed", seed, 0)))
        held, travels = self._held, self._travels
        return Shard(held, first, travels=travels), Shard(held, second, travels=travels)

    def to_arrow(self) -> pa.Table:
        """Return this worker's rows as a `pyarrow.Table`. Unless split, it is mapped from disk."""
        import pyarrow as pa

        held, batches, start = self._held, [], 0
        if self._layout.ranks > 1:
            shard_reads.most_rows = max(shard_reads.most_rows, *held.counts(self._layout))
        mine = held.positions(self._layout)
        for batch in held.batches(mapped=True):
            stop = start + len(batch)
            if mine is not None:
                batch = batch.take(mine[slice(*mine.searchsorted([start, stop]))] - start)
            batches.append(batch)
            start = stop
        return pa.Table.from_batches(batches, held.schema)

    def to_pandas(self) -> pd.DataFrame:
        """Return this worker's rows as a `pandas.DataFrame`.

        ML vectors become NumPy arrays, except that sparse ones of over 4,096 places stay sparse.
        Integers and booleans that have a null on any rank get pandas's nullable types on all.
        """
        from spark_tf_runner._data.conversion import pandas_tables

        with_nulls = [int(path) for path in self._held.stats.nulls if path.isdecimal()]
        return pandas_tables.to_frame(self.to_arrow(), with_nulls)

    def to_tf(
        self,
        features: Columns,
        label: Columns | None = None,
        *,
        batch_size: int,
        sample_weight: str | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        map_row: Callable[..., object] | None = None,
        pad: bool | int = False,
        sparse: bool = False,
        fill: Mapping[str, object] | None = None,
    ) -> tf.data.Dataset:
        """Return a `tf.data.Dataset` that `fit`, `evaluate` and a custom loop take as it is.

        Args:
            features: A column gives its tensor; a list gives one matrix of floats, with the columns
                side by side; a dict maps the model's input names to either.
            label: The targets, given in the same way.
            batch_size: The global batch size. This worker's batches are its part of each.
            sample_weight: A column with one weight a row.
            shuffle: Mix the whole shard anew for each epoch.
            seed: The seed for the shuffle. None follows `keras.utils.set_random_seed`.
            map_row: Turns one row's features into the model's input, with TensorFlow's ops.
            pad: True pads lists with zeros to the longest of the global batch. A number pads or
                cuts them to that length.
            sparse: Give ML vectors among the features as a `SparseTensor`.
            fill: For any columns, the value that their nulls get.
        """
        from spark_tf_runner._data import datasets
        from spark_tf_runner._data.conversion import nulls
        from spark_tf_runner._data.conversion.features import Options

        batch_size = whole_number("batch_size", batch_size, 1)
        seed = None if seed is None else whole_number("seed", seed, 0)
        if sample_weight is not None and label is None:
            raise ConfigError("sample_weight needs a label. Name one, or leave sample_weight out.")
        filled = nulls.by_path(self._held.index, fill, all_known=True)
        others = [each for each in (label, sample_weight) if each is not None]
        maker = datasets.Maker(
            self._held, features, others, Options(map_row, pad, sparse, filled), batch_size
        )
        seed = draw_seed(next(self._seeds_drawn)) if seed is None else seed
        return maker.dataset(self._layout, seed if shuffle else None)
