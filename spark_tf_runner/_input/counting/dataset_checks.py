"""Applying the rule for inputs to `tf.data` pipelines, by their sources and their stages."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from spark_tf_runner._input.batching import batches, hashing
from spark_tf_runner._input.counting.rule import SAME_TARGETS, SHARED_ROWS, Relation, Rule
from spark_tf_runner._input.pipelines import dataset_sources, map_functions
from spark_tf_runner._input.pipelines.dataset_sources import kind, stages_of
from spark_tf_runner._patches import availability, registry

# The stages that pick rows by their position, with the attributes that say which.
_PICKERS = {
    "ShardDataset": ("_num_shards", "_index"),
    "SkipDataset": ("_count",),
    "TakeDataset": ("_count",),
}
# After these, a rank's share of the files would give other rows than its share of the dataset.
_NEED_ALL_FILES = {*_PICKERS, "ConcatenateDataset", "DirectedInterleaveDataset", "ZipDataset"}
_TRIAL_ELEMENTS, _TRIAL_PASSES = 64, 8
_OTHER_ORDERS = (
    "each takes a share of rows that come in another order on each rank, as after a shuffle with "
    "a seed of its own or a pass that only one rank has made. Shard before you shuffle"
)


@dataclass(frozen=True)
class Finding:
    """What the pipelines show of their rows.

    Attributes:
        relation: None if they look alike, but Python code makes the rows.
        reason: What differs, if the relation is unclear.
        is_from_python: Whether Python code makes the rows, so that they may be a shard's.
        has_same_arrays: Whether any rank can take a source's rows by their positions.
    """

    relation: Relation | None
    reason: str = ""
    is_from_python: bool = False
    has_same_arrays: bool = False


def examine(dataset: tf.data.Dataset, rule: Rule) -> Finding:
    """All ranks must call it, and all get the same answer."""
    sources, stages = dataset_sources.Sources(dataset), list(stages_of(dataset))
    relation = _of_sources(sources, rule)
    if relation is Relation.OWN:
        are_copies = rule.have_same_targets(sources.arrays[1:][-1:])
        return Finding(Relation.UNCLEAR, SAME_TARGETS) if are_copies else Finding(relation)
    pickers = [each for each in stages if kind(each) in _PICKERS]
    picks = rule.peers.all_gather(list(map(_pick_of, pickers)), rule.what)
    if relation is Relation.UNCLEAR:
        return Finding(relation, SHARED_ROWS)
    if any(each != picks[0] for each in picks):
        cuts = _cuts_by_rank(pickers, picks)
        if not rule.all_agree(is_divided := _is_divided(dataset, cuts)) or not is_divided:
            return Finding(Relation.UNCLEAR, "they take, skip or shard it in ways that may overlap")
        if relation is Relation.IDENTICAL and all(_come_in_one_order(x, rule) for x in cuts):
            return Finding(Relation.OWN)
        raise rule.refusal(_OTHER_ORDERS)  # Whatever was declared, rows would be lost.
    otherwise = (
        int(dataset.cardinality()),
        hashing.digest(list(dataset_sources.constants(stages))),
    )
    are_hidden = any(rule.peers.all_gather(sources.hide_the_rows(), rule.what))
    if not rule.all_agree(otherwise):
        reason = "their lengths differ, or a value that a stage such as filter or map uses"
        return Finding(Relation.UNCLEAR, reason, is_from_python=are_hidden)
    return Finding(
        None if are_hidden else relation, has_same_arrays=rule.all_agree(sources.as_given)
    )


def _of_sources(sources: dataset_sources.Sources, rule: Rule) -> Relation:
    said = rule.peers.all_gather((sources.as_given, sources.content), rule.what)
    # A rank need not have the files, since rank 0 can read them for all.
    contents = {content for _, content in said if content is not None}
    if len({given for given, _ in said}) == 1 and len(contents) < 2:
        return Relation.IDENTICAL
    rows = sources.rows()
    if rule.all_agree(hashing.digest([rows])):  # Each rank has a copy of the files.
        return Relation.IDENTICAL if len(rows) else Relation.UNCLEAR
    return rule.of_hashes(rows)


_Pick = tuple[str, tuple[int, ...]]


def _pick_of(stage: tf.data.Dataset) -> _Pick:
    return kind(stage), tuple(int(getattr(stage, name)) for name in _PICKERS[kind(stage)])


def _cuts_by_rank(
    pickers: Sequence[tf.data.Dataset], picks: Sequence[Sequence[_Pick]]
) -> list[tf.data.Dataset]:
    """The stages that give no two ranks the same position. `picks` has each rank's `pickers`."""
    if len({tuple(name for name, _ in theirs) for theirs in picks}) > 1:
        return []
    values = [[numbers for _, numbers in same] for same in zip(*picks, strict=True)]
    cuts = []
    for at, stage in enumerate(pickers):
        if kind(stage) == "ShardDataset":
            counts, indexes = map(set, zip(*values[at], strict=True))
            cuts += [stage] * (len(counts) == 1 and len(indexes) == len(picks))
        elif (
            kind(stage) == "SkipDataset" and at and kind(above := pickers[at - 1]) == "TakeDataset"
        ):
            spans = sorted(x + y for x, y in zip(values[at], values[at - 1], strict=True))
            are_apart = all(0 <= x[1] <= y[0] - x[0] for x, y in itertools.pairwise(spans))
            cuts += [stage] * (are_apart and above._input_dataset is stage)
    return cuts


