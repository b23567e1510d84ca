"""State of another model or other data is refused, and where some is lost, fit starts over."""

import itertools
import json
import re
import shutil
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from spark_tf_runner import ConfigError, MirroredStrategyRunner, Shard, TrainingError, get_context
from tests.keras import small_models
from tests.keras.reference import assert_equal
from tests.resume import edits, stored

X, Y = small_models.rows(32)
FRAME = pd.DataFrame({"x": list(X), "y": Y[:, 0], "words": [["a"] * (at % 3) for at in range(32)]})


def runner_in(folder, **options):
    options = {"name": "run", "save_every": 1e-6, **options}
    return MirroredStrategyRunner(1, local_mode=True, storage_path=folder, **options)


def train(fails=False, data=lambda: (X, Y), build=small_models.dense, more=list, **options):
    with_weights = options.pop("with_weights", False)
    _, keras = small_models.load()
    small_models.seed(1)

    def step(batch, logs):
        if fails and int(model.optimizer.iterations) == 6:
            raise RuntimeError("This run is meant to fail.")

    model, given = build(), data()
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=step), *more()]
    options = {"epochs": 2, **({"batch_size": 8} if len(given) > 1 else {}), **options}
    epochs = model.fit(*given, verbose=0, callbacks=callbacks, **options).epoch
    return model.get_weights() if with_weights else epochs


def fail(folder, **arguments):
    with pytest.raises(TrainingError, match="meant to fail"):
        runner_in(folder).run(train, fails=True, **arguments)


def shard_of(frame):
    return lambda: [Shard.from_pandas(frame).to_tf("x", "y", batch_size=8, shuffle=True)]


def stream_of(x):
    return lambda: [small_models.load()[0].data.Dataset.from_tensor_slices((x, Y)).batch(8)]


def scheduled(**params):
    def callbacks():
        _, keras = small_models.load()
        return [keras.callbacks.LearningRateScheduler(lambda epoch: params["rate"])]

    return callbacks


def stopping_by_a_score(sign):
    def add_score(epoch, values):  # The logs need not be called so.
        values["score"] = sign * values["loss"]

    def callbacks():
        kinds = small_models.load()[1].callbacks
        stopping = kinds.EarlyStopping("score", mode="min")
        return [kinds.LambdaCallback(on_epoch_end=add_score), stopping]

    return callbacks


