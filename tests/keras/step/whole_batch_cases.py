"""Steps whose rows depend on each other, or that draw random numbers. All equal one process's."""

import json
import math
import os
import types

import numpy as np

from spark_tf_runner import get_context
from tests.keras.small_models import dense, fitted, layer_of, load, own_step, rows

CASES = {}


def case(function):
    """Registers a case whose returned value must equal one process's."""
    CASES[function.__name__] = function
    return function


def _fitted(model, **options):
    """Two whole batches, and a short one."""
    return fitted(model, *rows(37), batch_size=16, **options)


def _images(count, side=8):
    return np.random.default_rng(0).uniform(size=(count, side, side, 3)).astype("float32")


def _on_images(*layers):
    _, keras = load()
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers, *head])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


def _tokens(count, length=6):
    random = np.random.default_rng(0)
    kept = np.arange(length) < random.integers(1, length + 1, (count, 1))
    return (random.integers(1, 20, (count, length)) * kept).astype("int32")


def _on_tokens(*layers, length=6):
    _, keras = load()
    start = [keras.Input((length,), dtype="int32"), keras.layers.Embedding(20, 4, mask_zero=True)]
    model = keras.Sequential([*start, *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@case
def batch_normalization_uses_the_global_batch():
    layers = load()[1].layers
    flat = dense(middle=[layers.BatchNormalization(momentum=0.5)])
    images = _on_images(layers.Conv2D(4, 3), layers.BatchNormalization(momentum=0.5), layers.ReLU())
    masked = _on_tokens(layers.BatchNormalization(), layers.GlobalAveragePooling1D())
    return [
        _fitted(flat, validation_data=rows(5, seed=1)),
        fitted(images, _images(18), rows(18)[1], batch_size=8),
        fitted(masked, _tokens(18), rows(18)[1], batch_size=8),
    ]


@case
def dropout_and_noise_draw_one_processs_numbers():
    layers = load()[1].layers
    noisy = [layers.Dropout(0.3), layers.GaussianNoise(0.2), layers.GaussianDropout(0.1, seed=5)]
    # In plain tf-keras the turns of the loop race for their masks, so no two runs are equal.
    in_the_loop = 0.2 * hasattr(load()[1], "ops")
    recurrent = _on_tokens(layers.LSTM(3, dropout=0.2, recurrent_dropout=in_the_loop))
    return [
        _fitted(dense(middle=noisy)),
        fitted(recurrent, _tokens(18), rows(18)[1], batch_size=8),
    ]


@case
def keras_3_random_image_layers_draw_one_processs_numbers():
    layers = load()[1].layers
    augment = [layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomContrast(0.3)]
    model = _on_images(*augment, layers.MixUp(), layers.Conv2D(2, 3), layers.SpatialDropout2D(0.3))
    return fitted(model, _images(18), rows(18)[1], batch_size=8)


@case
def tensorflows_own_random_ops_draw_one_processs_numbers():
    tf, _ = load()
    generator = tf.random.Generator.from_seed(5)

    def noisy(layer, x, training):
        shape = tf.shape(x)
        draws = [
            tf.random.normal(shape),
            tf.random.uniform(shape, seed=3),
            tf.random.truncated_normal(shape),
            tf.cast(tf.random.uniform(shape, 0, 3, tf.int32), tf.float32),
            tf.random.stateless_normal(shape, [1, 2]),
            generator.normal(shape),
        ]
        return x + 0.1 * tf.add_n(draws) if training else x

    def shuffled(layer, x, training):
        return x + 0.1 * tf.gather(x, tf.random.shuffle(tf.range(tf.shape(x)[0])))

    def in_a_loop(layer, x, training):
        def turn(at, x):
            x += 0.1 * tf.random.poisson(tf.shape(x), 1.0)
            return at + 1, tf.cond(at > 0, lambda: x + tf.random.normal(tf.shape(x)), lambda: x)

        return tf.while_loop(lambda at, x: at < 3, turn, (0, x), maximum_iterations=3)[1]

    # The last batch has a single row, and so a rewrite of its own.
    models = [dense(middle=[layer_of(each)]) for each in (noisy, shuffled, in_a_loop)]
    return [fitted(model, *rows(33), batch_size=16) for model in models]


@case
def a_loop_over_the_rows_gathers_them_once():
    tf, _ = load()

    def loss(y, predicted):
        def turn(at, total):
            return at + 1, 0.5 * total + tf.reduce_sum((y[at] - predicted[at]) ** 2)

        return tf.while_loop(lambda at, total: at < tf.shape(y)[0], turn, (0, 0.0))[1]

    result = _fitted(model := dense(loss=loss))
    for program in getattr(model.train_function, "programs", ()):
        assert program.costs.exchanges <= 2
    return result


@case
def losses_that_compare_rows_with_each_other():
    tf, _ = load()
    losses = [
        lambda y, predicted: tf.reduce_logsumexp(predicted * tf.transpose(y), axis=1),
        lambda y, predicted: 0.1 * tf.cumsum((y - predicted)[:, 0] ** 2),
        lambda y, predicted: tf.math.top_k((y - predicted)[:, 0] ** 2, 4).values,
        lambda y, predicted: (tf.sort(predicted[:, 0]) - tf.sort(y[:, 0])) ** 2,
    ]
    return [_fitted(dense(loss=each)) for each in losses]


@case
def a_regularizer_that_multiplies_rows_with_each_other():
    tf, keras = load()

    def apart(x):
        return 0.01 * tf.reduce_sum(tf.matmul(x, x, transpose_b=True) ** 2)

    return _fitted(dense(middle=[keras.layers.Dense(3, activity_regularizer=apart)]))


@case
def keras_3_float8_training():
    _, keras = load()
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.quantize("float8")
    model.compile("sgd", "mse")
    return _fitted(model)


@case
def a_step_that_gathers_predictions_and_divides_by_a_fixed_batch_size():
    tf, _ = load()

    def loss(model, y, predicted):
        everyone = tf.distribute.get_replica_context().all_gather(predicted, axis=0)
        return tf.reduce_sum((predicted - tf.reduce_mean(everyone**2) - y) ** 2) / 12

    return fitted(own_step(loss), *rows(24), batch_size=12)


@case
def steps_that_scale_by_the_number_of_replicas_wherever_they_read_it():
    tf, keras = load()
    strategy, workers = tf.distribute.get_strategy(), get_context().world_size
    count = strategy.num_replicas_in_sync
    each, scale = 12 // count, 1 / count
    assert round(scale * count, 6) == 1

    def mean(y, predicted):
        return tf.reduce_mean((y - predicted) ** 2)

    def halved(model, y, predicted):
        print(get_context().world_size)
        return 0.5 * mean(y, predicted)

    def over_the_global_batch(model, y, predicted):
        size = each * tf.distribute.get_strategy().num_replicas_in_sync
        return tf.reduce_sum((y - predicted) ** 2) / size

    def in_other_forms(model, y, predicted):
        numbers = [tf.constant(count, tf.float32), np.sqrt(count), float(f"{count:d}"), -count]
        pieces = tf.reshape(y - predicted, [count, -1])
        return sum(tf.reduce_mean(pieces[at] ** 2) for at in range(count)) * abs(math.prod(numbers))

    settings = types.SimpleNamespace(replicas=count)
    losses = [
        lambda model, y, predicted: mean(y, predicted) * (1.0 / count) * (0.5 / workers),
        lambda model, y, predicted: mean(y, predicted) * (1.0 / settings.replicas),
        lambda model, y, predicted: mean(y, predicted) / (2 * strategy.num_replicas_in_sync),
        lambda model, y, predicted: mean(y, predicted) * (1.0 / strategy.num_replicas_in_sync),
        lambda model, y, predicted: getattr(keras, "ops", tf).divide(mean(y, predicted), count),
        lambda model, y, predicted: mean(y, predicted) / tf.cast(workers, tf.float32),
        lambda model, y, predicted: mean(y, predicted) * scale + 0.5 * scale,
        lambda model, y, predicted: getattr(keras, "ops", tf).multiply(scale, mean(y, predicted)),
        halved,
        in_other_forms,
        over_the_global_batch,
    ]
    models = [*map(own_step, losses), own_step(losses[0], run_eagerly=True)]
    found = [fitted(model, *rows(24), batch_size=12) for model in models]
    assert json.loads(json.dumps([count, settings.replicas])) == [len(range(count))] * 2
    return found


@case
def a_metric_in_python_sees_the_global_batch():
    tf, _ = load()

    def median_error(y, predicted):
        found = tf.numpy_function(lambda x: np.median(np.abs(x)), [y - predicted], tf.float32)
        return tf.reshape(found, [])

    return _fitted(dense(metrics=[median_error]))


@case
def a_step_writes_one_summary_of_the_global_batch():
    tf, _ = load()
    context = get_context()
    folder = os.path.join(context.all_gather(context.scratch_dir)[0], "one-summary")
    writer = tf.summary.create_file_writer(folder, filename_suffix=f".{context.rank}")

    def logs(model, value, y):
        with writer.as_default():
            tf.summary.write("y", tf.reduce_mean(y), step=model.optimizer.iterations)
        return {"loss": value}

    _fitted(own_step(logs=logs))
    writer.close()
    context.barrier()
    files = tf.data.TFRecordDataset(tf.io.gfile.glob(f"{folder}/*"))
    events = [tf.compat.v1.Event.FromString(each.numpy()) for each in files]
    return [tf.make_ndarray(value.tensor) for event in events for value in event.summary.value]


@case
def a_queue_and_variables_that_a_loop_and_a_branch_write():
    tf, _ = load()
    queue, total = tf.Variable(tf.ones((20, 1)), False), tf.Variable(0.0, False)

    def loss(model, y, predicted):
        value = tf.reduce_mean((y - predicted) ** 2) + 0.1 * tf.reduce_mean(predicted * queue[:, 0])
        queue.assign(tf.concat([predicted, queue], 0)[:20])

        def add(at):
            total.assign_add(tf.reduce_sum(y) * tf.cast(at, tf.float32))
            return (at + 1,)

        tf.while_loop(lambda at: at < 3, add, (0,))
        tf.cond(
            tf.reduce_mean(y) > 0, lambda: total.assign_add(1.0), lambda: total.assign_sub(value)
        )
        return value

    return [_fitted(own_step(loss)), queue.numpy(), total.numpy() / 100]


@case
def two_zipped_datasets_of_different_batch_sizes():
    tf, keras = load()

    class SemiSupervised(keras.Sequential):
        def train_step(self, data):
            (x, y), unlabelled = data
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(x) - y) ** 2) + tf.reduce_mean(self(unlabelled) ** 2)
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"loss": loss}

    model = SemiSupervised(
        [keras.Input((4,)), keras.layers.Dense(64, "tanh"), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.01))
    slices = tf.data.Dataset.from_tensor_slices
    result = fitted(
        model, tf.data.Dataset.zip(slices(rows(48)).batch(16), slices(rows(120, 1)[0]).batch(40))
    )
    for program in getattr(model.train_function, "programs", ()):
        assert program.costs.split_share > 0.9
    return result


