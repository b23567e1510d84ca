"""Converting Arrow columns to arrays. `test_shards.py` does so with the types that Spark sends."""

import numpy as np
import pyarrow as pa
import pytest

from spark_tf_runner import ConfigError
from spark_tf_runner._data.conversion import features, nulls, tensors
from spark_tf_runner._data.conversion.column_stats import ColumnStats
from spark_tf_runner._data.conversion.columns import ColumnIndex

pytestmark = pytest.mark.fast
BATCH = pa.RecordBatch.from_pydict(
    {
        "flag": [True, False],
        "pair": [[1, 2], [3, 4]],
        "uneven": [[1], [2, 3]],
        "words": ["a", "b"],
        "hole": [None, 1.0],
        "count": [1, None],
        "lookup": pa.array([[], []], pa.map_(pa.int8(), pa.int8())),
    }
)


def stats_of(batch):
    stats = ColumnStats()
    stats.add(batch)
    return stats


def converter(wanted, stats=None, fill=None):
    index = ColumnIndex(BATCH.schema, "rows")
    options = features.Options(fill=nulls.by_path(index, fill, all_known=True))
    return tensors.Converter(
        features.select(index, wanted, options), stats or stats_of(BATCH), "float32"
    )


def test_a_list_of_columns_becomes_one_matrix_of_float32():
    matrix = converter(["pair", "flag"]).convert(BATCH)
    assert (matrix.dtype, matrix.tolist()) == (np.float32, [[1, 2, 1], [3, 4, 0]])


def test_a_null_among_real_numbers_becomes_nan_only_by_request():
    with pytest.raises(ConfigError, match=r"'hole' has 1 null.*fill=.*float\("):
        converter("hole")
    np.testing.assert_equal(converter("hole", fill={"hole": np.nan}).convert(BATCH), [np.nan, 1])


def test_lists_are_ragged_on_every_rank_if_their_lengths_differ_between_ranks():
    ranks = [stats_of(BATCH.slice(at, 1)) for at in range(2)]
    assert [converter("uneven", each).shape for each in ranks] == [(1,), (2,)]
    merged = ColumnStats.merged(each.summary() for each in ranks)
    assert converter("uneven", merged).shape == (None,)


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ("count", "'count' has 1 null"),
        ("lookup", "'lookup' holds map"),
        (["words"], "'words' holds strings"),
        (["uneven"], "'uneven' holds lists of unequal length"),
        ([], "No column of rows is named"),
    ],
    ids=str,
)
def test_what_no_tensor_can_hold_is_refused_by_name(wanted, words):
    with pytest.raises(ConfigError, match=words):
        converter(wanted)
