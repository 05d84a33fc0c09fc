"""The first publication has no earlier watermark to keep, yet must not hide rows either.

If the file's watermark lies past all that was exported, the table opens at the first segment's
oldest row, and the file's value is held like any other edit.
"""

from __future__ import annotations

from hybridproxy.clickhouse import ClickHouse, ClickHouseError
from hybridproxy.config.fragments import watermarks_in
from hybridproxy.tables.coverage import check_coverage
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.faults import TableError
from hybridproxy.tables.types import parse_type
from hybridproxy.tables.verify import WHOLE_ANSWER, handovers, verify


async def opening(clickhouse: ClickHouse, wished: Definition) -> Definition:
    for name in watermarks_in(wished.segments[0].where):
        try:
            if earlier := await _earlier(clickhouse, wished, name):
                await check_coverage(clickhouse, earlier, earlier.segments[0].table.sql)
                await verify(clickhouse, wished, earlier)
                return earlier
        except (TableError, ClickHouseError):
            continue  # the first segment cannot stand in, so the file is taken at its word
    return wished


async def _earlier(clickhouse: ClickHouse, wished: Definition, name: str) -> Definition | None:
    first, watermark = wished.segments[0], wished.watermarks[name]
    subject = f"({watermark.subject})"
    if not watermark.subject or watermark.type == "String":
        return None

    def unserved(definition: Definition) -> str:
        return f"FROM {first.relation.sql} WHERE NOT ({definition.guards()[first.name]})"

    def text(value: str) -> str:
        is_time = parse_type(watermark.type).is_time
        return f"concat(toString({value}, 'UTC'), 'Z')" if is_time else f"toString({value})"

    ((count, oldest, before, latest),) = await clickhouse.rows(
        f"SELECT count(), {text(f'min({subject})')}, {text(f'min({subject}) - 1')}, "
        f"{text(f'max({subject})')} {unserved(wished)}",
        WHOLE_ANSWER,
    )
    if not count or oldest is None:
        return None
    earlier = wished.moved(name, oldest)
    reached = f"{subject} >= {wished.moved(name, latest).watermarks[name].literal}"
    for handover in handovers(earlier, wished):
        exported = f"FROM {handover.gainer.relation.sql} WHERE {handover.rows} AND {reached}"
        if await clickhouse.rows(f"SELECT 1 {exported} LIMIT 1", WHOLE_ANSWER):
            return None
    strict = await clickhouse.rows(f"SELECT 1 {unserved(earlier)} LIMIT 1", WHOLE_ANSWER)
    return wished.moved(name, before) if strict else earlier
