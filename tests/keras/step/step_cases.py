"""Losses, steps, state and metrics of the user's own, which must equal one process's."""

import numpy as np

from spark_tf_runner import get_context
from tests.keras.small_models import dense, fitted, layer_of, load, own_step, rows, weights_for

CASES = {}


def case(function):
    """Registers a case whose returned value must equal one process's."""
    CASES[function.__name__] = function
    return function


def _fitted(model, **options):
    """Two whole batches and one of a single row, which leaves replicas idle."""
    return fitted(model, *rows(33), batch_size=16, **options)


@case
def sums_rows_and_keras_losses_in_add_loss_beside_a_mean():
    tf, keras = load()

    def call(layer, x, training):
        layer.add_loss(0.01 * tf.reduce_sum(x**2))
        layer.kept = x  # The next line waits for the other replicas, which set it too.
        layer.add_loss(tf.sqrt(tf.reduce_mean(x**2)) * tf.reduce_mean(layer.kept))
        layer.add_loss(0.1 * tf.reduce_mean(tf.abs(x)))
        layer.add_loss(keras.losses.MeanSquaredError()(x, tf.ones_like(x)))
        if hasattr(keras, "ops"):  # tf-keras takes scalars only.
            layer.add_loss(0.01 * tf.reduce_sum(x, axis=1))
        return x

    return _fitted(dense(middle=[layer_of(call)]), validation_data=rows(7, seed=1))


@case
def wide_kernels_on_few_channels_and_stacked_recurrent_cells():
    _, keras = load()
    layers = keras.layers
    middle = [
        layers.Dense(80),
        layers.Reshape((40, 2)),
        layers.Conv1D(3, 16, strides=4),
        layers.Conv1DTranspose(1, 15, strides=2),
        layers.Conv1D(2, 20, strides=9, padding="same"),
        layers.RNN([layers.GRUCell(3), layers.LSTMCell(2)]),
    ]
    return _fitted(dense(middle=middle))


@case
def compiled_losses_and_metrics_that_reduce_the_batch_themselves():
    tf, keras = load()

    def loss(y, predicted):
        errors, mask = (y - predicted) ** 2, tf.cast(y > -0.5, tf.float32)
        masked = tf.reduce_sum(errors * mask) / (tf.reduce_sum(mask) + 1)
        by_count = tf.reduce_sum(errors) / tf.cast(tf.shape(y)[0] + 1, tf.float32)
        return 0.01 * tf.reduce_sum(errors) + masked + by_count + tf.sqrt(tf.reduce_mean(errors))

    def largest(y, predicted):
        return tf.reduce_max(y - predicted)

    def of_positives(y, predicted):
        chosen = tf.boolean_mask(predicted, y > 0.2)
        return tf.cond(tf.size(chosen) > 0, lambda: tf.reduce_mean(chosen), lambda: 0.0)

    return _fitted(dense(keras.optimizers.SGD(0.02), loss=loss, metrics=[largest, of_positives]))


@case
def one_loss_a_row_and_a_loss_that_is_a_python_number():
    _, keras = load()
    each_row = keras.losses.MeanSquaredError(reduction="none")
    constant = dense(loss=lambda y, predicted: 0.5)
    return [
        _fitted(dense(keras.optimizers.SGD(0.005), loss=each_row)),
        constant.evaluate(*rows(9), verbose=0),
    ]


@case
def own_step_with_means_regularizers_and_logs_under_other_keys():
    tf, keras = load()
    outside, error = keras.metrics.Mean("outside"), keras.losses.MeanAbsoluteError()

    def loss(model, y, predicted):
        return tf.reduce_mean((y - predicted) ** 2) + error(y, predicted) + sum(model.losses)

    def logs(model, value, y):
        outside.update_state(value)
        total = tf.reduce_sum(y)
        return {
            "last": value,
            "so far": outside.result(),
            "root": outside.result() ** 0.5,
            "y": total,
        }

    return _fitted(own_step(loss, logs=logs, kernel_regularizer="l2"))


@case
def gradients_clipped_and_applied_by_hand():
    tf, _ = load()

    def update(model, gradients):
        clipped, _ = tf.clip_by_global_norm(gradients, 0.3)
        for weight, gradient in zip(model.trainable_weights, clipped, strict=True):
            weight.assign_sub(0.1 * gradient)

    return _fitted(own_step(update=update))


@case
def optimizer_called_in_a_branch_of_a_step_that_is_a_tf_function():
    tf, _ = load()
    calls = tf.Variable(0)

    def update(model, gradients):
        def apply():
            model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
            return 1

        calls.assign_add(1)
        tf.cond(calls % 2 == 0, apply, lambda: 0)

    model = own_step(update=update, decorate=tf.function)
    return {**_fitted(model), "updates": int(model.optimizer.iterations), "calls": int(calls)}


