"""What a fit does before its first step, what its step gathers, and what the checks add.

These are timed directly, because two whole runs differ by more than they take.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from unittest import mock

import numpy as np

from benchmarks import contenders, jobs, report, timing, turns
from benchmarks.clock import Clock
from benchmarks.contenders import OURS, PLAIN
from tests.corpus.gallery_steps import gan_model

_LARGE = "ResNet-101"
_MODELS = (*jobs.SIZES, "gan", _LARGE)
_COLUMNS = {
    "ops": "Ops",
    "trace": "Tracing, s",
    "read": "Reading and comparing, s",
    "rewrite": "Rewriting, s",
    "split": "Split, %",
    "gathered": "Activations gathered, bytes",
    "percent": "Checks in an epoch, %",
}


def _fit(name: str) -> dict[str, float]:
    import keras

    contenders.pin_worker()
    batch, count = jobs.ALL_SIZES.get(name, (32, 1))
    data: Sequence[object]
    if name == _LARGE:
        model = keras.applications.ResNet101(weights=None, input_shape=(64, 64, 3), classes=10)
        model.compile("adam", "sparse_categorical_crossentropy")
    else:
        model = gan_model(28, 32) if name == "gan" else jobs.build(name)
    if name == "gan":
        data = [np.zeros((batch * count, 28, 28, 1), "f")]
    else:
        data = jobs.random_rows(name, model, batch * count)
    with (
        timing.calls_of("trace") as traces,
        timing.calls_of("read and compare") as readings,
        timing.calls_of("rewrite") as rewrites,
        timing.calls_of("epoch check") as epochs,
    ):
        step = jobs.timed_fit(model, *data, clock=Clock(None), count=count, batch_size=batch)
    program = model.train_function.programs[0]
    return {
        "ops": sum(1 for _ in model.train_function._traces[0].step._source.all_nodes()),
        "trace": traces[0],
        "read": readings[0],
        "rewrite": rewrites[0],
        "split": 100 * program.costs.split_share,
        "gathered": program.costs.gathered_bytes,
        "percent": 100 * 1000 * statistics.mean(epochs[1:]) / (step["ms"] * count),
    }


def first_step(repeats: int = 1, only: Sequence[str] = ()) -> None:
    samples, models = report.Samples(), [each for each in _MODELS if not only or each in only]
    for _, model in itertools.product(range(repeats), models):
        samples.add(model, **contenders.runner(local_mode=True).run(_fit, name=model))
    report.table(
        ["", *_COLUMNS.values()],
        [[model, *(samples.cell(model, each) for each in _COLUMNS)] for model in models],
    )


def time_to_a_step(repeats: int = 3, only: Sequence[str] = ("deep",)) -> None:
    samples, job, both = report.Samples(), jobs.until_the_first_step, (OURS, PLAIN)
    with contenders.one_process() as plain:
        for _, model in itertools.product(range(repeats), only):
            entries = {OURS: contenders.ours(job, name=model), PLAIN: plain(job, name=model)}
            with turns.race(entries, samples, model) as race:
                for who in both:
                    race.turn(who)
    report.table(
        ["Seconds", *both, "Ours / its"],
        [
            [
                x,
                *(samples.cell(x, who, "s") for who in both),
                samples.ratio((x, OURS, "s"), (x, PLAIN, "s")),
            ]
            for x in only
        ],
    )


def _small_sums(repeats: int) -> dict[str, float]:
    """Microseconds for a sum of one number, in a graph of many and on the executor of a step."""
    import tensorflow as tf

    from spark_tf_runner._collectives import kernel
    from spark_tf_runner._keras.step import executor

    contenders.pin_worker()
    collective, count = tf.distribute.get_strategy().extended.replicas.collective, 200

    def sums(x: tf.Tensor) -> tf.Tensor:
        for _ in range(count):
            (x,) = collective.exchange([x], ["AddV2"])
        return x

    zero, found = tf.zeros([1]), {}
    for way, has_kernel in (("The kernel", kernel.is_available()), ("Through Python", False)):
        with mock.patch.object(kernel, "is_available", return_value=has_kernel):
            traced = tf.function(sums, autograph=False).get_concrete_function(zero)
        with executor.choose([])():
            seconds = [timing.seconds(traced, zero) for _ in range(repeats + 1)][1:]
        found[way] = 1e6 * statistics.median(seconds) / count
    return found


def small_sum(repeats: int = 51) -> None:
    found = contenders.runner(local_mode=True).run(_small_sums, repeats=repeats)
    report.table(["Microseconds", *found], [["A sum of 4 bytes", *found.values()]])
    report.targets(report.Target("Microseconds in the kernel", found["The kernel"], at_most=10))
