"""Judge a table's entry against the live servers, changing nothing. For `check` and `status`."""

from __future__ import annotations

from dataclasses import dataclass, field

from hybridproxy.clickhouse.capabilities import capabilities_of
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.model import TableName
from hybridproxy.sql.quote import identifier
from hybridproxy.tables.ddl.draft import functions_of, outline
from hybridproxy.tables.ddl.lake import check_claim, with_fields
from hybridproxy.tables.ddl.objects import check_names
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.publish.desired import DesiredState
from hybridproxy.tables.sources import SegmentSource, open_source
from hybridproxy.tables.validate.check_casts import check_casts
from hybridproxy.tables.validate.expressions import Expressions
from hybridproxy.tables.validate.grants import (
    check_publishing_rights,
    check_router_rights,
    naming_grants,
)
from hybridproxy.tables.validate.verify import verify


@dataclass
class CheckResult:
    definition: Definition  # as the file would have it
    sources: dict[str, SegmentSource] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


async def check_table(deployment: Deployment, name: TableName) -> CheckResult:
    """Raises HybridError for what `serve` would refuse, or could not read."""
    table = deployment.config.hybrid_tables[name]
    inventories = await deployment.survey(name)
    published, clickhouse = await deployment.read(name), deployment.clickhouse
    await capabilities_of(clickhouse)
    found = CheckResult(draft := outline(name, table, published, ()))
    for url, inventory in inventories.items():
        check_names(inventory, draft, url)
    urls = deployment.replicas_of(name).urls
    found.warnings += [f"{url} does not answer." for url in urls if url not in inventories]
    with naming_grants(deployment.config, name):
        await check_publishing_rights(clickhouse, deployment.config, name)
        if not await clickhouse.value(f"EXISTS DATABASE {identifier(name.database)}"):
            raise TableError(name, f"the database {name.database} does not exist.")
        for segment in draft.segments:
            found.sources[segment.name] = await _open(deployment, draft, segment)
        first = found.sources[draft.segments[0].name]
        expressions = Expressions(clickhouse, first.sql)
        draft = draft.but(columns=first.columns, ephemeral=first.ephemeral, watermarks={})
        draft = draft.but(derived=await expressions.find_derived(draft))
        found.definition = draft = await expressions.type_watermarks(draft, table.watermarks)
        await expressions.check_predicates(draft)
        segments: list[SegmentDefinition] = []
        for segment in draft.segments:
            source = found.sources[segment.name]
            if source.commit:
                in_file, earlier = deployment.config.hybrid_tables, published and published.columns
                await check_claim(clickhouse, draft, segment, source.commit, in_file)
                segment, source = await with_fields(
                    clickhouse, draft, segment, source, earlier or ()
                )
                found.sources[segment.name] = _readable(draft, draft.segment(segment.name), source)
            if source.columns:
                await check_casts(clickhouse, draft, draft.segment(segment.name), source)
            segments.append(segment.but(direct=not segments, **source.facts))
        found.definition = draft.but(segments=tuple(segments))
        await _check_derived(clickhouse, draft, first)
    if lack := await check_router_rights(clickhouse):
        found.warnings.append(lack)
    return found


async def preview(deployment: Deployment, name: TableName) -> Definition:
    """What is published, or else the file's entry, whose typed views do not exist yet."""
    found = await check_table(deployment, name)
    return as_published(found.definition, await deployment.read(name))


def as_published(checked: Definition, published: Definition | None) -> Definition:
    """The published segments and watermarks, with the columns that the table has now."""
    if not published or [s.origin for s in published.segments] != [
        s.origin for s in checked.segments
    ]:
        return published or checked
    pairs = zip(published.segments, checked.segments, strict=True)
    segments = tuple(old.but(fields=new.fields, missing="") for old, new in pairs)
    return published.but(columns=checked.columns, segments=segments)


async def hold_on(
    deployment: Deployment, desired: DesiredState, published: Definition
) -> TableError | None:
    """Why the file's watermarks cannot be published at present, if they cannot."""
    target = published
    try:
        for name, text in desired.asked_for(published).items():
            target = target.moved(name, text)
        if target.layout() != published.layout():
            first = published.segments[0].table.sql
            await Expressions(deployment.clickhouse, first).check_predicates(target)
            await verify(deployment.clickhouse, published, target)
    except TableError as error:
        return error
    return None


async def _open(
    deployment: Deployment, draft: Definition, segment: SegmentDefinition
) -> SegmentSource:
    entry = deployment.config.hybrid_tables[draft.name]
    call = functions_of(draft.name, entry).get(segment.origin)
    source = await open_source(deployment.clickhouse, deployment.commits, segment, call)
    return _readable(draft, segment, source)


def _readable(
    draft: Definition, segment: SegmentDefinition, source: SegmentSource
) -> SegmentSource:
    if source.problem:
        keys = "segments", draft.segments.index(segment), "iceberg" if segment.iceberg else "source"
        raise TableError(
            draft.name, f"segment {segment.name} cannot be read: {source.problem}.", *keys
        )
    return source


async def _check_derived(clickhouse: ClickHouse, draft: Definition, first: SegmentSource) -> None:
    """The planner prunes on the file's word, so a wrong one would hide rows."""
    for name, expression in draft.declared.items():
        differs = f"NOT ifNull({identifier(name)} = ({expression}), isNull({identifier(name)}))"
        if count := await clickhouse.value(
            f"SELECT count() FROM {first.sql} WHERE {differs}", EXACT
        ):
            problem = f"{name} differs from {expression} in {count:,} rows of the first segment."
            raise TableError(draft.name, problem, "derived", name)
