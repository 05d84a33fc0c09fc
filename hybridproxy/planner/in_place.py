"""Find the reads of a table that is tiered in place which no rewrite reaches.

Sent as they came they would get the hot rows alone, so they are refused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner.analyze.bind import Bound
from hybridproxy.planner.analyze.scope import MEMBERSHIP
from hybridproxy.planner.context import Context
from hybridproxy.planner.plan import Plan, QueryError
from hybridproxy.planner.restate.inline_views import view_query
from hybridproxy.sql.commands import Command
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.mentions import mentions, mentions_besides_inserts
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.statements import data_start, without_data
from hybridproxy.sql.tree import Call, Literal, Name, Source, bare

# ClickHouse keeps the query of these, and the proxy sees to it when the object is read.
_READ_LATER = ("CREATE VIEW", "ATTACH VIEW", "CREATE FUNCTION", "CREATE TABLE EMPTY AS SELECT")
_FED_BY_INSERTS = ("CREATE MATERIALIZED VIEW", "ATTACH MATERIALIZED VIEW", "ALTER MODIFY QUERY")


def refusal(table: HybridTable, why: str) -> Plan:
    message = (
        f"{table.name} is tiered in place, and this statement would see only its hot rows, because "
        f"{why}. Read {table.view} in its place, which has them all"
    )
    return Plan("view", error=QueryError("NOT_IMPLEMENTED", message))


def _guarded_names(context: Context) -> Iterator[tuple[TableName, HybridTable]]:
    """Each name that leads to a table in place which has cold rows, with that table."""
    for table in context.tables.values():
        if table.in_place and table.has_cold_rows:
            yield table.name, table
            for name, dependent in context.dependents.items():
                if dependent.table == table.name:
                    yield name, table


def refuse_unread(text: str, context: Context, why: str) -> Plan | None:
    """Refuse a text that cannot be rewritten, if it names such a table."""
    text = without_data(text, context.params)
    for name, table in _guarded_names(context):
        if name.name in context.shadows:
            continue
        if mentions(text, name, context.database or name.database):
            return refusal(table, why)
    return None


def refuse_inner_queries(text: str, commands: Sequence[Command], context: Context) -> Plan | None:
    """Refuse commands whose inner queries read such a table: ClickHouse runs those as they are."""
    for command in commands:
        inner = without_data(_inner_queries(text, command, context.params), context.params)
        if not inner:
            continue
        for name, table in _guarded_names(context):
            if name.name in context.shadows:
                continue
            find = mentions_besides_inserts if command.kind in _FED_BY_INSERTS else mentions
            if find(inner, name, context.database or name.database):
                return refusal(table, f"a query within {command.kind} is not rewritten")
    return None


def _inner_queries(text: str, command: Command, params: Mapping[str, str]) -> str:
    """The part of a command that may read a table."""
    if command.kind in _READ_LATER:
        return ""
    if command.query_at is not None:
        return text[command.query_at : command.end]
    if command.where:
        first = command.assignments[0][1] if command.assignments else command.where
        return text[first.start : command.where.end]
    if command.kind == "SELECT":
        return text[command.start : command.end]
    if command.kind == "CREATE DICTIONARY":
        return text[command.body_at : command.end]
    if command.kind.startswith(("INSERT", "EXPLAIN", "ALTER", "CREATE")):
        whole = text[command.start : command.end]
        if command.kind == "INSERT":
            whole = whole[: data_start(whole, params)]
        query = re.search(r"(?i)\bSELECT\b", whole)
        return whole[query.start() :] if query else ""
    return ""


def refuse_hidden(bound: Bound, context: Context) -> Plan | None:
    """Refuse a query that reads such a table by a function, after IN, or through an object."""
    for mention, dependent in bound.dependents:
        table = context.tables[dependent.table]
        if table.has_cold_rows and not view_query(bound.text, mention.source, dependent):
            return refusal(table, f"it is read through {mention.qualifier}, {dependent.kind}")
    views = {mention.source for mention, _ in bound.dependents}
    for name, table in _guarded_names(context):
        for scope, *_ in bound.scopes.values():
            for node in scope.own_nodes:
                if isinstance(node, Source) and isinstance(node.table, Call):
                    span = f"FROM {bound.text[node.table.start : node.table.end]}"
                    inner = "" if node in views else without_data(span, context.params)
                    if mentions(inner, name, context.database) or _is_argument(node.table, name):
                        return refusal(table, f"it is read through {node.table.name}()")
                elif isinstance(node, Call) and not name.database and node.name == name.name:
                    return refusal(table, f"it is read by the function {identifier(name.name)}")
                elif isinstance(node, Call) and node.name in MEMBERSHIP and node.args:
                    right = bare(node.args[-1])
                    named = isinstance(right, Name) and context.resolve(right.parts) == name
                    if named and scope.reads_a_table(node) and not bound.is_cte(name.name):
                        return refusal(table, "it stands after IN")
    return None


def _is_argument(view: Call, table: TableName) -> bool:
    """Whether a view with parameters is given the table's name as one of them."""
    for argument in view.args:
        if isinstance(argument, Call) and argument.name == "equals":
            value = argument.args[-1]
            if isinstance(value, Literal) and unquote(value.text) in (table.name, str(table)):
                return True
    return False
