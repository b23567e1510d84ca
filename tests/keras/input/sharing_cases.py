"""The ranks share the work on an input, and still see one process's batches.

A case builds an input twice. One is read through a feed, and the other by Keras's own iterator.
Work is shown by counting the calls of a function.
"""

import contextlib
import os
import tempfile
import threading
import time
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from spark_tf_runner import get_context
from tests.keras.small_models import dense, fitted, load, numbered, rows, seed, tally

EQUAL, CHECKED = {}, {}
ROWS, BATCH = 122, 12
# Each rank also maps the first rows or the first batch, to compare the result with rank 0's.
TRIAL = BATCH


def equal(function):
    EQUAL[function.__name__] = function
    return function


def checked(function):
    CHECKED[function.__name__] = function
    return function


def _adapter():
    if hasattr(load()[1], "ops"):
        from spark_tf_runner._keras.compat.keras3 import Keras3

        return Keras3()
    from spark_tf_runner._keras.compat.tf_keras import TfKeras

    return TfKeras()


def _as_lists(batch):
    return [np.asarray(leaf).tolist() for leaf in load()[0].nest.flatten(batch)]


def _by_keras(x, epochs=2, **options):
    """Each epoch's batches, as one process reads them."""
    from spark_tf_runner._keras.adapter import Input

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        reader = _adapter().reader(Input(x, epochs=epochs, **options), None)
        return [list(map(_as_lists, reader.epoch())) for _ in range(epochs)]


def _by_feed(x, epochs=2, *, skipped=0, **options):
    """Each epoch's global batches, rank 0's warnings, and the number of its `scatter` calls."""
    from spark_tf_runner._base.activity import Activity
    from spark_tf_runner._keras.adapter import Input
    from spark_tf_runner._keras.input import selection
    from spark_tf_runner._keras.worker_state import WorkerState

    tf, context = load()[0], get_context()
    worker = WorkerState(context._peers, lambda event: None, Activity())
    replicas = tf.distribute.get_strategy().extended.replicas
    given = Input(x, epochs=epochs, **options)

    def mine(batch):
        return [_as_lists(x) for x, size in zip(batch.pieces, batch.sizes, strict=True) if size]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        feed = selection.open_feed(given, replicas, worker, "fit", _adapter(), None)
        spy = mock.patch.object(worker.peers, "scatter", wraps=worker.peers.scatter)
        with contextlib.closing(feed), spy as scatter:
            for _ in range(skipped):
                list(feed.skip())
            read = [list(map(mine, feed.epoch())) for _ in range(skipped, epochs)]

    def joined(step):
        pieces = [piece for of_rank in step for piece in of_rank]
        return [[row for part in leaf for row in part] for leaf in zip(*pieces, strict=True)]

    everyone = context.all_gather((read, list(worker.warned)))
    by_epoch = zip(*(each for each, _ in everyone), strict=True)
    return SimpleNamespace(
        epochs=[list(map(joined, zip(*epoch, strict=True))) for epoch in by_epoch],
        warnings=everyone[0][1],
        messages=scatter.call_count,
    )


class Counted:
    """A map function that adds 1 to the features, and counts the rows that it was given."""

    def __init__(self, stateful=False):
        self.seen, self._stateful = [], stateful

    def __call__(self, x, y):
        def add(values):
            self.seen.append(values.size)
            return values + 1

        tf = load()[0]
        return tf.ensure_shape(tf.numpy_function(add, [x], x.dtype, self._stateful), x.shape), y


def _assert_shared(counts, total, allowance):
    """Every rank did some of the work, and none more than its share."""
    each = get_context().all_gather(sum(counts))
    assert min(each) > 0 and max(each) <= 1.1 * total / len(each) + allowance, (each, total)


def _assert_on_rank_0(counts):
    first, *others = get_context().all_gather(sum(counts))
    assert first > 0 and not any(others), (first, others)


def _slices():
    return load()[0].data.Dataset.from_tensor_slices(numbered(0, ROWS))


