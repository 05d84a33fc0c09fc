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
from hybridproxy.planner.rewrite.aggregates import PLAIN_MERGES
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.splice import Sql, operators
from hybridproxy.sql.tree import ArrayJoin, Name
from hybridproxy.sql.types import Type, parse_type

_BY_THE_CLOCK = "the branch depends on the time of day"


def cache_partials(split: Split) -> None:
    for segment, branch in split.branches.items():
        if not split.input.scan.is_cacheable(segment) or not isinstance(branch, Branch):
            continue
        # Of a rollup's columns, only states take longer to read than a result to hand back.
        if segment in split.reads.summarized and not _exports_states(split):
            continue
        found = split.cache.forbidden or _cut(split, segment, branch)
        if isinstance(found, str):
            split.cache.why_not = found
        else:
            split.branches[segment] = found


def _exports_states(split: Split) -> bool:
    return any(name not in PLAIN_MERGES for name in split.exports.functions.values())


def _cut(split: Split, segment: Segment, live: Branch) -> Reusable | str:
    """Cut the branch into a middle and an edge, or give the reason why nothing can be kept."""
    scan, settings = split.input.scan, split.input.scope.settings
    snapshot = scan.snapshot(segment)
    if reason := settings.against_caching() or _why_it_may_vary(split, segment, live):
        return reason
    if snapshot and segment not in split.reads.rolled_up:
        found = windows_of(split, segment, live, snapshot)
    elif any(expr.traits & resolved.CLOCK for expr in split.input.filters):
        return _BY_THE_CLOCK
    else:
        found = Windows(None, {}, list(live.scan.where))
    if any(map(_follows_clock, found.others)):
        return _BY_THE_CLOCK
    follows_clock = any(map(_follows_clock, found.windows))
    middle: Middle | None = None
    all_files = digest(snapshot, [snapshot.metadata_location]) if snapshot else segment.stamp
    edge: Edge | None = Edge(str(live), all_files, follows_clock)
    if snapshot and found.slicing:
        whole, cut_into = found.evaluate(split)
        column = found.column(split, segment)
        if whole:
            slides = bool(cut_into) and cut_into[0][0].low < whole[0][0].low
            middle = Middle(found.slicing, column, whole, slides)
            edge = None
        if cut_into:
            within = found.within(cut_into, split, segment)
            files = digest(snapshot, (each.files for run in cut_into for each in run))
            edge = Edge(str(live.where(*live.scan.where, within)), files, follows_clock)
    if follows_clock and not middle:
        return _BY_THE_CLOCK
    describe = f"DESCRIBE ({live.where()}){settings.clause}"
    # Handed back, such a column would take the session's zone, where a table's keeps the server's.
    if split.computed_on and not scan.is_in_server_zone:
        if not (described := split.input.probes.ask(describe)):
            return "ClickHouse did not tell the partial result's types"
        kinds = [parse_type(kind) for name, kind, *_ in described if name in split.computed_on]
        if any(_is_zoneless(kind) for kind in kinds):
            return "a function of a merged time is computed under another session_timezone"
    timeless = live.where(*found.others)
    local = scan.local[segment].table if segment in scan.local else None
    return Reusable(
        scan.table, segment, live, timeless, describe, settings.clause, middle, edge, local
    )


def _is_zoneless(kind: Type) -> bool:
    if kind.name == "AggregateFunction":  # the first parameter is the function
        return any(_is_zoneless(parse_type(each)) for each in kind.parameters[1:])
    return (kind.is_time and not kind.zone) or any(map(_is_zoneless, kind.args))


def _why_it_may_vary(split: Split, segment: Segment, live: Branch) -> str:
    """Why the same snapshot could give another result later, filters on the clock aside."""
    rows = split.input
    if rows.traits & resolved.LOOKUP or len(rows.scope.inputs) > 1:
        return "the branch reads another table or a dictionary"
    aliases = [column for column in rows.scan.table.columns if column.default_kind == "ALIAS"]
    # One ALIAS column may be made of another, so one that varies puts all of them in doubt.
    if not all(rows.scan.parse(column.default_expression) for column in aliases):
        read = _columns_read(split, segment, live)
        if any(column.name in read for column in aliases):
            return "an ALIAS column is not a function of the row alone"
    return _BY_THE_CLOCK if split.traits & resolved.CLOCK else ""


def _columns_read(split: Split, segment: Segment, live: Branch) -> set[str]:
    """The table's columns that the branch reads."""
    if segment in split.reads.rolled_up:
        return set()
    scan = split.input.scan
    nodes = (*operators(split.head), *operators(live))  # read_stored has printed the branch's head
    exprs = [node.expr for node in nodes if isinstance(node, Expression)]
    if (text := scan.context.policies.get(scan.table.name)) and (policy := scan.parse(text)):
        exprs.append(policy.expr)
    columns = resolved.columns_in(*exprs)
    for source in split.input.scope.select.sources:
        if isinstance(source, ArrayJoin):  # a bare name there is not resolved as a column
            columns.update(part for n in source.items if isinstance(n, Name) for part in n.parts)
    return columns


def _follows_clock(condition: Sql) -> bool:
    return isinstance(condition, Expression) and bool(condition.expr.traits & resolved.CLOCK)
