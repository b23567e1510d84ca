"""The rule for whose rows count, when every rank has passed an input.

An input that is the same on all ranks counts once. One that is declared or measured to be each
rank's own counts whole. Anything else stops the call.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._input.batching import batches, hashing
from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.batching.hashing import Hashes
from spark_tf_runner._input.rows import shard_reads
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner.context import get_context
from spark_tf_runner.errors import ConfigError

SHARED_ROWS = "they have some rows in common, and differ in others"
SAME_TARGETS = "they have the same targets for different inputs, as when each rank adds its noise"
_STRETCH = 24  # So many targets in a row are hardly ever the same twice by chance.


class Relation(enum.Enum):
    """How the rows that the ranks hold relate to each other."""

    IDENTICAL = enum.auto()  # The same rows in the same order, so any rank can read any of them.
    CHIEFS = enum.auto()  # Rank 0's stand for all: the others have another order, or are ignored.
    OWN = enum.auto()  # Each rank holds a part.
    UNCLEAR = enum.auto()


def relate(of_ranks: Sequence[Hashes]) -> Relation:
    """The relation of rows that are not `IDENTICAL`, from the sorted hashes of each rank's."""
    distinct = [np.unique(each) for each in of_ranks]
    if all(np.array_equal(each, of_ranks[0]) for each in of_ranks):
        # Parts of data that has few distinct rows can come out alike by chance.
        return Relation.CHIEFS if 2 * len(distinct[0]) > len(of_ranks[0]) else Relation.UNCLEAR
    share_no_row = len(np.unique(np.concatenate(distinct))) == sum(map(len, distinct))
    return Relation.OWN if share_no_row else Relation.UNCLEAR


def _follows_no_pattern(array: Array) -> bool:
    """Whether it is unlike labels that are sorted or take turns, which parts may have in common."""
    rows = hashing.of_rows(array[:4096])
    stretches = hashing.joined(np.roll(rows, shift) for shift in range(_STRETCH))
    return len(rows) > _STRETCH and len(np.unique(stretches)) > 0.9 * len(rows)


@dataclass(frozen=True)
class Rule:
    """The rule for one input of one call. All ranks must call its methods together.

    Attributes:
        declared: What `get_context().inputs` has said, if anything.
        shard_rows: The most rows of a shard that a rank has read for itself. An input that differs
            between the ranks may have been made of those.
    """

    peers: PeerGroup
    what: str
    declared: Relation | None
    shard_rows: int

    def all_agree(self, value: object) -> bool:
        said = self.peers.all_gather(value, self.what)
        return all(each == said[0] for each in said)

    def refusal(self, reason: str) -> ConfigError:
        return ConfigError(
            f"The ranks passed different inputs to {self.what}: {reason}. If each holds its own "
            'part of the rows, make the call inside `with get_context().inputs("own"):`. If rank '
            '0\'s input should count alone, use `get_context().inputs("chief")`. If they should be '
            "the same, seed whatever draws them, such as a `default_rng()`."
        )

    def of_hashes(self, hashes: Hashes) -> Relation:
        of_ranks = self.peers.gather(np.sort(hashes), self.what)
        found = relate(of_ranks) if of_ranks else Relation.UNCLEAR
        relation = self.peers.broadcast(found, self.what)
        if relation is Relation.UNCLEAR and self.shard_rows:
            most = max(self.peers.all_gather(len(hashes), self.what))
            return Relation.OWN if most <= self.shard_rows else relation
        return relation

    def have_same_targets(self, targets: BatchData) -> bool:
        """Whether inputs that share no row are copies of the same rows after all."""
        arrays = [x for x in batches.leaves(targets) if isinstance(x, np.ndarray) and x.ndim]
        numbers = [each for each in arrays if not each.dtype.hasobject]
        return self.all_agree(hashing.digest(numbers)) and any(map(_follows_no_pattern, numbers))

    def of_arrays(self, data: BatchData) -> Relation:
        if self.declared is not None:
            return self.declared
        if self.peers.size == 1 or self.all_agree((batches.count(data), hashing.digest([data]))):
            return Relation.IDENTICAL
        if (relation := self.of_hashes(hashing.of_rows(data))) is Relation.UNCLEAR:
            raise self.refusal(SHARED_ROWS)
        if relation is Relation.OWN and self.have_same_targets(
            data[1:2] if type(data) is tuple else ()
        ):
            raise self.refusal(SAME_TARGETS)
        return relation


def declared_for(peers: PeerGroup) -> Relation | None:
    """What this rank's `get_context().inputs` says. It means nothing to a rank on its own."""
    whose = get_context()._inputs if peers.size > 1 else None
    return {"own": Relation.OWN, "chief": Relation.CHIEFS, None: None}[whose]


def begin(peers: PeerGroup, what: str, kind: str) -> tuple[Rule, str]:
    """Return the rule, and the kind of input that counts. `kind` is this rank's, in words."""
    said = peers.all_gather((kind, declared_for(peers), shard_reads.most_rows), what)
    kinds, declarations, shard_rows = zip(*said, strict=True)
    if len(set(declarations)) > 1:
        raise ConfigError(f"Call {what} inside the same get_context().inputs(...) on all ranks.")
    rule = Rule(peers, what, declarations[0], max(shard_rows))
    if len(set(kinds)) > 1 and rule.declared is not Relation.CHIEFS:
        raise rule.refusal(f"they are of different kinds, {list(kinds)}, which must be alike")
    return rule, kinds[0]
