"""Checks on this machine's GPUs that workers train the model of one process, and times their steps.

Spark hands the GPUs out, in each way that this machine allows: one GPU, one worker with all of
them, and a worker for each. A single GPU is shared by two workers, which rules NCCL out.
"""

import argparse
import functools
import logging
import os
import sys
from typing import NamedTuple

from benchmarks import jobs, report
from spark_tf_runner import MirroredStrategyRunner, RunnerError
from spark_tf_runner._base import gpu_facts
from spark_tf_runner.testing import local_cluster
from tests.corpus import sweep
from tests.keras import logical_gpus
from tests.keras.case_running import run_cases
from tests.keras.reference import Reference, assert_equal
from tests.keras.test_same_model import COMPARED, CORPUS

CASES = {name: case for name, case in COMPARED.items() if name not in CORPUS}
# By default, recent GPUs multiply float32 with 10 bits of mantissa, which would hide a difference.
EXACT = {"NVIDIA_TF32_OVERRIDE": "0"}
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
TOLERANCE = 1e-4  # GPUs add in no fixed order.
PLAIN = "plain Keras, 1 GPU"


class Layout(NamedTuple):
    workers: int
    gpus_each: int

    def __str__(self):
        return f"{self.workers} x {self.gpus_each}"


def layouts(gpus):
    return list(dict.fromkeys([Layout(1, 1), Layout(1, gpus), Layout(max(gpus, 2), 1)]))


def on_worker(cases, gpus, logical):
    """The cases' outcomes, and what the gradients went through. It refuses other devices."""
    import tensorflow as tf

    if logical:
        strategy = logical_gpus.strategy(gpus)
    else:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        devices = strategy.extended.worker_devices
        assert sum("GPU" in each for each in devices) == gpus, f"TensorFlow has only {devices}."
    with strategy.scope():
        collective = strategy.extended.replicas.collective
        return run_cases(cases), "copies" if collective is None else min(collective.transports())


def launch(layout, cases, logical, env):
    runner = MirroredStrategyRunner(
        layout.workers * layout.gpus_each,
        local_mode=layout.workers == 1,
        use_gpu=True,
        use_custom_strategy=True,
        env={**QUIET, **env},
        logs="none",
        stall_timeout=300,
    )
    return runner.run(on_worker, cases=cases, gpus=layout.gpus_each, logical=logical)


def problem(outcome, expected):
    """What is wrong with a case's outcome, or None."""
    for value in [expected, *outcome["values"]]:
        if isinstance(value, str):
            return f"{'In one process: ' * (value is expected)}{value}"
    try:
        for rank, value in enumerate(outcome["values"]):
            assert_equal(value, expected, f"rank {rank} ", TOLERANCE)
    except AssertionError as error:
        return str(error)
    return next(iter(sweep.differences(outcome["warnings"])), None)


def in_one_process(cases, env):
    with Reference(cases, {**QUIET, **env}) as reference:
        return {name: reference[name] for name in cases}


def check_equality(chosen, names, logical, one_gpu):
    """Prints each difference from one plain process, and returns whether there is none."""
    cases, rows = {name: CASES[name] for name in names}, []
    expected = in_one_process(cases, {**EXACT, **one_gpu})
    for layout in chosen:
        outcomes, implementation = launch(layout, cases, logical, EXACT)
        problems = {
            name: text for name in cases if (text := problem(outcomes[name], expected[name]))
        }
        for name, text in problems.items():
            print(f"{layout}, {name}:\n{text}\n")
        rows.append([layout, implementation, len(cases) - len(problems), len(problems)])
        print(f"{layout}: {len(problems)} of {len(cases)} cases differ", flush=True)
    report.table(["Workers x GPUs", "Exchange", "Equal", "Not equal"], rows)
    return not any(row[-1] for row in rows)


def time_steps(chosen, models, logical, one_gpu):
    """Prints the time of a step, with the same global batch for all. Returns whether all ran."""
    cases = {name: functools.partial(jobs.steps, name) for name in models}
    columns = {PLAIN: in_one_process(cases, one_gpu)}
    for layout in chosen:
        outcomes, _ = launch(layout, cases, logical, {})
        columns[str(layout)] = {name: each["values"][0] for name, each in outcomes.items()}
    errors = [x for column in columns.values() for x in column.values() if isinstance(x, str)]
    print(*errors, sep="\n", end="")

    def cell(value):
        return "failed" if isinstance(value, str) else value["ms"]

    rows = [[name, *(cell(each[name]) for each in columns.values())] for name in models]
    report.table(["ms a step", *columns], rows)
    return not errors


def main():
    parser = argparse.ArgumentParser(prog="./dev gpus", description=__doc__)
    parser.add_argument(
        "--logical", type=int, metavar="N", help="run the same code on N logical CPU devices"
    )
    parser.add_argument(
        "--only",
        action="append",
        metavar="TEXT",
        help="keep to the cases and models whose names have this text; it can be given again",
    )
    args = parser.parse_args()
    if args.logical is not None and args.logical < 1:
        parser.error("--logical needs at least 1 device")
    names, models = (
        [name for name in each if any(text in name for text in args.only or [""])]
        for each in (CASES, jobs.SIZES)
    )
    if not (names or models):
        parser.error(f"no case or model is named like {' or '.join(args.only)}")
    found = [] if args.logical else gpu_facts.usable(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not (count := args.logical or len(found)):
        sys.exit(
            "No GPU was found, going by CUDA_VISIBLE_DEVICES or nvidia-smi, so nothing was "
            "checked. To run the same code on logical CPU devices, pass --logical 2."
        )
    print(f"On {count} logical CPUs, not GPUs." if args.logical else f"On the GPUs {found}.")
    logging.disable(logging.WARNING)
    options = (bool(args.logical), {"CUDA_VISIBLE_DEVICES": ",".join(found[:1])})
    # Spark's addresses are positions among the visible GPUs, so here its stand-ins are real ones.
    with local_cluster(workers=1 + (count == 1), cores=count, gpus=count):
        try:
            equal = not names or check_equality(layouts(count), names, *options)
            timed = not models or time_steps(layouts(count), models, *options)
        except RunnerError as error:
            sys.exit(str(error))
    sys.exit(not (equal and timed))


if __name__ == "__main__":
    main()
