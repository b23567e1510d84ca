"""Applying the rule for inputs to Python code, by reading its first batches on every rank."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from spark_tf_runner._input import seeds
from spark_tf_runner._input.batching import batches, file_hashes, hashing
from spark_tf_runner._input.counting import indexed_trials
from spark_tf_runner._input.counting.rule import Rule
from spark_tf_runner._input.rows import shard_reads

OTHER_BATCHES = "their first batches differ"
# Parts of data with few distinct rows can begin alike, so more batches are read of those.
_LEAST_BATCHES, _MOST_BATCHES, _ENOUGH_ROWS = 2, 16, 8

# A stream is compared only once: after rank 0 has read from it, it is ahead of the other copies.
_alike: weakref.WeakSet[object] = weakref.WeakSet()


def note_as_alike(stream: object) -> None:
    with contextlib.suppress(TypeError):  # Not every iterator can be remembered.
        _alike.add(stream)


def were_alike(stream: object, rule: Rule) -> bool:
    return all(rule.peers.all_gather(any(each is stream for each in _alike), rule.what))


def _leaves(batch: object) -> list[Any]:
    flat = batches.on_host(tf.nest.flatten(batch))
    return [np.asarray(x) if hasattr(x, "to_numpy") else x for x in flat if x is not None]


@dataclass(frozen=True)
class Beginning:
    """What the ranks have seen at the start of their streams.

    Attributes:
        stream: This rank's batches, from the first on.
        rows: The number of rows in rank 0's first batch.
        are_parts: Whether each rank's batches are its parts of a shard's batches.
        drew: Whether reading them drew from the global generators.
    """

    stream: Iterator[Any]
    are_alike: bool
    rows: int
    are_parts: bool
    drew: bool


def read_beginning(open_stream: Callable[[], Iterator[Any]], rule: Rule) -> Beginning:
    """All ranks must call it."""
    reads, state = shard_reads.batches, seeds.global_digest()
    stream: Iterator[Any] | None = None
    first: list[Any] = []
    distinct: set[int] = set()
    for count in range(1, _MOST_BATCHES + 1):
        with _compared_on_other_ranks(rule):
            stream = stream or open_stream()
            new = list(itertools.islice(stream, 1))
        leaves = _leaves(new)
        # A generator may fill the same arrays again for its next batch.
        first += tf.nest.map_structure(lambda x: x.copy() if isinstance(x, np.ndarray) else x, new)
        with contextlib.suppress(AttributeError, TypeError, ValueError):  # It may hold anything.
            distinct.update(hashing.of_rows(leaves).tolist())
        said = rule.peers.all_gather((hashing.digest(leaves), len(distinct)), rule.what)
        are_alike = len({digest for digest, _ in said}) == 1
        if not (are_alike and new) or (count >= _LEAST_BATCHES and said[0][1] >= _ENOUGH_ROWS):
            break
    assert stream is not None
    rows = max((len(x) for x in _leaves(first[:1]) if getattr(x, "ndim", 0)), default=0)
    is_part = shard_reads.batches != reads and abs(rows - shard_reads.first_part()) <= 1
    mine = (rows, is_part, seeds.global_digest() != state)
    sizes, parts, draws = zip(*rule.peers.all_gather(mine, rule.what), strict=True)
    return Beginning(_chained(first, stream), are_alike, sizes[0], all(parts), any(draws))


def _chained(first: list[Any], stream: Iterator[Any]) -> Iterator[Any]:
    """Keras takes only a generator. `yield from` would close the user's along with this one."""
    for batch in itertools.chain(first, stream):  # noqa: UP028
        yield batch


@contextlib.contextmanager
def _compared_on_other_ranks(rule: Rule) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if rule.peers.rank == 0 or rule.declared is not None or rule.shard_rows:
            raise
        cause = f"{type(error).__name__}: {str(error).strip():.300}"
        raise rule.refusal(f"reading rank {rule.peers.rank}'s raised {cause}") from error


def give_the_same_batches(dataset: indexed_trials.Indexed, rule: Rule) -> bool:
    """Whether the ranks' `PyDataset`s do so, apart from an order or noise of each one's own."""

    def agree(attributes: dict[str, bytes]) -> bool:
        state = rule.peers.broadcast(seeds.global_state(), rule.what)
        with _compared_on_other_ranks(rule), indexed_trials.on_trial(dataset, attributes) as trial:
            seeds.set_global_state(state)
            count = indexed_trials.count_of(trial)
            indexes = sorted({0, (count or 2) - 1}) if count != 0 else []
            mine = count, [hashing.digest(_leaves(trial[each])) for each in indexes]
        return rule.all_agree(mine)

    if agree({}):
        return True
    summary = {name: _in_any_order(value) for name, value in vars(dataset).items()}
    if not rule.all_agree(summary):
        return False
    # Only what is known to differ in its order alone may be taken from rank 0.
    orders = {
        x: y for x, y in indexed_trials.small_attributes(dataset).items() if summary[x] is not None
    }
    if agree(rule.peers.broadcast(orders, rule.what)):
        return True
    # Its batches cannot be compared if it draws by itself, or has an order that is too large.
    holds_rows = any(summary[x] is not None and _has_rows(y) for x, y in vars(dataset).items())
    mine = holds_rows and indexed_trials.may_vary(dataset)
    return all(rule.peers.all_gather(mine, rule.what))


def _has_rows(value: Any) -> bool:
    """Whether it holds rows or their files' names, rather than numbers that stand for them."""
    if isinstance(value, list | tuple):
        return bool(value) and not isinstance(value[0], int | np.integer)
    kind = getattr(getattr(value, "dtype", None), "kind", "")
    return len(getattr(value, "shape", ())) > 1 or kind in ("O", "U", "S")


def _in_any_order(value: object) -> object:
    """A summary of an attribute that shuffling does not change; None if it cannot be had."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | range) or hasattr(value, "__array__"):
        with contextlib.suppress(Exception):  # It may hold anything.
            if isinstance(value, list) and value and not np.isscalar(value[0]):
                return sum(map(_of_item, value))
            # Anything else that converts to an array may be a view of far more than fits in memory.
            if isinstance(value, list | tuple | range | np.ndarray) or hasattr(value, "to_numpy"):
                return _of_array(value)
    return None


def _of_item(item: object) -> int:
    """An item of a list may be a row or a batch. Another object raises TypeError."""
    leaves = _leaves(item)
    if not all(isinstance(each, np.ndarray) or np.isscalar(each) for each in leaves):
        raise TypeError
    texts = [each.encode() for each in leaves if isinstance(each, str)]
    files = file_hashes.read(texts)  # Each rank may have the files in a folder of its own.
    return hashing.digest([files, [x for x in leaves if files is None or not isinstance(x, str)]])


def _of_array(value: object) -> object:
    if isinstance(value, np.memmap):
        return value.shape
    array = np.asarray(value)
    if array.dtype.kind in "OU":
        texts = [each.encode() for each in array.ravel().tolist() if isinstance(each, str)]
        files = file_hashes.read(texts)
        return sum(map(hashing.of_bytes, texts)) if files is None else int(files.sum())
    return int(hashing.of_rows(array).sum())
