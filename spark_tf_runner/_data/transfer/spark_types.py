"""Spark's column types as Arrow has them, and a way through Arrow for those that it lacks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame
    from pyspark.sql.types import DataType, StructType

_INTERVALS = ("YearMonthIntervalType", "CalendarIntervalType")  # Python's Arrow cannot hold them.


def _parts(kind: DataType) -> Iterator[DataType]:
    """Yield the type, and all the types inside it."""
    yield kind
    inner = [getattr(kind, name, None) for name in ("elementType", "keyType", "valueType")]
    for each in filter(None, [*inner, *(x.dataType for x in getattr(kind, "fields", ()))]):
        yield from _parts(each)


def _repeats_a_name(kind: DataType) -> bool:
    names = getattr(kind, "names", ())
    return len(set(names)) < len(names)


def _has_no_arrow_type(kind: DataType) -> bool:
    return any(type(x).__name__ in _INTERVALS or _repeats_a_name(x) for x in _parts(kind))


def _needs_another_form(kind: DataType) -> bool:
    """Whether Arrow cannot take it as it is. It takes a type of nulls only if nulls are allowed."""
    return _has_no_arrow_type(kind) or any(type(x).__name__ == "NullType" for x in _parts(kind))


def require_arrow_types(name: str, dataframe: DataFrame) -> None:
    """A shard must hold what the DataFrame does, so no column may travel as another type."""
    for field in dataframe.schema:
        if _has_no_arrow_type(field.dataType):
            raise ConfigError(
                f"The column {field.name!r} of {name} is a {field.dataType.simpleString():.200}. "
                "Arrow carries neither intervals of months nor structs with two fields of one "
                "name. Drop the column, or cast it to another type."
            )


def varies_in_size(kind: DataType) -> bool:
    from pyspark.sql import types

    kinds = (types.ArrayType, types.BinaryType, types.MapType, types.StringType)
    return any(isinstance(each, (*kinds, types.UserDefinedType)) for each in _parts(kind))


def _rebuilt(kind: DataType, *, for_arrow: bool) -> DataType:
    """Return the type with nulls allowed. For Arrow, intervals are strings and names are unique."""
    from pyspark.sql import types

    if isinstance(kind, types.ArrayType):
        return types.ArrayType(_rebuilt(kind.elementType, for_arrow=for_arrow))
    if isinstance(kind, types.MapType):
        keys = _rebuilt(kind.keyType, for_arrow=for_arrow)
        if isinstance(keys, types.NullType):  # A key cannot be null, so such a map is empty.
            keys = types.StringType()
        return types.MapType(keys, _rebuilt(kind.valueType, for_arrow=for_arrow))
    if isinstance(kind, types.StructType):
        is_renamed = for_arrow and _repeats_a_name(kind)
        names = [f"{x.name}_{at}" if is_renamed else x.name for at, x in enumerate(kind)]
        kinds = (_rebuilt(each.dataType, for_arrow=for_arrow) for each in kind)
        return types.StructType(list(map(types.StructField, names, kinds)))
    return types.StringType() if for_arrow and type(kind).__name__ in _INTERVALS else kind


def _cast(dataframe: DataFrame, kinds: dict[int, DataType]) -> DataFrame:
    if not kinds:
        return dataframe
    return dataframe.withColumns({f"c{at}": dataframe[f"c{at}"].cast(x) for at, x in kinds.items()})


def carried(dataframe: DataFrame) -> DataFrame:
    """Return the same rows in a form that `mapInArrow` takes.

    The columns are named c0, c1 and so on, since the user's names may repeat or hold dots.
    """
    kinds = {
        at: _rebuilt(field.dataType, for_arrow=True)
        for at, field in enumerate(dataframe.schema)
        if _needs_another_form(field.dataType)
    }
    return _cast(dataframe.toDF(*(f"c{at}" for at in range(len(dataframe.schema)))), kinds)


def restored(dataframe: DataFrame, schema: StructType, *added: str) -> DataFrame:
    """Undo `carried`, for a DataFrame that had this schema and has got more columns since."""
    from pyspark.sql import functions

    kinds = {
        at: _rebuilt(field.dataType, for_arrow=False)
        for at, field in enumerate(schema)
        if _needs_another_form(field.dataType)
    }
    empty = {  # Nothing can be cast to a key without a type.
        f"c{at}": functions.expr(f"if(c{at} IS NULL, NULL, map())")
        for at, field in enumerate(schema)
        if field.dataType.simpleString() == "map<void,void>"
    }
    cast = _cast(dataframe, kinds)
    return (cast.withColumns(empty) if empty else cast).toDF(*schema.names, *added)


def arrow_type(kind: DataType) -> pa.DataType:
    """Return a type that serves to look columns up. A kind that no tensor can hold may differ."""
    import pyarrow as pa
    from pyspark.sql import types
    from pyspark.sql.pandas.types import to_arrow_type

    if isinstance(kind, types.UserDefinedType):
        return arrow_type(kind.sqlType())
    if isinstance(kind, types.ArrayType):
        return pa.list_(arrow_type(kind.elementType))
    if isinstance(kind, types.StructType):
        return pa.struct([(each.name, arrow_type(each.dataType)) for each in kind])
    if isinstance(kind, types.MapType):
        keys = arrow_type(kind.keyType)  # An empty map's have no type, which Arrow does not allow.
        return pa.map_(pa.string() if keys == pa.null() else keys, arrow_type(kind.valueType))
    if isinstance(kind, types.TimestampType):
        return pa.timestamp("us", "UTC")
    if type(kind).__name__ in _INTERVALS:
        return pa.month_day_nano_interval()
    try:
        return to_arrow_type(kind)
    except (AssertionError, TypeError):
        return pa.null()
