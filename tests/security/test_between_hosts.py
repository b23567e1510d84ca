"""Each kind of run between network namespaces, with a stranger beside it and a relay on its links.

Hosts 0 to 2 have the run, and host 3 is the stranger's. `programs.py` has the kinds.
"""

import contextlib
import json
import re
import secrets
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from spark_tf_runner._protocol import net
from tests import watching
from tests.launch.namespaces import connected_hosts
from tests.security import programs, relay, stranger

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_spark")]
TOKEN = secrets.token_hex(32)
ON_SPARK = ["mirrored", "ps", "standing"]
MORE_ON_SPARK = [
    "mirrored change restart",
    "local ps",
    "mirrored replay",
    "ps change restart",
    "mirrored plain",
    "ps plain",
    "local mirrored",
    "local ps open",
    "standing replay",
]
NODES = ["node mirrored", "node ps"]


def listeners(hosts):
    """The address and the process of each listening socket of Python's on the run's hosts."""
    for host in range(3):
        command = ["ip", "netns", "exec", hosts.names[host], "ss", "-Hltnp"]
        for line in subprocess.check_output(command, text=True).splitlines():
            address, owners = line.split()[3], re.findall(r'"python[^"]*",pid=(\d+)', line)
            if owners and net.port_of(address) != relay.PORT:
                yield from ((host, address, int(each)) for each in owners)


def watch(hosts, kind, process):
    """Has the stranger try every port while the run pauses, and lets the run end beside it."""
    folder, found = hosts.folder, SimpleNamespace()

    def wait_for(suffix):
        path = folder / f"{kind}.{suffix}"
        watching.wait_until(lambda: process.poll() is not None or path.exists(), 240)
        assert path.exists(), f"See the logs in {folder}."

    wait_for("paused")
    sockets = list(listeners(hosts))
    owners = [psutil.Process(pid) for pid in {pid for _, _, pid in sockets}]
    found.bound = [address for _, address, _ in sockets]
    found.command_lines = str([each.cmdline() for each in owners])
    before = [(each.memory_info().rss, each.num_threads()) for each in owners]
    targets = {net.join(hosts.ips[host], net.port_of(address)) for host, address, _ in sockets}
    targets |= {f"[fd77::{host + 1}]:{net.port_of(address)}" for host, address, _ in sockets}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with hosts.start(3, sys.executable, stranger.__file__, *targets, **pipes) as visitor:
        found.answers = json.loads(visitor.stdout.readline())
        after = [(each.memory_info().rss, each.num_threads()) for each in owners]
        found.more_bytes, found.more_threads = (
            max(new[at] - old[at] for old, new in zip(before, after, strict=True)) for at in (0, 1)
        )
        for way in {"change", "replay"} & set(kind.split()):
            (folder / "tamper").write_text(way)
        (folder / f"{kind}.go").touch()
        wait_for("json")
    assert not (folder / "tamper").exists(), "The relay found nothing to tamper with."
    found.result = watching.wait_until(lambda: (folder / f"{kind}.json").read_text(), 5)
    found.result = json.loads(found.result)
    found.seen = (folder / "seen").read_bytes() if (folder / "seen").exists() else b""
    (folder / "seen").write_bytes(b"")
    return found


@contextlib.contextmanager
def relayed_hosts(request):
    with connected_hosts(request, 4, count=4) as hosts:
        for host, name in enumerate(hosts.names):
            address = [f"fd77::{host + 1}/64", "nodad", "dev", "eth0"]
            subprocess.run(["ip", "-n", name, "address", "add", *address], check=True)
        rules = relay.RULES.format(", ".join(hosts.ips[:3]), relay.PORT)
        for host in range(3):
            hosts.start(host, sys.executable, relay.__file__, hosts.folder)
            command = ["ip", "netns", "exec", hosts.names[host], "nft", "-f", "-"]
            subprocess.run(command, input=rules, text=True, check=True)
        yield hosts


def on_spark(hosts, kinds):
    hosts.start_spark(cores=2)
    # Both executors must be there, or the first run would have all its workers on one host.
    settings = {"spark.cores.max": 4, "spark.scheduler.minRegisteredResourcesRatio": 1}
    settings["spark.scheduler.maxRegisteredResourcesWaitingTime"] = "120s"
    driver = hosts.submit(settings, programs.__file__, hosts.folder, *kinds)
    return {kind: watch(hosts, kind, driver) for kind in kinds}


