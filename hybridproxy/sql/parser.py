"""The grammar of SELECT. It is strict: what it cannot read goes to ClickHouse unchanged."""

from __future__ import annotations

from collections.abc import Mapping

from hybridproxy.sql.expressions import SUM, ExpressionParser
from hybridproxy.sql.tree import (
    ArrayJoin,
    Call,
    Cte,
    Join,
    Limit,
    Name,
    Node,
    Query,
    Select,
    Source,
    Subquery,
)

_JOIN_KINDS = ("INNER", "LEFT", "RIGHT", "FULL", "CROSS", "PASTE")
_JOIN_WORDS = ("GLOBAL", "LOCAL", "NATURAL", "ALL", "ANY", "ASOF", "SEMI", "ANTI", "OUTER")
_SET_OPERATORS = ("UNION", "EXCEPT", "INTERSECT")
_AFTER_A_SETTING = (",", ";", "FORMAT", "SETTINGS", "INTO", "SELECT", "WITH", "VALUES", "PARALLEL")


def parse_query(text: str, start: int = 0, params: Mapping[str, str] | None = None) -> Query:
    """Read a query that runs from `start` to the end. Raises SqlError."""
    parser = QueryParser(text, start, params)
    query = parser.query()
    for _ in range(2):
        if not query.format and parser.accept("FORMAT"):
            query.format = parser.identifier()
        if parser.accept("SETTINGS"):
            query.settings |= parser.settings()
    while parser.accept(";"):
        pass
    if parser.token.kind != "end":
        raise parser.unexpected()
    return query


def parse_expression(text: str) -> Node:
    parser = QueryParser(text)
    expression = parser.expression()
    if parser.token.kind != "end":
        raise parser.unexpected()
    return expression


