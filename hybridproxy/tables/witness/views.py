"""How the queries that need a bypassed row fail: on the hybrid view, and in the planner."""

from __future__ import annotations

from collections.abc import Sequence

from hybridproxy.model import Column, HybridTable, Segment
from hybridproxy.sql.casts import zero
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.predicates import columns_in


def table_of(definition: Definition) -> HybridTable:
    """With a further segment for each bypass, which cannot be read but can be pruned."""
    if not definition.bypasses:
        return definition.to_table()
    lake, failing = next(segment for segment in definition.segments if segment.iceberg), []
    _, *others = definition.predicates().values()
    for number, bypass in enumerate(definition.bypasses, 1):
        where = bypass.where
        if bypass.kind != "updated" and where == "1":  # hot rows are right, whatever happened
            where = " OR ".join(f"({each})" for each in others)
        message = bypass.message(definition.name)
        failing.append(Segment(f"conflict-{number}", where, lake.relation, missing=message))
    return definition.to_table(failing)


def with_bypasses(definition: Definition, columns: Sequence[Column], branches: str) -> str:
    """`branches` is the UNION ALL of the segments, which selects `columns`."""
    for bypass in definition.bypasses:
        message = literal(bypass.message(definition.name))
        if bypass.where == "1":  # and the hot table may be gone, or have other columns
            zeros = ", ".join(f"{zero(c.type)} AS {identifier(c.name)}" for c in columns)
            return f"SELECT {zeros} FROM system.one WHERE (SELECT throwIf(1, {message}))"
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
