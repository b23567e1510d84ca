"""What the runner does for speed, and that the user's own settings win. One launch sees it all."""

import os
import platform
import sys
from unittest import mock

import numpy as np
import pytest

from spark_tf_runner import MirroredStrategyRunner, get_context
from tests.collectives.threads import on_hosts_of
from tests.keras.small_models import compiled_parts, dense, load, nodes_of, numbered, rows, tally

pytestmark = [pytest.mark.matrix, pytest.mark.slow]
LONG = 10_000  # The steps of a fit that is worth compiling for.


def _exchanges(**options):
    """What carries a step's gradients, in how many buffers, and the rows' tally."""
    tf, _ = load()
    options = tf.distribute.experimental.CommunicationOptions(**options)
    strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    with strategy.scope():
        model = tally(10)
    model.fit(*numbered(0, 10), batch_size=4, epochs=2, verbose=0)
    (exchange,) = [each for each in nodes_of(model) if each.op == "PyFunc"]
    through = strategy.extended.replicas.collective.transports()
    return (*through, len(exchange.inputs)), model.get_weights()[0]


def _compiled_parts(steps, data=None, **options):
    """How many parts of the step XLA compiles, in a fit that plans so many steps."""
    tf, keras = load()
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = dense(**options)
    stop = keras.callbacks.EarlyStopping("loss", min_delta=1e9, mode="min")
    given = {"x": data} if data else dict(zip("xy", rows(4), strict=True), batch_size=4)
    model.fit(**given, epochs=steps, verbose=0, callbacks=[stop])
    return min(compiled_parts(model), 2)  # A third would be the metrics' results.


def _of_unknown_length():
    tf, _ = load()
    return tf.data.Dataset.from_tensors(rows(4)).filter(lambda x, y: True)


def _strided_gradients():
    """Kernel gradients of strided 1x1 convolutions, beside float64's, which oneDNN leaves alone."""
    tf, _ = load()
    convolutions = {
        "1D": lambda x, kernel: tf.nn.conv1d(tf.reshape(x, [8, 64, 1]), kernel[0], 2, "SAME"),
        "2D": lambda x, kernel: tf.nn.conv2d(x, kernel, 2, "SAME"),
        "depthwise": lambda x, kernel: tf.nn.depthwise_conv2d(x, kernel, [1, 2, 2, 1], "SAME"),
        "transposed": lambda x, kernel: tf.nn.conv2d_transpose(
            tf.tile(x, [1, 1, 1, 8]), kernel, [8, 16, 16, 1], 2
        ),
    }
    random, found = np.random.default_rng(0), {}
    arrays = random.normal(size=(8, 8, 8, 1)), random.normal(size=(1, 1, 1, 8))
    for name, convolve in convolutions.items():

        def gradient(x, kernel, convolve=convolve):
            with tf.GradientTape() as tape:
                tape.watch(kernel)
                loss = tf.nn.l2_loss(convolve(x, kernel))
            return tape.gradient(loss, kernel)

        any_window = [tf.TensorSpec(arrays[0].shape), tf.TensorSpec([None, None, 1, 8])]
        ways = [gradient, *(tf.function(gradient, each) for each in (None, any_window))]
        single, double = (
            [tf.constant(each, kind) for each in arrays] for kind in ("float32", "float64")
        )
        found[name] = [way(*single).numpy() for way in ways], gradient(*double).numpy()
    return found


def _gradients_of_wide_kernels():
    """Those that the runner keeps from oneDNN's slow kernels, each beside the bare op's."""
    tf, _ = load()
    random, found = np.random.default_rng(0), {}
    for name, (shape, strides, padding, dilation) in {
        "same": ((2, 16, 4, 3), 2, "SAME", 1),
        "valid": ((1, 20, 4, 3), 3, "VALID", 1),
        "larger than the image": ((7, 3, 4, 3), 1, "SAME", 1),
        "grouped": ((1, 15, 2, 4), 1, "VALID", 1),
        "dilated": ((1, 15, 4, 3), 1, "SAME", 2),
    }.items():
        x, kernel = (tf.constant(random.normal(size=s), "float32") for s in [(2, 5, 33, 4), shape])
        options = {"strides": [1, 1, strides, 1], "padding": padding}
        options["dilations"] = [1, 1, dilation, 1]

        def gradient(x, kernel=kernel, options=options):
            with tf.GradientTape() as tape:
                tape.watch(kernel)
                loss = tf.nn.l2_loss(tf.nn.conv2d(x, kernel, **options))
            return tape.gradient(loss, kernel)

        ways = [gradient, tf.function(gradient, [tf.TensorSpec([None, None, None, 4])])]
        made = tf.nn.conv2d(x, kernel, **options)
        bare = tf.raw_ops.Conv2DBackpropFilter(
            input=x, filter_sizes=shape, out_backprop=made, **options
        )
        found[name] = [way(x).numpy() for way in ways], bare.numpy()
    return found


