"""How many processes a run gets, and how many GPUs each has."""

import pytest

from spark_tf_runner import ConfigError
from spark_tf_runner._base.options import Options
from spark_tf_runner._launch import size_policy
from spark_tf_runner._launch.size_policy import Demand, Plan

pytestmark = pytest.mark.fast
ROLES = ("chief", "worker", "worker", "ps", "data")


@pytest.mark.parametrize(("task_gpus", "gpus"), [(0, [0] * 5), (1, [1] * 5), (4, [3, 2]), (8, [5])])
def test_slots_take_as_few_tasks_as_hold_them(task_gpus, gpus):
    assert size_policy.plan_tasks(Demand(5), task_gpus).gpus == gpus


def test_among_servers_only_the_workers_get_a_gpu():
    assert size_policy.plan_tasks(Demand(2, ROLES), 4).gpus == [0, 1, 1, 0, 0]


@pytest.mark.parametrize("options", [{"local_mode": True}, {"use_gpu": True}])
def test_asking_for_more_gpus_than_the_machine_has_is_refused(options):
    with pytest.raises(ConfigError, match="8 GPUs were asked for, but there are 2 here"):
        size_policy.plan_on_one_machine(Demand(8), 2, Options(**options))


def test_a_run_that_fell_back_to_this_machine_takes_the_gpus_that_it_has():
    assert size_policy.plan_on_one_machine(Demand(8), 2, Options()) == Plan(["worker"], [2], 2)


def test_servers_that_fell_back_to_a_machine_with_too_few_gpus_use_none():
    assert size_policy.plan_on_one_machine(Demand(2, ROLES), 1, Options()).gpus == [0] * 5


@pytest.mark.parametrize(
    ("processes", "options", "fits"),
    [
        (1, {}, True),
        (2, {}, False),
        (1, {"timeout": 5}, False),
        (1, {"stall_timeout": 5}, False),
        (1, {"max_restarts": 1}, False),
        (1, {"env": {"A": "b"}}, False),
    ],
)
def test_only_a_plain_run_of_one_process_stays_in_the_callers(processes, options, fits):
    plan = size_policy.plan_tasks(Demand(processes), 0)
    assert size_policy.fits_in_the_callers_process(plan, Options(**options)) is fits
