"""Apply the rules to each SELECT of a query, from the inside out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import get_args

from hybridproxy.model import ColdSource, PlanKind, Segment
from hybridproxy.planner.analyze.bind import Bound
from hybridproxy.planner.analyze.scope import Scope, TableExpression
from hybridproxy.planner.context import Context, SegmentKey
from hybridproxy.planner.operators import Union
from hybridproxy.planner.plan import NotApplicable, NotApplicableError
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.segments import Survivors
from hybridproxy.planner.rewrite import substitute
from hybridproxy.planner.rewrite.branch_input import branch_input, hybrid_below
from hybridproxy.planner.rewrite.merge_query import PREFIX, MergeQuery
from hybridproxy.planner.rewrite.names import Names, is_numbered
from hybridproxy.planner.rewrite.scan import Scan
from hybridproxy.planner.rewrite.split import Rules, Split
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.splice import Edits, concat
from hybridproxy.sql.tree import Star

Kept = Mapping[TableExpression, Survivors]

_SOURCES = get_args(ColdSource)


def repairs(bound: Bound) -> Edits:
    """What lets the published view run a query that it would refuse."""
    edits = Edits(bound.text)
    for mention, *_ in bound.mentions.values():
        if mention.table and mention.table.in_place:
            substitute.rename(mention, mention.table.view.sql, edits)
    for select, (scope, *_) in bound.scopes.items():
        _make_global_unless_named(scope, edits)
        first = scope.inputs[0] if scope.inputs else None
        if first and first.table and substitute.prewhere_is_a_where(first):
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
        self.edits = Edits(bound.text)
        self.kinds: dict[TableExpression, PlanKind] = {}
        self.why_not: dict[TableExpression, NotApplicable] = {}
        self.splits: list[tuple[Split, list[TableExpression]]] = []  # with the mentions they read
        self.sources: dict[SegmentKey, ColdSource] = {}  # of the Iceberg segments
        self._names = Names(self._stand_in, probes)

    def run(self, rules: Rules | None) -> Rewriter:
        """Rewrite every SELECT. Raises NotApplicableError if only the view will do.

        Without rules, each union is hidden in view(), since ClickHouse refuses a correlated
        subquery wherever it can see a Distributed table.
        """
        bound, edits = self._bound, self.edits
        if any(word.startswith(PREFIX) for word in bound.words):
            raise NotApplicableError("names", f"names that start with {PREFIX} are the planner's")
        distributed = any(self._scan([mention]).distributed for mention in self._kept)
        for scopes in bound.scopes.values():
            scope = scopes[0]
            for mention in scope.inputs:
                if mention.table:
                    substitute.drop_database(mention, edits)
            if distributed and scope.over_hybrid:
                substitute.make_global(scope, edits)
            if not rules or not self._split(scopes, rules):
                self._substitute(scopes, sealed=not rules)
        return self

    def _scan(self, mentions: Iterable[TableExpression]) -> Scan:
        """One scan for all uses of a CTE: one text serves them, so it reads what any needs."""
        first, *others = mentions
        assert first.table
        needed = {s.name: s for each in (first, *others) for s in self._kept[each]}
        segments = [needed[s.name] for s in first.table.segments if s.name in needed]
        return Scan(first, segments, self._context)

    def _stand_in(self) -> Edits:
        """The query with one segment in place of each hybrid table, to ask for column names."""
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

    def _can_inline(self, mention: TableExpression, scan: Scan) -> bool:
        # INSERT ... SELECT from a Distributed table may be run by each shard on its own.
        allowed = self._reads or not scan.distributed
        return allowed and substitute.can_inline(mention, scan, self._bound.words)

    def _substitute(self, scopes: list[Scope], sealed: bool) -> None:
        """Put the segments in the place of each hybrid table that this SELECT names."""
        scope = scopes[0]
        for index, mention in reversed(list(enumerate(scope.inputs))):
            if not mention.table:
                continue
            uses = [each.inputs[index] for each in scopes]
            scan = self._scan(uses)
            if not sealed and self._can_inline(mention, scan):
                substitute.inline(mention, scan, self.edits, self._bound.words)
            else:
                substitute.unite(mention, scan, self.edits, self._bound.words, sealed)
            self.kinds |= dict.fromkeys(uses, "union" if len(scan.segments) > 1 else "single")
            for segment in scan.segments:
                self._note_source(scan, segment, "local" if segment in scan.local else "lake")
        self._pin_names(scope)

    def _note_source(self, scan: Scan, segment: Segment, source: ColdSource) -> None:
        """Of several mentions, the one that reads most of the lake counts."""
        if segment.metadata_location:
            key = scan.table.name, segment.name
            self.sources[key] = min(source, self.sources.get(key, source), key=_SOURCES.index)

    def _pin_names(self, scope: Scope) -> None:
        """Give each unaliased subquery its name as an alias.

        It is named by its number, which the rewrite changes.
        """
        numbered = [item for item in scope.select.items if is_numbered(item, scope)]
        if not numbered or not self._shows_names(scope):
            return
        for item in numbered:
            name = self._names.of(item, scope) if self._bound.is_top(scope) else None
            if not name:
                raise NotApplicableError("names", "a subquery without an alias names a column")
            text = concat(self.edits.splice(item.start, item.end), f" AS {identifier(name)}")
            self.edits.replace(item.start, item.end, text)

    def _shows_names(self, scope: Scope) -> bool:
        """Whether the SELECT's column names may reach the result."""
        selects = self._bound.scopes
        starred = any(isinstance(item, Star) for select in selects for item in select.items)
        return self._bound.is_top(scope) or (scope.named and starred)

    def _split(self, scopes: list[Scope], rules: Rules) -> bool:
        """Split the SELECT by the first rule that matches, and tell whether that was done."""
        scope = scopes[0]
        uses = [mention for each in scopes if (mention := hybrid_below(each))]
        if not uses:
            return False
        rule = next((rule for matches, rule in rules.split if matches(scope)), None)
        if not rule:
            return False
        scan = self._scan(uses)
        if not self._worth_splitting(scope, scan):
            return False
        try:
            if why_not := scope.settings.against_splitting():
                raise NotApplicableError(why_not.reason, why_not.detail)
            rows = branch_input(scope, scan, self.edits, self._probes, self._bound.words)
            rows.implied = self._kept[uses[0]] if len(uses) == 1 else {}
            numbered = any(is_numbered(item, scope) for item in scope.select.items)
            if numbered and not self._bound.is_top(scope):
                raise NotApplicableError("names", "a subquery without an alias is selected")
            split = rule(MergeQuery(rows, self._names))
            for improve in rules.branch:
                improve(split)
        except NotApplicableError as error:
            self.why_not |= dict.fromkeys(uses, error.why_not)
            return False
        self.edits.replace(*split.over(Union(list(split.branches.values()))))
        self.kinds |= dict.fromkeys(uses, "pushdown" if len(scan.segments) > 1 else "single")
        self.splits.append((split, uses))
        for segment in scan.segments:
            self._note_source(scan, segment, split.source_of(segment))
        return True

    def _worth_splitting(self, scope: Scope, scan: Scan) -> bool:
        mention = scan.mention
        if len(scan.segments) > 1 or scan.is_cacheable(scan.segments[0]):
            return True
        in_lake = scan.snapshot(scan.segments[0]) is not None
        if in_lake and scan.table.name in self._context.summarized:
            return True
        if self._scan(self._bound.mentions[mention.source]).segments != scan.segments:
            return True  # the CTE that it reads holds more segments, for its other uses
        inlines = mention.scope is scope and self._can_inline(mention, scan)
        return scan.distributed and not scan.is_empty and not inlines
