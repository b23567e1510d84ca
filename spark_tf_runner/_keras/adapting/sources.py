"""What each rank should read for `adapt`, and whose statistics then count."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.slicing import row_count
from spark_tf_runner._input.batching import batches
from spark_tf_runner._input.counting import dataset_checks, rule
from spark_tf_runner._input.counting.rule import Relation
from spark_tf_runner._input.rows import DIVISION_ATTRIBUTE, Division, shard_reads
from spark_tf_runner._peers.group import PeerGroup

WHAT = "adapt"
_ALONE = (
    "Not all ranks came to this call of adapt, so it learns only from what this rank passed. If "
    "that is a part of a shard, call adapt from the same line on every rank."
)


class Merge(enum.Enum):
    FIRST = enum.auto()  # All ranks have the same rows, so rank 0's statistics stand for all.
    SUM = enum.auto()  # Each rank has a part of the rows.
    # Only the statistics show whether the ranks had the same rows. If not, those of a shard add up.
    SUM_UNLESS_EQUAL = enum.auto()
    STOP_UNLESS_EQUAL = enum.auto()


def for_one_rank(data: object, warn: Callable[[str], None]) -> object:
    """Return what a rank reads if the others do not call `adapt`: of a shard, all ranks' rows."""
    division: Division | None = getattr(data, DIVISION_ATTRIBUTE, None)
    if division is None and shard_reads.most_rows:
        warn(_ALONE)
    return data if division is None else division.whole


def for_all_ranks(data: object, peers: PeerGroup, *, may_divide: bool) -> tuple[object, Merge]:
    """All ranks must call it. `may_divide` lets each take a share of arrays that all have."""
    division: Division | None = getattr(data, DIVISION_ATTRIBUTE, None)
    arrays = None if isinstance(data, tf.data.Dataset) else _as_arrays(data)
    if division is not None:
        kind = "own parts" if division.starts_on_all_ranks else "all rows"
    else:
        kind = "a dataset" if isinstance(data, tf.data.Dataset) else "arrays"
        kind = "a stream" if kind == "arrays" and arrays is None else kind
    its_rule, kind = rule.begin(peers, WHAT, kind)
    if division is not None:
        return (division.whole, Merge.FIRST) if kind == "all rows" else (division.own, Merge.SUM)
    if its_rule.declared is Relation.CHIEFS and kind == "arrays":
        data = peers.broadcast(data, WHAT)  # The other ranks may have passed nothing.
    relation = its_rule.declared
    if relation is None and kind == "arrays":
        relation = its_rule.of_arrays(arrays)
    elif relation is None and kind == "a dataset":
        found = dataset_checks.examine(data, its_rule)
        policy = cast(tf.data.Dataset, data).options().experimental_distribute.auto_shard_policy
        if all(peers.all_gather(policy.name == "OFF", WHAT)) and found.relation is not Relation.OWN:
            return data, Merge.SUM_UNLESS_EQUAL
        if found.relation is Relation.UNCLEAR and not found.is_from_python:
            raise its_rule.refusal(found.reason)
        relation = found.relation
    if relation in (None, Relation.UNCLEAR):
        return data, Merge.SUM_UNLESS_EQUAL if its_rule.shard_rows else Merge.STOP_UNLESS_EQUAL
    may_divide = may_divide and relation is Relation.IDENTICAL
    if may_divide and isinstance(arrays, np.ndarray) and len(arrays) >= peers.size:
        mine = slice(peers.rank, None, peers.size)
        return (data[mine] if isinstance(data, list) else arrays[mine]), Merge.SUM
    return data, Merge.SUM if relation is Relation.OWN else Merge.FIRST


def _as_arrays(data: object) -> batches.BatchData:
    """Return the rows if they are in memory, and None if they have to be read to be seen."""
    if isinstance(data, Mapping):
        columns = [_as_arrays(each) for each in data.values()]
        return None if any(each is None for each in columns) else tuple(columns)
    if isinstance(data, list) and all(isinstance(each, str | bytes) for each in data):
        return np.array(data, object)
    if isinstance(data, list) and all(isinstance(each, int | float) for each in data):
        return np.array(data)
    if tf.is_tensor(data) or isinstance(data, np.ndarray) or hasattr(data, "to_numpy"):
        array = batches.on_host(data) if tf.is_tensor(data) else np.asarray(data)
        return array if batches.has_rows(array) else None
    return None


def in_full_batches(parts: tf.data.Dataset, size: int) -> tf.data.Dataset:
    """Keras's time goes by the batch, and it would take the mean even of a part without rows."""
    specs = tf.nest.flatten(parts.element_spec)
    with_rows = parts.filter(tf.autograph.experimental.do_not_convert(lambda *x: row_count(x) > 0))
    if all(isinstance(x, tf.TensorSpec) and x.shape[1:].is_fully_defined() for x in specs):
        return with_rows.rebatch(size)
    return with_rows