def as_nodes(hosts, kind):
    """The chief runs the program. The other two do so too, or only serve."""
    roles = ["chief", "worker", "ps" if "ps" in kind else "worker"]
    cluster = {role: [] for role in roles}
    for role, ip in zip(roles, hosts.ips, strict=False):
        cluster[role].append(net.join(ip, programs.PORTS[0]))
    (hosts.folder / "cluster.yml").write_text(json.dumps(cluster))
    nodes = []
    with open(hosts.folder / f"{kind}.log", "w") as log:
        for host, role in enumerate(roles):
            action = "serve" if host and "ps" in kind else "run"
            command = ["env", f"SPARK_TF_RUNNER_TOKEN={TOKEN}", sys.executable]
            command += ["-m", "spark_tf_runner", action, "--cluster", "cluster.yml"]
            command += ["--role", role, "--index", str(roles[:host].count(role))]
            command += [programs.__file__, hosts.folder, kind] * (action == "run")
            nodes.append(hosts.start(host, *command, stdout=log, stderr=log))
    found = watch(hosts, kind, nodes[0])
    assert nodes[0].wait(30) == 0
    for node in nodes[1:]:
        node.terminate()
        node.wait(30)
    found.log = (hosts.folder / f"{kind}.log").read_text()
    return found


@pytest.fixture(scope="module")
def usual(request):
    with relayed_hosts(request) as hosts:
        return {kind: as_nodes(hosts, kind) for kind in NODES} | on_spark(hosts, ON_SPARK)


@pytest.fixture(scope="module")
def more(request):
    with relayed_hosts(request) as hosts:
        return on_spark(hosts, MORE_ON_SPARK)


@pytest.fixture
def run(request):
    return request.getfixturevalue("more" if request.param in MORE_ON_SPARK else "usual")[
        request.param
    ]


def of(*kinds):
    cases = [pytest.param(x, marks=[pytest.mark.sweep] * (x in MORE_ON_SPARK)) for x in kinds]
    return pytest.mark.parametrize("run", cases, indirect=True)


ACROSS_HOSTS = ["mirrored", "ps", "standing", *NODES]


@of(*ACROSS_HOSTS, "ps plain")
def test_every_port_that_a_stranger_reaches_asks_for_the_token(run):
    assert set(run.answers.values()) <= {"TLS", "nothing"}, run.answers
    assert "TLS" in run.answers.values()


@of("local ps", "local mirrored")
def test_local_mode_answers_no_other_host_at_all(run):
    assert set(run.answers.values()) == {"nothing"}


@of("local ps open")
def test_open_ports_lets_the_stranger_reach_each_of_tensorflows_servers(run):
    is_ipv4 = [not address.startswith("[") for address, x in run.answers.items() if x == "open"]
    assert sum(is_ipv4) == 5


@of("mirrored", "node mirrored", "local mirrored")
def test_a_run_on_cpus_has_no_server_that_listens_on_all_interfaces(run):
    assert not {"*", "0.0.0.0", "::"} & set(map(net.host_of, run.bound))


@of(*ACROSS_HOSTS, "local ps", "mirrored plain", "ps plain")
def test_junk_and_silent_connections_neither_stop_nor_swell_the_run(run):
    assert run.result["weights"] == [-programs.VALUE]
    assert not run.result.get("warnings")
    assert run.more_bytes < 32 << 20 and run.more_threads < 20


@of(*ACROSS_HOSTS)
def test_the_relay_sees_no_weight_row_or_result(run):
    assert len(run.seen) > 8 * 4 * programs.WIDTH
    assert not any(mark in run.seen for mark in programs.tensor_marks())
    assert programs.text_mark().encode() not in run.seen


@of("mirrored plain", "ps plain")
def test_without_encryption_the_relay_sees_tensors_and_nothing_else(run):
    assert any(mark in run.seen for mark in programs.tensor_marks())
    assert programs.text_mark().encode() not in run.seen


@of("mirrored replay", "standing replay")
def test_replayed_bytes_end_the_run_with_a_named_error(run):
    assert re.match(r"Bytes on their way from 10\.77.*changed or replayed", run.result["error"])


@of("mirrored change restart", "ps change restart")
def test_after_a_changed_byte_a_restart_gives_the_right_model(run):
    assert "changed or replayed" in run.result["warnings"][0]
    assert (run.result["attempt"], run.result["weights"]) == (1, [-programs.VALUE])


@of(*NODES)
def test_the_token_is_in_no_log_or_command_line_and_not_on_the_wire(run):
    assert TOKEN not in run.log + run.command_lines and TOKEN.encode() not in run.seen
