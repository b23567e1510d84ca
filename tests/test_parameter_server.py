"""Asynchronous training with `ParameterServerRunner`, in local mode and on Spark."""

import json
import os
import signal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

from spark_tf_runner import ConfigError, ParameterServerRunner, Shard, TrainingError, get_context
from tests import watching
from tests.keras import small_models


def kill(role):
    """Call this on the chief of a local run. It kills the first process that has this role."""
    port = int(json.loads(os.environ["TF_CONFIG"])["cluster"][role][0].rpartition(":")[2])
    siblings = psutil.Process().parent().children()
    (victim,) = (each for each in siblings if port in watching.listening_ports(each.pid))
    victim.send_signal(signal.SIGKILL)


@pytest.fixture(scope="module")
def broken_run(tmp_path_factory):
    """A local run of 30 steps that loses its worker after step 10 and its ps after step 20."""

    def train():
        tf, _ = small_models.load()
        context, steps = get_context(), tf.Variable(0)
        manager = tf.train.CheckpointManager(
            tf.train.Checkpoint(steps=steps), context.storage_path, 2
        )
        manager.restore_or_initialize()
        step, first = tf.function(lambda: steps.assign_add(1)), int(steps.numpy())
        for done in range(first, 30, 10):
            if context.attempt == 0 and done:
                kill("worker" if done == 10 else "ps")
            for _ in range(10):
                context.coordinator.schedule(step)
            context.coordinator.join()
            manager.save()
        return {
            "attempt": context.attempt,
            "role": context.role,
            "first_step": first,
            "steps": int(steps.numpy()),
        }

    def evaluate(path):
        tf, _ = small_models.load()
        get_context().report(seen=tf.train.load_variable(path, "steps/.ATTRIBUTES/VARIABLE_VALUE"))

    storage = tmp_path_factory.mktemp("storage")
    options = {"storage_path": storage, "max_restarts": 1, "timeout": 180, "local_mode": True}
    runner = ParameterServerRunner(1, evaluator=evaluate, **options)
    return SimpleNamespace(**runner.run(train), record=runner.last_run)


@pytest.mark.slow
def test_a_lost_worker_comes_back_without_a_restart(broken_run):
    assert broken_run.first_step == 20  # The first attempt got through steps 10 to 20.


@pytest.mark.slow
def test_a_lost_ps_restarts_the_run_which_then_finishes(broken_run):
    assert (broken_run.attempt, broken_run.steps) == (1, 30)


@pytest.mark.slow
def test_the_record_names_the_lost_ps(broken_run):
    assert "Rank 2" in repr(broken_run.record).splitlines()[1]


@pytest.mark.slow
def test_the_function_runs_on_the_chief(broken_run):
    assert broken_run.role == "chief"


@pytest.mark.slow
def test_the_evaluator_sees_the_last_checkpoint(broken_run):
    assert broken_run.record.history["seen"][-1] == 30


@pytest.mark.slow
def test_tf_keras_fits_a_shard_as_one_process_would(monkeypatch):
    pytest.importorskip("tf_keras")

    def train(rows):
        _, keras = small_models.load()
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(rows.to_tf(["id"], ["id"], batch_size=3).repeat(), steps_per_epoch=1, epochs=2)
        return model.get_weights()[0].item()

    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    runner = ParameterServerRunner(1, local_mode=True, timeout=180)
    left = 1 - 0.1 * 2 * (1 + 4 + 9) / 3  # Each step leaves this much of the way to 1.
    rows = Shard.from_pandas(pd.DataFrame({"id": [1, 2, 3]}))
    np.testing.assert_allclose(runner.run(train, rows=rows), 1 - left**2, 1e-5)
    assert len(runner.last_run.history["loss"]) == 2


@pytest.mark.slow
def test_keras_3_fit_fails_at_once_and_points_to_what_works():
    with pytest.raises(ConfigError, match=r"custom loop.*tf-keras"):
        ParameterServerRunner(1, local_mode=True, timeout=180).run(
            lambda: small_models.dense().fit(*small_models.rows(8))
        )


@pytest.mark.sweep
def test_a_fit_goes_on_unless_it_has_been_edited(tmp_path):
    def train(rate, fails=False):
        tf, keras = small_models.load()

        def begin(epoch, logs):
            assert not (fails and epoch == 2)

        def rows(_):
            return tf.data.Dataset.from_tensor_slices(small_models.rows(8)).repeat().batch(4)

        model, given = small_models.dense(keras.optimizers.SGD(rate)), keras.utils.experimental
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
        history = model.fit(
            given.DatasetCreator(rows), epochs=3, steps_per_epoch=2, callbacks=callbacks
        )
        return history.epoch

    def run_and_keep_the_state(rate):
        raise ValueError(train(rate))

    options = {"storage_path": tmp_path, "name": "run", "env": {"TF_USE_LEGACY_KERAS": "1"}}
    runner = ParameterServerRunner(1, local_mode=True, **options)
    with pytest.raises(TrainingError, match="AssertionError"):
        runner.run(train, rate=0.1, fails=True)
    with pytest.raises(TrainingError, match=r"ValueError: \[0, 1, 2\]"):
        runner.run(run_and_keep_the_state, rate=0.2)
    assert runner.run(train, rate=0.1) == [2]
