"""Expressions that come from the table's definition, not from the caller: guards, row policies and
derived columns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from hybridproxy.model import Column, HybridTable, TableName
from hybridproxy.planner import terms
from hybridproxy.planner.bind import bind
from hybridproxy.planner.context import Context
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.scope import Input
from hybridproxy.planner.splice import Edits
from hybridproxy.planner.terms import Term
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.parser import parse_query


@dataclass(frozen=True)
class Predicate:
    term: Term
    owner: Input
    edits: Edits

    def qualified(self, qualifier: str) -> str:
        return terms.qualified(self.term, self.edits, qualifier)

    def render(self, term: Term, swap: Callable[[Term], str | None]) -> str:
        return terms.render(term, self.edits, swap)


def read_predicate(text: str, table: HybridTable, functions: Functions) -> Predicate | None:
    """None unless it is a deterministic function of the row alone."""
    return _read(text, table.columns, functions)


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
    term = scope.term(select.items[0])
    return None if term.traits & ~terms.ROW else Predicate(term, scope.inputs[0], Edits(statement))
