"""A hash of a row's content that is the same wherever the row is stored."""

from __future__ import annotations

import re
from collections.abc import Iterable

from hybridproxy.model import Column
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.types import parse_type

_STABLE_STATE = re.compile(
    r"(avg(Weighted)?|sum|count|min|max|any(Last)?|arg(Min|Max)|groupBit(And|Or|Xor)|corr(Stable)?"
    r"|(var|stddev|covar|skew|kurt)(Pop|Samp)(Stable)?)(If)?"
)


def row_hash(columns: Iterable[Column]) -> str:
    """A UInt64, never NULL, over columns that have the hybrid table's types."""
    parts = [_hashable(column) for column in columns if column.default_kind != "ALIAS"]
    return f"cityHash64({', '.join(parts)})"


def _hashable(column: Column) -> str:
    name, kind = identifier(column.name), parse_type(column.type)
    core = kind.core
    if core.name == "AggregateFunction":
        return _state(name, core.parameters)
    if core.name in ("JSON", "Dynamic", "Variant"):
        return f"toJSONString({name})"
    if core.is_container:
        simple = all(inner.name in ("Array", "Map", "String") for inner in core.walk())
        return name if simple else f"formatRow('RowBinary', {name})"
    if kind.nullable:
        return f"ifNull(cityHash64({name}), 1)"
    return name


def _state(name: str, parameters: tuple[str, ...]) -> str:
    function = next(part for part in parameters if not part.isdigit())
    if _STABLE_STATE.fullmatch(function):
        return f"CAST({name}, 'String')"
    # Equal states of the others can differ in bytes: a hash table is written as it grew.
    value = f"finalizeAggregation({name})"
    value = f"arraySort({value})" if function.startswith("groupUniqArray") else value
    return f"formatRow('RowBinary', {value})"
