"""How much of a stream's earlier epochs a new process must read, to get the same later ones."""

from __future__ import annotations

import contextlib
import enum

import tensorflow as tf

from spark_tf_runner._input.pipelines import dataset_sources, map_functions
from spark_tf_runner._patches import registry

# A `PyDataset` has this attribute if its batches are known to depend on their index alone.
FOLLOWS_INDEX = "_spark_tf_runner_follows_index"

# Beneath these stages, a shuffle draws its order once, as the first batch of a pass is read.
_DRAWN_AT_THE_START = frozenset(
    """BatchDataset FilterDataset MapDataset OptionsDataset PaddedBatchDataset ParallelBatchDataset
    ParallelMapDataset PrefetchDataset RangeDataset ShuffleDataset SkipDataset TakeDataset
    TensorDataset TensorSliceDataset TextLineDatasetV2 TFRecordDatasetV2 UnbatchDataset
    ZipDataset""".split()  # noqa: SIM905
)
# With these, a dataset of unknown length may have another length in each order.
_PICKING = frozenset({"FilterDataset", "SkipDataset", "TakeDataset", "UnbatchDataset"})


class Replay(enum.IntEnum):
    NOTHING = 0  # Its epochs are all alike, or are random in a way that cannot be repeated.
    OPEN = 1  # Each epoch must be begun.
    READ = 2  # Each batch must be read.


def random_stages(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return [each for each in dataset_sources.stages_of(dataset) if hasattr(each, "_seed")]


def is_seeded(dataset: tf.data.Dataset) -> bool:
    """Whether each stage that orders at random has a seed."""
    seeds = (int(stage._seed) or int(stage._seed2) for stage in random_stages(dataset))
    return registry.GLOBAL_SEED.get()() is not None or all(seeds)


def _traits(dataset: tf.data.Dataset) -> list[map_functions.Traits]:
    functions = (
        each for stage in dataset_sources.stages_of(dataset) for each in stage._functions()
    )
    return [map_functions.traits(each.function) for each in functions]


def needed_by(stream: object, *, continues: bool) -> Replay:
    """`continues` says that an epoch goes on from where the one before stopped."""
    if not isinstance(stream, tf.data.Dataset):
        return Replay.OPEN if hasattr(stream, FOLLOWS_INDEX) and not continues else Replay.READ
    with contextlib.suppress(AttributeError):
        if any(each.obstacle for each in _traits(stream)):
            return Replay.READ
        if not continues and not (random_stages(stream) and is_seeded(stream)):
            return Replay.NOTHING
        kinds = set(map(dataset_sources.kind, dataset_sources.stages_of(stream)))
        has_one_length = stream.cardinality() >= 0 or kinds.isdisjoint(_PICKING)
        if not continues and kinds <= _DRAWN_AT_THE_START and has_one_length:
            return Replay.OPEN
    return Replay.READ