class QueryParser(ExpressionParser):
    def query(self) -> Query:
        depth, start = self._depth, self.token.start
        self.descend()
        members = [self._member()]
        while self.accept_any(*_SET_OPERATORS):
            self.accept_any("ALL", "DISTINCT")
            members.append(self._member())
        self._depth = depth
        return Query(start, self.end, members)

    def _member(self) -> Select | Query:
        if not self.accept("("):
            return self._select()
        query = self.query()
        self.expect(")")
        return query

    def _select(self) -> Select:
        select = Select(self.token.start, 0)
        if self.accept("WITH"):
            select.recursive = self.accept("RECURSIVE")
            select.withs = self.separated(self._with)
        if self.accept("FROM"):
            select.unusual, select.sources = True, self._sources()
            select.from_end = self.end
        self._items(select)
        if not select.sources and self.accept("FROM"):
            select.sources = self._sources()
            select.from_end = self.end
        select.prewhere = self._clause("PREWHERE")
        select.where = self._clause("WHERE")
        select.filters_end = self.end
        self._group_by(select)
        select.having = self._clause("HAVING")
        if self.accept("WINDOW"):
            select.windows = [node for nodes in self.separated(self._window) for node in nodes]
        select.qualify = self._clause("QUALIFY")
        self._order_by(select)
        self._limits(select)
        if self.accept("SETTINGS"):
            select.settings = self.settings()
        select.end = self.end
        return select

    def _clause(self, keyword: str) -> Node | None:
        return self.aliased() if self.accept(keyword) else None

    def _with(self) -> Node:
        start, distance = self.token.start, 1
        if self.peek().key == "(":  # perhaps `name (columns) AS (`
            distance = 2
            while self.peek(distance).kind in ("word", "quoted") or self.peek(distance).key == ",":
                distance += 1
            distance += 1
        defines = self.peek(distance).key == "AS" and (
            self.peek(distance + 1).key == "("
            or (self.peek(distance + 1).key, self.peek(distance + 2).key) == ("MATERIALIZED", "(")
        )
        if not defines:
            return self.aliased()
        name = self.identifier()
        if distance > 1:
            self.skip_parentheses()
        self.expect("AS")
        plain = not self.accept("MATERIALIZED") and distance == 1
        self.expect("(")
        query = self.query()
        self.expect(")")
        return Cte(start, self.end, name, query, plain)

    def _items(self, select: Select) -> None:
        select.select_at = self.token.start
        self.expect("SELECT")
        if self.accept("DISTINCT", "ON", "("):
            select.distinct_on = self.separated(self.aliased)
            self.expect(")")
        else:
            select.distinct = self.accept_any("DISTINCT", "ALL") == "DISTINCT"
        if self.at("TOP") and self.peek().kind == "number":
            self.take()
            select.unusual, select.limit = True, Limit(self._operand())
        select.items = [self.aliased(implicit=True)]
        while self.accept(",") and not self.at("FROM"):
            select.items.append(self.aliased(implicit=True))

    def _sources(self) -> list[Source | ArrayJoin]:
        sources: list[Source | ArrayJoin] = [self._source(None)]
        while True:
            first = self.token
            words = set()
            while word := self.accept_any(*_JOIN_KINDS, *_JOIN_WORDS):
                words.add(word)
            if self.accept("ARRAY", "JOIN"):
                items = self.separated(self.aliased)
                sources.append(ArrayJoin(first.start, self.end, items))
            elif self.accept("JOIN"):
                implied = "LEFT" if words & {"SEMI", "ANTI"} else "INNER"
                kind = next((kind for kind in _JOIN_KINDS if kind in words), implied)
                join = Join(first.start, kind, frozenset(words - {kind, "OUTER"}), first.end)
                sources.append(self._source(join))
                self._join_condition(join)
            elif words:
                raise self.unexpected()
            elif self.accept(","):
                sources.append(self._source(Join(first.start, ",", keyword_end=first.end)))
            else:
                return sources

    def _join_condition(self, join: Join) -> None:
        if self.accept("ON"):
            join.on = self.aliased()
        elif self.accept("USING"):
            enclosed = self.accept("(")
            join.using = self.separated(self.aliased)
            if enclosed:
                self.expect(")")

    def _source(self, join: Join | None) -> Source:
        start = self.token.start
        table: Node
        if self.accept("("):
            query = self.query()
            self.expect(")")
            table = Subquery(start, self.end, query)
        else:
            table = self._named()
            if isinstance(table, Name) and len(table.parts) == 2 and self.accept("("):
                database, name = table.parts  # of a view with parameters
                arguments = self._list(")")
                table = Call(start, self.end, name, arguments, detail=database)
            if not isinstance(table, Name | Call):
                raise self.unexpected()
        source = Source(start, 0, table, self.alias(implicit=True), self.accept("FINAL"), join=join)
        if self.accept("SAMPLE"):
            source.sample = (self._ratio(), self._ratio() if self.accept("OFFSET") else "0")
        source.end = self.end
        return source

    def _ratio(self) -> str:
        ratio = self.expression(SUM)
        return self.text[ratio.start : ratio.end]

    def _group_by(self, select: Select) -> None:
        if self.accept("GROUP", "BY"):
            if self.accept("GROUPING", "SETS", "("):
                select.grouping = "SETS"
            elif self.token.key in ("ROLLUP", "CUBE") and self.peek().key == "(":
                select.grouping = self.take().key
                self.take()
            select.group_by = self.separated(self.aliased)
            if select.grouping:
                self.expect(")")
        while self.accept("WITH"):
            if self.accept("TOTALS"):
                select.totals = True
            elif not select.grouping and self.token.key in ("ROLLUP", "CUBE"):
                select.grouping = self.take().key
            else:
                raise self.unexpected()

    def _window(self) -> list[Node]:
        self.identifier()
        self.expect("AS")
        return self.window()

    def _order_by(self, select: Select) -> None:
        if not self.accept("ORDER", "BY"):
            return
        select.order_by = self.separated(self.sort)
        if self.accept("INTERPOLATE"):
            select.interpolate = []
            if self.accept("("):
                while not self.accept(")"):
                    select.interpolate.append(self.expression())
                    self.accept_any(",", "AS")

    def _limits(self, select: Select) -> None:
        limit = self._limit()
        if limit and self.accept("BY"):
            limit.by = self.separated(self.aliased)
            select.limit_by, limit = limit, self._limit()
        if not limit and self.accept("OFFSET"):
            limit = Limit(None, self.expression())
            self.accept_any("ROW", "ROWS")
        if self.accept("FETCH"):
            limit = limit or Limit(None)
            self.accept_any("FIRST", "NEXT")
            limit.count = self.expression()
            self.accept_any("ROW", "ROWS")
            limit.ties = self.accept("WITH", "TIES")
            self.accept("ONLY")
        select.limit = select.limit or limit

    def _limit(self) -> Limit | None:
        if not self.accept("LIMIT"):
            return None
        limit = Limit(self.expression())
        if self.accept(","):
            limit = Limit(self.expression(), limit.count)
        elif self.accept("OFFSET"):
            limit.offset = self.expression()
        limit.ties = self.accept("WITH", "TIES")
        return limit

    def settings(self) -> dict[str, str]:
        def setting() -> tuple[str, str]:
            name = self.identifier()
            ends = (*_AFTER_A_SETTING, *_SET_OPERATORS)
            return name, self.skip_until(*ends) if self.accept("=") else "1"

        return dict(self.separated(setting))
