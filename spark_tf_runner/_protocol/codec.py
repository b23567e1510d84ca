"""Writing messages as JSON and reading them back. Nothing that is read can run code.

Every JSON object has a single key, which says what its value is: `{"Hello": {"rank": 0, ...}}`
for a dataclass, `{"Cause": "lost"}` for a member of an enum, and `{"dict": {...}}` for a dict.
So a user's metric may have any name. A message may hold one `bytes` value, which is not put in
the JSON but travels beside it.
"""

from __future__ import annotations

import dataclasses
import enum
import json
from typing import TypeVar

from spark_tf_runner._protocol import (
    Message,
    events,
    failure,
    messages,
    row_summary,
    spec,
    topology,
)

_Expected = TypeVar("_Expected")

# Only these classes are ever made from what is read.
CLASSES: dict[str, type] = {
    name: value
    for module in (events, failure, messages, row_summary, spec, topology)
    for name, value in vars(module).items()
    if isinstance(value, enum.EnumMeta)
    or (isinstance(value, type) and dataclasses.is_dataclass(value) and value is not spec.UserCode)
}


class BadMessageError(ConnectionError):
    """The other side sent something that is not a message."""


def _to_json(value: object, attached: list[bytes]) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_to_json(item, attached) for item in value]
    if isinstance(value, dict):
        return {"dict": {key: _to_json(item, attached) for key, item in value.items()}}
    if isinstance(value, bytes) and not attached:
        attached.append(value)
        return {"bytes": None}
    name = type(value).__name__
    if CLASSES.get(name) is not type(value):
        raise TypeError(f"A message cannot hold a {name}.")
    if isinstance(value, enum.Enum):
        return {name: value.value}
    return {name: {key: _to_json(item, attached) for key, item in vars(value).items()}}


def _from_json(value: object, attached: bytes) -> object:
    if isinstance(value, list):
        return [_from_json(item, attached) for item in value]
    if not isinstance(value, dict):
        return value
    ((name, content),) = value.items()
    if name == "bytes":
        return attached
    if isinstance(CLASSES.get(name), enum.EnumMeta):
        return CLASSES[name](content)
    fields = {key: _from_json(item, attached) for key, item in content.items()}
    return fields if name == "dict" else CLASSES[name](**fields)


def encode(message: Message) -> tuple[str, bytes]:
    """The message as JSON, and the bytes that it holds, if any."""
    attached: list[bytes] = []
    text = json.dumps(_to_json(message, attached), separators=(",", ":"))
    return text, attached[0] if attached else b""


def decode(text: str | bytes, attached: bytes = b"") -> Message:
    try:
        message = _from_json(json.loads(text), attached)
    except (ValueError, KeyError, AttributeError, TypeError, RecursionError) as error:
        raise BadMessageError("A message is malformed.") from error
    if not isinstance(message, Message):
        raise BadMessageError(f"A {type(message).__name__} is not a message.")
    return message


def to_text(message: Message) -> str:
    """For a message that holds no bytes."""
    return encode(message)[0]


def from_text(text: str, expected: type[_Expected]) -> _Expected:
    message = decode(text)
    if not isinstance(message, expected):
        raise BadMessageError(f"Expected a {expected.__name__}; got a {type(message).__name__}.")
    return message
