"""What callbacks change during `fit`: their attributes, and the closures and globals they use."""

from __future__ import annotations

import collections
import copy
import io
import os
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from spark_tf_runner._keras.checkpoint.identity import references
from spark_tf_runner._keras.checkpoint.identity.callback_kinds import Known
from spark_tf_runner._keras.checkpoint.identity.references import Place
from spark_tf_runner._keras.files import csv_logs
from spark_tf_runner._keras.keras_types import Callback
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._storage import snapshot

_Key: TypeAlias = "tuple[str, int, str]"  # A callback's class, which of those it is, and a path.
_CSV_SIZE = "size"
_SET_BY_KERAS = ("_model", "model", "params", "validation_data")


class RankCallbacks(NamedTuple):
    """What is kept for one rank, as a plain tuple. A value that rank 0 has too is kept once."""

    own: dict[_Key, Any]
    as_rank_0: list[_Key]
    not_storable: list[str]


class _Checksum(pickle.Pickler):
    """Pickle goes through large containers quickly, and hands arrays over without a copy."""

    def __init__(self) -> None:
        self.total = 0
        super().__init__(self, 5, buffer_callback=lambda buffer: self.write(buffer.raw()))

    def write(self, data: Any) -> None:
        self.total = zlib.crc32(data, self.total)

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, np.memmap):  # It may not fit in memory.
            raise TypeError
        is_plain = isinstance(obj, np.ndarray | np.generic | np.dtype | collections.deque | type)
        if not (is_plain or str(getattr(obj, "__module__", "")).startswith("numpy")):
            raise TypeError
        return NotImplemented


def checksum_of(value: object) -> int | None:
    """None for a value that holds objects of other kinds than plain data."""
    summer = _Checksum()
    summer.fast = True  # Or the bytes would depend on which equal values are one object.
    try:
        summer.dump(value)
    except (TypeError, ValueError, RecursionError, pickle.PicklingError):
        return None
    return summer.total


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, dict) else value


def _enters(place: Place) -> bool:
    """A model's parts and an input keep their own state."""
    if isinstance(value := place.value, list | tuple | dict):
        return checksum_of(_plain(value)) is None
    is_input = hasattr(type(value), "__getitem__")
    is_keras = place.path[1:] in _SET_BY_KERAS
    return not (is_input or is_keras or references.is_part_of_a_model(value))


def _length(value: object) -> int | None:
    """It shows most changes of a container that cannot be stored. A dict's items show their own."""
    is_sized = isinstance(value, list | set | collections.deque) or hasattr(type(value), "iloc")
    return len(cast(Sized, value)) if is_sized else None