def with_rate(rate):
    return lambda: small_models.dense(small_models.load()[1].optimizers.SGD(rate))


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({}, {"build": lambda: small_models.dense(units=2)}, "Dense.units was 1 and is now 2"),
        ({}, {"build": with_rate(0.2)}, "SGD.learning_rate was 0.1 and is now 0.2"),
        ({"more": scheduled(rate=0.1)}, {"more": scheduled(rate=0.2)}, "params has changed"),
        ({"more": stopping_by_a_score(1)}, {"more": stopping_by_a_score(-1)}, "sign was 1"),
        ({}, {"batch_size": 4}, "the batch size of the input was 8 and is now 4"),
        ({}, {"data": lambda: (X[1:], Y[1:])}, "rows of the input was 32 and is now 31"),
        ({}, {"data": lambda: (X, -Y)}, "the content of the input has changed"),
        (
            {"data": shard_of(FRAME)},
            {"data": shard_of(FRAME.assign(y=1.0))},
            "DataFrame .* has changed",
        ),
        ({"data": stream_of(X)}, {"data": stream_of(-X)}, "the content of the input has changed"),
        ({}, {"epochs": 1}, "epochs was 2 and is now 1"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_kept(tmp_path, before, after, reason):
    fail(tmp_path, **before)
    file = tmp_path / "spark-tf-runner-run" / "fit-0-rank-0.zip"
    content = file.read_bytes()
    with pytest.raises(ConfigError, match=f"{reason}.* choose another name"):
        runner_in(tmp_path).run(train, **after)
    assert (list(file.parent.glob("*.zip")), file.read_bytes()) == ([file], content)


def test_a_damaged_state_is_refused_and_kept(tmp_path):
    (file := tmp_path / "spark-tf-runner-run" / "fit-0-rank-0.zip").parent.mkdir()
    file.write_bytes(b"PK")
    with pytest.raises(ConfigError, match="it is damaged"):
        runner_in(tmp_path).run(train)
    assert file.read_bytes() == b"PK"


def test_an_unnamed_run_says_which_name_goes_on_and_may_then_train_longer(tmp_path, caplog):
    runner = runner_in(tmp_path, name=None)
    with pytest.raises(TrainingError) as caught:
        runner.run(train, fails=True)
    assert str(caught.value).endswith(f"pass name={runner.last_run.name!r}.")
    assert runner_in(tmp_path, name=runner.last_run.name).run(train, epochs=3) == [0, 1, 2]
    assert "goes on from epoch 2, step 3." in caplog.text


def with_tensorflows_noise():
    tf, keras = small_models.load()
    noise = keras.layers.Lambda(lambda a: a + tf.random.gamma(tf.shape(a), 2.0), output_shape=(5,))
    return small_models.dense(middle=[noise])


def keeping_an_object():
    class Timer(small_models.load()[1].callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.scores = pd.Series([batch])
            self.model.stop_training = len(self.scores) > 1

    return [Timer()]


def freezing():
    class Freezing(small_models.load()[1].callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.layers[-1].trainable = epoch == 0

    return [Freezing()]


def generator_of(y):
    return lambda: [((X[at : at + 8], y[at : at + 8]) for at in itertools.cycle(range(0, 32, 8)))]


LATER_LABELS = {"data": generator_of(np.concatenate([Y[:8], -Y[8:]]))}


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({"build": with_tensorflows_noise}, {}, "TensorFlow's RandomGamma"),
        ({"more": keeping_an_object}, {}, "it cannot keep Timer.scores"),
        ({"more": freezing}, {}, "has changed the attribute trainable"),
        ({"data": generator_of(Y), "steps_per_epoch": 4}, LATER_LABELS, "are not as they were"),
        ({"data": shard_of(FRAME)}, {"data": shard_of(FRAME[::-1])}, "the order of the rows"),
    ],
)
def test_what_cannot_be_restored_is_done_again(tmp_path, before, after, reason):
    fail(tmp_path, **before)
    content = (tmp_path / "spark-tf-runner-run" / "fit-0-rank-0.zip").read_bytes()
    runner, today = runner_in(tmp_path), {**before, **after, "with_weights": True}

    def train_and_look():
        weights = train(**today)
        return weights, [each.read_bytes() for each in tmp_path.glob("*/set-aside-*")]

    weights, set_aside = runner.run(train_and_look)
    assert re.search(f"from its beginning, because .*{reason}", "".join(runner.last_run.warnings))
    assert set_aside == [content]
    assert_equal(weights, runner.run(train, **today))


@pytest.mark.parametrize(
    ("number", "left_out"), [(1, "anything but the variables' shapes"), (2, "the step"), (3, "")]
)
def test_state_of_each_format_resumes(tmp_path, number, left_out):
    """Format 1 is what two workers of commit 83dbf7b left."""
    (sample,) = Path(__file__).with_name("samples").glob(f"format-{number}/spark-tf-runner-*")
    with zipfile.ZipFile(sample / "fit-1-rank-0.zip") as archive:
        assert json.loads(archive.read("state.json"))["format"] == number
    shutil.copytree(sample, tmp_path / sample.name)
    name = sample.name.removeprefix("spark-tf-runner-")
    # Other versions of the libraries may trace another step, and that would rightly be refused.
    is_comparable = number < 3 or stored.versions() == stored.VERSIONS_OF_FORMAT_3
    runner = runner_in(tmp_path, name=name, verify="error" if is_comparable else "off")
    state, epochs = runner.run(stored.train)
    assert (epochs, list(tmp_path.iterdir())) == ([3, 4], [])
    assert str(runner.last_run).partition("Could not compare ")[2].startswith(left_out)
    assert_equal(state, runner_in(tmp_path).run(stored.train)[0])


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_dataset_is_not_read_again_for_its_finished_epochs(shuffles):
    from spark_tf_runner._input.pipelines import replay

    small_models.seed(1)
    (dataset,) = stream_of(X)()
    needed = replay.needed_by(dataset.shuffle(4) if shuffles else dataset, continues=False)
    assert needed is (replay.Replay.OPEN if shuffles else replay.Replay.NOTHING)


def test_a_slow_input_that_is_read_again_is_no_stall(tmp_path):
    def train():
        _, keras = small_models.load()
        is_replaying = [get_context().attempt > 0]

        def batches():
            while True:
                time.sleep(0.1 * is_replaying[0])
                yield X[:8], Y[:8]

        def begin(epoch, logs):
            is_replaying[0] = False
            assert (epoch, get_context().attempt) != (3, 0)

        callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
        model = small_models.dense()
        return model.fit(batches(), steps_per_epoch=15, epochs=4, callbacks=callbacks).epoch

    runner = runner_in(tmp_path, stall_timeout=3, max_restarts=1, save_every=300)
    assert (runner.run(train), runner.last_run.attempts) == ([0, 1, 2, 3], 2)


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (lambda keras: [], "nothing to keep"),
        (lambda keras: [3], "cannot keep a int"),
        (lambda keras: [keras.Sequential([keras.layers.Dense(1)])], "Sequential that is not built"),
    ],
)
def test_a_loop_refuses_what_it_could_not_put_back(tmp_path, keep, message):
    def loop():
        return list(get_context().resumable(range(2), *keep(small_models.load()[1])))

    with pytest.raises(ConfigError, match=message):
        runner_in(tmp_path).run(loop)


def test_enumerate_around_a_loop_is_pointed_out(tmp_path):
    def loop(fails):
        for _, item in enumerate(get_context().resumable(range(3), {})):
            assert not (fails and item == 2)

    runner = runner_in(tmp_path)
    with pytest.raises(TrainingError):
        runner.run(loop, fails=True)
    with pytest.raises(ConfigError, match=r"enumerate\(\) around it counts from 0"):
        runner.run(loop, fails=False)


