"""Saving and loading stages, in the form that Spark's own readers and writers expect.

Format 2 is a folder with these parts:

- `metadata` has a line of JSON, with the keys that Spark's readers need, the Params that are plain
  data, and a model's history.
- `model.keras` is a model in Keras's own format.
- `code.pickle` is there only if the stage has functions, classes or objects of the user's.

`_folders.py` says how these get to Spark's file systems. Format 1 has `metadata` too, and in `data`
the pieces of one pickle with the other Params and the model.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import io
import os
import pickle
import re
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter

from spark_tf_runner._base import gpu_facts, storage_urls
from spark_tf_runner._base.log import log
from spark_tf_runner._patches import environment
from spark_tf_runner._shipping import pickling, unpacking
from spark_tf_runner._worker.stage_fit import Output
from spark_tf_runner.errors import ConfigError
from spark_tf_runner.ml import _folders
from spark_tf_runner.ml._folders import Metadata
from spark_tf_runner.ml._params import REQUIRED, KerasParams

if TYPE_CHECKING:
    import keras

    from spark_tf_runner.ml._models import KerasModel

FORMAT_VERSION = 2
_MODEL, _CODE = "model.keras", "code.pickle"
# How Keras 3 and tf-keras mark a function whose bytecode is in a model's config.
_BYTECODE = re.compile(rb'"__lambda__"|"(function|output_shape)_type": *"lambda"')
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_ONLY_FOR_FIT = ("buildFn", "callbacks")  # A model is saved without them, and so without code.
_Stage = TypeVar("_Stage", bound="Savable")


def _class_name(kind: type) -> str:
    is_ours = kind.__module__.startswith(f"{__package__}.")
    return f"{__package__ if is_ours else kind.__module__}.{kind.__name__}"


def _plain(value: object) -> object:
    """Return it with Python's own numbers and text in the place of NumPy's."""
    if type(value) is dict:
        return {key: _plain(each) for key, each in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _is_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(each) for key, each in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (bool, int, float, str)


def _is_literal(value: object) -> bool:
    """Whether it is data that JSON would change, such as a tuple or a dict with numbers as keys."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return not _is_json(value) and bool(ast.literal_eval(repr(value)) == value)
    return False


def _as_data(values: Mapping[str, object]) -> tuple[dict[str, object], dict[str, str]]:
    plain = {name: _plain(value) for name, value in values.items()}
    literals = {name: repr(value) for name, value in plain.items() if _is_literal(value)}
    return {name: value for name, value in plain.items() if _is_json(value)}, literals


def _without_secrets(options: dict[str, Any], *, is_model: bool) -> dict[str, object]:
    path = options.get("storage_path")
    has_secrets = isinstance(path, str) and storage_urls.shown(path) != path
    left_out = [
        x for x in options if x in ("env", "spark") or (x == "storage_path" and has_secrets)
    ]
    if left_out and not is_model:
        log.warning(
            f"runnerOptions is saved without {' and '.join(left_out)}. Set that after loading."
        )
    # These matter only to `fit`, and are not plain data.
    left_out += ["on_metrics", "ports"] * is_model
    options = {**options, "storage_path": os.fspath(path)} if isinstance(path, Path) else options
    return {name: value for name, value in options.items() if name not in left_out}


def _write_model(model: keras.Model | None, folder: Path) -> tuple[Metadata, dict[str, object]]:
    """Return what the metadata says of the model, and the code that it needs."""
    from spark_tf_runner._driver.scoring import models

    loader = cast("functools.partial[object]", models.given(model).loader())
    if loader.func is not unpacking.rebuild_keras_object:  # Its config does not describe it.
        return {}, {"load_model": loader}
    package, custom, _, (archive,) = loader.args
    (folder / _MODEL).write_bytes(archive if isinstance(archive, bytes) else archive.getbuffer())
    with zipfile.ZipFile(folder / _MODEL) as file:
        has_lambdas = bool(_BYTECODE.search(file.read("config.json")))
    code = {"custom_objects": custom} if custom or has_lambdas else {}
    return {"keras": package, **({"python": _PYTHON} if has_lambdas else {})}, code


def _read_model(folder: Path, package: str, code: Mapping[str, Any]) -> keras.Model:

    library = importlib.import_module(package)
    with library.utils.custom_object_scope(code.get("custom_objects", {})):
        return library.models.load_model(
            str(folder / _MODEL), safe_mode="custom_objects" not in code
        )


