"""Trying NCCL with one sum before a run relies on it, since NCCL itself waits without a limit."""

from __future__ import annotations

import threading
from dataclasses import replace

import tensorflow as tf

from spark_tf_runner._base.model_errors import gist_of
from spark_tf_runner._collectives.collective import Nccl
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner.errors import ConfigError

SECONDS = 90.0
_CURE = (
    "Check that libnccl is installed on every host. If the hosts have several networks, name the "
    'one that links them, as in env={"NCCL_SOCKET_IFNAME": "eth0"}. NCCL_DEBUG=INFO shows more.'
)


def _problem(nccl: Nccl) -> str | None:
    """Return what went wrong, which is empty if nothing did, or None if the sum did not end."""
    outcome: list[str] = []

    def add_ones() -> None:
        try:
            total = float(replace(nccl, timeout=0).sum(tf.ones([])))
            outcome.append("" if total == nccl.ranks else f"{nccl.ranks} ones added up to {total}")
        except Exception as error:
            outcome.append(gist_of(error))

    thread = threading.Thread(target=add_ones, name="spark-tf-runner-nccl", daemon=True)
    thread.start()
    thread.join(SECONDS)
    return next(iter(outcome), None)


def why_not(nccl: Nccl, peers: PeerGroup, what: str) -> str | None:
    """Return the warning for a run that must do without NCCL. All ranks must call it.

    Raises ConfigError if a sum did not end, because it may block its GPU for good.
    """
    peers.all_gather(None, what)  # The ranks' deadlines begin together.
    said = peers.all_gather(_problem(nccl), what)
    failed = next((f" Rank {rank} got {text}." for rank, text in enumerate(said) if text), "")
    if None in said:
        raise ConfigError(
            f"A trial sum over NCCL did not end within {SECONDS:g} s on rank {said.index(None)}."
            f"{failed} {_CURE} To do without NCCL, name RING in your strategy's "
            "CommunicationOptions."
        )
    if not failed:
        return None
    return (
        f"NCCL does not work, so gradients take the slower way through the hosts.{failed} {_CURE}"
    )
