"""Cut the branch of an Iceberg segment into pieces whose results can be remembered.

A slice that the segment predicate and the time filter cover whole needs neither, so its result
outlives a sliding window and a moving watermark. Such slices are the middle; those cut, the edge.

    WHERE day < '2025-07-01' AND day >= '2025-02-10'
    ->  middle: WHERE day >= '2025-03-01' AND day <= '2025-06-30'     edge: February, as asked
"""

from __future__ import annotations

from hybridproxy.model import Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.caching.reuse import Edge, Middle, Reusable
from hybridproxy.planner.caching.slices import digest
from hybridproxy.planner.caching.windows import Windows, windows_of
from hybridproxy.planner.operators import Branch, Expression
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.splice import Sql
from hybridproxy.sql.types import Type, parse_type

_BY_THE_CLOCK = "the branch depends on the time of day"


def cache_partials(split: Split) -> None:
    for segment, branch in split.branches.items():
        # Of a rollup's columns, only states take longer to read than a result to hand back.
        is_cheap = segment in split.summarized and "MergeState" not in str(branch)
        if split.input.scan.is_cacheable(segment) and isinstance(branch, Branch) and not is_cheap:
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
    if segment not in split.rolled_up:
        found = windows_of(split, segment, live, snapshot)
    elif any(e.traits & resolved.CLOCK for e in (*split.input.prewhere, *split.input.where)):
        return _BY_THE_CLOCK
    else:
        found = Windows(None, {}, list(live.scan.where))
    slicing, windows, others = found.slicing, found.windows, found.others
    if any(map(_follows_clock, others)):
        return _BY_THE_CLOCK
    follows_clock = any(map(_follows_clock, windows))
    middle: Middle | None = None
    edge: Edge | None = Edge(
        str(live), digest(snapshot, [snapshot.metadata_location]), follows_clock
    )
    if slicing:
        (whole, cut_into), column = found.evaluate(split), found.column(split, segment)
        if whole:
            slides = bool(cut_into) and cut_into[0][0].low < whole[0][0].low
            middle, edge = (
                Middle(slicing, column, whole, slides, split.unchanged.get(segment, "")),
                None,
            )
        if cut_into:
            within = found.within(cut_into, split, segment)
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


def _follows_clock(condition: Sql) -> bool:
    return isinstance(condition, Expression) and bool(condition.expr.traits & resolved.CLOCK)
