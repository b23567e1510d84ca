"""Having each rank of a custom loop prepare only its own rows of a distributed dataset.

TensorFlow runs the whole pipeline on every rank, and then drops the other ranks' rows. Here it
divides the batches before their maps, as `fit` does. The result is still a plain dataset, so a
loop may read it inside a `tf.function`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import tensorflow as tf

from spark_tf_runner._input.pipelines import moved_maps, pipeline_cut
from spark_tf_runner._input.pipelines.pipeline_cut import Cut


def own_pieces(
    dataset: tf.data.Dataset,
    distribute: Callable[[tf.data.Dataset], tf.distribute.DistributedDataset],
) -> tf.data.Dataset | None:
    """The pieces that `distribute` would give this rank's replicas, or None if it must do so."""
    with contextlib.suppress(*pipeline_cut.UNKNOWN_LAYOUT):
        cut = pipeline_cut.find(dataset, same_arrays=True)  # Each rank reads its own arrays.
        if cut.above and cut.by_rows and not cut.cache and pipeline_cut.can_keep_orders(cut):
            recipes = pipeline_cut.without_maps(cut, keeps_orders=True)
            (divided,) = distribute(recipes)._cloned_datasets
            pieces = divided.map(tf.autograph.experimental.do_not_convert(_finisher(cut)))
            return pieces.prefetch(1) if cut.maps else pieces
    return None


def _finisher(cut: Cut) -> Callable[..., object]:
    structure = cut.above[-1].element_spec
    specs = tf.nest.flatten(structure)

    def without_rows() -> list[tf.Tensor]:
        return [tf.zeros([0, *(n or 0 for n in x.shape[1:])], x.dtype) for x in specs]

    def finish(*recipe: object) -> object:
        columns = tf.nest.flatten(recipe)
        first = columns[0]
        if cut.by_position:
            columns = [tf.gather(each, first) for each in cut.base._tensors]
        if cut.maps:  # A map may not be able to work on a piece without rows.
            given = columns
            columns = tf.compat.v1.cond(
                tf.shape(first)[0] > 0,
                lambda: moved_maps.applied(cut, cut.maps, given),
                without_rows,
                strict=True,
            )
        for column, spec in zip(columns, specs, strict=True):
            column.set_shape([first.shape[0], *spec.shape[1:]])
        return tf.nest.pack_sequence_as(structure, columns)

    return finish
