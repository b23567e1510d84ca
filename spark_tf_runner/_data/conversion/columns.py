"""Finding a column, or a field inside one, by its name as Spark would."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from spark_tf_runner.errors import ConfigError

# The way to a value inside a row: the column's position, then at each level either the position of
# a struct's field or ITEMS, which stands for the items of a list.
ColumnPath = tuple[int, ...]
ITEMS = -1

_NAME_PART = r"`(?:[^`]|``)*`|[^.`]+"
_MAX_LISTED = 12
_MOST_SHOWN, _LONGEST_SHOWN = 3, 200


class Column(NamedTuple):
    """A column or a field. If it holds lists, `path` and `type` are those of their items."""

    name: str
    path: ColumnPath
    type: pa.DataType
    fill: object = None  # The value for its nulls.


def path_text(path: ColumnPath) -> str:
    """Return the path as `RowSummary` spells it, such as `2/-1`."""
    return "/".join(map(str, path))


def list_paths(column: Column) -> list[str]:
    """Return the path of each list that the column's values lie in, from the outermost."""
    return [path_text(column.path[:at]) for at, step in enumerate(column.path) if step == ITEMS]


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def is_vector(kind: pa.DataType) -> bool:
    """Return whether this is how Arrow holds an ML vector, dense or sparse."""
    fields = ["type", "size", "indices", "values"]
    return bool(pa.types.is_struct(kind) and [each.name for each in kind] == fields)


def is_record(kind: pa.DataType) -> bool:
    """Return whether this is a struct of the user's own, whose fields can be named."""
    return bool(pa.types.is_struct(kind)) and not is_vector(kind)


def is_whole(kind: pa.DataType) -> bool:
    """Return whether it holds whole numbers. A database's ids often come as `decimal(20, 0)`."""
    return bool(pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0))


def is_real(kind: pa.DataType) -> bool:
    """Return whether values of this type become floating-point numbers."""
    is_fraction = pa.types.is_decimal(kind) and not is_whole(kind)
    return bool(pa.types.is_floating(kind) or is_fraction or is_vector(kind))


def short_values(batch: pa.RecordBatch, at: int, names: Sequence[str] = ()) -> str:
    """Return a row's first few ids and short texts, in brackets, by which a user can find it."""
    shown = []
    for name, column in zip(names or batch.schema.names, batch.columns, strict=True):
        may_name_it = is_whole(column.type) or column.type in (pa.string(), pa.large_string())
        if may_name_it and len(text := repr(column[at].as_py())) <= _LONGEST_SHOWN:
            shown.append(f"{name}={text}")
    return f" ({', '.join(shown[:_MOST_SHOWN])})" if shown else ""


def split_name(name: str) -> list[str]:
    """Split a name at its dots, except for those inside backticks."""
    if not re.fullmatch(f"(?:{_NAME_PART})(?:\\.(?:{_NAME_PART}))*", name):
        return [name]
    return [
        part[1:-1].replace("``", "`") if part.startswith("`") else part
        for part in re.findall(_NAME_PART, name)
    ]


def _innermost_items(name: str, path: ColumnPath, kind: pa.DataType) -> Column:
    while is_list(kind):
        path, kind = (*path, ITEMS), kind.value_type
    return Column(name, path, kind)


def fields(column: Column) -> Iterator[tuple[str, Column]]:
    """Yield each field of a struct, with its own short name."""
    for at, each in enumerate(column.type):
        name = f"{column.name}.{each.name}" if column.path else each.name
        yield each.name, _innermost_items(name, (*column.path, at), each.type)


def leaves(column: Column) -> Iterator[Column]:
    """Yield the column itself or, if it is a struct, all the fields inside it."""
    if is_record(column.type):
        for _, child in fields(column):
            yield from leaves(child)
    else:
        yield column


def _all_names(column: Column) -> Iterator[str]:
    for _, child in fields(column):
        yield child.name
        if is_record(child.type):
            yield from _all_names(child)


class ColumnIndex:
    """Finds the columns of one schema. Each struct's fields are gone through only once."""

    def __init__(self, schema: pa.Schema, dataframe_name: str) -> None:
        self.dataframe_name, self._names = dataframe_name, schema.names
        self._root = Column("", (), pa.struct(list(schema)))
        self._children: dict[ColumnPath, dict[str, list[tuple[str, Column]]]] = {}

    def _fields_named(self, column: Column, name: str) -> list[Column]:
        """Case counts only where it tells two fields apart."""
        if column.path not in self._children:
            by_name = self._children[column.path] = {}
            for each in fields(column) if not column.path or is_record(column.type) else ():
                by_name.setdefault(each[0].lower(), []).append(each)
        alike = self._children[column.path].get(name.lower(), [])
        return [each for own, each in alike if own == name] or [each for _, each in alike]

    def _descend(self, parts: Sequence[str]) -> Column | None:
        column = self._root
        for part in parts:
            if not (found := self._fields_named(column, part)):
                return None
            if len(found) > 1:
                raise ConfigError(
                    f"{part!r} could be any of {[each.name for each in found]}. "
                    "Rename or drop all but one."
                )
            column = found[0]
        return column

    def _look_up(self, name: object) -> Column | None:
        if not isinstance(name, str):
            raise ConfigError(
                f"A column is given by its name, but got a {type(name).__name__}. "
                "Compute it with withColumn first, and pass that name."
            )
        return self._descend(split_name(name)) or self._descend([name])

    def has(self, name: object) -> bool:
        return self._look_up(name) is not None

    def find(self, name: object) -> Column:
        """Return the column that the user named, or raise a ConfigError that suggests another."""
        if found := self._look_up(name):
            return found
        known = {each.lower(): each for each in _all_names(self._root)}
        if near := difflib.get_close_matches(str(name).lower(), known):
            hint = "Did you mean " + " or ".join(repr(known[each]) for each in near) + "?"
        else:
            more = " and more" * (len(self._names) > _MAX_LISTED)
            hint = f"It has {self._names[:_MAX_LISTED]}{more}."
        raise ConfigError(f"{self.dataframe_name} has no column {name!r}. {hint}")
