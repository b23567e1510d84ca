"""Lists of unequal length from a shard: padding them alike on all ranks, and naming `pad=`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from spark_tf_runner._base.model_errors import REFUSALS, unpadded_input
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.pipelines import origins
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner.errors import RunnerError


def to_longest(
    pieces: list[BatchData], peers: PeerGroup, what: str, *, has_rows: bool
) -> list[BatchData]:
    """Pad this rank's pieces to the global batch's longest rows. All ranks must call it.

    A stand-in row does not count among those, and is cut if it is longer.
    """
    leaves = [each for each in tf.nest.flatten(pieces[0]) if isinstance(each, np.ndarray)]
    said = peers.all_gather([each.shape[1:] for each in leaves] if has_rows else None, what)
    widest = [np.max(each, axis=0) for each in zip(*filter(None, said), strict=True)]

    def padded(piece: BatchData) -> BatchData:
        shapes = iter(widest)

        def pad(leaf: object) -> object:
            if not isinstance(leaf, np.ndarray) or (shape := tuple(next(shapes))) == leaf.shape[1:]:
                return leaf
            room = np.full((len(leaf), *shape), b"" if leaf.dtype.hasobject else 0, leaf.dtype)
            common = tuple(map(slice, np.minimum(room.shape, leaf.shape)))
            room[common] = leaf[common]
            return room

        return tf.nest.map_structure(pad, piece)

    return list(map(padded, pieces))


@contextlib.contextmanager
def explaining_ragged_input(x: object, has_run: Callable[[], bool]) -> Iterator[None]:
    """Name the cure if a model's first step fails on the ragged tensors of a shard's dataset."""
    try:
        yield
    except (*REFUSALS, tf.errors.InvalidArgumentError) as error:
        if isinstance(error, RunnerError) or not isinstance(x, tf.data.Dataset):
            raise
        specs = tf.nest.flatten(x.element_spec)
        is_ragged = any(isinstance(each, tf.RaggedTensorSpec) for each in specs)
        if not (is_ragged and origins.comes_from_shard(x)) or has_run():
            raise
        raise unpadded_input(error) from None
