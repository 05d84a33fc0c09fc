"""Cut the branch of an Iceberg segment into pieces whose results can be remembered.

A slice that the segment predicate and the time filter cover whole needs neither, so its result
outlives a sliding window and a moving watermark. Such slices are the middle; those cut, the edge.

    WHERE day < '2025-07-01' AND day >= '2025-02-10'
    ->  middle: WHERE day >= '2025-03-01' AND day <= '2025-06-30'     edge: February, as asked
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hybridproxy.model import HybridTable, Segment, Snapshot
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.predicates import read_predicate
from hybridproxy.planner.caching.slices import Run, Slice, Slicing, digest, slice_up
from hybridproxy.planner.context import Context
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.domain import domain_of
from hybridproxy.planner.prune.evaluator import Outcome, RangeEvaluator, combine
from hybridproxy.planner.prune.key_condition import Compare, KeyCondition, Member, leaves, restate
from hybridproxy.planner.rewrite.branch_input import BranchInput
from hybridproxy.planner.rewrite.merge_query import PREFIX, Split
from hybridproxy.planner.rewrite.scan import conjunction
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.splice import Edits

MARKED = f"{PREFIX}cached_"  # how each placeholder in a template begins
WHEN_BULKY = f"{MARKED}bulky_"  # for further settings of a branch that the shards run

_ZONELESS = re.compile(r"DateTime(?![6(])|DateTime64\(\d\)")
_BY_THE_CLOCK = "the branch depends on the time of day"


@dataclass(frozen=True)
class Middle:
    slicing: Slicing
    column: str
    runs: tuple[Run, ...]
    slides: bool  # the filter cuts into an older slice


@dataclass(frozen=True)
class Edge:
    sql: str
    files: str
    follows_clock: bool  # then it is computed each time


@dataclass(frozen=True)
class Reusable:
    """One branch. `marker` stands for it in the statement's template."""

    marker: str
    table: HybridTable
    segment: Segment
    live: str  # the whole branch
    describe: str  # the question that gives its columns
    settings: str
    before: str  # a piece of the middle is `before`, its conditions, `after`
    conditions: tuple[str, ...]
    after: str
    middle: Middle | None
    edge: Edge | None

    def piece(self, slices: Sequence[Slice]) -> str:
        assert self.middle
        within = self.middle.slicing.within(self.middle.column, slices)
        return self.before + conjunction("WHERE", [within, *self.conditions]) + self.after


@dataclass(frozen=True)
class Reuse:
    template: str
    branches: tuple[Reusable, ...]

    def live(self) -> str:
        """The statement with nothing remembered."""
        text = self.template.replace(WHEN_BULKY, "")
        for branch in self.branches:
            text = text.replace(branch.marker, branch.live)
        return text


class _Condition(NamedTuple):
    sql: str
    condition: KeyCondition
    source: str  # the text that the key condition's expressions point into
    follows_clock: bool


