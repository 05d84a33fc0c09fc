"""Answer `ORDER BY time DESC LIMIT n` at about the cost of the first segment alone.

If no other segment reaches past some instant, and the first has n rows after it, the others need
not be read. Failing that, they are read only from the first segment's n-th row on, which Iceberg's
file statistics make cheap.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from hybridproxy.model import Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.predicates import read_predicate
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.context import Context
from hybridproxy.planner.prune.domain import OrderedDomain, Range, domain_of
from hybridproxy.planner.rewrite.branch_input import BranchInput
from hybridproxy.planner.rewrite.merge_query import Split
from hybridproxy.planner.rewrite.scan import is_mergetree
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.quote import identifier

MAX_ROWS = 100_000


class FirstAlone(NamedTuple):
    segment: Segment  # the first, narrowed to the rows that are later than all others
    question: str  # whether those fill the limit
    unfiltered: str  # follows FROM: those rows, if they are the table's last; empty if no gain


class LatestRows:
    def __init__(
        self, branch: BranchInput, column: ResolvedExpr, rows: int, domain: OrderedDomain
    ) -> None:
        self._branch, self._column, self._rows, self._domain = branch, column, rows, domain

    @classmethod
    def of(cls, branch: BranchInput, column: ResolvedExpr, rows: int) -> LatestRows | None:
        table = branch.scan.table
        kind = next(c.type for c in table.columns if c.name == column.name)
        domain = domain_of(kind)
        if not domain or not domain.temporal or "Nullable" in kind or rows > MAX_ROWS:
            return None
        segments = branch.scan.segments
        if (
            len(segments) < 2
            or segments[0] is not table.segments[0]
            or branch.traits & resolved.LOOKUP
        ):
            return None
        return cls(branch, column, rows, domain)

    def floor(self) -> str:
        """A condition for the branches after the first."""
        branch = self._branch
        column = branch.sql(self._column)
        order = f"ORDER BY {column} DESC LIMIT 1 OFFSET {self._rows - 1}"
        nth = f"(SELECT {column} {branch.rows(branch.scan.segments[0])} {order})"
        return f"({nth} AS _hp_floor) IS NULL OR {column} >= _hp_floor"

    def alone(self, split: Split, context: Context) -> FirstAlone | None:
        branch = self._branch
        first, *others = branch.scan.segments
        ends = [self._end(segment, context) for segment in others]
        if None in ends:
            return None
        latest = max(end for end in ends if end is not None)
        if not self._domain.least <= latest <= self._domain.greatest:
            return None
        later = f"{identifier(self._column.name)} > {self._domain.value(str(latest))}"
        narrowed = dataclasses.replace(first, where=f"({first.where}) AND {later}")
        rows = f"SELECT 1 {branch.rows(narrowed)} LIMIT {self._rows}"
        question = f"SELECT count() = {self._rows} FROM ({rows}){branch.scope.settings.clause}"
        return FirstAlone(narrowed, question, self._unfiltered(split, narrowed, context))

    def _unfiltered(self, split: Split, narrowed: Segment, context: Context) -> str:
        """At the end of a sorted table, a filter costs a quarter of the time. It can come after."""
        branch, scan = self._branch, self._branch.scan
        leading = unquote(narrowed.sorting_key.partition(",")[0] or "''")
        if leading != self._column.name or not is_mergetree(narrowed):
            return ""
        if branch.prewhere or branch.where or scan.restrictions(narrowed, branch.qualifier):
            return ""
        predicate = read_predicate(narrowed.where, scan.table, context.functions)
        assert predicate  # else the query would not have been split
        names = {identifier(part.name) for part in predicate.expr.walk() if part.kind == "column"}
        tested = "".join(f", {identifier(branch.qualifier)}.{n} AS {n}" for n in sorted(names))
        last = f"SELECT {split.head}{tested} {branch.tables(narrowed)}{split.tail}"
        return f"({last}) AS _hp_last WHERE {predicate.qualified('_hp_last')}"

    def _end(self, segment: Segment, context: Context) -> int | None:
        key, name = (self._branch.scan.table.name, segment.name), self._column.name
        spans = [rect.get(name, Range()) for rect in context.hyperrectangles.get(key, ({},))]
        if all(span.high is not None for span in spans):
            return max(int(span.high or 0) for span in spans)
        snapshot = context.snapshots.get(key)
        if not snapshot or not all(name in file.spans for file in snapshot.files):
            return None
        ordinals = [
            self._domain.ordinal(end) for file in snapshot.files for end in file.spans[name]
        ]
        return max(ordinals) if ordinals and min(ordinals) >= self._domain.least else None
