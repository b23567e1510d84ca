"""Trainings that are cut at some step, and must then end as if they had not been.

Each case takes a `Trial`, and returns the weights and whatever else must be the same.
"""

import array
import collections
import random

import numpy as np

from spark_tf_runner import get_context
from tests.keras import small_models

CASES = {}
OF_EACH_RANK = []  # The cases that go on only with the same number of ranks.
X, Y = small_models.rows(38)


class CutError(Exception):
    pass


class Trial:
    """Counts the steps, and if it `cuts`, raises as the third step of epoch 2 or epoch 3 begins."""

    def __init__(self, shard, *, cuts, at_step):
        self.shard, self.cuts, self.at_step, self.steps = shard, cuts, at_step, array.array("i")

    def step(self, epoch, step):
        if self.cuts and (epoch, step) == (2, self.at_step):
            raise CutError
        self.steps.append(100 * epoch + step)  # A list would be kept with the state.

    def fit(self, model, *data, callbacks=(), **options):
        _, keras = small_models.load()
        epochs = []
        counting = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: epochs.append(epoch),
            on_train_batch_begin=lambda step, logs: self.step(epochs[-1], step),
        )
        callbacks = [*callbacks, counting]
        history = model.fit(*data, epochs=4, verbose=0, callbacks=callbacks, **options)
        return {"weights": model.get_weights(), "history": history.history, "epoch": history.epoch}


def case(*, at_step=2, of_each_rank=False):
    def register(function):
        OF_EACH_RANK.extend([function.__name__] * of_each_rank)
        CASES[function.__name__] = (function, at_step)
        return function

    return register


def run_all(shard, names, *, cuts):
    """Returns each case's result and steps. If it `cuts` them all, the attempt then fails."""
    results = {}
    for number, name in enumerate(names):
        function, at_step = CASES[name]
        # A case that is cut makes fewer calls, which must not shift the later ones' numbers.
        numbers = get_context()._loops._worker.numbers
        numbers.update(dict.fromkeys(("fit", "loop", "shuffle"), 100 * number))
        small_models.seed(7)
        trial = Trial(shard, cuts=cuts, at_step=at_step)
        try:
            results[name] = (function(trial), list(trial.steps))
        except CutError:
            get_context().barrier()
    if cuts:
        raise CutError
    return results


def net(*middle, **options):
    _, keras = small_models.load()
    return small_models.dense(keras.optimizers.Adam(0.05), middle=middle, **options)


def stream():
    return small_models.load()[0].data.Dataset.from_tensor_slices((X, Y))


@case()
def arrays_with_a_schedule_and_early_stopping(trial):
    callbacks = small_models.load()[1].callbacks
    halving = callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)
    best = callbacks.EarlyStopping("loss", 9, patience=9, mode="min", restore_best_weights=True)
    options = {"batch_size": 8, "validation_split": 0.2, "callbacks": [halving, best]}
    return trial.fit(net(), X, Y, **options)


@case(at_step=1)
def arrays_whose_epochs_go_on_in_a_pass(trial):
    return trial.fit(net(), X[:36], Y[:36], batch_size=6, steps_per_epoch=2)


@case()
def dropout_and_keras_global_generator(trial):
    _, keras = small_models.load()
    noise = keras.layers.Lambda(
        lambda a: a + keras.random.normal(keras.ops.shape(a)), output_shape=(5,)
    )
    return trial.fit(net(keras.layers.Dropout(0.3), noise), X, Y, batch_size=8)


@case()
def shuffled_shard_with_a_split(trial):
    train, test = trial.shard.split(0.8)
    held_out = test.to_tf("x", "y", batch_size=4, shuffle=True)
    rows = train.to_tf("x", "y", batch_size=7, shuffle=True)
    return trial.fit(net(), rows, validation_data=held_out, validation_steps=1)


@case()
def stages_on_a_shuffled_shard(trial):
    rows = trial.shard.to_tf("x", "y", batch_size=8, shuffle=True)
    return trial.fit(net(), rows.map(lambda x, y: (2 * x, y)).prefetch(2))


@case()
def shuffled_dataset_and_validation_steps(trial):
    held_out = stream().shuffle(38, seed=1).batch(8)
    rows = stream().shuffle(38).map(lambda x, y: (2 * x, y)).batch(8)
    return trial.fit(net(), rows, validation_data=held_out, validation_steps=2)


@case()
def text_files_in_a_shuffled_order(trial):
    tf, _ = small_models.load()
    for at in range(8):
        rows = np.c_[X, Y][4 * at : 4 * at + 4]
        np.savetxt(f"{get_context().scratch_dir}/{at}.csv", rows, delimiter=",")
    files = tf.data.Dataset.list_files(f"{get_context().scratch_dir}/*.csv")
    values = tf.data.TextLineDataset(files).map(lambda line: tf.io.decode_csv(line, [0.0] * 5))
    return trial.fit(net(), values.map(lambda *x: (tf.stack(x[:4]), x[4][None])).batch(8))


@case()
def shuffled_dataset_whose_length_depends_on_the_order(trial):
    rows = stream().shuffle(38).take(34).filter(lambda x, y: x[0] < 1)
    return trial.fit(net(), rows.batch(7))


@case(at_step=0)
def repeated_dataset(trial):
    return trial.fit(net(), stream().shuffle(38).repeat().batch(8), steps_per_epoch=3)


@case()
def dataset_of_unknown_length_with_seeded_noise(trial):
    tf, _ = small_models.load()
    rows = stream().filter(lambda x, y: x[0] < 1).batch(8)
    return trial.fit(net(), rows.map(lambda x, y: (x + tf.random.normal(tf.shape(x)), y)))


