"""Every built-in Keras layer, forward and backward: two workers beside one process, and beside
two workers with one lever off.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from benchmarks import contenders, levers, report, turns
from benchmarks.clock import Clock
from benchmarks.contenders import OURS, PLAIN

if TYPE_CHECKING:
    import keras

_STEPS = 8  # A turn is an epoch of so many steps.
_SHAPES = {0: (4096,), 1: (128, 32), 2: (16, 16, 16), 3: (8, 8, 8, 8)}  # By the layer's "1D".
_IMAGE, _SMALL_IMAGE, _SEQUENCE = (32, 32, 3), (2, 2, 128), (16, 64)
_TINY_IMAGE = (8, 8, 3)  # For the layers that make histograms, which take seconds on larger ones.
_TOLERATED = 1.1
# These are base classes, parts of a layer that is timed, or need a saved model or another library.
NOT_TIMED = frozenset(
    """FlaxLayer GRUCell InputLayer JaxLayer LSTMCell Layer MaxNumBoundingBoxes Mosaic SimpleRNNCell
    StackedRNNCells TFSMLayer TorchModuleWrapper Wrapper""".split()  # noqa: SIM905
)


class Use(NamedTuple):
    """The layer's arguments; the shape, type and number of its inputs; the rows of a batch."""

    arguments: tuple[object, ...] = ()
    options: dict[str, object] = {}  # noqa: RUF012
    shape: tuple[int, ...] | None = None
    dtype: str = "float32"
    inputs: int = 1
    batch: int = 64


