"""Calls from several threads at once give right results and leave the process as they found it."""

import os
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FunctionType

import numpy as np
import pytest

import spark_tf_runner
from spark_tf_runner import MirroredStrategyRunner, predict
from spark_tf_runner._base.options import Options
from spark_tf_runner._launch import machine
from tests.keras import small_models

X, Y = small_models.rows(8)


def installed_patches():
    """Return the names in Keras and TensorFlow that lead to a function of this package."""
    ours, found = str(Path(spark_tf_runner.__file__).parent) + os.sep, set()
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith(("keras", "tf_keras", "tensorflow")):
            continue
        members = list(vars(module).values())
        for owner in (module, *(each for each in members if issubclass(type(each), type))):
            for name, value in list(vars(owner).items()):
                if type(value) is FunctionType and value.__code__.co_filename.startswith(ours):
                    found.add(f"{owner.__name__}.{name}")
    return found


def process_state():
    return {
        "patches": installed_patches(),
        "warning filters": list(warnings.filters),
        "warning display": (warnings.showwarning, warnings._showwarnmsg_impl),
        "environment": dict(os.environ),
        "streams": (sys.stdout, sys.stderr),
    }


def shifted_by(offset):
    """Return a model with a class of its own, which has the same name for every offset."""
    _, keras = small_models.load()

    class Shift(keras.layers.Layer):
        def call(self, x):
            return x + offset

    return small_models.dense(middle=[Shift()])


def call_overlapping(first, second, monkeypatch):
    """Call both in threads, so that the one to begin saving a model first also ends first.

    That is the order in which undoing a change puts back what the other thread had changed.
    """
    _, keras = small_models.load()
    save = keras.Model.__reduce__
    first_saves, second_saves, first_ended = (threading.Event() for _ in range(3))

    def save_in_turn(model):
        if not first_saves.is_set():
            first_saves.set()
            second_saves.wait(1)  # It never does if the two threads are kept apart.
        else:
            second_saves.set()
            first_ended.wait(60)
        return save(model)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(keras.Model, "__reduce__", save_in_turn)
        one = pool.submit(first)
        one.add_done_callback(lambda _: first_ended.set())
        assert first_saves.wait(60), one.exception(0)
        other = pool.submit(second)
        return one.result(), other.result()


def reduce_model(model):
    from spark_tf_runner._keras.results import result_pickling

    return result_pickling.reduce_model(model)


@pytest.fixture
def models():
    made = [shifted_by(1.0), shifted_by(-5.0)]
    reduce_model(made[0])  # What this imports may add warning filters of its own.
    return made


def test_pickling_in_two_threads_leaves_the_process_as_it_was(models, monkeypatch):
    before = process_state()
    call_overlapping(*(lambda m=m: reduce_model(m) for m in models), monkeypatch)
    assert process_state() == before


def test_each_thread_gets_the_archive_of_its_own_model(models, monkeypatch):
    calls = (lambda m=m: reduce_model(m) for m in models)
    for model, (load, arguments) in zip(models, call_overlapping(*calls, monkeypatch), strict=True):
        assert load.__name__ == "rebuild_keras_object"
        np.testing.assert_allclose(load(*arguments)(X), model(X), atol=1e-6)


def test_runs_that_overlap_leave_the_process_as_it_was(tmp_path):
    """The first run stays in this process, and ends while the second is still going."""

    def wait_for(name):
        deadline = time.monotonic() + 120
        while not (tmp_path / name).exists():
            assert time.monotonic() < deadline, name
            time.sleep(0.05)

    def train():
        small_models.seed(1)
        return small_models.fitted(small_models.dense(), X, Y)["history"]["loss"]

    def train_in_turn(began, after):
        (tmp_path / began).touch()
        wait_for(after)
        return train()

    def run(function, **keywords):
        return MirroredStrategyRunner(1, local_mode=True, use_gpu=False).run(function, **keywords)

    expected = run(train)
    before = process_state()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, train_in_turn, began="first", after="second")
        first.add_done_callback(lambda _: (tmp_path / "first ended").touch())
        wait_for("first")
        second = pool.submit(run, train_in_turn, began="second", after="first ended")
        np.testing.assert_allclose([first.result(), second.result()], [expected] * 2, atol=1e-5)
    assert process_state() == before


def test_a_run_in_this_process_hides_no_gpu_from_a_run_in_another_thread(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")

    def look():
        with ThreadPoolExecutor(1) as pool:
            for_another_run = pool.submit(machine.available_gpus, None, Options()).result()
        return os.environ["CUDA_VISIBLE_DEVICES"], for_another_run

    assert MirroredStrategyRunner(1, local_mode=True, use_gpu=False).run(look) == ("", ["5", "6"])


def test_predict_in_two_threads_scores_each_model_and_leaves_no_trace(spark, models, monkeypatch):
    rows = spark.createDataFrame(list(enumerate(X.tolist())), ["id", "x"]).coalesce(1)
    predict(models[0], rows, features="x")  # What this imports may add warning filters.
    before = process_state()
    calls = (lambda m=m: predict(m, rows, features="x") for m in models)
    scored = call_overlapping(*calls, monkeypatch)
    assert process_state() == before
    for model, each in zip(models, scored, strict=True):
        found = [row.prediction for row in sorted(each.collect())]
        np.testing.assert_allclose(found, model(X)[:, 0], atol=1e-5)
