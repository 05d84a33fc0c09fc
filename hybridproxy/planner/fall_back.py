"""Leave a statement to the published view, unless the view would silently change its meaning."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from hybridproxy.model import HybridTable
from hybridproxy.planner.changes.judge import plan_commands
from hybridproxy.planner.context import Context
from hybridproxy.planner.in_place import refuse_unread
from hybridproxy.planner.plan import NotApplicable, Plan, QueryError, Verdict
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.restate.text_index import leaves_out_a_tokenizer
from hybridproxy.sql.engines import merging_mode
from hybridproxy.sql.mentions import mentions
from hybridproxy.sql.statements import find_tables, read_statement

MAX_LENGTH = 256 * 1024  # ClickHouse's own default max_query_size


def view_is_final(table: HybridTable) -> bool:
    """Whether the view always gives what FINAL does, as that of a table that merges rows does."""
    return bool(merging_mode(table.segments[0].engine))


def view_plan(
    tables: Iterable[HybridTable], why_not: NotApplicable, statement: str | None, modified: bool
) -> Plan:
    """The plan that reads the published views.

    `modified` says that a FINAL or SAMPLE follows a hybrid name. The view would ignore it, so the
    plan is then a refusal.
    """
    verdicts = tuple(
        Verdict(table.name, segment.name, True, "the view reads every segment")
        for table in tables
        for segment in table.segments
    )
    error = None
    if modified:
        message = (
            f"This query must go through the hybrid table's view ({why_not.detail}), which would "
            "ignore its FINAL or SAMPLE"
        )
        error = QueryError("NOT_IMPLEMENTED", message)
    return Plan("view", statement, verdicts, why_not, error)


def refuse_lost_tokenizer(text: str, tables: Iterable[HybridTable]) -> Plan | None:
    """Refuse a text that counts on a text index, which the views' cold rows do not have."""
    for table in tables:
        if table.has_cold_rows and leaves_out_a_tokenizer(text, table):
            message = (
                f"A token function on {table.view} would not match cold rows as the text index "
                f"does. Query {table.name} in a plain SELECT, or write out the index's "
                "preprocessor and tokenizer, as in hasAnyTokens(lower(s), 'a', 'ngrams(3)')"
            )
            return Plan("view", error=QueryError("NOT_IMPLEMENTED", message))
    return None


def views_named_in(text: str, context: Context) -> list[HybridTable]:
    """The tables in place that it reads as NAME__all."""
    in_place = (t for t in context.tables.values() if t.in_place and t.view.name in text)
    return [t for t in in_place if mentions(text, t.view, context.database or t.view.database)]


def unread_plan(text: str, context: Context, why_not: NotApplicable) -> Plan:
    """Plan a text that was not parsed, by its tokens alone."""
    if refused := refuse_unread(text, context, why_not.detail):
        return refused
    tables = [table for table in context.tables.values() if not table.in_place]
    found = find_tables(text, {table.name.name for table in tables}, context.params)
    named = [table for table in tables if table.name.name in found]
    if refused := refuse_lost_tokenizer(text, [*named, *views_named_in(text, context)]):
        return refused
    if not named:
        return Plan("passthrough")
    modified = False
    for table in named:
        harmless = {"FINAL"} if view_is_final(table) else set()
        if found[table.name.name] - harmless:
            modified = True
    return view_plan(named, why_not, None, modified)


def unplanned(text: str, context: Context, why_not: NotApplicable) -> Plan:
    """Plan to send a statement of any kind as it came, or refuse it if that may be wrong."""
    statement = read_statement(text, context.params)
    blind = replace(context, doubts=dict.fromkeys(context.tables, why_not))
    unasked = Probes(lambda question: None)
    judged = plan_commands(text, blind, unasked, len(text) < MAX_LENGTH, statement.query_at)
    if judged.error:
        return judged
    if judged.statement or judged.checks or judged.changes or judged.restatement:
        message = f"This change cannot be checked against cold rows: {why_not.detail}"
        return Plan("view", error=QueryError("NOT_IMPLEMENTED", f"{message}\nNothing was done"))
    if statement.query_at is None:
        renamed = {name: table for name, table in context.tables.items() if not table.in_place}
        return unread_plan(text, replace(context, tables=renamed), why_not)
    return unread_plan(text[statement.query_at :], context, why_not)