def _compare(build, **options):
    """Asserts that the feed gives Keras's batches. Returns its map's counts, and the rows read."""
    counted = Counted(options.pop("stateful", False))
    got = _by_feed(build(counted), **options)
    assert got.epochs == _by_keras(build(Counted()), **options)
    return counted.seen, sum(len(batch[0]) for epoch in got.epochs for batch in epoch)


def _centred(x, y):
    return x - load()[0].reduce_max(x), y


@checked
def maps_before_and_after_batch_are_shared_and_give_the_same_batches():
    for build in (
        lambda f: _slices().shuffle(50, seed=3).map(f).batch(BATCH).prefetch(2),
        lambda f: _slices().map(f, -1).shuffle(50, seed=3).batch(BATCH, drop_remainder=True),
        lambda f: _slices().batch(BATCH).shuffle(4, seed=3).map(f).map(_centred),
        lambda f: _slices().filter(lambda x, y: x[0] != 7).map(f).batch(BATCH).map(_centred),
    ):
        _assert_shared(*_compare(build), 2 * TRIAL)


@checked
def maps_beneath_zip_filter_and_padded_batch_are_shared():
    tf, _ = load()

    def uneven(x, y):
        return tf.repeat(x, 1 + tf.cast(x[0], "int32") % 4), y

    def zipped(f):
        features = _slices().map(f).map(lambda x, y: {"b": x, "a": y})
        return tf.data.Dataset.zip((features, _slices().map(lambda x, y: x)))

    for build in (
        lambda f: zipped(f).shuffle(50, seed=3).batch(BATCH),
        lambda f: _slices().shuffle(50, seed=3).map(f).filter(lambda x, y: x[0] != 7).batch(BATCH),
        lambda f: _slices().map(f, -1).map(uneven).padded_batch(BATCH, padding_values=-1.0),
    ):
        counts, _ = _compare(build)
        _assert_shared(counts, 2 * ROWS, 16 * get_context().world_size)


@checked
def maps_are_moved_past_options_and_cuts():
    tf, _ = load()

    def build(f):
        mapped = _slices().map(f).with_options(tf.data.Options())
        counted = mapped.apply(tf.data.experimental.assert_cardinality(ROWS))
        named = counted.map(lambda x, y: ({"b": x, "a": tf.strings.as_string(x)}, y))
        return named.skip(3).take(110).shard(2, 1).batch(BATCH, num_parallel_calls=2)

    _assert_shared(*_compare(build), TRIAL)


@checked
def a_repeated_dataset_goes_on_where_the_last_epoch_ended():
    for build in (
        lambda f: _slices().shuffle(50, seed=3).map(f).repeat().batch(BATCH),
        lambda f: _slices().shuffle(50, seed=3).repeat().batch(BATCH).map(f),
    ):
        _assert_shared(*_compare(build, steps=7, epochs=3), 2 * TRIAL)
    _compare(lambda f: _slices().shuffle(50, seed=3).map(f).repeat(2).batch(BATCH))
    _compare(lambda f: _slices().shuffle(50, seed=3).repeat(2).map(f).batch(BATCH))


@checked
def a_seeded_shuffle_goes_on_from_earlier_passes_and_after_a_resume():
    def build():
        dataset = _slices().map(Counted()).shuffle(50, seed=3).batch(BATCH)
        if get_context().is_chief:  # The other ranks' copies are now a pass behind.
            next(iter(dataset))
        return dataset

    shared, plain = build(), build()
    expected = get_context().all_gather([_by_keras(plain), _by_keras(plain, 3)[2:]])[0]
    assert [_by_feed(shared).epochs, _by_feed(shared, 3, skipped=2).epochs] == expected


