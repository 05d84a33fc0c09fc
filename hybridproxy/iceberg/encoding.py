"""How a ClickHouse type is stored in Iceberg, so that other engines read true values.

    UInt64     ->  decimal(20, 0)
    Enum8(..)  ->  string            toString(x)

The way back is sql/casts.py.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from pyiceberg import types as ice

from hybridproxy.errors import HybridError
from hybridproxy.sql.types import Type

_SCALARS: dict[str, ice.IcebergType] = {
    name: stored
    for names, stored in [
        ("Bool", ice.BooleanType()),
        ("Int8 Int16 Int32 UInt8 UInt16", ice.IntegerType()),
        ("Int64 UInt32", ice.LongType()),
        ("UInt64", ice.DecimalType(20, 0)),
        ("BFloat16 Float32", ice.FloatType()),
        ("Float64", ice.DoubleType()),
        ("Date Date32", ice.DateType()),
        ("DateTime DateTime64", ice.TimestamptzType()),
        ("String Enum8 Enum16 UUID IPv4 IPv6", ice.StringType()),
        ("Int128 Int256 UInt128 UInt256 Decimal", ice.StringType()),
        ("FixedString AggregateFunction", ice.BinaryType()),
    ]
    for name in names.split()
}
_BYTES = ("String", "FixedString")


class UnstorableError(HybridError):
    """The values would not read back as they are."""


def iceberg_type(kind: Type, *, binary: bool, ids: Iterator[int] | None = None) -> ice.IcebergType:
    """`binary` is for a column whose strings are not all UTF-8."""
    ids, core = ids or itertools.count(1), kind.core
    if core.is_container and core.args and not kind.nullable:
        inner = [iceberg_type(each, binary=binary, ids=ids) for each in core.args]
        required = [not each.nullable for each in core.args]
        if core.name == "Array":
            return ice.ListType(next(ids), inner[0], required[0])
        if core.name == "Map":
            return ice.MapType(next(ids), inner[0], next(ids), inner[1], required[1])
        names = core.fields or [str(place + 1) for place in range(len(inner))]
        return ice.StructType(*map(ice.NestedField, ids, names, inner, required))
    if core.name == "Decimal" and int(core.parameters[0]) <= 38:
        return ice.DecimalType(*map(int, core.parameters))
    if core.scale > 6:
        return ice.LongType()
    if core.name == "String" and binary:
        return ice.BinaryType()
    if core.name not in _SCALARS:
        raise UnstorableError(f"Iceberg has no type from which {kind} reads back unchanged")
    return _SCALARS[core.name]


def split_types(kind: Type) -> list[ice.IcebergType]:
    """The types of the readable field and of the exact one, for a column that needs both."""
    if kind.is_opaque:
        return [ice.StringType(), ice.BinaryType()]
    return [ice.TimestamptzType(), ice.LongType()] if kind.needs_exact_field else []


def encode_readable(sql: str, kind: Type) -> str:
    if kind.is_opaque:
        return f"toValidUTF8(ifNull(toJSONString({sql}), 'null'))"
    return f"toDateTime64({sql}, 6, 'UTC')"


def encode_exact(sql: str, kind: Type) -> str:
    """The state of any() is the one binary form of a value that SQL can also read back."""
    if kind.is_opaque:
        return f"CAST(initializeAggregation('anyState', tuple({sql})), 'String')"
    return f"reinterpretAsInt64({sql})"


def is_utf8(sql: str, kind: Type, depth: int = 0) -> str:
    """A condition that is false if some String in the value is not UTF-8; empty if it has none."""
    core, item = kind.core, f"_item{depth}"
    if core.name == "String":
        return f"ifNull(isValidUTF8({sql}), 1)"
    checks = []
    for place, inner in enumerate(core.args, 1):
        if core.name == "Tuple":
            checks.append(is_utf8(f"tupleElement({sql}, {place})", inner, depth))
        elif check := is_utf8(item, inner, depth + 1):
            checks.append(f"arrayAll({item} -> {check}, {_arrays(sql, core)[place - 1]})")
    return " AND ".join(filter(None, checks))


def encode(sql: str, kind: Type, stored: ice.IcebergType, depth: int = 0) -> str:
    """An expression whose Arrow form casts to `stored`, which another writer may have chosen."""
    core, item = kind.core, f"_item{depth}"

    def each(array: str, inner: Type, wanted: ice.IcebergType) -> str:
        encoded = encode(item, inner, wanted, depth + 1)
        return array if encoded == item else f"arrayMap({item} -> {encoded}, {array})"

    if core.name == "Array" and isinstance(stored, ice.ListType):
        return each(sql, core.args[0], stored.element_type)
    if core.name == "Map" and isinstance(stored, ice.MapType):
        arrays = _arrays(sql, core)
        encoded = list(map(each, arrays, core.args, [stored.key_type, stored.value_type]))
        return sql if encoded == arrays else f"mapFromArrays({', '.join(encoded)})"
    if core.name == "Tuple" and isinstance(stored, ice.StructType):
        names = [field.name for field in stored.fields]
        if len(names) == len(core.args):
            by_name = set(names) == set(core.fields)
            places = list(map(core.fields.index, names) if by_name else range(len(names)))
            elements = (
                encode(f"tupleElement({sql}, {at + 1})", core.args[at], field.field_type, depth)
                for at, field in zip(places, stored.fields, strict=True)
            )
            return f"tuple({', '.join(elements)})"
    if core.name in _SCALARS and (form := _scalar(core, stored)):
        return form.format(sql)
    raise UnstorableError(f"{kind} cannot be stored as Iceberg's {stored}")


def _arrays(sql: str, container: Type) -> list[str]:
    return [sql] if container.name == "Array" else [f"mapKeys({sql})", f"mapValues({sql})"]


def _scalar(core: Type, stored: ice.IcebergType) -> str | None:
    """What is left as it is, Arrow converts, and refuses where it would not fit."""
    narrow = core.is_integer and not core.name.endswith(("128", "256"))
    match stored:
        case ice.StringType() | ice.BinaryType() | ice.FixedType() if core.name in _BYTES:
            return "{}"
        case ice.BinaryType() if core.name == "AggregateFunction":
            return "CAST({}, 'String')"
        case ice.StringType() | ice.BinaryType() if core.name != "AggregateFunction":
            return "toString({})"
        case ice.UUIDType() | ice.FixedType() if core.name in ("UUID", "String"):
            return "UUIDStringToNum(toString({}))"
        case ice.FixedType() if core.is_number or core.name == "IPv6":
            return "reinterpretAsFixedString({})"
        case ice.LongType() if core.name == "DateTime64":
            return "reinterpretAsInt64({})"
        case ice.LongType() | ice.IntegerType() if core.name == "IPv4":
            return "toUInt32({})" if stored == ice.LongType() else "toInt32(toUInt32({}))"
        case ice.LongType() if core.name in ("UInt64", "DateTime") or core.is_enum:
            return "toInt64({})"
        case ice.IntegerType() if core.name == "UInt32" or core.is_enum:
            return "toInt32({})"
        case ice.IntegerType() | ice.LongType() | ice.BooleanType() if narrow:
            return "{}"
        case ice.DecimalType() if core.name == "UInt64" and stored.precision - stored.scale >= 20:
            return "{}"
        case ice.DecimalType() if core.is_number:
            same = core.parameters == (str(stored.precision), str(stored.scale))
            return "{}" if same else f"toDecimal128({{}}, {stored.scale})"
        case ice.FloatType() if core.is_number:
            return "toFloat32({})"
        case ice.DoubleType() if core.is_number:
            return "toFloat64({})"
        case ice.DateType() if core.is_date:
            return "toDate32({})"
        case ice.TimestampType() | ice.TimestamptzType() if core.is_time or core.is_date:
            return "toDateTime64({}, 6, 'UTC')"
    return None