@case
def steps_written_for_tensorflows_convention():
    tf, _ = load()
    strategy = tf.distribute.get_strategy()

    def averaged(model, y, predicted):
        each = tf.reduce_sum((y - predicted) ** 2, axis=1)
        return (
            tf.nn.compute_average_loss(each)
            + tf.nn.compute_average_loss(each, global_batch_size=16)
            + tf.reduce_sum(each) / 16
            + tf.reduce_mean(each) / strategy.num_replicas_in_sync
            + tf.nn.scale_regularization_loss(tf.add_n(model.losses))
        ) / 4

    def reduced(model, value, y):
        return {"loss": tf.distribute.get_replica_context().all_reduce("SUM", value)}

    return [
        _fitted(own_step(averaged, kernel_regularizer="l2")),
        _fitted(own_step(averaged, logs=reduced, kernel_regularizer="l2")),
    ]


@case
def step_that_gathers_the_other_replicas_rows_itself():
    tf, _ = load()

    def loss(model, y, predicted):
        others = tf.distribute.get_replica_context().all_gather(y, axis=0)
        each = (predicted[:, 0] - tf.reduce_max(others)) ** 2
        return tf.nn.compute_average_loss(each, global_batch_size=12)

    def logs(model, value, y):
        return {"loss": tf.distribute.get_replica_context().all_reduce("SUM", value)}

    return fitted(own_step(loss, logs=logs), *rows(24), batch_size=12)


@case
def sums_in_steps_that_run_eagerly_or_read_the_static_batch_size():
    tf, _ = load()

    def static(model, y, predicted):
        return tf.reduce_sum((y - predicted) ** 2) / y.shape[0]

    def summed(model, y, predicted):
        return tf.reduce_sum((y - predicted) ** 2) / 16

    return [
        fitted(own_step(static), *rows(24), batch_size=12),
        _fitted(own_step(summed, run_eagerly=True)),
        _fitted(own_step(run_eagerly=True)),
    ]


@case
def state_that_layers_update():
    tf, keras = load()

    def build(layer, shape):
        def zeros(name, shape=(), dtype="float32"):
            return layer.add_weight(
                name=name, shape=shape, dtype=dtype, initializer="zeros", trainable=False
            )

        layer.centre, layer.peak = zeros("centre", shape[1:]), zeros("peak")
        layer.calls, layer.seen = zeros("calls"), zeros("seen", dtype="int32")

    def call(layer, x, training):
        if training:
            layer.centre.assign(0.5 * layer.centre + 0.5 * tf.reduce_mean(x, 0))
            layer.peak.assign(tf.maximum(layer.peak, tf.reduce_max(x)))
            layer.calls.assign_add(1.0)
            layer.seen.assign_add(tf.shape(x)[0])
        return x - layer.centre

    middle = [layer_of(call, build)]
    if hasattr(keras, "ops"):  # tf-keras 2.17's own cannot be traced.
        middle.append(keras.layers.SpectralNormalization(keras.layers.Dense(3)))
    return _fitted(dense(middle=middle))


@case
def metrics_that_keep_a_maximum_or_count_batches():
    tf, keras = load()

    class Own(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="own")
            self.rows = None
            self.worst, self.roots, self.batches = (
                self.add_weight(name=name, shape=(), initializer="zeros") for name in "abc"
            )

        def update_state(self, y, predicted, sample_weight=None):
            self.worst.assign(tf.maximum(self.worst, tf.reduce_max(tf.abs(y - predicted))))
            self.roots.assign_add(tf.sqrt(tf.reduce_mean((y - predicted) ** 2)))
            self.batches.assign_add(1.0)
            if self.rows is None:  # Some metrics get their variables only in the step.
                self.rows = self.add_weight(name="rows", shape=(), initializer="zeros")
            self.rows.assign_add(tf.reduce_sum(tf.ones_like(y)))

        def result(self):
            return {
                "worst": self.worst * 1,
                "root": self.roots / self.batches,
                "rows": self.rows * 1,
            }

    return _fitted(dense(metrics=[Own()]), validation_data=rows(7, seed=1))


