"""The function that Spark runs as each task of a run's stage."""

from __future__ import annotations

import os
import socket
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from spark_tf_runner._base.gpu_facts import usable
from spark_tf_runner._base.slots import choose_gpus
from spark_tf_runner._launch.spark import error_texts, private, version_check
from spark_tf_runner._launch.tasks import meeting_link
from spark_tf_runner._protocol import Message, codec, framing, messages, net
from spark_tf_runner._protocol.messages import MeetingPlace, MeetingSetup
from spark_tf_runner._protocol.spec import Spec, UserCode
from spark_tf_runner._supervisor.supervisor import supervise
from spark_tf_runner._supervisor.task_slot import TaskSlot
from spark_tf_runner._supervisor.warm import process_table
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark import TaskContext

# Takes a partition's rows and gives frames: bare for an RDD, each in a batch for `mapInArrow`.
Task: TypeAlias = "Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch | bytes]]"


_Function = TypeVar("_Function")


def _by_value(function: _Function) -> _Function:
    """A copy whose pickle refers to no module, as its globals and annotations would."""
    assert isinstance(function, types.FunctionType)
    copy = types.FunctionType(function.__code__, {}, function.__name__, None, function.__closure__)
    return cast(_Function, copy)


@dataclass(frozen=True)
class TaskCall:
    """A call of one of this module's functions in a task. Its arguments are plain data."""

    name: str
    arguments: dict[str, object]


def training(
    spec: Spec,
    code: UserCode,
    driver_host: str,
    machine_gpus: list[str],
    place: MeetingPlace | None,
) -> TaskCall:
    """Each task supervises a rank. Barrier tasks need no `place` to meet at."""
    arguments: dict[str, object] = {
        "spec_text": codec.to_text(spec),
        "code_fields": dict(vars(code)),
        "driver_host": driver_host,
        "machine_gpus": machine_gpus,
        "place_text": place and codec.to_text(place),
    }
    return TaskCall(_train.__name__, arguments)


def only_meeting(size: int, place: MeetingPlace | None) -> TaskCall:
    """The first `size` tasks hold their slots until all of them have one, and do nothing else."""
    return TaskCall(_meet.__name__, {"size": size, "place_text": place and codec.to_text(place)})


def opening_a_meeting(setup: MeetingSetup, driver_host: str) -> TaskCall:
    return TaskCall(
        _open.__name__, {"setup_text": codec.to_text(setup), "driver_host": driver_host}
    )


def closing_a_meeting(place: MeetingPlace) -> TaskCall:
    return TaskCall(_close.__name__, {"place_text": codec.to_text(place)})


def listing_gpus() -> TaskCall:
    return TaskCall(_list_gpus.__name__, {})


def make_task(entry: TaskCall, *, is_barrier: bool, arrow: bool) -> Task:
    """Build the Spark task. It first checks that the executor has the driver's version.

    Until then it cannot use this package, so it holds only plain data and imports what it needs.
    """
    name, arguments, mark = entry.name, entry.arguments, error_texts.CANNOT_START
    check, version = _by_value(version_check.problem_on_executor), version_check.own_version()

    def task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch | bytes]:
        import json
        import platform
        import struct

        from pyspark import BarrierTaskContext

        problem = check(version)
        if problem is None:
            from spark_tf_runner._launch.tasks.task import run_entry

            frames = run_entry(name, arguments, batches)
        elif not is_barrier:  # It cannot join the meeting, so only Spark can stop the others.
            raise RuntimeError(mark + problem)
        else:  # A `CannotStart` message, as `codec` and `framing` would write it.
            context = BarrierTaskContext.get()
            fields = {"rank": context.partitionId(), "host": platform.node(), "problem": problem}
            text = json.dumps({"CannotStart": fields})
            if name == "_train":
                context.allGather(text)
            frames = iter([struct.pack("!II", len(text), 0) + text.encode()])
        for frame in frames:
            if arrow:
                import pyarrow

                yield pyarrow.record_batch([pyarrow.array([frame], pyarrow.binary())], ["frame"])
            else:
                yield frame

    return _by_value(task)


