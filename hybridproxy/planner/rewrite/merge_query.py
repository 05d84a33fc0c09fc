"""The merge query: the user's own SELECT, over the columns that the branches export."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.plan import NotApplicableError
from hybridproxy.planner.rewrite.branch_input import BranchInput, require_movable
from hybridproxy.planner.rewrite.names import Names
from hybridproxy.sql import tree
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.splice import Edit, Sql, concat, join
from hybridproxy.sql.tree import Alias, Call, Literal, Name, Node, Sort, Star

PREFIX = "_hp_"
_EXPORT = re.compile(rf"{PREFIX}\d+")


@dataclass
class Exports:
    """The columns of a branch."""

    columns: dict[Hashable, tuple[str, Sql]] = field(default_factory=dict)
    exprs: dict[Hashable, ResolvedExpr] = field(default_factory=dict)  # of keys and aggregates

    def add(self, key: Hashable, sql: Sql, expr: ResolvedExpr | None = None) -> str:
        if expr:
            self.exprs.setdefault(key, expr)
        return identifier(self.columns.setdefault(key, (f"{PREFIX}{len(self.columns)}", sql))[0])

    def head(self, instead: Mapping[Hashable, Sql] | None = None) -> Sql:
        listed = [((instead or {}).get(k, sql), name) for k, (name, sql) in self.columns.items()]
        return join(", ", [concat(sql, f" AS {name}") for sql, name in listed])


class MergeQuery:
    def __init__(self, branch: BranchInput, names: Names) -> None:
        self.branch, self.scope, self.select = branch, branch.scope, branch.scope.select
        self._names = names
        self.computed_on: set[str] = set()  # the exports that are more than merged and shown
        self._starred: dict[Node, dict[str, ResolvedExpr]] = {}
        self.items: list[ResolvedExpr] = []  # stars expanded
        for item in self.select.items:
            if not isinstance(item, Star):
                self.items.append(self.resolve(item))
            elif columns := self.scope.expand(item):
                self._starred[item] = columns
                for column in columns.values():
                    require_movable(column)
                    self.items.append(column)
            else:
                raise NotApplicableError("expression", "a * or matcher is not understood")

    def resolve(self, node: Node) -> ResolvedExpr:
        require_movable(expr := self.scope.resolve(node))
        return expr

    def position(self, node: Node) -> int | None:
        """The place in the SELECT list that an element of GROUP BY or ORDER BY stands for."""
        value = tree.bare(node)
        negative = isinstance(value, Call) and value.name == "negate"
        numeric = isinstance(value, Literal) and value.kind == "number"
        if not self.scope.settings.on("enable_positional_arguments", True):
            return None
        if not numeric and not (negative and not self.resolve(node).traits):
            return None
        if (
            isinstance(node, Literal)
            and node.text.isdigit()
            and 0 < int(node.text) <= len(self.items)
        ):
            return int(node.text) - 1
        raise NotApplicableError("expression", "a number may or may not be a position")

    def element(self, node: Node) -> ResolvedExpr:
        position = self.position(node)
        return self.resolve(node) if position is None else self.items[position]

    def edits(self, swap: Callable[[ResolvedExpr], str | None]) -> list[Edit]:
        """Every clause but FROM, PREWHERE and WHERE, with `swap` applied."""
        select = self.select
        filled = any(sort.fill is not None for sort in select.order_by)

        def lift(expr: ResolvedExpr) -> Sql:
            sql = resolved.render(expr, self.branch.edits, swap)
            if filled or swap(expr) is None:
                self.computed_on.update(_EXPORT.findall(str(sql)))
            return sql

        changes = [self._withs(), *self._items(lift)]
        outputs = {
            item.name: self.resolve(item) for item in select.items if isinstance(item, Alias)
        }
        for clause in (*select.distinct_on, *select.after_filters()):
            if clause in (select.interpolate or ()) or self.scope.is_shorthand(clause):
                continue
            for node in clause.children() if isinstance(clause, Sort) else [clause]:
                expr = self.resolve(node)
                # Expanding the alias of a number would turn it into a position.
                if isinstance(node, Name) and (
                    outputs.get(node.parts[0]) is expr or self._is_constant_with(node)
                ):
                    continue
                if isinstance(node, Name) and isinstance(expr.node, Literal):
                    raise NotApplicableError("expression", "a constant might become a position")
                changes.append((node.start, node.end, lift(expr)))
        return changes

    def _withs(self) -> Edit:
        """Aliases of row values go, since their columns are no longer there."""
        select, text = self.select, self.branch.edits.splice
        kept = [text(node.start, node.end) for node in select.withs if self._stays(node)]
        opening = "WITH RECURSIVE" if select.recursive else "WITH"
        clause = concat(f"{opening} ", join(", ", kept), " ") if kept else ""
        return select.start, select.select_at + len("SELECT"), concat(clause, "SELECT")

    def _stays(self, node: Node) -> bool:
        if not isinstance(node, Alias):
            return True
        return not self.scope.resolve(node).traits & (
            resolved.ROW | resolved.AGGREGATE | resolved.WINDOW
        )

    def _is_constant_with(self, name: Name) -> bool:
        return (
            any(
                isinstance(node, Alias) and (node.name,) == name.parts and self._stays(node)
                for node in self.select.withs
            )
            and not self.scope.resolve(name).traits & resolved.ROW
        )

    def _items(self, lift: Callable[[ResolvedExpr], Sql]) -> list[Edit]:
        changes: list[Edit] = []
        given: dict[str, str] = {}

        def named(name: str | None, expr: ResolvedExpr) -> Sql:
            sql = lift(expr)
            if name and given.setdefault(name, str(sql)) != str(sql):
                raise NotApplicableError("names", "two different columns have one name")
            return concat(sql, f" AS {identifier(name)}") if name else sql

        for item in self.select.items:
            if item in self._starred:
                text = join(", ", [named(*column) for column in self._starred[item].items()])
            elif isinstance(item, Name) and self._is_constant_with(item):
                continue
            elif not self.scope.named and not isinstance(item, Alias):
                text = named(None, self.resolve(item))
            elif name := self._names.of(item, self.scope):
                text = named(name, self.resolve(item))
            else:
                raise NotApplicableError("names", "ClickHouse did not tell the column names")
            changes.append((item.start, item.end, text))
        return changes
