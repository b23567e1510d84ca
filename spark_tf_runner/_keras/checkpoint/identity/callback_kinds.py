"""Telling the callbacks that can change the training from those that only watch it."""

from __future__ import annotations

import collections
import re
import types
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import ModuleType

import numpy as np

from spark_tf_runner._keras.checkpoint.identity import bytecode, facts, references
from spark_tf_runner._keras.checkpoint.identity.references import Place
from spark_tf_runner._keras.keras_types import Callback
from spark_tf_runner._keras.results.model_equality import is_stock

_WATCHING = frozenset(
    """BackupAndRestore BaseLogger CSVLogger Callback History LambdaCallback ModelCheckpoint
    MonitorCallback ProgbarLogger RemoteMonitor TensorBoard TerminateOnNaN""".split()  # noqa: SIM905
)
# The path of a hook, such as `on_epoch_end`, or of the function behind one.
_OF_A_HOOK = re.compile(r"\._?on_\w+( of \d+)?(\.function|\.__call__)*$")
_STORES = {"STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SLICE", "STORE_SUBSCR"}


class Known:
    """One callback, as it is before `on_train_begin`.

    Attributes:
        key: Its class, and which of that class it is.
        alias: The same by its code, which stays when it is renamed or others are added.
        has_users_code: Whether it is more than one of Keras's own.
        words, assigned: Those of all the code within its reach; see `bytecode.Code`.
        sees_logs: Whether it uses the logs: by Keras's name for them, or by their place in a hook.
        acts: Whether it may change the training.
    """

    def __init__(self, callback: Callback, counts: collections.Counter[str]) -> None:
        self.callback, name = callback, type(callback).__name__
        self.places = facts.within_reach([references.root(name, callback)])
        code = references.code_in(self.places)
        own = [each.__name__ for each in type(callback).__mro__ if is_stock(each)]
        digest = str(zlib.crc32(repr([own[:1], *(each.digest for each in code)]).encode()))
        self.key, self.alias = (name, counts[name]), f"{digest} {counts[digest]}"
        counts.update((name, digest))
        self.has_users_code = bool(code)
        self.words = {word for each in code for word in each.words}
        self.assigned = {word for each in code for word in each.assigned}
        hooks = references.code_in(x for x in self.places if _OF_A_HOOK.search(x.path))
        self.sees_logs = "logs" in self.words or any(each.uses_last_parameter for each in hooks)
        self._stores = {x for each in code for x in each.operations} & _STORES
        # The file of the best model is usually loaded again after the fit.
        chooses = bool(getattr(callback, "save_best_only", False))
        changes = self.assigned or any(each.members & bytecode.CHANGING for each in code)
        draws = any(isinstance(each.value, references.GENERATORS) for each in self.places)
        is_other = not _WATCHING.issuperset(own)
        self.acts = bool(chooses or changes or draws or is_other or "setattr" in self.words)

    def may_write_to(self, shared: set[Hashable], *, logs_are_read: bool) -> bool:
        fills = bool(self._stores & {"STORE_SLICE", "STORE_SUBSCR"})
        if logs_are_read and self.sees_logs and (fills or self.words & {"setdefault", "update"}):
            return True
        writes = bool(self._stores or self.words & bytecode.FILLING)
        rebinds = bool(self._stores & {"STORE_DEREF", "STORE_GLOBAL"})
        return writes and not shared.isdisjoint(
            _changeable(self.places, with_arrays=fills, with_variables=rebinds)
        )


def _changeable(
    places: Iterable[Place], *, with_arrays: bool = True, with_variables: bool = True
) -> Iterator[Hashable]:
    for place in places:
        value = place.value
        is_object = references.is_users(type(value)) and not references.is_part_of_a_model(value)
        is_array = with_arrays and isinstance(value, np.ndarray)
        if is_object or is_array or isinstance(value, list | dict | set | collections.deque):
            yield id(value)
        elif with_variables and place.key and isinstance(value, int | float | str | None):
            yield place.key


def sort(callbacks: Sequence[Callback], keras: ModuleType, inputs: Sequence[object]) -> list[Known]:
    """A callback also acts if it may write to what one that acts, or an input, reads."""
    counts = collections.Counter[str]()
    known = [Known(x, counts) for x in callbacks if type(x) is not keras.callbacks.History]
    if not any(each.has_users_code and not each.acts for each in known):
        return known
    frames = [x.gi_frame for x in inputs if isinstance(x, types.GeneratorType) and x.gi_frame]
    read = [*inputs, *(dict(frame.f_locals) for frame in frames)]
    read += [[x.f_globals.get(name) for name in x.f_code.co_names] for x in frames]
    shared = set(_changeable(facts.within_reach([references.root("inputs", read)])))
    for _ in known:
        acting = [each for each in known if each.acts]
        shared.update(*(_changeable(each.places) for each in acting))
        reads = any(x.sees_logs or hasattr(x.callback, "monitor") for x in acting)
        for each in known:
            each.acts = each.acts or each.may_write_to(shared, logs_are_read=reads)
    return known
