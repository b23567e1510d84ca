"""Programs on a shard of `table()`. Each must give on every rank what it gives in one process."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from spark_tf_runner import ConfigError, Shard, get_context
from tests.keras.small_models import fitted, load

ROWS = 61
CASES = {}


def table():
    import pandas as pd

    random = np.random.default_rng(0)
    words = [f"w{int(each)}" for each in random.exponential(6, 300)]
    lengths = [*random.integers(1, 5, ROWS - 1), 9]
    return pd.DataFrame(
        {
            "id": np.arange(ROWS),
            "a": random.normal(size=ROWS) + np.arange(ROWS) % 2 * 3,
            "b": np.where(np.arange(ROWS) % 7, random.normal(size=ROWS), np.nan),
            "y": random.normal(size=ROWS),
            "clicked": random.random(ROWS) < 0.3,
            "word": words[:ROWS],
            "text": [" ".join(words[at : at + 1 + at % 4]) for at in range(ROWS)],
            "tokens": [random.integers(1, 9, each).tolist() for each in lengths],
        }
    )


def case(function):
    CASES[function.__name__] = function
    return function


def model_of(*layers, shape=(1,), dtype="float32", loss="mse"):
    _, keras = load()
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.02), loss)
    return model


def trained(data, model=None, **options):
    model = model or model_of()
    return {**fitted(model, data, **options), "steps": int(model.optimizer.iterations.numpy())}


def pairs(rows, size=10, **options):
    return rows.to_tf(["a"], "y", batch_size=size, **options)


def on_all_ranks(values):
    return sorted(each for theirs in get_context().all_gather(list(values)) for each in theirs)


def is_local(dataset):
    """Whether a rank reads only its own rows for it. In one process that is so by itself."""
    return get_context().world_size == 1 or dataset._division.is_local


# The order of the rows.


def _running_loss(y, predicted):
    tf, _ = load()
    return 0.1 * tf.cumsum((y - predicted)[:, 0] ** 2)


@case
def a_step_sees_the_rows_in_the_dataframes_order(rows):
    layers, shuffled = load()[1].layers, pairs(rows, shuffle=True, seed=4)
    inputs = (pairs(rows), shuffled, shuffled.map(lambda x, y: (2 * x, y)).skip(1).prefetch(1))
    return [
        trained(each, model_of(layers.Dense(4), layers.Dropout(0.3), loss=_running_loss))
        for each in inputs
    ]


@case
def a_stateful_rnn_keeps_a_state_for_each_place_in_the_batch(rows):
    tf, keras = load()
    start = [keras.Input((1,), batch_size=10), keras.layers.Reshape((1, 1))]
    model = keras.Sequential([*start, keras.layers.GRU(3, stateful=True), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return [trained(pairs(rows).take(6), model), tf.identity(model.layers[1].states[0]).numpy()]


@case
def the_chief_alone_evaluates_all_rows_and_a_rank_alone_trains_on_its_own(rows):
    context, model = get_context(), model_of()
    trained(pairs(rows), model)
    score = model.evaluate(pairs(rows), verbose=0) if context.is_chief else None
    with context.alone():
        own = trained(pairs(rows, 100), epochs=1)
        seen = sum(len(x) for x, _ in pairs(rows))
    assert (own["steps"], seen) == (1, rows.num_rows)
    return context.all_gather(score)[0]


# Chaining.


def chained(name, chain):
    def run(rows):
        data = chain(load()[0], pairs(rows))
        found = trained(data)
        seen = on_all_ranks(x for batch, _ in data for x in batch.numpy().ravel().tolist())
        return {**found, "seen": np.array(seen)}

    CASES[name] = run


for _name, _chain in {
    "to_tf_gives_batches_in_the_dataframes_order": lambda tf, d: d,
    "unbatch_and_batch": lambda tf, d: d.unbatch().batch(14),
    "rebatch": lambda tf, d: d.rebatch(16, drop_remainder=True),
    "take_and_skip_of_batches": lambda tf, d: d.skip(1).repeat(2).take(8).prefetch(1),
    "take_of_rows": lambda tf, d: d.unbatch().skip(3).take(25).batch(6),
    "filter_of_rows": lambda tf, d: d.unbatch().filter(lambda x, y: y > 0).batch(7),
    "a_map_across_rows": lambda tf, d: d.map(lambda x, y: (x - tf.reduce_mean(x, 0), y)),
    "a_seeded_shuffle_of_rows": lambda tf, d: d.unbatch().shuffle(20, seed=3).batch(9),
    "a_shuffle_of_batches": lambda tf, d: d.cache().shuffle(4),
    "zip_and_concatenate": lambda tf, d: tf.data.Dataset.zip(
        (d.map(lambda x, y: x), d.map(lambda x, y: y))
    ).concatenate(d.take(1)),
    "sampling_from_two": lambda tf, d: tf.data.Dataset.sample_from_datasets(
        [d.unbatch().take(20), d.unbatch().skip(40)], seed=2
    ).batch(8),
    "a_map_after_zip": lambda tf, d: tf.data.Dataset.zip((d, d)).map(
        lambda first, second: (first[0] + second[0], first[1])
    ),
    "ignored_errors": lambda tf, d: (
        d.unbatch()
        .map(lambda x, y: (x, tf.debugging.check_numerics(tf.sqrt(y + 1), "negative")))
        .ignore_errors()
        .batch(9)
    ),
    "a_transformation": lambda tf, d: d.unbatch().apply(
        tf.data.experimental.dense_to_ragged_batch(12)
    ),
}.items():
    chained(_name, _chain)


@case
def a_map_that_treats_rows_apart_leaves_them_where_they_are(rows):
    data = pairs(rows).map(lambda x, y: (2 * x, y)).cache().prefetch(1)
    assert is_local(data)
    return {**trained(data), "length": len(data)}


@case
def reduce_and_snapshot_cover_all_rows(rows):
    folder = get_context().all_gather(get_context().scratch_dir)[0]
    total = pairs(rows).reduce(0.0, lambda so_far, batch: so_far + load()[0].reduce_sum(batch[1]))
    found = [float(total), trained(pairs(rows).snapshot(os.path.join(folder, "snapshot")))]
    get_context().barrier()
    return found


@case
def a_cache_file_is_not_shared_by_the_ranks(rows):
    folder = get_context().all_gather(get_context().scratch_dir)[0]
    first, second = (os.path.join(folder, name) for name in "ab")
    found = [
        trained(pairs(rows).cache(first)),
        trained(pairs(rows).unbatch().cache(second).batch(8)),
    ]
    get_context().barrier()
    return found


@case
def an_unseeded_shuffle_gives_each_row_once(rows):
    tf, _ = load()
    tf.random.set_seed(None)
    ids = rows.to_tf("id", batch_size=10, shuffle=True, seed=get_context().rank)
    data = ids.unbatch().shuffle(30).batch(8)
    first, second = ([x for batch in data for x in batch.numpy().tolist()] for _ in range(2))
    assert first != second
    return np.array([on_all_ranks(first), on_all_ranks(second)])


@case
def iterating_gives_a_rank_its_own_rows_whatever_the_others_have_read(rows):
    tf, _ = load()
    ids, mine = rows.to_tf("id", batch_size=10), rows.to_pandas()["id"].tolist()
    opaque = ids.map(lambda x: tf.numpy_function(np.copy, [x], tf.int64))
    shuffled = rows.to_tf("id", batch_size=10, shuffle=True).unbatch().shuffle(9).batch(8)
    if get_context().is_chief:
        next(iter(shuffled))
    for data in (opaque, ids.unbatch().filter(lambda x: x >= 0).padded_batch(7)):
        assert np.concatenate(list(data)).tolist() == mine
    assert sorted(np.concatenate(list(shuffled))) == mine
    return [len(list(opaque)), len(list(shuffled))]


@case
def a_mean_over_rows_that_the_first_rows_do_not_show_is_global(rows):
    tf, _ = load()

    def impute(x, y):
        return tf.where(x > 58, tf.reduce_mean(x, 0), x) / 60, y

    def in_a_branch(x, y):
        return tf.cond(tf.reduce_any(x > 58), lambda: impute(x, y), lambda: (x / 60, y))

    data = rows.to_tf(["id"], "y", batch_size=10)
    assert get_context().world_size == 1 or not is_local(data.map(in_a_branch))
    return trained(data.map(impute))


@case
def a_part_that_is_none_passes_through(rows):
    data = pairs(rows).map(lambda x, y: (x, y, None)).map(lambda *batch: batch)
    assert is_local(data)
    return [
        sum(on_all_ranks(len(x) for x, _, _ in each))
        for each in (data, data.filter(lambda *_: True))
    ]


@case
def a_generator_keeps_its_own_batch_size_and_its_place(rows):
    tf, _ = load()
    data, shared = pairs(rows), (x for _ in range(9) for x in batches_of(table(), 8))

    def single_rows():
        for x, y in data:
            yield from zip(x, y, strict=True)

    specs = (tf.TensorSpec([1]), tf.TensorSpec([]))
    regrouped = tf.data.Dataset.from_generator(single_rows, output_signature=specs).batch(12)
    return [
        counted(regrouped.repeat(), steps_per_epoch=3)[0],
        *(counted(shared, steps_per_epoch=2)[1] for _ in range(2)),
    ]


@case
def ranks_with_seeds_of_their_own_train_on_each_row_once(rows):
    load()[0].random.set_seed(get_context().rank)
    return counted(pairs(rows).shuffle(3))


@case
def a_custom_loop_gets_global_batches(rows):
    tf, _ = load()
    strategy, data = tf.distribute.get_strategy(), pairs(rows).unbatch().batch(14)
    total = tf.function(lambda x: strategy.reduce("SUM", strategy.run(tf.reduce_sum, (x,)), None))
    return np.array([total(x) for x, _ in strategy.experimental_distribute_dataset(data)])


@case
def a_pipeline_for_one_worker_keeps_tensorflows_meaning(rows):
    tf, _ = load()
    strategy = tf.distribute.get_strategy()

    def own(context):
        return pairs(rows).unbatch().batch(context.get_per_replica_batch_size(12))

    (first, _) = next(iter(strategy.distribute_datasets_from_function(own)))
    return sum(on_all_ranks(map(len, strategy.experimental_local_results(first))))


@case
def what_cannot_be_chained_is_refused_with_the_cure(rows):
    with pytest.raises(ConfigError, match=r"rows\.split"):
        model_of().fit(pairs(rows).prefetch(1), validation_split=0.2)
    if get_context().world_size > 1:
        with pytest.raises(ConfigError, match="Leave it out"):
            pairs(rows).shard(2, 0)
        with pytest.raises(ConfigError, match="with Spark"):
            pairs(rows).save("nowhere")
        tf, keras = load()
        rows.to_pandas()
        with pytest.raises(ConfigError, match=r"outside fit and strategy\.run.*train_step"):
            weights = model_of().trainable_weights
            keras.optimizers.SGD().apply_gradients([(tf.ones_like(x), x) for x in weights])
        by_position = pairs(rows, shuffle=True).flat_map(lambda *x: tf.data.Dataset.from_tensors(x))
        if get_context().is_chief:
            next(iter(by_position))
        with pytest.raises(ConfigError, match="Make it anew"):
            tf.distribute.get_strategy().experimental_distribute_dataset(by_position)
    return 0


# The options of to_tf.


def averaging_tokens():
    """Without a mask, its result depends on how far the rows are padded."""
    _, keras = load()
    layers = [keras.layers.Embedding(9, 3), keras.layers.GlobalAveragePooling1D()]
    return model_of(*layers, shape=(None,), dtype="int64")


@case
def pad_goes_to_the_longest_of_the_global_batch(rows):
    data = rows.to_tf("tokens", "y", batch_size=4, pad=True)
    widths = np.array([x.shape[1] for x, _ in data])
    return {**trained(data, averaging_tokens()), "widths": widths}


@case
def pad_evens_out_what_map_row_returns(rows):
    tf, _ = load()

    def encode(text):
        return tf.strings.to_hash_bucket_fast(tf.strings.split(text), 9)

    made = [rows.to_tf("text", "y", batch_size=5, map_row=encode, pad=x) for x in (True, 3)]
    counted = on_all_ranks(len(x) for x, _ in made[1])
    return [*(trained(each, averaging_tokens()) for each in made), sum(counted)]


@case
def padded_batch_pads_to_the_longest_of_all_ranks(rows):
    tf, _ = load()
    unpadded = rows.to_tf("tokens", "y", batch_size=4).unbatch()
    data = unpadded.map(lambda x, y: (tf.convert_to_tensor(x), y)).padded_batch(6)
    return trained(data, averaging_tokens())


@case
def lists_of_unequal_length_name_pad(rows):
    if get_context().world_size > 1:  # Outside a run, `fit` is Keras's own.
        with pytest.raises(ConfigError, match="pad=True") as caught:
            model_of(shape=(9,)).fit(rows.to_tf("tokens", "y", batch_size=4), verbose=0)
        assert len(str(caught.value).splitlines()) == 2
    return 0


@case
def fill_takes_the_place_of_nulls(rows):
    data = rows.to_tf(["a", "b"], "y", batch_size=10, fill={"b": 0.5})
    return trained(data, model_of(shape=(2,)))


@case
def sparse_vectors_train(rows):
    tf, keras = load()

    def hashed(row):
        places = tf.stack([row % 5, 5 + row % 7])[:, None]
        return tf.SparseTensor(places, tf.ones(2), [1 << 16])

    model = keras.Sequential([keras.Input((1 << 16,), sparse=True), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return trained(rows.to_tf("id", "y", batch_size=10, map_row=hashed), model)


@case
def validation_split_holds_out_the_last_rows(rows):
    found = trained(pairs(rows), validation_split=0.3)
    if get_context().world_size == 1:
        x, y = table()[["a"]].to_numpy("float32"), table()["y"].to_numpy("float32")
        load()[1].utils.set_random_seed(1)
        of_arrays = fitted(model_of(), x, y, batch_size=10, validation_split=0.3)
        assert found["history"].keys() == of_arrays["history"].keys()
        for name, values in of_arrays["history"].items():
            np.testing.assert_allclose(found["history"][name], values, 1e-5)
    return found


@case
def a_boolean_label_takes_class_weight(rows):
    data = rows.to_tf(["a"], "clicked", batch_size=10)
    return trained(data, class_weight={0: 1.0, 1: 3.0})


@case
def a_split_has_the_same_rows_on_any_number_of_workers(rows):
    train, held_out = rows.split(0.75, seed=4)
    assert (train.total_rows, held_out.total_rows) == (46, 15)
    assert len(train.to_pandas()) == train.num_rows
    inner = held_out.split(0.5)[1].to_tf("id", batch_size=3, shuffle=True)
    return {
        **trained(pairs(train), validation_data=pairs(held_out, 4)),
        "held out": np.array(on_all_ranks(held_out.to_pandas()["id"])),
        "inner": np.array(on_all_ranks(x for batch in inner for x in batch.numpy().tolist())),
    }


# Python code over a shard's rows.


def counted(data, **options):
    """How many rows an epoch trains on, and in how many steps."""
    tf, keras = load()

    class Rows(keras.metrics.Sum):
        def update_state(self, y, predicted, sample_weight=None):
            super().update_state(tf.ones_like(y))

    model = model_of()
    model.compile("sgd", "mse", metrics=[Rows(name="rows")])
    history = model.fit(data, verbose=0, **options).history
    return [np.array(history["rows"]), int(model.optimizer.iterations.numpy())]


def batches_of(frame, size):
    parts = (frame[at : at + size] for at in range(0, len(frame), size))
    return [(x[["a"]].to_numpy("float32"), x[["y"]].to_numpy("float32")) for x in parts]


@case
def python_code_over_a_ranks_rows_trains_on_all(rows):
    tf, keras = load()
    frame, data = rows.to_pandas(), pairs(rows, 12)

    class Indexed(keras.utils.Sequence):
        def __init__(self, batches):
            super().__init__()
            self.batches = batches

        def __len__(self):
            return len(self.batches)

        def __getitem__(self, at):
            return self.batches[at]

    def endless():
        while True:
            yield from batches_of(frame, 6)[:3]

    again = tf.data.Dataset.from_generator(lambda: iter(data), output_signature=data.element_spec)
    repeated = tf.data.Dataset.from_generator(
        endless, output_signature=(tf.TensorSpec([None, 1]),) * 2
    )
    in_order = fitted(model_of(), Indexed(batches_of(table(), 12)), steps_per_epoch=2, epochs=3)
    of_parts, steps = counted(again, epochs=2)
    assert steps == 12 or get_context().world_size == 1  # Plain tf-keras counts one too many.
    return [
        counted(Indexed(batches_of(frame, 12)), epochs=2)[0],
        counted(each for each in batches_of(frame, 12))[0],
        counted(endless(), steps_per_epoch=7, epochs=2),
        counted(repeated.repeat(), steps_per_epoch=4, epochs=2),
        in_order,
        of_parts,
        counted(pairs(Shard.from_pandas(frame), 12))[0],
        counted(Indexed(batches_of(table(), 12)), epochs=2),  # All ranks hold these.
    ]


# adapt.


def vocabulary(layer):
    return np.frombuffer("|".join(map(str, layer.get_vocabulary())).encode(), np.uint8)


@case
def adapt_learns_from_all_rows_of_a_shard(rows):
    _, keras = load()
    layers = keras.layers
    scale, words, numbers = layers.Normalization(), layers.StringLookup(), layers.IntegerLookup(9)
    text, early = layers.TextVectorization(output_mode="tf_idf"), layers.StringLookup()
    scale.adapt(rows.to_tf(["a", "y"], batch_size=10))
    words.adapt(rows.to_tf("word", "y", batch_size=2).map(lambda x, y: x))
    early.adapt(rows.to_tf("word", batch_size=10), steps=2)
    numbers.adapt(rows.to_tf("tokens", batch_size=10).unbatch().take(9).ragged_batch(4))
    text.adapt(rows.to_tf("text", batch_size=10))
    return [
        *map(vocabulary, (words, early, numbers, text)),
        np.array(text(["w0 w1 w1 w30"])),
        np.array(scale(np.array([[1, 2]], "float32"))),
    ]


@case
def adapt_learns_from_each_ranks_own_arrays(rows):
    _, keras = load()
    frame, context = rows.to_pandas(), get_context()
    scale, text = keras.layers.Normalization(), keras.layers.TextVectorization(output_mode="tf_idf")
    bins = keras.layers.Discretization(num_bins=4)
    scale.adapt(frame[["a", "y"]].to_numpy("float32"))
    text.adapt(frame["text"].tolist())
    bins.adapt(np.array_split(np.linspace(0, 1, 6000), context.world_size)[context.rank])
    np.testing.assert_allclose(bins.bin_boundaries, [0.25, 0.5, 0.75], atol=bins.epsilon)
    return [vocabulary(text), np.array(text(["w0 w1 w1"])), np.array(scale(np.ones((1, 2))))]


@case
def adapt_counts_rows_that_all_ranks_hold_once(rows):
    tf, keras = load()
    texts, found = table()["text"].tolist(), []
    spec = tf.TensorSpec([None], tf.string)
    for data in (
        texts,
        tf.data.Dataset.from_tensor_slices(texts).shuffle(99, seed=get_context().rank).batch(8),
        tf.data.Dataset.from_generator(lambda: [texts], output_signature=spec),
    ):
        text = keras.layers.TextVectorization(output_mode="tf_idf")
        text.adapt(data)
        found.append(np.array(text(["w0 w1 w1 w30"])))
    return found


@case
def adapt_on_one_rank_alone_waits_for_nobody(rows):
    _, keras = load()
    found = []
    for caller in (0, get_context().world_size - 1):
        words = keras.layers.StringLookup()
        if get_context().rank == caller:
            words.adapt(rows.to_tf("word", batch_size=10))
        model_of()  # The other ranks wait for rank 0's weights here.
        found.append(get_context().all_gather(vocabulary(words))[caller])
    return found


@case
def adapt_in_threads_of_a_rank_alone_keeps_the_calls_apart(rows):
    layers = [load()[1].layers.StringLookup() for _ in range(2)]
    datasets = [rows.to_tf("word", batch_size=4) for _ in layers]
    with get_context().alone(), ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda layer, words: layer.adapt(words), layers, datasets))
    get_context().barrier()
    return list(map(vocabulary, layers))


@case
def a_feature_space_adapts_and_trains(rows):
    _, keras = load()
    space = keras.utils.FeatureSpace(
        {"a": "float_normalized", "word": "string_categorical", "id": "integer_hashed"}
    )
    data = rows.to_tf({name: name for name in ("a", "word", "id")}, "y", batch_size=10)
    space.adapt(data.map(lambda x, y: x))
    encoded = data.map(lambda x, y: (space(x), y))
    assert is_local(encoded)
    return trained(encoded, model_of(shape=encoded.element_spec[0].shape[1:]))