@checked
def unseeded_shuffles_and_draws_use_each_row_once():
    tf, _ = load()
    tf.random.set_seed(None)
    counted = Counted()
    noisy = _slices().map(counted).map(lambda x, y: (x, tf.random.uniform([], dtype="float64")))
    got = _by_feed(noisy.shuffle(ROWS).batch(BATCH))
    first, second = ([x for batch in epoch for (x,) in batch[0]] for epoch in got.epochs)
    assert first != second and sorted(first) == sorted(second) == list(range(1, ROWS + 1))
    assert len({y for epoch in got.epochs for batch in epoch for y in batch[1]}) == 2 * ROWS
    _assert_on_rank_0(counted.seen)  # The draws would hide it if the Python code differed.

    fixed = _slices().shuffle(ROWS, reshuffle_each_iteration=False)
    parts = [_by_feed(part.batch(BATCH), 1) for part in (fixed.take(90), fixed.skip(90))]
    both = [x for part in parts for batch in part.epochs[0] for (x,) in batch[0]]
    assert sorted(both) == list(range(ROWS))


@checked
def rank_0_sends_one_message_for_many_steps():
    from spark_tf_runner._input.feeding import scattered_feed

    with mock.patch.object(scattered_feed, "_BLOCK_SECONDS", 60):
        for dataset in (_slices().batch(1), _slices().batch(1).map(_centred)):
            assert _by_feed(dataset, 1).messages < 8


@checked
def a_cache_keeps_the_rows_that_a_rank_has_mapped():
    counts, _ = _compare(lambda f: _slices().map(f).batch(BATCH).cache(), epochs=3)
    _assert_shared(counts, ROWS, TRIAL)
    counts, _ = _compare(
        lambda f: _slices().map(f).cache().shuffle(ROWS, seed=3).batch(BATCH), epochs=4
    )
    assert 0 < sum(counts) <= ROWS
    counts, _ = _compare(lambda f: _slices().shuffle(50, seed=3).map(f).cache().batch(BATCH))
    _assert_on_rank_0(counts)


@checked
def a_map_with_state_stays_on_rank_0():
    tf, _ = load()

    def drawn(f):
        tf.random.set_seed(4)
        return _slices().map(f).map(lambda x, y: (x, tf.random.uniform([1]))).batch(BATCH)

    _assert_on_rank_0(_compare(drawn)[0])
    _assert_on_rank_0(_compare(lambda f: _slices().map(f).batch(BATCH), stateful=True)[0])


@checked
def a_lookup_table_is_shared_only_if_it_is_the_same_on_all_ranks():
    tf, _ = load()

    def build(last):
        entries = tf.lookup.KeyValueTensorInitializer([1, ROWS], [5, last])
        table = tf.lookup.StaticHashTable(entries, -1)
        return lambda f: (
            _slices().map(f).map(lambda x, y: (x, table.lookup(tf.cast(x, "int32")))).batch(BATCH)
        )

    _assert_shared(*_compare(build(6)), TRIAL)
    counted = Counted()
    got = _by_feed(build(6 + get_context().rank)(counted))
    assert got.epochs == _by_keras(build(6)(Counted()))
    _assert_on_rank_0(counted.seen)


@checked
def tables_that_pair_the_same_keys_and_values_otherwise_are_not_shared():
    tf, _ = load()

    def build(values):
        entries = tf.lookup.KeyValueTensorInitializer([50, 51], values)
        table = tf.lookup.StaticHashTable(entries, -1)
        return _slices().map(lambda x, y: (x, table.lookup(tf.cast(x, "int32")))).batch(BATCH)

    mine = [1, 2] if get_context().is_chief else [2, 1]
    assert _by_feed(build(mine)).epochs == _by_keras(build([1, 2]))


@contextlib.contextmanager
def _shared_folder(fill):
    """A folder that rank 0 fills, and all ranks read."""
    context = get_context()
    with tempfile.TemporaryDirectory() as own:
        if context.is_chief:
            fill(own)
        yield context.all_gather(own)[0]
        context.all_gather(None)


