"""The run's seed, by which the ranks agree on whatever the program draws without one of its own.

TensorFlow's global seed is left alone. With it, every draw in a dataset's `map` would depend on the
rows before, and so could not be shared between the ranks.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import math
import os
import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._peers.group import PeerGroup

# A shuffle that has its seed from the run has this attribute. It counts the copies made of it.
FROM_THE_RUN = "_spark_tf_runner_copies"
_GENERATORS = {"random": registry.SEEDING_PYTHON, "numpy": registry.SEEDING_NUMPY}
_MOST_OPS = 1000  # TensorFlow keeps a kernel for each pair of seeds, so later draws get none.


class Holder(NamedTuple):
    """How to read some state as plain data, and how to put it back."""

    state: Callable[[], object]
    restore: Callable[[Any], None]


def holder_of(generator: Any) -> Holder:
    """For a random generator of Python's or NumPy's."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return Holder(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(generator, np.random.RandomState):
        return Holder(lambda: generator.get_state(legacy=False), generator.set_state)

    def get() -> object:  # An array of its 625 numbers is far quicker to store than a tuple.
        version, numbers, gauss = generator.getstate()
        return version, np.array(numbers, np.uint32), gauss

    return Holder(get, lambda x: generator.setstate((x[0], tuple(map(int, x[1])), x[2])))


def global_state() -> dict[str, Any]:
    """That of Python's and NumPy's global generators."""
    return {"random": random.getstate(), "numpy": np.random.get_state()}


def set_global_state(state: dict[str, Any]) -> None:
    if "random" in state:
        random.setstate(state["random"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])


def global_digest() -> bytes:
    return hashlib.sha256(pickle.dumps(global_state())).digest()


@contextlib.contextmanager
def global_state_kept() -> Iterator[None]:
    state = global_state()
    try:
        yield
    finally:
        set_global_state(state)


class Seeds:
    """One worker's use of the run's seed. Without a seed, nothing here has an effect."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed
        self._seeded_by_the_user: set[str] = set()
        self._drawn = Counter[tuple[object, ...]]()
        self._owner: int | None = None  # The rank, while it works alone.

    def derived(self, *purpose: object) -> int:
        """A number below 2**31 that follows from the seed and the purpose."""
        text = repr((self.seed, self._owner, *purpose))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big") >> 1

    def next(self, purpose: str) -> int:
        self._drawn[self._owner, purpose] += 1
        return self.derived(purpose, self._drawn[self._owner, purpose])

    def holder(self) -> Holder:
        """For how many seeds have been given out."""
        return Holder(lambda: dict(self._drawn), lambda counts: dict.update(self._drawn, counts))

    def repeat_entropy(self, patches: Patches, seed: int, rank: int) -> None:
        """Have what would ask the system for randomness get the same again in a resumed run.

        Each rank still gets numbers of its own, and so does each process that a rank forks.
        """
        pid = os.getpid()
        if registry.GLOBAL_SEED.get()() is None:
            tf.random.set_seed(None)  # This drops the kernels of an earlier run in this process.

        def generator(kind: str) -> random.Random:
            self._drawn[kind,] += 1
            return random.Random(repr((seed, rank, kind, self._drawn[kind,])))

        def bits(original: Callable[[int], int], count: int) -> int:
            # Each module has a count of its own, as libraries make some only on several ranks.
            asker = str(sys._getframe(2).f_globals.get("__name__"))
            return generator(asker).getrandbits(count) if os.getpid() == pid else original(count)

        def integers(_: object, shape: Sequence[int], dtype: tf.DType = tf.int64) -> tf.Tensor:
            own = generator("generators")
            numbers = [own.getrandbits(31) for _ in range(math.prod(shape))]
            return tf.reshape(tf.cast(numbers, dtype), shape)

        def of_op(original: Callable[[object], tuple[object, object]], op_seed: object) -> object:
            seeds = original(op_seed)
            if seeds[0] is None and tf.executing_eagerly() and self._drawn["ops",] < _MOST_OPS:
                own = generator("ops")
                return own.getrandbits(30), own.getrandbits(30)
            return seeds

        patches.wrap(registry.NUMPY_ENTROPY, bits)
        patches.wrap(registry.GENERATOR_ENTROPY, integers)
        patches.wrap(registry.SEEDS_OF_AN_OP, of_op)

    def _fresh_state(self, seed: int) -> dict[str, Any]:
        """A state for each global generator that the user has not seeded."""
        states = {
            "random": random.Random(seed).getstate(),
            "numpy": np.random.RandomState(seed).get_state(),
        }
        return {name: x for name, x in states.items() if name not in self._seeded_by_the_user}

    def install(self, patches: Patches, *, with_shuffles: bool) -> None:
        def note(name: str) -> Callable[..., object]:
            def seeding(original: Callable[..., object], *args: object, **kwargs: object) -> object:
                self._seeded_by_the_user.add(name)
                return original(*args, **kwargs)

            return seeding

        if self.seed is not None:
            patches.enter_context(global_state_kept())
            set_global_state(self._fresh_state(self.seed))
            for name, entry in _GENERATORS.items():
                patches.wrap(entry, note(name))
            if with_shuffles:
                patches.wrap(registry.SHUFFLE, self._shuffle)

    def _shuffle(
        self, original: Callable[..., tf.data.Dataset], *args: object, **kwargs: object
    ) -> tf.data.Dataset:
        """Inside a function, a seed would give each of its calls the same order."""
        given = inspect.signature(original).bind(*args, **kwargs)
        is_seeded = (
            given.arguments.get("seed") is not None or registry.GLOBAL_SEED.get()() is not None
        )
        if is_seeded or not tf.executing_eagerly():
            return original(*args, **kwargs)
        given.arguments["seed"] = self.next("shuffle")
        shuffled = original(*given.args, **given.kwargs)
        setattr(shuffled, FROM_THE_RUN, 0)
        return shuffled

    @contextlib.contextmanager
    def of_one_rank(self, rank: int) -> Iterator[None]:
        """Inside, this rank draws other numbers than the others, and afterwards theirs again."""
        if self.seed is None or self._owner is not None:
            yield
            return
        self._owner, before = rank, global_state()
        set_global_state(own := self._fresh_state(self.next("alone")))
        try:
            yield
        finally:
            self._owner = None
            set_global_state({name: before[name] for name in own})


@contextlib.contextmanager
def together_again(peers: PeerGroup, what: str) -> Iterator[None]:
    """Surround a call in which the ranks may draw unequally often, as when one reads an input.

    If their global generators were equal before, all then go on from rank 0's.
    """
    were_equal = peers.size > 1 and len(set(peers.all_gather(global_digest(), what))) == 1
    yield
    if were_equal:
        set_global_state(peers.broadcast(global_state(), what))
