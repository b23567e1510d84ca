"""Loops with `strategy.run`. Those in EQUAL match one process, and those in CHECKED assert."""

import contextlib
import functools
import os
from unittest import mock

import numpy as np

from spark_tf_runner import RunnerError, get_context
from tests.keras.small_models import dense, load, numbered, rows, seed, tally

EQUAL, CHECKED = {}, {}


def equal(function):
    EQUAL[function.__name__] = function
    return function


def checked(function):
    CHECKED[function.__name__] = function
    return function


def _strategy():
    return load()[0].distribute.get_strategy()


def _has_one_replica_a_worker():
    return len(_strategy().extended.worker_devices) == 1


def _as_tensorflow_does():
    """Inside it, a distributed dataset is read by TensorFlow's own iterator."""
    from spark_tf_runner._keras.hooks import custom_loops

    return mock.patch.object(custom_loops, "_exchange_of", return_value=None)


def _sums_in(function):
    """The number of exchanges in a traced function and in those that it calls."""
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return sum(node.op == "PyFunc" for node in nodes)


def _step_of(model, optimizer):
    """TensorFlow's usual step for global batches of 12 rows, which returns the global loss."""
    tf, _ = load()
    strategy = _strategy()

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((y - model(x, training=True)) ** 2) / 12
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    return lambda batch: strategy.reduce("SUM", strategy.run(step, batch), axis=None)


def _distributed(*arrays):
    tf, _ = load()
    dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(12)
    return _strategy().experimental_distribute_dataset(dataset)


@equal
def a_custom_loop_trains_on_a_last_batch_that_leaves_replicas_without_rows():
    tf, keras = load()
    model, data = dense(), _distributed(*rows(61))
    step = tf.function(_step_of(model, keras.optimizers.SGD(0.1, momentum=0.5)))
    losses = [float(step(batch)) for _ in range(2) for batch in data]
    return {"losses": losses, "weights": model.get_weights()}


