"""Make a view fail for the queries that want certain rows, and for no others."""

from __future__ import annotations

from hybridproxy.sql.quote import literal


def failing_rows(names: str, rows: str, message: str) -> str:
    """A SELECT that gives no row, and fails if one of `rows` passes the reader's filter.

    ClickHouse pushes that filter below an ARRAY JOIN, and must leave the test above it.
    """
    return (
        f"SELECT {names} FROM ({rows}) ARRAY JOIN [1] AS _hp_wanted "
        f"WHERE throwIf(_hp_wanted = 1, {literal(message)})"
    )
