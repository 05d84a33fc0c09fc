"""The conditions of an Iceberg branch that its files' time spans decide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hybridproxy.model import HybridTable, Segment, Snapshot
from hybridproxy.planner.caching.slices import Run, Slicing, slice_up
from hybridproxy.planner.operators import Branch, Expression
from hybridproxy.planner.prune.domain import domain_of
from hybridproxy.planner.prune.evaluator import RangeEvaluator, combine
from hybridproxy.planner.prune.key_condition import Compare, KeyCondition, Member, leaves, restate
from hybridproxy.planner.rewrite.read_stored import column_in_filter
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.splice import Edits, Sql


@dataclass(frozen=True)
class Windows:
    """A branch's conditions, parted into the windows, which slices decide, and the others."""

    slicing: Slicing | None
    windows: dict[Expression, KeyCondition]
    others: list[Sql]  # the remaining conditions

    def evaluate(self, split: Split) -> tuple[tuple[Run, ...], tuple[Run, ...]]:
        """The slices whose every row passes, and those that the windows cut into."""
        scan, settings, slicing = split.input.scan, split.input.scope.settings, self.slicing
        assert slicing
        evaluator = RangeEvaluator(
            scan.table, slicing.rects, settings, scan.context.server_timezone
        )
        for window, condition in self.windows.items():
            evaluator.consider(condition, Edits(window.source))
        evaluator.ask(split.input.probes)
        outcomes = [
            combine(
                [evaluator.outcome(each, index) for each in self.windows.values()], either=False
            )
            for index in range(len(slicing.slices))
        ]
        return (
            slicing.runs([each.always and not each.never for each in outcomes]),
            slicing.runs([not each.always and not each.never for each in outcomes]),
        )

    def column(self, split: Split, segment: Segment) -> str:
        """The column along which the snapshot is sliced, as the segment's branch reads it."""
        assert self.slicing
        return column_in_filter(split, segment, self.slicing.column)

    def within(self, runs: Sequence[Run], split: Split, segment: Segment) -> str:
        """SQL that is true of the rows of these runs and of no others."""
        assert self.slicing
        return " OR ".join(
            f"({self.slicing.within(self.column(split, segment), run)})" for run in runs
        )


def windows_of(split: Split, segment: Segment, live: Branch, snapshot: Snapshot) -> Windows:
    """Slice the snapshot, and find the branch's conditions that the slices decide."""
    known = {each: _restated(each) for each in live.scan.where if isinstance(each, Expression)}
    predicate = list(known.values())[-1]  # in an Iceberg branch, the segment's comes last
    slicing = _slicing(split.input.scan.table, snapshot, predicate)
    if slicing and segment in split.reads.stored and slicing.column not in segment.stored:
        slicing = None
    local = split.input.scan.local.get(segment)
    if slicing and local and slicing.column not in local.keys:
        slicing = None
    if slicing and split.top and slicing.column not in split.top.columns:
        slicing = None  # it would cut through groups
    windows = {each: c for each, c in known.items() if slicing and _is_window(c, slicing)}
    return Windows(slicing, windows, [each for each in live.scan.where if each not in windows])


def _restated(condition: Expression) -> KeyCondition:
    owners = (part.owner for part in condition.expr.walk() if part.kind == "column")
    return restate(condition.expr, next(owners, None))


def _slicing(table: HybridTable, snapshot: Snapshot, predicate: KeyCondition) -> Slicing | None:
    """Slice along a date or time column, by preference one that the predicate constrains."""
    constrained = {leaf.column for leaf in leaves(predicate) if isinstance(leaf, Compare)}
    domains = [
        (c.name, domain) for c in table.columns if (domain := domain_of(c.type)) and domain.temporal
    ]
    return slice_up(snapshot, tuple(sorted(domains, key=lambda pair: pair[0] not in constrained)))


def _is_window(condition: KeyCondition, slicing: Slicing) -> bool:
    spanned = slicing.rects[0]
    return all(isinstance(f, Compare | Member) and f.column in spanned for f in leaves(condition))
