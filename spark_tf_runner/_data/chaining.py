"""Giving what the user chains on a shard's dataset the meaning that it has in one process.

Each stage is put on the whole dataset, which has all ranks' rows and is an ordinary one. If the
stage does the same on each rank's part of a batch as on the batch, it is put on the parts too, and
the rows stay where they are. Otherwise a rank's parts are from then on cut from whole batches, as
`cutting.py` describes.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import tensorflow as tf

from spark_tf_runner._base.slicing import row_count
from spark_tf_runner._data import cutting, row_independence
from spark_tf_runner._data.conversion.row_mapping import Tensors
from spark_tf_runner._data.passes import Passes
from spark_tf_runner._input.pipelines import restaging
from spark_tf_runner._input.rows import (
    DIVISION_ATTRIBUTE,
    Division,
    building_for_one_worker,
    draw_seed,
    shard_reads,
)
from spark_tf_runner._patches import Patches, registry
from spark_tf_runner.context import get_context
from spark_tf_runner.errors import ConfigError

Dataset: TypeAlias = tf.data.Dataset
_Stage: TypeAlias = Callable[[Dataset], Dataset]

# The methods that need no code of their own. The first ones do not look into a batch.
_ON_PARTS = ("prefetch", "repeat", "skip", "take", "with_options")
_BATCH = ("batch", "ragged_batch", "rebatch")
_OTHER_BATCHES = ("bucket_by_sequence_length", "group_by_window", "sparse_batch")
_KEEP_ELEMENTS = ("enumerate", "take_while", "unique")
_MAKE_OTHERS = ("flat_map", "interleave", "rejection_resample", "scan", "window")
_unseeded = itertools.count()  # It numbers the shuffles that have no seed.
_AT_RANDOM = "it chooses its elements at random"


@dataclass(frozen=True)
class Chain:
    """What the next stage must know of those before it.

    Attributes:
        sources: Where its rows come from.
        alignment: It describes the stages that decide which rows a batch has.
        example: Returns a small batch that is the same on every rank, while the parts are local.
        tagged: Returns the whole dataset with each row's rank, while that can be followed.
        is_batched: Whether the elements are batches, and not rows.
        is_shuffled: Whether each pass has another order.
        has_drawn: Whether a map has drawn random numbers without a seed.
        diverges: Why the whole dataset may have other elements on each rank.
    """

    sources: tuple[Passes, ...]
    alignment: tuple[object, ...]
    example: Callable[[], Tensors]
    tagged: Callable[[], Dataset] | None
    is_batched: bool = True
    is_shuffled: bool = False
    has_drawn: bool = False
    diverges: str = ""

    def then(self, description: object, on_tagged: _Stage | None, **changes: Any) -> Chain:
        """Return the chain after a stage. Without `on_tagged`, it loses track of the ranks."""
        before, tagged = self.tagged, None
        if before is not None and on_tagged is not None:
            tagged = functools.cache(lambda: on_tagged(before()))
        alignment = (*self.alignment, description) if description else self.alignment
        return replace(self, alignment=alignment, tagged=tagged, **changes)


def cut_from(whole: Dataset, chain: Chain) -> ShardDataset:
    """Return a dataset whose ranks each read whole batches, and keep their parts of them."""
    rank, ranks = chain.sources[0].held.rank, len(chain.sources[0].counts)
    size = chain.sources[0].batch_size
    if chain.tagged is not None:
        own = cutting.by_tags(chain.tagged(), rank, is_batched=chain.is_batched)
        return ShardDataset(Division(whole, cutting.without_auto_sharding(own), False, size), chain)
    own = cutting.by_position(whole, rank, ranks, is_batched=chain.is_batched)

    def passes_begun() -> list[int]:
        return [each.wholes_begun for each in chain.sources if chain.is_shuffled]

    division = Division(whole, cutting.without_auto_sharding(own), False, size)
    return ShardDataset(replace(division, diverges=chain.diverges, order=passes_begun), chain)


def _step_together(sources: Sequence[Passes]) -> None:
    """Give all ranks rank 0's next pass. One of them may have looked at a batch on its own."""
    if shuffled := [each for each in sources if each.seed is not None]:
        states = get_context().all_gather([each.state() for each in shuffled])[0]
        for each, state in zip(shuffled, states, strict=True):
            each.restore(state)
            each.are_in_step = True