def cut(
    branch: BranchInput,
    split: Split,
    segment: Segment,
    marker: str,
    context: Context,
    probes: Probes,
) -> Reusable | str:
    """Gives the reason instead, if nothing of the branch can be remembered."""
    table, settings = branch.scan.table, branch.scope.settings
    snapshot = context.snapshots[table.name, segment.name]
    live = split.branch(branch, segment)
    if reason := settings.against_caching() or _varies(branch, split, live, context):
        return reason
    conditions = _conditions(branch, segment, context)
    slicing = _slicing(table, snapshot, conditions[0].condition)
    windows = [each for each in conditions if slicing and _is_window(each.condition, slicing)]
    others = [each for each in conditions if each not in windows]
    if any(each.follows_clock for each in others):
        return _BY_THE_CLOCK
    before = f"SELECT {split.head} {branch.tables(segment)}"
    describe = f"DESCRIBE ({before}{split.tail}){settings.clause}"
    follows_clock = any(each.follows_clock for each in windows)
    middle: Middle | None = None
    edge: Edge | None = Edge(live, digest(snapshot, [snapshot.metadata_location]), follows_clock)
    if slicing:
        outcomes = _evaluate(windows, slicing, branch, context, probes)
        whole = slicing.runs([each.always and not each.never for each in outcomes])
        cut_into = slicing.runs([not each.always and not each.never for each in outcomes])
        column = f"{identifier(branch.qualifier)}.{identifier(slicing.column)}"
        if whole:
            slides = bool(cut_into) and cut_into[0][0].low < whole[0][0].low
            middle, edge = Middle(slicing, column, whole, slides), None
        if cut_into:
            within = " OR ".join(f"({slicing.within(column, run)})" for run in cut_into)
            files = digest(snapshot, (each.files for run in cut_into for each in run))
            edge = Edge(split.branch(branch, segment, [within]), files, follows_clock)
    if follows_clock and not middle:
        return _BY_THE_CLOCK
    # Handed back, such a column would take the session's zone, where a table's keeps the server's.
    if split.computed_on and settings.get("session_timezone") not in ("", context.server_timezone):
        if not (described := probes.ask(describe)):
            return "ClickHouse did not tell the partial result's types"
        if any(
            name in split.computed_on and _ZONELESS.search(kind) for name, kind, *_ in described
        ):
            return "a function of a merged time is computed under another session_timezone"
    return Reusable(
        marker=marker,
        table=table,
        segment=segment,
        live=live,
        describe=describe,
        settings=settings.clause,
        before=before,
        conditions=(*branch.scan.restrictions(segment, branch.qualifier), *(c.sql for c in others)),
        after=split.tail,
        middle=middle,
        edge=edge,
    )


def _varies(branch: BranchInput, split: Split, sql: str, context: Context) -> str:
    """Why the same snapshot could give another result later, filters on the clock aside."""
    table = branch.scan.table
    if branch.traits & resolved.LOOKUP or len(branch.scope.inputs) > 1:
        return "the branch reads another table or a dictionary"
    aliases = [column for column in table.columns if column.default_kind == "ALIAS"]
    if any(identifier(column.name) in sql for column in aliases) and not all(
        read_predicate(column.default_expression, table, context.functions) for column in aliases
    ):
        return "an ALIAS column is not a function of the row alone"
    return _BY_THE_CLOCK if split.follows_clock else ""


def _conditions(branch: BranchInput, segment: Segment, context: Context) -> list[_Condition]:
    """The segment predicate first."""
    predicate = read_predicate(segment.where, branch.scan.table, context.functions)
    assert predicate
    condition = restate(predicate.expr, predicate.owner)
    return [
        _Condition(predicate.qualified(branch.qualifier), condition, predicate.edits.source, False)
    ] + [
        _Condition(
            branch.sql(expr),
            restate(expr, branch.mention),
            branch.edits.source,
            bool(expr.traits & resolved.CLOCK),
        )
        for expr in (*branch.prewhere, *branch.where)
    ]


def _slicing(table: HybridTable, snapshot: Snapshot, predicate: KeyCondition) -> Slicing | None:
    constrained = {leaf.column for leaf in leaves(predicate) if isinstance(leaf, Compare)}
    domains = [
        (c.name, domain) for c in table.columns if (domain := domain_of(c.type)) and domain.temporal
    ]
    return slice_up(snapshot, tuple(sorted(domains, key=lambda pair: pair[0] not in constrained)))


def _is_window(condition: KeyCondition, slicing: Slicing) -> bool:
    spanned = slicing.rects[0]
    return all(isinstance(f, Compare | Member) and f.column in spanned for f in leaves(condition))


def _evaluate(
    windows: list[_Condition],
    slicing: Slicing,
    branch: BranchInput,
    context: Context,
    probes: Probes,
) -> list[Outcome]:
    evaluator = RangeEvaluator(
        branch.scan.table, slicing.rects, branch.scope.settings, context.server_timezone
    )
    for window in windows:
        evaluator.consider(window.condition, Edits(window.source))
    evaluator.ask(probes)
    return [
        combine([evaluator.outcome(window.condition, index) for window in windows], either=False)
        for index in range(len(slicing.slices))
    ]
