"""What a process does before it starts one of TensorFlow's servers, so that it stays closed."""

from __future__ import annotations

import json
import os
import subprocess
import threading
from collections.abc import Collection
from dataclasses import asdict, dataclass, field

from spark_tf_runner._patches import Patches, environment
from spark_tf_runner._protocol import auth_socket, codec, messages, net, ports, python_command
from spark_tf_runner._protocol.failure import Cause, Failure
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._tunnels import gate, names, process

_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")  # In the order that gRPC tries.


@dataclass
class ClosedPorts:
    """The gates and tunnels of this process's servers. The tunnels end when `patches` closes.

    Attributes:
        are_open: Whether the user has asked for open ports. Then there are no gates or tunnels.
        start_timeout: How long another host's server may take to start.
    """

    credentials: Credentials
    are_open: bool
    start_timeout: float
    patches: Patches
    _in_use: set[int] = field(default_factory=set)

    def name_for(self, address: str, cluster: Collection[str]) -> str:
        """The address at which gRPC reaches a closed server, in a cluster of these addresses."""
        if self.are_open:
            return address
        if _needs_tunnels(cluster):
            return names.tunnelled(names.real(address))
        return net.join(net.LOOPBACK, net.port_of(address))

    def close(self, port: int, cluster: Collection[str]) -> None:
        """Put a gate on the port, for a server that is about to start in such a cluster."""
        if port in self._in_use:
            return
        gate.require_free(port)
        if not self.are_open:
            self._put_gate(port, cluster)
        self._in_use.add(port)

    def _put_gate(self, port: int, cluster: Collection[str]) -> None:
        gates = gate.open_gate(port)
        self.patches.callback(gate.ignore_other_hosts, gates)
        changes = dict(gate.SHARING)
        with ports.listen(net.LOOPBACK, self.credentials.ports) as entrance:
            self._start_process(port, [each.fileno() for each in gates], entrance.fileno())
            if _needs_tunnels(cluster):
                changes["grpc_proxy"] = f"http://{net.join(*entrance.getsockname())}"
            else:
                gate.ignore_other_hosts(gates)
        self.patches.enter_context(environment(changes))

    def wait_for(self, addresses: Collection[str]) -> None:
        """Raise unless these servers answer. TensorFlow itself would wait without end."""
        for address in () if self.are_open else map(names.real, addresses):
            host, port = net.host_of(address), net.port_of(address)
            if not net.is_this_host(host):
                auth_socket.wait_for_peer(host, port, self.credentials, self.start_timeout)

    def _start_process(self, port: int, gates: list[int], entrance: int) -> None:
        own, is_ending = self.credentials, threading.Event()
        next_proxy = next((os.environ[x] for x in _PROXY_VARIABLES if x in os.environ), "")
        setup = process.Setup(port, gates, entrance, own.encrypts_tensors, own.token, next_proxy)
        child = subprocess.Popen(
            python_command.calling_main(process.__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[*gates, entrance],
            text=True,
        )
        print(json.dumps(asdict(setup)), file=child.stdin, flush=True)

        def follow() -> None:
            with child:
                for line in child.stdout or ():
                    if line.startswith('{"Failed"'):  # A sitecustomize may print too.
                        own.report(codec.from_text(line, messages.Failed).failure)
            if not is_ending.is_set():
                text = (
                    f"The process that holds the tunnels of port {port} ended with status "
                    f"{child.returncode}. Check whether its host ran out of memory."
                )
                own.report(Failure(Cause.LOST, text))

        def end() -> None:
            is_ending.set()
            child.kill()
            follower.join()

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        self.patches.callback(end)


def _needs_tunnels(cluster: Collection[str]) -> bool:
    ips = (net.resolve(net.host_of(names.real(each))) for each in cluster)
    return not all(ip is not None and net.is_loopback(ip) for ip in ips)
