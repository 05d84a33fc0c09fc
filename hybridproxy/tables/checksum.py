"""A hash of a row's content that is the same wherever the row is stored."""

from __future__ import annotations

from collections.abc import Iterable

from hybridproxy.model import Column
from hybridproxy.sql.quote import identifier
from hybridproxy.tables.types import parse_type


def row_hash(columns: Iterable[Column]) -> str:
    """A UInt64, never NULL, over columns that have the hybrid table's types."""
    parts = [_hashable(column) for column in columns if column.default_kind != "ALIAS"]
    return f"cityHash64({', '.join(parts)})"


def _hashable(column: Column) -> str:
    name, kind = identifier(column.name), parse_type(column.type)
    core = kind.core
    if core.name == "AggregateFunction":
        # Equal states can have different bytes: a hash table is written in the order it grew.
        return f"formatRow('RowBinary', {_finalized(name, core.parameters)})"
    if core.name in ("JSON", "Dynamic", "Variant"):
        return f"toJSONString({name})"
    if core.is_container:
        simple = all(inner.name in ("Array", "Map", "String") for inner in core.walk())
        return name if simple else f"formatRow('RowBinary', {name})"
    if kind.nullable:
        return f"ifNull(cityHash64({name}), 1)"
    return name


def _finalized(name: str, parameters: tuple[str, ...]) -> str:
    value = f"finalizeAggregation({name})"
    unordered = any(part.startswith("groupUniqArray") for part in parameters)
    return f"arraySort({value})" if unordered else value
