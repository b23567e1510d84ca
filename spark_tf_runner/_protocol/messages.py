"""Every message that the driver, the supervisors and the workers send to each other.

They are grouped by the link that they travel on. The events that a rank reports to the caller
are messages too, and are in `events.py`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from spark_tf_runner._protocol import Message
from spark_tf_runner._protocol.events import Event
from spark_tf_runner._protocol.failure import Cause, Failure
from spark_tf_runner._protocol.row_summary import RowSummary
from spark_tf_runner._protocol.spec import Spec

# Raise this when a message, or anything that one holds, changes. A test says when it is due.
# A Spark task reads it by this name to compare it with the driver's, so the name must stay.
VERSION = 5


# The rendezvous: Spark's allGather, in which each supervisor says one of these or `Failed`.


@dataclass(frozen=True)
class RankAddress(Message):
    host: str
    ip: str
    port: int  # Reserved for this rank's TensorFlow server.
    gpus: list[str]
    coordinator_port: int = 0  # Only rank 0 has one.


@dataclass(frozen=True)
class CannotStart(Message):
    """An executor lacks this package, or has another version of it.

    The Spark task writes this message without the package's help, also as its outcome.
    """

    rank: int
    host: str
    problem: str

    @property
    def failure(self) -> Failure:
        return Failure(Cause.CONFIG, self.problem, self.rank)


@dataclass(frozen=True)
class MachineGpus(Message):
    """What a task returns when it is asked for the GPUs of its machine."""

    gpus: list[str]


# The meeting, which is the rendezvous of ordinary tasks. A task says `Hello`, `Said` and `Done`.
# It returns `Dismissed`, `MeetingUnreachable` or `Failed` if it could not go on.
# `Said` and `Gathered` also travel between every supervisor and the driver.


@dataclass(frozen=True)
class MeetingSetup(Message):
    """`patience` is how many seconds the tasks that are present wait for the next one."""

    size: int
    start_timeout: float
    ports: str
    patience: float = 0
    ip: str = ""
    token: str = field(default="", repr=False)


@dataclass(frozen=True)
class MeetingPlace(Message):
    host: str
    port: int
    token: str = field(repr=False)


@dataclass(frozen=True)
class Said(Message):
    """A task's text for the all-gather."""

    text: str


@dataclass(frozen=True)
class Gathered(Message):
    """A text from each rank: first their hosts, and then what they have `Said`."""

    texts: list[str]


@dataclass(frozen=True)
class Dismissed(Message):
    """Not all tasks have come, so those that did are to give their slots back."""

    seconds_waited: float


@dataclass(frozen=True)
class MeetingUnreachable(Message):
    problem: str


# What a supervisor leaves in a file for its worker to start from.


@dataclass(frozen=True)
class TaskDescription:
    """What the worker needs to rebuild Spark's `BarrierTaskContext`."""

    numbers: dict[str, int]  # The context's own attributes, by pyspark's names for them.
    properties: dict[str, str]
    resources: dict[str, list[str]]
    addresses: list[str]


@dataclass(frozen=True)
class SparkState:
    task: TaskDescription
    files_root: str | None  # The folder of `SparkFiles`.
    broadcasts: dict[str, str]  # The path of each broadcast's file, by its id.


@dataclass(frozen=True)
class WorkerSetup(Message):
    spec: Spec
    rank: int
    ip: str
    spark: SparkState


@dataclass(frozen=True)
class Token(Message):
    """A supervisor's first message to its worker. It has what must not be in that file."""

    text: str = field(repr=False)


# Between a supervisor and the fork server of `keep_warm`, which also sends `WorkerExited`.


@dataclass(frozen=True)
class ForkServerSetup(Message):
    """What a new fork server reads from its standard input.

    Attributes:
        key: The application's secret, with which each request must begin.
        module: The worker's module.
        folder: Where the server may keep an unnamed file.
        owner: The id of the process with which the server ends.
        owner_started: When that process started, in clock ticks.
    """

    key: str = field(repr=False)
    module: str
    folder: str
    owner: int
    owner_started: int
    import_seconds: float
    keep_warm: float


@dataclass(frozen=True)
class ForkRequest(Message):
    attempt: str  # The same for all ranks of one attempt.
    workspace: str
    cwd: str
    path: list[str]
    env: dict[str, str] = field(repr=False)
    keep_warm: float


@dataclass(frozen=True)
class Forked(Message):
    """The new worker's answer, once it leads a process group of its own."""

    pid: int


@dataclass(frozen=True)
class RetireIfIdle(Message):
    """A server for other settings has been started."""


# From a worker to its supervisor. It also sends events.


@dataclass(frozen=True)
class WorkerReady(Message):
    """The worker has imported TensorFlow, and waits for `Start`."""

    pid: int
    python: str  # The path of its interpreter.
    versions: dict[str, str]
    peer_port: int = 0  # Where rank 0 waits for the other workers.


@dataclass(frozen=True)
class Connecting(Message):
    """A strategy has begun to connect to its peers, for which it has `start_timeout`."""


@dataclass(frozen=True)
class Connected(Message):
    """The strategy has connected."""


