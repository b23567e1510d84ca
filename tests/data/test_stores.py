"""Keeping a shard's arrays on disk, and reading any rows of them."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_tf_runner._data import stores
from spark_tf_runner._data.conversion import features, tensors, values
from spark_tf_runner._data.conversion.column_stats import ColumnStats
from spark_tf_runner._data.conversion.columns import ColumnIndex

pytestmark = pytest.mark.fast


def as_lists(value):
    if not isinstance(value, values.Ragged):
        return value.tolist()
    inner, ends = as_lists(value.values), np.cumsum(value.lengths)
    return [inner[end - length : end] for end, length in zip(ends, value.lengths, strict=True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stores")


@given(data=st.data(), depth=st.integers(0, 3), strings=st.booleans())
def test_any_rows_of_any_nesting_come_back_from_disk(folder, data, depth, strings):
    item, kind = (
        (st.binary(max_size=3), pa.binary()) if strings else (st.integers(0, 9), pa.int64())
    )
    for _ in range(depth):
        least = data.draw(st.integers(0, 2))
        item = st.lists(item, min_size=least, max_size=data.draw(st.integers(least, 2)))
        kind = pa.list_(kind)
    rows = data.draw(st.lists(item, min_size=1, max_size=6))
    whole, stats = pa.record_batch([pa.array(rows, kind)], names=["a"]), ColumnStats()
    batches = [whole.slice(0, 2), whole.slice(min(2, len(rows)))]
    for batch in batches:
        stats.add(batch)
    source = features.select(ColumnIndex(whole.schema, "rows"), "a", features.Options())
    converter = tensors.Converter(source, stats, "float32")
    positions = data.draw(st.lists(st.integers(0, len(rows) - 1)))
    (store,), wanted = stores.fill(folder, [converter], batches), np.array(positions, np.int64)
    in_memory = values.concatenated([converter.convert(each) for each in batches])
    for taken in (store.take(wanted), values.taken(in_memory, wanted)):
        assert as_lists(taken) == [rows[at] for at in positions]
    assert as_lists(values.sliced(in_memory, 1, 3)) == rows[1:3]


def test_a_permutation_holds_each_position_once_in_another_order(folder):
    order = stores.permutation(folder, 100, np.random.default_rng(0)).tolist()
    assert order != sorted(order) == list(range(100))
