"""The replicas that train one model together, and the means by which they reach each other."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from spark_tf_runner._base import gpu_facts
from spark_tf_runner._collectives.collective import Collective
from spark_tf_runner._peers.group import PeerGroup

BUCKET_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class ReplicaSet:
    """A replica is one device's share of the work.

    Attributes:
        devices: The device of each replica on this rank.
        counts: How many replicas each rank has.
        peers: For small Python values, between the ranks.
        collective: For tensors. It is None if there is no other rank.
    """

    devices: Sequence[str]
    counts: Sequence[int]
    peers: PeerGroup = field(default_factory=PeerGroup)
    collective: Collective | None = None
    bucket_bytes: int = BUCKET_BYTES

    @property
    def local_count(self) -> int:
        """The number of replicas on this rank."""
        return len(self.devices)

    @functools.cached_property
    def count(self) -> int:
        """The number of replicas on all ranks."""
        return sum(self.counts)

    def numbers_of(self, rank: int) -> slice:
        """Where a rank's replicas stand among all."""
        first = sum(self.counts[:rank])
        return slice(first, first + self.counts[rank])

    @functools.cached_property
    def own(self) -> slice:
        return self.numbers_of(self.peers.rank)

    @functools.cached_property
    def on_cpus(self) -> bool:
        return all(map(gpu_facts.is_cpu, self.devices))

    @functools.cached_property
    def alone(self) -> ReplicaSet:
        """This rank's first replica by itself."""
        return self if self.count == 1 else ReplicaSet(self.devices[:1], [1])
