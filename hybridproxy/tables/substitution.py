"""Put something else in the place of a column, in the text of an expression."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hybridproxy.model import Column
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.types import parse_type


def substituted(expression: str, replacements: Mapping[str, str]) -> str:
    """`replacements` has the SQL for each column's name."""
    for token in reversed(tokens_of(expression)):
        is_name = token.kind in ("word", "quoted") and not expression.startswith("(", token.end)
        if is_name and (sql := replacements.get(unquote(token.text))):
            expression = expression[: token.start] + sql + expression[token.end :]
    return expression


def in_server_zone(key: str, columns: Iterable[Column], zone: str) -> str:
    """A table's key as the table computes it, whatever the caller's session_timezone.

    `zone` is the server's. On a Distributed table, serverTimezone() is no constant.
    """
    zoned = {
        column.name: f"toTimeZone({identifier(column.name)}, {literal(zone)})"
        for column in columns
        if (kind := parse_type(column.type).core).is_time and not kind.zone
    }
    return substituted(key, zoned)
