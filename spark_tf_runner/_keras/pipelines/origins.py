"""What a dataset was made from: a shard's rows, or another dataset that the user distributed."""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from spark_tf_runner._base.rows import (
    DIVISION_ATTRIBUTE,
    ROWS_ATTRIBUTE,
    Division,
)

# On a distributed dataset, this attribute holds the dataset that it was made from.
SOURCE_ATTRIBUTE = "_spark_tf_runner_source"


def ancestry(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Yield a dataset and all that it was made from."""
    yield dataset
    for parent in dataset._inputs():
        yield from ancestry(parent)


def comes_from_shard(dataset: tf.data.Dataset) -> bool:
    marks = (ROWS_ATTRIBUTE, DIVISION_ATTRIBUTE)
    return any(hasattr(each, mark) for each in ancestry(dataset) for mark in marks)


def division_of(dataset: object) -> Division | None:
    return getattr(dataset, DIVISION_ATTRIBUTE, None)
