"""Each rule, and the whole partitioner, give what the unsplit graph gives. One process does all."""

import zlib
from unittest import mock

import numpy as np
import pytest

from tests.keras.small_models import load
from tests.partition import random_graphs, rule_cases, splitting
from tests.partition.splitting import WAYS

# Their rule only says which shape a draw has. `draws.py` splits the draws that can be split.
ONLY_SHAPED = {
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "StatelessRandomGammaV3",
    "StatelessRandomUniformIntV2",
    "StatelessTruncatedNormalV2",
    "TruncatedNormal",
}


def check_rule(name, way, cases):
    function, names = cases[name]
    random = np.random.default_rng([zlib.crc32(name.encode()), *way])
    arrays = rule_cases.inputs(names, random)
    return splitting.assert_same(splitting.with_gradients(function), arrays, way, random)


def check_graph(seed):
    function, arrays = random_graphs.generate(seed)
    way, random = WAYS[seed % len(WAYS)], np.random.default_rng(seed)
    splitting.assert_same(splitting.with_gradients(function), arrays, way, random)


@pytest.mark.parametrize(
    "way",
    [
        *WAYS[:2],
        pytest.param(WAYS[2], marks=[pytest.mark.sweep, pytest.mark.matrix]),
        pytest.param(WAYS[3], marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_every_rule_splits_its_op_and_the_gradient_without_changing_them(way):
    from spark_tf_runner._partition.rules.signatures import RULES

    cases, split, failures = rule_cases.cases(), set(), {}
    for name in cases:
        try:
            program = check_rule(name, way, cases)
        except Exception as error:
            failures[name] = repr(error)[:500]
            continue
        split |= splitting.split_ops(program)
        if gathered := splitting.gathered_for(program):
            failures[name] = f"It gathers rows for {gathered}."
    assert failures == {}
    in_stretches = {"StatelessRandomNormalV2", "StatelessRandomUniformV2"}
    assert set(RULES) - split <= ONLY_SHAPED | (in_stretches if way.listed else set())


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(x, marks=pytest.mark.sweep) for x in range(16, 300))]
)
def test_a_random_graph_and_its_gradient_are_unchanged(seed):
    check_graph(seed)


@pytest.mark.parametrize(
    ("op", "case", "mistake"),
    [
        ("Max", "reduce_max over 0", lambda found, sum_: {"combine": sum_}),
        ("Softmax", "Softmax", lambda found, sum_: {"inputs": [[2, 1, 0]], "outputs": [[0, 1, 2]]}),
        ("Tile", "Tile", lambda found, sum_: {"resized": ()}),
    ],
)
def test_a_wrong_rule_fails_its_case(op, case, mistake):
    from dataclasses import replace

    from spark_tf_runner._partition.rules.signatures import RULES
    from spark_tf_runner._partition.values import Combine

    right, cases = RULES[op], rule_cases.cases()

    def wrong(node, x):
        return replace(right(node, x), **mistake(right(node, x), Combine.SUM))

    failures = (AssertionError, load()[0].errors.InvalidArgumentError)
    with mock.patch.dict(RULES, {op: wrong}), pytest.raises(failures):
        program = check_rule(case, WAYS[0], cases)
        assert not splitting.gathered_for(program)


def test_a_rule_that_lets_rows_be_summed_up_separately_fails_a_random_graph():
    from spark_tf_runner._partition.rules.signatures import RULES

    def wrong(node, x):
        return RULES["Neg"](node, x[:1])

    with mock.patch.dict(RULES, {"Cumsum": wrong}), pytest.raises(AssertionError):
        for seed in range(16):
            check_graph(seed)


class TestBatchNormalization:
    @staticmethod
    def moments(x):
        from spark_tf_runner._keras.step import batch_norm

        return batch_norm.moments(None, x, [0, 1])

    def normalized(self, x):
        return load()[0].nn.batch_normalization(x, *self.moments(x), None, None, 1e-3)

    def test_takes_one_exchange_forward_and_one_backward(self):
        tf, _ = load()
        weight, x = tf.Variable(tf.ones(4)), rule_cases.inputs(["x"], np.random.default_rng(0))

        def exchanges(layers):
            def gradient(x):
                with tf.GradientTape() as tape:
                    for _ in range(layers):
                        x = tf.tanh(self.normalized(x * weight))
                    loss = tf.reduce_sum(tf.sin(x))
                return tape.gradient(loss, weight)

            return splitting.assert_same(
                gradient, x, WAYS[2], np.random.default_rng(0)
            ).costs.exchanges

        assert [exchanges(1), exchanges(4)] == [3, 9]

    def test_keeps_the_variance_of_values_far_from_zero(self):
        x = (1000 + np.random.default_rng(0).normal(size=(9, 5, 4))).astype("float32")
        trace = splitting.traced(lambda x: self.moments(x)[1], [x], WAYS[0])
        (variance,) = splitting.run(splitting.program_of(trace, WAYS[0], 9), [x], WAYS[0], None)
        np.testing.assert_allclose(variance, x.astype("float64").var((0, 1)), rtol=1e-4)
