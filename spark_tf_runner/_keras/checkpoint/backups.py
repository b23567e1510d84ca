"""Where Keras's `BackupAndRestore` keeps the state of a `fit` with parameter servers."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

from spark_tf_runner._input.batching import hashing
from spark_tf_runner._keras.adapter import KerasAdapter
from spark_tf_runner._keras.checkpoint.identity import (
    callback_kinds,
    facts,
    input_facts,
    model_facts,
    references,
)
from spark_tf_runner._keras.keras_types import Model
from spark_tf_runner._storage.run_storage import RunStorage

_SETTINGS = ("batch_size", "class_weight", "initial_epoch", "shuffle", "steps_per_epoch")


def digest_of(model: Model, arguments: Mapping[str, Any], adapter: KerasAdapter) -> int:
    """Keras traces the step itself, so the model's settings and code stand in for it."""
    data = [arguments[name] for name in ("x", "y", "sample_weight")]
    stream = input_facts.of_stream(arguments["x"], "x")
    found = [*model_facts.of_settings(model, adapter), *model_facts.of_python(model, adapter)]
    found += [*stream.sure, *(facts.setting(name, arguments[name]) for name in _SETTINGS)]
    found += facts.of_places(facts.within_reach([references.root("data", data)]))
    for each in callback_kinds.sort(arguments["callbacks"] or [], adapter.keras, data):
        found += facts.of_places(each.places) if each.acts else ()
    weights = hashing.digest([each.numpy() for each in model.variables if hasattr(each, "numpy")])
    return zlib.crc32(repr([each.value for each in found]).encode(), weights)


def folder(storage: RunStorage, fit: int, digest: int) -> str:
    """An edited program gets another folder, and so starts over. Format 2's had no digest."""
    name = f"fit-{fit}"
    return storage.path(name if name in storage.names() else f"{name}-{digest:08x}")
