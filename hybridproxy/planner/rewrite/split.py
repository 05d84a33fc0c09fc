"""A SELECT that has been split into a branch for each segment and a query that merges them.

A splitting rule makes the `Split`, and each branch rule may then replace some of its branches. What
one rule tells a later one lies in the small records below. Each names its writer and its readers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hybridproxy.model import ColdSource, Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.analyze.scope import Scope
from hybridproxy.planner.operators import NO_MERGE, Branch
from hybridproxy.planner.rewrite.branch_input import BranchInput
from hybridproxy.planner.rewrite.merge_query import Exports, MergeQuery
from hybridproxy.planner.rewrite.scan import is_direct_merge_tree
from hybridproxy.sql.splice import Edit, Sql, concat

_RANGES = ("less", "lessOrEquals", "greater", "greaterOrEquals", "notEquals")


class TopGroups(NamedTuple):
    """The clauses by which a branch keeps only its first groups."""

    clauses: Sql  # they follow GROUP BY, and are right only over whole groups
    columns: frozenset[str]  # the keys that are bare columns, by which rows may be cut


class Aggregation(NamedTuple):
    """What the branches aggregate.

    Written by pushdown_aggregation. Read by every branch rule but latest_rows.
    """

    has_keys: bool
    explicit_head: Sql  # with what aggregate_functions_null_for_empty would add; else empty
    top: TopGroups | None


class DescendingLimit(NamedTuple):
    """The query ends in `ORDER BY column DESC ... LIMIT`.

    Written by pushdown_limit. Read by latest_rows.
    """

    column: ResolvedExpr
    rows: int  # that a branch must keep, which includes the offset
    shown: int  # of those, the rows that are left after the offset


class TopRows(NamedTuple):
    """The query ends in `ORDER BY ... LIMIT`.

    Written by pushdown_limit. Read by find_top_rows.
    """

    order: Sequence[tuple[ResolvedExpr, str]]  # each key with its direction
    rows: int
    with_ties: bool


class FirstAlone(NamedTuple):
    """How the first segment may answer by itself.

    Written by latest_rows. Read by the planner, which makes a `Shortcut` of it.
    """

    segment: Segment  # the first, narrowed to the rows that are later than all others
    question: str  # whether those fill the limit
    shown: int  # the rows of the result, if they do fill the limit


@dataclass
class SegmentReads:
    """The segments whose branches no longer read their typed views."""

    # Answered without reading all their rows. Written by read_statistics and read_rollup. Read by
    # read_rollup, pushdown_cost, read_stored, cache_partials and the planner.
    summarized: set[Segment] = field(default_factory=set)
    # Of those, the ones that a rollup answers. Written by read_rollup. Read by skip_predicate
    # and cache_partials.
    rolled_up: set[Segment] = field(default_factory=set)
    # Read from the Iceberg table itself. Written by read_stored. Read by every later rule.
    stored: set[Segment] = field(default_factory=set)
    # Of the lake, only the pages to which a local table points are read. Written by find_top_rows
    # and read_located. Read by those, pushdown_cost and tune_reader.
    located: set[Segment] = field(default_factory=set)


@dataclass
class CacheNotes:
    """Why results of branches are not remembered."""

    # Why none may be. Written by pushdown_rows and latest_rows. Read by cache_partials.
    forbidden: str = ""
    # Why one was not. Written by read_statistics, read_rollup and cache_partials. Read by the
    # planner, for EXPLAIN.
    why_not: str = ""


@dataclass
class Split:
    """A branch is `SELECT head FROM ... WHERE ... tail`. `merge` lacks only its FROM."""

    # The splitting rule gives these, and no rule changes them.
    input: BranchInput
    exports: Exports
    head: Sql
    tail: Sql
    merge: list[Edit]
    computed_on: Collection[str]  # the exports that are more than merged and shown
    aggregation: Aggregation | None = None
    descending_limit: DescendingLimit | None = None
    top_rows: TopRows | None = None

    # The branch rules change these.
    branches: dict[Segment, Sql] = field(init=False)
    reads: SegmentReads = field(init=False, default_factory=SegmentReads)
    cache: CacheNotes = field(init=False, default_factory=CacheNotes)
    first_alone: FirstAlone | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self._edits = self.input.edits.copy()  # before the merge query replaces the SELECT
        self.traits = self.input.traits  # of the head and the tail, before filters add theirs
        self.branches = {each: self.branch(each) for each in self.input.scan.segments}

    @property
    def top(self) -> TopGroups | None:
        return self.aggregation.top if self.aggregation else None

    @property
    def may_be_summarized(self) -> bool:
        """Whether figures that were computed from all of a segment's rows can answer."""
        return bool(self.aggregation) and self.may_pass_the_view

    @property
    def may_pass_the_view(self) -> bool:
        """Whether a branch may read something else than its segment's typed view."""
        source, scan, settings = self.input, self.input.scan, self.input.scope.settings
        if self.aggregation and self.aggregation.explicit_head:
            return False
        if scan.table.name not in scan.context.summarized or scan.is_empty:
            return False
        if not scan.is_in_server_zone:
            return False
        if source.joined or scan.source.final or scan.source.sample or settings.on("final"):
            return False
        return not source.traits & (resolved.LOOKUP | resolved.EXPANDS)

    @property
    def passes_many_rows(self) -> bool:
        """Whether most rows are likely to pass the filters, which is so if those are ranges."""
        return all(each.name in _RANGES for each in self.input.filters)

    def source_of(self, segment: Segment) -> ColdSource:
        """Where the branch of an Iceberg segment reads."""
        if segment in self.reads.summarized:
            return "rollup" if segment in self.reads.rolled_up else "statistics"
        if segment in self.input.scan.local:
            return "local"
        return "located" if segment in self.reads.located else "lake"

    def branch(self, segment: Segment, also: Sequence[Sql] = ()) -> Branch:
        """Build a segment's branch, with the conditions in `also` added to its WHERE."""
        source, aggregation = self.input, self.aggregation
        head = self.head
        settings = []
        if segment.distributed and aggregation and aggregation.explicit_head:
            # A shard would apply that setting a second time, and then miss its own columns.
            head = aggregation.explicit_head
            settings.append("aggregate_functions_null_for_empty = 0")
        rows = source.rows(segment, also)
        # The merge query merges anyway. A subquery would inherit this, so there must be none.
        reads_one_table = not source.traits & resolved.LOOKUP and not source.joined
        is_sharded = segment.distributed and is_direct_merge_tree(segment)
        if aggregation and aggregation.has_keys and reads_one_table and is_sharded:
            settings.append(NO_MERGE)
            # Nearly every row passes the predicate, so reading its column first is wasted.
            if not source.where and not source.scan.restrictions(segment, source.qualifier):
                settings.append("optimize_move_to_prewhere = 0")
        tail = self.tail
        if self.top and not segment.distributed:  # a group may have rows on several shards
            tail = concat(tail, self.top.clauses)
        return Branch(head, rows, tail, settings)

    def over(self, rows: Sql) -> Edit:
        """The merge query, with `rows` after its FROM."""
        select = self.input.scope.select
        changes = [*self.merge, (select.sources[0].start, select.filters_end, rows)]
        return select.start, select.end, self._edits.splice(select.start, select.end, changes)


class Rules(NamedTuple):
    # The first whose test a SELECT passes splits it, or raises NotApplicableError.
    split: Sequence[tuple[Callable[[Scope], bool], Callable[[MergeQuery], Split]]]
    # Each in turn may then replace some of `Split.branches`.
    branch: Sequence[Callable[[Split], None]]
