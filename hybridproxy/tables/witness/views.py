"""How the queries that need a bypassed row fail: on the hybrid view, and in the planner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hybridproxy.errors import command_line
from hybridproxy.model import Column, HybridTable, Segment
from hybridproxy.sql.casts import zero
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.predicates import columns_in


class _Closed(NamedTuple):
    """Rows that no query may have at present."""

    where: str
    message: str
    spares_hot_rows: bool


def _closed(definition: Definition) -> list[_Closed]:
    name = definition.name
    found = [_Closed(b.where, b.message(name), b.kind != "updated") for b in definition.bypasses]
    for statement in definition.statements:
        if statement.closed and statement.is_half_done:
            message = (
                f"{statement.kind} has yet to reach all rows of {name}. Try again, or see: "
                f"{command_line('statements', name)}\nNo answer is given"
            )
            found.append(_Closed(statement.closed, message, spares_hot_rows=True))
    if not definition.exports_ahead:
        return found
    _, served = definition.as_served.predicates().values()
    return [c if c.where == "1" else c._replace(where=f"({c.where}) AND ({served})") for c in found]


def table_of(definition: Definition) -> HybridTable:
    """With further segments for the closed rows, which cannot be read but can be pruned."""
    if not (closed := _closed(definition)):
        return definition.to_table()
    lake, failing = next(segment for segment in definition.segments if segment.iceberg), []
    _, *others = definition.as_served.predicates().values()
    for number, (where, message, spares_hot_rows) in enumerate(closed, 1):
        if spares_hot_rows and where == "1":
            where = " OR ".join(f"({each})" for each in others)
        failing.append(Segment(f"conflict-{number}", where, lake.relation, missing=message))
    return definition.to_table(failing)


def with_bypasses(definition: Definition, columns: Sequence[Column], branches: str) -> str:
    """`branches` is the UNION ALL of the segments, which selects `columns`."""
    if definition.is_vacant:
        return _failing(columns, f"{definition.name} has been dropped or renamed")
    for bypass in _closed(definition):
        message = literal(bypass.message)
        if bypass.where == "1":  # and the hot table may be gone, or have other columns
            return _failing(columns, bypass.message)
        # A query may skip files by time, but not by a value that the statement may have changed.
        timed = columns_in(bypass.where)
        items = ", ".join(
            identifier(c.name)
            if c.name in timed
            else f"identity({identifier(c.name)}) AS {identifier(c.name)}"
            for c in columns
        )
        for segment in definition.segments:
            if segment.iceberg:
                branches += (
                    f" UNION ALL SELECT {items} FROM {segment.relation.sql} "
                    f"WHERE ({bypass.where}) AND throwIf({bypass.where}, {message})"
                )
    return branches


def _failing(columns: Sequence[Column], message: str) -> str:
    zeros = ", ".join(f"{zero(c.type)} AS {identifier(c.name)}" for c in columns)
    return f"SELECT {zeros} FROM system.one WHERE (SELECT throwIf(1, {literal(message)}))"
