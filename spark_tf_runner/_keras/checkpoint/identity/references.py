"""Going through all that the user's objects and functions refer to."""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from spark_tf_runner._keras.checkpoint.identity import bytecode

_Value = TypeVar("_Value")
_DEPTH, _MOST_ITEMS = 10, 1000
_LIBRARIES = {
    *sys.stdlib_module_names,
    *("keras", "tf_keras", "tensorflow", "numpy", "pandas", "pyarrow", "pyspark", "scipy"),
    *("sklearn", "matplotlib", "PIL", "cv2", "cloudpickle", "spark_tf_runner"),
    *("mlflow", "optuna", "tensorboard", "tqdm", "rich", "wandb", "comet_ml", "neptune"),
    *("pytest", "_pytest", "IPython", "absl", "loguru", "psutil", "seaborn", "plotly", "yaml"),
    *("requests", "boto3", "google", "azure", "databricks", "py4j", "fsspec", "h5py"),
} - {"__main__", "builtins"}
# Objects of these libraries' classes are looked into, as they hold what the user gave them.
_HOLDERS = ("keras", "tf_keras")
_OF_FROM_GENERATOR = "_GeneratorState"  # It holds the function that a dataset was given.
_OTHER_HOLDERS = ("Namespace", "SimpleNamespace", _OF_FROM_GENERATOR)
# These attributes lead back to the same objects by ways that differ between processes.
_HIDDEN = ("_tracker", "_inbound_nodes", "_outbound_nodes", "_self_", "_spark_tf_runner")
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
MISSING = object()  # The value of a variable that has not been given one yet.


class Place(NamedTuple):
    """Something that holds a value, such as an attribute, an item, or a variable of a closure.

    Attributes:
        path: The names that lead to it, joined by dots.
        alias: The same, with code in the place of the names that an edit may change.
        put: Gives it another value, if it can have one.
        key: What all the ways to one variable have in common.
        member: Its name, if it is an attribute that only the user's own code would ask for.
    """

    path: str
    alias: str
    value: object
    put: Callable[[object], None] | None = None
    key: Hashable = None
    member: str = ""


def _package(thing: object) -> str:
    # A decorator's wrapper takes the module's name from the function that it wraps.
    is_function = isinstance(thing, types.FunctionType)
    module = thing.__globals__.get("__name__") if is_function else None  # type: ignore[attr-defined]
    name = thing.__name__ if isinstance(thing, types.ModuleType) else module
    return str(name or getattr(thing, "__module__", "")).partition(".")[0]


def is_users(kind: object) -> bool:
    """Whether a class, a function or a module comes from outside the well-known libraries."""
    return _package(kind) not in _LIBRARIES and _package(kind) != "builtins"


def is_variable(thing: object) -> bool:
    is_keras = _package(type(thing)) == "keras" and type(thing).__name__.endswith("Variable")
    return is_keras or isinstance(thing, tf.Variable)


def _parts(pairs: Iterable[tuple[object, object]]) -> Iterator[Place]:
    return (Place(str(name), str(name), value) for name, value in pairs)


def _entry(name: object, alias: object, holder: dict[_Value, object], key: _Value) -> Place:
    put = functools.partial(operator.setitem, holder, key)
    return Place(str(name), str(alias), holder.get(key, MISSING), put, (id(holder), key))


def _of_function(function: types.FunctionType) -> Iterator[Place]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    code = bytecode.read(function.__code__) if is_users(function) else None
    for number, name in enumerate(code.outside if code else cells):
        alias = f"{code.digest} {number}" if code else name
        if name in cells:
            value = MISSING
            with contextlib.suppress(ValueError):
                value = cells[name].cell_contents
            put = functools.partial(setattr, cells[name], "cell_contents")
            place = Place(name, alias, value, put, id(cells[name]))
        elif name not in function.__globals__ and hasattr(builtins, name):
            place = Place(name, alias, getattr(builtins, name))
        else:
            place = _entry(name, alias, function.__globals__, name)
        yield place
        if code and isinstance(module := place.value, types.ModuleType) and is_users(module):
            for each in sorted(code.words & vars(module).keys()):
                yield _entry(f"{name}:{each}", f"{alias}:{each}", vars(module), each)
    yield from _parts(enumerate(function.__defaults__ or ()))
    yield from _parts((function.__kwdefaults__ or {}).items())


def _library_base(kind: type) -> type:
    return next(each for each in kind.__mro__ if not is_users(each))


def _of_object(thing: object) -> Iterator[Place]:
    kind, attributes = type(thing), getattr(thing, "__dict__", {})
    is_keras = _package(_library_base(kind)) in _HOLDERS
    if is_keras or kind.__name__ in _OTHER_HOLDERS or any(map(is_users, kind.__mro__)):
        is_read_by_others = is_keras or kind.__name__ == _OF_FROM_GENERATOR
        for name in [each for each in attributes if not each.startswith(_HIDDEN)]:
            place = _entry(name, name, attributes, name)
            yield place._replace(member="" if is_read_by_others else name)
        for name in getattr(kind, "__slots__", ()):
            put = functools.partial(setattr, thing, name)
            yield Place(name, name, getattr(thing, name, MISSING), put, (id(thing), name), name)
        yield from _of_class(kind)


