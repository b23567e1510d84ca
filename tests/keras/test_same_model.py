"""Several workers train the model that one process would.

A layout is a number of workers and replicas, and a Keras. One launch runs all the cases that pytest
has selected for a layout, and the tests then look at each case's outcome.
"""

import contextlib
import functools
import importlib.util
import re
import zlib
from typing import NamedTuple

import pytest

from spark_tf_runner import MirroredStrategyRunner
from tests.corpus import sweep
from tests.keras import fit_cases, known_answer_cases
from tests.keras.case_running import run_cases
from tests.keras.custom_loops import loop_cases
from tests.keras.input import input_cases, sharing_cases
from tests.keras.reference import Reference, assert_equal
from tests.keras.step import step_cases, whole_batch_cases
from tests.keras.verify import verify_cases

# `./dev corpus` runs the whole corpus, and on the other layouts too.
CORPUS = {f"corpus_{name}": sweep.PROGRAMS[name] for name in sweep.SAMPLE}
COMPARED = {
    **fit_cases.CASES,
    **step_cases.CASES,
    **whole_batch_cases.CASES,
    **input_cases.EQUAL,
    **sharing_cases.EQUAL,
    **loop_cases.EQUAL,
    **CORPUS,
}
SELF_ASSERTING = {
    **known_answer_cases.CASES,
    **input_cases.CHECKED,
    **sharing_cases.CHECKED,
    **loop_cases.CHECKED,
    **verify_cases.CASES,
}
CASES = {**COMPARED, **SELF_ASSERTING}


def named(*names):
    """These names as a set. It is an error if one of them is no case's name."""
    assert set(names) <= set(CASES), set(names) - set(CASES)
    return set(names)


NEED_KERAS_3 = named(
    *CORPUS,
    "a_small_model_takes_one_exchange_a_step_and_sparse_gradients_stay_sparse",
    "all_ranks_skip_a_step_that_overflows_on_one",
    "gradients_accumulate_over_two_steps",
    "keras_3_a_large_table_and_its_moments_are_the_same_under_adam",
    "keras_3_a_large_table_trains_under_adam_with_all_its_options",
    "keras_3_adam_makes_no_temporary_copies_of_a_large_table_unless_xla_is_refused",
    "keras_3_cap_on_epochs",
    "keras_3_float8_training",
    "keras_3_random_image_layers_draw_one_processs_numbers",
    "keras_3_jit_compile_with_a_lookup_layer",
    "keras_3_recurrent_layers_under_xla",
    "keras_3_unseeded_draws_in_a_layer",
    "keras_3_weights_of_int8_and_bfloat16",
    "losses_reduce_by_sum_or_by_weighted_mean",
    "on_one_core_a_step_without_loops_runs_on_one_thread",
)
INPUT_THAT_TENSORFLOW_WOULD_AUTO_SHARD = named(
    "pandas_generators_and_pydatasets_give_each_row_once",
    "steps_per_epoch_cuts_a_repeating_dataset",
    "tfrecord_files_of_unequal_length_give_each_row_once",
)
# What must work everywhere, and through tf-keras even beside a Keras 3 that is too old.
BASICS = named(
    "a_datasets_short_last_batch_keeps_its_weight",
    "batch_callbacks_get_global_logs",
    "fit_with_validation_then_evaluate_and_predict",
    "short_last_batches_keep_their_weight",
    "train_test_and_predict_on_batch",
    "unseeded_shuffles_see_each_row_once_in_a_new_order",
)
ON_EVERY_LAYOUT = named(
    "batch_normalization_uses_the_global_batch",
    "dropout_and_noise_draw_one_processs_numbers",
    "a_custom_loop_trains_with_strategy_run",
    "a_custom_loop_gets_tensorflows_pieces_and_maps_only_its_own_rows",
    "gradients_that_are_shared_penalized_or_normalized_are_each_summed_once",
    "between_hosts_a_gradient_is_sent_before_the_next_is_computed",
)
TF_KERAS = {"TF_USE_LEGACY_KERAS": "1"}


class Layout(NamedTuple):
    """The runner's options, the cases that can run under them, and each worker's replicas."""

    options: dict
    cases: set
    replicas: int = 1
    hosts: int = 1

    @property
    def uses_tf_keras(self):
        return self.options.get("env") == TF_KERAS


DEFAULT, ON_SPARK, ON_TWO_HOSTS = "2 workers", "2 workers on Spark", "3 workers, as on 2 hosts"
OWN_STRATEGY = {"local_mode": True, "use_custom_strategy": True}
pytestmark = pytest.mark.timeout(1500)  # A layout's first test waits for all of its cases.
LAYOUTS = {
    DEFAULT: Layout({"num_slots": 2, "local_mode": True}, set(CASES)),
    ON_SPARK: Layout({"num_slots": 2}, BASICS),
    ON_TWO_HOSTS: Layout({"num_slots": 3, **OWN_STRATEGY}, set(CASES) - set(CORPUS), hosts=2),
    "2 x 2 replicas": Layout({"num_slots": 2, **OWN_STRATEGY}, set(CASES) - set(CORPUS), 2),
    "tf-keras": Layout(
        {"num_slots": 2, "local_mode": True, "env": TF_KERAS}, set(CASES) - NEED_KERAS_3
    ),
}


