"""Everything that training changes in a model: reading it, restoring it and aligning ranks."""

from __future__ import annotations

from typing import Any

from spark_tf_runner._core.peers import Peers
from spark_tf_runner._keras import inputs, variables
from spark_tf_runner._keras.flavor import Flavor


def of_model(model: Any, flavor: Flavor) -> list[Any]:
    """Weights, random generators and optimizers; not the metrics, which each epoch resets."""
    metrics = {id(each) for metric in model.metrics for each in metric.variables}
    optimizers = flavor.optimizers(model).values()
    found = [
        *model.variables,
        *(each for one in optimizers for each in flavor.optimizer_variables(one)),
    ]
    return list({id(each): each for each in found if id(each) not in metrics}.values())


def read(tracked: list[Any]) -> list[Any]:
    return [variables.copies(each)[0].numpy() for each in tracked]


def write(tracked: list[Any], values: list[Any]) -> None:
    for each, value in zip(tracked, values, strict=True):
        for copy in variables.copies(each):
            copy.assign(value)


def align(model: Any, flavor: Flavor, peers: Peers, what: str) -> None:
    """Give every rank rank 0's state, as it alone may have loaded weights or set a rate."""
    if peers.size == 1:
        return
    tracked = of_model(model, flavor)
    said = peers.all_gather([inputs.digest(read([each])) for each in tracked], what)
    for each, digests in zip(tracked, zip(*said, strict=True), strict=True):
        if len(set(digests)) > 1:
            write([each], peers.broadcast(read([each]), what))