def _of_class(kind: type) -> Iterator[Place]:
    """What `__init__` does shows in the attributes that it has set."""
    taken, base = set(), _library_base(kind)
    for each in filter(is_users, kind.__mro__):
        for name, value in list(vars(each).items()):
            is_code = callable(value) or isinstance(value, property | classmethod)
            is_slot = isinstance(value, types.MemberDescriptorType)
            if name in ("__init__", "_abc_impl") or is_slot or (name[:2] == "__" and not is_code):
                continue
            # An instance, or a subclass, may have an attribute of the same name.
            is_apart = name in taken or isinstance(value, int | float | str | list | dict | None)
            part = f"{name} of {len(each.__mro__)}" if is_apart else name
            put, is_known = functools.partial(setattr, each, name), hasattr(base, name)
            member = "" if is_known or name.startswith("__") else name
            yield Place(part, part, value, put, (id(each), name), member)
            taken.add(name)


def _of(thing: object) -> Iterator[Place]:
    """What it refers to, each with a name that is the same in the next process."""
    if isinstance(thing, types.FunctionType):
        yield from _of_function(thing)
    elif isinstance(thing, types.MethodType):
        yield from _parts((("self", thing.__self__), ("function", thing.__func__)))
    elif isinstance(thing, staticmethod | classmethod):
        yield from _parts([("function", thing.__func__)])
    elif isinstance(thing, property):
        yield from _parts([("get", thing.fget), ("set", thing.fset)])
    elif isinstance(thing, functools.partial):
        given = (*enumerate(thing.args), *thing.keywords.items())
        yield from _parts((("function", thing.func), *given))
    elif isinstance(thing, tf.types.experimental.PolymorphicFunction):
        yield from _parts([("function", thing.python_function)])
    elif isinstance(thing, tf.random.Generator):
        yield from _parts([("state", thing.state)])
    elif isinstance(thing, dict):
        keys = list(thing) if len(thing) <= _MOST_ITEMS else ()
        yield from (_entry(x, x, thing, x) for x in keys if isinstance(x, str | int))
    elif isinstance(thing, list | tuple):
        yield from _parts(enumerate(thing) if len(thing) <= _MOST_ITEMS else ())
    elif isinstance(thing, type):
        yield from _of_class(thing)
    elif not isinstance(thing, types.ModuleType):
        yield from _of_object(thing)


def root(name: str, thing: object, alias: str = "") -> Place:
    return Place(name, alias or name, thing)


def walk(
    roots: Iterable[Place], enters: Callable[[Place], bool] = lambda place: True
) -> Iterator[Place]:
    """All the places within reach, nearest first. Each object is entered by its shortest way."""
    entered: dict[int, object] = {}
    waiting = collections.deque((each, 0) for each in roots)
    while waiting:
        place, depth = waiting.popleft()
        yield place
        thing = place.value
        is_leaf = isinstance(thing, (str, int, float, type(None), np.ndarray, *GENERATORS))
        if is_leaf or id(thing) in entered or depth == _DEPTH or is_variable(thing):
            continue
        with contextlib.suppress(Exception):  # The user's objects may do anything when asked.
            if enters(place):
                entered[id(thing)] = thing
                for each in _of(thing):
                    path, alias = f"{place.path}.{each.path}", f"{place.alias}.{each.alias}"
                    waiting.append((each._replace(path=path, alias=alias), depth + 1))


def holding_state(places: Iterable[Place]) -> list[Place]:
    """The first place of each variable and random generator."""
    found: dict[int, Place] = {}
    for place in places:
        is_state = is_variable(place.value) or isinstance(place.value, GENERATORS)
        if is_state and not isinstance(place.value, random.SystemRandom):
            found.setdefault(id(place.value), place)
    return list(found.values())


def find(roots: Mapping[str, object]) -> dict[str, object]:
    """The variables and generators within reach of the roots, by the shortest way to each."""
    places = holding_state(walk(root(name, thing) for name, thing in roots.items()))
    return {each.path: each.value for each in places}


def as_before(places: Iterable[Place], paths: Mapping[str, str]) -> list[Place]:
    """Give each place its path of an earlier run. `paths` has those by their aliases."""
    places, aliases = list(places), {path: alias for alias, path in paths.items()}
    present = {each.alias for each in places}

    def path_of(place: Place) -> str:
        is_anothers = aliases.get(place.path) in present
        return paths.get(place.alias, f"{place.path}, new" if is_anothers else place.path)

    return [each._replace(path=path_of(each)) for each in places]


def is_part_of_a_model(thing: object) -> bool:
    """Whether it is a layer, an optimizer or a metric."""
    kind = type(thing)
    return any(hasattr(kind, name) for name in ("variables", "apply_gradients"))


def code_in(places: Iterable[Place]) -> list[bytecode.Code]:
    """That of the user's own functions."""
    functions = (x.value for x in places if isinstance(x.value, types.FunctionType))
    return [bytecode.read(each.__code__) for each in functions if is_users(each)]