class _Writer(MLWriter):
    def __init__(self, stage: KerasParams) -> None:
        super().__init__()
        self._stage = stage

    def _write_files(self, folder: Path) -> Metadata:
        stage, is_model = self._stage, hasattr(self._stage, "keras_model")
        values = {param.name: value for param, value in stage._paramMap.items()}
        if values.get("runnerOptions") is not None:
            values["runnerOptions"] = _without_secrets(values["runnerOptions"], is_model=is_model)
        of_model: Metadata = {}
        code: dict[str, object] = {}
        if is_model:
            model = cast("KerasModel", stage)
            values = {name: value for name, value in values.items() if name not in _ONLY_FOR_FIT}
            of_model, code = _write_model(model.keras_model, folder)
            history = {
                x: [np.asarray(each).tolist() for each in y] for x, y in model.history.items()
            }
            of_model.update(history=history, output=model._output)
        params, literals = _as_data(values)
        defaults = _as_data({param.name: x for param, x in stage._defaultParamMap.items()})
        if objects := {x: y for x, y in values.items() if x not in params and x not in literals}:
            code["params"] = objects
        data = pickling.by_value(code, f"A Param or the model of this {type(stage).__name__}")
        if code:
            (folder / _CODE).write_bytes(data)
        return {
            "class": _class_name(type(stage)),
            "timestamp": int(time.time() * 1000),
            "sparkVersion": self.sparkSession.version,
            "uid": stage.uid,
            "paramMap": params,
            "literalParamMap": literals,
            "defaultParamMap": defaults[0],
            "literalDefaultParamMap": defaults[1],
            "format": FORMAT_VERSION,
            "keywords": list(stage._keywords),
            "python": _PYTHON if unpacking.rebuild_code.__name__.encode() in data else None,
            "files": sorted(os.listdir(folder)),
            **of_model,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        with tempfile.TemporaryDirectory() as local:
            metadata = self._write_files(Path(local))
            folder = _folders.of(self.sparkSession, os.fspath(path))
            folder.write(Path(local), metadata, overwrite=self.shouldOverwrite)

    saveImpl = save


class _Reader(MLReader[_Stage]):
    def __init__(self, kind: type[_Stage]) -> None:
        super().__init__()
        self._kind = kind

    def _check(self, path: str, metadata: Metadata) -> None:
        if metadata["class"] != _class_name(self._kind):
            raise ConfigError(
                f"{path} holds a {metadata['class']}, not a {self._kind.__name__}. "
                "Load it with that class."
            )
        if metadata["format"] > FORMAT_VERSION:
            raise ConfigError(
                f"{path} has format {metadata['format']}, from a later release. "
                "Upgrade spark-tf-runner."
            )
        if metadata["python"] not in (None, _PYTHON):
            raise ConfigError(
                f"{path} holds functions or layers of your own as code for Python "
                f"{metadata['python']}, but this is Python {_PYTHON}. Load it with that version."
            )

    @staticmethod
    def _contents(folder: _folders.Folder, metadata: Metadata) -> dict[str, Any]:
        """Return the Params that are objects, and a model with its history and its `Output`."""
        if metadata["format"] == 1:
            folder.read_pieces("data", pickled := io.BytesIO())
            found: dict[str, Any] = pickle.loads(pickled.getbuffer())
        else:
            with tempfile.TemporaryDirectory() as name:
                local, found = Path(name), {x: metadata.get(x) for x in ("history", "output")}
                for each in filter(metadata["files"].__contains__, (_MODEL, _CODE)):
                    folder.read_file(each, metadata, local / each)
                if (local / _CODE).exists():
                    found.update(pickle.loads((local / _CODE).read_bytes()))
                if (local / _MODEL).exists():
                    package = "tf_keras" if metadata["keras"] == "tf_keras" else "keras"
                    found["model"] = _read_model(local, package, found)
        if "load_model" in found:
            found["model"] = found["load_model"]()
        return found

    def load(self, path: str | os.PathLike[str]) -> _Stage:
        folder = _folders.of(self.sparkSession, os.fspath(path))
        self._check(os.fspath(path), metadata := folder.metadata())
        stage = cast(KerasParams, self._kind())._resetUid(metadata["uid"])
        with environment(gpu_facts.memory_growth()):
            found = self._contents(folder, metadata)
        if "model" in found:
            model = cast("KerasModel", stage)
            model.keras_model, model.history = found["model"], found["history"]
            model._output = found["output"] and Output(*found["output"])
        literals, default_literals = (
            {name: ast.literal_eval(text) for name, text in metadata.get(key, {}).items()}
            for key in ("literalParamMap", "literalDefaultParamMap")
        )
        stage._define_keywords(dict.fromkeys(metadata["keywords"], REQUIRED))
        stage._setDefault(**metadata["defaultParamMap"], **default_literals)
        params = {**metadata["paramMap"], **literals, **found.get("params", {})}
        return cast(_Stage, stage.setParams(**params))


class Savable(MLWritable, MLReadable[Any]):
    """Loading a stage that has a `code.pickle` runs that code. Load only those that you trust."""

    def write(self) -> MLWriter:
        return _Writer(cast(KerasParams, self))

    @classmethod
    def read(cls: type[_Stage]) -> MLReader[_Stage]:
        return _Reader(cls)
