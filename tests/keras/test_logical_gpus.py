"""The code for GPUs, run on logical CPU devices. TensorFlow ignores the request for NCCL there."""

import functools
import itertools
import threading
from unittest import mock

import numpy as np
import pytest

from spark_tf_runner import MirroredStrategyRunner, get_context
from tests.keras import logical_gpus
from tests.keras.case_running import run_cases
from tests.keras.custom_loops import loop_cases
from tests.keras.reference import Reference, assert_equal
from tests.keras.small_models import (
    compiled_parts,
    dense,
    fitted,
    layer_of,
    load,
    nodes_of,
    own_step,
    rows,
    seed,
)


def stock():
    model, data = dense("adam"), rows(21)
    return model, fitted(model, *data, batch_size=8, validation_data=rows(5, seed=1))


def overridden():
    model = own_step()
    return model, {"weights": fitted(model, *rows(16), batch_size=8)["weights"]}


def beyond_xla():
    tf, _ = load()

    def rounded(layer, x, training):
        return x + tf.strings.to_number(tf.as_string(tf.stop_gradient(x), precision=0))

    model = dense(middle=[layer_of(rounded)])
    return model, fitted(model, *rows(16), batch_size=8)


def recurrent():
    layers = load()[1].layers
    model = dense(middle=[layers.BatchNormalization(), layers.Reshape((5, 1)), layers.GRU(2)])
    return model, fitted(model, *rows(19), batch_size=8)


def without_xla():
    model = dense(middle=[load()[1].layers.Dropout(0.5)], jit_compile=False)
    return model, fitted(model, *rows(16), batch_size=8)


FITS = {each.__name__: each for each in (stock, overridden, beyond_xla, recurrent, without_xla)}
LOOP = "custom loop"


def values_of(fit, models=None):
    """A case for `run_cases`. It leaves the model in `models`."""
    model, values = FITS[fit]()
    values["predictions"] = model.predict(rows(3)[0], verbose=0)
    if models is not None:
        models[fit] = model
    return values


def cases(models=None):
    loop = loop_cases.a_custom_loop_trains_on_a_last_batch_that_leaves_replicas_without_rows
    return {**{fit: functools.partial(values_of, fit, models) for fit in FITS}, LOOP: loop}


def predicts_with_xla(model):
    graph = model.predict_function._list_all_concrete_functions()[0].graph
    return any("_XlaMustCompile" in op.node_def.attr for op in graph.get_operations())


def watch_placement():
    """For each step of a fit: its inputs' devices, and how many batches had been sent by then."""
    from spark_tf_runner._input.batching import placement
    from spark_tf_runner._keras.step import arrivals

    model, steps, sent, arrived = dense(jit_compile=False), [], [], threading.Condition()
    model.fit(*rows(8), batch_size=8, verbose=0)
    place, inputs = placement.place, arrivals.inputs

    def noted_place(pieces, devices):
        placed = place(pieces, devices)
        with arrived:
            sent.append(threading.current_thread() is not threading.main_thread())
            arrived.notify()
        return placed

    def noted_inputs(*args):
        with arrived:
            arrived.wait_for(lambda: len(steps) in (0, 3) or len(sent) > len(steps) + 1, 5)
        found = inputs(*args)
        steps.append(([int(each.backing_device[-1]) for each in found[:-1]], len(sent)))
        return found

    with (
        mock.patch.object(placement, "place", noted_place),
        mock.patch.object(arrivals, "inputs", noted_inputs),
    ):
        model.fit(*rows(32), batch_size=8, verbose=0)
    return {"steps": steps, "in a thread": sent}


def reads_in_steps():
    """How often the host reads a tensor while it launches the steps of a fit."""
    from tensorflow.python.framework.ops import _EagerTensorBase

    from spark_tf_runner._keras.step.runner import StepRunner

    model, reads = dense(jit_compile=False), []
    model.fit(*rows(8), batch_size=8, verbose=0)
    launch, read = StepRunner.__call__, _EagerTensorBase._numpy

    def watched(*args):
        with mock.patch.object(_EagerTensorBase, "_numpy", autospec=True, side_effect=read) as seen:
            waited = launch(*args)
        reads.append(seen.call_count)
        return waited

    with mock.patch.object(StepRunner, "__call__", watched):
        model.fit(*rows(24), batch_size=8, verbose=0)
    return reads


def order_of_epoch_ends():
    _, keras = load()
    events = []

    class Input(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return rows(8, seed=index)

        def on_epoch_end(self):
            events.append("end")

    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda at, logs: events.append(at))
    dense(jit_compile=False).fit(Input(), epochs=2, shuffle=False, verbose=0, callbacks=[note])
    return events[events.index(0) :]


def collectives_of(model):
    """The hints of a step's collectives, and whether each waits for the one before."""
    found = [each for each in nodes_of(model) if each.op == "CollectiveReduceV2"]
    return {
        "hints": {each.text("communication_hint") for each in found},
        "ordered": [a in b.after for a, b in itertools.pairwise(found)],
    }


def transports():
    """What further strategies send their gradients through."""
    tf, _ = load()

    def asked(**options):
        given = tf.distribute.experimental.CommunicationOptions(**options)
        made = tf.distribute.MultiWorkerMirroredStrategy(communication_options=given)
        return made.extended.replicas.collective.transports()

    found = {"timeout": asked(timeout_seconds=9), "ring": asked(implementation="ring")}
    logical_gpus.pretend(shared=True)
    return {**found, "shared": asked(), "shared, by name": asked(implementation="nccl")}


