"""Find every SELECT in a query, and every place where one reads a hybrid table.

A CTE is bound anew for each use, since each use may filter it differently.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from hybridproxy.model import Dependent
from hybridproxy.planner.analyze.scope import Scope, TableExpression
from hybridproxy.planner.context import Context
from hybridproxy.planner.settings import Settings
from hybridproxy.sql.lexer import SqlError, tokenize, unquote
from hybridproxy.sql.tree import (
    Alias,
    Call,
    Cte,
    Lambda,
    Name,
    Node,
    Query,
    Select,
    Source,
    Subquery,
    walk,
)

MAX_SCOPES = 500


@dataclass
class Bound:
    text: str
    query: Query
    settings: Settings
    scopes: dict[Select, list[Scope]] = field(default_factory=dict)  # inner ones first
    mentions: dict[Source, list[TableExpression]] = field(default_factory=dict)
    dependents: list[tuple[TableExpression, Dependent]] = field(default_factory=list)

    def is_cte(self, name: str) -> bool:
        return any(isinstance(node, Cte) and node.name == name for node in walk(self.query))

    @cached_property
    def words(self) -> set[str]:
        """Every name in the query, wherever it stands."""
        names = {part for node in walk(self.query) if isinstance(node, Name) for part in node.parts}
        tokens = tokenize(self.text, self.query.start)
        return names | {unquote(t.text) for t in tokens if t.kind in ("word", "quoted")}

    def is_top(self, scope: Scope) -> bool:
        """Whether the result takes its column names from this SELECT."""
        member: Select | Query = self.query
        while isinstance(member, Query):
            member = member.members[0]
        return member is scope.select


def bind(text: str, query: Query, context: Context) -> Bound:
    """Bind the query's names. Raises SqlError where it cannot tell what a table's name means."""
    bound = Bound(text, query, Settings(context.settings, query))
    _Binder(bound, context).query(query, [], named=True)
    order = sorted(bound.scopes, key=lambda select: (select.end, -select.start))
    bound.scopes = {select: bound.scopes[select] for select in order}
    return bound


class _Binder:
    def __init__(self, bound: Bound, context: Context) -> None:
        self._bound, self._context = bound, context
        self._scope_count = 0
        self._mention_count = 0
        self._visible_in: dict[Cte, list[Node]] = {}  # the elements of WITH that each CTE sees

    def query(self, query: Query, withs: list[Node], named: bool) -> Scope | None:
        """Bind each SELECT of the query. Gives the scope if there is only one."""
        scope = None
        for index, member in enumerate(query.members):
            is_first = index == 0
            if isinstance(member, Query):
                scope = self.query(member, withs, named and is_first)
            else:
                scope = self._select(member, withs, named and is_first)
            if is_first:  # the first member's WITH reaches the others
                while isinstance(member, Query):
                    member = member.members[0]
                withs = [*withs, *member.withs]
        return scope if len(query.members) == 1 else None

    def _select(self, select: Select, withs: list[Node], named: bool) -> Scope:
        bound, functions = self._bound, self._context.functions
        self._scope_count += 1
        if self._scope_count > MAX_SCOPES:
            raise SqlError(f"more than {MAX_SCOPES} subqueries", select.start)
        scope = Scope(select, bound.text, functions, bound.settings, withs, named)
        visible = [*withs, *select.withs]
        for node in select.withs:
            if isinstance(node, Cte):
                self._visible_in[node] = [other for other in visible if other is not node]
            is_function = isinstance(node, Alias) and isinstance(node.value, Lambda)
            if is_function and isinstance(node, Alias) and functions.nature(node.name) != "unknown":
                raise SqlError("a lambda that hides a function", node.start)
        scope.inputs += [
            self._input(s, scope, visible) for s in select.sources if isinstance(s, Source)
        ]
        tables = [each.source.table for each in scope.inputs]
        # The arguments of a table function may be run by another server.
        not_ours = {node for table in tables for node in walk(table, into_queries=False)}
        for node in scope.own_nodes:
            if isinstance(node, Subquery) and node not in not_ours:
                # Several columns make a tuple, whose type shows their names.
                inner = node.query.only_select()
                self.query(node.query, visible, named=not inner or len(inner.items) > 1)
            elif isinstance(node, Name) and node not in not_ours and (cte := _cte(node, visible)):
                self.query(cte.query, self._visible_in[cte], named=False)  # perhaps `IN name`
        bound.scopes.setdefault(select, []).append(scope)
        return scope

    def _input(self, source: Source, scope: Scope, visible: list[Node]) -> TableExpression:
        """Bind one table expression of a FROM."""
        table = source.table
        mentions_before = self._mention_count
        found = TableExpression(source, [(source.alias,)] if source.alias else [], scope)
        if isinstance(table, Subquery):
            found.inner = self.query(table.query, visible, named=True)
        elif isinstance(table, Name):
            if table.parts[-1:] not in found.qualifiers:
                found.qualifiers.append(table.parts[-1:])
            if cte := _cte(table, visible):
                inner = self.query(cte.query, self._visible_in[cte], named=True)
                found.inner = inner if cte.plain else None
            elif hybrid := self._context.hybrid(table.parts):
                self._refuse_recursion(table)
                found.table = hybrid
                self._mention_count += 1
                found.qualifiers.append(hybrid.name)
                self._bound.mentions.setdefault(source, []).append(found)
            elif (name := self._context.resolve(table.parts)) and name in self._context.dependents:
                found.qualifiers.append(name)
                self._bound.dependents.append((found, self._context.dependents[name]))
        elif isinstance(table, Call):
            parts = (table.detail, table.name) if table.detail else (table.name,)
            if (name := self._context.resolve(parts)) and name in self._context.dependents:
                found.qualifiers += [(table.name,), name]
                self._bound.dependents.append((found, self._context.dependents[name]))
        found.over_hybrid = self._mention_count > mentions_before
        if found.inner:
            found.inner.consumer = found
        return found

    def _refuse_recursion(self, table: Name) -> None:
        if len(table.parts) != 1:
            return
        for node in walk(self._bound.query):
            if isinstance(node, Select) and node.recursive and _cte(table, node.withs):
                raise SqlError("a recursive CTE with a hybrid table's name", table.start)


def _cte(name: Name, visible: list[Node]) -> Cte | None:
    for node in reversed(visible):
        if isinstance(node, Cte) and name.parts == (node.name,):
            return node
    return None
