"""Reading what a preprocessing layer has counted, and putting the total of all ranks in its place.

The layers of Keras 3 and of tf-keras keep the same state under the same names.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._input.batching import batches, hashing
from spark_tf_runner._input.counting.rule import Rule
from spark_tf_runner._keras.adapting.sources import WHAT, Merge
from spark_tf_runner._peers.group import PeerGroup

_Statistics = TypeVar("_Statistics")


class _Counts(NamedTuple):
    """How often each token occurs, and for tf-idf in how many documents, of how many in all."""

    tables: list[tuple[Array, Array]]
    documents: int


class _Moments(NamedTuple):
    mean: Array
    variance: Array
    size: float


def _merged(
    mine: _Statistics,
    total: Callable[[Sequence[_Statistics]], _Statistics],
    peers: PeerGroup,
    merge: Merge,
    digest: Callable[[_Statistics], object],
) -> _Statistics:
    """Rank 0 adds the ranks' statistics up, so that all get the same result to the last bit."""
    if merge is not Merge.SUM and len(set(peers.all_gather(digest(mine), WHAT))) == 1:
        return mine
    if merge is Merge.STOP_UNLESS_EQUAL:
        raise Rule(peers, WHAT, None, 0).refusal("their statistics differ")
    if merge is not Merge.FIRST and (everyones := peers.gather(mine, WHAT)) is not None:
        mine = total(everyones)
    return peers.broadcast(mine, WHAT)


def _total_counts(parts: Sequence[_Counts]) -> _Counts:
    tables = []
    for same_table in zip(*(each.tables for each in parts), strict=True):
        tokens, counts = map(np.concatenate, zip(*same_table, strict=True))
        unique, places = tf.unique(tf.constant(tokens, tf.as_dtype(tokens.dtype)))
        summed = tf.math.unsorted_segment_sum(counts, places, tf.size(unique))
        tables.append(batches.on_host((unique, summed)))
    return _Counts(tables, sum(each.documents for each in parts))


def _digest_of_counts(counts: _Counts) -> object:
    return counts.documents, *(int(hashing.of_rows(list(each)).sum()) for each in counts.tables)


def merge_vocabulary(layer: Any, peers: PeerGroup, merge: Merge) -> None:
    """For a lookup layer, before it turns its counts into a vocabulary."""
    if layer._has_input_vocabulary:
        return
    has_idf = layer.output_mode == "tf_idf"
    tables = [layer.token_counts, *([layer.token_document_counts] if has_idf else [])]
    documents = int(layer.num_documents.numpy()) if has_idf else 0
    mine = _Counts([batches.on_host(tuple(each.export())) for each in tables], documents)
    if (total := _merged(mine, _total_counts, peers, merge, _digest_of_counts)) is not mine:
        for table, (tokens, counts) in zip(tables, total.tables, strict=True):
            table.remove(table.export()[0])
            table.insert(tf.constant(tokens, table.key_dtype), counts)
        if has_idf:
            layer.num_documents.assign(total.documents)


def _total_summary(parts: Sequence[Array]) -> Array:
    """A summary has values in its first row, and how many rows each stands for in its second."""
    joined = np.concatenate(parts, axis=1)
    return joined[:, np.argsort(joined[0], kind="stable")]


def merge_quantiles(layer: Any, peers: PeerGroup, merge: Merge) -> None:
    """For a `Discretization`, before it turns its summary into boundaries."""
    if (summary := getattr(layer, "summary", None)) is None:
        return
    is_variable = hasattr(summary, "assign")
    mine = summary.numpy() if is_variable else summary
    total = _merged(mine, _total_summary, peers, merge, lambda each: hashing.digest([each]))
    if is_variable:
        summary.assign(total)
    else:
        layer.summary = total


def _total_moments(parts: Sequence[_Moments]) -> _Moments:
    parts = [each for each in parts if each.size] or parts[:1]
    counts = [each.size or 1 for each in parts]
    means = np.array([each.mean for each in parts], np.float64)
    mean = np.average(means, 0, counts)
    spreads = np.array([each.variance for each in parts], np.float64) + (means - mean) ** 2
    return _Moments(mean, np.average(spreads, 0, counts), sum(each.size for each in parts))


def merge_moments(layer: Any, count: float, peers: PeerGroup, merge: Merge) -> float:
    """For a `Normalization` that has adapted on `count` numbers here. Returns the count of all."""
    mine = _Moments(layer.adapt_mean.numpy(), layer.adapt_variance.numpy(), count)
    total = _merged(mine, _total_moments, peers, merge, lambda each: hashing.digest(list(each)))
    if total is not mine:
        layer.adapt_mean.assign(np.asarray(total.mean, np.asarray(mine.mean).dtype))
        layer.adapt_variance.assign(np.asarray(total.variance, np.asarray(mine.mean).dtype))
        layer.finalize_state()
    return total.size
