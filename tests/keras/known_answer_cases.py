"""Programs whose right answer is known without a reference. Each asserts it on every rank."""

import csv
import os
import secrets
import warnings
from unittest import mock

import numpy as np
import pytest

from spark_tf_runner import RunnerError, get_context
from tests.keras.fit_cases import large_table
from tests.keras.small_models import dense, fitted, load, nodes_of, numbered, rows, tally

CASES = {}


def case(function):
    """Registers a case that asserts its own answer."""
    CASES[function.__name__] = function
    return function


def _shared_folder():
    """A new folder whose path is the same on all ranks."""
    context = get_context()
    folder = os.path.join(context.all_gather(context.scratch_dir)[0], "shared")
    folder += context.all_gather(secrets.token_hex(4))[0]
    os.makedirs(folder, exist_ok=True)
    return folder


def _assert_same_everywhere(value):
    first, *others = get_context().all_gather(value)
    for other in others:
        np.testing.assert_equal(other, first)


def _each_row_once(model, *data, epochs=2, **options):
    """Fits a `tally` model, and asserts that each epoch saw each row once."""
    before = model.get_weights()[0]
    model.fit(*data, epochs=epochs, verbose=0, **options)
    np.testing.assert_allclose(model.get_weights()[0] - before, epochs, atol=1e-4)


@case
def unseeded_shuffles_see_each_row_once_in_a_new_order():
    import random

    tf, keras = load()
    model, firsts = tally(512), []
    random.seed(None)
    np.random.seed(None)
    tf.random.set_seed(None)

    class FirstBatch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.before = model.get_weights()[0]

        def on_train_batch_end(self, batch, logs=None):
            if batch == 0:
                firsts.append(tuple(np.flatnonzero(model.get_weights()[0] - self.before > 0.5)))

    data = tf.data.Dataset.from_tensor_slices(numbered(0, 512)).shuffle(512).batch(64)
    _each_row_once(model, data, callbacks=[FirstBatch()])
    _each_row_once(model, *numbered(0, 512), batch_size=64, shuffle=True, callbacks=[FirstBatch()])
    assert [len(each) for each in firsts] == [64] * 4
    assert len(set(firsts)) == 4


