"""An ordinary task's side of the meeting, and the tasks that open and close one on an executor."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from spark_tf_runner._protocol import Message, auth_socket, codec, messages, net, python_command
from spark_tf_runner._protocol.failure import Cause, Failure
from spark_tf_runner._protocol.framing import Channel
from spark_tf_runner._protocol.messages import MeetingPlace
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._supervisor.warm import process_table

_CONNECT_SECONDS = 5
AllGather = Callable[[str], list[str]]


def executor_host() -> str:
    """The name that Spark has for this host. Only a barrier task is told it."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        words = Path(f"/proc/{process_table.nearest_jvm()}/cmdline").read_text().split("\0")
        return words[words.index("--hostname") + 1].strip("[]")
    return socket.gethostname()


def _connect(place: MeetingPlace) -> Channel:
    return auth_socket.connect(place.host, place.port, Credentials(place.token), _CONNECT_SECONDS)


def attend(
    place: MeetingPlace, rank: int, work: Callable[[list[str], AllGather], Iterable[Message]]
) -> Iterator[Message]:
    """Wait for all ranks, then give what `work` gives for their hosts. Else give the reason."""
    host = executor_host()
    try:
        channel = _connect(place)
    except OSError as error:
        where = net.join(place.host, place.port)
        yield messages.MeetingUnreachable(f"Rank {rank} on {host} cannot reach {where}: {error}.")
        return

    def all_gather(text: str) -> list[str]:
        channel.send(messages.Said(text))
        answer = channel.receive()
        assert isinstance(answer, messages.Gathered)
        return answer.texts

    with contextlib.closing(channel):
        channel.keep_alive()
        channel.tell(messages.Hello(rank, host))
        match next(iter(channel), None):
            case messages.Gathered(hosts):
                yield from work(hosts, all_gather)
                channel.tell(messages.Done())
            case messages.Dismissed() as dismissal:
                yield dismissal
            case messages.Stop(failure):
                yield messages.Failed(failure)
            case _:
                text = f"Rank {rank} on {host} lost the connection while it waited for the others."
                yield messages.Failed(Failure(Cause.LOST, text, rank, collateral=True))


def open_here(setup: messages.MeetingSetup, driver_host: str) -> Message:
    """Start a process that holds the meeting, since this task must end to tell its address."""
    setup = replace(setup, ip=net.own_address(executor_host(), [driver_host]))
    owner = process_table.nearest_jvm() or os.getppid()
    process = subprocess.Popen(
        python_command.calling_main("spark_tf_runner._launch.tasks.meeting", str(owner)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert process.stdin is not None and process.stdout is not None
    with process.stdout:
        with process.stdin:
            process.stdin.write(codec.to_text(setup))
        port = process.stdout.readline().strip()
    if not port.isdecimal():
        text = f"No port could be opened on {setup.ip} for the tasks to meet at. Widen `ports`."
        return messages.Failed(Failure(Cause.CONFIG, text))
    return MeetingPlace(setup.ip, int(port), "")


def close_from_here(place: MeetingPlace) -> None:
    with contextlib.suppress(OSError), contextlib.closing(_connect(place)) as channel:
        channel.send(messages.Stop(Failure(Cause.CANCELLED, "The run has ended.")))
