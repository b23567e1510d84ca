import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_tf_runner._input import rows

pytestmark = pytest.mark.fast


@given(st.lists(st.integers(0, 60), min_size=1, max_size=7), st.integers(1, 40))
def test_batches_are_full_until_the_last_and_use_each_row_once(counts, size):
    steps = list(rows.batch_shares(counts, size))
    full, rest = divmod(sum(counts), size)
    assert [sum(step) for step in steps] == [size] * full + [rest] * (rest > 0)
    assert [sum(step[at] for step in steps) for at in range(len(counts))] == counts
