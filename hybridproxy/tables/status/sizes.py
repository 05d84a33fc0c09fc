"""Measure a table's segments, and put together its status."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, Code, brief
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.clickhouse.topology import topology_of
from hybridproxy.errors import HybridError
from hybridproxy.sql.engines import is_lake, is_merge_tree
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.ddl.draft import functions_of
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.errors import ready_to_paste
from hybridproxy.tables.publish.desired import DesiredState
from hybridproxy.tables.status.export import export_status
from hybridproxy.tables.status.model import Conflict, MoveFacts, SegmentStatus, TableStatus
from hybridproxy.tables.status.statements import under_way
from hybridproxy.tables.watermarks import Watermark
from hybridproxy.tables.witness.conflicts import conflicts_of

MoveReport = Callable[[Deployment, Definition], Awaitable[MoveFacts]]
_PROBE_SECONDS = 8
_GENTLY = {**QUIET, **EXACT, "max_threads": "1", "max_execution_time": "60"}


@dataclass(frozen=True)
class Sizes:
    segments: dict[str, SegmentStatus] = field(default_factory=dict)
    moves: MoveFacts = field(default_factory=MoveFacts)
    at: float | None = None
    unreadable: dict[str, str] = field(default_factory=dict)  # why, by segment


def table_status(
    desired: DesiredState, definition: Definition | None, sizes: Sizes, error: str
) -> TableStatus:
    holds = (desired.hold,) if desired.hold else ()
    served = definition and definition.as_served
    status = TableStatus(desired.name, desired.watermarks(served), holds=holds, error=error)
    if definition is None:
        return status
    predicates, axis = definition.as_served.predicates(), _axis(definition)
    segments = []
    for segment in definition.segments:
        measured = sizes.segments.get(segment.name, SegmentStatus(segment.name))
        missing = segment.missing or sizes.unreadable.get(segment.name, "")
        segments.append(
            replace(measured, source=segment.label, where=predicates[segment.name], missing=missing)
        )

    def ready(conflict: Conflict) -> Conflict:
        commands = (ready_to_paste(f" {each.command}", desired.path) for each in conflict.choices)
        choices = zip(conflict.choices, commands, strict=True)
        return replace(conflict, choices=tuple(replace(c, command=text[1:]) for c, text in choices))

    conflicts = (*conflicts_of(definition), *sizes.moves.conflicts)
    return replace(
        status,
        segments=tuple(segments),
        **{**vars(sizes.moves), "conflicts": tuple(map(ready, conflicts))},
        late_rows_visible=definition.late_rows,
        published_at=definition.published_at,
        axis=axis.subject if axis else "",
        refreshed_at=sizes.at,
        statements=under_way(definition),
        export=export_status(desired.table, definition, time.time()),
    )


async def unreadable(clickhouse: ClickHouse, definition: Definition) -> dict[str, str]:
    """Why, for each segment of which a row, or a count from each shard, cannot be had."""
    found, settings = {}, {**_GENTLY, "s3_retry_attempts": "1"}
    for segment in definition.segments:
        what = "count()" if is_merge_tree(segment.engine) else "*"
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                query = f"SELECT {what} FROM {segment.relation.sql} LIMIT 1 FORMAT Null"
                await clickhouse.execute(query, settings)
        except TimeoutError:
            found[segment.name] = f"no answer in {_PROBE_SECONDS} s"
        except HybridError as error:
            found[segment.name] = brief(error)
    return found


async def measure(
    deployment: Deployment, definition: Definition, moves: MoveReport | None
) -> Sizes:
    if definition.is_vacant or (definition.witnessed and definition.witnessed.is_replaced):
        return Sizes(at=time.time())
    segments, failing = {}, await unreadable(deployment.clickhouse, definition)
    for segment in [each for each in definition.segments if each.name not in failing]:
        try:
            status = await _count(deployment.clickhouse, definition, segment)
        except HybridError as error:
            if not (isinstance(error, ClickHouseError) and error.code == Code.TIMEOUT_EXCEEDED):
                failing[segment.name] = brief(error)
            continue
        with contextlib.suppress(HybridError):  # it may need a grant that nothing else does
            status = replace(status, bytes=await _bytes(deployment, definition, segment))
        segments[segment.name] = status
    facts = MoveFacts()
    try:
        if moves and definition.segments[0].name not in failing and not definition.bypasses:
            facts = await moves(deployment, definition)
    except HybridError as error:
        if not failing:
            facts = MoveFacts(alarms=(f"Its ledger cannot be checked: {brief(error)}.",))
    return Sizes(segments, facts, time.time(), failing)


def _axis(definition: Definition) -> Watermark | None:
    return next((each for each in definition.watermarks.values() if each.subject), None)


async def _count(
    clickhouse: ClickHouse, definition: Definition, segment: SegmentDefinition
) -> SegmentStatus:
    """Two plain queries, since ClickHouse can often answer each from its indexes."""
    axis = _axis(definition)
    ends = [f"{end}({axis.subject})" for end in ("min", "max")] if axis else []
    kind = parse_type(axis.type if axis else "String")
    number = "toFloat64({})" if kind.is_time or kind.is_number else "NULL"
    number = "toInt64({}) * 86400" if kind.is_date else number
    items = ["count()", *(f"toString({end})" for end in ends), *map(number.format, ends)]

    async def under(condition: str) -> list[Any]:
        query = f"SELECT {', '.join(items)} FROM {segment.relation.sql} {condition}"
        (row,) = await clickhouse.rows(query, _GENTLY)
        return row if row[0] and axis else [row[0], None, None, None, None]

    rows, first, last, first_number, last_number = await under("")
    served, _, _, served_first, served_last = await under(
        f"WHERE {definition.as_served.predicates()[segment.name]}"
    )
    return SegmentStatus(
        segment.name,
        rows=rows,
        served_rows=served,
        first=first,
        last=last,
        first_number=first_number,
        last_number=last_number,
        served_first_number=served_first,
        served_last_number=served_last,
    )


async def _bytes(
    deployment: Deployment, definition: Definition, segment: SegmentDefinition
) -> int | None:
    clickhouse = deployment.clickhouse
    if segment.iceberg:
        commit = await deployment.commits.current(segment.iceberg)
        return sum(file.size for file in commit.snapshot.files) if commit else 0
    if is_lake(segment.engine):
        files = f"SELECT any(_size) AS size FROM {segment.table.sql} GROUP BY _path"
        query = f"SELECT sum(size) FROM ({files})"
    else:
        entry = deployment.config.hybrid_tables.get(definition.name)
        call = functions_of(definition.name, entry).get(segment.origin) if entry else None
        found = await topology_of(clickhouse, segment.table, call)
        query = (
            f"SELECT sum(total_bytes) FROM {found.system_tables} WHERE {found.local.condition()}"
        )
    size: int | None = await clickhouse.value(query, _GENTLY)
    return size
