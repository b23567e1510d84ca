"""Which rows train, and for how many steps, whatever form the input takes.

`EQUAL` has programs to compare with one process. Those in `CHECKED` assert their own answer. Most
read a feed instead of fitting, as that needs no trace.
"""

import contextlib
import gzip
import os
import tempfile
import warnings
from collections import Counter

import numpy as np
import pytest

from spark_tf_runner import ConfigError, get_context
from tests.keras.small_models import dense, fitted, load, numbered, rows, tally

EQUAL, CHECKED = {}, {}


def equal(function):
    """Registers a case whose returned value must equal one process's."""
    EQUAL[function.__name__] = function
    return function


def checked(function):
    """Registers a case that asserts its own answer."""
    CHECKED[function.__name__] = function
    return function


def _takes(densify):
    """A subclassed model, which is built only once it has seen a batch."""
    _, keras = load()

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = keras.layers.Dense(1, kernel_initializer="ones")

        def call(self, x):
            return self.head(densify(x))

    model = Model()
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", metrics=["mae"])
    return model


@equal
def ragged_and_sparse_slices_reach_a_subclassed_model():
    tf, _ = load()
    x, y = rows(17)
    features = {
        "ragged": tf.ragged.boolean_mask(x, x > 0),
        "sparse": tf.sparse.from_dense(x * (x < 0)),
    }

    def densify(batch):
        sparse = tf.reshape(tf.sparse.to_dense(batch["sparse"]), [-1, 4])
        return batch["ragged"].to_tensor(shape=[None, 4]) + sparse

    return fitted(_takes(densify), tf.data.Dataset.from_tensor_slices((features, y)).batch(8))


@equal
def ragged_and_sparse_arrays_reach_a_subclassed_model():
    tf, _ = load()
    x, y = rows(17)
    ragged = _takes(lambda batch: batch.to_tensor(shape=[None, 4]))
    sparse = _takes(lambda batch: tf.reshape(tf.sparse.to_dense(batch), [-1, 4]))
    return [
        fitted(ragged, tf.ragged.boolean_mask(x, x > 0), y, batch_size=8),
        fitted(sparse, tf.sparse.from_dense(x * (x < 0)), y, batch_size=8),
    ]


@equal
def an_epoch_that_ends_inside_an_execution_or_at_the_configured_limit():
    tf, keras = load()
    model, (x, y) = dense(steps_per_execution=2), rows(42)
    repeating = tf.data.Dataset.from_tensor_slices((x, y)).batch(6).repeat()

    def run(*data, **options):
        result = fitted(model, *data, **options)
        steps = int(model.optimizer.iterations.numpy())
        return {**result, "steps": steps, "reported": model.history.params["steps"]}

    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        results = [run(x, y, batch_size=6, steps_per_epoch=3), run(repeating, steps_per_epoch=3)]
        if limit := getattr(getattr(keras, "config", None), "set_max_steps_per_epoch", None):
            limit(3)
            stack.callback(limit, None)
            results += [run(x, y, batch_size=6), run(repeating)]
    return results


def _closing(feed):
    with contextlib.closing(feed):
        yield from feed.epoch()


def _read(x, y=None):
    """The rows of one epoch over all ranks, each as a tuple, and the warnings that rank 0 gave."""
    from spark_tf_runner._base.activity import Activity
    from spark_tf_runner._keras.adapter import Input
    from spark_tf_runner._keras.input import selection
    from spark_tf_runner._keras.worker_state import WorkerState

    tf, keras = load()
    if hasattr(keras, "ops"):
        from spark_tf_runner._keras.compat.keras3 import Keras3 as KerasAdapter
    else:
        from spark_tf_runner._keras.compat.tf_keras import TfKeras as KerasAdapter

    def flat(leaf):
        if isinstance(leaf, tf.SparseTensor):
            leaf = tf.sparse.to_dense(leaf)
        elif isinstance(leaf, tf.RaggedTensor):
            return leaf.to_list()
        return np.reshape(leaf, (len(leaf), np.prod(leaf.shape[1:], dtype=int))).tolist()

    context, seen = get_context(), []
    session = WorkerState(context._peers, lambda event: None, Activity())
    replicas = tf.distribute.get_strategy().extended.replicas
    size = 48 if y is not None else None
    given = Input(x, y, batch_size=size)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras's own, on reaching the end of a stream.
        feed = selection.open_feed(given, replicas, session, "fit", KerasAdapter(), None)
        for batch in _closing(feed):
            for piece, size in zip(batch.pieces, batch.sizes, strict=True):
                columns = [flat(leaf) for leaf in tf.nest.flatten(piece) if leaf is not None]
                seen += [tuple(sum(row, [])) for row in zip(*columns, strict=True)][:size]  # noqa: RUF017
    everyone = context.all_gather((seen, session.warned))
    return Counter(row for seen, _ in everyone for row in seen), list(everyone[0][1])


