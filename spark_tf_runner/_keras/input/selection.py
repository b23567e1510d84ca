"""Choosing the feed for what was passed to `fit` or `evaluate`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from spark_tf_runner._base import slicing
from spark_tf_runner._base.slots import spread
from spark_tf_runner._input.batching import array_rows, batches
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.counting import dataset_checks, rule, stream_checks
from spark_tf_runner._input.counting.rule import Relation, Rule
from spark_tf_runner._input.feeding import dataset_sharing, own_streams
from spark_tf_runner._input.feeding.feeds import Feed, Reader, RowsFeed
from spark_tf_runner._input.feeding.per_rank_feed import OwnPieces, PerRankFeed
from spark_tf_runner._input.feeding.scattered_feed import ScatteredFeed, Sharing
from spark_tf_runner._input.pipelines import dataset_sources, origins
from spark_tf_runner._input.rows import (
    DIVISION_ATTRIBUTE,
    ROWS_ATTRIBUTE,
    Division,
    draw_seed,
)
from spark_tf_runner._keras.adapter import Input, KerasAdapter
from spark_tf_runner._keras.input import indexed_sharing, kinds
from spark_tf_runner._keras.keras_types import Model
from spark_tf_runner._keras.worker_state import WorkerState
from spark_tf_runner._patches import registry
from spark_tf_runner._strategy.replica_set import ReplicaSet
from spark_tf_runner.errors import ConfigError

_POLICY = tf.data.experimental.AutoShardPolicy


# Warnings, in which `{what}` is the call's name.
_LIMIT = (
    "The steps of {what} wait for rank 0 to read the input, so more workers will not make them "
    "faster. The other ranks cannot do more of that work, because {reason}. If each rank can read "
    'a part of the data, pass a Shard, or that part inside get_context().inputs("own").'
)
_SHARD_LIMIT = (
    "The steps of {what} wait for rank 0, which fetches all ranks' rows because a stage after "
    "to_tf needs whole batches. With to_tf's own map_row, pad, shuffle and batch_size the rows "
    "stay where they are. Filter the DataFrame in Spark."
)
_MADE_OF_A_SHARD = (
    "The ranks have read a shard, and the input of {what} differs between them. So each is taken "
    'to hold that rank\'s rows. To say so yourself, use get_context().inputs("own").'
)
_FEW_STEPS = (
    "The steps given to {what} count global batches, and cover no more than one rank's rows. "
    "To use all rows, work them out from the shard's total_rows."
)
_ONE_PLACE = "a generator runs in one place only"


def open_feed(
    given: Input,
    replicas: ReplicaSet,
    worker: WorkerState,
    what: str,
    adapter: KerasAdapter,
    model: Model,
    *,
    steps_taken: int | None = None,
) -> Feed:
    """The feed for an input. All ranks must call it together.

    `steps_taken` is how many steps an epoch really runs, if Keras goes past the `given.steps` that
    it reports.
    """
    x = getattr(given.x, origins.SOURCE_ATTRIBUTE, given.x)
    asked, given = given.steps, replace(given, x=x, steps=steps_taken or given.steps)
    is_ignored = replicas.peers.rank and rule.declared_for(replicas.peers) is Relation.CHIEFS
    data = None if is_ignored or isinstance(x, tf.data.Dataset) else adapter.arrays(given, model)
    own_kind = kinds.ARRAYS if data is not None else kinds.of(given, adapter)
    its_rule, kind = rule.begin(replicas.peers, what, own_kind)
    chooser = _FeedChooser(replicas, worker, what, adapter, model, its_rule, asked)
    feed = chooser.open(given, kind, data)
    if steps_taken:
        feed.steps = asked
    return feed


@dataclass(frozen=True)
class _FeedChooser:
    """Chooses the feed for one input, by its kind and by whose rows count."""

    replicas: ReplicaSet
    worker: WorkerState
    what: str
    adapter: KerasAdapter
    model: Model
    rule: Rule
    steps_asked: int | None
    limit_warning: str = _LIMIT

    def open(self, given: Input, kind: str, data: BatchData) -> Feed:
        """`data` has the rows if they are arrays."""
        peers = self.replicas.peers
        if self.rule.declared is Relation.CHIEFS and kind not in kinds.OF_SHARDS:
            return self._from_the_chief(given, kind, data)
        if kind == kinds.ARRAYS:
            return self._from_arrays(data, given, self.rule.of_arrays(data))
        if (
            kind == kinds.SHARD
            and len((rows := getattr(given.x, ROWS_ATTRIBUTE)).counts) == peers.size
        ):
            return RowsFeed(self.replicas, self.what, rows, given.steps)
        if kind == kinds.DISTRIBUTED:
            return self._per_replica(given)
        if kind == kinds.FROM_WHOLE_SHARD:
            return self._from_whole_shard(given)
        if kind in (kinds.SHARD, kinds.FROM_SHARD):
            if (division := origins.division_of(given.x)) is None:
                return self._per_rank(given, 1, lambda: None)  # This rank has all the rows.
            return self._from_parts_of_shard(given, division)
        if kind == kinds.COMPOSITES:
            return self._from_composites(given)
        if peers.size == 1:
            return self._scattered(given, "")
        if kind == kinds.DATASET:
            return self._from_dataset(given)
        return self._from_indexed(given) if kind == kinds.INDEXED else self._from_python(given)

    def _from_the_chief(self, given: Input, kind: str, data: BatchData) -> Feed:
        if kind == kinds.DISTRIBUTED:
            raise ConfigError(f'Inside inputs("chief"), pass {self.what} a plain dataset.')
        if kind == kinds.ARRAYS:
            mine = given.without_rows(), self.steps_asked
            settings, steps = self.replicas.peers.broadcast(mine, self.what)
            return replace(self, steps_asked=steps)._from_arrays(data, settings, Relation.CHIEFS)
        if kind == kinds.COMPOSITES and self.replicas.peers.rank == 0:
            given = self._in_batches(given)
        return self._scattered(given, "only its input counts")

    def _warn(self, text: str) -> None:
        if self.replicas.peers.rank == 0:
            self.worker.warn_once(text.format(what=self.what))

    def _reader(self, given: Input) -> Reader:
        return self.adapter.reader(given, self.model)

    def _batch_size(self, given: Input, rows: int) -> int:
        """With Keras's defaults: what spreads the rows over the steps, or else 32."""
        return given.batch_size or (-(-rows // self.steps_asked) if self.steps_asked else 32)

    def _from_arrays(self, data: BatchData, given: Input, relation: Relation) -> Feed:
        peers, own = self.replicas.peers, relation is Relation.OWN
        if relation is Relation.CHIEFS:
            data = peers.broadcast(data, self.what)
        size, floatx = batches.count(data), self.adapter.keras.backend.floatx()
        said = peers.all_gather((size, draw_seed(self.worker.next_number("shuffle"))), self.what)
        counts = [count for count, _ in said] if own else [size]
        if not sum(counts):
            raise ConfigError(f"{self.what} got no rows. Check the arrays, and validation_split.")
        # Ranks that hold the same rows must shuffle them alike, so the seed is rank 0's.
        seed = [said[0][1], peers.rank if own else 0]
        shuffles = bool(given.shuffle) and given.shuffle != "batch"
        batch_size = self._batch_size(given, sum(counts))
        rows = array_rows.of(data, counts, batch_size, floatx, seed, shuffles=shuffles)
        feed = RowsFeed(
            self.replicas, self.what, rows, given.steps, wraps=self.adapter.repeats_arrays
        )
        feed.arrays, feed.follows_ranks = data, own
        return feed

    def _from_composites(self, given: Input) -> Feed:
        """Keras batches sparse and ragged arrays itself, unless each rank holds a part of them."""
        if self.replicas.peers.size > 1:
            rows = max(int(tf.nest.flatten(given.x)[0].shape[0]), 1)
            whole = replace(given, batch_size=rows, steps=None, shuffle=False, epochs=1)
            data = batches.on_host(next(self._reader(whole).epoch()))
            if self.rule.of_arrays(data) is Relation.OWN:
                return self._from_arrays(data, given, Relation.OWN)
        return self._scattered(self._in_batches(given), "it has sparse or ragged arrays")

    def _in_batches(self, given: Input) -> Input:
        rows = int(tf.nest.flatten(given.x)[0].shape[0])
        return replace(given, batch_size=self._batch_size(given, rows))

    def _from_parts_of_shard(self, given: Input, division: Division) -> Feed:
        """Each part comes with the owners of all rows, which give it its place in the batch."""
        assert division.with_owners is not None
        pairs = division.with_owners()
        if given.class_weight:
            weigh = registry.CLASS_WEIGHTS.for_keras(self.adapter.package).get()(given.class_weight)
            pairs = pairs.map(lambda part, owners: (weigh(*part), owners))
        reader = self.adapter.reader(replace(given, x=pairs, class_weight=None), None)

        def pieces(stream: Iterator[Any]) -> Iterator[OwnPieces]:
            for part, owners in stream:
                ((own, _),) = self._local_pieces(iter([part]))
                yield own, owners.numpy() if len(owners) else None

        count = int(pairs.cardinality())
        steps = reader.steps or (count if count >= 0 else None)
        return PerRankFeed(self.replicas, self.what, reader, pieces, steps, division.step_together)

    def _from_whole_shard(self, given: Input) -> Feed:
        """Rank 0 reads one process's dataset, and the ranks share its last maps."""
        whole = getattr(given.x, DIVISION_ATTRIBUTE).whole
        if len(set(self.replicas.peers.all_gather(int(whole.cardinality()), self.what))) > 1:
            raise ConfigError(
                f"The ranks chained different stages on the shard's dataset for {self.what}. Sizes "
                "and counts there are global, so work them out from total_rows, not num_rows."
            )
        chooser = replace(self, limit_warning=_SHARD_LIMIT)
        return chooser._with_shared_maps(replace(given, x=whole), same_arrays=False)

    def _from_dataset(self, given: Input) -> Feed:
        peers, policy = self.replicas.peers, _policy(given.x)
        found = dataset_checks.examine(given.x, self.rule)
        is_declared = self.rule.declared is Relation.OWN
        # The policy OFF says that the ranks read different rows, but is often set for other ends.
        is_off = all(peers.all_gather(policy == _POLICY.OFF, self.what))
        is_own = is_declared or (is_off and found.relation is Relation.UNCLEAR)
        if found.relation is Relation.OWN or is_own:
            return self._per_rank(given, peers.size)
        if found.relation is None or found.is_from_python:
            return self._from_python(given, is_off=is_off, differs=found.reason)
        if found.relation is Relation.UNCLEAR:
            raise self.rule.refusal(found.reason)
        is_identical = found.relation is Relation.IDENTICAL
        by_files = all(peers.all_gather(policy == _POLICY.FILE and is_identical, self.what))
        if by_files and (mine := dataset_checks.own_files(given.x, self.rule)) is not None:
            return self._per_rank(replace(given, x=mine), peers.size)
        return self._with_shared_maps(given, same_arrays=found.has_same_arrays)

    def _from_python(self, given: Input, *, is_off: bool = False, differs: str = "") -> Feed:
        """For a generator, or a dataset whose rows come from Python. It may be known to differ."""
        is_dataset = isinstance(given.x, tf.data.Dataset)
        source = list(dataset_sources.stages_of(given.x))[-1] if is_dataset else given.x
        if not (self.rule.declared or differs) and stream_checks.were_alike(source, self.rule):
            return self._counted_once(self._reader_of_rank_0(given, self.model))
        if is_dataset:
            reader = self._reader(given)
            begun = stream_checks.read_beginning(reader.epoch, self.rule)
            reader = own_streams.BegunReader(reader, begun.stream)
        else:
            begun = stream_checks.read_beginning(lambda: iter(given.x), self.rule)
            given = replace(given, x=begun.stream)
        if begun.are_parts:
            own = reader if is_dataset else self._reader(given)
            return PerRankFeed(self.replicas, self.what, own, self._local_pieces, own.steps)
        # While rank 0 reads another stream, the ranks' global generators are not in step.
        are_alike = begun.are_alike or (begun.drew and self.worker.open_streams > 0)
        if are_alike and not (self.rule.declared or differs):
            stream_checks.note_as_alike(source)
            if self.replicas.peers.rank:
                return self._counted_once(None)
            return self._counted_once(reader if is_dataset else self._reader(given))
        if not is_off:
            self._require_own(given, begun.rows, differs or stream_checks.OTHER_BATCHES)
        return self._cut(reader if is_dataset else self._reader(replace(given, steps=None)), given)

    def _from_indexed(self, given: Input) -> Feed:
        if not self.rule.declared and (
            stream_checks.were_alike(given.x, self.rule)
            or stream_checks.give_the_same_batches(given.x, self.rule)
        ):
            stream_checks.note_as_alike(given.x)
            read, sharing = indexed_sharing.share(
                given, self.replicas, self.what, self.adapter, self._warn
            )
            # tf-keras would build the model from the first index.
            reader = self._reader_of_rank_0(read, self.model if read is given else None)
            return self._counted_once(reader, sharing)
        self._require_own(given, 0, stream_checks.OTHER_BATCHES)
        return self._cut(self._reader(replace(given, steps=None)), given)

    def _require_own(self, given: Input, batch_size: int, reason: str) -> None:
        """Raise unless streams that differ are declared as the ranks' own, or made of a shard."""
        if self.rule.declared is None:
            if not self.rule.shard_rows:
                raise self.rule.refusal(reason)
            self._warn(_MADE_OF_A_SHARD)
        if given.steps and batch_size and (given.steps - 1) * batch_size < self.rule.shard_rows:
            self._warn(_FEW_STEPS)

    def _cut(self, reader: Reader, given: Input) -> Feed:
        cut = own_streams.CutReader(reader, self.replicas.peers.size, given.steps)
        return PerRankFeed(self.replicas, self.what, cut, self._local_pieces, cut.steps)

    def _counted_once(self, reader: Reader | None, sharing: Sharing | None = None) -> Feed:
        feed = self._dealt(reader, sharing or Sharing(self.replicas, _ONE_PLACE))
        self.worker.open_streams += 1
        feed.on_close.callback(setattr, self.worker, "open_streams", self.worker.open_streams - 1)
        return feed

    def _with_shared_maps(self, given: Input, *, same_arrays: bool) -> Feed:
        if given.class_weight:  # Keras adds a map for it.
            given = replace(given, x=self.adapter.dataset(given), class_weight=None)
        x, sharing = dataset_sharing.share(
            given.x, self.replicas, self.what, same_arrays=same_arrays
        )
        return self._dealt(self._reader_of_rank_0(replace(given, x=x), self.model), sharing)

    def _scattered(self, given: Input, reason: str) -> Feed:
        """Rank 0 does all the work on the input, for this reason."""
        reader = self._reader_of_rank_0(given, self.model)
        return self._dealt(reader, Sharing(self.replicas, reason))

    def _reader_of_rank_0(self, given: Input, model: Model | None) -> Reader | None:
        return self.adapter.reader(given, model) if self.replicas.peers.rank == 0 else None

    def _dealt(self, reader: Reader | None, sharing: Sharing) -> Feed:
        warned: list[str] = []

        def warn_of_limit(reason: str) -> None:
            if self.replicas.peers.size > 1 and not warned:
                warned.append(reason)
                self.worker.warn_once(self.limit_warning.format(what=self.what, reason=reason))

        return ScatteredFeed(self.replicas, self.what, reader, sharing, warn_of_limit)

    def _per_rank(
        self, given: Input, parts: int, step_together: Callable[[], None] | None = None
    ) -> Feed:
        """Each rank reads its own dataset, and cuts each of its batches to last `parts` steps.

        As in TensorFlow, a dataset's batch size is the global one even if each rank reads its own.
        """
        reader = self._reader(replace(given, x=slicing.for_replicas(given.x, parts)))
        count = int(given.x.cardinality())
        steps = reader.steps or (count * parts if count >= 0 else None)
        return PerRankFeed(
            self.replicas, self.what, reader, self._local_pieces, steps, step_together
        )

    def _local_pieces(self, stream: Iterator[BatchData]) -> Iterator[OwnPieces]:
        local = self.replicas.local_count
        for batch in map(batches.on_host, stream):
            sizes = spread(batches.count(batch), local)
            cut = batches.cut(batch, sizes) if local > 1 else [batch]
            yield [piece if size else None for piece, size in zip(cut, sizes, strict=True)], None

    def _per_replica(self, given: Input) -> Feed:
        """For `distribute_datasets_from_function`, whose batches are each for one replica."""
        local, dataset = self.replicas.local_count, given.x._datasets[0]

        def pieces(stream: Iterator[BatchData]) -> Iterator[OwnPieces]:
            while group := list(map(batches.on_host, itertools.islice(stream, local))):
                yield group + [None] * (local - len(group)), None

        if self.replicas.peers.size > 1:
            found = dataset_checks.examine(dataset, self.rule)
            if found.relation in (Relation.IDENTICAL, Relation.CHIEFS) and not self.rule.declared:
                raise self.rule.refusal(
                    "distribute_datasets_from_function makes each rank read its own, but all hold "
                    "the same rows. Shard it by input_pipeline_id, or pass a plain dataset"
                )
        reader = self._reader(replace(given, x=dataset, steps=given.steps and given.steps * local))
        return PerRankFeed(self.replicas, self.what, reader, pieces, given.steps)


def _policy(dataset: tf.data.Dataset) -> tf.data.experimental.AutoShardPolicy:
    return dataset.options().experimental_distribute.auto_shard_policy
