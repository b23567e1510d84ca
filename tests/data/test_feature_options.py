"""`map_row`, `pad`, `sparse` and `fill` give these tensors, in `to_tf` and in `predict` alike."""

import datetime
import decimal
import json
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest

from spark_tf_runner import ConfigError, Shard, predict
from tests.keras.small_models import load

MOMENT = datetime.datetime(1970, 1, 1, 0, 0, 2, tzinfo=datetime.timezone.utc)
DAY = datetime.date(1970, 1, 3)
# A vector is a list, or a size and its entries.
COLUMNS = {
    "number": ("double", [1.5, None, 3.0]),
    "count": ("int", [1, None, 3]),
    "big": ("long", [2**40 + 1, 0, 1]),
    "flag": ("boolean", [True, None, False]),
    "price": ("decimal(9,2)", [decimal.Decimal("1.25"), None, decimal.Decimal("2.00")]),
    "word": ("string", ["a b", None, "c"]),
    "raw": ("binary", [b"ab", b"cd", b"ef"]),
    "day": ("date", [DAY, None, DAY]),
    "time": ("timestamp", [MOMENT] * 3),
    "wait": ("interval day to second", [datetime.timedelta(seconds=1)] * 3),
    "pair": ("array<int>", [[1, 2], [3, None], [5, 6]]),
    "tokens": ("array<long>", [[1], None, [2, 3, 4]]),
    "words": ("array<string>", [["a"], ["b", "c"], ["d"]]),
    "steps": ("array<array<double>>", [[[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]], []]),
    "nested": ("array<array<int>>", [[[1], [2, 3]], [[4]], [[5]]]),
    "point": ("struct<x:long,y:double>", [(1, 2.0), None, (5, 6.0)]),
    "vector": ("vector", [[1.0, 0.0, 2.0], None, (3, {1: 4.0})]),
}
FILL = {"number": -1, "count": 7, "flag": True, "price": 0.5, "word": "?", "day": DAY}
FILL |= {"pair": 9, "tokens": 0, "point": 0, "vector": 0}


class Case(NamedTuple):
    features: object
    kind: str
    rows: list
    options: dict = {}  # noqa: RUF012


def tf():
    return load()[0]


CASES = {
    "double": Case("number", "dense float32", [1.5, -1, 3]),
    "int": Case("count", "dense int32", [1, 7, 3]),
    "long": Case("big", "dense int64", [2**40 + 1, 0, 1]),
    "boolean": Case("flag", "dense bool", [True, True, False]),
    "decimal": Case("price", "dense float32", [1.25, 0.5, 2]),
    "string": Case("word", "dense string", ["a b", "?", "c"]),
    "binary": Case("raw", "dense string", ["ab", "cd", "ef"]),
    "date": Case("day", "dense int32", [2, 2, 2]),
    "timestamp": Case("time", "dense int64", [2_000_000] * 3),
    "interval": Case("wait", "dense int64", [1_000_000] * 3),
    "even lists": Case("pair", "dense int32", [[1, 2], [3, 9], [5, 6]]),
    "uneven lists": Case("tokens", "ragged int64", [[1], [], [2, 3, 4]]),
    "a list for a null": Case(
        "tokens", "ragged int64", [[1], [8], [2, 3, 4]], {"fill": {"tokens": [8]}}
    ),
    "lists of lists": Case("nested", "ragged int32", COLUMNS["nested"][1]),
    "struct": Case("point.y", "dense float32", [2, 0, 6]),
    "vector": Case("vector", "dense float32", [[1, 0, 2], [0, 0, 0], [0, 4, 0]]),
    "matrix": Case(
        ["flag", "pair", "point"],
        "dense float32",
        [[1, 1, 2, 1, 2], [1, 3, 9, 0, 0], [0, 5, 6, 5, 6]],
    ),
    "sparse": Case("vector", "sparse float32", [[1, 0, 2], [0, 0, 0], [0, 4, 0]], {"sparse": True}),
    "sparse matrix": Case(
        ["count", "vector"],
        "sparse float32",
        [[1, 1, 0, 2], [7, 0, 0, 0], [3, 0, 4, 0]],
        {"sparse": True},
    ),
    "pad to the longest": Case(
        "words", "dense string", [["a", ""], ["b", "c"], ["d"]], {"pad": True}
    ),
    "pad or cut": Case("tokens", "dense int64", [[1, 0], [0, 0], [2, 3]], {"pad": 2}),
    "pad even lists": Case("pair", "dense int32", [[1, 2, 0], [3, 9, 0], [5, 6, 0]], {"pad": 3}),
    "pad the first axis": Case(
        "steps", "dense float32", [[[1, 2]], [[3, 4]], [[0, 0]]], {"pad": 1}
    ),
    "map_row": Case(
        {"n": "count", "v": "pair"},
        "dense int32",
        [[2, 3], [10, 16], [8, 9]],
        {"map_row": lambda row: row["n"] + row["v"]},
    ),
    "map_row to lists": Case(
        "word",
        "ragged string",
        [["a", "b"], ["?"], ["c"]],
        {"map_row": lambda x: tf().strings.split(x)},
    ),
    "map_row, then pad": Case(
        "tokens",
        "dense int64",
        [[2, 0], [0, 0], [5, 4]],
        {"map_row": lambda x: x[::-1] + 1, "pad": 2},
    ),
    "map_row of sparse rows": Case(
        "vector",
        "sparse float32",
        [[2, 0, 4], [0, 0, 0], [0, 8, 0]],
        {"map_row": lambda x: x.with_values(2 * x.values), "sparse": True},
    ),
    "map_row to an unknown rank": Case(
        "raw",
        "dense int64",
        [[2, 2]] * 3,
        {"map_row": lambda x: tf().numpy_function(lambda b: np.full(2, len(b)), [x], "int64")},
    ),
}
ON_OLD_VERSIONS = ("sparse matrix", "pad the first axis", "map_row", "map_row to lists")