def _expect(read, table):
    """Asserts that `_read` saw exactly the table's rows, and gave no warning."""
    seen, said = read
    assert seen == Counter(map(tuple, np.reshape(table, (len(table), -1)).tolist()))
    assert not said


def stops():
    return pytest.raises(ConfigError, match=r'inputs\("own"\).*inputs\("chief"\)')


def _needs_a_declaration(make, table, of_the_chief):
    """`make` returns the arguments of `_read`."""
    with stops():
        _read(*make())
    with get_context().inputs("own"):
        _expect(_read(*make()), table)
    with get_context().inputs("chief"):
        _expect(_read(*make()), of_the_chief)


def _mine(table):
    """This rank's part of the table."""
    context = get_context()
    return np.array_split(table, context.world_size)[context.rank]


def _sliced(*arrays):
    return load()[0].data.Dataset.from_tensor_slices(arrays).batch(48)


def _with_policy(dataset, name):
    tf, _ = load()
    options = tf.data.Options()
    policy = getattr(tf.data.experimental.AutoShardPolicy, name)
    options.experimental_distribute.auto_shard_policy = policy
    return dataset.with_options(options)


@checked
def parts_that_share_a_columns_values_all_train():
    _, keras = load()
    items = 6 * get_context().world_size
    item, user = np.divmod(_mine(np.arange(4 * items, dtype="float32"))[:, None], 4)
    counter, columns = tally(4 * items), [keras.Input((1,)), keras.Input((1,))]
    model = keras.Model(columns, counter(columns[0] + 4 * columns[1]))
    model.compile(keras.optimizers.SGD(1.0), counter.loss)
    model.fit([user, item], 0 * user, batch_size=12, verbose=0)
    model.fit(_sliced((user, item), 0 * user), verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], 2, atol=1e-4)


@checked
def parts_with_equal_rows_stop_unless_they_are_declared():
    for values in (2, 5, 12):  # From 8 kinds of row to more kinds than there are rows.
        table = np.random.default_rng(values).integers(values, size=(600, 3))
        first = np.array_split(table, get_context().world_size)[0]
        x, y = _mine(table)[:, :2], _mine(table)[:, 2]
        _needs_a_declaration(lambda x=x, y=y: (x, y), table, first)
        _needs_a_declaration(lambda x=x, y=y: [_sliced(x, y)], table, first)


@checked
def splits_that_differ_stop_and_another_order_alone_does_not():
    tf, _ = load()
    context, table = get_context(), np.arange(600).reshape(300, 2)
    shuffled = np.random.default_rng(context.rank).permutation(table)
    for mine in (shuffled[:240], shuffled[240:]):
        x, y = mine[:, :1], mine[:, 1:]
        zipped = tf.data.Dataset.zip(tuple(map(tf.data.Dataset.from_tensor_slices, (x, y))))
        for given in ((x, y), [zipped.batch(48)]):
            with stops():
                _read(*given)
    _expect(_read(_sliced(shuffled[:, :1], shuffled[:, 1:])), table)
    _expect(_read(shuffled[:, :1], shuffled[:, 1:]), table)