class CallbackState:
    """Create it before `on_train_begin`.

    Only what changes from then on is kept. The rest is the function's to set, and may be meant to
    differ in the next attempt.

    Attributes:
        whereabouts: For each value of the last `read`, the alias of its `Place`, and whether that
            still holds the object that it held after `on_train_begin`.
        lost: What callbacks that act have changed and that `read` could not keep, in words.
    """

    def __init__(self, callbacks: Sequence[Known], keras: ModuleType) -> None:
        self._keras, self._known = keras, {each.key: each for each in callbacks}
        places = self._places()
        self._initial = {key: checksum_of(_plain(each.value)) for key, each in places.items()}
        self._have_changed: set[_Key] = set()  # One that changes back must still be kept.
        self._objects: dict[_Key, tuple[object, int | None]] = {}
        self._copies: dict[_Key, tuple[int, object]] = {}
        self.whereabouts: dict[_Key, tuple[str, bool]] = {}
        self.lost: list[str] = []

    def _csv_path(self, callback: Callback) -> str | None:
        """The file that it writes, if it is a `CSVLogger`. Only that file's size is kept."""
        is_csv = isinstance(callback, self._keras.callbacks.CSVLogger)
        filename = getattr(callback, "filename", None) if is_csv else None
        return None if filename is None else os.fsdecode(filename)

    def _places(self) -> dict[_Key, Place]:
        """The callback itself has the empty path."""
        found: dict[_Key, Place] = {}
        for key, known in self._known.items():
            if (path := self._csv_path(known.callback)) is not None:
                found[(*key, _CSV_SIZE)] = Place(_CSV_SIZE, "", csv_logs.size(path))
                continue
            for place in references.walk(
                [references.root("", known.callback, known.alias)], _enters
            ):
                if place.path[1:] not in _SET_BY_KERAS:
                    found[(*key, place.path[1:])] = place
        return found

    def note_objects(self) -> None:
        """Call it after `on_train_begin`. What that has made, it will make again."""
        for key, place in self._places().items():
            self._objects[key] = (place.value, _length(place.value))
            if checksum_of(_plain(place.value)) not in (None, self._initial.get(key)):
                self._have_changed.add(key)

    def _is_lost(self, key: _Key, value: object) -> bool:
        """For a value that cannot be stored."""
        known = self._known[key[:2]]
        if not known.has_users_code:
            return False
        if known.acts and isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return True  # Nothing shows how far it has been read.
        before, length = self._objects.get(key, (None, None))
        return before is not value or length != _length(value)

    def read(self, peers: PeerGroup, what: str) -> tuple[object, ...]:
        """This rank's `RankCallbacks`, which share nothing with them. All ranks must call it."""
        changed, lost, places = {}, [], self._places()
        for key, place in places.items():
            checksum = checksum_of(value := _plain(place.value))
            if checksum != self._initial.get(key) or key[2] == _CSV_SIZE:
                self._have_changed.add(key)
            if checksum is not None and key not in self._have_changed:
                continue
            if checksum is not None and snapshot.is_storable(value):
                changed[key] = (checksum, value)
            elif self._is_lost(key, place.value):
                lost.append(key)
        first = peers.broadcast({key: checksum for key, (checksum, _) in changed.items()}, what)
        same = [key for key in changed if peers.rank and first.get(key) == changed[key][0]]
        self._copies = {
            key: known if known and known[0] == checksum else (checksum, copy.deepcopy(value))
            for key, (checksum, value) in changed.items()
            if key not in same
            for known in [self._copies.get(key)]
        }
        self.whereabouts = {
            key: (places[key].alias, self._objects.get(key, [None])[0] is places[key].value)
            for key in changed
        }
        self.lost = [f"it cannot keep {x[0]}.{x[2]}" for x in lost if self._known[x[:2]].acts]
        names = [f"{key[0]}.{key[2]}" for key in lost[:3]]
        return tuple(RankCallbacks({x: y for x, (_, y) in self._copies.items()}, same, names))

    def cut_csv_logs(self, kept: Mapping[_Key, Any]) -> None:
        """Call it before `on_train_begin`. A log may be some epochs ahead of the state."""
        for key, known in self._known.items():
            path, size = self._csv_path(known.callback), kept.get((*key, _CSV_SIZE))
            if path is not None and size is not None and csv_logs.size(path) is not None:
                csv_logs.cut(path, size)
                vars(known.callback)["append"] = True

    def write(self, kept: Mapping[_Key, Any], whereabouts: Mapping[_Key, tuple[str, bool]]) -> None:
        """A place is found by its code if that is as it was, and else by its names."""
        places, writes = self._places(), []
        by_alias = {place.alias: key for key, place in places.items() if place.alias}
        for key, value in kept.items():
            alias, is_first = whereabouts.get(key, ("", not isinstance(value, np.ndarray)))
            parent, _, name = key[2].rpartition(".")
            holder = by_alias.get(alias.rpartition(".")[0], (*key[:2], parent))
            if holder not in places:
                continue
            owner: Any = places[holder].value
            today = by_alias.get(alias, (*holder[:2], f"{holder[2]}.{name}".removeprefix(".")))
            if name == "best" and getattr(owner, "monitor_op", True) is None:
                owner._set_monitor_op()  # Or Keras would call it later, and reset what is restored.
            writes.append((places.get(today), owner, name, copy.deepcopy(value), is_first))
            self._have_changed.add(today)
        for each in writes:
            _put_back(*each)


def _put_back(place: Place | None, owner: object, name: str, value: object, in_place: bool) -> None:
    """What was changed in place is so again, as the user's function may hold the same object."""
    if place is not None:
        if not (in_place and fill(place.value, value)) and place.put is not None:
            place.put(value)
    elif isinstance(owner, dict):
        owner[name] = value
    elif hasattr(owner, "__dict__") and not isinstance(owner, type | FunctionType):
        vars(owner)[name] = value


def fill(current: object, value: object) -> bool:
    """Give a list, dict, set or array these contents. False if it is of another kind."""
    if isinstance(current, list) and isinstance(value, list):
        current[:] = value
    elif isinstance(current, collections.deque) and isinstance(value, collections.deque):
        current.clear()
        current.extend(value)
    elif isinstance(current, dict | set) and type(value) in type(current).__mro__:
        current.clear()
        current.update(cast(Any, value))
    elif isinstance(current, np.ndarray) and isinstance(value, np.ndarray):
        if (current.shape, current.dtype, current.flags.writeable) != (value.shape, value.dtype, 1):
            return False
        current[...] = value
    else:
        return False
    return True
