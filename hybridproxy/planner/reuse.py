"""Cut the branch of an Iceberg segment into pieces whose results can be remembered.

The files fall into slices that do not overlap in time. A slice that the guard and the query's time
filter cover whole needs neither, so its result outlives a sliding window and a moving watermark.
The slices that they cut form the edge.

    WHERE day < '2025-07-01' AND day >= '2025-02-10'
    ->  middle: WHERE day >= '2025-03-01' AND day <= '2025-06-30'     edge: February, as asked
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hybridproxy.model import DataFile, HybridTable, Segment, Snapshot
from hybridproxy.planner import terms
from hybridproxy.planner.axis import Axis, Range, axis_of
from hybridproxy.planner.context import Context
from hybridproxy.planner.facts import Facts
from hybridproxy.planner.feed import Feed
from hybridproxy.planner.formula import Comparison, Formula, Member, leaves, restate
from hybridproxy.planner.judge import Judge, combine
from hybridproxy.planner.outer import Split
from hybridproxy.planner.predicates import read_predicate
from hybridproxy.planner.scan import conjunction
from hybridproxy.planner.splice import Edits
from hybridproxy.sql.quote import identifier

MAX_SLICES = 512  # beyond that, neighbours are taken together


@dataclass(frozen=True)
class Slice:
    low: int
    high: int
    files: str  # a digest of all that decides what its files read as


@dataclass(frozen=True)
class Reusable:
    """One branch. `marker` stands for it in the statement's template."""

    marker: str
    table: HybridTable
    segment: Segment
    live: str  # the whole branch
    structure: str
    lead: str  # an empty branch that must come first, to give the columns their time zone
    settings: str
    before: str  # a piece is `before`, its conditions, `after`
    conditions: tuple[str, ...]
    after: str
    column: str = ""
    axis: Axis | None = None
    runs: tuple[tuple[Slice, ...], ...] = ()  # the middle, as runs of neighbours
    edge: str = ""
    edge_files: str = ""
    edge_follows_clock: bool = False
    slides: bool = False  # the filter cuts into the oldest slice that it reads

    def middle(self, slices: Sequence[Slice] = ()) -> str:
        assert self.axis
        within = [_within(self.column, self.axis, slices)] if slices else []
        return self.before + conjunction("WHERE", [*within, *self.conditions]) + self.after


@dataclass(frozen=True)
class Reuse:
    template: str
    branches: tuple[Reusable, ...]


def _digest(snapshot: Snapshot, parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join([snapshot.reading, *sorted(parts)]).encode()).hexdigest()


def _within(column: str, axis: Axis, run: Sequence[Slice]) -> str:
    low, high = axis.value(str(run[0].low)), axis.value(str(run[-1].high))
    return f"{column} >= {low} AND {column} <= {high}"


def cut(
    feed: Feed, split: Split, segment: Segment, marker: str, context: Context, facts: Facts
) -> Reusable | str:
    """Gives the reason instead, if nothing of the branch can be remembered."""
    table, settings, qualifier = feed.scan.table, feed.scope.settings, feed.qualifier
    snapshot = context.snapshots[table.name, segment.name]
    if reason := settings.against_caching():
        return reason
    if feed.traits & terms.LOOKUP or len(feed.scope.inputs) > 1:
        return "the branch reads another table or a dictionary"
    before = f"SELECT {split.head} {feed.tables(segment)}"
    described = facts.ask(f"DESCRIBE ({before}{split.tail}){settings.clause}")
    guard = read_predicate(segment.where, table, context.functions)
    assert guard
    filters = [*feed.prewhere, *feed.where]
    tests = [(guard.qualified(qualifier), restate(guard.term, guard.owner), guard.edits, 0)]
    tests += [(feed.sql(t), restate(t, feed.mention), feed.edits, t.traits) for t in filters]
    name, slices, boxes = _slices(snapshot, tuple(_time_axes(table, tests[0][1])))
    windows = [test for test in tests if boxes and _is_window(test[1], boxes[0])]
    if split.follows_clock or any(test[3] & terms.CLOCK for test in tests if test not in windows):
        return "the branch depends on the time of day"
    judge = Judge(table, boxes, settings, context.server_timezone)
    for _, formula, edits, _ in windows:
        judge.consider(formula, Edits(edits.source))
    judge.ask(facts)
    if not described:
        return "ClickHouse did not tell the partial result's types"
    outcomes = [
        combine([judge.outcome(test[1], index) for test in windows], either=False)
        for index in range(len(slices))
    ]
    middle = _runs(slices, [outcome.always and not outcome.never for outcome in outcomes])
    edges = _runs(slices, [not outcome.always and not outcome.never for outcome in outcomes])
    column = f"{identifier(qualifier)}.{identifier(name)}"
    axis = dict(_time_axes(table, tests[0][1])).get(name)
    live = split.branch(feed, segment)
    edge, edge_files = live, _digest(snapshot, (file.path for file in snapshot.files))
    if axis and (middle or edges):
        within = " OR ".join(f"({_within(column, axis, run)})" for run in edges)
        edge = split.branch(feed, segment, [within]) if edges else ""
        edge_files = _digest(snapshot, (each.files for run in edges for each in run))
    follows_clock = any(test[3] & terms.CLOCK for test in windows)
    if follows_clock and not middle:
        return "the branch depends on the time of day"
    structure = ", ".join(f"{row[0]} {row[1]}" for row in described)
    foreign_zone = settings.get("session_timezone") not in ("", context.server_timezone)
    lead = f"{before} WHERE 0{split.tail}" if foreign_zone and "DateTime" in structure else ""
    others = [test[0] for test in tests if test not in windows]
    return Reusable(
        marker=marker,
        table=table,
        segment=segment,
        live=live,
        structure=structure,
        lead=lead,
        settings=settings.clause,
        before=before,
        conditions=(*feed.scan.restrictions(segment, qualifier), *others),
        after=split.tail,
        column=column,
        axis=axis,
        runs=middle,
        edge=edge,
        edge_files=edge_files,
        edge_follows_clock=follows_clock,
        slides=bool(edges and middle and edges[0][0].low < middle[0][0].low),
    )


