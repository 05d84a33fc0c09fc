"""Leave a statement to the published view, unless the view would silently change its meaning."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from hybridproxy.model import HybridTable
from hybridproxy.planner.plan import NotApplicable, Plan, QueryError, Verdict
from hybridproxy.sql.statements import find_tables


def view_plan(
    tables: Iterable[HybridTable], why_not: NotApplicable, statement: str | None, modified: bool
) -> Plan:
    """`modified` says that FINAL or SAMPLE follows a hybrid name."""
    verdicts = tuple(
        Verdict(table.name, segment.name, True, "the view reads every segment")
        for table in tables
        for segment in table.segments
    )
    error = None
    if modified:
        message = (
            f"This query must go through the hybrid table's view ({why_not.detail}), which would "
            "ignore FINAL and SAMPLE. For FINAL, use SETTINGS final = 1"
        )
        error = QueryError("NOT_IMPLEMENTED", message)
    return Plan("view", statement, verdicts, why_not, error)


def unread_plan(
    text: str, tables: Collection[HybridTable], why_not: NotApplicable, params: Mapping[str, str]
) -> Plan:
    """For a text that was not parsed, by its tokens alone."""
    found = find_tables(text, {table.name.name for table in tables}, params)
    named = [table for table in tables if table.name.name in found]
    return view_plan(named, why_not, None, any(found.values())) if named else Plan("passthrough")
