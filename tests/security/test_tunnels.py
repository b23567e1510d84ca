"""Gates and tunnels on one host, with an echo server in the place of TensorFlow's."""

import contextlib
import http.client
import os
import queue
import socket
import threading
import urllib.parse

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_tf_runner import ConfigError
from spark_tf_runner._patches import Patches
from spark_tf_runner._protocol import net
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._tunnels import closed_ports, gate, names
from tests import watching

pytestmark = pytest.mark.fast
PROXY = "grpc_proxy"


@pytest.fixture
def port():
    return net.port_of(watching.free_addresses(1)[0])


@contextlib.contextmanager
def echoing(port):
    def echo():
        with listener.accept()[0] as sock:
            sock.sendall(sock.recv(1000))

    with socket.create_server(("", port), reuse_port=True) as listener:
        threading.Thread(target=echo, daemon=True).start()
        yield listener.getsockname()[1]


@pytest.fixture
def closed(monkeypatch):
    """Its `failures` get what it reports. It makes tunnels although all is on loopback."""
    monkeypatch.setattr(closed_ports, "_needs_tunnels", lambda cluster: True)
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    with Patches() as patches:
        failures = queue.SimpleQueue()
        made = closed_ports.ClosedPorts(Credentials("t", failures.put), False, 10, patches)
        made.failures = failures
        yield made


def through_the_proxy(address):
    """Connects as gRPC does."""
    proxy = http.client.HTTPConnection(urllib.parse.urlsplit(os.environ[PROXY]).netloc)
    proxy.set_tunnel(net.host_of(address), net.port_of(address))
    proxy.connect()
    return proxy.sock


@given(st.ip_addresses().map(str) | st.from_regex(r"[a-z_][a-z0-9_.-]{0,20}", fullmatch=True))
def test_a_tunnels_name_gives_the_address_back(host):
    address = net.join(host, 2222)
    name = names.tunnelled(address)
    assert (names.real(name), names.real(address)) == (address, address)
    assert (names.is_tunnelled(name), names.is_tunnelled(address)) == (True, False)
    assert urllib.parse.urlsplit(f"grpc://{name}").port == 2222


def test_a_server_cannot_get_around_the_gate_by_ipv6(port):
    gate.open_gate(port)
    with pytest.raises(OSError, match="in use"):
        socket.create_server(
            ("::", port), family=socket.AF_INET6, dualstack_ipv6=True, reuse_port=True
        )


@pytest.mark.parametrize("are_open", [False, True])
def test_a_port_in_use_is_not_shared(closed, port, are_open):
    closed.are_open = are_open
    taken = pytest.raises(gate.PortTakenError, match=f"needs port {port}")
    with socket.create_server(("", port), reuse_port=True), taken:
        closed.close(port, ())


def test_a_kernel_that_ignores_the_gates_program_stops_each_try(closed, port, monkeypatch):
    monkeypatch.setattr(gate, "_attach", lambda *arguments: None)
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"cannot keep other hosts away.*open_ports=True"):
            closed.close(port, ())


@pytest.mark.parametrize("is_ours", [True, False])
def test_grpc_reaches_our_servers_and_others_through_the_proxy(closed, port, is_ours):
    closed.close(port, ())
    with echoing(port if is_ours else 0) as target:
        address = net.join(net.LOOPBACK, target)
        with through_the_proxy(closed.name_for(address, ()) if is_ours else address) as sock:
            sock.sendall(b"hello")
            assert sock.recv(5) == b"hello"


def test_the_users_own_proxy_still_gets_what_is_not_ours(closed, port, monkeypatch):
    with socket.create_server((net.LOOPBACK, 0)) as theirs:
        monkeypatch.setenv("https_proxy", f"http://me:p%40ss@{net.join(*theirs.getsockname())}")
        closed.close(port, ())
        entrance = urllib.parse.urlsplit(os.environ[PROXY])
        with socket.create_connection((entrance.hostname, entrance.port), 10) as client:
            client.sendall(b"CONNECT localhost:1 HTTP/1.0\r\n\r\n")
            with theirs.accept()[0] as asked:
                request = asked.recv(1000)
                asked.sendall(b"its answer")
                assert client.recv(100) == b"its answer"
    assert request.startswith(b"CONNECT localhost:1 ") and b"Basic bWU6cEBzcw==" in request


def started_by(action):
    before = psutil.Process().children()
    action()
    (process,) = set(psutil.Process().children()) - set(before)
    return process


def test_the_tunnels_end_with_their_owner_and_the_port_stays_closed(closed, port):
    process = started_by(lambda: closed.close(port, ()))
    closed.patches.close()
    assert not process.is_running() and closed.failures.empty()
    assert PROXY not in os.environ and port in watching.listening_ports()


def test_the_death_of_the_tunnels_is_reported(closed, port):
    started_by(lambda: closed.close(port, ())).kill()
    assert f"tunnels of port {port} ended with status -9" in closed.failures.get(timeout=10).message