def _is_window(formula: Formula, box: Mapping[str, Range]) -> bool:
    return all(isinstance(f, Comparison | Member) and f.column in box for f in leaves(formula))


def _runs(slices: Sequence[Slice], chosen: Sequence[bool]) -> tuple[tuple[Slice, ...], ...]:
    groups = itertools.groupby(zip(slices, chosen, strict=True), key=lambda pair: pair[1])
    return tuple(tuple(each for each, _ in group) for wanted, group in groups if wanted)


def _time_axes(table: HybridTable, guard: Formula) -> list[tuple[str, Axis]]:
    """The date and time columns, those of the guard first."""
    guarded = {leaf.column for leaf in leaves(guard) if isinstance(leaf, Comparison)}
    axes = [(c.name, axis) for c in table.columns if (axis := axis_of(c.type)) and axis.temporal]
    return sorted(axes, key=lambda pair: pair[0] not in guarded)


def _slices(
    snapshot: Snapshot, axes: tuple[tuple[str, Axis], ...]
) -> tuple[str, list[Slice], list[dict[str, Range]]]:
    return _slices_of(_Same(snapshot), axes)


@dataclass(frozen=True, eq=False)
class _Same:
    """Lets a snapshot be a cache key without hashing its files."""

    snapshot: Snapshot

    def __hash__(self) -> int:
        return id(self.snapshot)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.snapshot is self.snapshot


@functools.lru_cache(maxsize=32)
def _slices_of(
    same: _Same, axes: tuple[tuple[str, Axis], ...]
) -> tuple[str, list[Slice], list[dict[str, Range]]]:
    files = same.snapshot.files
    known = {name: axis for name, axis in axes if files and _is_spanned(files, name, axis)}
    if not known:
        return "", [], []
    name, axis = next(iter(known.items()))
    groups: list[list[DataFile]] = []
    reach = 0
    for file in sorted(files, key=lambda each: each.spans[name]):
        low, high = map(axis.tick, file.spans[name])
        if not groups or low > reach:
            groups.append([])
            reach = high
        groups[-1].append(file)
        reach = max(reach, high)
    while len(groups) > MAX_SLICES:
        groups = [[*groups[i], *(groups[i + 1 :] or [[]])[0]] for i in range(0, len(groups), 2)]
    boxes = [{n: _span(group, n, a) for n, a in known.items()} for group in groups]
    slices = [
        Slice(
            box[name].low or 0, box[name].high or 0, _digest(same.snapshot, (f.path for f in group))
        )
        for group, box in zip(groups, boxes, strict=True)
    ]
    return name, slices, boxes


def _is_spanned(files: Sequence[DataFile], name: str, axis: Axis) -> bool:
    return (
        all(
            name in file.spans
            and all(axis.least <= axis.tick(end) <= axis.greatest for end in file.spans[name])
            for file in files
        )
        and axis.tick_nanoseconds >= 1000
    )


def _span(files: Sequence[DataFile], name: str, axis: Axis) -> Range:
    ends = [axis.tick(end) for file in files for end in file.spans[name]]
    return Range(min(ends), max(ends), nulls=False)
