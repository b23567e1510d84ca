"""What a dataset was made from: a shard's rows, or another dataset that the user distributed."""

from __future__ import annotations

import tensorflow as tf

from spark_tf_runner._input.pipelines.dataset_sources import stages_of
from spark_tf_runner._input.rows import (
    DIVISION_ATTRIBUTE,
    ROWS_ATTRIBUTE,
    Division,
)

# On a distributed dataset, this attribute holds the dataset that it was made from.
SOURCE_ATTRIBUTE = "_spark_tf_runner_source"


def comes_from_shard(dataset: tf.data.Dataset) -> bool:
    marks = (ROWS_ATTRIBUTE, DIVISION_ATTRIBUTE)
    return any(hasattr(each, mark) for each in stages_of(dataset) for mark in marks)


def division_of(dataset: object) -> Division | None:
    return getattr(dataset, DIVISION_ATTRIBUTE, None)