def described(batch):
    """One line for each row, with the kind of tensor that it came in."""
    if isinstance(batch, tf().RaggedTensor):
        kind, rows = "ragged", batch.to_list()
    elif isinstance(batch, tf().SparseTensor):
        kind, rows = "sparse", tf().sparse.to_dense(batch).numpy().tolist()
    else:
        batch = tf().convert_to_tensor(batch)
        kind, rows = "dense", batch.numpy().tolist()
    return [json.dumps([f"{kind} {batch.dtype.name}", row], default=bytes.decode) for row in rows]


def assert_are_the_cases(lines, case):
    assert [json.loads(each) for each in lines] == [[case.kind, row] for row in case.rows]


@pytest.fixture(scope="module")
def dataframe(spark):
    from pyspark.ml.linalg import Vectors, VectorUDT
    from pyspark.sql.types import StructType

    schema, columns = StructType(), []
    for name, (kind, rows) in COLUMNS.items():
        if kind == "vector":
            schema.add(name, VectorUDT())
            rows = [
                x and (Vectors.sparse(*x) if isinstance(x, tuple) else Vectors.dense(x))
                for x in rows
            ]
        else:
            schema.add(name, spark.createDataFrame([], f"a {kind}").schema[0].dataType)
        columns.append(rows)
    made = spark.createDataFrame(list(zip(*columns, strict=True)), schema).coalesce(1).cache()
    yield made
    made.unpersist()


@pytest.fixture(scope="module")
def shard(dataframe):
    """It has the very Arrow types that Spark sends."""
    import pyarrow as pa

    from spark_tf_runner._data.transfer.partitioning import fetch_batches

    return Shard.from_pandas(pa.Table.from_batches(fetch_batches(dataframe)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.matrix] * (x in ON_OLD_VERSIONS)) for x in CASES]
)
def test_training_and_scoring_get_the_same_tensors(shard, dataframe, name):
    class Describer(load()[1].Model):
        def predict_on_batch(self, x):
            return tf().constant(described(x))

    case, model = CASES[name], Describer()
    model.built, options = True, {"batch_size": 2, "fill": FILL, **case.options}
    data = shard.to_tf(case.features, **options)
    assert_are_the_cases([line for batch in data for line in described(batch)], case)
    read_by_fit = map(data._spark_tf_runner_rows.take, (range(2), range(2, 3)))
    assert_are_the_cases([line for batch in read_by_fit for line in described(batch)], case)
    scored = predict(model, dataframe, features=case.features, **options)
    assert_are_the_cases([row[0] for row in scored.select("prediction").collect()], case)


@pytest.mark.slow
def test_a_number_fills_the_vectors_of_a_batch_that_has_only_nulls(dataframe):
    _, keras = load()
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    scored = predict(model, dataframe.repartition(3), features="vector", fill={"vector": 2})
    assert sorted(row.prediction for row in scored.collect()) == [3, 4, 6]


@pytest.mark.slow
def test_a_model_of_float64_scores_with_all_digits(spark):
    _, keras = load()
    model = keras.Sequential(
        [keras.Input((), dtype="float64"), keras.layers.Identity(dtype="float64")]
    )
    scored = predict(model, spark.range(1).selectExpr("1700000001d AS t"), features="t")
    assert scored.first().prediction == 1700000001


