"""Take each SELECT of a query up the ladder as far as it provably goes, from the inside out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hybridproxy.model import PlanKind, Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.bind import Bound
from hybridproxy.planner.analyze.scope import Scope, TableExpression
from hybridproxy.planner.caching.reuse import MARKED, WHEN_BULKY, Reusable, cut
from hybridproxy.planner.context import Context
from hybridproxy.planner.plan import NotApplicable
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.segments import Survivors
from hybridproxy.planner.rewrite import substitute
from hybridproxy.planner.rewrite.branch_input import BranchInput, branch_input, hybrid_below
from hybridproxy.planner.rewrite.latest_rows import FirstAlone, LatestRows
from hybridproxy.planner.rewrite.merge_query import PREFIX, MergeQuery, NotApplicableError, Split
from hybridproxy.planner.rewrite.names import Names, is_numbered
from hybridproxy.planner.rewrite.pushdown_aggregation import (
    aggregates,
    pushdown_aggregation,
    split_distinct,
)
from hybridproxy.planner.rewrite.pushdown_limit import pushdown_limit
from hybridproxy.planner.rewrite.scan import Scan
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.splice import Edit, Edits
from hybridproxy.sql.tree import Star

Kept = Mapping[TableExpression, Survivors]


@dataclass
class Rewrite:
    """`edits` hold a marker for each reusable branch."""

    edits: Edits
    kinds: dict[TableExpression, PlanKind] = field(default_factory=dict)
    why_not: dict[TableExpression, NotApplicable] = field(default_factory=dict)
    reusable: list[Reusable] = field(default_factory=list)
    not_reusable: str = ""
    # The latest rows of these mentions may all lie in their first segment.
    first_alone: tuple[FirstAlone, list[TableExpression]] | None = None
    rows: int = 0  # the LIMIT of that SELECT, if it is the whole query
    counted: str = ""  # that query over `FirstAlone.unfiltered`


def repairs(bound: Bound) -> Edits:
    """What lets the published view run a query that it would refuse."""
    edits = Edits(bound.text)
    for select, (scope, *_) in bound.scopes.items():
        _make_global_unless_named(scope, edits)
        if (
            scope.inputs
            and scope.inputs[0].table
            and substitute.prewhere_is_a_where(scope.inputs[0])
        ):
            substitute.merge_prewhere(select, edits)
    return edits


def _make_global_unless_named(scope: Scope, edits: Edits) -> None:
    if scope.over_hybrid and not any(is_numbered(item, scope) for item in scope.select.items):
        substitute.make_global(scope, edits)


class Rewriter:
    def __init__(
        self, bound: Bound, kept: Kept, context: Context, probes: Probes, reads: bool
    ) -> None:
        self._bound, self._kept, self._context, self._probes = bound, kept, context, probes
        self._reads = reads  # False if the result is written into a table
        self._result = Rewrite(Edits(bound.text))
        self._names = Names(self._stand_in, probes)

    def run(self, sealed: bool = False) -> Rewrite | NotApplicable:
        """`sealed` hides each union in view(), since ClickHouse refuses a correlated subquery in
        any query where it can see a Distributed table."""
        bound, edits = self._bound, self._result.edits
        if any(word.startswith(PREFIX) for word in bound.words):
            return NotApplicable("names", f"names that start with {PREFIX} are the planner's")
        distributed = any(self._scan([mention]).distributed for mention in self._kept)
        for scopes in bound.scopes.values():
            scope = scopes[0]
            for mention in scope.inputs:
                if mention.table:
                    substitute.drop_database(mention, edits)
            if distributed and scope.over_hybrid:
                substitute.make_global(scope, edits)
            if (sealed or not self._split(scopes)) and (
                why_not := self._substitute(scopes, sealed)
            ):
                return why_not
        return self._result

    def _scan(self, mentions: Iterable[TableExpression]) -> Scan:
        """One text serves every use of a CTE, so it reads what any of them needs."""
        first, *others = mentions
        assert first.table
        needed = {s.name: s for each in (first, *others) for s in self._kept[each]}
        segments = [needed[s.name] for s in first.table.segments if s.name in needed]
        return Scan(first, segments, self._context)

    def _stand_in(self) -> Edits:
        edits = Edits(self._bound.text)
        for scope, *_ in self._bound.scopes.values():
            _make_global_unless_named(scope, edits)
        for source, mentions in self._bound.mentions.items():
            mention = mentions[0]
            segments = self._scan(mentions).segments
            if len(mention.scope.inputs) > 1:  # the shards may lack the joined table
                segments.sort(key=lambda segment: segment.distributed)
            relation = segments[0].relation.sql
            substitute.drop_database(mention, edits)
            edits.replace(
                source.start, source.end, f"{relation} AS {identifier(mention.qualifier)}"
            )
        for select, (scope, *_) in self._bound.scopes.items():
            if scope.inputs and scope.inputs[0].table:
                substitute.merge_prewhere(select, edits)
        return edits

    def _inlines(self, mention: TableExpression, scan: Scan) -> bool:
        # INSERT ... SELECT from a Distributed table may be run by each shard on its own.
        allowed = self._reads or not scan.distributed
        return allowed and substitute.can_inline(mention, scan, self._bound.words)

    def _substitute(self, scopes: list[Scope], sealed: bool) -> NotApplicable | None:
        scope, result = scopes[0], self._result
        for index, mention in reversed(list(enumerate(scope.inputs))):
            if not mention.table:
                continue
            uses = [each.inputs[index] for each in scopes]
            scan = self._scan(uses)
            if not sealed and self._inlines(mention, scan):
                substitute.inline(mention, scan, result.edits)
            elif why_not := substitute.unite(
                mention, scan, result.edits, self._bound.words, sealed
            ):
                return why_not
            result.kinds |= dict.fromkeys(uses, "union" if len(scan.segments) > 1 else "single")
        return self._pin_names(scope)

    def _pin_names(self, scope: Scope) -> NotApplicable | None:
        """An unaliased subquery is named by its number, which the rewrite changes."""
        numbered = [item for item in scope.select.items if is_numbered(item, scope)]
        if not numbered or not self._shows_names(scope):
            return None
        for item in numbered:
            name = self._names.of(item, scope) if self._bound.is_top(scope) else None
            if not name:
                return NotApplicable("names", "a subquery without an alias gives a column its name")
            text = self._result.edits.text(item.start, item.end)
            self._result.edits.replace(item.start, item.end, f"{text} AS {identifier(name)}")
        return None

    def _shows_names(self, scope: Scope) -> bool:
        selects = self._bound.scopes
        starred = any(isinstance(item, Star) for select in selects for item in select.items)
        return self._bound.is_top(scope) or (scope.named and starred)

    def _split(self, scopes: list[Scope]) -> bool:
        scope, select = scopes[0], scopes[0].select
        uses = [mention for each in scopes if (mention := hybrid_below(each))]
        if not uses:
            return False
        scan = self._scan(uses)
        rule = (
            pushdown_aggregation
            if aggregates(scope)
            else split_distinct
            if select.distinct
            else None
        )
        rule = rule or (pushdown_limit if select.limit or select.limit_by else None)
        if not rule or not self._worth_splitting(scope, uses[0], scan):
            return False
        try:
            branch = scope.settings.against_splitting() or branch_input(
                scope, uses[0], scan, self._result.edits
            )
            if isinstance(branch, NotApplicable):
                raise NotApplicableError(branch)
            branch.implied = self._kept[uses[0]] if len(uses) == 1 else {}
            if not self._bound.is_top(scope) and any(is_numbered(i, scope) for i in select.items):
                raise NotApplicableError(
                    NotApplicable("names", "a subquery without an alias is selected")
                )
            split = rule(merge := MergeQuery(branch, self._names))
        except NotApplicableError as error:
            self._result.why_not |= dict.fromkeys(uses, error.why_not)
            return False
        split.follows_clock, split.computed_on = (
            bool(branch.traits & resolved.CLOCK),
            merge.computed_on,
        )
        branches = " UNION ALL ".join(self._branches(branch, split, uses))
        self._result.edits.replace(*self._outer(branch, split, f"({branches})"))
        self._result.kinds |= dict.fromkeys(
            uses, "pushdown" if len(scan.segments) > 1 else "single"
        )
        return True

    def _outer(self, branch: BranchInput, split: Split, rows: str) -> Edit:
        select = branch.scope.select
        changes = [*split.merge, (select.sources[0].start, select.filters_end, rows)]
        return select.start, select.end, branch.edits.text(select.start, select.end, changes)

    def _worth_splitting(self, scope: Scope, mention: TableExpression, scan: Scan) -> bool:
        if len(scan.segments) > 1 or self._is_cacheable(scan, scan.segments[0]):
            return True
        if self._scan(self._bound.mentions[mention.source]).segments != scan.segments:
            return True  # the CTE that it reads holds more segments, for its other uses
        inlines = mention.scope is scope and self._inlines(mention, scan)
        return scan.distributed and not scan.void and not inlines

    def _is_cacheable(self, scan: Scan, segment: Segment) -> bool:
        known = (scan.table.name, segment.name) in self._context.snapshots
        return known and self._context.caching and self._reads and not scan.void

    def _branches(
        self, branch: BranchInput, split: Split, uses: list[TableExpression]
    ) -> list[str]:
        result, segments = self._result, branch.scan.segments
        if split.latest and (latest := LatestRows.of(branch, *split.latest)):
            if not result.first_alone and (alone := latest.alone(split, self._context)):
                result.first_alone = (alone, uses)
                if branch.scope.select is self._bound.query.only_select():
                    result.rows = split.shown
                    if alone.unfiltered:
                        merge = self._outer(branch, split, alone.unfiltered)
                        result.counted = result.edits.text(also=[merge])
            result.not_reusable = "the latest rows need little or nothing of the older segments"
            older = [split.branch(branch, each, [latest.floor()]) for each in segments[1:]]
            return [split.branch(branch, segments[0]), *older]
        markers = {each: self._marker(branch, split, each) for each in segments}
        chosen = "network_compression_method" in branch.scope.settings
        more = WHEN_BULKY if any(markers.values()) and not chosen else ""
        return [
            markers[each] or split.branch(branch, each, more_settings=more) for each in segments
        ]

    def _marker(self, branch: BranchInput, split: Split, segment: Segment) -> str:
        """What stands for the segment's branch, if its result can be remembered."""
        result = self._result
        if not self._is_cacheable(branch.scan, segment) or MARKED in self._bound.text:
            return ""
        marker = f"{MARKED}{len(result.reusable)}_"
        reusable = cut(branch, split, segment, marker, self._context, self._probes)
        if isinstance(reusable, str):
            result.not_reusable = reusable
            return ""
        result.reusable.append(reusable)
        return marker
