"""What this package relies on in Keras's objects, whether they are of Keras 3 or of tf-keras.

Code that serves only one of the two names that Keras's own classes instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from numpy.typing import ArrayLike

from spark_tf_runner._base.array_types import Array

if TYPE_CHECKING:
    import tensorflow as tf

# Keras's word in the names of its hooks and functions, as in `on_train_begin` and `test_function`.
Phase: TypeAlias = Literal["train", "test"]
# Values by name, as callbacks get them. Ours are floats and arrays, but a callback may add any.
Logs: TypeAlias = dict[str, object]


class Variable(Protocol):
    """A Keras 3 variable, which wraps a TensorFlow one, or a TensorFlow variable itself."""

    name: str
    shape: tf.TensorShape
    trainable: bool

    def assign(self, value: ArrayLike | tf.Tensor) -> object: ...

    def numpy(self) -> Array: ...


class Layer(Protocol):
    name: str
    built: bool
    trainable: bool
    weights: list[Variable]
    variables: list[Variable]
    trainable_weights: list[Variable]
    trainable_variables: list[Variable]

    def _flatten_layers(self, include_self: bool = True) -> Iterable[Layer]: ...


class Metric(Protocol):
    name: str
    variables: list[Variable]

    def result(self) -> tf.Tensor: ...

    def reset_state(self) -> None: ...


class Optimizer(Protocol):
    name: str
    iterations: Variable
    learning_rate: object

    def build(self, variables: Sequence[Variable]) -> None: ...

    def finalize_variable_values(self, variables: Sequence[Variable]) -> None: ...


class Callback(Protocol):
    def on_train_begin(self, logs: Logs | None = None) -> None: ...

    def on_train_end(self, logs: Logs | None = None) -> None: ...

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None: ...

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None: ...

    def on_test_begin(self, logs: Logs | None = None) -> None: ...

    def on_test_end(self, logs: Logs | None = None) -> None: ...


class CallbackList(Callback, Protocol):
    """Passes each call on to its callbacks."""

    callbacks: list[Callback]


class History(Callback, Protocol):
    epoch: list[int]
    history: dict[str, list[object]]


class Model(Layer, Protocol):
    optimizer: Optimizer
    metrics: list[Metric]
    distribute_strategy: tf.distribute.Strategy
    run_eagerly: bool
    jit_compile: bool | None
    stop_training: bool
    stop_evaluating: bool
    history: History
    train_function: Callable[..., object] | None
    test_function: Callable[..., object] | None
    predict_function: Callable[..., object] | None
    compute_loss: Callable[..., tf.Tensor]

    def predict_step(self, data: object) -> object: ...

    def reset_metrics(self) -> None: ...

    def get_metrics_result(self) -> dict[str, tf.Tensor]: ...

    def _should_eval(self, epoch: int, frequency: int | Sequence[int]) -> bool: ...
