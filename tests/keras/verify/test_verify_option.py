"""The `verify` option, as the caller sees it. `verify_cases` has what the checks find."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from spark_tf_runner import ConfigError, MirroredStrategyRunner, get_context
from tests.keras import small_models


def _everything_that_a_check_could_touch():
    tf, keras = small_models.load()
    small_models.seed(3)
    outside, draws, read = tf.Variable(0.0), tf.random.Generator.from_seed(1), []

    class Stateful(keras.layers.Layer):
        calls = 0

        def call(self, x):
            self.calls += tf.executing_eagerly()
            outside.assign_add(1.0)
            noise = tf.random.normal(tf.shape(x), seed=1) + draws.normal(tf.shape(x))
            return x + 0.1 * noise + 0 * np.random.rand() * random.random()

    def batches():
        for start in range(0, 72, 24):
            read.append(start)
            yield tuple(each[start : start + 24] for each in small_models.rows(72))

    seen = []
    for eager in (False, True):
        layers = keras.layers
        spectral = layers.SpectralNormalization(layers.Dense(3))
        middle = [layers.Dropout(0.5), layers.BatchNormalization(), spectral, Stateful()]
        model = small_models.dense(keras.optimizers.Adam(0.01), middle=middle, run_eagerly=eager)
        history = model.fit(batches(), verbose=0).history
        state = [each.numpy() for each in (*model.variables, *model.optimizer.variables)]
        seen.append([history, state, middle[-1].calls])
    generators = [random.random(), np.random.rand(), float(tf.random.normal(()))]
    return get_context().all_gather([seen, read, generators, outside.numpy(), draws.state.numpy()])


@pytest.fixture(scope="module")
def runs():
    """The result and the record of the same function, with the checks and without."""
    runners = {
        how: MirroredStrategyRunner(2, local_mode=True, verify=how) for how in ("error", "off")
    }
    return {
        how: (runner.run(_everything_that_a_check_could_touch), runner.last_run)
        for how, runner in runners.items()
    }


@pytest.mark.slow
def test_the_checks_leave_no_trace(runs):
    np.testing.assert_equal(runs["error"][0], runs["off"][0])


@pytest.mark.slow
def test_a_correct_run_gets_no_warning_but_that_of_its_eager_step(runs):
    assert ["runs eagerly" in each for each in runs["error"][1].warnings] == [True]


@pytest.mark.slow
def test_the_summary_says_what_was_checked(runs):
    assert (
        "Checked the ranks' steps and settings against each other, and their variables: "
        "no difference."
    ) in repr(runs["error"][1])
    assert "Not checked: verify is off." in repr(runs["off"][1])


def _a_search_without_a_seed(path=None):
    """Each rank has a study of its own, which picks another learning rate."""
    import optuna

    def objective(trial):
        rate = trial.suggest_float("rate", 0.01, 0.3, log=True)
        model = small_models.dense(small_models.load()[1].optimizers.SGD(rate))
        try:
            return model.fit(*small_models.rows(32), verbose=0).history["loss"][-1]
        finally:
            if path:
                path.write_text(str(int(model.optimizer.iterations)))

    optuna.create_study().optimize(objective, n_trials=2)


@pytest.mark.slow
def test_with_warn_the_run_goes_on_after_one_warning():
    runner = MirroredStrategyRunner(2, local_mode=True, verify="warn")
    runner.run(_a_search_without_a_seed)
    assert ["learning_rate of model.optimizer" in x for x in runner.last_run.warnings] == [True]


class TestByDefaultADifference:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        path = tmp_path_factory.mktemp("error") / "steps"
        runner = MirroredStrategyRunner(2, local_mode=True, max_restarts=1)
        with pytest.raises(ConfigError) as raised:
            runner.run(_a_search_without_a_seed, path=path)
        return SimpleNamespace(
            error=str(raised.value), record=runner.last_run, steps=path.read_text()
        )

    def test_is_named(self, run):
        assert "the learning_rate of model.optimizer is" in run.error

    def test_stops_the_run_before_the_first_update(self, run):
        assert run.steps == "0"

    def test_is_not_retried(self, run):
        assert run.record.attempts == 1

    def test_is_in_the_runs_summary(self, run):
        assert "learning_rate of model.optimizer differs between the ranks" in repr(run.record)


def _custom_loop(*, sums, goes_on=False):
    tf, _ = small_models.load()
    strategy, weight = tf.distribute.get_strategy(), tf.Variable(1.0, name="level")

    def step():
        own = tf.constant(0.5 * get_context().rank)
        weight.assign_sub(
            tf.distribute.get_replica_context().all_reduce("SUM", own) if sums else own
        )

    strategy.run(step)
    if sums and get_context().is_chief:
        weight.assign(2 * weight)  # As when the best weights are loaded, to be returned.
    if goes_on:
        strategy.run(step)
    globals()["_kept"] = weight
    return float(weight)


def test_the_weights_of_a_custom_loop_are_compared_unless_they_were_assigned_afterwards():
    runner = MirroredStrategyRunner(2, local_mode=True)
    assert runner.run(_custom_loop, sums=True) == 1
    with pytest.raises(ConfigError, match="returned, 'level' on rank 1 differs"):
        runner.run(_custom_loop, sums=True, goes_on=True)
    with pytest.raises(
        ConfigError, match=r"returned, 'level' on rank 1 differs .* by up to 0\.5\."
    ):
        runner.run(_custom_loop, sums=False)


@pytest.mark.fast
def test_an_unknown_setting_is_refused():
    with pytest.raises(ConfigError, match="verify must be 'warn', 'error' or 'off'; got True"):
        MirroredStrategyRunner(2, verify=True)
