"""What is decided about GPUs, from descriptions of them. No test here has or needs one."""

import os
import socket
import uuid

import pytest

from spark_tf_runner import ConfigError
from spark_tf_runner._base import gpu_facts
from spark_tf_runner._data.prediction import scoring_gpus
from spark_tf_runner._data.prediction.scoring_gpus import GpuSource
from spark_tf_runner._keras import worker_devices
from spark_tf_runner._keras.gpu_grant import GpuGrant
from spark_tf_runner._keras.worker_devices import WorkerDevices

pytestmark = pytest.mark.fast
LISTING = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d5b-a0d6)
  MIG 1g.5gb      Device  0: (UUID: MIG-c6d4-f1ef)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-77aa-0001)"""


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    """An nvidia-smi that lists them."""
    script = tmp_path / "nvidia-smi"
    script.write_text(f"#!/bin/sh\necho '{LISTING}'\n")
    script.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_without_cuda_visible_devices_the_gpus_are_those_of_nvidia_smi(two_gpus):
    assert gpu_facts.installed() == {"0": "GPU-5d5b-a0d6", "1": "GPU-77aa-0001"}
    assert gpu_facts.usable(None) == ["0", "1"]


@pytest.mark.parametrize(
    ("visible", "gpus"), [("", []), ("-1", []), ("none", []), ("3, GPU-ab", ["3", "GPU-ab"])]
)
def test_cuda_visible_devices_wins_over_nvidia_smi(two_gpus, visible, gpus):
    assert gpu_facts.usable(visible) == gpus


def test_a_gpu_has_one_name_by_number_and_by_uuid_and_a_mig_slice_has_none():
    names = gpu_facts.identities(["0", "GPU-a", "1", "MIG-b"], {"0": "GPU-a"})
    assert names == ["GPU-a", "GPU-a", f"{socket.gethostname()}:1"]


class TestShortage:
    @pytest.mark.parametrize(("seen", "words"), [(0, "none of"), (1, "only 1 of")])
    def test_is_an_error_with_the_cure_if_gpus_are_required(self, seen, words):
        with pytest.raises(ConfigError, match=rf"{words} this worker's 2 GPUs.*runner\[gpu\]"):
            GpuGrant(2, seen, required=True).check_before_training()

    def test_is_only_named_if_they_are_not(self):
        GpuGrant(2, 0).check_before_training()
        assert "train on CPUs" in GpuGrant(2, 0).shortage

    def test_does_not_arise_if_all_are_seen(self):
        assert GpuGrant(2, 2, required=True).shortage is None

    def test_blames_an_earlier_look_only_if_there_was_one(self):
        assert "restart Python" in GpuGrant(1, 0, opened_before=True).shortage
        assert "restart Python" not in GpuGrant(1, 0).shortage


@pytest.mark.parametrize(
    ("gpus", "confined", "obstacle"),
    [
        (["a", "b"], False, None),
        (["a", "a"], False, "each of the 2 workers, but they have 1"),
        (["a", None], False, "split by MIG"),
        (["a", "b"], True, "ports of its own choice"),
    ],
)
def test_nccl_needs_a_whole_gpu_for_each_worker_and_any_port(gpus, confined, obstacle):
    workers = [WorkerDevices(1, False, each) for each in gpus]
    is_used, found = worker_devices.choose_nccl(
        workers, "AUTO", ports_are_confined=confined, must_encrypt=False
    )
    assert is_used == (obstacle is None)
    assert found is None if obstacle is None else obstacle in found


@pytest.mark.parametrize(
    ("asked_for", "on_one_host", "must_encrypt", "is_used", "warning"),
    [
        ("AUTO", False, False, True, None),
        ("AUTO", False, True, False, None),
        ("AUTO", True, True, True, None),
        ("NCCL", False, True, False, "encrypt=False"),
        ("RING", True, False, False, None),
    ],
)
def test_nccl_does_not_cross_hosts_that_must_encrypt(
    asked_for, on_one_host, must_encrypt, is_used, warning
):
    workers = [WorkerDevices(1, False, each, on_one_host) for each in "ab"]
    used, found = worker_devices.choose_nccl(
        workers, asked_for, ports_are_confined=False, must_encrypt=must_encrypt
    )
    assert used == is_used
    assert found is None if warning is None else warning in found


def test_naming_nccl_beside_a_range_of_ports_says_that_the_range_cannot_hold():
    workers = [WorkerDevices(1, False, each) for each in "ab"]
    used, found = worker_devices.choose_nccl(
        workers, "NCCL", ports_are_confined=True, must_encrypt=False
    )
    assert used and "outside ports=" in found


class TestGpuOfAScoringTask:
    @pytest.fixture(autouse=True)
    def gpus(self, monkeypatch):
        """Names that no other process of this machine has a claim on."""
        names = [f"GPU-{uuid.uuid4().hex}" for _ in range(2)]
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(names))
        return names

    def test_is_the_one_granted_under_the_given_name(self, gpus):
        assert GpuSource("card", True).for_task({"gpu": ["0"], "card": ["1"]}) == gpus[1]

    def test_is_none_on_a_cluster_that_granted_none(self):
        assert GpuSource("card").for_task({"gpu": ["0"]}) == ""

    def test_is_one_of_the_drivers_if_spark_gave_it_some(self, gpus):
        assert GpuSource("gpu", True, ["1"]).for_task({}) == gpus[1]

    def test_stays_the_same_for_a_process(self, gpus):
        assert [GpuSource("gpu", True).for_task({}) for _ in range(3)] == [gpus[0]] * 3

    @pytest.mark.skipif(os.uname().sysname != "Linux", reason="Claims need Linux's socket names")
    def test_goes_round_the_machines_until_they_are_full_and_is_freed(self, gpus):
        def as_a_new_process():
            scoring_gpus._claim.cache_clear()
            return GpuSource("gpu", True).for_task({})

        assert [as_a_new_process() for _ in range(9)] == [*gpus * 4, ""]
        scoring_gpus._held.pop().close()
        assert as_a_new_process() == gpus[1]
