"""Presenting a shard's rows as a `tf.data.Dataset`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from spark_tf_runner import context
from spark_tf_runner._base.array_types import Array
from spark_tf_runner._base.slicing import rows_of
from spark_tf_runner._data import chaining, cutting
from spark_tf_runner._data.conversion import features, finishing, tensors
from spark_tf_runner._data.conversion.features import Options
from spark_tf_runner._data.conversion.finishing import Finisher
from spark_tf_runner._data.conversion.row_mapping import Tensors
from spark_tf_runner._data.conversion.values import Values
from spark_tf_runner._data.fit_arguments import SPLIT_ATTRIBUTE
from spark_tf_runner._data.held_rows import HeldRows, Reading
from spark_tf_runner._data.layout import Head, Layout
from spark_tf_runner._data.passes import Passes
from spark_tf_runner._input.rows import ROWS_ATTRIBUTE, Division, Positions, Rows, shard_reads
from spark_tf_runner.errors import ConfigError

# A rank that holds this many rows of a shuffled batch on average holds none once in 10**13 times.
_SURELY_SOME = 30


class Maker:
    """Makes datasets of the same columns, from any rows of one DataFrame."""

    def __init__(
        self,
        held: HeldRows,
        wanted: object,
        others: Sequence[object],
        options: Options,
        batch_size: int,
    ) -> None:
        """`wanted` names the features, and `others` the label and the weights."""
        self._held, self._batch_size, self._float_type = held, batch_size, finishing.float_type()
        for_others = Options(fill=options.fill)
        selections = [
            features.select(held.index, wanted, options),
            *(features.select(held.index, each, for_others) for each in others),
        ]
        self._tensors = tuple(tf.nest.flatten(selections))
        converters = tf.nest.map_structure(
            lambda each: tensors.Converter(each, held.stats, self._float_type), selections
        )
        for each in tf.nest.flatten(converters):
            each.require_spread(held.stats)
        self._options, self._finisher = options, Finisher(converters, options)

    def dataset(self, layout: Layout, seed: int | None) -> tf.data.Dataset:
        """Return the batches of these rows. With a seed they are shuffled."""
        reading = Reading(layout, self._tensors, self._float_type)
        passes = Passes(self._held, reading, self._batch_size, seed)
        passes.options = {"map_row": self._options.map_row, "pad": self._options.pad}
        dataset = _for_this_run(passes, self._finisher)
        setattr(dataset, SPLIT_ATTRIBUTE, functools.partial(self._split, layout, seed))
        return dataset

    def _split(self, layout: Layout, seed: int | None, fraction: float) -> list[tf.data.Dataset]:
        """As Keras does with arrays, hold out the last rows before any shuffling."""
        total = sum(self._held.counts(layout))
        if not 0 < (kept := math.floor(total * (1.0 - fraction))) < total:
            raise ConfigError(
                f"validation_split={fraction!r} of {total:,} rows leaves one part empty. "
                "Give more rows, or a fraction nearer to 0.5."
            )
        train, held_out = layout.divided(Head(kept))
        return [self.dataset(train, seed), self.dataset(held_out, None)]


def _for_this_run(passes: Passes, finisher: Finisher) -> tf.data.Dataset:
    finisher.describe_row = passes.describe
    passes.explain_bad_row = finisher.explain_latest
    finisher.learn_ranks(passes.example)
    peers = context.get_context()._peers
    if context.get_context().coordinator is not None:
        return _in_memory(passes, finisher)
    if len(passes.counts) > 1:
        dataset = _divided(passes, finisher)
    else:
        dataset = _streamed(passes.own, len(passes), finisher)
        if peers is not None and peers.size > 1:  # It is from pandas, and may hold any rows.
            return dataset
        dataset = cutting.without_auto_sharding(dataset)
    setattr(dataset, ROWS_ATTRIBUTE, _rows(passes, finisher))
    return dataset


def _rows(passes: Passes, finisher: Finisher) -> Rows:
    """With these, `fit` reads the rows without going through `tf.data`."""

    def take(positions: Positions) -> Tensors:
        mine = range(passes.counts[passes.held.rank])
        return finisher(passes.take(mine[positions] if isinstance(positions, slice) else positions))

    def next_pass() -> Callable[[slice], Tensors]:
        read = passes.next_pass()
        return lambda span: finisher(read(span))

    return Rows(
        passes.counts,
        passes.batch_size,
        take,
        next_pass,
        passes,
        passes.shares,
        finisher.pads_to_longest,
        trades=passes.seed is not None,
        owners=passes.owners,
    )


def _streamed(
    one_pass: Callable[[], Iterator[Sequence[Values]]], steps: int, finisher: Finisher
) -> tf.data.Dataset:
    arrays = tf.data.Dataset.from_generator(
        lambda: map(finisher.components, one_pass()), output_signature=finisher.specs
    )
    counted = arrays.apply(tf.data.experimental.assert_cardinality(steps))
    return counted.map(tf.autograph.experimental.do_not_convert(finisher.from_components))


def _tagged(passes: Passes, finisher: Finisher) -> tf.data.Dataset:
    """Return pairs of a whole batch and the rank that holds each of its rows."""
    pairs = tf.data.Dataset.from_generator(
        lambda: ((finisher.components(x), tags) for x, tags in passes.whole_with_holders()),
        output_signature=(finisher.specs, tf.TensorSpec([None], tf.int64)),
    )
    finish = tf.autograph.experimental.do_not_convert(
        lambda arrays, tags: (finisher.from_components(*arrays), tags)
    )
    return pairs.apply(tf.data.experimental.assert_cardinality(len(passes))).map(finish)


def _own_parts(passes: Passes, finisher: Finisher, *, with_owners: bool) -> tf.data.Dataset:
    """Return this rank's part of each batch. All ranks get as many, so a part may be empty.

    `map_row` needs a row to work on. So an empty part is made from the example, and then emptied.
    """
    example = functools.cache(lambda: finisher.components(passes.example()))

    def one_pass() -> Iterator[tuple[bool, tuple[Array, ...], Array]]:
        shard_reads.most_rows = max(shard_reads.most_rows, *passes.counts)
        owners: Iterator[Array] | None = None if with_owners else iter(())
        for part in passes.own():
            owners = owners or passes.owners()  # Only now has the pass begun.
            shard_reads.batches += 1
            arrays = finisher.components(part)
            has_rows = bool(len(arrays[0]) or finisher.is_plain)
            yield has_rows, arrays if has_rows else example(), next(owners, np.zeros(0, np.int64))

    def finish(has_rows: tf.Tensor, arrays: tuple[tf.Tensor, ...], owners: tf.Tensor) -> object:
        batch = finisher.from_components(*arrays)
        if not finisher.is_plain:
            count = tf.shape(arrays[0], tf.int64)[0] * tf.cast(has_rows, tf.int64)
            batch = tf.nest.map_structure(lambda leaf: rows_of(leaf, 0, count), batch)
        return (batch, owners) if with_owners else batch

    specs = (tf.TensorSpec([], tf.bool), finisher.specs, tf.TensorSpec([None], tf.int64))
    arrays = tf.data.Dataset.from_generator(one_pass, output_signature=specs)
    counted = arrays.apply(tf.data.experimental.assert_cardinality(len(passes)))
    return counted.map(tf.autograph.experimental.do_not_convert(finish))


def _divided(passes: Passes, finisher: Finisher) -> tf.data.Dataset:
    whole = _streamed(passes.whole, len(passes), finisher)
    alignment = (passes.reading.layout, passes.batch_size, passes.seed)
    chain = chaining.Chain(
        (passes,),
        alignment,
        functools.cache(lambda: finisher(passes.example())),
        functools.cache(lambda: _tagged(passes, finisher)),
        is_shuffled=passes.seed is not None,
    )
    if finisher.pads_to_longest:  # Only the whole batch shows how far to pad.
        return chaining.cut_from(whole, chain)
    own = cutting.without_auto_sharding(_own_parts(passes, finisher, with_owners=False))
    pairs = functools.cache(lambda: _own_parts(passes, finisher, with_owners=True))
    starts_on_all = 0 not in next(passes.shares())
    if passes.seed is not None:
        expected = min(passes.counts) * min(passes.batch_size / sum(passes.counts), 1)
        starts_on_all = expected >= _SURELY_SOME
    return chaining.ShardDataset(
        Division(whole, own, True, passes.batch_size, starts_on_all, pairs), chain
    )


def _in_memory(passes: Passes, finisher: Finisher) -> tf.data.Dataset:
    """Return a dataset that holds all the rows itself, for training with parameter servers.

    A `ClusterCoordinator` sends its datasets to other processes, where no Python generator can go.
    """
    (count,) = passes.counts
    arrays = finisher.components(passes.take(np.arange(count)))
    tensors = [tf.constant(x, spec.dtype) for x, spec in zip(arrays, finisher.specs, strict=True)]
    rows = tf.data.Dataset.from_tensor_slices(finisher.assemble(*tensors))
    if passes.seed is not None:
        rows = rows.shuffle(count, passes.seed % (1 << 31))
    return rows.batch(passes.batch_size).map(finisher.finish)
