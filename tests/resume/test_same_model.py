"""A named run that was cut in mid-epoch goes on, at any size, and ends as an unbroken one does."""

import os
import shutil

import pandas as pd
import pytest

from spark_tf_runner import MirroredStrategyRunner, Shard, TrainingError, get_context
from tests.keras.reference import assert_equal
from tests.resume import cases

pytestmark = pytest.mark.slow
ALL = [each for each in cases.CASES if each in os.environ.get("CASES", each)]
NAMES = [each for each in ALL if each not in cases.OF_EACH_RANK]


def run(slots, folder, *, cuts=False, names=NAMES, max_restarts=0):
    """If it `cuts`, then only in its first attempt."""

    def train(shard):
        return cases.run_all(shard, names, cuts=cuts and not get_context().attempt)

    shard = Shard.from_pandas(pd.DataFrame({"x": list(cases.X), "y": cases.Y[:, 0]}))
    options = {"storage_path": folder, "name": "cases", "save_every": 1e-6}
    runner = MirroredStrategyRunner(slots, local_mode=True, max_restarts=max_restarts, **options)
    return runner.run(train, shard=shard), runner.last_run


def assert_it_went_on(name, results, unbroken):
    (result, steps), (expected, all_steps) = results[name], unbroken[name]
    assert steps == all_steps[all_steps.index(200 + cases.CASES[name][1]) :]
    assert_equal(result, expected)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(2, tmp_path_factory.mktemp("unbroken"))[0]


@pytest.fixture(scope="module")
def left_behind(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cut")
    with pytest.raises(TrainingError, match=r"(?s)CutError.*pass name='cases'\.$"):
        run(2, folder, cuts=True)
    return folder


@pytest.fixture(scope="module", params=[2, 1, pytest.param(3, marks=pytest.mark.sweep)])
def resumed(request, left_behind, tmp_path_factory):
    folder = shutil.copytree(left_behind, tmp_path_factory.mktemp("resumed") / "copy")
    return request.param, *run(request.param, folder), folder


@pytest.mark.parametrize("name", NAMES)
def test_it_makes_only_the_missing_steps_and_ends_the_same(unbroken, resumed, name):
    assert_it_went_on(name, resumed[1], unbroken)


@pytest.mark.parametrize(
    "names", [cases.OF_EACH_RANK, pytest.param(NAMES, marks=pytest.mark.sweep)], ids=["own", "all"]
)
def test_a_restart_within_a_run_ends_the_same(tmp_path, names):
    """It trusts its own state, and so reads less of the input again than a later run does."""
    expected, _ = run(2, tmp_path, names=names)
    results, _ = run(2, tmp_path, names=names, cuts=True, max_restarts=1)
    for name in names:
        assert_it_went_on(name, results, expected)


def test_it_warns_of_nothing_and_removes_its_state(resumed):
    _, _, record, folder = resumed
    about_resuming = [
        each for each in record.warnings if "starts again" in each or "goes on" in each
    ]
    assert (record.name, about_resuming, os.listdir(folder)) == ("cases", [], [])