@pytest.mark.parametrize(("edit", "reason"), [({"power": 4}, "power"), ({"rate": 0.2}, "rate")])
def test_a_loop_whose_step_was_edited_is_refused(tmp_path, edit, reason):
    def loop(fails=False, power=2, rate=0.1):
        tf, keras = small_models.load()
        weight, optimizer = tf.Variable(1.0), keras.optimizers.SGD(rate)

        def step():
            with tf.GradientTape() as tape:
                loss = weight**power
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

        for number in get_context().resumable(range(4), weight, optimizer):
            assert not (fails and number == 3)
            step()
            get_context().report(step=number)
        return float(weight)

    runner = runner_in(tmp_path)
    with pytest.raises(TrainingError):
        runner.run(loop, fails=True)
    with pytest.raises(ConfigError, match=f"{reason} was"):
        runner.run(loop, **edit)
    assert runner.run(loop) == pytest.approx(0.8**4)
    assert runner.last_run.history["step"] == [3]


LOOP = """
import time, types
import keras, tensorflow as tf
from spark_tf_runner import get_context

def train(fails):
    weight, optimizer, decay, floor = tf.Variable(1.0), keras.optimizers.SGD(), 0.5, 0.01
    began, settings, scale = time.perf_counter(), types.SimpleNamespace(power=2), 1.0
    for number in get_context().resumable(range(4), weight, optimizer):
        assert not (fails and number == 3)
        rates, scale = {"now": 0.1}, scale * 1
        rates["now"] = 0.2 * decay**number if number > 0 else 0.25
        optimizer.learning_rate = rates["now"] * scale
        with tf.GradientTape() as tape:
            loss = weight**settings.power
        if loss < floor:
            break
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
        took = time.perf_counter() - began
        get_context().report(step=number, took=took)
        if number % 2 == 0:
            print(number)
    return float(weight)
"""


@pytest.mark.matrix  # That has another Python.
def test_a_loops_body_is_compared_as_far_as_its_training_depends_on_it(tmp_path):
    runner = runner_in(tmp_path)
    with pytest.raises(TrainingError):
        runner.run(edits.train_from, source=LOOP, fails=True)
    for old, new, reason in [
        ("= weight**", "= 2 * weight**", "the loop's body"),
        ("number > 0", "number > 1", "the loop's body"),
        ("power=2", "power=4", "settings.power was 2"),
        ("), 1.0", "), 2.0", "scale was 1.0"),
        ("else 0.25", "else 0.3", "the loop's body"),
        ("0.5, 0.01", "0.9, 0.01", "decay was 0.5"),
        ("0.5, 0.01", "0.5, 0.2", "floor was 0.01"),
    ]:
        with pytest.raises(ConfigError, match=reason):
            runner.run(edits.train_from, source=LOOP.replace(old, new), fails=False)
    harmless = LOOP.replace("took=took", "ms=1000 * took").replace("loss", "error")
    harmless = harmless.replace("% 2", "% 3")
    result = runner.run(edits.train_from, source=harmless, fails=False)
    assert result == pytest.approx(0.5 * 0.8 * 0.9 * 0.95)
    assert runner.last_run.history["step"] == [3]


def test_a_memory_mapped_array_that_a_callback_reads_is_compared(tmp_path):
    def more():
        rates = np.load(tmp_path / "rates.npy", mmap_mode="r")
        return [small_models.load()[1].callbacks.LearningRateScheduler(lambda n: float(rates[n]))]

    np.save(tmp_path / "rates.npy", [0.1, 0.2])
    fail(tmp_path, more=more)
    np.save(tmp_path / "rates.npy", [0.3, 0.2])
    with pytest.raises(ConfigError, match="rates has changed"):
        runner_in(tmp_path).run(train, more=more)


def test_a_closures_variable_is_kept_though_keras_has_an_attribute_of_its_name(tmp_path):
    def more():
        params = {"rate": 0.2}

        def halve(epoch):
            params["rate"] /= 2
            return params["rate"]

        return [small_models.load()[1].callbacks.LearningRateScheduler(halve)]

    fail(tmp_path, more=more, epochs=3)
    runner, options = runner_in(tmp_path), {"more": more, "epochs": 3, "with_weights": True}
    assert_equal(runner.run(train, **options), runner.run(train, **options))


def test_a_closed_file_within_a_callbacks_reach_does_no_harm(tmp_path):
    np.savez(tmp_path / "rows.npz", x=X)
    with np.load(tmp_path / "rows.npz") as data:
        pass

    def more():
        return [small_models.load()[1].callbacks.LambdaCallback(on_train_end=lambda logs: data)]

    assert runner_in(tmp_path).run(train, more=more) == [0, 1]


def test_outside_a_run_a_resumable_loop_is_a_plain_one():
    assert list(get_context().resumable(range(3), {})) == [0, 1, 2]