@equal
def a_custom_loop_inside_a_function_trains_an_embedding():
    tf, keras = load()
    layers = [keras.layers.Embedding(7, 3), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
    step = _step_of(model, keras.optimizers.SGD(0.1))
    x = np.random.default_rng(0).integers(7, size=(37, 2), dtype="int32")
    data = _distributed(x, rows(37)[1])

    @tf.function
    def epoch(data):
        total = 0.0
        for batch in data:
            total += step(batch)
        return total

    return {"losses": [float(epoch(data)) for _ in range(2)], "weights": model.get_weights()}


@equal
def a_custom_step_that_is_a_function_or_eager_counts_each_row_once_in_its_metrics():
    tf, keras = load()
    model, found = dense(), []

    def score(metrics, x, y):
        for each in metrics:
            each.update_state(y, model(x))

    def eager_around_a_function(step):
        inner = tf.function(step, autograph=False)
        return lambda x, y: inner(x, y)

    for wrap in (lambda step: step, tf.function, eager_around_a_function):
        metrics = [keras.metrics.MeanSquaredError(), keras.metrics.MeanAbsoluteError()]
        step = wrap(functools.partial(score, metrics))
        for _ in range(2):
            metrics[0].reset_state()
            for batch in _distributed(*rows(30)):
                _strategy().run(step, batch)
            found.append([float(each.result()) for each in metrics])
    return found


@checked
def a_custom_loop_starts_from_rank_0s_weights_and_draws_a_mask_for_each_replica():
    tf, keras = load()
    seed(get_context().rank)
    model, thinning = dense(), keras.layers.Dropout(0.5)
    first = get_context().all_gather(model.get_weights())[0]
    tf.function(_step_of(model, keras.optimizers.SGD(0.0)))(next(iter(_distributed(*rows(12)))))
    np.testing.assert_equal(model.get_weights(), first)
    masks = _strategy().run(lambda: thinning(tf.ones((1, 64)), training=True))
    everyone = _strategy().gather(masks, 0).numpy()
    assert len(np.unique(everyone, axis=0)) == _strategy().num_replicas_in_sync


@checked
def every_rank_writes_its_variables_in_a_custom_loop():
    tf, keras = load()
    mean = tf.Variable(0.0, False, aggregation=tf.VariableAggregation.MEAN)
    steps, normalizing = tf.Variable(0), keras.layers.BatchNormalization(momentum=0.5)
    normalizing.build((None, 1))

    def step():
        steps.assign_add(1)
        mean.assign(float(get_context().rank))
        normalizing(tf.constant([[3.0], [5.0]]), training=True)

    for run in (_strategy().run, tf.function(_strategy().run)):
        run(step)
    assert (int(steps), float(normalizing.moving_mean[0])) == (2, 3.0)
    assert float(mean) == (int(get_context().world_size) - 1) / 2


@checked
def a_custom_step_makes_one_sum_for_its_gradients_and_one_for_its_loss():
    tf, keras = load()
    step = tf.function(_step_of(dense(), keras.optimizers.SGD()))
    sums = _sums_in(step.get_concrete_function(next(iter(_distributed(*rows(12))))))
    assert sums == 2


@checked
def reductions_and_their_gradients_cover_all_replicas():
    tf, _ = load()
    strategy = _strategy()

    def in_replica():
        context = tf.distribute.get_replica_context()
        number = context.replica_id_in_sync_group + 1
        row = tf.range(3.0) * tf.cast(number, tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(row)
            squares = tf.reduce_sum(context.all_reduce("SUM", row) ** 2)
        together = context.all_reduce("MEAN", [row, row[0] + 1, tf.zeros((0, 2))])
        gathered = context.all_gather(tf.identity(row), 0)
        return number, tf.range(number), tape.gradient(squares, row), gathered, *together

    def reductions():
        number, uneven, *others = strategy.run(in_replica)
        return [
            strategy.reduce("SUM", number, None),
            strategy.reduce("MEAN", number, None),
            strategy.reduce("MEAN", uneven, 0),
            *(strategy.experimental_local_results(each)[0] for each in others),
        ]

    numbers = np.arange(1, int(strategy.num_replicas_in_sync) + 1)
    total, count, row = numbers.sum(), len(numbers), np.arange(3.0)
    expected = [
        total,
        total / count,
        np.concatenate(list(map(np.arange, numbers))).mean(),
        2 * count * total * row,
        np.outer(numbers, row).ravel(),
        total / count * row,
        1,
        np.zeros((0, 2)),
    ]
    for found in (reductions(), tf.function(reductions, autograph=False)()):
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-6)


@checked
def sums_in_inner_functions_keep_their_order_when_ranks_are_slow_in_different_ones():
    tf, _ = load()
    strategy, rank = _strategy(), get_context().rank
    first, second = (tf.Variable(each) for each in (1.0, 100.0))

    def summed(variable, delay):
        noise = tf.random.stateless_normal([delay, delay], [1, 2])
        value = variable + tf.minimum(tf.reduce_sum(tf.abs(noise @ noise)), 0.0)
        return strategy.reduce("SUM", strategy.run(lambda: value + 0), None)

    @tf.function(autograph=False)
    def both(delays):
        in_function = tf.function(lambda: summed(first, delays[0]), autograph=False)()
        in_branch = tf.cond(delays[1] > 0, lambda: summed(second, delays[1]), lambda: 0.0)
        return in_function, in_branch

    count = strategy.num_replicas_in_sync
    for _ in range(5):
        found = both(tf.constant([300, 1] if rank else [1, 300]))
        assert [float(each) for each in found] == [count, 100 * count]


def _local(batch):
    return [each.numpy().tolist() for each in _strategy().experimental_local_results(batch)]


def _files(tf):
    """Three files of unequal length."""
    paths = [os.path.join(get_context().scratch_dir, f"lines-{count}") for count in (1, 9, 2)]
    for path in paths:
        with open(path, "w") as file:
            file.writelines(f"{line}\n" for line in range(int(path[-1])))
    return tf.data.Dataset.from_tensor_slices(paths)


@checked
def distributed_datasets_give_the_batches_of_tensorflows_own_iterator():
    if not _has_one_replica_a_worker():
        return
    tf, _ = load()
    strategy, rank, numbers = _strategy(), get_context().rank, tf.data.Dataset.range
    whole, own = (
        strategy.experimental_distribute_dataset,
        strategy.distribute_datasets_from_function,
    )
    unsharded = tf.data.Options()
    unsharded.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    lines = _files(tf).flat_map(tf.data.TextLineDataset)
    makers = {
        "shuffled": lambda: whole(numbers(25).shuffle(25, seed=1).batch(4)),
        "many short batches": lambda: whole(numbers(1).batch(8).repeat(7)),
        "not sharded": lambda: whole(numbers(1).batch(8).repeat(7).with_options(unsharded)),
        "files": lambda: whole(lines.batch(4)),
        "short batches from files": lambda: whole(lines.batch(64).repeat().take(6)),
        "ranks of unequal length": lambda: own(lambda _: numbers(8 + 5 * rank).batch(2)),
        "a rank without data": lambda: own(lambda _: numbers(3 * rank).batch(2)),
        "fewer than it says": lambda: whole(
            numbers(60).map(lambda x: tf.range(50)[x]).ignore_errors().batch(2)
        ),
        "no data": lambda: whole(numbers(0).batch(2)),
    }
    for name, make in makers.items():
        found = []
        for way in (_as_tensorflow_does, contextlib.nullcontext):
            tf.random.set_seed(1)
            with way():
                data = make()
                epochs = 2 if name == "shuffled" else 1
                found.append([_local(batch) for _ in range(epochs) for batch in data])
        assert found[0] == found[1], name


@checked
def an_iterator_ends_at_its_last_batch_after_a_function_has_taken_some():
    tf, _ = load()
    take = tf.function(lambda iterator: [next(iterator) for _ in range(8)], autograph=False)
    passed, captured = (iter(_distributed(*rows(120))) for _ in range(2))
    next(passed), next(captured)
    take(passed)
    tf.function(lambda: [next(captured) for _ in range(8)], autograph=False)()
    assert (len(list(passed)), len(list(captured))) == (1, 1)


@checked
def a_function_that_reads_past_the_end_raises_on_all_ranks_and_the_next_sum_is_right():
    if not _has_one_replica_a_worker():
        return
    tf, _ = load()
    strategy = _strategy()

    @tf.function
    def count_rows(iterator):
        for _ in tf.range(2):
            strategy.reduce("SUM", strategy.run(lambda x, y: tf.shape(x)[0], next(iterator)), None)
        return strategy.reduce("SUM", strategy.run(lambda: tf.ones(())), None)

    for _ in range(2):
        iterator, calls = iter(_distributed(*rows(30))), 0
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while float(count_rows(iterator)) == strategy.num_replicas_in_sync:
                calls += 1
        assert calls == 1


@checked
def a_custom_loop_can_follow_a_fit_that_failed_on_one_rank():
    if not _has_one_replica_a_worker():
        return
    _, keras = load()

    def fail(batch, logs):
        if get_context().rank == 1 and batch == 1:
            raise ZeroDivisionError

    model = tally(9)
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=fail)]
    with contextlib.suppress(ZeroDivisionError, RunnerError):
        model.fit(*numbered(0, 9), batch_size=4, verbose=0, callbacks=callbacks)
    get_context().barrier()
    assert len(list(_distributed(*rows(30)))) == 3
    assert float(_strategy().reduce("SUM", 1.0, None)) == get_context().world_size
    model.fit(*numbered(0, 9), batch_size=4, verbose=0)  # The ranks have one model again.


