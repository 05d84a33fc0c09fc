"""A SELECT that has been split into a branch for each segment and a query that merges them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hybridproxy.model import Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.analyze.scope import Scope
from hybridproxy.planner.operators import NO_MERGE, Branch
from hybridproxy.planner.rewrite.branch_input import BranchInput
from hybridproxy.planner.rewrite.merge_query import Exports, MergeQuery
from hybridproxy.planner.rewrite.scan import is_direct_merge_tree
from hybridproxy.sql.splice import Edit, Sql, concat

_RANGES = ("less", "lessOrEquals", "greater", "greaterOrEquals", "notEquals")


class FirstAlone(NamedTuple):
    segment: Segment  # the first, narrowed to the rows that are later than all others
    question: str  # whether those fill the limit
    unfiltered: Sql  # follows FROM: those rows, if they are the table's last; empty if no gain


class TopGroups(NamedTuple):
    clauses: Sql  # they follow GROUP BY, and are right only over whole groups
    columns: frozenset[str]  # the keys that are bare columns, by which rows may be cut


@dataclass
class Split:
    """A branch is `SELECT head FROM ... WHERE ... tail`. `merge` lacks only its FROM."""

    input: BranchInput
    head: Sql
    tail: Sql
    merge: list[Edit]
    computed_on: Collection[str]  # the exports that are more than merged and shown
    latest: tuple[ResolvedExpr, int] | None = None  # ORDER BY this column DESC LIMIT this many
    shown: int = 0  # of those, the rows that are left after the offset
    groups: bool = False  # by keys
    explicit_head: Sql = ""  # with what aggregate_functions_null_for_empty would add, spelled out
    exports: Exports | None = None  # of an aggregation
    top: TopGroups | None = None
    summarized: set[Segment] = field(default_factory=set)  # whose rows are not read
    rolled_up: set[Segment] = field(default_factory=set)  # of those, the ones that a rollup answers
    stored: set[Segment] = field(default_factory=set)  # that are read without their typed views
    # True in SQL for as long as a segment reads the snapshot that was planned on.
    unchanged: dict[Segment, str] = field(default_factory=dict)
    first_alone: FirstAlone | None = None
    uncacheable: str = ""  # why no branch may be remembered
    not_reusable: str = ""  # why one was not
    branches: dict[Segment, Sql] = field(init=False)

    def __post_init__(self) -> None:
        self._edits = self.input.edits.copy()  # before the merge query replaces the SELECT
        self.traits = self.input.traits  # of the head and the tail, before filters add theirs
        self.branches = {each: self.branch(each) for each in self.input.scan.segments}

    @property
    def may_be_summarized(self) -> bool:
        """Whether figures that were computed from all of a segment's rows can answer."""
        source, scan, settings = self.input, self.input.scan, self.input.scope.settings
        if not self.exports or scan.table.name not in scan.context.summarized or scan.void:
            return False
        zones = ("", scan.context.server_timezone)
        unusual = settings.get("session_timezone") not in zones or self.explicit_head
        modified = source.joined or scan.source.final or scan.source.sample or settings.on("final")
        return not (unusual or modified or source.traits & (resolved.LOOKUP | resolved.EXPANDS))

    @property
    def passes_many_rows(self) -> bool:
        """A guess: the filters, if there are any, are ranges."""
        return all(each.name in _RANGES for each in (*self.input.prewhere, *self.input.where))

    def branch(self, segment: Segment, also: Sequence[Sql] = ()) -> Branch:
        source, head, settings = self.input, self.head, []
        if segment.distributed and self.explicit_head:
            # A shard would apply that setting a second time, and then miss its own columns.
            head = self.explicit_head
            settings.append("aggregate_functions_null_for_empty = 0")
        rows = source.rows(segment, also)
        # The merge query merges anyway. A subquery would inherit this, so there must be none.
        alone = not source.traits & resolved.LOOKUP and not source.joined
        if self.groups and alone and segment.distributed and is_direct_merge_tree(segment):
            settings.append(NO_MERGE)
            # Nearly every row passes the predicate, so reading its column first is wasted.
            if not source.where and not source.scan.restrictions(segment, source.qualifier):
                settings.append("optimize_move_to_prewhere = 0")
        # A group may have rows on several shards.
        top = self.top.clauses if self.top and not segment.distributed else ""
        return Branch(head, rows, concat(self.tail, top), settings)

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
