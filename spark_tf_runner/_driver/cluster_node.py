"""Starting this machine's part of a cluster that someone else laid out."""

from __future__ import annotations

import os
import socket

from spark_tf_runner._base.log import log
from spark_tf_runner._base.options import Options
from spark_tf_runner._driver.server_group import ServerGroup
from spark_tf_runner._launch.size_policy import Demand
from spark_tf_runner._peers import given_cluster
from spark_tf_runner._protocol import auth_socket, net
from spark_tf_runner._protocol.topology import GivenTopology, Topology
from spark_tf_runner.cluster import ClusterConfig
from spark_tf_runner.errors import ConfigError

_SHORTEST_TOKEN = 32  # A stranger can test guesses at leisure against a node's certificate.


def _shared_token(config: ClusterConfig, options: Options) -> str:
    """The token that the user has given the nodes, or "" if they can do without."""
    token = os.environ.get(auth_socket.TOKEN_VARIABLE, "").strip()
    if 0 < len(token) < _SHORTEST_TOKEN:
        raise ConfigError(
            f"{auth_socket.TOKEN_VARIABLE} has fewer than {_SHORTEST_TOKEN} characters, so it "
            f"could be guessed. {given_cluster.HOW_TO_MAKE_A_TOKEN}"
        )
    if not (token or options.open_ports):
        try:
            given_cluster.require_one_host([x for role in config.cluster.values() for x in role])
        except ConfigError as error:
            raise ConfigError(f"{error} For plain TensorFlow peers, pass --open-ports.") from None
    return token


def _own_address(config: ClusterConfig) -> str | None:
    """This node's address, if it has one. A clash is refused, since TensorFlow would only wait."""
    owners: dict[str, str] = {}
    for role, addresses in config.cluster.items():
        for index, address in enumerate(addresses):
            same = address.lower().replace("localhost:", f"{net.LOOPBACK}:")
            if (owner := owners.setdefault(same, f"{role} {index}")) != f"{role} {index}":
                raise ConfigError(
                    f"{owner} and {role} {index} both have the address {address}. "
                    "Give each node a port of its own."
                )
    if config.role not in config.cluster:
        return None
    mine = config.cluster[config.role][config.index]
    try:
        socket.create_server(("", net.port_of(mine))).close()
    except OSError as error:
        why = os.strerror(error.errno or 0).lower()
        raise ConfigError(
            f"{config.role} {config.index} cannot listen at {mine}: {why}. "
            "Stop what holds that port, or give the node another."
        ) from None
    return mine


class ClusterNode(ServerGroup):
    def __init__(self, config: ClusterConfig, options: Options) -> None:
        super().__init__(Demand(1), options, None)
        self._config, self._address = config, _own_address(config)
        shared = _shared_token(config, options)
        self._token, self._shares_token = shared or self._token, bool(shared)

    def _topology(self, roles: list[str]) -> Topology:
        return GivenTopology(roles, self._config._as_json(), self._shares_token)

    def serve(self, lifetime: float | None) -> None:
        if self._address is None:
            raise ConfigError(
                "serve needs this node's address. Pass --cluster with --role and --index, or set "
                "TF_CONFIG."
            )
        with self.up(lifetime):
            who = "clients on this host, and nodes that hold the cluster's token"
            who = "anyone who reaches it" if self._options.open_ports else who
            place = (self._config.role, self._config.index, self._address)
            log.info("Serving as %s %d at %s. It answers %s.", *place, who)
            self.wait()
