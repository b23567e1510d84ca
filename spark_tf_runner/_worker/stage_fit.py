"""What the `fit` of a Spark ML stage runs on every worker.

It is outside `ml`, because that imports pyspark, which takes a worker more than a second.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from spark_tf_runner._data.shard import Shard
from spark_tf_runner.context import get_context
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import keras
    import numpy as np
    import tensorflow as tf
    from numpy.typing import NDArray


_EXAMPLE_ROWS = 64
_SHORT_NAMES = {"bce": "binarycrossentropy", "cce": "categoricalcrossentropy"}


# The forms of a column with several labels a row: a 0 or a 1 for each class, or classes' numbers.
FLAGS, NUMBERS = "flags", "numbers"


class Output(NamedTuple):
    """What a classifier's model gives for a row: how many numbers, and whether they are logits.

    `label_form` is `FLAGS` or `NUMBERS` if a row may have several labels.
    """

    width: int
    is_logits: bool
    label_form: str = ""


def _loss(model: keras.Model) -> Any:
    import tensorflow as tf

    return next(iter(tf.nest.flatten(model.loss)), None)


def _name_of_keras_loss(model: keras.Model) -> str | None:
    """The loss's name in lower case and without underscores, or None if it is the user's own."""
    loss = _loss(model)
    if not isinstance(loss, str):
        if not str(getattr(loss, "__module__", "")).startswith(("keras.", "tf_keras.")):
            return None
        loss = getattr(loss, "__name__", type(loss).__name__)
    name = str(loss).lower().replace("_", "")
    return _SHORT_NAMES.get(name, name)


def _scores(model: keras.Model, example: object) -> tuple[NDArray[np.float32], bool]:
    """The model's output as a matrix, and whether it comes straight from a sigmoid or a softmax."""
    import tensorflow as tf

    # A model that has its own `predict_on_batch`, as KerasHub's do, may prepare its input there.
    owner = next(each for each in type(model).__mro__ if "predict_on_batch" in vars(each))
    if owner.__module__.startswith(("keras.", "tf_keras.")):
        outputs = tf.nest.flatten(model(example, training=False))
    else:
        outputs = tf.nest.flatten(model.predict_on_batch(example))
    if len(outputs) != 1 or len(outputs[0].shape) not in (1, 2):
        raise ConfigError(
            "A classifier's model must have one output, with a number or a vector for each row, "
            f"but this one gives {[tuple(each.shape[1:]) for each in outputs]}. "
            "Change buildFn, or train it with MirroredStrategyRunner."
        )
    values = tf.cast(outputs[0], tf.float32).numpy().reshape(len(outputs[0]), -1)
    return values, hasattr(outputs[0], "_keras_logits")  # Keras's own losses go by this mark too.


def _own_loss_takes_logits(model: keras.Model, scores: NDArray[np.float32]) -> bool:
    """For units that each decide one class, ask the loss which outputs it prefers.

    A loss for logits falls as right answers go beyond 0 and 1. One for probabilities rises or
    stays, or it turns negative, as a bare logarithm does. Its model then keeps within 0 and 1.
    """
    import numpy as np
    import tensorflow as tf

    is_unbounded = bool(((scores < 0) | (scores > 1)).any())
    labels, loss = tf.constant(np.indices(scores.shape).sum(axis=0) % 2, tf.float32), _loss(model)
    try:
        with get_context().alone():
            near, far = (float(tf.reduce_mean(loss(labels, x))) for x in (labels, 20 * labels - 10))
    except (TypeError, ValueError, tf.errors.OpError):  # There is none, or it refuses these.
        return is_unbounded
    return far < near and (far >= 0 or is_unbounded)


def _output_of(model: keras.Model, example: object) -> Output:
    values, is_marked = _scores(model, example)
    name, width = _name_of_keras_loss(model), values.shape[1]
    if is_marked:
        return Output(width, is_logits=False)
    if name is not None and "crossentropy" in name:
        config: dict[str, object] = getattr(_loss(model), "get_config", dict)()
        return Output(width, bool(config.get("from_logits")))
    in_range = bool(((values >= 0) & (values <= 1)).all())
    adds_to_one = width > 1 and in_range and abs(values.sum(axis=1) - 1).max() < 1e-2
    if name is None:
        return Output(
            width, not adds_to_one if width > 1 else _own_loss_takes_logits(model, values)
        )
    if not adds_to_one and "hinge" not in name:
        raise ConfigError(
            "The model's output cannot be told to be either probabilities or logits. End it in a "
            "sigmoid or a softmax, or use a cross-entropy with from_logits=True."
        )
    return Output(width, is_logits=not adds_to_one)


def _output_for_several_labels(model: keras.Model, example: object, label_form: str) -> Output:
    values, is_marked = _scores(model, example)
    name = _name_of_keras_loss(model)
    if "categorical" in (name or ""):
        raise ConfigError(
            "labelCol has several labels a row, but the model's loss is for one. End the model in "
            "sigmoids and use 'binary_crossentropy', or give each row the number of one class."
        )
    if name is None and not is_marked:
        return Output(values.shape[1], _own_loss_takes_logits(model, values), label_form)
    return _output_of(model, example)._replace(label_form=label_form)


def _with_a_flag_for_each_unit(dataset: tf.data.Dataset, output: Output) -> tf.data.Dataset:
    """The classes with the highest numbers need not occur in the rows."""
    import tensorflow as tf

    flags = dataset.element_spec[1].shape[1]
    if flags > output.width or (flags < output.width and output.label_form == FLAGS):
        raise ConfigError(
            f"labelCol has {flags} classes, but the model's last layer has {output.width} units. "
            "Give it one for each class."
        )

    def widen(x: object, y: tf.Tensor, *weights: tf.Tensor) -> tuple[object, ...]:
        return x, tf.pad(y, [[0, 0], [0, output.width - flags]]), *weights

    is_short = flags < output.width
    return dataset.map(tf.autograph.experimental.do_not_convert(widen)) if is_short else dataset


