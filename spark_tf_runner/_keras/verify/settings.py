"""Checking, before a `fit`, that all ranks train the same layers with the same settings."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from spark_tf_runner._keras import variables
from spark_tf_runner._keras.adapter import KerasAdapter
from spark_tf_runner._keras.findings import Findings
from spark_tf_runner._keras.keras_types import Layer, Model, Optimizer, Variable
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner.errors import ConfigError

_OWN_MODELS = "For a model of each rank's own, use get_context().alone()."


def refuse_other_layers(model: Model, peers: PeerGroup, what: str) -> None:
    """Raise ConfigError unless all ranks have weights of the same shapes, and train the same."""
    weights = variables.among(model.weights)
    parts: list[Layer | Variable] = [*model._flatten_layers(include_self=False), *weights]
    mine = ([tuple(each.shape) for each in weights], [bool(each.trainable) for each in parts])
    said = peers.all_gather(mine, what)
    for rank, (shapes, trained) in enumerate(said):
        if shapes != said[0][0] or len(trained) != len(said[0][1]):
            raise ConfigError(
                f"Ranks 0 and {rank} have different models in {what}. Build the same on every "
                f"rank, and seed whatever picks its sizes. {_OWN_MODELS}"
            )
    for rank, (_, trained) in enumerate(said):
        for part, first, other in zip(parts, said[0][1], trained, strict=True):
            if first != other:
                trains, freezes = (0, rank) if first else (rank, 0)
                raise ConfigError(
                    f"Rank {trains} trains '{part.name}', but rank {freezes} has frozen it. "
                    "Freeze the same layers on every rank."
                )


def compare(
    model: Model,
    adapter: KerasAdapter,
    of_call: Mapping[str, float],
    peers: PeerGroup,
    findings: Findings,
    what: str,
) -> None:
    """Compare what is kept outside the step's graph, and so would just become rank 0's.

    An optimizer that has made more steps on one rank has been loaded there, and is left out.
    """
    mine = {name: (0, value) for name, value in of_call.items()}
    for attribute, optimizer in adapter.optimizers(model).items():
        inner: Optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        steps = int(inner.iterations.numpy())
        # The others are constants in the graph, except in the older optimizers of tf-keras.
        kept = {"learning_rate": inner.learning_rate, **getattr(inner, "_hyper", {})}
        for name, value in kept.items():
            if hasattr(value, "numpy") or isinstance(value, float):
                number = float(np.float32(value.numpy() if hasattr(value, "numpy") else value))
                mine[f"the {name} of model.{attribute}"] = (steps, number)
    said = peers.all_gather(mine, what)
    for rank, theirs in enumerate(said):
        for name, (steps, first) in said[0].items():
            their_steps, other = theirs.get(name, (steps, first))
            if steps == their_steps and first != other:
                findings.found(
                    name,
                    f"{name} differs between the ranks",
                    f"Ranks 0 and {rank} do not train one model in {what}: {name} is {first:.6g} "
                    f"on one and {other:.6g} on the other. Give every rank the same settings, and "
                    f"seed a search that picks them. {_OWN_MODELS}",
                )
