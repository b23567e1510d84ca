"""What our loops need from Keras. Keras 3 and tf-keras each provide it in their own way."""

from __future__ import annotations

import abc
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from spark_tf_runner._input.batching.batches import BatchData
from spark_tf_runner._input.feeding.feeds import Batch, Reader
from spark_tf_runner._keras.keras_types import Logs, Model, Optimizer, Variable
from spark_tf_runner._patches import Patches
from spark_tf_runner._strategy import scopes

# On a model, this attribute holds the `jit_compile` that the user passed to `compile`.
JIT_ATTRIBUTE = "_spark_tf_runner_jit"

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Data = tuple[object, object, object]  # The x, y and sample_weight that the user passed.


@dataclass(frozen=True)
class Input:
    """The arguments of `fit` or `evaluate` that say what is read, and in which batches."""

    x: Any
    y: Any = None
    sample_weight: Any = None
    batch_size: int | None = None
    steps: int | None = None
    shuffle: bool | str = False
    class_weight: Mapping[int, float] | None = None
    epochs: int = 1

    def without_rows(self) -> Input:
        return replace(self, x=None, y=None, sample_weight=None)


class KerasAdapter(abc.ABC):
    """One Keras package, as our loops see it.

    Attributes:
        keras: The package.
        repeats_arrays: Whether `steps_per_epoch` carries on past the end of arrays.
        traces_first_size: Whether Keras traces a step for a batch, and not for the iterator, so
            that the trace knows the first batch's size.
        writers: The callbacks that write files, each with the attribute that holds its path.
    """

    keras: ModuleType
    repeats_arrays: bool
    traces_first_size = False
    writers: Mapping[str, str]

    @property
    def package(self) -> str:
        return self.keras.__name__

    def is_stock(self, model: Model, method: str) -> bool:
        """Whether the model has Keras's own version of the method."""
        return method not in vars(model) and getattr(type(model), method) is getattr(
            self.keras.Model, method
        )

    def optimizers(self, model: Model) -> dict[str, Optimizer]:
        """Return the optimizers by attribute. A model with its own train_step may have several."""
        return {
            name: value for name, value in sorted(vars(model).items()) if self.is_optimizer(value)
        }

    def epoch_steps(self, model: Model, asked: int | None) -> tuple[int | None, int | None]:
        """Return the steps that Keras reports for an epoch, and those that it runs if more."""
        return asked, None

    def converted(self, step: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """Return the function as this Keras would trace it, which may be through AutoGraph."""
        return step

    def build(self, model: Model, batch: Batch, *, training: bool) -> None:
        """Build the model for the global batch, since a stateful RNN keeps a state for each row."""
        rows = None if batch.uncut else batch.total
        with scopes.no_strategy():
            self.build_from(model, batch.pieces[0], rows, training=training)

    def capped(self, epochs: int) -> int:
        """Return no more epochs than `keras.config.set_max_epochs` allows, where Keras has it."""
        most = getattr(getattr(self.keras, "config", None), "max_epochs", lambda: None)()
        if most and most < epochs:
            warnings.warn(f"Limiting epochs to {most}", stacklevel=2)
        return min(epochs, most or epochs)

    def shared_state(self) -> dict[str, Any]:
        """Return what Keras keeps for the calling thread, such as its global seed generator."""
        return {}

    def prepare_step(self, model: Model, patches: Patches) -> None:  # noqa: B027
        """Patch this model for as long as its step is traced."""

    @abc.abstractmethod
    def jit_asked(self, model: Model) -> bool | str | None:
        """Return the `jit_compile` that the user asked for, as far as the model allows it."""

    def compiles_on_gpus(self, model: Model) -> bool:
        """Return whether plain Keras would use XLA for this model on a GPU."""
        return bool(self.jit_asked(model))

    @abc.abstractmethod
    def arrays(self, given: Input, model: Model) -> BatchData:
        """Return (x, y, weights) as dense or ragged arrays in memory, or None for other input."""

    @abc.abstractmethod
    def reader(self, given: Input, model: Model | None) -> Reader:
        """Return Keras's own iteration over the input."""

    @abc.abstractmethod
    def dataset(self, given: Input) -> tf.data.Dataset:
        """Return the dataset that Keras makes of the input."""

    @abc.abstractmethod
    def standardizer(self, given: Input) -> Callable[[object], object] | None:
        """Return what Keras does to each batch of a `PyDataset`, or None if that cannot be had."""

    @abc.abstractmethod
    def split(self, data: Data, fraction: float) -> tuple[Data, Data]:
        """Return the training and the validation data, as `validation_split` cuts them."""

    @abc.abstractmethod
    def build_from(
        self, model: Model, piece: BatchData, rows: int | None, *, training: bool
    ) -> None:
        """Build the model for batches like `piece`, but of that many rows if a number is given."""

    @abc.abstractmethod
    def is_optimizer(self, value: object) -> bool: ...

    @abc.abstractmethod
    def optimizer_variables(self, optimizer: Optimizer) -> list[Variable]: ...

    @abc.abstractmethod
    def steps_per_execution(self, model: Model) -> int: ...

    @abc.abstractmethod
    def first_epoch(self, model: Model, given: int, steps: int | None) -> int:
        """Return the epoch to start at, which BackupAndRestore may have moved from `given`."""

    @abc.abstractmethod
    def in_order(self, model: Model, logs: Logs) -> object:
        """Return what `evaluate` returns without `return_dict`."""

    @abc.abstractmethod
    def resets_on_batch(self, asked: bool | None) -> bool:
        """Whether `train_on_batch` and `test_on_batch` reset the metrics first."""

    @abc.abstractmethod
    def assert_compiled(self, model: Model, method: str) -> None:
        """Raise Keras's own error unless the model has been compiled."""
