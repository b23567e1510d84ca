"""Sending each row of a DataFrame to the task that is meant to get it."""

import pytest

from spark_tf_runner._data.transfer import partitioning

pytestmark = pytest.mark.matrix


def test_rows_go_to_the_tasks_in_turn(spark):
    partitioned = partitioning.partition(spark, {"rows": spark.range(0, 74, 1, 1)}, 37, 37)
    rows = partitioned.where("dataframe = 0").selectExpr("row_id", "spark_partition_id()").collect()
    assert sorted(map(tuple, rows)) == [(row, row % 37) for row in range(74)]