def observe(replicas):
    strategy, models, seen = logical_gpus.strategy(replicas[get_context().rank]), {}, {}
    with strategy.scope():
        seen.update(cases=run_cases(cases(models)), count=int(strategy.num_replicas_in_sync))
        seen["predicts with xla"] = {fit: predicts_with_xla(each) for fit, each in models.items()}
        if get_context().world_size == 1:
            return seen
        seen["compiled"] = {fit: compiled_parts(each) for fit, each in models.items()}
        seen["ops"] = {each.op for each in nodes_of(models["stock"])}
        seen["devices"] = {
            x.device[-5:] for x in nodes_of(models["without_xla"]) if x.op == "MatMul"
        }
        seen["step"] = collectives_of(models["recurrent"])
        seen.update(placement=watch_placement(), reads=reads_in_steps(), ends=order_of_epoch_ends())
    return {**seen, "asked": transports()}


@pytest.fixture(scope="module")
def one_process():
    with Reference(cases(), {}) as reference:
        yield reference


def launched(*replicas):
    runner = MirroredStrategyRunner(
        len(replicas), local_mode=True, use_gpu=False, use_custom_strategy=True, stall_timeout=60
    )
    return {**runner.run(observe, replicas=replicas), "warnings": runner.last_run.warnings}


def assert_same_model(seen, one_process, fit):
    for value in seen["cases"][fit]["values"]:
        assert not isinstance(value, str), value
        assert_equal(value, one_process[fit])
    assert seen["cases"][fit]["warnings"] == []


@pytest.mark.slow
class TestFiveGpusOverTwoWorkers:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, one_process):
        return launched(3, 2)

    @pytest.mark.parametrize("fit", [*FITS, LOOP])
    def test_train_the_model_of_one_process(self, seen, one_process, fit):
        assert_same_model(seen, one_process, fit)

    def test_count_as_five_replicas(self, seen):
        assert seen["count"] == 5

    def test_each_work_on_rows_of_their_own(self, seen):
        assert seen["devices"] == {"CPU:0", "CPU:1", "CPU:2"}

    def test_compile_what_lies_between_exchanges_unless_told_not_to(self, seen):
        assert all(seen["compiled"][fit] >= 3 for fit in ("stock", "overridden", "beyond_xla"))
        assert seen["compiled"]["without_xla"] == 0

    def test_predict_with_xla_if_it_has_all_ops(self, seen):
        compiled = [seen["predicts with xla"][x] for x in ("stock", "beyond_xla", "without_xla")]
        assert compiled == [True, False, False]

    def test_ask_for_nccl(self, seen):
        assert seen["step"]["hints"] == {"nccl"}

    def test_launch_their_collectives_in_one_order(self, seen):
        assert len(seen["step"]["ordered"]) >= 2
        assert all(seen["step"]["ordered"])

    def test_follow_the_users_options(self, seen):
        assert seen["asked"]["timeout"] == seen["asked"]["shared, by name"] == {"NCCL"}
        assert seen["asked"]["ring"] == {"shared memory"}

    def test_do_without_nccl_on_a_shared_gpu_and_say_so(self, seen):
        assert seen["asked"]["shared"] == {"shared memory"}
        assert sum("NCCL needs a whole GPU" in each for each in seen["warnings"]) == 1

    def test_give_each_replica_its_inputs_on_its_own_device(self, seen):
        assert [devices for devices, _ in seen["placement"]["steps"]] == [[0, 1, 2] * 2] * 4

    def test_send_the_next_batch_before_a_step_begins(self, seen):
        assert [sent for _, sent in seen["placement"]["steps"]] == [1, 3, 4, 4]
        assert seen["placement"]["in a thread"] == [True] * 4

    def test_end_an_inputs_epoch_only_after_its_last_step(self, seen):
        assert seen["ends"] == [0, 1, 2, 3, "end"] * 2

    def test_read_nothing_on_the_host_in_a_step(self, seen):
        assert seen["reads"] == [0, 0, 0]
        assert "PyFunc" not in seen["ops"]


@pytest.mark.sweep
class TestOneGpu:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, one_process):
        return launched(1)

    @pytest.mark.parametrize("fit", FITS)
    def test_trains_the_model_of_one_process(self, seen, one_process, fit):
        assert_same_model(seen, one_process, fit)


def fit_of_width(units):
    seed(1)
    x, y = rows(8)
    model = dense(units=units, jit_compile=False)
    return model, fitted(model, x, np.tile(y, units), batch_size=4)


def two_runs_in_this_process():
    tf, _ = load()
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    logical_gpus.pretend()
    runner = MirroredStrategyRunner(1, local_mode=True, use_gpu=False)

    def fit_and_look(units):
        """TensorFlow never frees a collective's NCCL communicator, so a run must make none."""
        model, values = fit_of_width(units)
        ops = {each.op for each in nodes_of(model)}
        assert ("MatMul" in ops, model.distribute_strategy.num_replicas_in_sync) == (True, 2)
        assert not [each for each in ops if each.startswith(("Collective", "Nccl"))]
        return model, values

    for units in (1, 3):
        pairs = runner.run(fit_and_look, units=units), fit_of_width(units)
        assert_equal(*(values for _, values in pairs))
        x, y = rows(8, seed=1)
        assert_equal(*(fitted(model, x, np.tile(y, units)) for model, _ in pairs))
    print("both ran")


@pytest.mark.sweep
def test_models_from_runs_in_the_callers_process_go_on_training_there(python):
    code = f"import {__name__} as tests; tests.two_runs_in_this_process()"
    output = python("-c", code).communicate(timeout=120)[0]
    assert "both ran" in output, output
