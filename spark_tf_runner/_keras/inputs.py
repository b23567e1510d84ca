"""Choosing the feed for what was passed to `fit` or `evaluate`; see `docs/training.md`."""

from __future__ import annotations

import itertools
import pickle
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute import input_ops

from spark_tf_runner._core.peers import Peers
from spark_tf_runner._core.rows import ROWS_ATTRIBUTE, Rows, draw_seed
from spark_tf_runner._core.slots import spread
from spark_tf_runner._keras import batches, strategies
from spark_tf_runner._keras.feeds import DealtFeed, Feed, OwnFeed, RowsFeed
from spark_tf_runner._keras.flavor import Flavor, Input
from spark_tf_runner._keras.session import Session
from spark_tf_runner._keras.strategies import Team
from spark_tf_runner.errors import ConfigError

_POLICY = tf.data.experimental.AutoShardPolicy
_SAMPLE = 64
_SAME_ROWS = (
    "The ranks passed overlapping but different arrays to {what}, as after an unseeded shuffle "
    "or split. Rank 0's are used. Seed it to silence this."
)
_OTHER_ROWS = (
    "The ranks passed different rows to {what}, so each is taken to hold a part of the data, and "
    "all parts are used."
)


def digest(arrays: Sequence[Any]) -> int:
    value = 0
    for array in arrays:
        if isinstance(array, np.ndarray) and not array.dtype.hasobject:
            flat = np.atleast_1d(array)
            rows = max(1, (1 << 24) * len(flat) // max(flat.nbytes, 1))
            for start in range(0, len(flat), rows):  # In slices, as it may not be contiguous.
                value = zlib.crc32(
                    np.ascontiguousarray(flat[start : start + rows]).view("u1").data, value
                )
        elif isinstance(array, tf.RaggedTensor):
            value ^= digest(batches.on_host(tf.nest.flatten(array, expand_composites=True)))
        else:
            plain = array.tolist() if isinstance(array, np.ndarray) else array
            value = zlib.crc32(repr(plain).encode(), value)
    return value


def _overlap(arrays: Sequence[Any], peers: Peers, what: str) -> bool:
    """Whether most of rank 0's rows are on every rank."""
    dense = [each for each in arrays if isinstance(each, np.ndarray) and each.ndim]
    widest = max(dense, key=lambda each: each[:1].size, default=np.zeros(0))
    as_bytes = pickle.dumps if widest.dtype.hasobject else np.ndarray.tobytes

    def hashes(rows: Any) -> set[int]:
        return {zlib.crc32(as_bytes(np.asarray(row))) for row in rows}

    sample = peers.broadcast(hashes(widest[:: max(1, len(widest) // _SAMPLE)]), what)
    return all(peers.all_gather(2 * len(sample & hashes(widest)) > len(sample), what))


def _from_arrays(
    data: Any, given: Input, team: Team, session: Session, what: str, flavor: Flavor
) -> Feed:
    peers, leaves = team.peers, tf.nest.flatten(data)
    mine = (
        batches.count(data),
        peers.size > 1 and digest(leaves),
        draw_seed(next(session.shuffles)),
    )
    said = peers.all_gather(mine, what)
    counts, seed, stream = [said[0][0]], said[0][2], 0
    if len({each[:2] for each in said}) > 1:
        same = _overlap(leaves, peers, what)
        if peers.rank == 0:
            session.warn_once((_SAME_ROWS if same else _OTHER_ROWS).format(what=what))
        if same:
            data = peers.broadcast(data, what)
            leaves = tf.nest.flatten(data)
        else:
            counts, stream = [each[0] for each in said], peers.rank
    if not sum(counts):
        raise ConfigError(f"{what} got no rows. Check the arrays, and validation_split.")
    size, floatx = batches.count(data), flavor.keras.backend.floatx()
    generator = np.random.default_rng([seed, stream])

    def pick(leaf: Any, positions: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            rows = leaf[positions]
            return rows.astype(floatx, copy=False) if leaf.dtype.kind == "f" else rows
        if leaf is None:
            return None
        return leaf[positions] if isinstance(positions, slice) else tf.gather(leaf, positions)

    def take(positions: Any) -> Any:
        return tf.nest.pack_sequence_as(data, [pick(leaf, positions) for leaf in leaves])

    def next_order() -> Any:
        shuffled = given.shuffle and given.shuffle != "batch"
        return generator.permutation(size) if shuffled else np.arange(size)

    batch_size = given.batch_size or (-(-sum(counts) // given.steps) if given.steps else 32)
    rows = Rows(counts, batch_size, take, next_order)
    return RowsFeed(team, what, rows, given.steps, wraps=flavor.repeats_arrays)


def _holds_own_rows(dataset: Any, peers: Peers, what: str) -> bool:
    """Whether the ranks evidently built their datasets from different rows."""
    sources, cuts = [], [int(dataset.cardinality())]
    for each in strategies.ancestry(dataset):
        name = type(each).__name__.lstrip("_")
        if name == "TensorSliceDataset":
            sources += batches.on_host(list(each._tensors))
        elif name in ("ShardDataset", "SkipDataset"):
            cuts.append(int(each._index if name == "ShardDataset" else each._count))
    said = peers.all_gather((tuple(cuts), digest(sources)), what)
    if len({cut for cut, _ in said}) > 1:
        return True
    return len(set(said)) > 1 and not _overlap(sources, peers, what)


def _own(given: Input, team: Team, what: str, flavor: Flavor, model: Any, parts: int) -> Feed:
    """Each of this rank's batches lasts `parts` steps."""

    def pieces(stream: Iterator[Any]) -> Iterator[list[Any]]:
        for batch in map(batches.on_host, stream):
            sizes = spread(batches.count(batch), team.local)
            cut = batches.cut(batch, sizes) if team.local > 1 else [batch]
            yield [piece if size else None for piece, size in zip(cut, sizes, strict=True)]

    reader = flavor.reader(replace(given, x=batches.for_replicas(given.x, parts)), model)
    count = int(given.x.cardinality())
    return OwnFeed(
        team, what, reader, pieces, reader.steps or (count * parts if count >= 0 else None)
    )


def _per_replica(given: Input, team: Team, what: str, flavor: Flavor, model: Any) -> Feed:
    """For `distribute_datasets_from_function`, whose batches are each for one replica."""

    def pieces(stream: Iterator[Any]) -> Iterator[list[Any]]:
        while group := list(map(batches.on_host, itertools.islice(stream, team.local))):
            yield group + [None] * (team.local - len(group))

    dataset = given.x._datasets[0]
    steps = given.steps and given.steps * team.local
    reader = flavor.reader(replace(given, x=dataset, steps=steps), model)
    return OwnFeed(team, what, reader, pieces, given.steps)


def open_feed(
    given: Input, team: Team, session: Session, what: str, flavor: Flavor, model: Any
) -> Feed:
    peers = team.peers
    given = replace(given, x=getattr(given.x, strategies.SOURCE_ATTRIBUTE, given.x))
    is_dataset = isinstance(given.x, tf.data.Dataset)
    data = None if is_dataset else flavor.arrays(given, model)
    rows = getattr(given.x, ROWS_ATTRIBUTE, None)
    if data is not None:
        kind = "arrays"
    elif isinstance(given.x, tf.distribute.DistributedDataset):
        kind = "a distributed dataset"
    elif rows is not None and not given.class_weight and given.y is given.sample_weight is None:
        kind = "a shard"
    elif is_dataset and strategies.comes_from_shard(given.x):
        kind = "a dataset made from a shard"
    elif is_dataset:
        policy = given.x.options().experimental_distribute.auto_shard_policy
        kind = f"a dataset with auto_shard_policy {policy.name}"
    else:
        kind = "a stream"
    kinds = peers.all_gather(kind, what)
    if len(set(kinds)) > 1:
        raise ConfigError(f"The ranks passed {what} different things: {kinds}. Make them alike.")

    if data is not None:
        return _from_arrays(data, given, team, session, what, flavor)
    if kind == "a shard" and rows is not None and len(rows.counts) == peers.size:
        return RowsFeed(team, what, rows, given.steps)
    if kind == "a distributed dataset":
        return _per_replica(given, team, what, flavor, model)
    if "shard" in kind.split():
        return _own(given, team, what, flavor, model, 1)
    if is_dataset and peers.size > 1:
        if policy == _POLICY.FILE:
            given = replace(given, x=input_ops.auto_shard_dataset(given.x, peers.size, peers.rank))
        own = policy in (_POLICY.OFF, _POLICY.FILE)
        if not own and _holds_own_rows(given.x, peers, what):
            own = True
            if peers.rank == 0:
                session.warn_once(_OTHER_ROWS.format(what=what))
        if own:  # As in TensorFlow, the dataset's batch size is still the global one.
            return _own(given, team, what, flavor, model, peers.size)
    return DealtFeed(team, what, flavor.reader(given, model) if peers.rank == 0 else None)