@dataclass(frozen=True)
class Running(Message):
    """The worker is about to run the user's code. The supervisor tells the coordinator too."""


@dataclass(frozen=True)
class Active(Message):
    """The worker has made progress since it last said so."""


@dataclass(frozen=True)
class Stack(Message):
    """The answer to `ShowStack`."""

    text: str


@dataclass(frozen=True)
class Returned(Message):
    """The user's code has returned, and rank 0's result is in its file."""


@dataclass(frozen=True)
class Stored(Message):
    """The answer to `StoreResult`."""

    error: str | None


@dataclass(frozen=True)
class Failed(Message):
    """This rank has failed. The supervisor tells the coordinator too."""

    failure: Failure


# From a supervisor to the coordinator.


@dataclass(frozen=True)
class Hello(Message):
    """A supervisor's first message to the coordinator, and to the driver."""

    rank: int
    host: str


@dataclass(frozen=True)
class Heartbeat(Message):
    """Sent both ways twice a second. `active` says that the worker has made progress."""

    active: bool = False


@dataclass(frozen=True)
class RankReady(Message):
    """This rank's worker is ready, and its rows of each DataFrame are on its disk."""

    address: RankAddress
    worker: WorkerReady
    rows: dict[str, RowSummary]


@dataclass(frozen=True)
class Done(Message):
    """This rank's worker has returned, and its result, if it has one, is safe."""


# From the coordinator to the supervisors, which pass all but `Stop` on to their workers.


@dataclass(frozen=True)
class Start(Message):
    ranks: list[RankReady]


@dataclass(frozen=True)
class ShowStack(Message):
    """Asks where the worker's main thread stands."""


@dataclass(frozen=True)
class ChiefDone(Message):
    """Rank 0 is done, while other ranks are not."""


@dataclass(frozen=True)
class SaveNow(Message):
    """The driver expects to lose an executor, and wants the resume state saved at once."""


@dataclass(frozen=True)
class Writing(Message):
    """A worker has begun or ended to write resume state, and should not be killed meanwhile."""

    is_under_way: bool


@dataclass(frozen=True)
class Finish(Message):
    """All ranks are done, so the workers may exit."""


@dataclass(frozen=True)
class Stop(Message):
    """The attempt is over, for this reason. The driver sends it too."""

    failure: Failure


# From a supervisor to its worker.


@dataclass(frozen=True)
class StoreResult(Message):
    """Asks the worker to copy its result to `storage_path`."""


# From a supervisor to the driver: on the live channel, and as the result of its Spark task.


@dataclass(frozen=True)
class AllGatherDone(Message):
    """The supervisor has left Spark's allGather, so its task can safely be cancelled."""


@dataclass(frozen=True)
class Stopping(Message):
    """The attempt has failed, and the supervisor's outcome will follow shortly."""


@dataclass(frozen=True)
class Lines(Message):
    """Consecutive lines of a worker's output. `first` counts the lines before them."""

    first: int
    stream: str
    texts: list[str]


@dataclass(frozen=True)
class Events(Message):
    """Consecutive entries of a rank's event log. `first` counts the entries before them."""

    rank: int
    first: int
    events: list[Event]


@dataclass(frozen=True)
class ResultChunk(Message):
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class ResultEnd(Message):
    """All chunks of the result have been sent on the live channel."""


class Route(enum.Enum):
    """The way by which rank 0's result reaches the driver."""

    TASK = "task"  # As a part of the Spark task's result.
    LIVE = "live"  # On the live channel.
    STORAGE = "storage"  # Through `storage_path`.
    MEMORY = "memory"  # The function ran in the driver's own process.


@dataclass(frozen=True)
class Outcome(Message):
    """What a supervisor returns to the driver when its attempt ends.

    Attributes:
        failure: What went wrong on this rank.
        stopped_by: The first failure, of any rank, that this supervisor heard of.
        stack: Where the worker stood, if it was asked.
        lines: The newest output, again, in case the live channel did not carry it.
        event_count: The length of this rank's event log.
    """

    rank: int
    host: str = ""
    failure: Failure | None = None
    stopped_by: Failure | None = None
    stack: str = ""
    lines: list[Lines] = field(default_factory=list)
    event_count: int = 0
    route: Route | None = None


# From the driver to a supervisor. It also sends `Stop`.


@dataclass(frozen=True)
class EventsReceived(Message):
    """The driver has the first `count` entries of this rank's event log."""

    count: int


@dataclass(frozen=True)
class ResultReceived(Message):
    """The answer to `ResultEnd`."""


# From a supervisor's own threads to its main loop.


@dataclass(frozen=True)
class WorkerExited(Message):
    code: int | None  # Negative for a signal; None if it cannot be known.


@dataclass(frozen=True)
class DriverLost(Message):
    """The live channel could not be opened, or has ended."""


# Between workers.


@dataclass(frozen=True)
class PeerHello(Message):
    rank: int


@dataclass(frozen=True)
class PeerData(Message):
    """A piece of a pickled value. `what` names the call, and `more` says that a piece follows."""

    what: str
    more: bool
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class PeerLeft(Message):
    """The user's code has returned on the sending rank."""
