"""What each name in one SELECT means, by the rules of ClickHouse's analyzer.

A lambda's parameter comes first, then an alias (except within its own definition), then a column.
Where those rules are not certain the expression is opaque, which no rule prunes by or moves.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from hybridproxy.model import HybridTable, Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.settings import Settings
from hybridproxy.sql import tree
from hybridproxy.sql.budget import spend
from hybridproxy.sql.tree import Alias, Call, Name, Node, Select, Source, Star, Subquery

MAX_EXPRESSION_SIZE = 5000  # aliases of aliases can grow exponentially
MEMBERSHIP = frozenset({"in", "notIn", "globalIn", "globalNotIn", "nullIn", "notNullIn"})
_CALLED_WITHOUT_PARENTHESES = {"current_date": "today", "current_timestamp": "now"}
_TRAITS = {
    "pure": 0,
    "clock": resolved.CLOCK,
    "lookup": resolved.LOOKUP,
    "expanding": resolved.ROW | resolved.EXPANDS,
    "volatile": resolved.ROW | resolved.VOLATILE,
    "unknown": resolved.ROW | resolved.OPAQUE,
}
_UNKNOWN = resolved.ROW | resolved.OPAQUE


@dataclass(eq=False)
class TableExpression:
    """One table expression in FROM."""

    source: Source
    qualifiers: list[tuple[str, ...]]
    scope: Scope
    table: HybridTable | None = None
    inner: Scope | None = None  # of a subquery or CTE that is a single SELECT
    over_hybrid: bool = False  # whether it reads a hybrid table, at any depth
    # The segments that only their files' statistics rule out.
    pruned_by_statistics: list[Segment] = field(default_factory=list)

    @property
    def qualifier(self) -> str:
        return self.qualifiers[0][-1] if self.qualifiers else "_hp_rows"

    @cached_property
    def columns(self) -> dict[str, ResolvedExpr] | None:
        """Its columns, in the order that matchers give them. None if they are not all known."""
        if self.table:
            node = self.source.table
            return {
                c.name: ResolvedExpr(
                    "column", node, (id(self), c.name), resolved.ROW, c.name, owner=self
                )
                for c in sorted(self.table.columns, key=lambda c: c.default_kind == "ALIAS")
            }
        return self.inner.outputs if self.inner else None

    def starred(self) -> dict[str, ResolvedExpr] | None:
        """The columns that `*` stands for. None if they are not all known."""
        if not self.columns or not self.table:
            return self.columns
        hidden = {column.name for column in self.table.columns if self.scope.settings.hides(column)}
        return {name: expr for name, expr in self.columns.items() if name not in hidden}


@dataclass(eq=False)
class Scope:
    select: Select
    text: str
    functions: Functions
    settings: Settings
    withs: list[Node]  # of the queries around it
    named: bool  # whether anything can see its column names
    consumer: TableExpression | None = None  # what it stands as in another SELECT's FROM
    inputs: list[TableExpression] = field(default_factory=list)
    _resolved: dict[Node, ResolvedExpr] = field(default_factory=dict)
    _defining: list[str] = field(default_factory=list)  # the aliases that are being resolved
    _lambda_parameters: tuple[str, ...] = ()  # of the lambdas around what is being resolved

    @property
    def over_hybrid(self) -> bool:
        return any(each.over_hybrid for each in self.inputs)

    @cached_property
    def own_nodes(self) -> list[Node]:
        return list(tree.walk(self.select, into_queries=False))

    @cached_property
    def aliases(self) -> dict[str, list[Alias]]:
        found: dict[str, list[Alias]] = {}
        for node in self.own_nodes:
            if isinstance(node, Alias):
                found.setdefault(node.name, []).append(node)
        return found

    @cached_property
    def _rebound_names(self) -> set[str]:
        """Names to which ARRAY JOIN or USING gives another value or type."""
        nodes: list[Node] = []
        for source in self.select.sources:
            if isinstance(source, tree.ArrayJoin):
                nodes += source.items
            elif source.join:
                nodes += source.join.using
        names = {node.name for node in nodes if isinstance(node, Alias)}
        return names | {part for node in nodes if isinstance(node, Name) for part in node.parts}

    @cached_property
    def outputs(self) -> dict[str, ResolvedExpr] | None:
        """The SELECT's columns that have plain names. None if a star cannot be expanded."""
        found: dict[str, ResolvedExpr] = {}
        for item in self.select.items:
            columns = self.expand(item) if isinstance(item, Star) else {}
            if columns is None:
                return None
            if name := self.short_name(item):
                columns = {name: self.resolve(item)}
            for name, expr in columns.items():
                same = found.setdefault(name, expr).key == expr.key
                found[name] = expr if same else self._leaf(item, _UNKNOWN)
        return found

    def expand(self, star: Star) -> dict[str, ResolvedExpr] | None:
        """The columns that a star stands for. None if that is not certain."""
        if not star.plain or len(self.select.sources) != 1:
            return None
        only = self.inputs[0]
        if only.inner and not only.inner.is_plainly_named_throughout:
            return None
        spend(len(only.columns or ()) // 8)
        return only.starred() if not star.qualifier or star.qualifier in only.qualifiers else None

    @cached_property
    def is_plainly_named_throughout(self) -> bool:
        return all(map(self.is_plainly_named, self.select.items))

    @cached_property
    def _short_names(self) -> list[str]:
        return [self.short_name(each) for each in self.select.items]

    def is_plainly_named(self, item: Node) -> bool:
        names = self._short_names
        if isinstance(item, Star):
            return len(names) == 1 or not any(n in (self.expand(item) or ()) for n in names)
        return bool(name := self.short_name(item)) and names.count(name) == 1

    def is_shorthand(self, node: Node) -> bool:
        """Whether it is `*`, or the ALL of GROUP BY and ORDER BY."""
        value = node.value if isinstance(node, tree.Sort) else node
        if isinstance(value, Name) and self.text[value.start : value.end].upper() == "ALL":
            return (
                bool(self.resolve(value).traits & resolved.OPAQUE)
                and value not in self.select.items
            )
        return isinstance(value, Star)

    def reads_a_table(self, call: Call) -> bool:
        """Whether it is an IN over a subquery or a table."""
        if call.name not in MEMBERSHIP or len(call.args) != 2:
            return False
        right = self.resolve(call.args[1])
        return isinstance(right.node, Subquery) or self._names_a_table(right)

    def short_name(self, item: Node) -> str:
        """The column name of an alias or of a plain column, else nothing."""
        if isinstance(item, Alias):
            return item.name
        if not isinstance(item, Name):
            return ""
        if len(item.parts) == 1:
            return "" if self.resolve(item).traits & resolved.OPAQUE else item.parts[0]
        if len(self.select.sources) == 1 and not self.resolve(item).traits & resolved.OPAQUE:
            name = ".".join(self._candidates(item.parts)[0][1])
            # Where an alias has taken the bare name, the column keeps its qualifier.
            taken = [*self.aliases, *(node.name for node in self.withs if isinstance(node, Alias))]
            return "" if name in taken or name.partition(".")[0] in taken else name
        return ""

    def resolve(self, node: Node) -> ResolvedExpr:
        if self._lambda_parameters:
            return self._build(node)
        if node not in self._resolved:
            self._resolved[node] = self._build(node)
        return self._resolved[node]

    def _leaf(self, node: Node, traits: int = 0) -> ResolvedExpr:
        return ResolvedExpr("leaf", node, self.text[node.start : node.end], traits)

    def _build(self, node: Node) -> ResolvedExpr:
        spend()
        if isinstance(node, Name):
            return self._look_up(node)
        if isinstance(node, Alias):
            return self._define(node)
        if isinstance(node, tree.Parens):
            return self.resolve(node.value)
        if isinstance(node, Call):
            return self._call(node)
        if isinstance(node, tree.Lambda):
            return self._lambda(node)
        if isinstance(node, tree.Sort):
            return self._combine(node, "sort", tuple(map(self.resolve, node.children())), 0)
        if isinstance(node, Subquery):
            if self.may_vary(node):
                return self._leaf(node, resolved.LOOKUP | resolved.VOLATILE)
            return self._leaf(node, resolved.LOOKUP)
        return self._leaf(node, _UNKNOWN if isinstance(node, Star) else 0)

    def _define(self, alias: Alias) -> ResolvedExpr:
        texts = {self.text[a.value.start : a.value.end] for a in self.aliases.get(alias.name, ())}
        if len(texts) > 1 or self._lambda_parameters:
            return self._leaf(alias, _UNKNOWN)
        self._defining.append(alias.name)
        expr = self.resolve(alias.value)
        self._defining.pop()
        return expr

    def _lambda(self, node: tree.Lambda) -> ResolvedExpr:
        outside = self._lambda_parameters
        self._lambda_parameters += node.parameters
        body = self.resolve(node.value)
        self._lambda_parameters = outside
        captures = any(each.qualifier in node.parameters for each in self.inputs)
        expr = self._combine(node, "lambda", (body,), _UNKNOWN if captures else 0, node.parameters)
        if not outside:
            expr.traits &= ~resolved.LOCAL
        return expr

    def may_vary(self, rows: Node) -> bool:
        """Whether a subquery may give other rows each time, and so to each segment's branch."""
        return any(
            (isinstance(node, Select) and (node.limit or node.limit_by or node.distinct_on))
            or (isinstance(node, Call) and self.functions.nature(node.name) == "volatile")
            for node in tree.walk(rows)
        )

    def _call(self, call: Call) -> ResolvedExpr:
        name = call.name if call.operator else self.functions.canonical(call.name)
        aggregate = None if call.operator else self.functions.aggregate(call.name)
        args = [self.resolve(child) for child in call.children()]
        if aggregate and aggregate.base == "count" and not call.distinct:
            args = [self._leaf(a.node) if _is_bare_star(a.node) else a for a in args]
        if name in MEMBERSHIP and len(args) == 2 and self._names_a_table(args[1]):
            joined = resolved.ROW | resolved.FOREIGN if len(self.select.sources) > 1 else 0
            args[1] = self._leaf(args[1].node, resolved.LOOKUP | joined)
        if call.window is not None:
            traits = resolved.WINDOW
        elif aggregate:
            traits = resolved.AGGREGATE
        else:
            traits = 0 if call.operator else _TRAITS[self.functions.nature(name)]
        detail = (call.detail, call.distinct, len(call.parameters), call.filter is None)
        expr = self._combine(call, name, tuple(args), traits, detail)
        if traits == resolved.AGGREGATE and expr.kind == "call":
            expr.kind = "aggregate"
        return expr

    def _names_a_table(self, expr: ResolvedExpr) -> bool:
        return (
            expr.kind == "leaf" and isinstance(expr.node, Name) and bool(expr.traits & resolved.ROW)
        )

    def _combine(
        self,
        node: Node,
        name: str,
        args: tuple[ResolvedExpr, ...],
        traits: int,
        detail: object = (),
    ) -> ResolvedExpr:
        size = 1 + sum(arg.size for arg in args)
        if size > MAX_EXPRESSION_SIZE:
            return self._leaf(node, _UNKNOWN)
        for arg in args:
            traits |= arg.traits
        key = (name, detail, *(arg.key for arg in args))
        return ResolvedExpr("call", node, key, traits, name, args, size)

    def _look_up(self, name: Name) -> ResolvedExpr:
        first = name.parts[0]
        if first in self._lambda_parameters:
            return self._leaf(name, resolved.LOCAL)
        if self._rebound_names.intersection(name.parts) and not self._is_column_of_another(name):
            return self._leaf(name, resolved.ROW | resolved.FOREIGN)
        column = self._column(name)
        if first in self.aliases and self._defining[-1:] != [first]:
            return self._aliased(name, column)
        inherited = [w for w in self.withs if isinstance(w, Alias) and w.name == first]
        if inherited:
            return self._inherited(name, inherited, column)
        if column:
            return column
        if len(self.select.sources) > 1:
            return self._leaf(name, resolved.ROW | resolved.FOREIGN)
        if len(name.parts) == 1 and (function := _CALLED_WITHOUT_PARENTHESES.get(first.lower())):
            return ResolvedExpr("call", name, function, resolved.CLOCK, function)
        return self._leaf(name, _UNKNOWN)

    def _is_column_of_another(self, name: Name) -> bool:
        """`e.x`, where only the qualifier `e` is among the rebound names."""
        return self._rebound_names.isdisjoint(name.parts[1:]) and any(
            name.parts[:1] in each.qualifiers for each in self.inputs
        )

    def _aliased(self, name: Name, column: ResolvedExpr | None) -> ResolvedExpr:
        """Resolve a name that begins with an alias. `column` is what it would mean otherwise."""
        alias = self.aliases[name.parts[0]][0]
        if len(name.parts) > 1:
            # `count() AS events` has no parts, so `events.day` is still the table's.
            value = tree.bare(alias.value)
            scalar = isinstance(value, Call) and value.name.lower() in ("count", "sum", "uniq")
            return column if column and scalar else self._leaf(name, _UNKNOWN)
        if self.settings.on("prefer_column_name_to_alias"):
            if column:
                return column
            if any(each.columns is None for each in self.inputs):
                return self._leaf(name, _UNKNOWN)
        if alias.name in self._defining:
            return self._leaf(name, _UNKNOWN)
        # The alias is defined outside any lambda, and a lambda's parameter must not capture it.
        parameters = self._lambda_parameters
        self._lambda_parameters = ()
        expr = self.resolve(alias)
        self._lambda_parameters = parameters
        if parameters:
            used = {part.node.parts[0] for part in expr.walk() if isinstance(part.node, Name)}
            if not used.isdisjoint(parameters):
                return self._leaf(name, _UNKNOWN)
        return expr

    def _inherited(
        self, name: Name, aliases: list[Alias], column: ResolvedExpr | None
    ) -> ResolvedExpr:
        """Resolve a name from the WITH of an enclosing query. Only a constant is understood."""
        if len(aliases) != 1 or len(name.parts) != 1 or column or name.parts[0] in self._defining:
            return self._leaf(name, _UNKNOWN)
        if any(each.columns is None for each in self.inputs):
            return self._leaf(name, _UNKNOWN)
        alias = aliases[0]
        inside = list(tree.walk(alias.value, into_queries=False))
        names = {node.parts[0] for node in inside if isinstance(node, Name)}
        taken = [*self.aliases, *self._defining, *self._lambda_parameters]
        if not names.isdisjoint(taken) or any(isinstance(node, Alias) for node in inside):
            return self._leaf(name, _UNKNOWN)
        self._defining.append(alias.name)
        expr = self.resolve(alias.value)
        self._defining.pop()
        if expr.traits & resolved.NOT_CONSTANT & ~resolved.LOOKUP:
            return self._leaf(name, _UNKNOWN)
        return expr

    def _candidates(self, parts: tuple[str, ...]) -> list[tuple[TableExpression, tuple[str, ...]]]:
        """Each input that may hold the name, with the name as that input knows it."""
        found = [
            (each, parts[len(qualifier) :])
            for each in self.inputs
            for qualifier in each.qualifiers
            if len(qualifier) < len(parts) and parts[: len(qualifier)] == qualifier
        ]
        for each in self.inputs:
            if each.columns is None:
                return found or [(each, parts)]
            if parts[0] in each.columns or ".".join(parts) in each.columns:
                return [*found, (each, parts)]
        return found

    def _column(self, name: Name) -> ResolvedExpr | None:
        """Resolve a name as a column. None if no input is known to have it."""
        candidates = self._candidates(name.parts)
        if len(candidates) > 1:
            return self._leaf(name, _UNKNOWN)
        if not candidates:
            return None
        table, parts = candidates[0]
        columns = table.columns
        if columns is None:
            return None
        # The longest start of the name that is a column. The rest is the path of a subcolumn.
        for length in range(len(parts), 0, -1):
            if expr := columns.get(".".join(parts[:length])):
                if not (path := parts[length:]):
                    return expr
                if expr.kind != "column":
                    break
                key, path = (expr.key, path), expr.path + path
                return ResolvedExpr(
                    "column", name, key, resolved.ROW, expr.name, owner=expr.owner, path=path
                )
        return self._leaf(name, _UNKNOWN)


def _is_bare_star(node: Node) -> bool:
    return isinstance(node, Star) and node.plain and not node.qualifier
