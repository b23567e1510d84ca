"""A supervisor's connection to the coordinator."""

from __future__ import annotations

import threading
from collections.abc import Callable

from spark_tf_runner._protocol import Message, auth_socket, messages, net, ports
from spark_tf_runner._protocol.spec import Spec
from spark_tf_runner._protocol.tls import Credentials
from spark_tf_runner._supervisor.coordination import liveness


class CoordinatorLink:
    """Passes the coordinator's messages to `post`, and a `Stop` if the coordinator is lost."""

    def __init__(
        self,
        spec: Spec,
        credentials: Credentials,
        hello: messages.Hello,
        chief: messages.RankAddress,
        post: Callable[[Message], None],
        was_active: Callable[[], bool],
    ) -> None:
        try:
            self._channel = auth_socket.connect(
                chief.ip, chief.coordinator_port, credentials, spec.start_timeout
            )
        except OSError as error:
            # A host that answers so has nothing at that port, unless a firewall speaks for it.
            is_gone = isinstance(error, ConnectionRefusedError | ConnectionResetError)
            either = f"Rank 0 on {chief.host} went away, or a firewall is in the way. "
            raise ConnectionError(
                f"{either * is_gone}Rank {hello.rank} cannot reach rank 0 on {chief.host} at "
                f"{net.join(chief.ip, chief.coordinator_port)}: {error}. "
                f"Allow TCP between the executors' hosts on {ports.describe(spec.ports)}."
            ) from error
        self.tell = self._channel.tell
        self._chief_host = chief.host
        self._post = post
        self._was_active = was_active
        self._silence = 0.0
        self.tell(hello)
        threading.Thread(target=self._receive_all, daemon=True).start()
        self._ticker = liveness.Ticker(self._tick)

    def _receive_all(self) -> None:
        for message in self._channel:
            self._silence = 0
            if not isinstance(message, messages.Heartbeat):
                self._post(message)
        self._report_loss(silent=False)

    def _tick(self, seconds: float) -> None:
        self.tell(messages.Heartbeat(self._was_active()))
        self._silence += seconds
        if self._silence > liveness.SILENCE_SECONDS:
            self._report_loss(silent=True)

    def _report_loss(self, *, silent: bool) -> None:
        self._post(messages.Stop(liveness.lost(0, self._chief_host, silent=silent)))

    def close(self) -> None:
        self._ticker.stop()
        self._channel.close()
