"""Scoring a task's rows in a child process, which sees only the GPU that Spark gave that task.

Spark reuses a Python process for tasks with other GPUs, but CUDA reads CUDA_VISIBLE_DEVICES only
once. So that process leaves CUDA alone, and keeps a child for as long as its GPU stays the same.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import subprocess
import sys
import traceback
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from spark_tf_runner._protocol import python_command
from spark_tf_runner.errors import ConfigError, RunnerError

if TYPE_CHECKING:
    import pyarrow as pa

    from spark_tf_runner._data.prediction.scoring import Scorer


class _Child:
    """It ends when its connection closes, and so also when Spark kills its parent."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.variables = variables
        self._model_key: uuid.UUID | None = None
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                python_command.calling_main(__name__, str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **variables},
            )

    def _ask(self, question: object) -> object:
        try:
            self._connection.send(question)
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise RunnerError(
                f"The process that scores on GPU {self.variables['CUDA_VISIBLE_DEVICES']} ended "
                f"with code {self._process.wait()}. Its output is in the executor's log. If it ran "
                "out of memory, lower batch_size."
            ) from None
        if isinstance(answer, RunnerError):
            raise answer
        return answer

    def score(self, scorer: Scorer, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        model = b"" if scorer.model_key == self._model_key else scorer.fetch_model()
        self._ask(replace(scorer, fetch_model=functools.partial(bytes, model)))
        self._model_key = scorer.model_key
        for rows in filter(len, batches):
            yield scorer.with_output(rows, self._ask(rows))
        self._ask(None)

    def end(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()


_idle: list[_Child] = []  # At most one.


def score(
    scorer: Scorer, batches: Iterable[pa.RecordBatch], variables: Mapping[str, str]
) -> Iterator[pa.RecordBatch]:
    """Yield the scored batches from a process that was started with these variables."""
    if _idle and _idle[0].variables != variables:
        _idle.pop().end()
    child = _idle.pop() if _idle else _Child(variables)
    try:
        yield from child.score(scorer, batches)
    except BaseException:  # The task may also have stopped reading.
        child.end()
        raise
    _idle.append(child)


def main() -> None:
    with Connection(int(sys.argv[1])) as parent:
        try:
            while True:
                scorer: Scorer = parent.recv()
                scorer.predictor()
                parent.send(None)
                for scored in scorer.score_here(iter(parent.recv, None)):
                    parent.send(scored.columns[-1])
                parent.send(None)
        except EOFError:
            return
        except ConfigError as error:
            parent.send(error)
        except Exception:
            parent.send(RunnerError(traceback.format_exc()))