@checked
def a_custom_loop_in_which_one_rank_skips_a_failed_step_says_so():
    if not _has_one_replica_a_worker():
        return
    from spark_tf_runner._keras.hooks import custom_loops

    tf, _ = load()
    strategy, raised = _strategy(), None
    step = tf.function(lambda at: strategy.reduce("SUM", tf.range(2.0)[at], None), autograph=False)
    try:
        for at in (0, 9, 0) if get_context().rank else (0, 0):
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                step(tf.constant(at))
    except RunnerError as error:
        raised = error
    collective = custom_loops._exchange_of(strategy).collective
    assert collective.transport.connect("the test")
    assert any("caught an error" in each for each in get_context().all_gather(str(raised)))


@checked
def a_custom_loop_whose_ranks_sum_different_things_says_so():
    if not _has_one_replica_a_worker():
        return
    from spark_tf_runner._keras.hooks import custom_loops

    tf, _ = load()
    strategy, raised = _strategy(), None
    summed = tf.function(lambda x: strategy.reduce("SUM", x, None), autograph=False)
    try:
        summed(tf.ones(1 + get_context().rank))
    except RunnerError as error:
        raised = error
    assert custom_loops._exchange_of(strategy).collective.transport.connect("the test")
    assert "bytes" in str(raised) or "left the exchange" in str(raised)


@checked
def a_custom_loop_gets_tensorflows_pieces_and_maps_only_its_own_rows():
    from spark_tf_runner._input.pipelines import loop_sharing

    tf, _ = load()
    strategy, slices = _strategy(), tf.data.Dataset.from_tensor_slices

    def pieces(dataset):
        distributed = strategy.experimental_distribute_dataset(dataset)
        local = (strategy.experimental_local_results(x) for _ in range(2) for x in distributed)
        values = tf.nest.map_structure(lambda x: x.numpy().tolist(), list(local))
        return distributed.element_spec, values

    for make in (
        lambda: slices(rows(13)).shuffle(13, seed=3).map(lambda x, y: {"x": 2 * x}).batch(12),
        lambda: slices(rows(25)).shuffle(9, seed=3).batch(12, drop_remainder=True).prefetch(1),
        lambda: tf.data.Dataset.range(13).map(lambda at: (at, tf.fill([2], at))).batch(12),
    ):
        with mock.patch.object(loop_sharing, "own_pieces", return_value=None):
            expected = pieces(make())
        assert pieces(make()) == expected

    count = strategy.num_replicas_in_sync
    own = tf.nest.flatten(pieces(slices(np.arange(count)).batch(count))[1])
    texts = ["1" if at in own else "no number" for at in range(count)]
    _, values = pieces(slices(texts).map(tf.strings.to_number).batch(len(texts)))
    assert set(tf.nest.flatten(values)) == {1}


@checked
def values_from_a_function_reach_their_replicas():
    strategy = _strategy()
    numbers = strategy.experimental_distribute_values_from_function(
        lambda context: load()[0].constant([context.replica_id_in_sync_group])
    )
    doubled = strategy.gather(strategy.run(lambda each: 2 * each, [numbers]), 0)
    assert doubled.numpy().tolist() == list(range(0, 2 * strategy.num_replicas_in_sync, 2))
