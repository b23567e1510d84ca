"""Running the code that is meant for GPUs on logical CPU devices."""

from spark_tf_runner import get_context
from spark_tf_runner._base import gpu_facts
from tests.keras.small_models import replicas_on_cpus


def pretend(*, shared=False):
    """From now on this process takes each device for a GPU. With `shared`, all for the same one."""
    from spark_tf_runner._keras.hooks import linking

    gpu_facts.is_cpu = lambda device: False
    linking._whole_gpu = lambda number: "one" if shared else f"that of {get_context().rank}"


def strategy(replicas):
    """A strategy with so many logical CPUs on this worker, which the runner takes for GPUs."""
    pretend()
    return replicas_on_cpus(replicas)