@case
def moving_statistics_are_the_mean_over_all_rows():
    _, keras = load()
    layer = keras.layers.BatchNormalization(momentum=0.5)
    model = keras.Sequential([keras.Input((4,)), layer, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x, y = rows(17)
    model.fit(x, y, batch_size=16, shuffle=False, verbose=0)
    expected = 0.25 * x[:16].mean(axis=0) + 0.5 * x[16]
    np.testing.assert_allclose(layer.moving_mean.numpy(), expected, atol=1e-5)
    _assert_same_everywhere(model.get_weights())


@case
def all_ranks_skip_a_step_that_overflows_on_one():
    _, keras = load()
    x, y = rows(12)
    for policy in ("mixed_float16", "mixed_bfloat16"):
        keras.mixed_precision.set_global_policy(policy)
        try:
            model = dense()
        finally:
            keras.mixed_precision.set_global_policy("float32")
        before = model.get_weights()
        if policy == "mixed_float16":
            model.fit(x, np.where(np.arange(12)[:, None] == 11, 3e4, y), shuffle=False, verbose=0)
            np.testing.assert_equal(model.get_weights(), before)
            assert float(model.optimizer.dynamic_scale.numpy()) == 2**14
        model.fit(x, y / 10, epochs=3, verbose=0)
        assert not np.array_equal(model.get_weights()[0], before[0])
        assert np.isfinite(model.get_weights()[0]).all()
        _assert_same_everywhere(model.get_weights())


@case
def pandas_generators_and_pydatasets_give_each_row_once():
    import pandas as pd

    _, keras = load()
    model, (x, y) = tally(23), numbered(0, 23)

    class Batches(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.on_epoch_end()

        def __len__(self):
            return 3

        def __getitem__(self, index):
            chosen = self.order[8 * index : 8 * index + 8]
            return x[chosen], y[chosen]

        def on_epoch_end(self):
            self.order = np.random.default_rng().permutation(23)

    _each_row_once(model, pd.DataFrame(x), pd.Series(y[:, 0]), batch_size=8)
    _each_row_once(model, Batches())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras's own, on reaching a generator's end.
        _each_row_once(model, ((x[at : at + 8], y[at : at + 8]) for at in (0, 8, 16)), epochs=1)


@case
def tfrecord_files_of_unequal_length_give_each_row_once():
    tf, _ = load()
    folder, model = _shared_folder(), tally(23)
    spans = {"all": range(23), "a": range(2), "b": range(2, 9), "c": range(9, 23)}
    if get_context().is_chief:
        for name, span in spans.items():
            with tf.io.TFRecordWriter(f"{folder}/{name}") as writer:
                for number in span:
                    writer.write(str(number).encode())
    get_context().barrier()
    by_file = tf.data.Options()
    by_file.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.FILE
    for names, options in ((["all"], None), ("abc", None), ("abc", by_file)):
        data = tf.data.TFRecordDataset([f"{folder}/{name}" for name in names])
        data = data.map(lambda text: (tf.strings.to_number(text)[None], tf.zeros(1))).batch(6)
        _each_row_once(model, data.with_options(options or tf.data.Options()))


@case
def own_datasets_of_unequal_length_give_each_row_once():
    tf, _ = load()
    context = get_context()
    bounds = np.cumsum([0, 24, *[36] * (context.world_size - 1)])
    model, mine = tally(bounds[-1]), numbered(*bounds[context.rank : context.rank + 2])
    off = tf.data.Options()
    off.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    data = tf.data.Dataset.from_tensor_slices(mine).batch(6)
    _each_row_once(model, data.with_options(off))
    _each_row_once(model, data)
    _each_row_once(model, *mine, batch_size=6)
    _each_row_once(
        model, tf.distribute.get_strategy().distribute_datasets_from_function(lambda _: data)
    )


def _written_once(*, on_all_ranks):
    tf, keras = load()
    folder, model = _shared_folder(), dense()
    writes = on_all_ranks or get_context().is_chief
    callbacks = [
        keras.callbacks.ModelCheckpoint(f"{folder}/epoch-{{epoch}}.keras"),
        keras.callbacks.CSVLogger(f"{folder}/log.csv"),
        keras.callbacks.TensorBoard(f"{folder}/board", histogram_freq=1),
    ]
    result = fitted(model, *rows(20), epochs=3, callbacks=callbacks if writes else None)
    if writes:
        model.save(f"{folder}/final.keras")
    get_context().barrier()
    saved = ["epoch-1.keras", "epoch-2.keras", "epoch-3.keras", "final.keras"]
    assert sorted(os.listdir(folder)) == ["board", *saved, "log.csv"]
    with open(f"{folder}/log.csv") as file:
        logged = [float(row["loss"]) for row in csv.DictReader(file)]
    np.testing.assert_allclose(logged, result["history"]["loss"], rtol=1e-6)
    (events,) = tf.io.gfile.glob(f"{folder}/board/train/events*")
    steps = [
        event.step
        for event in tf.compat.v1.train.summary_iterator(events)
        if any(value.tag == "epoch_loss" for value in event.summary.value)
    ]
    assert steps == [0, 1, 2]
    for name in saved[2:]:
        loaded = keras.models.load_model(f"{folder}/{name}")
        np.testing.assert_equal(loaded.get_weights(), result["weights"])


@case
def files_are_written_once_when_all_ranks_name_one_path():
    _written_once(on_all_ranks=True)


@case
def files_are_written_when_only_rank_0_has_the_callbacks():
    _written_once(on_all_ranks=False)


@case
def one_rank_stops_all_at_the_same_step():
    _, keras = load()
    context, model = get_context(), dense()

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 2

    last = context.rank == context.world_size - 1
    model.fit(*rows(40), batch_size=4, epochs=3, verbose=0, callbacks=[Stop()] if last else [])
    assert int(model.optimizer.iterations.numpy()) == 3
    x, y = rows(40)
    y[19] = np.nan
    guard = [keras.callbacks.TerminateOnNaN()]
    model.fit(x, y, batch_size=4, epochs=3, shuffle=False, verbose=0, callbacks=guard)
    assert int(model.optimizer.iterations.numpy()) == 3 + 5


@case
def batch_callbacks_add_at_most_a_vote_to_a_step():
    from spark_tf_runner._collectives.collective import Collective
    from spark_tf_runner._peers.group import PeerGroup

    _, keras = load()
    model, gather, vote = dense(), PeerGroup.all_gather, Collective.count

    def exchanges(steps, callback):
        """How many a fit makes outside its steps: in the peer group, and with the collective."""
        counts = [0, 0]

        def counted(at, function):
            def call(*args, **kwargs):
                counts[at] += 1
                return function(*args, **kwargs)

            return call

        with (
            mock.patch.object(PeerGroup, "all_gather", counted(0, gather)),
            mock.patch.object(Collective, "count", counted(1, vote)),
        ):
            model.fit(*rows(6 * steps), batch_size=6, verbose=0, callbacks=[callback])
        return np.array(counts)

    guard = keras.callbacks.TerminateOnNaN()
    own = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    exchanges(2, guard)
    assert list(exchanges(5, guard) - exchanges(2, guard)) == [0, 0]
    assert list(exchanges(5, own) - exchanges(2, own)) == [0, 3]
    assert model.train_function.programs[-1].costs.exchanges == 1


@case
def a_stop_flag_that_one_rank_set_before_the_first_step_stops_all_after_it():
    _, keras = load()
    model = dense()

    def stop(epoch, logs):
        model.stop_training = get_context().rank == 1

    callbacks = [keras.callbacks.TerminateOnNaN(), keras.callbacks.LambdaCallback(stop)]
    model.fit(*rows(40), batch_size=4, epochs=3, verbose=0, callbacks=callbacks)
    assert int(model.optimizer.iterations.numpy()) == 1


@case
def a_batch_callback_may_evaluate_on_any_ranks_but_must_not_wait_for_the_others_on_one():
    _, keras = load()
    context, model = get_context(), dense()

    def fit(calls, call):
        seen = []
        hook = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: calls and seen.append(call())
        )
        model.fit(*rows(8), batch_size=4, verbose=0, callbacks=[hook])
        return seen

    for evaluates in (True, context.is_chief):
        seen = fit(evaluates, lambda: model.evaluate(*rows(4), verbose=0)[0])
        if evaluates:
            x, y = rows(4)
            np.testing.assert_allclose(seen[-1], np.mean((model(x) - y) ** 2), rtol=1e-5)
    with pytest.raises(RunnerError, match="a call that needs all ranks"):
        fit(context.is_chief, context.barrier)


@case
def on_one_core_a_step_without_loops_runs_on_one_thread():
    from spark_tf_runner._keras.step import executor

    tf, keras = load()
    alone = len(tf.distribute.get_strategy().extended.worker_devices) == 1
    one_core = os.environ["TF_NUM_INTRAOP_THREADS"] == "1"
    recurrent = [keras.layers.Reshape((5, 1)), keras.layers.SimpleRNN(2)]
    for middle, expected in (([keras.layers.Dropout(0.5)], alone and one_core), (recurrent, False)):
        model = dense(middle=middle)
        model.fit(*rows(8), verbose=0)
        assert executor.suits_one_thread(each.op for each in nodes_of(model)) == expected


@case
def inside_alone_each_rank_trains_models_of_its_own():
    _, keras = load()
    context = get_context()

    def level_of(model, store):
        model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(np.zeros((8, 1)), np.full((8, 1), 10.0 * store), epochs=store, verbose=0)
        return float(model.predict(np.zeros((1, 1)), verbose=0)[0, 0])

    def new():
        return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

    built_before, stores = new(), range(context.rank + 1, 2 * context.rank + 2)
    with context.alone():
        assert context.all_gather("mine") == ["mine"]
        levels = [level_of(new(), each) for each in stores] + [level_of(built_before, stores[0])]
    np.testing.assert_allclose(levels, [10 * each for each in (*stores, stores[0])], rtol=1e-6)
    _each_row_once(tally(9), *numbered(0, 9), batch_size=4)


@case
def weights_that_only_rank_0_loaded_reach_the_others():
    model = tally(8)
    if get_context().is_chief:
        model.set_weights([np.full(8, 5.0)])
    model.fit(*numbered(0, 8), verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], 6, atol=1e-5)


@case
def keras_3_adam_makes_no_temporary_copies_of_a_large_table_unless_xla_is_refused():
    def makes_copies(**options):
        model, *data = large_table("adam", **options)
        model.fit(*data, verbose=0)
        return any(each.op == "Sqrt" and each.work >= 1 << 20 for each in nodes_of(model))

    assert [makes_copies(), makes_copies(jit_compile=False)] == [False, True]


@case
def a_small_model_takes_one_exchange_a_step_and_sparse_gradients_stay_sparse():
    _, keras = load()

    def costs_of(model, x):
        model.fit(x, np.zeros((12, 1)), verbose=0)
        return model.train_function.programs[-1].costs

    assert costs_of(dense(), rows(12)[0]).exchanges == 1
    normalized = dense(middle=[keras.layers.BatchNormalization() for _ in range(3)])
    assert costs_of(normalized, rows(12)[0]).exchanges == 1 + 2 * 3
    layers = [keras.layers.Embedding(100_000, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
    table = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
    table.compile("sgd", "mse")
    costs = costs_of(table, np.arange(24).reshape(12, 2))
    assert (costs.exchanges, costs.gathers) == (1, [])
    assert [each.op for each in nodes_of(table) if each.work >= 100_000] == []


@case
def after_an_error_in_one_ranks_step_all_leave_fit_and_can_fit_again():
    _, keras = load()
    context, model = get_context(), tally(9)

    class Trip(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if context.rank == 1 and batch == 1:
                raise ZeroDivisionError

    try:
        model.fit(*numbered(0, 9), batch_size=4, verbose=0, callbacks=[Trip()])
    except (ZeroDivisionError, RunnerError) as error:
        raised = error
    assert context.rank == 1 or "left the exchange of gradients" in str(raised)
    _each_row_once(model, *numbered(0, 9), batch_size=4)


@case
def between_hosts_a_gradient_is_sent_before_the_next_is_computed():
    tf, keras = load()
    model = dense(middle=[keras.layers.Dense(200, "tanh") for _ in range(4)])
    model.fit(*rows(96), batch_size=96, verbose=0)
    nodes = nodes_of(model)
    begins, ends = (
        [x for x in nodes if x.op == "PyFunc" and (x.outputs[0].dtype == tf.int64) is first]
        for first in (True, False)
    )
    if tf.distribute.get_strategy().extended.replicas.collective.background is None:
        assert (len(begins), len(ends)) == (0, 1)
        return
    products = [x for x in nodes if x.op == "MatMul" and not set(begins).isdisjoint(x.after)]
    assert len(products) >= 4
    assert set(products) <= {each for end in ends for each in end.after}
