"""The merge query of a split: the user's own SELECT, over the columns that the branches export."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from hybridproxy.model import Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.plan import NotApplicable
from hybridproxy.planner.rewrite.branch_input import BranchInput, refuse
from hybridproxy.planner.rewrite.names import Names
from hybridproxy.planner.rewrite.scan import is_mergetree
from hybridproxy.sql import tree
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.splice import Edit
from hybridproxy.sql.tree import Alias, Call, Literal, Name, Node, Sort, Star

PREFIX = "_hp_"
_EXPORT = re.compile(rf"{PREFIX}\d+")


class NotApplicableError(Exception):
    """Ends the walk over an expression early. The rule that began it returns the value."""

    def __init__(self, why_not: NotApplicable) -> None:
        self.why_not = why_not


@dataclass
class Split:
    """A branch is `SELECT head FROM ... WHERE ... tail`. `outer` lacks only its FROM."""

    head: str
    tail: str
    merge: list[Edit]
    latest: tuple[ResolvedExpr, int] | None = None  # ORDER BY this column DESC LIMIT this many
    shown: int = 0  # of those, the rows that are left after the offset
    groups: bool = False  # by keys
    follows_clock: bool = False
    computed_on: Collection[str] = ()
    explicit_head: str = ""  # with what aggregate_functions_null_for_empty would add, spelled out

    def branch(
        self,
        branch: BranchInput,
        segment: Segment,
        also: Sequence[str] = (),
        more_settings: str = "",
    ) -> str:
        """Read-only accounts have its SETTINGS ignored, so no answer may depend on them."""
        head, settings = self.head, []
        if segment.distributed and self.explicit_head:
            # A shard would apply that setting a second time, and then miss its own columns.
            head = self.explicit_head
            settings.append("aggregate_functions_null_for_empty = 0")
        rows = branch.rows(segment, also)
        # The merge query merges anyway. A subquery would inherit this, so there must be none.
        alone = not branch.traits & resolved.LOOKUP and not branch.joined and not also
        if self.groups and alone and segment.distributed and is_mergetree(segment):
            settings.append(f"distributed_group_by_no_merge = 1{more_settings}")
            # Nearly every row passes the predicate, so reading its column first is wasted.
            if not branch.where and not branch.scan.restrictions(segment, branch.qualifier):
                settings.append("optimize_move_to_prewhere = 0")
        sql = f"SELECT {head} {rows}{self.tail}"
        return f"({sql} SETTINGS {', '.join(settings)})" if settings else sql


@dataclass
class Exports:
    """The columns of a branch."""

    columns: dict[Hashable, tuple[str, str]] = field(default_factory=dict)

    def add(self, key: Hashable, sql: Callable[[], str]) -> str:
        if key not in self.columns:
            self.columns[key] = (f"{PREFIX}{len(self.columns)}", sql())
        return identifier(self.columns[key][0])

    def head(self, instead: Mapping[str, str] | None = None) -> str:
        columns = self.columns.values()
        return ", ".join(f"{(instead or {}).get(sql, sql)} AS {name}" for name, sql in columns)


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
                self.items += map(self._checked, columns.values())
            else:
                raise NotApplicableError(
                    NotApplicable("expression", "a * or matcher is not understood")
                )

    def resolve(self, node: Node) -> ResolvedExpr:
        return self._checked(self.scope.resolve(node))

    def _checked(self, expr: ResolvedExpr) -> ResolvedExpr:
        if why_not := refuse(expr):
            raise NotApplicableError(why_not)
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
        raise NotApplicableError(
            NotApplicable("expression", "a number may or may not be a position")
        )

    def element(self, node: Node) -> ResolvedExpr:
        position = self.position(node)
        return self.resolve(node) if position is None else self.items[position]

    def edits(self, swap: Callable[[ResolvedExpr], str | None]) -> list[Edit]:
        """Every clause but FROM, PREWHERE and WHERE, with `swap` applied."""
        select = self.select
        filled = any(sort.fill is not None for sort in select.order_by)

        def lift(expr: ResolvedExpr) -> str:
            sql = resolved.render(expr, self.branch.edits, swap)
            if filled or swap(expr) is None:
                self.computed_on.update(_EXPORT.findall(sql))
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
                    raise NotApplicableError(
                        NotApplicable("expression", "a constant might become a position")
                    )
                changes.append((node.start, node.end, lift(expr)))
        return changes

    def _withs(self) -> Edit:
        """Aliases of row values go, since their columns are no longer there."""
        select, text = self.select, self.branch.edits.text
        kept = [text(node.start, node.end) for node in select.withs if self._stays(node)]
        opening = "WITH RECURSIVE" if select.recursive else "WITH"
        clause = f"{opening} {', '.join(kept)} " if kept else ""
        return select.start, select.select_at + len("SELECT"), f"{clause}SELECT"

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

    def _items(self, lift: Callable[[ResolvedExpr], str]) -> list[Edit]:
        changes: list[Edit] = []
        given: dict[str, str] = {}

        def named(name: str | None, expr: ResolvedExpr) -> str:
            sql = lift(expr)
            if name and given.setdefault(name, sql) != sql:
                raise NotApplicableError(
                    NotApplicable("names", "two different columns have one name")
                )
            return f"{sql} AS {identifier(name)}" if name else sql

        for item in self.select.items:
            if item in self._starred:
                text = ", ".join(named(*column) for column in self._starred[item].items())
            elif isinstance(item, Name) and self._is_constant_with(item):
                continue
            elif not self.scope.named and not isinstance(item, Alias):
                text = named(None, self.resolve(item))
            elif name := self._names.of(item, self.scope):
                text = named(name, self.resolve(item))
            else:
                raise NotApplicableError(
                    NotApplicable("names", "ClickHouse did not tell the column names")
                )
            changes.append((item.start, item.end, text))
        return changes
