"""What a program does with a shard, on several workers, is what it does in one process.

One launch runs all the cases that pytest has selected for a layout.
"""

import contextlib
import functools
import os

import pytest

from spark_tf_runner import MirroredStrategyRunner, Shard
from tests.data.shard_cases import CASES, table
from tests.keras.case_running import run_cases
from tests.keras.reference import Reference, assert_equal
from tests.keras.small_models import load

TF_KERAS = {"TF_USE_LEGACY_KERAS": "1"}
LAYOUTS = {
    "2 workers on Spark": {"num_slots": 2},
    "3 local workers, from pandas": {"num_slots": 3, "local_mode": True},
    "tf-keras": {"num_slots": 2, "local_mode": True, "env": TF_KERAS},
}
pytestmark = pytest.mark.timeout(900)


def marks(layout, name):
    """CI runs each case on Spark, and those that depend on Keras with tf-keras too."""
    depends_on_keras = name.startswith(("adapt_learns", "a_feature", "a_boolean", "validation"))
    if layout == "2 workers on Spark":
        return [
            pytest.mark.slow,
            pytest.mark.starts_spark,
            *[pytest.mark.matrix] * depends_on_keras,
        ]
    return pytest.mark.slow if layout == "tf-keras" and depends_on_keras else pytest.mark.sweep


def run_on(rows, cases):
    return run_cases({name: functools.partial(case, rows) for name, case in cases.items()})


def on_a_shard_from_pandas(case):
    if os.environ.get("TF_USE_LEGACY_KERAS"):
        # In a graph, tf-keras's optimizers count the step that finds the end of a dataset.
        # Its dropout draws other numbers outside a graph, though.
        has_dropout = case is CASES["a_step_sees_the_rows_in_the_dataframes_order"]
        load()[0].config.run_functions_eagerly(not has_dropout)
    return case(Shard.from_pandas(table()))


def in_three_partitions(spark):
    """They have odd sizes, so the ranks do not simply hold every second row."""
    parts = (table()[start:stop] for start, stop in ((0, 13), (13, 38), (38, None)))
    return functools.reduce(
        lambda first, second: first.union(second),
        (spark.createDataFrame(each).coalesce(1) for each in parts),
    )


@pytest.fixture(scope="module")
def launch(request):
    """Gives a layout's outcome for each case, and one process's. It launches on first use."""
    chosen = [x.callspec.params for x in request.session.items if x.module is request.module]

    @functools.cache
    def reference(uses_tf_keras):
        names = {x["name"] for x in chosen if (x["layout"] == "tf-keras") == uses_tf_keras}
        cases = {name: functools.partial(on_a_shard_from_pandas, CASES[name]) for name in names}
        return stack.enter_context(Reference(cases, TF_KERAS if uses_tf_keras else {}))

    @functools.cache
    def get(layout):
        options, expected = LAYOUTS[layout], reference(layout == "tf-keras")
        cases = {x["name"]: CASES[x["name"]] for x in chosen if x["layout"] == layout}
        if options.get("local_mode"):
            rows = Shard.from_pandas(table())
        else:
            rows = in_three_partitions(request.getfixturevalue("spark"))
        runner = MirroredStrategyRunner(**options, stall_timeout=45, verify="error", logs="all")
        try:
            return runner.run(run_on, rows=rows, cases=cases), expected
        except Exception as error:
            return error, expected

    with contextlib.ExitStack() as stack:
        yield get


@pytest.mark.parametrize(
    ("layout", "name"), [pytest.param(x, y, marks=marks(x, y)) for x in LAYOUTS for y in CASES]
)
def test_every_rank_equals_one_process(launch, layout, name):
    outcomes, one_process = launch(layout)
    assert isinstance(outcomes, dict), str(outcomes)
    expected, values = one_process[name], outcomes[name]["values"]
    assert len(values) == LAYOUTS[layout]["num_slots"]
    for value in (expected, *values):
        assert not isinstance(value, str), value
    for rank, value in enumerate(values):
        assert_equal(value, expected, f"rank {rank} ")
