"""Sharing the maps that cannot be moved to a pipeline's end, such as those beneath a `filter`.

Rank 0 runs the whole pipeline. In the place of such a map, it sends blocks of elements to the ranks
in turn and gets the results back, in their order. A block for which that fails is mapped in place.
"""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Iterator, Sequence

import tensorflow as tf

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._input.batching import batches, hashing
from spark_tf_runner._input.pipelines import map_functions, pipeline_cut, restaging
from spark_tf_runner._input.pipelines.dataset_sources import kind
from spark_tf_runner._input.pipelines.pipeline_cut import function_of
from spark_tf_runner._input.pipelines.restaging import Stage, as_written
from spark_tf_runner._patches import registry
from spark_tf_runner._peers.group import PeerGroup

SENT_BYTES_A_SECOND = 300e6  # About how fast a rank pickles and sends a batch.
_BLOCK_ELEMENTS = 16
# A map without one of these ops is not worth the way to another rank and back.
_COSTLY = re.compile(
    "Decode|ReadFile|Resize|PyFunc|Regex|StringSplit|Unicode|FFT|Spectro|Conv|MatMul|Image|Adjust"
)


def _flat(element: object) -> list[tf.Tensor]:
    return list(registry.FLATTEN_ELEMENT.get()(element))


def _packed(stage: Stage, tensors: Sequence[tf.Tensor]) -> object:
    """An element of the stage, made of these tensors."""
    specs = tf.nest.flatten(stage.element_spec)
    shaped = [tf.ensure_shape(x, spec.shape) for x, spec in zip(tensors, specs, strict=True)]
    return tf.nest.pack_sequence_as(stage.element_spec, shaped)


def _parents(stage: Stage) -> list[Stage]:
    """Those on which the stage can be built again. A stage with state must stay as it is."""
    if kind(stage) == "ZipDataset":
        parents = list(stage._inputs())
    elif kind(stage) in restaging.KNOWN and kind(stage) != "CacheDataset":
        # A new cache would not hold what the user's does.
        parents = [stage._input_dataset]
    else:
        return []
    has_state = any(map_functions.traits(each.function).obstacle for each in stage._functions())
    return parents if all(map(pipeline_cut.is_dense, [stage, *parents])) and not has_state else []


def lendable(stage: Stage) -> Iterator[Stage]:
    """The costly maps at or beneath this stage that any rank can run."""
    parents = _parents(stage)
    if parents and pipeline_cut.is_map(stage):
        function = function_of(stage)
        # Python code can be compared only by its results, which draws would hide.
        is_opaque = map_functions.traits(function).draws and map_functions.calls_python(function)
        if any(map(_COSTLY.search, map_functions.op_types(function))) and not is_opaque:
            yield stage
    for each in parents:
        yield from lendable(each)


def _serialized(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """One string for each, so that elements of any shapes can form a block."""
    return tf.stack([tf.io.serialize_tensor(each) for each in tensors])


def _parsed(strings: tf.Tensor, stage: Stage) -> list[tf.Tensor]:
    specs = tf.nest.flatten(stage.element_spec)
    parts = [tf.io.parse_tensor(strings[at], spec.dtype) for at, spec in enumerate(specs)]
    return [tf.ensure_shape(x, spec.shape) for x, spec in zip(parts, specs, strict=True)]


class LentMap:
    """One such map. Every rank makes one, and can then be asked by rank 0 until `close`."""

    def __init__(self, stage: Stage, peers: PeerGroup, topic: str) -> None:
        self._stage, self._peers, self._topic = stage, peers, topic
        self._draws = map_functions.traits(function_of(stage)).draws
        self._lock, self._tried, self._left_out = threading.Lock(), {0}, {0}

        def on_each(block: tf.Tensor) -> tf.Tensor:
            with tf.device("CPU:0"):
                return tf.map_fn(lambda each: _serialized(self._mapped(each)), block)

        spec = tf.TensorSpec([None, None], tf.string)
        self._on_block = tf.function(on_each, autograph=False).get_concrete_function(spec)
        peers.requests.answer(topic, self._map_here)

    def close(self) -> None:
        self._peers.requests.forget(self._topic)

    def _mapped(self, strings: tf.Tensor) -> list[tf.Tensor]:
        return list(function_of(self._stage)(*_parsed(strings, self._stage._input_dataset)))

    def _map_here(self, block: Array) -> Array:
        mapped: Array = batches.on_host(self._on_block(tf.constant(block, tf.string)))
        return mapped

    def _lend(self, number: Array, block: Array) -> tuple[bool, Array]:
        """Whether another rank has mapped the block, and the block as it then is."""
        rank = int(number) % self._peers.size
        if rank not in self._left_out:
            with contextlib.suppress(Exception):  # Rank 0 will meet it again, if it is real.
                mapped = self._peers.requests.ask(rank, self._topic, block)
                with self._lock:
                    if rank in self._tried or self._is_worth_it(block, mapped):
                        self._tried.add(rank)
                        return True, mapped
            self._left_out.add(rank)
        return False, block

    def _is_worth_it(self, block: Array, theirs: Array) -> bool:
        """Whether a rank's first result is rank 0's, and takes longer to make than to send."""
        began = time.perf_counter()
        mine = self._map_here(block)
        seconds = time.perf_counter() - began
        is_same = self._draws or hashing.digest([mine]) == hashing.digest([theirs])
        return is_same and seconds > batches.size_in_bytes([block, theirs]) / SENT_BYTES_A_SECOND

    def on(self, dataset: Stage) -> Stage:
        """On rank 0: the dataset with this map applied."""
        stage, ranks = self._stage, self._peers.size

        def lend(number: tf.Tensor, block: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            is_done, strings = tf.numpy_function(self._lend, [number, block], [tf.bool, tf.string])
            strings = tf.ensure_shape(strings, [None, None])
            return tf.fill(tf.shape(strings)[:1], tf.reshape(is_done, [])), strings

        def finish(is_done: tf.Tensor, strings: tf.Tensor) -> object:
            parts = tf.cond(
                is_done,
                lambda: tuple(_parsed(strings, stage)),
                lambda: tuple(self._mapped(strings)),
            )
            return _packed(stage, tf.nest.flatten(parts))

        elements = dataset.map(as_written(lambda *element: _serialized(_flat(element))))
        blocks = elements.batch(_BLOCK_ELEMENTS).enumerate()
        # A whole round of blocks is on its way while rank 0 maps its own.
        lent = blocks.map(as_written(lend), 2 * ranks, deterministic=True).unbatch()
        mapped = restaging.map_like(stage, lent, finish)
        if (count := int(stage.cardinality())) != tf.data.UNKNOWN_CARDINALITY:
            mapped = mapped.apply(tf.data.experimental.assert_cardinality(count))
        options = tf.data.Options()
        # The threads that wait for other ranks must not be those that run the step.
        options.threading.private_threadpool_size = 4 * ranks
        return mapped.with_options(options)


def with_lent(stage: Stage, lent: dict[int, LentMap]) -> Stage:
    """On rank 0: the same pipeline, with these maps lent. They are keyed by their stages' ids."""
    parents = _parents(stage)
    rebuilt = [with_lent(each, lent) for each in parents]
    if id(stage) in lent:
        return lent[id(stage)].on(*rebuilt)
    if all(old is new for old, new in zip(parents, rebuilt, strict=True)):
        return stage
    if kind(stage) == "ZipDataset":
        return Stage.zip(tf.nest.pack_sequence_as(stage._datasets, rebuilt))
    return restaging.KNOWN[kind(stage)](stage, *rebuilt)
