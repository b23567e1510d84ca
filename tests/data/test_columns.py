"""Finding a column by its name, as Spark would."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_tf_runner import ConfigError
from spark_tf_runner._data.conversion import columns

pytestmark = pytest.mark.fast
POINT = pa.struct([("X", pa.int8())])
SCHEMA = pa.schema(
    {
        "Age": pa.int8(),
        "a.b": pa.int8(),
        "my col": pa.int8(),
        "at": POINT,
        "path": pa.list_(POINT),
        "ID": pa.int8(),
        "Id": pa.int8(),
    }
)


@given(st.lists(st.text(min_size=1), min_size=1, max_size=3))
def test_any_name_can_be_quoted(parts):
    assert columns.split_name(".".join(f"`{part.replace('`', '``')}`" for part in parts)) == parts


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("age", (0,)),
        ("`a.b`", (1,)),
        ("a.b", (1,)),
        ("MY COL", (2,)),
        ("at.x", (3, 0)),
        ("`path`.x", (4, columns.ITEMS, 0)),
        ("Id", (6,)),
    ],
)
def test_a_name_is_found_as_spark_would(name, path):
    assert columns.ColumnIndex(SCHEMA, "rows").find(name).path == path


@pytest.mark.parametrize(
    ("name", "words"),
    [("agee", "Did you mean 'Age'"), ("id", "could be any of"), ("zzz", "It has"), (0, "its name")],
)
def test_a_name_that_fits_no_single_column_is_refused_with_a_hint(name, words):
    with pytest.raises(ConfigError, match=words):
        columns.ColumnIndex(SCHEMA, "rows").find(name)
