"""Make a view fail for the queries that want certain rows or values, and for no others."""

from __future__ import annotations

from hybridproxy.errors import command_line
from hybridproxy.model import TableName
from hybridproxy.sql.casts import zero
from hybridproxy.sql.quote import literal


def how_to_resolve(name: TableName) -> str:
    return f"See: {command_line('resolve', name)}"


def failing_value(type_name: str, message: str) -> str:
    """An expression of that type, which fails as soon as it is computed for a row."""
    return f"arrayElement([{zero(type_name)}], 1 + throwIf(materialize(1), {literal(message)}))"


def failing_rows(names: str, rows: str, message: str) -> str:
    """A SELECT that gives no row, and fails if one of `rows` passes the reader's filter.

    ClickHouse pushes that filter below an ARRAY JOIN, and must leave the test above it.
    """
    return (
        f"SELECT {names} FROM ({rows}) ARRAY JOIN [1] AS _hp_wanted "
        f"WHERE throwIf(_hp_wanted = 1, {literal(message)})"
    )
