"""What the Keras code needs from the run that it is part of, and what it remembers meanwhile."""

from __future__ import annotations

import contextlib
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import tensorflow as tf

from spark_tf_runner._base.activity import Activity
from spark_tf_runner._base.saving import Saving
from spark_tf_runner._collectives.background import BackgroundSums
from spark_tf_runner._collectives.mesh import Mesh
from spark_tf_runner._collectives.relay import Relay
from spark_tf_runner._input.seeds import Seeds
from spark_tf_runner._keras.findings import Findings
from spark_tf_runner._keras.gpu_grant import GpuGrant
from spark_tf_runner._keras.keras_types import Model
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol import events
from spark_tf_runner._storage.run_storage import RunStorage
from spark_tf_runner._strategy import scopes
from spark_tf_runner._strategy.replica_set import ReplicaSet
from spark_tf_runner._strategy.shared_variables import SharedVariables
from spark_tf_runner.context import get_context


@dataclass(frozen=True)
class Links:
    """A worker's connections to the others, which all of its strategies share."""

    for_fit: Mesh | Relay
    background: BackgroundSums | None  # It is set if the gradients of `fit` cross a network.
    shared: SharedVariables  # It has the exchange of custom loops.


def _place_in_the_code() -> tuple[str, int | None]:
    """The user's function and line, which tell one call from the next."""
    frames = (each for each, _ in traceback.walk_stack(None))
    ours = ("spark_tf_runner.", "keras.", "tf_keras.")
    caller = next(x for x in frames if not x.f_globals.get("__name__", "").startswith(ours))
    return caller.f_code.co_name, caller.f_lineno


@dataclass
class WorkerState:
    """One worker's state for one attempt. The fields before `links` are given by the caller."""

    # In a cluster that someone else laid out, this is None until a strategy has linked the ranks.
    peers: PeerGroup | None
    emit: events.Emit
    activity: Activity
    storage: RunStorage | None = None  # It is set if `fit` should keep state to resume from.
    verify: str = "error"
    batch_norm: str = "global"
    # It links such a cluster's ranks, given this rank and the addresses of all.
    join_given_cluster: Callable[[int, list[str]], PeerGroup] | None = None
    gpus: GpuGrant = field(default_factory=GpuGrant)
    ports_are_confined: bool = False  # Whether the run may listen only on ports that were named.
    must_encrypt: bool = False  # Whether nothing may cross hosts in the clear.

    links: Links | None = None  # It is set once a strategy spans several workers.
    # One of TensorFlow's own strategies, if its server was needed. That stops when this is dropped.
    server: tf.distribute.Strategy | None = None
    why_no_nccl: str | None = None  # It is set if the trial of NCCL has failed.
    is_alone: bool = False  # Whether the function is inside `get_context().alone()`.
    numbers: dict[str, int] = field(default_factory=dict)  # The next of each `next_number`.
    seeds: Seeds = field(default_factory=Seeds)
    open_streams: int = 0  # How many inputs rank 0 is reading through Python code just now.
    saving: Saving = field(default_factory=Saving)
    warned: set[str] = field(default_factory=set)
    _with_our_steps: weakref.WeakValueDictionary[tuple[int, str], Model] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def __post_init__(self) -> None:
        self.findings = Findings(self.verify, self.leads, self.emit)

    def next_number(self, kind: str) -> int:
        """Numbers the calls of `fit`, the user's own loops, and the seeds of shuffles."""
        self.numbers[kind] = self.numbers.get(kind, 0) + 1
        return self.numbers[kind] - 1

    def leads(self) -> bool:
        """Whether this is the rank that reports for the whole run."""
        return get_context().rank == 0

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        before, self.is_alone = self.is_alone, True
        try:
            with scopes.no_strategy(), self.seeds.of_one_rank(get_context().rank):
                yield
        finally:
            self.is_alone = before

    def all_ranks_call(self, what: str) -> bool:
        """Whether all ranks make this call from this line. It waits until that is known."""
        if self.is_alone or self.peers is None:
            return False
        return self.peers.meetings.all_come_to((what, _place_in_the_code()))

    def replicas_under(self, strategy: tf.distribute.Strategy) -> ReplicaSet | None:
        """Those that share the steps of a model under this strategy, or None if it is not ours."""
        replicas = scopes.replicas_of(strategy)
        if not self.is_alone:
            return replicas
        if replicas is None:
            found = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
            return ReplicaSet([found[0].name], [1])
        return replicas.alone

    def set_step_function(self, model: Model, name: str, function: Callable[..., object]) -> None:
        """Make this the model's `train_function` or `test_function` until `release`."""
        vars(model)[name] = function
        self._with_our_steps[id(model), name] = model

    def release(self) -> None:
        """Let Keras trace its own steps again, for models that outlive the run."""
        for (_, name), model in list(self._with_our_steps.items()):
            vars(model)[name] = None

    def warn_once(self, text: str) -> None:
        if text not in self.warned:
            self.warned.add(text)
            self.emit(events.Warned(text))