@equal
def the_other_ranks_may_pass_nothing_if_the_chiefs_input_counts():
    tf, keras = load()
    context, (x, y) = get_context(), rows(30)
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)
    if not context.is_chief:
        x = y = data = None
    scale, model = keras.layers.Normalization(), dense()
    with context.inputs("chief"):
        scale.adapt(x)
        return [
            fitted(model, x, y, batch_size=8, validation_split=0.2),
            fitted(model, data, validation_data=data),
            model.evaluate(x, y, verbose=0),
            np.array(scale(np.ones((1, 4), "float32"))),
        ]


@equal
def adapt_follows_the_rule_for_inputs():
    _, keras = load()
    context, words = get_context(), np.array(list("aabbbcaaaabd"))
    layer = keras.layers.TextVectorization(output_mode="tf_idf")
    if context.world_size > 1:
        with stops():
            layer.adapt(_mine(words))
    with context.inputs("own"):
        layer.adapt(_mine(words))
    return np.array(layer(["a b c d"]))


@checked
def ragged_and_sparse_parts_are_all_used():
    tf, _ = load()
    table = np.column_stack([np.arange(1, 19), np.arange(18) % 3, np.ones(18)]).astype("float32")
    x, y = _mine(table)[:, :2], _mine(table)[:, 2:]
    for features in (
        tf.sparse.from_dense(x),
        tf.RaggedTensor.from_row_lengths(x.ravel(), [2] * len(x)),
    ):
        _expect(_read(features, y), table)
        _expect(_read(_sliced(features, y)), table)


@checked
def streams_that_differ_stop_unless_they_are_declared():
    tf, keras = load()
    context, table = get_context(), np.hstack(numbered(0, 24))
    rank, ranks = context.rank, context.world_size
    first = np.array_split(table, ranks)[0]

    def generate(rows):
        return ((rows[at : at + 4, :1], rows[at : at + 4, 1:]) for at in range(0, len(rows), 4))

    class Indexed(keras.utils.Sequence):
        def __init__(self, rows):
            super().__init__()
            self.rows = rows

        def __len__(self):
            return len(self.rows) // 4

        def __getitem__(self, index):
            return list(generate(self.rows))[index]

    def wrapped(rows):
        specs = (tf.TensorSpec([None, 1]),) * 2
        return tf.data.Dataset.from_generator(lambda: generate(rows), output_signature=specs)

    for stream in (generate, Indexed, wrapped):
        _expect(_read(stream(table)), table)
        _needs_a_declaration(lambda stream=stream: [stream(_mine(table))], table, first)
    whole = tf.data.Dataset.from_tensor_slices(numbered(0, 24))
    filtered = whole.filter(lambda x, y: x[0] % ranks == rank).batch(48)
    _needs_a_declaration(lambda: [filtered], table, table[::ranks])
    _expect(_read(_with_policy(filtered, "OFF")), table)
    for same in (whole.batch(48), wrapped(table)):
        _expect(_read(_with_policy(same, "OFF")), table)
    ranges = tf.data.Dataset.range(rank, 24, ranks).map(lambda number: (number, 0)).batch(48)
    _expect(_read(ranges), table)
    zeros = np.zeros((16, 2), "float32")  # Parts may begin alike.
    with stops():
        _read(generate(np.vstack([zeros, _mine(table)])))


@checked
def shares_by_rank_need_no_declaration_unless_their_orders_differ():
    tf, _ = load()
    context, table = get_context(), np.hstack(numbered(0, 24))
    rank, ranks = context.rank, context.world_size
    tf.random.set_seed(None)
    whole, share = tf.data.Dataset.from_tensor_slices(numbered(0, 24)), 24 // ranks
    shuffled = whole.shuffle(24)
    for own in (whole.shard(ranks, rank), whole.skip(rank * share).take(share)):
        _expect(_read(own.batch(48)), table)
    for _ in range(3):
        _expect(_read(shuffled.shard(ranks, rank).batch(48)), table)
    if context.is_chief:
        next(iter(shuffled))
    for wrong in (
        shuffled.shard(ranks, rank),
        whole.shuffle(24, seed=rank).shard(ranks, rank),
        whole.shard(ranks, rank).concatenate(whole),
        whole.skip(rank).take(share),
    ):
        with stops():
            _read(wrong.batch(48))