def _rows_of_first(dataset: Dataset) -> int:
    return next((int(row_count(batch)) for batch in dataset), 0)


def _stage(method: Callable[..., Dataset]) -> Callable[..., Dataset]:
    """TensorFlow defines a pipeline in `distribute_datasets_from_function` to be one worker's."""

    @functools.wraps(method)
    def chained(dataset: ShardDataset, /, *args: object, **kwargs: object) -> Dataset:
        if building_for_one_worker.value:
            return getattr(dataset._division.own, method.__name__)(*args, **kwargs)
        return method(dataset, *args, **kwargs)

    return chained


class ShardDataset(Dataset):  # type: ignore[misc]
    """Iterating over it gives this rank's parts. Its sizes and counts are those of all ranks."""

    def __init__(self, division: Division, chain: Chain) -> None:
        division = replace(division, step_together=functools.partial(_step_together, chain.sources))
        self._division, self._whole, self._chain = division, division.whole, chain
        setattr(self, DIVISION_ATTRIBUTE, division)
        super().__init__(tf.data.experimental.to_variant(division.own))

    def _inputs(self) -> list[Dataset]:
        return [self._division.own]

    @property
    def element_spec(self) -> object:
        return self._division.own.element_spec

    def __iter__(self) -> Iterator[Tensors]:
        shard_reads.most_rows = max(shard_reads.most_rows, *self._chain.sources[0].counts)
        for each in self._chain.sources:
            each.are_in_step = False
        if self._chain.is_batched:
            shard_reads.batches += 1
            shard_reads.first_part = functools.partial(_rows_of_first, self._division.own)
        iterator: Iterator[Tensors] = iter(self._division.own)
        return iterator

    def cardinality(self) -> tf.Tensor:
        return self._whole.cardinality()

    def reduce(self, *args: object, **kwargs: object) -> object:
        return self._whole.reduce(*args, **kwargs)

    def get_single_element(self, name: str | None = None) -> object:
        return self._whole.get_single_element(name)

    def _on_parts(
        self,
        whole: Dataset,
        on_own: _Stage,
        chain: Chain,
        *,
        first: bool,
        on_pairs: _Stage | None = None,
    ) -> Dataset:
        """Add a stage that leaves the rows where they are. `first` says that it keeps the first.

        `on_pairs` is its form for parts that are paired with their owners, if that is another.
        """
        before = self._division
        if not before.is_local:
            return cut_from(whole, chain)
        starts = before.starts_on_all_ranks and first
        pairs = functools.cache(lambda: (on_pairs or on_own)(_with_owners(self)))
        return ShardDataset(
            Division(whole, on_own(before.own), True, before.batch_size, starts, pairs), chain
        )

    def _cut(self, whole: Dataset, on_tagged: _Stage | None, *, is_batched: bool) -> Dataset:
        chain = self._chain.then("cut", on_tagged, is_batched=is_batched)
        # Batching does not look at the values, but other stages may choose or group by them.
        looks = not type(whole).__name__.lower().endswith("batchdataset")
        if row_independence.draws(whole) or (looks and chain.has_drawn):
            chain = replace(chain, diverges=_AT_RANDOM)
        return cut_from(whole, chain)

    @_stage
    def map(self, *args: object, **kwargs: object) -> Dataset:
        before, whole = self._chain, self._whole.map(*args, **kwargs)
        chain = before.then(None, cutting.mapper(whole, before.sources[0], before.is_batched))
        chain = replace(chain, has_drawn=chain.has_drawn or row_independence.draws(whole))
        if self._division.is_local and (example := row_independence.mapped(whole, before.example)):
            on_own = functools.partial(restaging.same_map, whole)
            on_pairs = cutting.on_first(whole)
            chain = replace(chain, example=example)
            return self._on_parts(whole, on_own, chain, first=True, on_pairs=on_pairs)
        return cut_from(whole, chain)

    @_stage
    def filter(self, *args: object, **kwargs: object) -> Dataset:
        whole = self._whole.filter(*args, **kwargs)
        return self._cut(whole, cutting.filterer(whole), is_batched=self._chain.is_batched)

    @_stage
    def ignore_errors(self, *args: object, **kwargs: object) -> Dataset:
        stage: _Stage = operator.methodcaller("ignore_errors", *args, **kwargs)
        return self._cut(stage(self._whole), stage, is_batched=self._chain.is_batched)

    @_stage
    def unbatch(self, name: str | None = None) -> Dataset:
        whole = self._whole.unbatch(name)
        if self._chain.is_batched:
            return self._cut(whole, Dataset.unbatch, is_batched=False)
        return self._cut(whole, None, is_batched=False)

    @_stage
    def padded_batch(self, *args: object, **kwargs: object) -> Dataset:
        whole = self._whole.padded_batch(*args, **kwargs)
        on_tagged = None if self._chain.is_batched else cutting.padder(*args, **kwargs)
        return self._cut(whole, on_tagged, is_batched=True)

    @_stage
    def shuffle(
        self, buffer_size: int, seed: int | None = None, *args: object, **kwargs: object
    ) -> Dataset:
        """The ranks should shuffle alike, so one that has no seed gets one that they agree on."""
        mine = tuple(int(each or 0) for each in tf.compat.v1.get_seed(seed))
        mine = mine if any(mine) else (0, 1 + draw_seed(next(_unseeded)) % (1 << 30))
        agreed = self._chain.sources[0].held.agreement(self._chain.alignment)(mine)

        def stage(dataset: Dataset) -> Dataset:
            return dataset.shuffle(buffer_size, agreed[1], *args, **kwargs)

        chain = self._chain.then("shuffle", stage, is_shuffled=True)
        if agreed[0] != mine[0]:
            chain = replace(chain, diverges="it is shuffled, and the ranks' global seeds differ")
        return self._on_parts(stage(self._whole), stage, chain, first=False)

    def _with_files(self, path: str, stage: Callable[[Dataset, str], Dataset]) -> Dataset:
        """Each rank writes files of its own, for each form of the dataset that it reads."""
        source = self._chain.sources[0]

        def named(form: str) -> _Stage:
            suffix = f".rank-{source.held.rank}-of-{len(source.counts)}.{form}"
            return lambda dataset: stage(dataset, path and path + suffix)

        chain = self._chain.then(None, named("tagged"))
        if chain.is_shuffled:  # `fit` must find one order here, whatever is chained on next.
            return cut_from(named("whole")(self._whole), chain)
        whole = named("whole")(self._whole)
        return self._on_parts(whole, named("part"), chain, first=True, on_pairs=named("paired"))

    @_stage
    def cache(self, filename: str = "", name: str | None = None) -> Dataset:
        path = tf.get_static_value(filename) if tf.is_tensor(filename) else filename
        return self._with_files(tf.compat.as_str_any(path), lambda each, at: each.cache(at, name))

    @_stage
    def snapshot(self, path: str, *args: object, **kwargs: object) -> Dataset:
        return self._with_files(str(path), lambda each, at: each.snapshot(at, *args, **kwargs))

    @_stage
    def apply(self, transformation_func: _Stage) -> Dataset:
        """Some of TensorFlow's transformations build their stages without calling a method."""
        if isinstance(chained := transformation_func(self), ShardDataset):
            return chained
        whole = self._whole.apply(transformation_func)
        if whole.element_spec != self._whole.element_spec:
            return self._cut(whole, None, is_batched=cutting.looks_batched(whole))
        is_a_count = type(whole).__name__ == "_AssertCardinalityDataset"
        on_tagged = transformation_func if is_a_count else None
        return self._cut(whole, on_tagged, is_batched=self._chain.is_batched)

    def shard(self, num_shards: int, index: int, name: str | None = None) -> Dataset:
        if num_shards == 1:
            return self
        raise ConfigError(
            "A shard's dataset is divided between the workers already, so shard() would lose rows. "
            "Leave it out. To train on a part of the rows, use Shard.split."
        )

    def save(self, *args: object, **kwargs: object) -> NoReturn:
        raise ConfigError(
            "Each worker has only a part of a shard's dataset, so save() cannot write it. "
            "Write the DataFrame with Spark, or use cache(path) to keep the rows between epochs."
        )


