"""The worker's connection to its supervisor."""

from __future__ import annotations

import os
import queue
import socket
import sys
import threading
import time
import traceback

from spark_tf_runner._base.activity import Activity
from spark_tf_runner._protocol import Message, messages
from spark_tf_runner._protocol.failure import users_frames
from spark_tf_runner._protocol.framing import Channel


class SupervisorLink:
    """Its threads answer `ShowStack`, report activity, and end the worker if the link breaks."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._channel = Channel(socket.socket(fileno=descriptor))
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.tell = self._channel.tell
        self.activity = Activity()
        self.chief_done, self.asked_to_save = threading.Event(), threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._report_activity, daemon=True).start()

    def _listen(self) -> None:
        for message in self._channel:
            if isinstance(message, messages.ShowStack):
                frame = sys._current_frames()[threading.main_thread().ident or 0]
                frames = users_frames(traceback.extract_stack(frame))
                self.tell(messages.Stack("".join(traceback.format_list(frames))))
            elif isinstance(message, messages.ChiefDone):
                self.chief_done.set()
            elif isinstance(message, messages.SaveNow):
                self.asked_to_save.set()
            else:
                self._orders.put(message)
        os._exit(1)  # The supervisor is gone.

    def _report_activity(self) -> None:
        while True:
            time.sleep(0.25)
            if self.activity.moved():
                self.tell(messages.Active())

    def wait_for_token(self) -> str:
        token = self._orders.get()
        assert isinstance(token, messages.Token)
        return token.text

    def wait_for_start(self) -> list[messages.RankReady]:
        start = self._orders.get()
        assert isinstance(start, messages.Start)
        return start.ranks

    def is_asked_to_store(self) -> bool:
        """Wait for the supervisor, which asks for the result to be stored or lets the worker go."""
        return isinstance(self._orders.get(), messages.StoreResult)
