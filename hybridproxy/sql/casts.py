"""Read a stored column as the hybrid table's type.

    Nullable(Int64) as IPv4  ->  CAST(toUInt32(assumeNotNull(x)), 'IPv4')

An explicit CAST to a time without a zone takes its argument's zone, which a plain table's column
would not have. So the last step of such a cast is left to the view's declared type, which
ClickHouse applies only if the type that it is given differs in more than its zone.
"""

from __future__ import annotations

from dataclasses import replace

from hybridproxy.errors import HybridError
from hybridproxy.sql.quote import literal
from hybridproxy.sql.types import Type, parse_type

_WIDTHS = {"Int128": "16", "UInt128": "16", "Int256": "32", "UInt256": "32", "Decimal": "32"}


class UncastableError(HybridError):
    """The two types cannot hold the same values."""


def read_as(sql: str, from_type: str, to_type: str, *, lake: bool = False) -> str:
    """SQL that reads a stored value for a view that declares `to_type`.

    `lake` says that the column is read from Parquet.
    """
    source, target = parse_type(from_type), parse_type(to_type)
    if lake and source.core.is_float:
        sql = f"identity({sql})"  # file statistics leave NaN out, so they must not prune
    if source == target:
        return sql
    if not any(inner.is_time and not inner.zone for inner in target.walk()):
        prepared = _prepare(sql, source, target, lake, 0)
        return f"CAST({prepared}, {literal(str(_as_cast_target(target)))})"
    if _differ_in_zone_alone(source.core, target.core) and not target.nullable:
        filled = _without_null(sql, source, target.core, lake) if source.nullable else sql
        return f"toNullable({filled})"  # the cheapest way to differ
    return _prepare(sql, source, target, lake, 0)


def read_exact(sql: str, from_type: str, to_type: str) -> str:
    """Read the exact field of a column that has two."""
    source, target = parse_type(from_type), parse_type(to_type)
    if target.is_opaque:
        state = f"AggregateFunction(any, Tuple({target}))"
        if source.nullable:
            nothing = f"initializeAggregation('anyState', tuple({zero(to_type)}))"
            sql = f"ifNull({sql}, CAST({nothing}, 'String'))"
        return f"tupleElement(finalizeAggregation(CAST({sql}, {literal(state)})), 1)"
    if target.core.scale < 9 or target.nullable:
        return read_as(sql, from_type, to_type, lake=True)
    # ClickHouse knows this sum to be monotonic, so a filter on it still skips files.
    ticks = f"assumeNotNull({sql})" if source.nullable else sql
    zone = f", {literal(target.core.zone)}" if target.core.zone else ""
    time = f"(toDateTime64(0, 9{zone}) + toIntervalNanosecond({ticks}))"
    return time if zone else f"toNullable({time})"


def exactly(sql: str, to_type: str, timezone: str) -> str:
    """Finish `read_as` where no view does. Times get the server's zone, by name."""
    return f"CAST({sql}, {literal(explicit_type(to_type, timezone))})"


def explicit_type(type_name: str, timezone: str) -> str:
    return str(_as_cast_target(parse_type(type_name), timezone))


def zero(type_name: str) -> str:
    """What MergeTree gives for a column with no DEFAULT."""
    return f"defaultValueOfTypeName({literal(type_name)})"


def _as_cast_target(kind: Type, timezone: str = "") -> Type:
    """The type without LowCardinality, which an explicit CAST refuses for some types.

    Times without a zone get `timezone`, if that is given.
    """
    if kind.name == "LowCardinality":
        return _as_cast_target(kind.args[0], timezone)
    if kind.is_time and timezone and not kind.zone:
        return replace(kind, parameters=(*kind.parameters, literal(timezone)))
    return replace(kind, args=tuple(_as_cast_target(inner, timezone) for inner in kind.args))


def _differ_in_zone_alone(source: Type, target: Type) -> bool:
    return source.is_time and (source.name, source.scale) == (target.name, target.scale)


