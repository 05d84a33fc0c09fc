"""Expressions from the definition, not from the caller: segment predicates, row policies and
derived columns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from hybridproxy.model import Column, HybridTable, TableName
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.bind import bind
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.analyze.scope import TableExpression
from hybridproxy.planner.context import Context
from hybridproxy.planner.functions import Functions
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.parser import parse_query
from hybridproxy.sql.splice import Edits


@dataclass(frozen=True)
class Predicate:
    expr: ResolvedExpr
    owner: TableExpression
    edits: Edits

    def qualified(self, qualifier: str) -> str:
        return str(resolved.qualified(self.expr, self.edits, qualifier))

    def render(self, expr: ResolvedExpr, swap: Callable[[ResolvedExpr], str | None]) -> str:
        return str(resolved.render(expr, self.edits, swap))


def read_predicate(text: str, table: HybridTable, functions: Functions) -> Predicate | None:
    """Resolve an expression. None unless it is a deterministic function of the row alone."""
    found = _read(text, table.columns, functions)
    return found if found and not found.expr.traits & ~resolved.ROW else None


def read_expression(text: str, table: HybridTable, functions: Functions) -> Predicate | None:
    """Like `read_predicate`, but it may also be an aggregate of such functions."""
    found = _read(text, table.columns, functions)
    return found if found and not found.expr.traits & ~(resolved.ROW | resolved.AGGREGATE) else None


@functools.lru_cache(maxsize=512)
def _read(text: str, columns: tuple[Column, ...], functions: Functions) -> Predicate | None:
    name = TableName("_hp_db", "_hp_table")
    statement = f"SELECT {text}\nFROM {name.sql}"
    context = Context({name: HybridTable(name, columns, (), "")}, functions)
    try:
        bound = bind(statement, parse_query(statement), context)
    except SqlError:
        return None
    select = bound.query.only_select()
    if not select or len(select.items) != 1:
        return None
    scope = bound.scopes[select][0]
    expr = scope.resolve(select.items[0])
    return Predicate(expr, scope.inputs[0], Edits(statement))