def marks(layout, case):
    """Each case runs on the default layout. The others get the basic ones, and all in the sweep."""
    is_everywhere = case in BASICS | ON_EVERY_LAYOUT
    found = [pytest.mark.starts_spark] * (layout == ON_SPARK)
    if layout not in (DEFAULT, ON_SPARK):
        found.append(pytest.mark.slow if is_everywhere else pytest.mark.sweep)
    is_sampled = layout == DEFAULT and zlib.crc32(case.encode()) % 12 == 9
    if is_sampled or (is_everywhere and layout != ON_TWO_HOSTS):
        found.append(pytest.mark.matrix)
    if layout == "tf-keras" and case in BASICS:
        found.append(pytest.mark.old_keras)
    return found


def on_each_layout(cases):
    """Repeats a test for each of these cases, on each layout that can run it."""
    pairs = [
        pytest.param(layout, case, marks=marks(layout, case))
        for layout in LAYOUTS
        for case in CASES
        if case in cases and case in LAYOUTS[layout].cases
    ]
    return pytest.mark.parametrize(("layout", "case"), pairs)


@pytest.fixture(scope="module")
def selected(request):
    """For each layout, the cases that this invocation of pytest asks for."""
    items = [item for item in request.session.items if item.module is request.module]
    pairs = {(item.callspec.params["layout"], item.callspec.params["case"]) for item in items}
    return {
        layout: {case: CASES[case] for case in CASES if (layout, case) in pairs}
        for layout in LAYOUTS
    }


@pytest.fixture(scope="module")
def one_process(selected):
    """Gives a layout's values in a plain process, which knows nothing of the runner."""

    @functools.cache
    def start(layout):
        cases = {case: each for case, each in selected[layout].items() if case in COMPARED}
        return stack.enter_context(Reference(cases, LAYOUTS[layout].options.get("env", {})))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(scope="module")
def launch(request, selected, one_process):
    """Gives a layout's outcome for each case, and the run's record. It launches on first use."""
    done = {}

    def get(name):
        layout = LAYOUTS[name]
        if layout.uses_tf_keras and not importlib.util.find_spec("tf_keras"):
            pytest.skip("tf-keras is not installed")
        if name not in done:
            done[name] = None
            one_process(name)  # It runs beside the workers.
            if not layout.options.get("local_mode"):
                request.getfixturevalue("spark")
            runner = MirroredStrategyRunner(**layout.options, stall_timeout=45, logs="all")
            outcomes = runner.run(
                run_cases, cases=selected[name], replicas=layout.replicas, hosts=layout.hosts
            )
            done[name] = outcomes, runner.last_run
        if done[name] is None:
            pytest.fail("The launch failed; see this layout's first test.", pytrace=False)
        return done[name]

    return get


def values_of_all_ranks(launch, layout, case):
    """What the case returned on each rank. This fails the test if the case raised on one."""
    outcomes, _ = launch(layout)
    values = outcomes[case]["values"]
    assert len(values) == LAYOUTS[layout].options["num_slots"]
    for rank, value in enumerate(values):
        if isinstance(value, str):
            pytest.fail(f"Rank {rank}: {value}", pytrace=False)
    return values


@on_each_layout(COMPARED)
def test_every_rank_equals_one_process(launch, one_process, layout, case):
    values = values_of_all_ranks(launch, layout, case)
    expected = one_process(layout)[case]
    assert not isinstance(expected, str), expected
    for rank, value in enumerate(values):
        assert_equal(value, expected, f"rank {rank} ")


@on_each_layout(SELF_ASSERTING)
def test_the_case_holds_on_every_rank(launch, layout, case):
    values_of_all_ranks(launch, layout, case)


@on_each_layout(set(CASES) - set(verify_cases.CASES))
def test_the_runs_own_checks_find_no_difference(launch, layout, case):
    outcomes, _ = launch(layout)
    assert not sweep.differences(outcomes[case]["warnings"])


@on_each_layout({f"corpus_{name}" for name in sweep.WELL_SPLIT})
def test_nine_tenths_of_the_arithmetic_are_split(launch, layout, case):
    outcomes, _ = launch(layout)
    assert sweep.of_main_step(outcomes[case]["costs"]).split_share >= 0.9


@on_each_layout(INPUT_THAT_TENSORFLOW_WOULD_AUTO_SHARD)
def test_tensorflow_says_nothing_of_auto_sharding(launch, layout, case):
    _, run = launch(layout)
    for rank in range(LAYOUTS[layout].options["num_slots"]):
        # It rightly speaks of the cases that ask for the policy FILE and have no files to share.
        assert not re.search("AUTO sharding policy will|switching to DATA", run.logs(rank))