def _prepare(sql: str, source: Type, target: Type, lake: bool, depth: int) -> str:
    """An expression that ClickHouse's own CAST turns into the right value."""
    if target.core.name in ("Dynamic", "Variant"):
        return sql
    if source.nullable and not target.nullable:
        sql = _without_null(sql, source, target.core, lake)
    source, target = source.core, target.core
    if target.is_container or (source.is_container and target.name != "JSON"):
        return _prepare_container(sql, source, target, lake, depth)
    return _prepare_scalar(sql, source, target)


def _without_null(sql: str, source: Type, target: Type, lake: bool) -> str:
    """NULL becomes the target's zero, spelled in a way that the rest of the cast can read."""
    stored = source.core
    if stored.name == "String" and target.name not in ("String", "FixedString"):
        return f"ifNull({sql}, CAST({zero(str(target))}, 'String'))"
    if target.is_enum or target.name == "Date32":  # their zero is not 0
        return f"ifNull({sql}, CAST({zero(str(target))}, {literal(str(stored))}))"
    # Parquet's reader leaves a zero under each NULL, so there this costs nothing.
    nothing = f"CAST(0, {literal(str(stored))})" if stored.is_date else zero(str(stored))
    return f"assumeNotNull({sql})" if lake else f"ifNull({sql}, {nothing})"


def _prepare_container(sql: str, source: Type, target: Type, lake: bool, depth: int) -> str:
    def each(array: str, inner: Type, wanted: Type) -> str:
        item = f"_item{depth}"
        prepared = _prepare(item, inner, wanted, lake, depth + 1)
        return array if prepared == item else f"arrayMap({item} -> {prepared}, {array})"

    if source.name != target.name:
        raise _uncastable(source, target)
    if source.name == "Array":
        return each(sql, source.args[0], target.args[0])
    if source.name == "Map":
        parts = [f"mapKeys({sql})", f"mapValues({sql})"]
        prepared = list(map(each, parts, source.args, target.args))
        return sql if prepared == parts else f"mapFromArrays({', '.join(prepared)})"
    elements = []
    for place, wanted in zip(_places(source, target), target.args, strict=True):
        if place is None:
            elements.append(zero(str(wanted)))
        else:
            element = f"tupleElement({sql}, {place + 1})"
            elements.append(_prepare(element, source.args[place], wanted, lake, depth))
    return f"tuple({', '.join(elements)})"


def _places(source: Type, target: Type) -> list[int | None]:
    """Where each of the target's fields lies: by name if they share any, else by position."""
    if set(source.fields) & set(target.fields):
        return [source.fields.index(f) if f in source.fields else None for f in target.fields]
    if len(source.args) != len(target.args):
        raise _uncastable(source, target)
    return list(range(len(target.args)))


def _prepare_scalar(sql: str, source: Type, target: Type) -> str:
    if target.is_time:
        return _prepare_time(sql, source, target)
    if source == target:
        return sql
    if (source.is_date or source.is_time) and target.is_number:
        raise _uncastable(source, target)
    if source.is_time and target.is_date:
        return f"toDate32({sql}, {literal(source.zone or 'UTC')})"
    if source.name == "FixedString" and target.name == "UUID" and source.parameters == ("16",):
        return f"UUIDNumToString({sql})"
    if source.name == "FixedString" and source.parameters == (_WIDTHS.get(target.name),):
        wide = f"Decimal(76, {target.parameters[1]})" if target.name == "Decimal" else target.name
        return f"reinterpret({sql}, {literal(wide)})"
    if source.is_integer and target.name == "IPv4":
        return f"toUInt32({sql})"
    # Enums match by name. 0.29 as a float lies just under 0.29, and a cast would cut it to 0.28.
    if (source.is_enum and target.is_enum) or (source.is_float and target.name == "Decimal"):
        return f"toString({sql})"
    return sql


def _prepare_time(sql: str, source: Type, target: Type) -> str:
    if source.is_integer and target.name == "DateTime64":
        return f"reinterpret(toInt64({sql}), 'Decimal(18, {target.scale})')"
    if target.zone or not _differ_in_zone_alone(source, target):
        return sql
    return (
        f"toDateTime64({sql}, {target.scale + 1})"
        if target.scale < 9
        else f"toDecimal128({sql}, 9)"
    )


def _uncastable(source: Type, target: Type) -> UncastableError:
    return UncastableError(f"{source} cannot be read as {target}")