def _is_divided(stage: tf.data.Dataset, cuts: Sequence[tf.data.Dataset]) -> bool:
    """Whether every row passes one of the cuts. In a `zip`, one divided part is enough."""
    if any(stage is each for each in cuts):
        return True
    found = [_is_divided(each, cuts) for each in dataset_sources.parents_with_rows(stage)]
    return any(found) and (all(found) or kind(stage) == "ZipDataset")


def _come_in_one_order(cut: tf.data.Dataset, rule: Rule) -> bool:
    """Whether the cut gets its elements in the same order on all ranks."""
    stages = list(stages_of(cut._input_dataset))
    shuffles = [each for each in stages if hasattr(each, "_seed")]
    seeds = [(int(each._seed), int(each._seed2)) for each in shuffles]
    choosers = [x for x in stages if kind(x) not in dataset_sources.MAPS]
    is_random = (0, 0) in seeds or any(_traits(x, "draws") for x in choosers)
    is_unordered = any(str(getattr(x, "_deterministic", "")) == "false" for x in stages)
    if not rule.all_agree(seeds) or any(
        rule.peers.all_gather(is_random or is_unordered, rule.what)
    ):
        return False
    return rule.all_agree([_first_elements(each) for each in shuffles])


def _traits(stage: tf.data.Dataset, *names: str) -> bool:
    found = (map_functions.traits(each.function) for each in stage._functions())
    return any(getattr(each, name) for each in found for name in names)


def _first_elements(shuffle: tf.data.Dataset) -> int | None:
    """A digest of how its next passes begin, which shows if one rank has made more of them."""
    if any(_traits(each, "obstacle", "draws") for each in stages_of(shuffle)):
        return None
    is_short = 0 <= int(shuffle.cardinality()) < _TRIAL_ELEMENTS
    passes = [list(shuffle.take(_TRIAL_ELEMENTS)) for _ in range(_TRIAL_PASSES if is_short else 1)]
    leaves = batches.on_host(tf.nest.flatten(passes, expand_composites=True))
    # Each rank may have the files in a folder of its own.
    plain = [
        x.item().rpartition(b"/")[2] if x.dtype.hasobject and not x.ndim else x for x in leaves
    ]
    return hashing.digest(plain)


def own_files(dataset: tf.data.Dataset, rule: Rule) -> tf.data.Dataset | None:
    """The dataset with only this rank's share of the files, or None if that cannot be had."""
    stages, mine = list(stages_of(dataset)), None
    by_files = availability.optional(registry.SHARD_BY_FILES)
    if by_files is not None and not _NEED_ALL_FILES & set(map(kind, stages)):
        with contextlib.suppress(tf.errors.OpError, StopIteration):
            share = by_files(dataset, rule.peers.size, rule.peers.rank)
            next(iter(share))  # Only now does TensorFlow find that there are too few files.
            mine = share
    return mine if all(rule.peers.all_gather(mine is not None, rule.what)) else None