def _uses() -> dict[str, Use]:
    """Those of the layers that need more than their defaults. A name may have a note after it."""
    from keras import layers

    same, numbers = {"padding": "same"}, {"shape": (64,), "dtype": "int32"}
    uses = {
        "Activation": Use(("gelu",)),
        "AugMix": Use((), {"num_chains": 1, "chain_depth": 1}, _TINY_IMAGE),
        "RandAugment": Use((), {"num_ops": 1}, _TINY_IMAGE),
        "Bidirectional": Use((layers.GRU(32),), shape=_SEQUENCE),
        "CategoryEncoding": Use((1000,), **numbers),
        "CenterCrop": Use((24, 24)),
        "Conv1D, with a wide kernel": Use((16, 32), same),
        "Conv2D, on patches": Use((64, 16, 16), shape=(64, 64, 3)),
        "Conv2D, on a small image": Use((128, 3), same, _SMALL_IMAGE),
        "Conv2DTranspose, on a small image": Use((128, 3), same, _SMALL_IMAGE),
        "Conv3D, on a small image": Use((64, 3), same, (2, 2, 2, 64)),
        "Cropping2D": Use((2,)),
        "Dense": Use((256,), shape=(1024,)),
        "DepthwiseConv2D, on a small image": Use((5,), same, (2, 2, 512)),
        "Discretization": Use(([0.2, 0.5, 0.8],)),
        "Dot": Use((2,), shape=_SEQUENCE, inputs=2),
        "EinsumDense": Use(("abc,cd->abd", (16, 128)), shape=_SEQUENCE),
        "GroupNormalization": Use((4,), shape=_SHAPES[2]),
        "GroupedQueryAttention": Use((16, 4, 2), shape=_SEQUENCE, inputs=2),
        "HashedCrossing": Use((1000,), shape=(1,), dtype="int32", inputs=2),
        "Hashing": Use((1000,), **numbers),
        "IntegerLookup": Use((), {"vocabulary": list(range(1000))}, **numbers),
        "Lambda": Use((lambda x: x * x,)),
        "MelSpectrogram": Use((256, 128), {"num_mel_bins": 32}),
        "MultiHeadAttention": Use((4, 16), shape=_SEQUENCE, inputs=2),
        "Normalization": Use((), {"mean": 0.5, "variance": 2.0}),
        "Permute": Use(((2, 1),), shape=_SHAPES[1]),
        "Pipeline": Use(([layers.RandomFlip(), layers.RandomRotation(0.1)],), shape=_IMAGE),
        "RandomElasticTransform": Use(shape=(64, 64, 1), batch=4),  # Keras traces each row.
        "RandomCrop": Use((24, 24)),
        "RandomPosterization": Use((4,)),
        "RepeatVector": Use((4,)),
        "Rescaling": Use((0.5,)),
        "Reshape": Use(((64, 64),)),
        "Resizing": Use((48, 48)),
        "RNN": Use(
            (layers.StackedRNNCells([layers.GRUCell(32), layers.LSTMCell(32)]),), shape=_SEQUENCE
        ),
        "Solarization": Use((0.1, 0.5)),
        "SpectralNormalization": Use((layers.Dense(256),), shape=(1024,)),
        "STFTSpectrogram": Use(("log", 32, 16), shape=(512, 1)),
        "StringLookup": Use((), {"vocabulary": list(map(str, range(1000)))}, (64,), "string"),
        "TernaryDense": Use((256,), shape=(1024,)),
        "TextVectorization": Use((), {"vocabulary": list(map(str, range(1000)))}, (1,), "string"),
        "TimeDistributed": Use((layers.Dense(64),), shape=_SEQUENCE),
    }
    groups = {
        "Add Average Concatenate Maximum Minimum Multiply Subtract": Use(inputs=2),
        "AdditiveAttention Attention": Use(shape=_SEQUENCE, inputs=2),
        "Embedding ReversibleEmbedding": Use((1000, 64), **numbers),
        "ContrastLimitedAdaptiveHistogramEqualization Equalization": Use(shape=_TINY_IMAGE),
        "GRU LSTM SimpleRNN": Use((64,), shape=_SEQUENCE),
        "AlphaDropout Dropout GaussianDropout GaussianNoise": Use((0.2,)),
        "RandomBrightness RandomContrast RandomHue RandomRotation RandomZoom": Use((0.1,)),
        "RandomColorDegeneration RandomSaturation RandomSharpness RandomShear": Use((0.1,)),
        "RandomTranslation": Use((0.1, 0.1)),
    }
    for axes in (1, 2, 3):
        groups[f"Conv{axes}D Conv{axes}DTranspose SeparableConv{axes}D"] = Use((16, 3), same)
        groups[f"DepthwiseConv{axes}D"] = Use((3,), same)
        groups[f"AveragePooling{axes}D MaxPooling{axes}D"] = Use((2,))
        groups[f"AdaptiveAveragePooling{axes}D AdaptiveMaxPooling{axes}D"] = Use((4,))
        groups[f"SpatialDropout{axes}D"] = Use((0.2,))
        groups[f"ConvLSTM{axes}D"] = Use(
            (4, 3), same, (3, *[(64,), (8, 8), (4, 4, 4)][axes - 1], 4)
        )
    return uses | {name: use for names, use in groups.items() for name in names.split()}


def names() -> list[str]:
    """Those of all layers that this Keras has, without their other names, and of further uses."""
    import keras

    found = {}
    for name, kind in sorted(vars(keras.layers).items(), key=lambda each: -len(each[0])):
        if isinstance(kind, type) and issubclass(kind, keras.Layer):
            found[kind] = kind.__name__ if hasattr(keras.layers, kind.__name__) else name
    return sorted({*found.values(), *(each for each in _uses() if "," in each)} - NOT_TIMED)