@checked
def records_and_images_are_decoded_by_all_ranks():
    from spark_tf_runner._input.pipelines.moved_maps import MovedMaps

    tf, keras = load()

    def fill(folder):
        for label in range(2):
            with tf.io.TFRecordWriter(f"{folder}/{label}.records") as writer:
                for number in range(label, 38, 2):
                    image = tf.io.encode_png(np.full((2, 2, 3), number, "uint8"))
                    writer.write(image.numpy())
                    tf.io.write_file(f"{folder}/{label}/{number}.png", image)

    def records():
        files = tf.data.Dataset.list_files(f"{folder}/*.records", seed=2)
        decoded = files.interleave(tf.data.TFRecordDataset).map(tf.io.decode_png, -1)
        return decoded.map(lambda x: (tf.image.resize(x, (1, 1)), 0)).shuffle(9, seed=2).batch(12)

    def images(seed):
        load_images = keras.utils.image_dataset_from_directory
        dataset = load_images(folder, image_size=(1, 1), batch_size=12, seed=seed)
        return dataset.map(lambda x, y: (x * 2, y))

    def counting(maps, recipe):
        counts.append(len(tf.nest.flatten(recipe)[0]))
        return original(maps, recipe)

    original = MovedMaps.__call__
    with _shared_folder(fill) as folder, mock.patch.object(MovedMaps, "__call__", counting):
        # Without a seed, each rank would draw its own.
        for build, own in ((records, ()), (images, (1,))):
            counts = []
            mine = [each + get_context().rank for each in own]
            got = _by_feed(build(*mine))
            assert got.epochs == _by_keras(build(*own)) and not got.warnings
            if build is records or hasattr(keras, "ops"):  # tf-keras decodes before a `zip`.
                _assert_shared(counts, 2 * 38, 10)


@checked
def files_that_only_rank_0_has_are_read_there():
    tf, _ = load()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        for name in "123" if get_context().is_chief else ():
            tf.io.write_file(name, name)
        names = tf.data.Dataset.from_tensor_slices(list("123"))
        read = names.map(lambda name: (tf.strings.to_number(tf.io.read_file(name)), 0))
        assert _by_feed(read.batch(3), 1).epochs == [[[[1, 2, 3], [0, 0, 0]]]]


