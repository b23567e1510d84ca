"""The stages' Params follow pyspark.ml's habits, and need no Spark."""

import contextlib
import functools

import pytest
from pyspark.ml.param.shared import HasWeightCol

from spark_tf_runner import ConfigError
from spark_tf_runner._worker import stage_fit
from spark_tf_runner.ml import KerasClassifier, KerasRegressor
from tests.keras import small_models
from tests.ml import builders


def test_each_keyword_of_the_function_is_a_param_with_a_getter_and_a_setter():
    stage = KerasClassifier(units=5, buildFn=builders.dense).setRate(0.5).setEpochs(3)
    assert (stage.getUnits(), stage.getRate(), stage.getActivation()) == (5, 0.5, "softmax")
    assert "rate: a keyword of buildFn (default: 0.1, current: 0.5)" in stage.explainParams()


def test_a_copy_takes_extra_values_and_leaves_the_original_alone():
    stage = KerasRegressor(buildFn=builders.dense, units=1)
    copy = stage.copy({stage.getParam("rate"): 0.7, stage.epochs: 4})
    assert (copy.uid, copy.getRate(), copy.getEpochs(), copy.getUnits()) == (stage.uid, 0.7, 4, 1)
    assert (stage.getRate(), stage.getEpochs()) == (0.1, 1)


def test_another_function_brings_other_params_and_a_fixed_param_is_shared():
    stage = KerasClassifier().setBuildFn(builders.dense).setUnits(4).setSeed(9)
    stage.setBuildFn(lambda units, seed=1, depth=2: None)
    assert (stage.hasParam("rate"), stage._keyword_values()) == (
        False,
        {"units": 4, "seed": 9, "depth": 2},
    )


def test_a_grid_over_functions_gives_each_its_own_defaults():
    stage = KerasClassifier(buildFn=builders.dense, rate=0.3)
    copy = stage.copy({stage.buildFn: functools.partial(builders.dense, units=99)})
    assert (copy.getUnits(), copy.getRate(), stage.getUnits()) == (99, 0.3, 3)


def test_one_vs_rest_sees_that_it_takes_weights():
    assert isinstance(KerasClassifier(), HasWeightCol)


def _subclassed(keras):
    class Gated(keras.Model):
        def __init__(self):
            super().__init__()
            self.out, self.gate = keras.layers.Dense(1), keras.layers.Dense(2, "sigmoid")

        def call(self, x):
            return self.out(self.gate(x))

    return Gated()


def _nested(keras):
    return keras.Sequential([keras.Sequential([keras.layers.Dense(1, "sigmoid")])])


@pytest.mark.parametrize(
    ("build", "loss", "is_logits"),
    [
        (_nested, lambda losses: losses.binary_crossentropy, False),
        (_nested, lambda losses: "mse", False),
        (_subclassed, lambda losses: losses.BinaryCrossentropy(from_logits=True), True),
        (_subclassed, lambda losses: "hinge", True),
        (_subclassed, lambda losses: "mse", None),
    ],
)
def test_probabilities_are_told_from_logits(build, loss, is_logits):
    _, keras = small_models.load()
    model = build(keras)
    model.compile("sgd", loss(keras.losses))
    with pytest.raises(ConfigError) if is_logits is None else contextlib.nullcontext():
        assert stage_fit._output_of(model, builders.X) == (1, is_logits, "")


def _cross_entropy_of_logits(tf, y, x):
    return tf.nn.sigmoid_cross_entropy_with_logits(y, x)


def _negative_overlap_of_logits(tf, y, x):
    return -tf.reduce_sum(y * tf.sigmoid(x)) / tf.reduce_sum(y + tf.sigmoid(x))


def _clipped_cross_entropy(tf, y, x):
    x = tf.clip_by_value(x, 1e-7, 1 - 1e-7)
    return -y * tf.math.log(x) - (1 - y) * tf.math.log(1 - x)


def _bare_cross_entropy(tf, y, x):
    return -tf.math.log(y * x + (1 - y) * (1 - x))


def _checked_squares(tf, y, x):
    tf.debugging.assert_non_negative(x)
    return (y - x) ** 2


@pytest.mark.parametrize("label_form", ["", stage_fit.FLAGS])
@pytest.mark.parametrize(
    ("loss", "output", "is_logits"),
    [
        (_cross_entropy_of_logits, 0.3, True),
        (_cross_entropy_of_logits, -2.0, True),
        (_negative_overlap_of_logits, -2.0, True),
        (lambda tf, y, x: tf.nn.relu(1 - (2 * y - 1) * x), 0.3, True),
        (lambda tf, y, x: (y - x) ** 2, 1.02, False),
        (_clipped_cross_entropy, 0.3, False),
        (_bare_cross_entropy, 0.3, False),
        (_checked_squares, 0.3, False),
    ],
)
def test_a_loss_of_the_users_own_says_whether_it_takes_logits(loss, output, is_logits, label_form):
    tf, keras = small_models.load()
    width, bias = 3 if label_form else 1, keras.initializers.Constant(output)
    last = keras.layers.Dense(width, kernel_initializer="zeros", bias_initializer=bias)
    model = keras.Sequential([last])
    model.compile("sgd", functools.partial(loss, tf))
    if label_form:
        found = stage_fit._output_for_several_labels(model, builders.X, label_form)
    else:
        found = stage_fit._output_of(model, builders.X)
    assert found == (width, is_logits, label_form)


def test_secrets_among_the_runners_options_are_not_shown():
    stage = KerasClassifier(runnerOptions={"env": {"KEY": "s3cret"}, "timeout": 9})
    assert "{'env': '...', 'timeout': 9}" in stage.copy().explainParams()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"batch_size": 8}, "no Param 'batch_size'.* Did you mean batchSize"),
        ({"epochs": 0}, "epochs.* 1 or more"),
        ({"featuresCol": 3}, "featuresCol.* a column's name"),
        ({"buildFn": "dense"}, "buildFn.* must be a function"),
        ({"buildFn": lambda copy=1: None}, "keyword 'copy' cannot become a Param"),
    ],
)
def test_a_wrong_param_is_refused_at_once(params, message):
    with pytest.raises(ConfigError, match=message):
        KerasClassifier(**params)