def _method(name: str) -> Callable[..., Dataset]:
    def method(dataset: ShardDataset, /, *args: object, **kwargs: object) -> Dataset:
        def stage(each: Dataset) -> Dataset:
            return getattr(each, name)(*args, **kwargs)

        whole, was_batched = stage(dataset._whole), dataset._chain.is_batched
        if name in _ON_PARTS:
            counts = name in ("repeat", "skip", "take")
            chain = dataset._chain.then(counts and (name, str(args), str(kwargs)), stage)
            return dataset._on_parts(whole, stage, chain, first=name != "skip")
        if name in _BATCH:
            has_one_tag_a_row = was_batched == (name == "rebatch")
            return dataset._cut(whole, stage if has_one_tag_a_row else None, is_batched=True)
        if name == "rejection_resample" and registry.GLOBAL_SEED.get()() is None:
            dataset = ShardDataset(dataset._division, replace(dataset._chain, has_drawn=True))
        if name in _MAKE_OTHERS:
            return dataset._cut(whole, None, is_batched=cutting.looks_batched(whole))
        return dataset._cut(whole, None, is_batched=was_batched or name in _OTHER_BATCHES)

    method.__name__ = name
    return _stage(method)


for _name in (*_ON_PARTS, *_BATCH, *_OTHER_BATCHES, *_KEEP_ELEMENTS, *_MAKE_OTHERS):
    setattr(ShardDataset, _name, _method(_name))


