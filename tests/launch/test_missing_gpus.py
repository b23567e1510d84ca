"""A machine that names GPUs which TensorFlow does not find, and a driver that loads a result."""

import io
import os
import pickle

import pytest

from spark_tf_runner import ConfigError, MirroredStrategyRunner
from spark_tf_runner._base import gpu_facts
from spark_tf_runner._shipping import unpacking
from tests.keras import small_models

GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
WHERE = [
    pytest.param({}, id="in this process"),
    pytest.param({"timeout": 120}, id="in a worker", marks=pytest.mark.sweep),
]


@pytest.fixture
def missing_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    monkeypatch.delenv(gpu_facts.STAND_INS, raising=False)


def train():
    return small_models.fitted(small_models.dense(), *small_models.rows(4), epochs=1)["history"]


@pytest.mark.parametrize("options", WHERE)
def test_with_use_gpu_true_fit_refuses_with_the_cure(missing_gpu, options):
    with pytest.raises(ConfigError, match=r"sees none of this worker's 1 GPU.*runner\[gpu\]"):
        MirroredStrategyRunner(1, local_mode=True, use_gpu=True, **options).run(train)


@pytest.mark.parametrize("options", WHERE)
def test_by_default_it_trains_with_a_warning(missing_gpu, options):
    runner = MirroredStrategyRunner(1, local_mode=True, **options)
    assert len(runner.run(train)["loss"]) == 1
    assert ["sees none" in each for each in runner.last_run.warnings] == [True]


class ReadsTheSetting:
    """It loads as what TensorFlow would read if a tensor of the result started it."""

    def __reduce__(self):
        return os.getenv, (GROWTH,)


@pytest.mark.fast
@pytest.mark.parametrize(("own", "while_loading"), [(None, "true"), ("false", "false")])
def test_gpu_memory_grows_while_a_result_loads_unless_the_user_has_chosen(
    monkeypatch, own, while_loading
):
    monkeypatch.delenv(GROWTH, raising=False)
    if own:
        monkeypatch.setenv(GROWTH, own)
    assert unpacking.load_result(io.BytesIO(pickle.dumps(ReadsTheSetting()))) == while_loading
    assert os.environ.get(GROWTH) == own


@pytest.mark.fast
def test_a_run_loads_its_result_that_way(stand_in, monkeypatch):
    monkeypatch.delenv(GROWTH, raising=False)
    runner = MirroredStrategyRunner(2, local_mode=True, use_gpu=False)
    assert runner.run(lambda: ReadsTheSetting()) == "true"
