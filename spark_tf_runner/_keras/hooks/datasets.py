"""Datasets that the user distributes, which may come from a shard that is already cut."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from spark_tf_runner._base import slicing
from spark_tf_runner._input.pipelines import loop_sharing
from spark_tf_runner._input.pipelines.dataset_sources import stages_of
from spark_tf_runner._input.pipelines.origins import SOURCE_ATTRIBUTE, comes_from_shard, division_of
from spark_tf_runner._input.rows import (
    building_for_one_worker,
)
from spark_tf_runner._input.seeds import FROM_THE_RUN
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._strategy import scopes
from spark_tf_runner.context import get_context
from spark_tf_runner.errors import ConfigError

_NO_SHARDING = tf.data.experimental.AutoShardPolicy.OFF


def own_parts(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Return a plain dataset of what this rank reads of it, on which stages stay on this rank."""
    if (division := division_of(dataset)) is None:
        return dataset
    if division.diverges:
        raise ConfigError(
            f"The ranks cannot each read their part of this dataset, because {division.diverges}. "
            "Call keras.utils.set_random_seed with one seed on all ranks first, or train with fit."
        )
    if (
        division.order is not None
        and len(set(map(str, get_context().all_gather(division.order())))) > 1
    ):
        raise ConfigError(
            "Some ranks have read this shuffled dataset more often than others, as fit does, so "
            "they would now cut their parts from different orders. Make it anew with to_tf."
        )
    return division.own


def _shuffled_apart(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Where each rank reads all of a dataset, the run's seed must not give them the same batches.

    Each pass that is begun moves a shuffle on to another order.
    """
    stages = list(stages_of(dataset)) if isinstance(dataset, tf.data.Dataset) else []
    if not any(hasattr(each, "_num_shards") for each in stages):
        for stage in (each for each in stages if hasattr(each, FROM_THE_RUN)):
            for _ in range(get_context().rank):
                iter(stage)
    return dataset


def _distribute(
    original: Callable[..., tf.distribute.DistributedDataset],
    strategy: tf.distribute.Strategy,
    dataset: tf.data.Dataset,
    options: tf.distribute.InputOptions | None = None,
) -> tf.distribute.DistributedDataset:
    if not (scopes.replicas_of(strategy) and isinstance(dataset, tf.data.Dataset)):
        return original(strategy, dataset, options)
    if (division := division_of(dataset)) is not None and division.is_local:
        division.step_together()
    if comes_from_shard(dataset):  # It holds this worker's rows only, so they must all be kept.
        pieces = slicing.for_replicas(own_parts(dataset), len(strategy.extended.worker_devices))
        distributed = strategy.distribute_datasets_from_function(lambda _: pieces, options)
    elif dataset.options().experimental_distribute.auto_shard_policy == _NO_SHARDING:
        distributed = original(strategy, _shuffled_apart(dataset), options)
    else:
        extended, own = strategy.extended, None
        if extended.replicas.peers.size > 1 and tf.executing_eagerly():
            own = loop_sharing.own_pieces(dataset, lambda given: original(strategy, given, options))
        if own is None:
            distributed = original(strategy, dataset, options)
        else:
            distributed = extended._distribute_datasets_from_function(lambda _: own, options)
    setattr(distributed, SOURCE_ATTRIBUTE, dataset)
    return distributed


def _from_function(
    original: Callable[..., tf.distribute.DistributedDataset],
    strategy: tf.distribute.Strategy,
    dataset_fn: Callable[[tf.distribute.InputContext], tf.data.Dataset],
    options: tf.distribute.InputOptions | None = None,
) -> tf.distribute.DistributedDataset:
    def for_this_worker(context: tf.distribute.InputContext) -> tf.data.Dataset:
        with building_for_one_worker.set_to(True):
            return _shuffled_apart(own_parts(dataset_fn(context)))

    return original(
        strategy, for_this_worker if scopes.replicas_of(strategy) else dataset_fn, options
    )


def install(patches: Patches) -> None:
    patches.wrap(registry.DISTRIBUTE_DATASET, _distribute)
    patches.wrap(registry.DISTRIBUTE_FROM_FUNCTION, _from_function)