@checked
def files_count_once_however_they_are_shared_out():
    tf, _ = load()
    context, table = get_context(), np.hstack(numbered(0, 40))
    tf.random.set_seed(None)

    def parsed(lines):
        return lines.map(lambda x: (tf.strings.to_number(x), 0)).batch(48)

    with tempfile.TemporaryDirectory() as folder:
        for number, part in enumerate(np.split(table[:, 0], 4)):
            np.savetxt(f"{folder}/{number}.csv", part)
        np.savetxt(f"{folder}/all", table[:, 0])
        for _ in range(4):
            files = tf.data.Dataset.list_files(f"{folder}/*.csv")
            own = files.shard(context.world_size, context.rank)
            _expect(_read(parsed(own.interleave(tf.data.TextLineDataset))), table)
        from_csv = tf.data.experimental.make_csv_dataset(
            f"{folder}/*.csv", 48, ["x"], header=False, num_epochs=1
        )
        for dataset in (
            parsed(files.interleave(tf.data.TextLineDataset)),
            parsed(tf.data.TextLineDataset(f"{folder}/all")),
            from_csv.map(lambda row: (row["x"], 0 * row["x"])),
        ):
            _expect(_read(_with_policy(dataset, "FILE")), table)
        first = parsed(tf.data.TextLineDataset(sorted(tf.io.gfile.glob(f"{folder}/*.csv"))).take(7))
        _expect(_read(_with_policy(first, "FILE")), table[:7])


