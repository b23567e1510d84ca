"""What each rank does in a run with parameter servers, or in one of servers only."""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
from collections.abc import Callable

import tensorflow as tf

from spark_tf_runner._keras.cluster_servers import sharded_tables
from spark_tf_runner._patches import Patches
from spark_tf_runner._protocol import messages, net, ports
from spark_tf_runner._protocol.spec import EVALUATOR, Program, Spec
from spark_tf_runner._storage.run_storage import require_tensorflow_opens
from spark_tf_runner._tunnels.closed_ports import ClosedPorts
from spark_tf_runner._worker import evaluator
from spark_tf_runner._worker.call_loading import Call
from spark_tf_runner._worker.supervisor_link import SupervisorLink
from spark_tf_runner.context import get_context

_running: list[object] = []  # A server stops when it is collected.


class ServerRole:
    """What one rank does. It is made before the rendezvous, and run after it."""

    def __init__(self, spec: Spec, rank: int) -> None:
        self._spec, self._rank, self._role = spec, rank, spec.roles[rank]
        self.port, self._reservation = 0, contextlib.ExitStack()  # Those of the dispatcher.
        # Without this, a coordinator waits for ever on a call to a worker that has died.
        os.environ.setdefault("GRPC_FAIL_FAST", "use_caller")
        if self._role == "chief" and "data" in spec.roles:
            reserved = self._reservation.enter_context(ports.reserve(net.LOOPBACK, spec.ports))
            self.port = reserved.getsockname()[1]
        elif self._role == "evaluator":
            assert spec.storage_path is not None
            require_tensorflow_opens(spec.storage_path, "The evaluator")
            self._stale = None if spec.attempt else evaluator.newest(spec.storage_path)

    def run(
        self,
        ranks: list[messages.RankReady],
        supervisor: SupervisorLink,
        closed: ClosedPorts,
        load: Callable[[], Call],
        patches: Patches,
    ) -> object:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
        service = tf.data.experimental.service
        cluster = [net.join(each.address.ip, each.address.port) for each in ranks]
        dispatcher = net.join(ranks[0].address.ip, ranks[0].worker.peer_port)
        dispatcher = closed.name_for(dispatcher, cluster)
        if self._role == "chief":
            if self.port:
                self._reservation.close()
                closed.close(self.port, cluster)
                _running.append(service.DispatchServer(service.DispatcherConfig(self.port)))
            return self._coordinate(resolver, dispatcher, supervisor, load, patches)
        if self._role == "data":
            mine = cluster[self._rank]
            closed.close(net.port_of(mine), cluster)
            config = service.WorkerConfig(
                dispatcher, closed.name_for(mine, cluster), net.port_of(mine)
            )
            _running.append(service.WorkerServer(config))
        elif self._role != "evaluator":
            place = (resolver.cluster_spec(), resolver.task_type, resolver.task_id)
            _running.append(tf.distribute.Server(*place, protocol="grpc"))
        supervisor.tell(messages.Running())
        if self._role == "evaluator":
            evaluate = load()[1][EVALUATOR]
            assert callable(evaluate)
            evaluator.follow(evaluate, self._stale, supervisor.chief_done)
        elif self._spec.program is Program.SERVERS:
            threading.Event().wait()
        return None  # The process, and with it the server, lives until all ranks are done.

    def _coordinate(
        self,
        resolver: tf.distribute.cluster_resolver.ClusterResolver,
        dispatcher: str,
        supervisor: SupervisorLink,
        load: Callable[[], Call],
        patches: Patches,
    ) -> object:
        context = get_context()
        partitioner = None
        if pickled := self._spec.variable_partitioner:
            partitioner = sharded_tables.Partitioner(pickle.loads(bytes.fromhex(pickled)))
            sharded_tables.install(partitioner, patches)
        strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
        context.coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        context.data_service = f"grpc://{dispatcher}" if self.port else None
        supervisor.tell(messages.Running())
        with strategy.scope():
            function, kwargs = load()
            kwargs.pop(EVALUATOR, None)
            result = function(**kwargs)
            context.coordinator.join()  # A step that is still queued may fail, or change weights.
        return result