def from_columns(**columns):
    import pandas as pd

    return Shard.from_pandas(pd.DataFrame(columns))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fill": {"cont": 0}}, "Did you mean 'count'"),
        ({"fill": {"count": 0.5}}, "0.5 for 'count', which holds int64"),
        ({"fill": {"count": "a"}}, "'a' for 'count'"),
        ({"fill": 0}, "fill must map columns"),
        ({"pad": 0.5}, "pad"),
        ({"sparse": "yes"}, "sparse must be"),
        (
            {"pad": 2, "map_row": lambda x: tf().numpy_function(np.ravel, [x], "int64")},
            "ensure_shape",
        ),
        ({"map_row": 1}, "map_row must be a function"),
        ({"map_row": lambda row: row.numpy()}, "tf.numpy_function"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_option_is_refused_with_the_cure(options, words):
    with pytest.raises(ConfigError, match=words):
        from_columns(count=[1, 2]).to_tf("count", batch_size=2, **options)


def test_images_of_unequal_size_name_the_cure():
    pngs = [tf().io.encode_png(np.ones((size, 2, 1), "uint8")).numpy() for size in (2, 2, 3)]
    shard = from_columns(png=pngs)
    first = next(iter(shard.to_tf("png", batch_size=2, map_row=tf().io.decode_png)))
    padded = next(iter(shard.to_tf("png", batch_size=3, map_row=tf().io.decode_png, pad=True)))
    assert (first.shape, padded.shape) == ((2, 2, 2, 1), (3, 3, 2, 1))
    with pytest.raises(tf().errors.InvalidArgumentError, match=r"tf\.image\.resize"):
        list(shard.to_tf("png", batch_size=3, map_row=tf().io.decode_png))


def test_whole_numbers_that_a_matrix_would_round_need_an_input_of_their_own():
    shard = from_columns(small=[1, 2**24], big=[1, 2**24 + 1], time=[MOMENT.replace(year=2024)] * 2)
    (batch,) = shard.to_tf({"id": "big", "rest": ["small", "time"]}, batch_size=2)
    assert batch["id"].numpy().tolist() == [1, 2**24 + 1]
    with pytest.raises(ConfigError, match=r"'big' holds whole numbers"):
        shard.to_tf(["small", "big"], batch_size=2)


def test_wide_sparse_vectors_are_never_made_dense():
    from pyspark.ml.linalg import Vectors

    shard = from_columns(v=[Vectors.sparse(1 << 26, {at: 2.0}) for at in range(50)], n=[1.0] * 50)
    tracemalloc.start()
    (batch,) = shard.to_tf(["n", "v"], batch_size=50, sparse=True)
    shard.to_tf("v", batch_size=1)
    cells = shard.to_pandas()["v"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 26
    assert batch.indices.numpy()[-2:].tolist() == [[49, 0], [49, 50]]
    assert cells[3].indices.tolist() == [3]


def test_a_wide_vector_from_to_pandas_still_serves_as_an_array():
    from pyspark.ml.linalg import Vectors

    cells = from_columns(v=[Vectors.sparse(5000, {at: 2.0}) for at in range(3)]).to_pandas()["v"]
    np.testing.assert_equal(np.stack(cells), 2 * np.eye(3, 5000))
    assert (cells[0].sum(), cells[0].shape) == (2, (5000,))
    assert (np.sum(cells[1] != 0), (cells[1] * 2)[:2].tolist(), cells[1][np.int64(1)]) == (
        1,
        [0, 4],
        2,
    )
    with pytest.raises(ValueError, match="read-only"):
        cells[1].fill(0)


def test_the_types_of_pandas_become_those_of_spark():
    import pandas as pd

    shard = from_columns(
        kind=pd.Categorical(["a", "b"]),
        byte=np.array([200, 1], "uint8"),
        maybe=pd.array([1, None], "Int64"),
        time=pd.to_datetime([1, 2], unit="s"),
        image=[np.ones((2, 2)), np.zeros((2, 2))],
    )
    names = ("kind", "byte", "maybe", "time", "image")
    (batch,) = shard.to_tf({x: x for x in names}, batch_size=2, fill={"maybe": 5})
    assert [batch[name].numpy().tolist()[0] for name in names] == [
        *(b"a", 200, 1, 1_000_000),
        [[1, 1], [1, 1]],
    ]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Shard.from_pandas([1]), "takes a pandas.DataFrame"),
        (lambda: from_columns(a=[]), "no rows"),
        (lambda: from_columns(a=[1, "b"]), "'a' has no one type"),
        (lambda: from_columns(a=[1, 2]).split(1), "between 0 and 1"),
        (lambda: from_columns(a=[1, 2]).split(0.01), "leaves one part empty"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_shard_that_cannot_be_made_is_refused(make, words):
    with pytest.raises(ConfigError, match=words):
        make()
