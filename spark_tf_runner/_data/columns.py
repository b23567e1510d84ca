"""Finding a column, or a field inside one, as Spark would."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from spark_tf_runner.errors import ConfigError

# The way to a value: the column's position, then a struct field's position or ITEMS for a list.
Route = tuple[int, ...]
ITEMS = -1

_PART = r"`(?:[^`]|``)*`|[^.`]+"
_MAX_LISTED = 12


class Column(NamedTuple):
    name: str
    route: Route
    type: Any


def is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def is_vector(kind: Any) -> bool:
    """Whether this is how Arrow holds an ML vector, dense or sparse."""
    fields = ["type", "size", "indices", "values"]
    return bool(pa.types.is_struct(kind) and [each.name for each in kind] == fields)


def is_record(kind: Any) -> bool:
    return bool(pa.types.is_struct(kind)) and not is_vector(kind)


def split_name(name: str) -> list[str]:
    """Dots separate the parts, except inside backticks."""
    if not re.fullmatch(f"(?:{_PART})(?:\\.(?:{_PART}))*", name):
        return [name]
    return [
        part[1:-1].replace("``", "`") if part.startswith("`") else part
        for part in re.findall(_PART, name)
    ]


def _inside(name: str, route: Route, kind: Any) -> Column:
    while is_list(kind):
        route, kind = (*route, ITEMS), kind.value_type
    return Column(name, route, kind)


def fields(column: Column) -> Iterator[tuple[str, Column]]:
    for at, each in enumerate(column.type):
        name = f"{column.name}.{each.name}" if column.route else each.name
        yield each.name, _inside(name, (*column.route, at), each.type)


def _walk(column: Column, parts: Sequence[str]) -> Column | None:
    if not parts:
        return column
    children = list(fields(column)) if is_record(column.type) or not column.route else []
    found = [each for name, each in children if name == parts[0]]
    found = found or [each for name, each in children if name.lower() == parts[0].lower()]
    if len(found) > 1:
        raise ConfigError(
            f"{parts[0]!r} could be any of {[each.name for each in found]}. "
            "Rename or drop all but one."
        )
    return _walk(found[0], parts[1:]) if found else None


def _names(column: Column) -> Iterator[str]:
    for _, child in fields(column):
        yield child.name
        if is_record(child.type):
            yield from _names(child)


def find(schema: Any, name: Any, frame: str) -> Column:
    """`frame` is what to call the DataFrame in an error."""
    if not isinstance(name, str):
        raise ConfigError(
            f"A column is given by its name, but got a {type(name).__name__}. "
            "Compute it with withColumn first, and pass that name."
        )
    root = Column("", (), pa.struct(list(schema)))
    if found := _walk(root, split_name(name)) or _walk(root, [name]):
        return found
    known = {each.lower(): each for each in _names(root)}
    if near := difflib.get_close_matches(name.lower(), known):
        hint = "Did you mean " + " or ".join(repr(known[each]) for each in near) + "?"
    else:
        hint = f"It has {schema.names[:_MAX_LISTED]}{' and more' * (len(schema) > _MAX_LISTED)}."
    raise ConfigError(f"{frame} has no column {name!r}. {hint}")
