"""What a rewritten step costs: the arithmetic that is split, and the rows that are gathered."""

from __future__ import annotations

from dataclasses import dataclass, field

from spark_tf_runner._partition.graphs.graph import Function
from spark_tf_runner._partition.pieces import Plan

# They take the rows of a sparse gradient, which are fewer than its sum would have.
_SPARSE_UPDATES = ("ResourceScatter", "ResourceSparseApply", "Unique", "UnsortedSegmentSum")


@dataclass(frozen=True)
class Gather:
    """An op that got the rows of all replicas, by its type and its name in the trace."""

    op: str
    name: str
    size: int


@dataclass
class Costs:
    """Estimates for one step. Loops count for each turn, and branches as if all were taken.

    Attributes:
        split: The arithmetic that the replicas share, in all.
        repeated: The arithmetic that every rank does.
        repeated_on_rows: The part of that which works on the batch, and not just on weights.
        gathers: The ops that got gathered rows, apart from those that apply sparse gradients.
    """

    split: int = 0
    repeated: int = 0
    repeated_on_rows: int = 0
    exchanges: int = 0
    gathers: list[Gather] = field(default_factory=list)

    @property
    def split_share(self) -> float:
        return self.split / ((self.split + self.repeated) or 1)

    @property
    def gathered_bytes(self) -> int:
        return sum(each.size for each in self.gathers)


def of(function: Function, plan: Plan) -> Costs:
    costs, team = Costs(), plan.team

    def count(function: Function, times: int) -> None:
        for node in function.nodes:
            for bodies in node.bodies.values():
                for body in bodies:
                    if not node.name.endswith(
                        "AssertGuard"
                    ):  # It is taken only to report a failure.
                        count(body, times * (node.work or 1))
            if node.is_piece:
                costs.split += times * node.work * team.size // len(team.devices)
            elif not node.bodies:
                costs.repeated += times * node.work
                costs.repeated_on_rows += times * node.work * (node in plan.on_all_rows)
            costs.exchanges += times * (node in plan.exchanges)
            if node in plan.gathered:
                size, asker = plan.gathered[node]
                if not asker.op.startswith(_SPARSE_UPDATES):
                    costs.gathers.append(Gather(asker.op, asker.name, times * size))

    count(function, 1)
    return costs
