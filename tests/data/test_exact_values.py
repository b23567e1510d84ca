"""No value changes in silence on its way to a tensor, and ordinary data is not stopped."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_tf_runner import ConfigError, Shard
from spark_tf_runner._data.conversion import features, pandas_tables, tensors
from spark_tf_runner._data.conversion.column_stats import ColumnStats
from spark_tf_runner._data.conversion.columns import ColumnIndex

pytestmark = pytest.mark.fast
RANDOM = np.random.default_rng(0)


def converted(column, wanted="a", float_type="float32", parts=2):
    """The column as `to_tf` would give it, had its rows been dealt to so many ranks."""
    batch = pa.record_batch([column], ["a"])
    ranks = [ColumnStats() for _ in range(parts)]
    for rank, stats in enumerate(ranks):
        stats.add(batch.take(np.arange(rank, len(batch), parts)))
    stats = ColumnStats.merged(each.summary() for each in ranks)
    source = features.select(ColumnIndex(batch.schema, "rows"), wanted, features.Options())
    converter = tensors.Converter(source, stats, float_type)
    converter.require_spread(stats)
    return converter.convert(batch)


def decimals(texts, precision, scale):
    return pa.array(list(map(Decimal, texts)), pa.decimal128(precision, scale))


def vectors(rows):
    return pa.array([{"type": 1, "values": each} for each in rows], pandas_tables._VECTOR)


def test_a_decimal_without_a_fraction_arrives_as_its_whole_numbers():
    ids = [16777217, 2**63 - 1, -5]
    assert converted(decimals(ids, 20, 0)).tolist() == ids


@pytest.mark.parametrize(
    ("column", "wanted", "words"),
    [
        (decimals([2**63], 20, 0), "a", "does not fit in int64.*string"),
        (pa.array([1, 16777217]), ["a"], "16,777,217.*input of their own"),
        (pa.array([[1, -16777217]]), ["a"], "input of their own"),
        (pa.array(1.7e9 + np.arange(6)), "a", "too close together.*Subtract an origin"),
        (decimals(["1234567890.01", "1234567890.06"], 12, 2), "a", "too close together"),
        (pa.array([10**15, 10**15 + 10**6], pa.timestamp("us")), ["a"], "too close together"),
        (pa.array([1e-60, 2e-60]), "a", "too close together"),
        (vectors([[0, 1.7e9], [1, 1.7e9 + 5]]), "a", "at place 1"),
        (pa.array([np.nan, 1e300, np.inf]), "a", r"1e\+300, which is too large"),
        (pa.array([[0.0], [-1e39]]), "a", "too large"),
        (vectors([[1e300] * 999]), "a", "too large"),
    ],
)
def test_a_conversion_that_changes_values_names_the_column_and_the_cure(column, wanted, words):
    with pytest.raises(ConfigError, match=f"The column 'a' holds .*{words}"):
        converted(column, wanted)


@pytest.mark.parametrize(
    "values",
    [
        RANDOM.lognormal(3, 2, 99).round(2),
        48.85 + RANDOM.random(99) / 100,
        RANDOM.integers(10**10, size=99).astype(float),
        1.7e9 + RANDOM.random(99) * 3e7,
        [0.1 + 0.2, 0.3],
        [1.7e9 + 1] * 3,
        [2.0**25, 2.0**25 + 4],
        [np.nan, np.inf, -np.inf],
    ],
    ids=["prices", "places", "counts", "a year", "noise", "constant", "exact", "not finite"],
)
def test_ordinary_doubles_are_rounded_without_a_stop(values):
    np.testing.assert_array_equal(converted(pa.array(values)), np.float32(values))


def test_embeddings_are_rounded_without_a_stop():
    rows = RANDOM.normal(size=(3, 64))
    np.testing.assert_array_equal(converted(vectors(rows)), np.float32(rows))


def test_float64_keeps_what_float32_would_lose():
    values = 1.7e9 + np.arange(6)
    assert converted(pa.array(values), ["a"], "float64").ravel().tolist() == values.tolist()


@given(
    st.floats(-1e12, 1e12), st.lists(st.floats(0, 1e4), min_size=2, max_size=9), st.integers(1, 3)
)
def test_doubles_stop_exactly_if_rounding_takes_a_hundredth_of_their_range(origin, steps, parts):
    values = origin + np.array(steps)
    span, error = np.ptp(values), abs(np.float32(values) - values).max()
    if span > 1e-13 * abs(values).max() and error > span / 100:
        with pytest.raises(ConfigError, match="too close"):
            converted(pa.array(values), parts=parts)
    elif error <= span / 100:
        converted(pa.array(values), parts=parts)


def test_whole_numbers_in_lists_and_structs_reach_pandas_exactly():
    large = 2**62 + 1
    table = pa.table({"list": [[large, None]], "struct": pa.array([{"x": large}]), "n": [large]})
    table = pa.concat_tables(
        [table, pa.table([[None], [{"x": None}], [None]], schema=table.schema)]
    )
    frame = pandas_tables.to_frame(table, [2])
    assert [int(x) for x in (frame["list"][0][0], frame["struct"][0]["x"], frame["n"][0])] == [
        large
    ] * 3


def test_a_shard_and_its_table_pickle_to_about_their_size(monkeypatch):
    monkeypatch.setattr("spark_tf_runner._data.held_tables._patch_for_good", lambda: None)
    frame = pd.DataFrame(RANDOM.random((500_000, 5)))
    shard = Shard.from_pandas(frame)
    for each in (shard, shard.to_arrow(), shard.split(0.5)[0]):
        assert len(pickle.dumps(each)) < 1.1 * frame.to_numpy().nbytes