def indexed(noise):
    class Indexed(small_models.load()[1].utils.Sequence):
        def __init__(self):
            super().__init__()
            self.order, self.random = list(range(38)), np.random.default_rng(5)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            at = self.order[8 * index : 8 * index + 8]
            return X[at] + (self.random.normal(size=(8, 4)).astype("f") if noise else 0), Y[at]

        def on_epoch_end(self):
            random.shuffle(self.order)

    return Indexed()


@case()
def pydataset_that_shuffles(trial):
    return trial.fit(net(), indexed(noise=False))


@case()
def pydataset_with_seeded_noise(trial):
    return trial.fit(net(), indexed(noise=True), shuffle=False)


@case()
def generator_with_its_own_seed(trial):
    def batches():
        generator = np.random.default_rng(1)
        while True:
            yield X[at := generator.choice(38, 8)], Y[at]

    return trial.fit(net(), batches(), steps_per_epoch=4)


@case(of_each_rank=True)
def generator_of_each_ranks_own_rows(trial):
    def batches():
        generator = np.random.default_rng(get_context().rank)
        while True:
            yield X[at := generator.choice(38, 8)], Y[at]

    with get_context().inputs("own"):
        return trial.fit(net(), batches(), steps_per_epoch=3)


@case(of_each_rank=True)
def shuffled_dataset_of_each_ranks_own_rows(trial):
    mine = stream().shard(2, get_context().rank)
    return trial.fit(net(), mine.shuffle(19).batch(8))


@case()
def callback_that_anneals_an_outside_variable(trial):
    tf, keras = small_models.load()
    weight = tf.Variable(1.0, trainable=False)

    class Clock:
        ticks = 0

    class Annealing(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.is_warming, self.clock, self.counts = False, Clock(), collections.Counter()

        def on_epoch_end(self, epoch, logs=None):
            self.is_warming = False
            self.clock.ticks += 1
            self.counts["epochs"] += 1
            weight.assign(weight + 0.1 * (self.clock.ticks + self.counts["epochs"]))

        def on_train_begin(self, logs=None):
            self.is_warming = True
            self.random, self.recent = np.random.default_rng(3), collections.deque([1.0], 2)

        def on_train_batch_end(self, batch, logs=None):
            self.recent.append(self.random.uniform(0.7, 1))
            weight.assign(weight * float(self.recent[0]) + self.is_warming)

    model = net(loss=lambda a, b: weight * tf.reduce_mean((a - b) ** 2, -1))
    return trial.fit(model, X, Y, batch_size=8, callbacks=[Annealing()])


@case()
def evaluate_in_a_callback_and_a_second_fit(trial):
    model, (_, keras) = net(), small_models.load()
    scoring = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: model.evaluate(X, Y, verbose=0)
    )
    model.fit(X, Y, epochs=2, verbose=0, callbacks=[scoring])
    return trial.fit(model, X, Y, batch_size=8)


DECAY = 1.0


@case()
def callbacks_with_state_in_closures_and_globals(trial):
    global DECAY
    (tf, keras), DECAY, rate, losses = small_models.load(), 1.0, 0.1, []

    def schedule(epoch):
        global DECAY
        nonlocal rate
        DECAY *= 0.9
        rate *= DECAY
        return rate

    noise = keras.layers.Lambda(lambda a: a + tf.random.normal(tf.shape(a)), output_shape=(5,))
    noting = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: losses.append(logs["loss"])
    )
    callbacks = [keras.callbacks.LearningRateScheduler(schedule), noting]
    model = net(noise, keras.layers.BatchNormalization())
    return [trial.fit(model, X[:32], Y[:32], batch_size=8, callbacks=callbacks), losses]


def own_loop(trial, dataset, of_epoch=None):
    tf, keras = small_models.load()
    strategy, context = tf.distribute.get_strategy(), get_context()
    model, optimizer, mean = net(), keras.optimizers.Adam(0.05), keras.metrics.Mean()
    notes = {"losses": []}

    def on_replica(x, y):
        with tf.GradientTape() as tape:
            errors = tf.reshape((model(x) - tf.reshape(y, [-1, 1])) ** 2, [-1])
            loss = tf.reduce_sum(errors) / 8
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        mean.update_state(errors)

    step = tf.function(lambda batch: strategy.run(on_replica, batch), reduce_retracing=True)
    batches = strategy.experimental_distribute_dataset(dataset)
    for epoch in context.resumable(range(4), model, optimizer, mean, notes):
        mean.reset_state()
        if of_epoch is not None:
            batches = strategy.experimental_distribute_dataset(of_epoch(dataset))
        for number, batch in context.resumable(batches, numbered=True):
            trial.step(epoch, number)
            step(batch)
        notes["losses"].append(tf.convert_to_tensor(mean.result()))
    return {"weights": model.get_weights(), "losses": list(map(float, notes["losses"]))}


@case()
def own_loop_over_a_shuffled_dataset(trial):
    return own_loop(trial, stream().shuffle(38).batch(8))


@case()
def own_loop_over_a_shuffled_shard(trial):
    return own_loop(trial, trial.shard.to_tf("x", "y", batch_size=8, shuffle=True))


@case(at_step=0)
def own_loop_over_a_part_of_one_shuffle(trial):
    return own_loop(trial, stream().shuffle(38).batch(8), lambda rows: rows.take(3))


@case()
def own_loop_that_shuffles_anew_in_each_epoch(trial):
    return own_loop(trial, stream(), lambda rows: rows.shuffle(38).batch(8))