def _random_pipeline(random, rank, ranks):
    """A dataset of ids, as a program that may look at its rank would build it."""
    tf, _ = load()
    ids, data = np.arange(36, dtype="float32"), tf.data.Dataset

    def generated(values):
        return data.from_generator(lambda: iter(values), output_signature=tf.TensorSpec([]))

    part = np.array_split(ids, ranks)[rank]
    sources = [
        lambda: data.from_tensor_slices(ids),
        lambda: data.from_tensor_slices(np.random.default_rng(rank).permutation(ids)),
        lambda: generated(ids),
        lambda: data.range(36, output_type=tf.float32),
    ]
    divided = [
        lambda: data.from_tensor_slices(part),
        lambda: generated(part),
        lambda: data.range(rank, 36, ranks, output_type=tf.float32),
    ]
    stages = [
        lambda d: d.shuffle(36),
        lambda d: d.shuffle(5, seed=3),
        lambda d: d.shuffle(36, seed=rank),
        lambda d: d.map(lambda x: x + 100),
        lambda d: d.map(lambda x: tf.reshape(tf.numpy_function(np.abs, [x], x.dtype, False), [])),
        lambda d: d.filter(lambda x: x % 5 > 0),
        lambda d: d.repeat(2),
        lambda d: d.cache(),
        lambda d: d.batch(5).unbatch(),
        lambda d: d.enumerate().map(lambda _, x: x),
        lambda d: d.flat_map(lambda x: data.from_tensor_slices([x, x + 0.5])),
        lambda d: d.concatenate(data.from_tensor_slices(ids[:9] + 1000)),
    ]
    cuts = [lambda d: d.shard(ranks, rank), lambda d: d.filter(lambda x: x // 1 % ranks == rank)]
    is_divided = random.random() < 0.3
    steps = list(random.choice(stages, random.integers(4)))
    if not is_divided and random.random() < 0.5:
        steps.insert(random.integers(len(steps) + 1), random.choice(cuts))
    dataset = random.choice(divided if is_divided else sources)()
    for step in steps:
        dataset = step(dataset)
    return dataset.map(lambda x: (x, 0.0)).batch(12)


@checked
def a_random_pipeline_stops_or_uses_each_row_as_one_process_would():
    tf, _ = load()
    context, outcomes = get_context(), Counter()
    tf.random.set_seed(None)
    for number in range(int(os.environ.get("RANDOM_PIPELINES", 60))):
        expected = _random_pipeline(np.random.default_rng(number), 0, 1).unbatch()
        mine = _random_pipeline(np.random.default_rng(number), context.rank, context.world_size)
        try:
            seen, _ = _read(mine)
        except ConfigError as error:
            assert 'inputs("own")' in str(error), number
            outcomes["stopped"] += 1
        else:
            assert seen == Counter(expected.as_numpy_iterator()), number
            outcomes["read"] += 1
    assert outcomes["read"] > outcomes["stopped"] > 0


def _from_files(folder, numbers):
    """Datasets of these numbers, from files of each kind that are written into the folder."""
    tf, _ = load()
    rank, texts = get_context().rank, [b"%d" % number for number in numbers]
    os.mkdir(f"{folder}/each")
    for index, text in enumerate(texts):
        with open(f"{folder}/each/{index}", "wb") as file:
            file.write(text)
    for opener, name in ((open, "lines"), (gzip.open, f"lines-{rank}.gz")):
        with opener(f"{folder}/{name}", "wb") as file:
            file.write(b"\n".join(texts))
    with tf.io.TFRecordWriter(f"{folder}/examples") as writer:
        for text in texts:
            features = []
            for name in "ba" if rank else "ab":  # As protobuf orders them by chance.
                example = tf.train.Example()
                example.features.feature[name].bytes_list.value.append(text)
                features.append(example.SerializeToString())
            writer.write(b"".join(features))
    parse = {"a": tf.io.FixedLenFeature([], tf.string)}
    datasets = [
        tf.data.TFRecordDataset(f"{folder}/examples").map(
            lambda record: tf.io.parse_single_example(record, parse)["a"]
        ),
        tf.data.TextLineDataset(f"{folder}/lines-{rank}.gz", "GZIP"),
        tf.data.experimental.CsvDataset(f"{folder}/lines", [""]).map(lambda text: text),
        tf.data.Dataset.list_files(f"{folder}/each/*").map(tf.io.read_file),
    ]
    return [each.map(lambda text: (tf.strings.to_number(text), 0)).batch(48) for each in datasets]


@checked
def files_are_told_apart_by_their_content():
    table = np.hstack(numbered(0, 900))  # That is more files than the runner reads.
    for numbers in (range(900), _mine(np.arange(900))):
        with tempfile.TemporaryDirectory() as folder:
            for dataset in _from_files(folder, numbers):
                _expect(_read(dataset), table)


@checked
def one_path_may_hold_a_part_on_each_host_or_exist_for_rank_0_alone():
    tf, _ = load()
    table = np.hstack(numbered(10, 22))

    def lines():
        return (
            tf.data.TextLineDataset("lines").map(lambda x: (tf.strings.to_number(x), 0)).batch(48)
        )

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        if get_context().is_chief:
            np.savetxt("lines", table[:, 0])
        _expect(_read(lines()), table)
        np.savetxt("lines", _mine(table[:, 0]))
        _expect(_read(lines()), table)
        _expect(_read(_with_policy(lines(), "FILE")), table)


@checked
def copies_of_the_same_rows_with_noise_of_each_ranks_own_stop():
    tf, _ = load()
    rank, ranks = get_context().rank, get_context().world_size
    noisy = np.arange(60, dtype="float32")[:, None] + rank / 8
    labels = np.random.default_rng(0).integers(2, size=(60, 1)).astype("float32")
    with stops():
        _read(noisy, labels)
    with stops():
        _read(tf.data.Dataset.from_tensor_slices((noisy, labels)).batch(8))
    # True parts may well have the same labels if those are sorted, or take turns.
    for regular in (np.sort(labels, 0), np.arange(60, dtype="float32")[:, None] % 3):
        assert sum(_read(noisy, regular)[0].values()) == 60 * ranks


@checked
def a_pydataset_that_draws_its_own_noise_counts_once_if_the_ranks_hold_the_same_rows():
    class Noisy(load()[1].utils.Sequence):
        def __init__(self):
            super().__init__()
            self.x = numbered(0, 16)[0]

        def __len__(self):
            return 2

        def __getitem__(self, index):
            noise = np.random.default_rng().random((8, 1), "float32")
            return self.x[8 * index : 8 * index + 8], noise

    assert sorted(number for number, _ in _read(Noisy())[0].elements()) == list(range(16))
