"""The kinds of input that `fit` takes, in the words by which an error message names them."""

from __future__ import annotations

import tensorflow as tf

from spark_tf_runner._input.pipelines import origins
from spark_tf_runner._input.rows import (
    ROWS_ATTRIBUTE,
)
from spark_tf_runner._keras.adapter import Input, KerasAdapter

ARRAYS = "arrays"
COMPOSITES = "sparse or ragged arrays"
DISTRIBUTED = "a distributed dataset"
SHARD = "a shard"
FROM_SHARD = "a dataset made from a shard"
FROM_WHOLE_SHARD = "a dataset that needs the whole batches of a shard"
DATASET = "a dataset"
INDEXED = "a PyDataset"
GENERATOR = "a generator"
OF_SHARDS = (SHARD, FROM_SHARD, FROM_WHOLE_SHARD)


def of(given: Input, adapter: KerasAdapter) -> str:
    """The kind of an input that is not arrays in memory."""
    if isinstance(given.x, tf.distribute.DistributedDataset):
        return DISTRIBUTED
    has_rows = getattr(given.x, ROWS_ATTRIBUTE, None) is not None
    if has_rows and not given.class_weight and given.y is given.sample_weight is None:
        return SHARD
    if isinstance(given.x, tf.data.Dataset):
        if not getattr(origins.division_of(given.x), "is_local", True):
            return FROM_WHOLE_SHARD
        if origins.comes_from_shard(given.x):
            return FROM_SHARD
        return DATASET
    if any(map(_is_composite, tf.nest.flatten((given.x, given.y)))):
        return COMPOSITES
    return INDEXED if isinstance(given.x, adapter.keras.utils.Sequence) else GENERATOR


def _is_composite(leaf: object) -> bool:
    """Whether it is a ragged or sparse tensor, or one of SciPy's sparse matrices."""
    return isinstance(leaf, tf.RaggedTensor | tf.SparseTensor) or hasattr(leaf, "tocsr")
