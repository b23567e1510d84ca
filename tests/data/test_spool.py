"""Reading a rank's rows back in the DataFrame's order, in whatever order they arrived."""

import tempfile
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_tf_runner._data.transfer import spool
from spark_tf_runner._data.transfer.partitioning import DATAFRAME, PARTITION_SHIFT, ROW_ID

pytestmark = pytest.mark.fast


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
    st.integers(1, 3),
    st.sets(st.integers(0, 60), max_size=8),
    st.integers(1, 30),
    st.randoms(),
)
def test_rows_are_read_in_order_however_they_arrive(sizes, holders, cuts, batch_rows, random):
    partitions = [
        [(number << PARTITION_SHIFT) + at for at in range(size) if (number + at) % holders == 0]
        for number, size in enumerate(sizes)
    ]
    ids = [each for partition in partitions for each in partition]
    blocks = [ids[start:stop] for start, stop in pairwise([0, *sorted(cuts), None])]
    random.shuffle(blocks)
    arrived = [each for block in blocks for each in block]
    table = pa.table({DATAFRAME: [0] * len(ids), ROW_ID: arrived, "id": arrived})

    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "spool")
        summary = spool.write(folder, {"rows": ["id"]}, table.to_batches(batch_rows), holders)
        assert [x for batch in spool.read(folder, 0) for x in batch["id"].to_pylist()] == ids
    counts = {str(number): len(rows) for number, rows in enumerate(partitions) if rows}
    assert summary["rows"].partitions == counts
