"""What a state keeps of the rows that it was trained on.

Arrays, shards and most datasets can be described without being read. Where Python code makes the
rows, a `BatchLog` sums up the batches instead, and is compared when they are read again.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from spark_tf_runner._input.batching import batches, file_hashes, hashing
from spark_tf_runner._input.feeding.feeds import Feed, RowsFeed
from spark_tf_runner._input.pipelines import dataset_sources, map_functions, origins, replay
from spark_tf_runner._input.pipelines.dataset_sources import kind
from spark_tf_runner._input.rows import ShardPasses, shard_reads
from spark_tf_runner._keras import variables
from spark_tf_runner._keras.adapter import Input
from spark_tf_runner._keras.checkpoint.identity import facts, references, row_sums
from spark_tf_runner._keras.checkpoint.identity.facts import Fact
from spark_tf_runner._partition.program import Step
from spark_tf_runner._peers.group import PeerGroup

# These stages and settings decide how fast the elements come, and not what they are.
_OF_SPEED = {"DatasetV1Adapter", "OptionsDataset", "PrefetchDataset", "AssertCardinalityDataset"}
_NOT_COMPARED = {"_filename", "_filenames", "_name", "_num_parallel_calls", "_path"}
_WITHOUT_INPUT = {"RandomDataset", "RangeDataset", "TensorDataset", "TensorSliceDataset"}
_MOST_REMOTE_FILES = 64  # Asking for a remote file's size takes a request.


@dataclass
class Described:
    """One input, as this rank has it.

    Attributes:
        sure: If one of these facts differs, the program or its data has been changed.
        unsure: These may also differ when it has not.
        hides_rows: Whether only its batches can show what its rows are.
        varies: Whether it gives other batches each time, by draws that cannot be repeated.
        varies_in_order: Whether even the order of its rows does.
    """

    sure: list[Fact] = field(default_factory=list)
    unsure: list[Fact] = field(default_factory=list)
    hides_rows: bool = False
    varies: bool = False
    varies_in_order: bool = False


def of_input(given: Input, feed: Feed, peers: PeerGroup, name: str, what: str) -> Described:
    """All ranks of the feed must call it. `name` is how a message speaks of the input."""
    found, is_mine = Described(), feed.follows_ranks or peers.rank == 0
    if isinstance(feed, RowsFeed):
        found.sure.append(facts.setting(f"the batch size of {name}", feed.rows.batch_size))
        if feed.arrays is None:
            _add_shard(found, feed.rows.orders, peers, what)  # type: ignore[arg-type]
        elif is_mine:
            count = facts.setting(f"the number of rows of {name}", batches.count(feed.arrays))
            found.sure += [count, Fact(f"the content of {name}", hashing.digest([feed.arrays]))]
        if feed.arrays is None or given.shuffle:
            order = zlib.crc32(repr(feed.rows.orders.state()).encode())
            found.sure.append(Fact(f"the seed that shuffles {name}", order))
        return found
    if is_mine:
        found = of_stream(given.x, name)
    flags = peers.all_gather((found.hides_rows, found.varies, found.varies_in_order), what)
    found.hides_rows, found.varies, found.varies_in_order = map(any, zip(*flags, strict=True))
    if found.hides_rows and found.varies and shard_reads.has_shards:
        for key, sums in row_sums.of_data(None, peers, what).items():
            found.unsure.append(Fact(key.partition(" ")[2], repr(sums)))
    return found


def _add_shard(found: Described, passes: ShardPasses, peers: PeerGroup, what: str) -> None:
    said = peers.all_gather(row_sums.of_shard(passes), what)
    count, _, rows, order = (sum(each) % (1 << 64) for each in zip(*said, strict=True))
    name = f"the DataFrame {passes.name}"
    found.sure.append(facts.setting(f"the number of rows of {name}", count))
    found.sure.append(Fact(f"the content of {name}", rows))
    options = [references.root(f"to_tf's {key}", x) for key, x in passes.options.items()]
    found.sure += facts.of_places(facts.within_reach(options))
    found.unsure.append(Fact(f"the order of the rows of {name}", order))


def of_stream(stream: object, name: str) -> Described:
    """Describe a dataset, a `PyDataset` or a generator."""
    stream = getattr(stream, origins.SOURCE_ATTRIBUTE, stream)
    if isinstance(stream, tf.data.Dataset):
        division = origins.division_of(stream)
        with contextlib.suppress(Exception):  # With an unknown stage, its batches are compared.
            return _of_dataset(stream if division is None else division.whole, name)
    found = Described(hides_rows=True)
    # Its threads take their turns at the random generators in any order.
    if getattr(stream, "workers", 1) > 1:
        found.varies = True
        _add_python(found, [references.root(name, stream)], name)
    return found


def _add_python(found: Described, roots: Sequence[references.Place], name: str) -> None:
    places = facts.within_reach(roots)
    found.unsure += facts.of_places(places)
    for place in places:
        if isinstance(place.value, list) and set(map(type, place.value)) == {str}:
            of_files = Described()
            _add_files(of_files, list(map(os.fsencode, place.value)), name)
            found.unsure += of_files.sure + of_files.unsure


def _add_files(found: Described, texts: list[bytes], name: str) -> bool:
    """False if the texts are no names of files. A file counts the same in any folder."""
    if texts and b"://" in texts[0][:10] and not texts[0].startswith((b"file:", b"http")):
        with contextlib.suppress(tf.errors.OpError):
            asked = map(tf.io.gfile.stat, texts[:: -(-len(texts) // _MOST_REMOTE_FILES)])
            times = repr([texts, [(each.length, each.mtime_nsec) for each in asked]])
            found.unsure.append(Fact(f"a file of {name}", zlib.crc32(times.encode())))
            return True
    if (contents := file_hashes.read(texts)) is None:
        return False
    stats = [os.stat(x) for each in texts if os.path.isfile(x := each.removeprefix(b"file://"))]
    found.sure.append(facts.setting(f"the number of files of {name}", len(texts)))
    found.sure.append(Fact(f"the content of a file of {name}", hashing.digest([contents])))
    if not file_hashes.reads_whole([each.st_size for each in stats]):
        sizes = np.array([(each.st_size, each.st_mtime_ns) for each in stats])
        found.unsure.append(Fact(f"the size or time of a file of {name}", hashing.digest([sizes])))
    return True


def _of_function(function: tf.types.experimental.ConcreteFunction, step: Step) -> int:
    """The checksums do not cover the functions of datasets that this one makes."""
    has_datasets = any("Dataset" in each for each in map_functions.op_types(function))
    inner = map_functions.of_ops(function) if has_datasets else 0
    held = [variables.digest(function.variables), map_functions.of_tables(function)]
    return zlib.crc32(repr([step.checksums, step.given_seeds, held, inner]).encode())


def _of_settings(stage: tf.data.Dataset) -> Iterator[tuple[str, object]]:
    for key, value in vars(stage).items():
        parts = tf.nest.flatten(value) if key.startswith("_padd") else [value]
        is_data = all(
            isinstance(x, tf.Tensor) and x.dtype not in (tf.variant, tf.resource) for x in parts
        )
        is_compared = key not in _NOT_COMPARED and not key.startswith(("_self_", "_spark_tf"))
        if is_compared and parts and (is_data or type(value) in (int, float)):
            yield key.lstrip("_"), [np.asarray(x).tolist() for x in parts]


def _of_dataset(dataset: tf.data.Dataset, name: str) -> Described:
    found, stages = Described(), list(dataset_sources.stages_of(dataset))
    has_files, reads_files, in_python = False, False, []
    for stage in (each for each in reversed(stages) if kind(each) not in _OF_SPEED):
        words = f"{name}'s {kind(stage).removeprefix('Parallel').removesuffix('Dataset')} stage"
        found.sure.append(Fact(words, words.removeprefix(name)))
        for key, value in _of_settings(stage):
            found.sure.append(Fact(f"the {key} of {words}", zlib.crc32(repr(value).encode())))
        arrays = dataset_sources.arrays_of(stage)
        for array in arrays or getattr(stage, "_tensors", []):
            is_text = isinstance(array, np.ndarray) and array.dtype.hasobject
            if is_text and _add_files(found, array.ravel().tolist(), name):
                has_files = True
            elif getattr(array, "dtype", None) not in (tf.variant, tf.resource):
                found.sure.append(Fact(f"the content of {name}", hashing.digest([array])))
        is_known = arrays or kind(stage) in _WITHOUT_INPUT or dataset_sources.parents_of(stage)
        found.hides_rows |= not is_known
        for wrapper in stage._functions():
            function, is_parallel = wrapper.function, kind(stage).startswith("Parallel")
            ops, draws = map_functions.op_types(function), map_functions.traits(function).draws
            step = Step(function)
            found.sure.append(Fact(f"the function of {words}", _of_function(function, step)))
            in_python += [references.root(words, wrapper._func)] * bool(ops & map_functions.PYTHON)
            reads_files |= any("File" in x or x.endswith(("Dataset", "DatasetV2")) for x in ops)
            is_seeded = any(map(any, step.given_seeds)) if draws else True
            found.varies |= not is_seeded or (
                is_parallel and bool(draws or ops & map_functions.PYTHON)
            )
            found.varies_in_order |= not is_seeded and kind(stage) not in dataset_sources.MAPS
        found.varies_in_order |= str(getattr(stage, "_deterministic", "")) == "false"
    found.varies_in_order |= (
        not replay.is_seeded(dataset) or dataset.options().deterministic is False
    )
    found.varies |= found.varies_in_order
    found.hides_rows |= bool(in_python) or (reads_files and not has_files)
    if found.hides_rows:  # The stages that read a shard depend on the number of ranks.
        found.sure, found.unsure = [], (found.sure + found.unsure) * found.varies
        if found.varies:
            _add_python(found, in_python, name)
    return found
