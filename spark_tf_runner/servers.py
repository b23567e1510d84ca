"""TensorFlow servers that stay up while the caller's own process drives them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from spark_tf_runner._base.options import Options, seconds, whole_number
from spark_tf_runner._driver.server_group import ServerGroup
from spark_tf_runner._launch.size_policy import Demand
from spark_tf_runner._patches import Patches, environment
from spark_tf_runner._protocol import net
from spark_tf_runner._protocol.ports import to_text
from spark_tf_runner._protocol.tls import Credentials

if TYPE_CHECKING:
    import tensorflow as tf

    from spark_tf_runner._launch.spark.session import ClassicOrConnect

__all__ = ["start_servers"]


@dataclass(frozen=True)
class _Servers:
    """What `start_servers` gives: a `tf.train.ClusterSpec`, and a resolver for it."""

    cluster_spec: tf.train.ClusterSpec
    resolver: tf.distribute.cluster_resolver.ClusterResolver


@contextlib.contextmanager
def start_servers(
    num_workers: int,
    num_ps: int = 0,
    *,
    lifetime: float = 3600,
    local_mode: bool = False,
    use_gpu: bool | None = None,
    gpu_resource_name: str = "gpu",
    spark: ClassicOrConnect | None = None,
    env: Mapping[str, str] | None = None,
    start_timeout: float = 120,
    logs: Literal["chief", "all", "none"] = "chief",
    keep_warm: float = 300,
    cpus_per_slot: int | None = None,
    ports: range | None = None,
    encrypt: bool | None = None,
    open_ports: bool = False,
) -> Iterator[_Servers]:
    """Keep servers up until the block ends, `lifetime` seconds pass or this process dies.

    The other arguments are those of `ParameterServerRunner`.
    """
    workers = whole_number("num_workers", num_workers, 1)
    demand = Demand(workers, ("worker",) * workers + ("ps",) * whole_number("num_ps", num_ps, 0))
    options = Options.among(locals())
    group = ServerGroup(demand, options, spark)
    with group.up(seconds("lifetime", lifetime)) as cluster, Patches() as patches:
        hosts = [net.host_of(address) for job in cluster.values() for address in job]
        here = net.source_toward(hosts[0]) or net.LOOPBACK
        fail_fast = {"GRPC_FAIL_FAST": os.environ.get("GRPC_FAIL_FAST", "use_caller")}
        proxies = net.without_proxy([*hosts, here], os.environ)
        patches.enter_context(environment({**proxies, **fail_fast}))

        import tensorflow as tf

        from spark_tf_runner._keras.cluster_servers import server_client, servers
        from spark_tf_runner._tunnels.closed_ports import ClosedPorts

        credentials = Credentials(
            group.token, group.fail, options.encrypt is not False, to_text(ports)
        )
        closed = ClosedPorts(credentials, options.open_ports, options.start_timeout, patches)
        servers.install(closed, (), patches)
        group.when_down(server_client.install(patches))
        spec = tf.train.ClusterSpec(cluster)
        accelerators = {"GPU": 1} if group.has_gpus else None
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            spec, cluster["worker"][0], num_accelerators=accelerators, rpc_layer="grpc"
        )
        yield _Servers(spec, resolver)
