"""The operators of a plan tree. Its root is the user's own text, with these in its holes.

SELECT sum(p0) FROM _ ORDER BY 1       the merge query, Spliced
  Union
    Branch  SELECT count() AS p0 FROM _
      SegmentScan  hot WHERE _
        Expression
    Branch  ...
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.sql.splice import Operator, Sql, concat, join

NO_MERGE = "distributed_group_by_no_merge = 1"


def conjunction(keyword: str, conditions: Sequence[Sql]) -> Sql:
    return concat(f" {keyword} (", join(") AND (", conditions), ")") if conditions else ""


@dataclass(eq=False)
class Expression(Operator):
    """SQL whose meaning is known, so that a later rule can examine it."""

    expr: ResolvedExpr
    sql: Sql
    source: str  # the text that `expr` points into

    def parts(self) -> Sequence[Sql]:
        return (self.sql,)


@dataclass(eq=False)
class SegmentScan(Operator):
    tables: Sql  # the segment's relation, and what is joined to it
    prewhere: Sequence[Sql] = ()
    where: Sequence[Sql] = ()

    def parts(self) -> Sequence[Sql]:
        return self.tables, conjunction("PREWHERE", self.prewhere), conjunction("WHERE", self.where)


@dataclass(eq=False)
class Branch(Operator):
    """One segment's share of a SELECT."""

    head: Sql
    scan: SegmentScan
    tail: Sql = ""
    settings: Sequence[str] = ()  # read-only accounts have them ignored, so no answer needs them

    def where(self, *conditions: Sql) -> Branch:
        """The same branch with these conditions in place of its own."""
        return replace(self, scan=replace(self.scan, where=conditions))

    def parts(self) -> Sequence[Sql]:
        select = ("SELECT ", self.head, " FROM ", self.scan, self.tail)
        return ("(", *select, f" SETTINGS {', '.join(self.settings)})") if self.settings else select


@dataclass(eq=False)
class Union(Operator):
    branches: Sequence[Sql]

    def parts(self) -> Sequence[Sql]:
        return "(", join(" UNION ALL ", self.branches), ")"
