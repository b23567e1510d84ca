"""What ranks tell each other with each exchange, so that those out of step always find out."""

from __future__ import annotations

from typing import NamedTuple

from spark_tf_runner._peers.group import OutOfStepError, PeerLostError

SUM, GATHER = b"sg"
_CURE = "Build the same model on every rank, and freeze the same layers."


class Header(NamedTuple):
    """All ranks must have the same. `size` is the bytes of a sum, or of one gathered row."""

    operation: int
    size: int
    failed_steps: int


def difference(rank: int, own: Header, peer: int, theirs: Header) -> OutOfStepError:
    if theirs.failed_steps != own.failed_steps:
        return OutOfStepError(
            f"Of ranks {peer} and {rank}, only one caught an error from a step and went on, so "
            "their sums no longer match. Let such errors end the function."
        )
    if theirs.operation == own.operation:
        what = "of gradients" if own.operation == SUM else "in a row"
        return OutOfStepError(
            f"Rank {peer} has {theirs.size} bytes {what}, but rank {rank} has {own.size}. {_CURE}"
        )
    return OutOfStepError(
        f"Of ranks {peer} and {rank}, one sums gradients where the other gathers rows, as when "
        f"only one has sparse gradients. {_CURE}"
    )


def loss_of(peer: int) -> PeerLostError:
    return PeerLostError(
        f"Rank {peer} left the exchange of gradients. It died, was cut off, or caught an error "
        "from the model and went on. See its output, and let such errors end the function."
    )
