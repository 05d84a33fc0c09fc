"""Leave a statement to the published view, unless the view would silently change its meaning."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from hybridproxy.model import HybridTable
from hybridproxy.planner.context import Context
from hybridproxy.planner.in_place import refusal, refuse_other, refuse_unread
from hybridproxy.planner.plan import NotApplicable, Plan, QueryError, Verdict
from hybridproxy.sql.statements import find_tables, read_statement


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


def unread_plan(text: str, context: Context, why_not: NotApplicable) -> Plan:
    """For a text that was not parsed, by its tokens alone."""
    if refused := refuse_unread(text, context, why_not.detail):
        return refused
    tables = [table for table in context.tables.values() if not table.in_place]
    found = find_tables(text, {table.name.name for table in tables}, context.params)
    named = [table for table in tables if table.name.name in found]
    return view_plan(named, why_not, None, any(found.values())) if named else Plan("passthrough")


def unplanned(text: str, context: Context, why_not: NotApplicable) -> Plan:
    """For any statement that is to be sent as it came, if it may be."""
    statement = read_statement(text, context.params)
    names = {target.parts[-1] for target in statement.changed}
    for table in (t for t in context.tables.values() if t.in_place and t.has_cold_rows):
        if table.name.name in names and statement.verb in ("ALTER", "DELETE", "UPDATE", "TRUNCATE"):
            return refusal(table, why_not.detail)
    if statement.query_at is None and statement.verb:
        refused = refuse_other(text, statement, context)
        plain = {name: table for name, table in context.tables.items() if not table.in_place}
        return refused or unread_plan(text, replace(context, tables=plain), why_not)
    return unread_plan(text, context, why_not)
