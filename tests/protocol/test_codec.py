"""Messages as JSON, and the version of the protocol."""

import dataclasses
import enum
import hashlib
import math
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_tf_runner._protocol import Message, codec, events, messages

pytestmark = pytest.mark.fast
# A digest of the names and types of all fields, for each version of the protocol.
SHAPES = {2: "c4c98304a618", 3: "8acd576a12ed", 4: "61876e24a821", 5: "9993fb17139d"}
MESSAGES = [each for each in codec.CLASSES.values() if issubclass(each, Message)]


def values_of(kind):
    """A strategy for a type that a message can hold."""
    parts = typing.get_args(kind)
    if kind is events.Event:
        return st.one_of(*map(values_of, kind.__subclasses__()))
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        fields = {each.name: values_of(hints[each.name]) for each in dataclasses.fields(kind)}
        return st.builds(kind, **fields)
    if typing.get_origin(kind) is list:
        return st.lists(values_of(parts[0]), max_size=2)
    if typing.get_origin(kind) is dict:
        return st.dictionaries(st.text(max_size=5), values_of(parts[1]), max_size=2)
    if parts:
        return st.one_of(*map(values_of, parts))
    if kind is float or not isinstance(kind, type):  # The latter is a nested metric value.
        return st.floats(allow_nan=False)
    return st.from_type(kind)


@pytest.mark.parametrize("kind", MESSAGES, ids=lambda kind: kind.__name__)
@settings(max_examples=3)
@given(st.data())
def test_a_message_comes_back_equal(kind, data):
    message = data.draw(values_of(kind))
    assert codec.decode(*codec.encode(message)) == message


@pytest.mark.parametrize("name", ["dict", "bytes", "Failure", "\udc80"])
def test_a_metric_may_have_any_name(name):
    message = events.Reported({name: 0.5})
    assert codec.decode(codec.to_text(message)) == message


def test_a_loss_that_is_not_finite_travels():
    back = codec.decode(codec.to_text(events.Reported({"a": math.nan, "b": -math.inf})))
    assert repr(back.metrics) == "{'a': nan, 'b': -inf}"


@pytest.mark.parametrize(
    "text", ['{"Popen": {}}', '{"Hello": {}}', '{"Done": {"x": 1}}', '{"Cause": "lost"}', "{}", "1"]
)
def test_json_that_is_not_a_message_is_refused(text):
    with pytest.raises(codec.BadMessageError):
        codec.decode(text)


def test_the_version_is_raised_whenever_a_message_changes():
    def shape(kind):
        if issubclass(kind, enum.Enum):
            return [member.value for member in kind]
        return [(each.name, each.type) for each in dataclasses.fields(kind)]

    described = repr([(name, shape(kind)) for name, kind in sorted(codec.CLASSES.items())])
    digest = hashlib.sha256(described.encode()).hexdigest()[:12]
    assert SHAPES[messages.VERSION] == digest, "Raise messages.VERSION, and add it to SHAPES."