def _observe():
    """Runs in the workers, and returns everything that this file's tests look at."""
    tf, _ = load()
    tf.config.threading.set_inter_op_parallelism_threads(3)
    seen = {"environment": dict(os.environ)}
    implementation = tf.distribute.experimental.CommunicationImplementation.RING
    return {
        **seen,
        "default": _exchanges(),
        "bytes_per_pack": _exchanges(bytes_per_pack=16),
        "implementation": _exchanges(implementation=implementation),
        "short fit": _compiled_parts(10),
        "long fit": _compiled_parts(LONG),
        "long fit, jit_compile=False": _compiled_parts(LONG, jit_compile=False),
        "short fit, jit_compile=True": _compiled_parts(10, jit_compile=True),
        "long fit with dropout": _compiled_parts(LONG, middle=[tf.keras.layers.Dropout(0.5)]),
        "short fit of unknown length": _compiled_parts(10, _of_unknown_length()),
        "long fit of unknown length": _compiled_parts(LONG + 1, _of_unknown_length()),
        "strided": _strided_gradients(),
        "wide": _gradients_of_wide_kernels(),
        "threads": tf.config.threading.get_inter_op_parallelism_threads(),
    }


@pytest.fixture(scope="module")
def seen():
    env = {"TF_NUM_INTRAOP_THREADS": "5", "MALLOC_TOP_PAD_": "4096"}
    runner = MirroredStrategyRunner(
        2, local_mode=True, use_custom_strategy=True, env=env, stall_timeout=45
    )
    return runner.run(_observe)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("default", ("shared memory", 1)),
        ("bytes_per_pack", ("shared memory", 2)),
        ("implementation", ("shared memory", 1)),
    ],
)
def test_gradients_travel_as_asked_and_add_up_the_same(seen, setting, expected):
    ops, counts = seen[setting]
    assert ops == expected
    np.testing.assert_allclose(counts, 2, atol=1e-5)


def _behind_a_firewall():
    from spark_tf_runner._collectives import connecting

    reach = connecting._introduce if get_context().rank else mock.Mock(side_effect=TimeoutError)
    with on_hosts_of(1), mock.patch.object(connecting, "_introduce", reach):
        return _exchanges()


def test_workers_that_cannot_form_a_mesh_go_through_rank_0_and_say_so_once():
    runner = MirroredStrategyRunner(2, local_mode=True, use_custom_strategy=True, stall_timeout=45)
    carrier, counts = runner.run(_behind_a_firewall)
    assert carrier == ("rank 0", 1)
    np.testing.assert_allclose(counts, 2, atol=1e-5)
    assert ["Allow TCP between their hosts" in each for each in runner.last_run.warnings] == [True]


@pytest.mark.parametrize(
    ("fit", "parts"),
    [
        ("short fit", 0),
        ("long fit", 1),
        ("long fit with dropout", 0),
        ("short fit of unknown length", 0),
        ("long fit of unknown length", 1),
        ("long fit, jit_compile=False", 0),
        ("short fit, jit_compile=True", 2),
    ],
)
def test_xla_compiles_where_it_pays_or_is_asked_for(seen, fit, parts):
    assert seen[fit] == parts


@pytest.mark.parametrize("kind", ["1D", "2D", "depthwise", "transposed"])
def test_a_strided_convolution_with_a_kernel_of_one_gets_the_right_gradient(seen, kind):
    gradients, expected = seen["strided"][kind]
    for gradient in gradients:
        np.testing.assert_allclose(gradient, expected, rtol=1e-4)


def test_the_users_thread_and_allocator_settings_win(seen):
    assert seen["threads"] == 3
    assert seen["environment"]["TF_NUM_INTRAOP_THREADS"] == "5"
    assert seen["environment"]["MALLOC_TOP_PAD_"] == "4096"


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86 only")
def test_wide_kernels_get_the_gradients_of_tensorflows_own_op(seen):
    for name, (ours, expected) in seen["wide"].items():
        for each in ours:
            np.testing.assert_allclose(each, expected, rtol=1e-4, atol=1e-2, err_msg=name)


def test_cpu_workers_use_onednn_unless_told_otherwise(seen):
    expected = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1")
    assert seen["environment"]["TF_ENABLE_ONEDNN_OPTS"] == expected