def _model(name: str, **options: Any) -> tuple[keras.Model, np.ndarray]:
    """A weight before the layer gives it a backward pass, if it has one."""
    import keras
    import tensorflow as tf

    use, kind = _uses().get(name, Use()), getattr(keras.layers, name.partition(",")[0])
    axes = next((at for at in (1, 2, 3) if f"{at}D" in name), 0)
    is_for_images = "image_preprocessing" in kind.__module__
    shape = use.shape or (_IMAGE if is_for_images else _SHAPES[axes])
    row = keras.Input(shape, dtype=use.dtype)
    x = np.random.default_rng(0).random((use.batch, *shape), "f")
    given = [row] * use.inputs
    if use.dtype != "float32":
        x = (x * 1000).astype("int32")
        x = tf.strings.as_string(x) if use.dtype == "string" else x
    elif not is_for_images:
        # Images are changed before any weight, and many layers for them have no gradient.
        given = [keras.layers.PReLU(shared_axes=[*range(1, len(shape) + 1)])(x) for x in given]
    layer = kind(*use.arguments, **use.options)
    takes_a_list = use.inputs > 1 and not name.endswith(("HeadAttention", "QueryAttention"))
    made = keras.ops.cast(layer(given) if takes_a_list else layer(*given), "float32")
    mean = keras.ops.mean(keras.layers.Flatten()(made), 1, keepdims=True)
    model = keras.Model(row, keras.layers.Dense(1)(mean))
    model.compile(keras.optimizers.SGD(1e-9), "mse", **options)
    return model, x


def _time(name: str, clock: Clock, laps: int, **options: Any) -> None:
    """Take so many turns, in a fit that is planned as a long one."""
    import keras
    import tensorflow as tf

    model, x = _model(name, **options)
    # One stream serves all epochs, since plain Keras takes longer to start one than to run them.
    rows = tf.data.Dataset.from_tensor_slices((x, np.zeros(len(x), "f")))
    batches = rows.repeat().batch(len(x), drop_remainder=True)

    class Turns(keras.callbacks.Callback):
        def on_epoch_end(self, epoch: int, logs: object = None) -> None:
            clock.lap(_STEPS)
            self.model.stop_training = epoch + 1 == laps

    model.fit(batches, epochs=10_000, steps_per_epoch=_STEPS, verbose=0, callbacks=[Turns()])


def each_layer(names: Sequence[str], laps: int, turns: str, **options: Any) -> None:
    clock = Clock(turns)
    clock.pause()
    for name in names:
        before = clock.laps
        try:
            _time(name, clock, laps, **options)
        except Exception as error:
            print(f"{name} failed: {str(error)[-300:]}", flush=True)
        for _ in range(laps - (clock.laps - before)):
            clock.pause(ms=math.nan)
    clock.finish()


def _losses(chosen: Sequence[str], repeats: int) -> dict[str, list[float]]:
    """Prints, and returns, each layer's time over that in one process and without each lever."""
    samples, others = report.Samples(), [PLAIN, *levers.ALL]
    given = {"names": chosen, "laps": repeats + 1}
    losses: dict[str, list[float]] = {}
    with contenders.one_process() as plain, levers.able_to_unset():
        entries = {
            OURS: contenders.ours(each_layer, **given),
            PLAIN: plain(each_layer, **given),
            **{off: levers.without(off, each_layer, **given) for off in levers.ALL},
        }
        with turns.race(entries, samples) as race:
            for name in chosen:
                race.rounds(repeats, name)
                losses[name] = [samples.ratio((name, OURS, "ms"), (name, x, "ms")) for x in others]
                print(name, *(f"{each:.2f}" for each in losses[name]), file=sys.stderr, flush=True)
    report.table(
        ["", "ms a step", "Time / one process's", *(f"/ without {x}" for x in levers.ALL)],
        [[name, samples.median(name, OURS, "ms"), *ratios] for name, ratios in losses.items()],
    )
    return losses


def layers(repeats: int = 3, only: Sequence[str] = ()) -> None:
    """A few rounds are noisy, so the layers that lose in them are timed again, for longer."""
    chosen = list(only) or names()
    for rounds in (repeats, 7 * repeats):
        losses = _losses(chosen, rounds) if chosen else {}
        chosen = [name for name in losses if not all(x <= _TOLERATED for x in losses[name])]
        print(f"Over {rounds} rounds, these lose more than 10%: {', '.join(chosen) or 'none'}.")
