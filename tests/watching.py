"""Seeing which processes, ports and files a run has, and that they go."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from spark_tf_runner import get_context


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain."
        time.sleep(0.05)
    return value


def executor_of(process):
    for parent in process.parents():
        if any("CoarseGrainedExecutorBackend" in word for word in parent.cmdline()):
            return parent.pid
    return None


def sign_in(folder):
    """In a worker: start a child, and write down what must be gone after the run."""
    context, me = get_context(), psutil.Process()
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(900)"])
    entry = {
        "worker": me.pid,
        "child": child.pid,
        "supervisor": me.ppid(),
        "executor": executor_of(me),
        "folder": os.path.dirname(context.scratch_dir),
    }
    path = Path(folder, f"{context.attempt}-{context.rank}")
    path.write_text(json.dumps(entry))
    path.rename(path.with_suffix(".entry"))
    return entry


def entries(folder, at_least=1):
    wait_until(lambda: len(list(Path(folder).glob("*.entry"))) >= at_least)
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.entry"))]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def leftovers(folder):
    found = entries(folder)
    alive = [each[who] for each in found for who in ("worker", "child") if is_alive(each[who])]
    return alive + [each["folder"] for each in found if os.path.exists(each["folder"])]


def assert_nothing_is_left(folder):
    wait_until(lambda: not leftovers(folder), 10)


def listening_ports(pid=None):
    return {
        each.laddr.port for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"
    }


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def is_listening(address):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0