@case
def lengths_that_vary_cause_no_rewrite_each():
    tf, keras = load()
    model = _on_tokens(keras.layers.GRU(3), length=None)
    data = [(_tokens(6 + at % 3, at), rows(6 + at % 3)[1]) for at in range(2, 10)]
    specs = (tf.TensorSpec((None, None), tf.int32), tf.TensorSpec((None, 1)))
    dataset = tf.data.Dataset.from_generator(lambda: iter(data), output_signature=specs)
    result = fitted(model, dataset.apply(tf.data.experimental.assert_cardinality(8)))
    assert len(getattr(model.train_function, "programs", ())) <= 2
    return result


@case
def sparse_and_ragged_inputs_are_split():
    tf, keras = load()
    x = rows(37)[0]
    sparse = tf.sparse.from_dense(np.tile(x * (x > 0), 50))

    class Product(keras.layers.Dense):
        def call(self, x):
            return tf.sparse.sparse_dense_matmul(x, tf.convert_to_tensor(self.kernel))

    slices, results = tf.data.Dataset.from_tensor_slices, []
    for first in (keras.layers.Dense(3), Product(3, use_bias=False)):
        model = keras.Sequential([keras.Input((200,), sparse=True), first, keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.002), "mse")
        results.append(fitted(model, slices((sparse, rows(37)[1])).batch(16)))
    for program in getattr(model.train_function, "programs", ()):
        products = [x for x in program.function.nodes if x.op == "SparseTensorDenseMatMul"]
        assert products and all(each.is_piece for each in products)

    class Padding(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = _on_tokens(keras.layers.GlobalAveragePooling1D(), length=None)

        def call(self, tokens):
            return self.inner(tokens.to_tensor())

    model = Padding()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    ragged = tf.RaggedTensor.from_tensor(_tokens(37), padding=0)
    results.append(fitted(model, slices((ragged, rows(37)[1])).batch(16)))
    assert len(getattr(model.train_function, "programs", ())) <= 2
    return results


@case
def only_the_chief_makes_a_metric_loads_the_model_and_evaluates():
    _, keras = load()
    context, model, found = get_context(), dense(), None
    _fitted(model)
    if context.is_chief:
        x, y = rows(9, seed=2)
        model.save(path := f"{context.scratch_dir}/chiefs.keras")
        metric = keras.metrics.MeanAbsoluteError()
        metric.update_state(y, keras.models.load_model(path)(x))
        found = [float(metric.result()), model.evaluate(x, y, verbose=0), model.test_on_batch(x, y)]
    return [context.all_gather(found)[0], model.evaluate(*rows(7), verbose=0)]


@case
def only_the_chief_passes_validation_data():
    held_out = rows(9, seed=2) if get_context().is_chief else None
    return _fitted(dense(), validation_data=held_out, epochs=3)


@case
def only_the_chief_draws_from_the_models_generator_between_epochs():
    _, keras = load()
    model = dense(middle=[keras.layers.Dropout(0.5)])

    def look(epoch, logs):
        if get_context().is_chief and hasattr(keras, "ops"):
            model(rows(3)[0], training=True)

    return _fitted(model, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=look)])
