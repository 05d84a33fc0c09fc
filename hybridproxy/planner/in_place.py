"""Find the reads of a table that is tiered in place which no rewrite reaches.

Sent as they came they would get the hot rows alone, so they are refused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner.analyze.bind import Bound
from hybridproxy.planner.analyze.scope import MEMBERSHIP
from hybridproxy.planner.context import Context
from hybridproxy.planner.plan import Plan, QueryError
from hybridproxy.sql.mentions import mentions
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.statements import Statement, without_data
from hybridproxy.sql.tree import Call, Name, Source, bare

# They name a table and read none of its rows, or keep a query that is rewritten when it is read.
_READS_NOTHING = re.compile(
    r"SHOW|DESCRIBE|EXISTS|GRANT|REVOKE|SYSTEM|CHECK|KILL|BACKUP|RESTORE|USE|DROP|DETACH|ATTACH"
)


def refusal(table: HybridTable, why: str) -> Plan:
    message = (
        f"{table.name} is tiered in place, and this statement would see only its hot rows, because "
        f"{why}. Read {table.view} in its place, which has them all"
    )
    return Plan("view", error=QueryError("NOT_IMPLEMENTED", message))


def _guarded(context: Context) -> Iterator[tuple[TableName, HybridTable]]:
    """Each name that leads to such a table."""
    for table in context.tables.values():
        if table.in_place and table.has_cold_rows:
            yield table.name, table
            for name, dependent in context.dependents.items():
                if dependent.table == table.name:
                    yield name, table


def refuse_unread(text: str, context: Context, why: str) -> Plan | None:
    """For a text that cannot be rewritten."""
    text = without_data(text, context.params)
    for name, table in _guarded(context):
        if name.name not in context.shadows and mentions(
            text, name, context.database or name.database
        ):
            return refusal(table, why)
    return None


def refuse_other(text: str, statement: Statement, context: Context) -> Plan | None:
    """For a statement that is no query, but may hold one."""
    if _READS_NOTHING.fullmatch(statement.verb):
        return None
    text = without_data(text, context.params)
    if not (query := re.search(r"(?i)\bSELECT\b|\bIN\b(?!\s+PARTITION)|\bSOURCE\s*\(", text)):
        return None
    head = text[: query.start()].upper()
    keeps_it = re.search(r"\b(VIEW|FUNCTION|QUERY|POLICY)\b", head) and statement.verb != "INSERT"
    if keeps_it and not re.search(r"\b(POPULATE|REFRESH)\b", head):
        return None
    return refuse_unread(
        text[query.start() :], context, f"a query within {statement.verb} is not rewritten"
    )


def refuse_hidden(bound: Bound, context: Context) -> Plan | None:
    """For a query: reads by a table function, after IN, or through another kind of object."""
    for mention, dependent in bound.dependents:
        table = context.tables[dependent.table]
        if table.has_cold_rows and not dependent.select:
            return refusal(table, f"it is read through {mention.qualifier}, {dependent.kind}")
    for name, table in _guarded(context):
        for scope, *_ in bound.scopes.values():
            for node in scope.own_nodes:
                if isinstance(node, Source) and isinstance(node.table, Call):
                    span = f"FROM {bound.text[node.table.start : node.table.end]}"
                    called = context.resolve((node.table.name,)) == name  # a parameterized view
                    if called or mentions(
                        without_data(span, context.params), name, context.database
                    ):
                        return refusal(table, f"it is read through {node.table.name}()")
                elif isinstance(node, Call) and not name.database and node.name == name.name:
                    return refusal(table, f"it is read by the function {identifier(name.name)}")
                elif isinstance(node, Call) and node.name in MEMBERSHIP and node.args:
                    right = bare(node.args[-1])
                    named = isinstance(right, Name) and context.resolve(right.parts) == name
                    if named and scope.reads_a_table(node) and not bound.is_cte(name.name):
                        return refusal(table, "it stands after IN")
    return None
