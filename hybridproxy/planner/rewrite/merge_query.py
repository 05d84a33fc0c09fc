"""The merge query: the user's own SELECT, over the columns that the branches export."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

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


class Export(NamedTuple):
    name: str
    sql: Sql


@dataclass
class Exports:
    """The columns of a branch, each under a key that tells equal ones."""

    columns: dict[Hashable, Export] = field(default_factory=dict)
    exprs: dict[Hashable, ResolvedExpr] = field(default_factory=dict)  # what each stands for
    functions: dict[Hashable, str] = field(default_factory=dict)  # what each partial calls
    _names: dict[Hashable, set[str]] = field(default_factory=dict)  # by `ResolvedExpr.key`

    def add(self, key: Hashable, sql: Sql, expr: ResolvedExpr | None = None) -> str:
        """Export a column, unless the key has one already, and give its quoted name."""
        if key not in self.columns:
            self.columns[key] = Export(f"{PREFIX}{len(self.columns)}", sql)
        name = self.columns[key].name
        if expr:
            self.exprs.setdefault(key, expr)
            self._names.setdefault(expr.key, set()).add(name)
        return identifier(name)

    def names_of(self, exprs: Iterable[ResolvedExpr]) -> set[str]:
        """The names of the columns that stand for these expressions."""
        return {name for expr in exprs for name in self._names[expr.key]}

    def head(self, instead: Mapping[Hashable, Sql] | None = None) -> Sql:
        """The SELECT list of a branch. `instead` gives other SQL for some of the columns."""
        instead = instead or {}
        items = [
            concat(instead.get(key, column.sql), f" AS {column.name}")
            for key, column in self.columns.items()
        ]
        return join(", ", items)


class MergeQuery:
    def __init__(self, branch: BranchInput, names: Names) -> None:
        self.branch, self.scope, self.select = branch, branch.scope, branch.scope.select
        self._names = names
        # The exported expressions that are more than merged and shown.
        self.computed_on: list[ResolvedExpr] = []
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
        expr = self.scope.resolve(node)
        require_movable(expr)
        return expr

    def position(self, node: Node) -> int | None:
        """The place in the SELECT list that an element of GROUP BY or ORDER BY stands for."""
        value = tree.bare(node)
        negative = isinstance(value, Call) and value.name == "negate"
        numeric = isinstance(value, Literal) and value.kind == "number"
        if not self.scope.settings.on("enable_positional_arguments", True):
            return None
        is_negative_constant = negative and not self.resolve(node).traits
        if not numeric and not is_negative_constant:
            return None
        if (
            isinstance(node, Literal)
            and node.text.isdigit()
            and 0 < int(node.text) <= len(self.items)
        ):
            return int(node.text) - 1
        raise NotApplicableError("expression", "a number may or may not be a position")

    def element(self, node: Node) -> ResolvedExpr:
        """Resolve an element of GROUP BY or ORDER BY, which may be a position."""
        position = self.position(node)
        return self.resolve(node) if position is None else self.items[position]

    def edits(self, swap: Callable[[ResolvedExpr], str | None]) -> list[Edit]:
        """Every clause but FROM, PREWHERE and WHERE, with `swap` applied."""
        select = self.select
        filled = any(sort.fill is not None for sort in select.order_by)

        def over_exports(expr: ResolvedExpr) -> Sql:
            """The expression as the merge query computes it from the exports."""
            exported = []

            def swap_and_note(part: ResolvedExpr) -> str | None:
                swapped = swap(part)
                if swapped is not None:
                    exported.append(part)
                return swapped

            sql = resolved.render(expr, self.branch.edits, swap_and_note)
            if filled or exported != [expr]:
                self.computed_on += exported
            return sql

        changes = [self._with_clause(), *self._items(over_exports)]
        outputs = {
            item.name: self.resolve(item) for item in select.items if isinstance(item, Alias)
        }
        for clause in (*select.distinct_on, *select.after_filters()):
            if clause in (select.interpolate or ()) or self.scope.is_shorthand(clause):
                continue
            nodes = clause.children() if isinstance(clause, Sort) else [clause]
            for node in nodes:
                expr = self.resolve(node)
                # Expanding the alias of a number would turn it into a position.
                if isinstance(node, Name) and (
                    outputs.get(node.parts[0]) is expr or self._is_constant_with(node)
                ):
                    continue
                if isinstance(node, Name) and isinstance(expr.node, Literal):
                    raise NotApplicableError("expression", "a constant might become a position")
                changes.append((node.start, node.end, over_exports(expr)))
        return changes

    def _with_clause(self) -> Edit:
        """Rewrite WITH without the aliases of row values, whose columns are no longer there."""
        select, text = self.select, self.branch.edits.splice
        kept = [text(node.start, node.end) for node in select.withs if self._stays_in_with(node)]
        opening = "WITH RECURSIVE" if select.recursive else "WITH"
        clause = concat(f"{opening} ", join(", ", kept), " ") if kept else ""
        return select.start, select.select_at + len("SELECT"), concat(clause, "SELECT")

    def _stays_in_with(self, node: Node) -> bool:
        if not isinstance(node, Alias):
            return True
        return not self.scope.resolve(node).traits & (
            resolved.ROW | resolved.AGGREGATE | resolved.WINDOW
        )

    def _is_constant_with(self, name: Name) -> bool:
        """Whether the name is that of a constant which the merge query's WITH still defines."""
        is_defined = any(
            isinstance(node, Alias) and (node.name,) == name.parts and self._stays_in_with(node)
            for node in self.select.withs
        )
        return is_defined and not self.scope.resolve(name).traits & resolved.ROW

    def _items(self, over_exports: Callable[[ResolvedExpr], Sql]) -> list[Edit]:
        """Rewrite the SELECT list, so that each column keeps the name that it had."""
        changes: list[Edit] = []
        given: dict[str, str] = {}

        def named(name: str | None, expr: ResolvedExpr) -> Sql:
            sql = over_exports(expr)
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