def _combined(original: Callable[..., Dataset], /, *args: Any, **kwargs: Any) -> Dataset:
    """Stands in for the functions that make one dataset of several."""
    given = [each for each in tf.nest.flatten((args, kwargs)) if isinstance(each, tf.data.Dataset)]
    ours = [each for each in given if isinstance(each, ShardDataset)]
    if not ours:
        return original(*args, **kwargs)

    def made_of(form: Callable[[ShardDataset], Dataset]) -> Dataset:
        new_args, new_kwargs = tf.nest.map_structure(
            lambda each: form(each) if isinstance(each, ShardDataset) else each, (args, kwargs)
        )
        return original(*new_args, **new_kwargs)

    if building_for_one_worker.value:
        return made_of(lambda each: each._division.own)
    whole, name = made_of(lambda each: each._whole), original.__name__
    chains = [each._chain for each in ours]
    chain = chains[0].then(
        (name, *(each.alignment for each in chains)),
        None,
        sources=tuple(source for each in chains for source in each.sources),
        is_shuffled=any(each.is_shuffled for each in chains) or name == "sample_from_datasets",
        diverges=max(each.diverges for each in chains),
    )
    seed = kwargs.get("seed", args[2] if len(args) > 2 else registry.GLOBAL_SEED.get()())
    if name == "sample_from_datasets" and seed is None:
        chain = replace(chain, diverges=_AT_RANDOM)
    if name != "zip" and len(ours) == len(given) and all(each.tagged for each in chains):
        chain = replace(chain, tagged=functools.cache(lambda: made_of(_tagged)))
    are_local = len(ours) == len(given) and all(each._division.is_local for each in ours)
    are_aligned = len({each.alignment for each in chains}) == 1  # The parts have equal sizes.
    if not (are_local and (name == "concatenate" or (name == "zip" and are_aligned))):
        return cut_from(whole, chain)
    if name == "zip":
        chain = replace(chain, example=functools.cache(lambda: _zipped_example(whole, chains)))
    own, starts = made_of(lambda each: each._division.own), ours[0]._division.starts_on_all_ranks

    @functools.cache
    def pairs() -> Dataset:
        if name == "concatenate":
            return made_of(_with_owners)
        return Dataset.zip(tuple(map(_with_owners, ours))).map(as_one_pair)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def as_one_pair(*zipped: tuple[Tensors, tf.Tensor]) -> tuple[Tensors, tf.Tensor]:
        leaves = tf.nest.flatten([part for part, _ in zipped])
        return tf.nest.pack_sequence_as(whole.element_spec, leaves), zipped[0][1]

    size = chain.sources[0].batch_size
    return ShardDataset(Division(whole, own, True, size, starts, pairs), chain)


def _with_owners(dataset: ShardDataset) -> Dataset:
    assert dataset._division.with_owners is not None
    return dataset._division.with_owners()


def _tagged(dataset: ShardDataset) -> Dataset:
    assert dataset._chain.tagged is not None
    return dataset._chain.tagged()


def _zipped_example(zipped: Dataset, chains: Sequence[Chain]) -> Tensors:
    leaves = tf.nest.flatten([each.example() for each in chains])
    return tf.nest.pack_sequence_as(zipped.element_spec, leaves)


def install(patches: Patches) -> None:
    patches.wrap(registry.DATASET_CONCATENATION, _combined)
    patches.derive(
        registry.DATASET_COMBINATIONS,
        lambda original: staticmethod(
            functools.wraps(original)(functools.partial(_combined, original))
        ),
    )
