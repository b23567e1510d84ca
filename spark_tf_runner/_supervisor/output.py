"""Turning a worker's bytes into numbered lines, in bounded memory."""

from __future__ import annotations

import codecs
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

MAX_LINE = 1 << 14
TAIL_CHARS = 1 << 18

_NOISE = re.compile(
    r"""^(
        I\d{4}\ [\d:.]+\ +\d+\ \S+:\d+\]                      # C++ INFO lines, in both formats
      | \d{4}-\d\d-\d\d\ [\d:.]+:\ I\ \S+:\d+\]
      | (INFO:tensorflow|INFO:absl):
      | WARNING:\ All\ log\ messages\ before\ absl::InitializeLog
      | To\ enable\ the\ following\ instructions:
      | ([WE]\d{4}\ |\d{4}-\d\d-\d\d\ [\d:.]+:\ [WE]\ ).*(
            Unable\ to\ register\ cu | computation\ placer\ already | TF-TRT\ Warning
          | failed\ call\ to\ cuInit | OUT_OF_RANGE:\ End\ of\ sequence )
    )""",
    re.VERBOSE,
)
_REST_OF_NOISE = re.compile(r"=== Source Location Trace: === ?|\S+\.(cc|h):\d+|/job:\S+|")
# Keep colours; drop cursor moves, titles and whatever else would act on the caller's terminal.
_CONTROL = re.compile(r"\x1b\][^\x07\x1b]*\x07?|\x1b\[[0-9;?]*[A-Za-ln-z]|\x1b(?!\[)|[\x00-\x08]")


def _last_drawn(text: str) -> str:
    """What a progress bar that redraws with carriage returns leaves on the line."""
    return text.rstrip("\r").rpartition("\r")[2]


class LineSplitter:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = ""
        self._in_noise = False

    def feed(self, data: bytes, *, final: bool = False) -> list[str]:
        *lines, pending = (self._pending + self._decoder.decode(data, final)).split("\n")
        self._pending = _last_drawn(pending) + "\r" * pending.endswith("\r")
        if self._pending and (final or len(self._pending) > MAX_LINE):
            lines.append(self._pending)
            self._pending = ""
        whole: list[str] = []
        for line in lines:
            text = _CONTROL.sub("", _last_drawn(line))
            continues = self._in_noise and _REST_OF_NOISE.fullmatch(text)
            self._in_noise = bool(continues or _NOISE.match(text))
            if not self._in_noise:
                whole += [text[at : at + MAX_LINE] for at in range(0, len(text) or 1, MAX_LINE)]
        return whole


class Tail:
    """The newest lines, each as [number, stream, text]."""

    def __init__(self) -> None:
        self._lines: deque[list[Any]] = deque()
        self._size = 0

    def extend(self, lines: Iterable[list[Any]]) -> None:
        for line in lines:
            self._lines.append(line)
            self._size += len(line[2]) + 16
        while self._size > TAIL_CHARS:
            self._size -= len(self._lines.popleft()[2]) + 16

    def lines(self) -> list[list[Any]]:
        return list(self._lines)


class Output:
    """Both streams of one rank. New lines go to `forward`."""

    def __init__(self, forward: Callable[[list[list[Any]]], None]) -> None:
        self._forward = forward
        self._lock = threading.Lock()
        self._tail = Tail()
        self._count = 0
        self.last_written = 0.0

    def follow(self, stream: str, chunks: Iterable[bytes]) -> None:
        splitter = LineSplitter()
        for chunk in chunks:
            self.last_written = time.monotonic()
            self.add(stream, splitter.feed(chunk))
        self.add(stream, splitter.feed(b"", final=True))

    def add(self, stream: str, texts: list[str]) -> None:
        if texts:
            with self._lock:
                lines = [[self._count + at, stream, text] for at, text in enumerate(texts)]
                self._count += len(lines)
                self._tail.extend(lines)
                self._forward(lines)

    def tail(self) -> list[list[Any]]:
        with self._lock:
            return self._tail.lines()
