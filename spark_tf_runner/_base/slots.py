"""Dividing slots evenly among tasks, and choosing the GPUs that a worker may see."""

from __future__ import annotations

from collections.abc import Sequence

from spark_tf_runner.errors import ConfigError


def spread(total: int, parts: int) -> list[int]:
    """Cut `total` into `parts` even shares. The first ones take the remainder."""
    share, extra = divmod(total, parts)
    return [share + (index < extra) for index in range(parts)]


def gpus_per_task(slots: int, task_amount: int) -> list[int]:
    """Spread the slots over as few tasks as can hold them, at `task_amount` GPUs a task."""
    return spread(slots, -(-slots // task_amount))


def choose_gpus(
    addresses: Sequence[str], count: int, visible: str | None, setting: str
) -> list[str]:
    """Return `count` entries for CUDA_VISIBLE_DEVICES, given the addresses that Spark granted.

    A plain number indexes the inherited CUDA_VISIBLE_DEVICES (`visible`) where there is one.
    UUIDs and MIG names stand for themselves. `setting` is what an error tells the user to check.
    """
    cleaned = [address.strip() for address in addresses]
    if not all(cleaned):
        raise ConfigError(
            f"Spark reports an empty GPU address: {list(addresses)}. "
            f"Check the discovery script behind {setting}."
        )
    if len(cleaned) < count:
        raise ConfigError(
            f"{count} GPUs are needed here, but Spark granted {len(cleaned)}. Check {setting}."
        )
    chosen = sorted(cleaned, key=lambda address: (len(address), address))[:count]
    if visible is None:
        return chosen
    inherited = [entry.strip() for entry in visible.split(",") if entry.strip()]

    def translate(address: str) -> str:
        if not address.isdecimal():
            return address
        if all(int(other) < len(inherited) for other in cleaned if other.isdecimal()):
            return inherited[int(address)]
        if address in inherited:  # The discovery script printed the list's entries, not positions.
            return address
        raise ConfigError(
            f"Spark granted GPUs {cleaned}, but CUDA_VISIBLE_DEVICES={visible!r} has "
            f"{len(inherited)}. Unset it, or correct the discovery script behind {setting}."
        )

    return [translate(address) for address in chosen]
