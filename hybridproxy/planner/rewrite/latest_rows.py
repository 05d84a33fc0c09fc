"""Answer `ORDER BY time DESC LIMIT n` at about the cost of the first segment alone.

If no other segment reaches past some instant, and the first has n rows after it, the others need
not be read. Failing that, they are read only from the first segment's n-th row on, which Iceberg's
file statistics make cheap.
"""

from __future__ import annotations

import dataclasses

from hybridproxy.model import Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.operators import Branch
from hybridproxy.planner.prune.domain import OrderedDomain, Range, domain_of
from hybridproxy.planner.rewrite.scan import Scan
from hybridproxy.planner.rewrite.split import FirstAlone, Split
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.splice import concat
from hybridproxy.sql.types import parse_type

MAX_ROWS = 100_000


def latest_rows(split: Split) -> None:
    source, scan = split.input, split.input.scan
    first, *others = scan.segments
    if not split.descending_limit or not others or first.name != scan.table.segments[0].name:
        return
    column, rows, shown = split.descending_limit
    kind = scan.column_type(column.name)
    domain = domain_of(kind)
    if not domain or not domain.temporal or parse_type(kind).nullable:
        return
    if rows > MAX_ROWS or split.traits & resolved.LOOKUP:
        return
    time = source.sql(column)
    nth = Branch(time, source.rows(first), f" ORDER BY {time} DESC LIMIT 1 OFFSET {rows - 1}")
    floor = concat("((", nth, f") AS _hp_floor) IS NULL OR {time} >= _hp_floor")
    for segment in others:
        split.branches[segment] = split.branch(segment, [floor])
    split.cache.forbidden = "the latest rows need little or nothing of the older segments"

    ends = [_latest_ordinal(scan, segment, column.name, domain) for segment in others]
    if None in ends:
        return
    end = max(each for each in ends if each is not None)
    if not domain.least <= end <= domain.greatest:
        return
    later = f"{identifier(column.name)} > {domain.value(str(end))}"
    narrowed = dataclasses.replace(first, where=f"({first.where}) AND {later}")
    some = Branch("1", source.rows(narrowed), f" LIMIT {rows}")
    question = f"SELECT count() = {rows} FROM ({some}){source.scope.settings.clause}"
    split.first_alone = FirstAlone(narrowed, question, shown)


def _latest_ordinal(scan: Scan, segment: Segment, column: str, domain: OrderedDomain) -> int | None:
    """The greatest value that the segment can hold, by its predicate or else by its files."""
    key = (scan.table.name, segment.name)
    spans = [rect.get(column, Range()) for rect in scan.context.hyperrectangles.get(key, ({},))]
    if all(span.high is not None for span in spans):
        return max(int(span.high or 0) for span in spans)
    snapshot = None if segment.late else scan.snapshot(segment)
    if not snapshot or not all(column in file.spans for file in snapshot.files):
        return None
    ordinals = [domain.ordinal(end) for file in snapshot.files for end in file.spans[column]]
    return max(ordinals) if ordinals and min(ordinals) >= domain.least else None
