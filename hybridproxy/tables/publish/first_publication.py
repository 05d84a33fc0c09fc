"""The first publication has no earlier watermark to keep, yet must not hide rows either.

If the file's watermark lies past all that was exported, the table opens at the oldest row of the
segment above it, and the file's value is held like any other edit.
"""

from __future__ import annotations

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.config.fragments import watermarks_in
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.publish.build import Build
from hybridproxy.tables.validate.coverage import check_coverage
from hybridproxy.tables.validate.verify import handovers, verify


async def first_publication(build: Build, desired: Definition) -> Definition:
    clickhouse, opened = build.clickhouse, desired
    for index, segment in enumerate(desired.segments):
        below = {name for s in desired.segments[index + 1 :] for name in watermarks_in(s.where)}
        for name in sorted(below.intersection(watermarks_in(segment.where))):
            try:
                if earlier := await _earlier(clickhouse, opened, segment, name):
                    await check_coverage(clickhouse, earlier, earlier.segments[0].table.sql)
                    await verify(clickhouse, opened, earlier)
                    opened = earlier
            except (TableError, ClickHouseError):
                continue  # the segment cannot stand in, so the file is taken at its word
    await _refuse_hidden_rows(build, opened)
    return opened


async def _refuse_hidden_rows(build: Build, definition: Definition) -> None:
    """An Iceberg table that does not exist yet is empty, so it must not be given any rows."""
    readable = [segment for segment in definition.segments if build.source(segment).columns]
    for index, segment in enumerate(definition.segments):
        is_unborn = segment not in readable and not build.source(segment).problem
        if not is_unborn:
            continue
        for other in readable:
            rows = f"{other.relation.sql} WHERE {definition.predicates()[segment.name]}"
            if await build.clickhouse.rows(f"SELECT 1 FROM {rows} LIMIT 1", EXACT):
                problem = (
                    f"{segment.label} does not exist, so it would hide rows that {other.name} "
                    "holds. Correct its name, or begin with a watermark that gives it no rows."
                )
                raise TableError(definition.name, problem, "segments", index, "iceberg")


async def _earlier(
    clickhouse: ClickHouse, desired: Definition, segment: SegmentDefinition, name: str
) -> Definition | None:
    watermark = desired.watermarks[name]
    subject = f"({watermark.subject})"
    if not watermark.subject or watermark.type == "String":
        return None

    def unserved(definition: Definition) -> str:
        below = f"{subject} <= {watermark.literal}"
        predicate = definition.predicates()[segment.name]
        return f"FROM {segment.relation.sql} WHERE {below} AND NOT ({predicate})"

    def text(value: str) -> str:
        is_time = parse_type(watermark.type).is_time
        return f"concat(toString({value}, 'UTC'), 'Z')" if is_time else f"toString({value})"

    ((count, oldest, before, latest),) = await clickhouse.rows(
        f"SELECT count(), {text(f'min({subject})')}, {text(f'min({subject}) - 1')}, "
        f"{text(f'max({subject})')} {unserved(desired)}",
        EXACT,
    )
    if not count or oldest is None:
        return None
    strict = f"SELECT 1 {unserved(desired.moved(name, oldest))} LIMIT 1"
    earlier = desired.moved(name, before if await clickhouse.rows(strict, EXACT) else oldest)
    if await clickhouse.rows(f"SELECT 1 {unserved(earlier)} LIMIT 1", EXACT):
        return None  # it is no lower bound of this segment
    reached = f"{subject} >= {desired.moved(name, latest).watermarks[name].literal}"
    for handover in handovers(earlier, desired):
        exported = f"FROM {handover.gainer.relation.sql} WHERE {handover.rows} AND {reached}"
        if await clickhouse.rows(f"SELECT 1 {exported} LIMIT 1", EXACT):
            return None
    return earlier
