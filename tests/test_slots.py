import pytest

from spark_tf_runner import ConfigError
from spark_tf_runner._base import slots

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    ("amount", "expected"),
    [
        (1, [[1] * 2, [1] * 4, [1] * 6, [1] * 8]),
        (2, [[2], [2, 2], [2, 2, 2], [2, 2, 2, 2]]),
        (4, [[2], [4], [3, 3], [4, 4]]),
    ],
)
def test_gpus_are_spread_over_as_few_tasks_as_can_hold_them(amount, expected):
    assert [slots.gpus_per_task(count, amount) for count in (2, 4, 6, 8)] == expected


def test_the_first_tasks_take_the_gpus_that_are_left_over():
    assert slots.gpus_per_task(5, 4) == [3, 2]


@pytest.mark.parametrize(
    ("addresses", "visible", "expected"),
    [
        (["3", "10", "2"], None, ["2", "3"]),
        (["3", "1"], "10,11,12,13", ["11", "13"]),
        (["12", "10"], "10, 11, 12, 13", ["10", "12"]),
        (["GPU-b", "MIG-a"], "0", ["GPU-b", "MIG-a"]),
        (["0", "1"], "GPU-x,GPU-y", ["GPU-x", "GPU-y"]),
    ],
)
def test_indices_select_from_the_inherited_list(addresses, visible, expected):
    assert slots.choose_gpus(addresses, 2, visible, "key") == expected


@pytest.mark.parametrize(
    ("addresses", "visible"), [(["0", ""], None), (["0"], None), (["0", "5"], "7,8")]
)
def test_unusable_addresses_name_the_setting(addresses, visible):
    with pytest.raises(ConfigError, match=r"the\.key"):
        slots.choose_gpus(addresses, 2, visible, "the.key")