def run_entry(
    name: str, arguments: dict[str, object], batches: Iterable[pa.RecordBatch]
) -> Iterator[bytes]:
    """Give the frames that the task returns."""
    return map(framing.encode, globals()[name](batches, **arguments))


def _context() -> TaskContext:
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    return context


def _meet(batches: object, size: int, place_text: str | None) -> Iterable[Message]:
    if place_text is None or (rank := _context().partitionId()) >= size:
        return ()
    return meeting_link.attend(codec.from_text(place_text, MeetingPlace), rank, lambda *_: ())


def _list_gpus(batches: object) -> Iterable[Message]:
    return [messages.MachineGpus(usable(os.environ.get("CUDA_VISIBLE_DEVICES")))]


def _open(batches: object, setup_text: str, driver_host: str) -> Iterable[Message]:
    return [meeting_link.open_here(codec.from_text(setup_text, MeetingSetup), driver_host)]


def _close(batches: object, place_text: str) -> Iterable[Message]:
    meeting_link.close_from_here(codec.from_text(place_text, MeetingPlace))
    return ()


def _gpus(spec: Spec, context: TaskContext, machine_gpus: list[str]) -> list[str]:
    rank, name = context.partitionId(), spec.gpu_resource_name
    count = spec.gpus[rank]
    if machine_gpus or not count:
        return machine_gpus[sum(spec.gpus[:rank]) :][:count]
    setting = f"spark.executor.resource.{name}.amount"
    resources = context.resources()
    if name not in resources:
        raise ConfigError(
            f"The task has no resource named {name!r}, only {sorted(resources)}. "
            f"Correct gpu_resource_name, or set {setting}."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return choose_gpus(resources[name].addresses, count, visible, setting)


def _local_disk() -> str | None:
    """Spark's own scratch space, which is sized for data and is cleaned with the executor."""
    for folder in os.environ.get("SPARK_LOCAL_DIRS", "").split(","):
        if folder and os.access(folder, os.W_OK):
            return folder
    return None


def _train(
    batches: Iterable[pa.RecordBatch],
    spec_text: str,
    code_fields: dict[str, Any],
    driver_host: str,
    machine_gpus: list[str],
    place_text: str | None,
) -> Iterable[Message]:
    """Supervise this task's rank."""
    from pyspark import BarrierTaskContext

    spec, code = codec.from_text(spec_text, Spec), UserCode(**code_fields)
    context = _context()
    rank = context.partitionId()

    def supervise_among(
        addresses: list[str], all_gather: meeting_link.AllGather
    ) -> Iterable[Message]:
        hosts = [net.host_of(address) or address for address in addresses]
        slot = TaskSlot(
            rank=rank,
            host=hosts[rank] or socket.gethostname(),
            ip=net.own_address(hosts[rank], [driver_host, *hosts]),
            cpus=max(1, context.cpus()),
            all_gather=all_gather,
            gpus=lambda: _gpus(spec, context, machine_gpus),
            spark_state=lambda folder: messages.SparkState(
                private.describe_task(context, addresses),
                private.files_root(),
                private.broadcast_files(code.broadcasts, folder),
            ),
            add_to_accumulators=lambda data: private.add_to_accumulators(code.accumulators, data),
            owner=process_table.nearest_jvm(),
            batches=batches,
            temp_root=_local_disk(),
        )
        return supervise(spec, code, slot)

    if place_text is None:
        barrier = BarrierTaskContext.get()
        return supervise_among([info.address for info in barrier.getTaskInfos()], barrier.allGather)
    return meeting_link.attend(
        codec.from_text(place_text, MeetingPlace),
        rank,
        lambda hosts, all_gather: supervise_among(
            [net.join(each, 0) for each in hosts], all_gather
        ),
    )