@case
def built_in_metrics_need_no_exchange_of_their_own():
    _, keras = load()
    kinds = keras.metrics
    metrics = [
        kinds.AUC(name="auc", multi_label=True, num_labels=2),
        kinds.AUC(name="uneven", thresholds=[0.1, 0.45, 0.5]),
        kinds.Recall(name="recall", top_k=1),
        kinds.PrecisionAtRecall(0.5),
        kinds.TruePositives(name="true"),
        kinds.BinaryIoU(name="iou"),
        kinds.F1Score(average="macro", threshold=0.5),
        kinds.R2Score(),
        kinds.RootMeanSquaredError(),
        kinds.CosineSimilarity(),
    ]
    middle = [keras.layers.Dense(2, "sigmoid")]
    model = keras.Sequential([keras.Input((4,)), *middle])
    model.compile("sgd", "binary_crossentropy", metrics=metrics, weighted_metrics=["mae"])
    x = rows(33)[0]
    result = fitted(model, x, (x[:, :2] > 0) * 1.0, sample_weight=weights_for(33), batch_size=16)
    for program in getattr(model.train_function, "programs", ()):
        assert program.costs.exchanges <= 1  # The last batch has one row, and is not split.
    return result


@case
def stateful_rnn():
    _, keras = load()
    rnn = keras.layers.SimpleRNN(3, stateful=True)
    model = keras.Sequential([keras.Input((4, 1), batch_size=8), rnn, keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae"])
    x, y = rows(24)
    return fitted(model, x[..., None], y, batch_size=8, validation_data=(x[:8, :, None], y[:8]))


@case
def batch_size_written_into_a_layer():
    tf, _ = load()
    fixed = layer_of(lambda layer, x, training: tf.reshape(tf.reshape(x, (12, -1)), (-1, 5)))
    flat = layer_of(lambda layer, x, training: tf.reshape(tf.reshape(x, (-1, 60)), (-1, 5)))
    return [fitted(dense(middle=[each]), *rows(24), batch_size=12) for each in (fixed, flat)]


@case
def models_after_clear_session_are_distributed_too():
    tf, keras = load()
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    keras.backend.clear_session()
    model = dense()
    assert model.distribute_strategy.num_replicas_in_sync == replicas
    return _fitted(model)


@case
def compute_loss_that_is_assigned_to_the_model():
    tf, _ = load()
    model = dense()
    model.compute_loss = lambda x, y, predicted, *_, **__: tf.reduce_mean(tf.abs(y - predicted))
    return [_fitted(model, validation_data=rows(5, seed=1)), model.evaluate(*rows(6), verbose=0)]


@case
def loop_with_a_tape_outside_fit():
    tf, keras = load()
    model, (x, y) = dense(), rows(8)
    optimizer, seen = keras.optimizers.Adam(0.05), keras.metrics.Mean()
    for _ in range(3):
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError()(y, model(x, training=True))
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        seen.update_state(loss)
    return [model.get_weights(), float(seen.result())]


@case
def predict_builds_a_model_without_using_up_a_generator():
    _, keras = load()
    model = keras.Sequential([keras.layers.Dense(1)])
    predicted = model.predict(((np.full((1, 4), at, "f"),) for at in range(6)), verbose=0)
    model.compile("sgd", "mse")
    return [predicted, _fitted(model)]


@case
def keras_3_unseeded_draws_in_a_layer():
    tf, keras = load()
    noisy = layer_of(lambda layer, x, training: x + 0 * keras.random.normal(tf.shape(x)))
    return _fitted(dense(middle=[noisy]), validation_data=rows(5, seed=1))


@case
def keras_3_jit_compile_with_a_lookup_layer():
    _, keras = load()
    lookup = keras.layers.IntegerLookup(vocabulary=[1, 2], output_mode="one_hot")
    model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=True)
    return fitted(model, np.arange(16)[:, None] % 3, rows(16)[1], batch_size=8)


@case
def keras_3_weights_of_int8_and_bfloat16():
    _, keras = load()
    # It only copies, because oneDNN rounds sums of bfloat16 differently on some CPUs.
    copying = keras.layers.Dense(
        3, dtype="bfloat16", trainable=False, kernel_initializer="identity"
    )
    model = dense(middle=[copying])
    model.layers[0].quantize("int8")
    model.layers[0].trainable = False
    model.compile("sgd", "mse")
    result = _fitted(model)
    return [[each.astype("float32") for each in result["weights"]], result["history"]]


@case
def keras_3_cap_on_epochs():
    _, keras = load()
    cap = getattr(keras.config, "set_max_epochs", lambda epochs: None)
    cap(1)
    try:
        return _fitted(dense())
    finally:
        cap(None)


@case
def step_that_writes_summaries_and_prints_on_the_chief_only():
    tf, _ = load()
    context = get_context()
    writer = tf.summary.create_file_writer(f"{context.scratch_dir}/summaries")

    def logs(model, value, y):
        with writer.as_default():
            tf.summary.write("loss", value, step=0)
        if context.is_chief:
            tf.print(tf.exp(value), output_stream=f"file://{context.scratch_dir}/printed")
        return {"loss": value}

    return _fitted(own_step(logs=logs))


@case
def summaries_of_the_batch_that_go_back_into_its_rows():
    tf, _ = load()

    def loss(y, predicted):
        tiled = tf.tile(tf.reduce_mean(predicted, 0, keepdims=True), [tf.shape(y)[0], 1])
        kinds = tf.cast(y[:, 0] > 0, tf.int32)
        counts = tf.reduce_sum(tf.one_hot(kinds, 2, dtype=tf.int32), axis=0)
        balanced = (y - predicted + tiled)[:, 0] ** 2 / tf.cast(tf.gather(counts, kinds), "float32")
        positives = tf.math.count_nonzero(y > 1)
        return tf.reduce_mean(balanced) + tf.where(positives > 0, tf.reduce_mean(predicted**2), 0.0)

    return _fitted(dense(loss=loss))


@case
def mean_over_the_batch_of_sequences_whose_length_changes():
    tf, keras = load()
    random = np.random.default_rng(0)
    pairs = [tuple(random.normal(size=(2, 12, steps, 1)).astype("float32")) for steps in (3, 5, 4)]
    specs = (tf.TensorSpec((None, None, 1)),) * 2
    model = keras.Sequential([keras.Input((None, 1)), keras.layers.Dense(1)])
    model.compile(
        "sgd", lambda y, predicted: tf.reduce_sum(tf.reduce_mean((y - predicted) ** 2, 0))
    )
    return fitted(
        model, tf.data.Dataset.from_generator(lambda: iter(pairs), output_signature=specs)
    )


@case
def loss_that_is_logged_before_its_gradient_is_taken_and_a_baseline_read_before_its_update():
    tf, keras = load()
    tracked, baseline = keras.metrics.Mean(), keras.metrics.Mean()

    def masked(model, y, predicted):
        value = tf.reduce_max((y - predicted) ** 2)
        with model.tape.stop_recording():
            tracked.update_state(value)
        return value

    def against_baseline(model, y, predicted):
        before = baseline.result()
        baseline.update_state(y)
        return tf.reduce_mean((y - before - predicted) ** 2)

    return [_fitted(own_step(masked)), _fitted(own_step(against_baseline))]


@case
def eager_step_that_counts_in_python_and_an_integer_metric_outside_fit():
    _, keras = load()
    state, whole_numbers = {"calls": 0}, keras.metrics.Sum(dtype="int32")

    class Alternating(keras.Sequential):
        _steps = 0

        def train_step(self, data):
            self._steps += 1
            state["calls"] += 1
            return super().train_step(data) if self._steps % 2 else self.test_step(data)

    model = Alternating([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    for _ in range(3):
        whole_numbers.update_state(5)
    return [_fitted(model), state["calls"], int(whole_numbers.result())]


@case
def gradients_that_are_shared_penalized_or_normalized_are_each_summed_once():
    _, keras = load()
    layers, row = keras.layers, keras.Input((4,))
    twice = layers.Dense(4, "tanh", kernel_regularizer="l2")
    hidden = layers.Dense(6, "tanh", kernel_regularizer="l2")(twice(twice(row)))
    hidden = layers.Dense(3, "tanh")(layers.BatchNormalization()(hidden))
    model = keras.Model(row, layers.Dense(1)(hidden))
    model.compile(keras.optimizers.SGD(0.1, global_clipnorm=0.5), "mse")
    return _fitted(model)


@case
def padded_convolutions_in_three_dimensions_and_wide_depthwise_ones():
    _, keras = load()
    layers = keras.layers
    middle = [layers.Dense(60), layers.Reshape((5, 4, 3, 1))]
    middle += [layers.Conv3D(2, (3, 2, 4), step, "same") for step in (1, 2)]
    middle += [layers.Conv3DTranspose(1, 3, 2, "same"), layers.Reshape((6, 8, 2))]
    middle += [layers.DepthwiseConv2D(5, 1, "same"), layers.DepthwiseConv2D(4, 2, "valid")]
    return _fitted(dense(middle=[*middle, layers.Flatten()]))


@case
def convolutions_whose_kernels_are_larger_than_their_images():
    _, keras = load()
    sizes = [((3, 3), 1), ((4, 2), 1), ((5, 5), 2), ((2, 3), 2)]
    middle = [keras.layers.Conv2D(2, size, step, "same") for size, step in sizes]
    return _fitted(
        dense(
            middle=[
                keras.layers.Dense(6),
                keras.layers.Reshape((2, 3, 1)),
                *middle,
                keras.layers.Flatten(),
            ]
        )
    )
