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
from hybridproxy.planner.prune.domain import OrderedDomain, Range, axis_of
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
        self, feed: BranchInput, column: ResolvedExpr, rows: int, axis: OrderedDomain
    ) -> None:
        self._feed, self._column, self._rows, self._axis = feed, column, rows, axis

    @classmethod
    def of(cls, feed: BranchInput, column: ResolvedExpr, rows: int) -> LatestRows | None:
        table = feed.scan.table
        kind = next(c.type for c in table.columns if c.name == column.name)
        axis = axis_of(kind)
        if not axis or not axis.temporal or "Nullable" in kind or rows > MAX_ROWS:
            return None
        segments = feed.scan.segments
        if (
            len(segments) < 2
            or segments[0] is not table.segments[0]
            or feed.traits & resolved.LOOKUP
        ):
            return None
        return cls(feed, column, rows, axis)

    def floor(self) -> str:
        """A condition for the branches after the first."""
        feed = self._feed
        column = feed.sql(self._column)
        order = f"ORDER BY {column} DESC LIMIT 1 OFFSET {self._rows - 1}"
        nth = f"(SELECT {column} {feed.rows(feed.scan.segments[0])} {order})"
        return f"({nth} AS _hp_floor) IS NULL OR {column} >= _hp_floor"

    def alone(self, split: Split, context: Context) -> FirstAlone | None:
        feed = self._feed
        first, *others = feed.scan.segments
        ends = [self._end(segment, context) for segment in others]
        if None in ends:
            return None
        latest = max(end for end in ends if end is not None)
        if not self._axis.least <= latest <= self._axis.greatest:
            return None
        later = f"{identifier(self._column.name)} > {self._axis.value(str(latest))}"
        narrowed = dataclasses.replace(first, where=f"({first.where}) AND {later}")
        rows = f"SELECT 1 {feed.rows(narrowed)} LIMIT {self._rows}"
        question = f"SELECT count() = {self._rows} FROM ({rows}){feed.scope.settings.clause}"
        return FirstAlone(narrowed, question, self._unfiltered(split, narrowed, context))

    def _unfiltered(self, split: Split, narrowed: Segment, context: Context) -> str:
        """At the end of a sorted table, a filter costs a quarter of the time. It can come after."""
        feed, scan = self._feed, self._feed.scan
        leading = unquote(narrowed.sorting_key.partition(",")[0] or "''")
        if leading != self._column.name or not is_mergetree(narrowed):
            return ""
        if feed.prewhere or feed.where or scan.restrictions(narrowed, feed.qualifier):
            return ""
        guard = read_predicate(narrowed.where, scan.table, context.functions)
        assert guard  # else the query would not have been split
        names = {identifier(part.name) for part in guard.term.walk() if part.kind == "column"}
        tested = "".join(f", {identifier(feed.qualifier)}.{n} AS {n}" for n in sorted(names))
        last = f"SELECT {split.head}{tested} {feed.tables(narrowed)}{split.tail}"
        return f"({last}) AS _hp_last WHERE {guard.qualified('_hp_last')}"

    def _end(self, segment: Segment, context: Context) -> int | None:
        key, name = (self._feed.scan.table.name, segment.name), self._column.name
        spans = [box.get(name, Range()) for box in context.boxes.get(key, ({},))]
        if all(span.high is not None for span in spans):
            return max(int(span.high or 0) for span in spans)
        snapshot = context.snapshots.get(key)
        if not snapshot or not all(name in file.spans for file in snapshot.files):
            return None
        ticks = [self._axis.tick(end) for file in snapshot.files for end in file.spans[name]]
        return max(ticks) if ticks and min(ticks) >= self._axis.least else None
