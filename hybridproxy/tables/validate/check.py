"""Judge a table's entry against the live servers, changing nothing. For `check` and `status`."""

from __future__ import annotations

from dataclasses import dataclass, field

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import GONE, ClickHouseError, brief, is_denied
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.iceberg.commits import IcebergError
from hybridproxy.model import TableName
from hybridproxy.sql.quote import identifier
from hybridproxy.tables.ddl.draft import functions_of, outline
from hybridproxy.tables.ddl.objects import definition_in, foreign
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.publish.desired import DesiredState
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.sources import SegmentSource, describe, inspect, inspect_commit
from hybridproxy.tables.validate.check_casts import check_casts
from hybridproxy.tables.validate.expressions import Expressions
from hybridproxy.tables.validate.grants import check_publishing_rights, check_router_rights
from hybridproxy.tables.validate.verify import verify


@dataclass
class CheckResult:
    definition: Definition  # as the file would have it
    sources: dict[str, SegmentSource] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


async def check_table(publisher: Publisher, name: TableName) -> CheckResult:
    """Raises HybridError for what `serve` would refuse, or could not read."""
    table = publisher.config.hybrid_tables[name]
    inventories = await publisher.replicas.survey([name])
    for url, inventory in inventories.items():
        if name in inventory and not definition_in(inventory, name):
            raise foreign(name, inventory[name], url)
    published, clickhouse = await publisher.read(name), publisher.clickhouse
    found = CheckResult(draft := outline(name, table, None, ()))
    found.warnings += [
        f"{url} does not answer." for url in publisher.replicas.urls if url not in inventories
    ]
    with publisher.naming_grants(name):
        await check_publishing_rights(clickhouse, publisher.config, name)
        if not await clickhouse.value(f"EXISTS DATABASE {identifier(name.database)}"):
            raise TableError(name, f"the database {name.database} does not exist.")
        for segment in draft.segments:
            found.sources[segment.name] = await _open(publisher, draft, segment, published)
        first = found.sources[draft.segments[0].name]
        expressions = Expressions(clickhouse, first.sql)
        draft = draft.but(columns=first.columns)
        draft = draft.but(derived=await expressions.find_derived(draft))
        found.definition = draft = await expressions.type_watermarks(draft, table.watermarks)
        await expressions.check_guards(draft)
        for segment in draft.segments:
            if (source := found.sources[segment.name]).columns:
                await check_casts(clickhouse, draft, segment, source)
        await _check_derived(clickhouse, draft, first)
    if lack := await check_router_rights(clickhouse):
        found.warnings.append(lack)
    return found


async def preview(publisher: Publisher, name: TableName) -> Definition:
    """What is published, or else the file's entry, whose typed views do not exist yet."""
    if published := await publisher.read(name):
        return published
    found = await check_table(publisher, name)
    segments = tuple(
        segment.but(direct=not index, engine=source.engine, distributed=source.distributed)
        for index, (segment, source) in enumerate(
            zip(found.definition.segments, found.sources.values(), strict=True)
        )
    )
    return found.definition.but(segments=segments)


async def hold_on(
    publisher: Publisher, wish: DesiredState, published: Definition
) -> TableError | None:
    """Why the file's watermarks cannot be published at present, if they cannot."""
    wished = published
    try:
        for name, text in wish.asked_for(published).items():
            wished = wished.moved(name, text)
        if wished.layout() != published.layout():
            first = published.segments[0].table.sql
            await Expressions(publisher.clickhouse, first).check_guards(wished)
            await verify(publisher.clickhouse, published, wished)
    except TableError as error:
        return error
    return None


async def _open(
    publisher: Publisher,
    draft: Definition,
    segment: SegmentDefinition,
    published: Definition | None,
) -> SegmentSource:
    clickhouse, config = publisher.clickhouse, publisher.config
    call = functions_of(draft.name, config.hybrid_tables[draft.name]).get(segment.origin)
    try:
        if call:
            columns, comments = await describe(clickhouse, call.local.sql)
            return SegmentSource(call.local.sql, columns, comments, engine=call.local.name)
        if not segment.iceberg:
            return await inspect(clickhouse, segment.table)
        if commit := await publisher.lakes.current(segment.iceberg):
            return await inspect_commit(
                clickhouse, commit, config.catalogs[segment.iceberg.catalog]
            )
        known = published.segments if published else ()
        if not any(each.origin == segment.origin and each.held_rows for each in known):
            return SegmentSource()
        problem = f"{segment.label} held rows, and is gone"
    except (ClickHouseError, IcebergError) as error:
        if is_denied(error):
            raise
        problem = call.scrub(brief(error)) if call else brief(error)
        if isinstance(error, ClickHouseError) and error.code in GONE and not call:
            problem = f"{segment.table} does not exist"
    keys = "segments", draft.segments.index(segment), "iceberg" if segment.iceberg else "source"
    raise TableError(draft.name, f"segment {segment.name} cannot be read: {problem}.", *keys)


async def _check_derived(clickhouse: ClickHouse, draft: Definition, first: SegmentSource) -> None:
    """The planner prunes on the file's word, so a wrong one would hide rows."""
    for name, expression in draft.declared.items():
        differs = f"NOT ifNull({identifier(name)} = ({expression}), isNull({identifier(name)}))"
        if count := await clickhouse.value(
            f"SELECT count() FROM {first.sql} WHERE {differs}", EXACT
        ):
            problem = f"{name} differs from {expression} in {count:,} rows of the first segment."
            raise TableError(draft.name, problem, "derived", name)