def _check_targets(
    shards: Sequence[Shard], reading: Mapping[str, Any], classes: int | None
) -> None:
    """Refuse labels and weights that are missing, and labels that are no class's number."""
    import numpy as np
    import pyarrow as pa

    from spark_tf_runner._data.conversion import columns, nulls

    problems = []
    for name, table in itertools.product(
        filter(None, (reading["label"], reading["sample_weight"])), [x.to_arrow() for x in shards]
    ):
        index = columns.ColumnIndex(table.schema, "The DataFrame")
        column = table.column((path := index.find(name).path)[0])
        if pa.types.is_nested(column.type):
            continue
        if path in nulls.by_path(index, reading["fill"], all_known=False):
            column = column.drop_null()
        values = np.array(column.unique().to_numpy(zero_copy_only=False), float)
        if np.isnan(values).any():
            problems.append(f"{name!r} has nulls or NaNs. Drop those rows, or name it in fill.")
        elif classes and name == reading["label"]:
            problems += [
                f"The model tells {classes} classes apart, so the labels must be whole numbers "
                f"from 0 to {classes - 1}, but {name!r} has {wrong:g}. Give the last layer a unit "
                "for each class, or number the classes with a StringIndexer."
                for wrong in values[~np.isin(values, np.arange(classes))][:1]
            ]
    for theirs in get_context().all_gather(problems):
        if theirs:
            raise ConfigError(theirs[0])


def _for_the_model(
    model: keras.Model, rows: Shard, dataset: tf.data.Dataset, reading: Mapping[str, Any]
) -> tf.data.Dataset:
    """Check the features against the model's inputs and reshape them, as `transform` will."""
    import tensorflow as tf

    from spark_tf_runner._data.conversion import features, finishing, nulls, tensors
    from spark_tf_runner._data.prediction import model_inputs

    if reading["map_row"] is not None:
        return dataset
    held = rows._held
    fill = nulls.by_path(held.index, reading["fill"], all_known=True)
    options = features.Options(None, reading["pad"], reading["sparse"], fill)
    selection = features.select(held.index, reading["features"], options)
    shapes = []
    for tensor in features.tensors_of(model_inputs.noted(selection, model_inputs.of(model))):
        converter = tensors.Converter(tensor, held.stats, finishing.float_type())
        converter.require_spread(held.stats)
        shape = model_inputs.unfolded(converter.shape, tensor)
        shapes.append(None if shape == converter.shape else [-1, *shape])

    def reshape(x: object, *others: tf.Tensor) -> tuple[object, ...]:
        pairs = zip(tf.nest.flatten(x), shapes, strict=True)
        leaves = [leaf if shape is None else tf.reshape(leaf, shape) for leaf, shape in pairs]
        return tf.nest.pack_sequence_as(x, leaves), *others

    return (
        dataset.map(tf.autograph.experimental.do_not_convert(reshape)) if any(shapes) else dataset
    )


def train(
    build: Callable[..., keras.Model],
    keywords: Mapping[str, object],
    reading: Mapping[str, Any],
    fitting: Mapping[str, Any],
    *,
    rows: Shard,
    validation: Shard | None = None,
    classifies: bool,
    label_form: str = "",
) -> tuple[keras.Model, dict[str, list[Any]], Output | None]:
    """`reading` has the keywords of `to_tf`, and `fitting` those of `fit`."""
    import tensorflow as tf

    tf.keras.utils.set_random_seed(reading["seed"])
    model = build(**keywords)
    if getattr(model, "optimizer", None) is None or not hasattr(model, "fit"):
        what = "model without an optimizer" if hasattr(model, "fit") else type(model).__name__
        raise ConfigError(f"buildFn returned a {what}. Compile a Keras model there, and return it.")
    shards = [rows] if validation is None else [rows, validation]
    datasets = [rows.to_tf(**reading)]
    datasets += [each.to_tf(**{**reading, "shuffle": False}) for each in shards[1:]]
    datasets = [_for_the_model(model, x, y, reading) for x, y in zip(shards, datasets, strict=True)]
    example = width = None

    def output() -> Output:
        if label_form:
            return _output_for_several_labels(model, example, label_form)
        return _output_of(model, example)

    if classifies:
        size = min(reading["batch_size"], _EXAMPLE_ROWS)
        first = rows.to_tf(**{**reading, "shuffle": False, "batch_size": size})
        example = _for_the_model(model, rows, first, reading).take(1).get_single_element()[0]
        if label_form:
            datasets = [_with_a_flag_for_each_unit(each, output()) for each in datasets]
        else:
            width = output().width
    _check_targets(shards, reading, width and max(width, 2))
    if width and width > 1 and "sparse" not in (_name_of_keras_loss(model) or "sparse"):
        datasets = [_with_one_hot_labels(each, width) for each in datasets]
    held_out = None if validation is None else datasets[1]
    # A run in the caller's own process would otherwise share its callbacks with the next fit.
    history = model.fit(datasets[0], validation_data=held_out, **copy.deepcopy(dict(fitting)))
    return model, history.history, output() if classifies else None


def _with_one_hot_labels(dataset: tf.data.Dataset, classes: int) -> tf.data.Dataset:
    import tensorflow as tf

    def convert(x: object, y: tf.Tensor, *weights: tf.Tensor) -> tuple[object, ...]:
        return x, tf.one_hot(tf.cast(y, tf.int32), classes), *weights

    return dataset.map(tf.autograph.experimental.do_not_convert(convert))
