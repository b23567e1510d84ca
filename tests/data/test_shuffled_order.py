"""The order of a shuffled shard depends on neither the ranks nor the partitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_tf_runner._base.slots import spread
from spark_tf_runner._data import shuffling
from spark_tf_runner._data.layout import Layout, Sample

pytestmark = pytest.mark.fast


@given(st.integers(1, 5), st.integers(1, 9), st.lists(st.integers(0, 4), min_size=1, max_size=40))
def test_the_ranks_get_even_parts_and_move_no_more_rows_than_they_must(ranks, size, numbers):
    holders = np.array(numbers) % ranks
    receivers = shuffling.receivers(holders, size, ranks)
    for at in range(0, len(holders), size):
        had, has = holders[at : at + size], receivers[at : at + size]
        wanted = spread(len(had), ranks)
        assert np.bincount(has, minlength=ranks).tolist() == wanted
        assert (had == has).sum() == np.minimum(np.bincount(had, minlength=ranks), wanted).sum()


@given(st.dictionaries(st.integers(0, 20), st.integers(1, 9), min_size=1), st.integers(1, 4))
def test_any_row_is_found_where_it_was_dealt(sizes, ranks):
    whole = Layout(tuple(sorted(sizes.items())), ranks)
    for layout in (whole, *whole.divided(Sample(0.5, 1))):
        found = layout.locator()(np.concatenate(list(layout.indices())))
        assert found.tolist() == np.concatenate(list(layout.places())).tolist()