def _indexed(*, shuffler=None, batch=None, **options):
    """A `PyDataset` of numbered rows. `batch` may change what it returns for an index."""
    _, keras = load()

    class Indexed(keras.utils.Sequence):
        def __init__(self):
            super().__init__(**(options if hasattr(keras, "ops") else {}))
            self.order, self.calls = np.arange(ROWS), {"made": []}
            self.on_epoch_end()

        def __len__(self):
            return -(-ROWS // 4)

        def __getitem__(self, index):
            self.calls["made"].append(1)
            x, y = numbered(0, ROWS)
            at = self.order[4 * index : 4 * index + 4]
            return batch(self, index, x[at], y[at]) if batch else (x[at], y[at])

        def on_epoch_end(self):
            if shuffler is not None:
                shuffler.shuffle(self.order)

    return Indexed()


@checked
def the_ranks_take_turns_on_a_pydataset_in_the_order_of_rank_0():
    context = get_context()
    for options in ({}, {"workers": 3}):
        seed(1)
        shared = _indexed(shuffler=np.random.default_rng(context.rank), **options)
        got = _by_feed(shared, shuffle=True)
        seed(1)
        plain = _indexed(shuffler=np.random.default_rng(0), **options)
        assert got.epochs == _by_keras(plain, shuffle=True) and not got.warnings
        _assert_shared(shared.calls["made"], 2 * len(shared), 6)


@checked
def a_pydataset_that_draws_or_keeps_a_position_stays_on_rank_0():
    def noisy(dataset, index, x, y):
        return x + np.random.randint(1000), y

    def counting(dataset, index, x, y):
        return x + len(dataset.calls["made"]), y

    def warming_up(dataset, index, x, y):
        dataset.steps = getattr(dataset, "steps", 0) + 1
        return x + dataset.steps // 20, y

    for batch in (noisy, counting, warming_up):
        seed(1)
        got = _by_feed(_indexed(batch=batch))
        seed(1)
        assert got.epochs == _by_keras(_indexed(batch=batch))


@checked
def a_pydataset_that_draws_from_an_outer_generator_stays_on_rank_0():
    def build():
        generator = np.random.default_rng(0)

        class Mixed(type(_indexed())):
            def __getitem__(self, index):
                x, y = super().__getitem__(index)
                return x + (generator.random() < 0.1), y

        return Mixed()

    assert _by_feed(build()).epochs == _by_keras(build())


@checked
def a_pydataset_that_draws_for_a_few_batches_is_reported():
    def rarely(dataset, index, x, y):
        return x + (np.random.rand() if index == 9 else 0), y

    (warning,) = _by_feed(_indexed(batch=rarely)).warnings
    assert "drew random numbers" in warning


@checked
def rank_0_says_once_that_its_reading_is_the_limit():
    from spark_tf_runner._input.feeding import scattered_feed

    def slow():
        for start in range(0, 40, 4):
            time.sleep(0.02)
            yield numbered(start, start + 4)

    with mock.patch.object(scattered_feed, "_LIMIT_SECONDS", 0):
        (warning,) = _by_feed(slow(), 1).warnings
    assert "wait for rank 0" in warning and "generator" in warning


def _threads():
    return [each.name for each in threading.enumerate() if "runner-input" in each.name]


def _always_ahead():
    """Makes the feeds use their threads, however quick the reading is."""
    from spark_tf_runner._input.feeding import read_ahead

    return mock.patch.object(read_ahead, "SLOW_SECONDS", 0)


@equal
def shared_inputs_train_the_same_model_and_leave_no_thread():
    tf, keras = load()
    x, labels = rows(50, classes=2)
    y = labels[:, None].astype("float32")

    class CutsEpochs(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 3

        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = False

    class Indexed(keras.utils.Sequence):
        def __len__(self):
            return 7

        def __getitem__(self, index):
            return x[8 * index : 8 * index + 8].astype("float64"), y[8 * index : 8 * index + 8]

    model = dense()
    mapped = tf.data.Dataset.from_tensor_slices((x, y)).map(lambda x, y: (tf.tanh(x), y))
    shuffled, centred = mapped.shuffle(20, seed=2).batch(8), mapped.batch(8).map(_centred)
    cut = {"callbacks": [CutsEpochs()], "epochs": 3}
    with _always_ahead():
        results = [
            fitted(model, shuffled, validation_data=centred),
            fitted(model, Indexed(), validation_data=Indexed()),
            fitted(model, centred, **cut),
            fitted(model, centred.repeat(), steps_per_epoch=6, **cut),
            fitted(model, x, y, batch_size=8, **cut),
            fitted(model, shuffled, class_weight={0: 0.5, 1: 2.0}),
            fitted(model, Indexed(), class_weight={0: 0.5, 1: 2.0}),
        ]
    assert not _threads()
    return results


@checked
def a_callback_may_shuffle_a_pydataset_as_an_epoch_begins():
    _, keras = load()
    model, dataset = tally(ROWS), _indexed()
    shuffler = np.random.default_rng(get_context().rank)
    # The first batch is read before the first epoch begins, so its rows stay in place.
    shuffle = keras.callbacks.LambdaCallback(lambda *_: shuffler.shuffle(dataset.order[4:]))
    model.fit(dataset, epochs=2, shuffle=False, verbose=0, callbacks=[shuffle])
    np.testing.assert_allclose(model.get_weights()[0], 2, atol=1e-4)


@checked
def an_error_in_one_ranks_turn_reaches_all_and_they_can_read_again():
    from spark_tf_runner.errors import RunnerError

    def failing(dataset, index, x, y):
        if index == 5:
            raise KeyError("No such row.")
        return x, y

    model = tally(ROWS)
    with pytest.raises((KeyError, RunnerError)):
        model.fit(_indexed(batch=failing), shuffle=False, verbose=0)
    assert _by_feed(_indexed()).epochs == _by_keras(_indexed())
