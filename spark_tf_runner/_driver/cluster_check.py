"""A short real job that shows whether a cluster is fit to train on."""

from __future__ import annotations

import resource
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from spark_tf_runner._base.options import Options
from spark_tf_runner._driver.reporting.run_state import RunState
from spark_tf_runner._protocol import ports
from spark_tf_runner.context import get_context

_LARGE = 16 << 20
_SLOW_SECONDS, _SLOW_BITS = 0.05, 5e8
_RUSAGE_UNITS_A_MEBIBYTE = 2**20 if sys.platform == "darwin" else 2**10


@dataclass(frozen=True)
class Measurement:
    """What one rank found."""

    gpus_seen: int
    sums_are_right: bool
    latency: float  # Seconds for an all-reduce of 4 bytes.
    bits_per_second: float
    transports: set[str]  # What the all-reduce went through.
    python: str
    mebibytes: float  # The most memory that the process has held.


def probe() -> list[Measurement]:
    """Runs on every worker, and returns the measurements of all.

    It times the same collective that would carry the gradients of `fit`.
    """
    import tensorflow as tf

    from spark_tf_runner._collectives.collective import SUM
    from spark_tf_runner._strategy import scopes

    context, replicas = get_context(), scopes.replicas_of(tf.distribute.get_strategy())
    assert replicas is not None
    collective = replicas.collective

    def time_all_reduce(size: int, repeats: int) -> tuple[float, bool]:
        def summed() -> tf.Tensor:
            parts = []
            for device in replicas.devices:
                with tf.device(device):
                    parts.append(tf.ones([size // 4]))
            own = tf.add_n(parts)
            return (own if collective is None else collective.exchange([own], [SUM])[0])[-1]

        step, took = tf.function(summed, autograph=False), []
        for _ in range(1 + repeats):
            began = time.perf_counter()
            total = float(step())
            took.append(time.perf_counter() - began)
        return statistics.median(took[1:]), total == replicas.count

    (latency, small_right), (large, large_right) = (
        time_all_reduce(4, 30),
        time_all_reduce(_LARGE, 5),
    )
    return context.all_gather(
        Measurement(
            gpus_seen=len(tf.config.list_logical_devices("GPU")),
            sums_are_right=small_right and large_right,
            latency=latency,
            bits_per_second=8 * _LARGE / large,
            transports={"copies between devices"}
            if collective is None
            else collective.transports(),
            python=sys.executable,
            mebibytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _RUSAGE_UNITS_A_MEBIBYTE,
        )
    )


def findings(
    ranks: list[Measurement], run: RunState, options: Options
) -> Iterator[tuple[str, str]]:
    """The lines of the report, each with its verdict: "ok", "note" or "FAIL"."""
    slots = sum(len(each.gpus) or 1 for each in run.placement.values())
    yield "ok", f"Slots: {slots} granted, in {len(ranks)} process{'es' * (len(ranks) > 1)}."
    yield "ok", f"Launched as {run.launched_as}."
    for warning in run.warnings:
        yield "note", warning
    if options.storage_path is not None:  # The run would have failed otherwise.
        yield "ok", "The caller and all workers write to storage_path, and see the same files."
    allowed = ports.describe(ports.to_text(options.ports))
    for rank, found in enumerate(ranks):
        placed = run.placement[rank]
        versions = ", ".join(f"{name} {version}" for name, version in placed.versions.items())
        gpus = ", ".join(placed.gpus) or "none"
        yield "ok", f"Rank {rank} on {run.hosts[rank]}: {versions}; GPUs: {gpus}."
        if found.gpus_seen != len(placed.gpus):
            yield (
                "FAIL",
                f"TensorFlow sees {found.gpus_seen} of rank {rank}'s {len(placed.gpus)} GPUs. "
                f"Check nvidia-smi, and install 'spark-tf-runner[gpu]' for {found.python}.",
            )
    if cut_off := sorted(set(range(len(ranks))) - run.reached_driver):
        yield (
            "note",
            f"Ranks {cut_off} cannot reach the caller, so output comes only at the end. For live "
            f"output, check spark.driver.host, and allow TCP to this machine on {allowed}.",
        )
    else:
        yield "ok", "All workers reach the caller."
    if not all(each.sums_are_right for each in ranks):
        yield "FAIL", "An all-reduce gave a wrong sum. Check the GPU drivers and NCCL."
    elif slots > 1:
        latency, bits = (
            max(each.latency for each in ranks),
            min(each.bits_per_second for each in ranks),
        )
        yield "ok", f"The workers reach each other{f' on {allowed}' if options.ports else ''}."
        through = " and ".join(sorted({name for each in ranks for name in each.transports}))
        yield (
            "ok",
            f"All-reduce through {through}, as in training: "
            f"{latency * 1e3:.2f} ms for 4 bytes, {bits / 1e9:.1f} Gbit/s.",
        )
        if latency > _SLOW_SECONDS or bits < _SLOW_BITS:
            yield "note", "That is slow. Keep the executors in one zone, and on idle cores."
