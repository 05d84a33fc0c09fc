"""Cut the branch of an Iceberg segment into pieces whose results can be remembered.

A slice that the segment predicate and the time filter cover whole needs neither, so its result
outlives a sliding window and a moving watermark. Such slices are the middle; those cut, the edge.

    WHERE day < '2025-07-01' AND day >= '2025-02-10'
    ->  middle: WHERE day >= '2025-03-01' AND day <= '2025-06-30'     edge: February, as asked
"""

from __future__ import annotations

from hybridproxy.model import HybridTable, Segment, Snapshot
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.caching.reuse import Edge, Middle, Reusable
from hybridproxy.planner.caching.slices import Slicing, digest, slice_up
from hybridproxy.planner.operators import Branch, Expression
from hybridproxy.planner.prune.domain import domain_of
from hybridproxy.planner.prune.evaluator import Outcome, RangeEvaluator, combine
from hybridproxy.planner.prune.key_condition import Compare, KeyCondition, Member, leaves, restate
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.splice import Edits, Sql
from hybridproxy.sql.types import Type, parse_type

_BY_THE_CLOCK = "the branch depends on the time of day"


def cache_partials(split: Split) -> None:
    for segment, branch in split.branches.items():
        if split.input.scan.is_cacheable(segment) and isinstance(branch, Branch):
            found = split.uncacheable or _cut(split, segment, branch)
            if isinstance(found, str):
                split.not_reusable = found
            else:
                split.branches[segment] = found


def _cut(split: Split, segment: Segment, live: Branch) -> Reusable | str:
    """Gives the reason instead, if nothing of the branch can be remembered."""
    scan, settings = split.input.scan, split.input.scope.settings
    snapshot = scan.context.snapshots[scan.table.name, segment.name]
    if reason := settings.against_caching() or _varies(split, live):
        return reason
    known = {each: _restated(each) for each in live.scan.where if isinstance(each, Expression)}
    slicing = _slicing(scan.table, snapshot, next(iter(known.values())))
    windows = {each: c for each, c in known.items() if slicing and _is_window(c, slicing)}
    others = [each for each in live.scan.where if each not in windows]
    if any(map(_follows_clock, others)):
        return _BY_THE_CLOCK
    follows_clock = any(map(_follows_clock, windows))
    middle: Middle | None = None
    edge: Edge | None = Edge(
        str(live), digest(snapshot, [snapshot.metadata_location]), follows_clock
    )
    if slicing:
        outcomes = _evaluate(windows, slicing, split)
        whole = slicing.runs([each.always and not each.never for each in outcomes])
        cut_into = slicing.runs([not each.always and not each.never for each in outcomes])
        column = f"{identifier(split.input.qualifier)}.{identifier(slicing.column)}"
        if whole:
            slides = bool(cut_into) and cut_into[0][0].low < whole[0][0].low
            middle, edge = Middle(slicing, column, whole, slides), None
        if cut_into:
            within = " OR ".join(f"({slicing.within(column, run)})" for run in cut_into)
            files = digest(snapshot, (each.files for run in cut_into for each in run))
            edge = Edge(str(live.where(*live.scan.where, within)), files, follows_clock)
    if follows_clock and not middle:
        return _BY_THE_CLOCK
    describe = f"DESCRIBE ({live.where()}){settings.clause}"
    # Handed back, such a column would take the session's zone, where a table's keeps the server's.
    zones = ("", scan.context.server_timezone)
    if split.computed_on and settings.get("session_timezone") not in zones:
        if not (described := split.input.probes.ask(describe)):
            return "ClickHouse did not tell the partial result's types"
        kinds = [parse_type(kind) for name, kind, *_ in described if name in split.computed_on]
        if any(_is_zoneless(kind) for kind in kinds):
            return "a function of a merged time is computed under another session_timezone"
    timeless = live.where(*others)
    return Reusable(scan.table, segment, live, timeless, describe, settings.clause, middle, edge)


def _is_zoneless(kind: Type) -> bool:
    if kind.name == "AggregateFunction":  # the first parameter is the function
        return any(_is_zoneless(parse_type(each)) for each in kind.parameters[1:])
    return (kind.is_time and not kind.zone) or any(map(_is_zoneless, kind.args))


def _varies(split: Split, live: Branch) -> str:
    """Why the same snapshot could give another result later, filters on the clock aside."""
    rows = split.input
    if rows.traits & resolved.LOOKUP or len(rows.scope.inputs) > 1:
        return "the branch reads another table or a dictionary"
    aliases = [column for column in rows.scan.table.columns if column.default_kind == "ALIAS"]
    if any(identifier(column.name) in str(live) for column in aliases) and not all(
        rows.scan.parse(column.default_expression) for column in aliases
    ):
        return "an ALIAS column is not a function of the row alone"
    return _BY_THE_CLOCK if split.traits & resolved.CLOCK else ""


def _restated(condition: Expression) -> KeyCondition:
    owners = (part.owner for part in condition.expr.walk() if part.kind == "column")
    return restate(condition.expr, next(owners, None))


def _follows_clock(condition: Sql) -> bool:
    return isinstance(condition, Expression) and bool(condition.expr.traits & resolved.CLOCK)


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
    windows: dict[Expression, KeyCondition], slicing: Slicing, split: Split
) -> list[Outcome]:
    scan, settings = split.input.scan, split.input.scope.settings
    evaluator = RangeEvaluator(scan.table, slicing.rects, settings, scan.context.server_timezone)
    for window, condition in windows.items():
        evaluator.consider(condition, Edits(window.source))
    evaluator.ask(split.input.probes)
    return [
        combine([evaluator.outcome(each, index) for each in windows.values()], either=False)
        for index in range(len(slicing.slices))
    ]
