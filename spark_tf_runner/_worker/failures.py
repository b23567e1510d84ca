"""Describing an exception for the driver."""

from __future__ import annotations

import base64
import contextlib
import traceback

import cloudpickle

from spark_tf_runner._base.saving import NewAttemptNeeded
from spark_tf_runner._peers.group import PeerLostError
from spark_tf_runner._protocol.auth_socket import NoAnswerError
from spark_tf_runner._protocol.failure import Cause, Failure, memory_limit_hint, users_frames
from spark_tf_runner._tunnels.gate import PortTakenError
from spark_tf_runner.errors import ConfigError

_MAX_TEXT = 1 << 16
_MAX_PICKLE = 1 << 20
# What TensorFlow's collectives and servers raise when a peer has gone.
_CONNECTION_ERRORS = {
    "AbortedError",
    "CancelledError",
    "DeadlineExceededError",
    "InternalError",
    "UnavailableError",
}


def _format(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = users_frames(summary.stack)
    return _clip("".join(summary.format()))


def _clip(text: str) -> str:
    half = _MAX_TEXT // 2
    return text if len(text) <= _MAX_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"


def describe(error: BaseException, rank: int) -> Failure:
    name, text = (
        type(error).__name__,
        _clip("".join(traceback.format_exception_only(error)).strip()),
    )
    if isinstance(error, PortTakenError):
        return Failure(Cause.PORT_TAKEN, text, rank, traceback=_format(error))
    if isinstance(error, NewAttemptNeeded):
        return Failure(Cause.STARTS_OVER, str(error), rank)
    if isinstance(error, NoAnswerError):
        return Failure(Cause.TIMEOUT, str(error), rank)
    if isinstance(error, ConfigError):
        return Failure(Cause.CONFIG, str(error), rank, traceback=_format(error))
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
        text = f"called sys.exit({error.code!r}) before the function returned."
        return Failure(Cause.DIED, text, rank, code, _format(error))
    from_tensorflow = type(error).__module__.startswith("tensorflow.")
    collateral = isinstance(error, PeerLostError) or (
        from_tensorflow and name in _CONNECTION_ERRORS
    )
    if isinstance(error, MemoryError) or (from_tensorflow and name == "ResourceExhaustedError"):
        text += memory_limit_hint()
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    exception = base64.b64encode(pickled).decode() if len(pickled) <= _MAX_PICKLE else ""
    return Failure(Cause.RAISED, text, rank, None, _format(error), exception, collateral)
