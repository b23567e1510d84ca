"""Everything that training changes in a model: reading it, restoring it and aligning ranks."""

from __future__ import annotations

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._keras import variables
from spark_tf_runner._keras.adapter import KerasAdapter
from spark_tf_runner._keras.keras_types import Model, Variable
from spark_tf_runner._peers.group import PeerGroup


def of_model(model: Model, adapter: KerasAdapter) -> list[Variable]:
    """The variables of the model's layers, random generators and optimizers.

    Those of the metrics are left out, because each epoch resets them.
    """
    metrics = {id(each) for metric in model.metrics for each in metric.variables}
    optimizers = adapter.optimizers(model).values()
    found = [
        *variables.among(model.variables),
        *(each for one in optimizers for each in adapter.optimizer_variables(one)),
    ]
    return list({id(each): each for each in found if id(each) not in metrics}.values())


def read(state: list[Variable]) -> list[Array]:
    return [variables.unwrap(each).numpy() for each in state]


def write(state: list[Variable], values: list[Array]) -> None:
    for each, value in zip(state, values, strict=True):
        variables.unwrap(each).assign(value)


def align(model: Model, adapter: KerasAdapter, peers: PeerGroup, what: str) -> list[str]:
    """Give every rank rank 0's state, as each has drawn weights of its own, or one has loaded some.

    Returns the names of the layers for which another rank had learned statistics of its own.
    """
    differing = variables.differing(of_model(model, adapter), peers, what)
    if not differing:
        return []
    changed = set(map(id, differing))
    adapted = [
        layer
        for layer in model._flatten_layers()
        if hasattr(layer, "adapt") and any(id(each) in changed for each in layer.weights)
    ]
    # Before adapt(), a layer's first weight is all zeros.
    own = [x.name for x in adapted if peers.rank and read(variables.among(x.weights)[:1])[0].any()]
    variables.take_rank_0s(differing, peers, what)
    for layer in adapted:  # It keeps a copy of its weights, and so does a trace of it.
        getattr(layer, "finalize_state", lambda: None)()
        model.train_function = model.test_function = model.predict_function = None
    return sorted({name for theirs in peers.all_gather(own, what) for name in theirs})
