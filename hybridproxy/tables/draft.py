"""Turn a table's entry in the file into a definition that could be published."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

from hybridproxy.clickhouse import ClickHouse, ClickHouseError
from hybridproxy.config.fragments import parse_table_name, tokens_of
from hybridproxy.config.tables import SegmentConfig, TableConfig
from hybridproxy.model import TableName
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.tables.coverage import check_coverage
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.faults import TableError, brief
from hybridproxy.tables.functions import Call, fingerprint
from hybridproxy.tables.grants import is_denied
from hybridproxy.tables.objects import QUIET, Workbench
from hybridproxy.tables.predicates import pin_times, subjects
from hybridproxy.tables.sources import describe
from hybridproxy.tables.types import Type, parse_type
from hybridproxy.tables.views import CLUSTER_SETTING
from hybridproxy.tables.watermarks import Watermark


def functions_of(name: TableName, table: TableConfig) -> dict[str, Call]:
    """The table functions by origin. Only the file has their text."""
    calls = (_call(name, segment) for segment in table.segments)
    return {fingerprint(call, name): call for call in calls if call}


def outline(
    name: TableName, table: TableConfig, old: Definition | None, benches: Sequence[Workbench]
) -> Definition:
    """The segments and the names of their objects. The rest is as in `old`."""
    segments = tuple(_segment(name, segment) for segment in table.segments)
    draft = (old or Definition(name=name, segments=segments)).but(
        segments=segments,
        declared=table.derived,
        allow_gaps=table.allow_gaps,
        definer=table.definer,
    )
    existing = {old.identity(segment): segment for segment in old.segments} if old else {}
    taken = {segment.view for segment in existing.values()}
    placed = []
    for segment in segments:
        if twin := existing.get(identity := draft.identity(segment)):
            placed.append(twin.but(name=segment.name, where=segment.where))
            continue
        view = _free_name(segment.view, identity, taken, benches)
        taken.add(view)
        kept = segment.function or segment.iceberg
        placed.append(segment.but(view=view, table=_source_of(view) if kept else segment.table))
    return draft.but(segments=tuple(placed))


async def type_watermarks(
    clickhouse: ClickHouse, draft: Definition, values: Mapping[str, str]
) -> Definition:
    """Needs the draft's columns. Each watermark takes the type of what it is compared with."""
    types = {column.name: parse_type(column.type) for column in draft.columns}
    segments, compared = [], {}
    for index, segment in enumerate(draft.segments):
        try:
            segments.append(segment.but(where=pin_times(segment.where, types, draft.timezone)))
        except ValueError as error:
            raise TableError(draft.name, f"{error}.", "segments", index, "where") from None
        for name, subject in subjects(segment.where).items():
            if name not in compared:
                kind = await _type_of(clickhouse, draft, subject, "segments", index, "where")
                compared[name] = kind, subject
    watermarks = {}
    for name, text in values.items():
        compared_type, subject = compared.get(name, (None, ""))
        try:
            watermarks[name] = Watermark.of(text, compared_type, draft.timezone, subject)
        except ValueError as error:
            raise TableError(draft.name, f"{name}: {error}.", "watermarks", name) from None
    return draft.but(segments=tuple(segments), watermarks=watermarks)


async def check_guards(clickhouse: ClickHouse, draft: Definition) -> None:
    for index, guard in enumerate(draft.guards().values()):
        await _type_of(clickhouse, draft, f"if({guard}, 1, 0)", "segments", index, "where")
    try:
        await check_coverage(clickhouse, draft)
    except ClickHouseError as error:
        if is_denied(error):
            raise
        raise TableError(draft.name, f"a predicate fails: {brief(error)}.", "segments") from None


async def find_derived(clickhouse: ClickHouse, draft: Definition) -> dict[str, str]:
    """The declared ones, and each computed column that is sure to equal its expression."""
    columns = {column.name: column for column in draft.columns}
    for name, expression in draft.declared.items():
        if name not in columns:
            raise TableError(draft.name, f"there is no column {name}.", "derived", name)
        equality = f"{identifier(name)} = ({expression})"
        await _type_of(clickhouse, draft, equality, "derived", name)
    found = {}
    for column in draft.columns:
        expression = column.default_expression
        if column.hidden and await _is_deterministic(clickhouse, expression):
            try:
                kind = await _type_of(clickhouse, draft, expression)
            except TableError:
                continue  # it reads an EPHEMERAL column
            if kind.core == parse_type(column.type).core:
                found[column.name] = expression
    return found | draft.declared


async def _is_deterministic(clickhouse: ClickHouse, expression: str) -> bool:
    pairs = itertools.pairwise(tokens_of(expression))
    called = {one.text for one, other in pairs if one.kind == "word" and other.key == "("}
    called -= {"AND", "OR", "NOT", "IN"}
    listed = ", ".join(map(literal, ["", *called]))
    query = f"SELECT count() FROM system.functions WHERE name IN ({listed}) AND deterministic"
    try:
        return bool(await clickhouse.value(query, QUIET) == len(called))
    except ClickHouseError:
        return False  # older servers do not tell


async def _type_of(
    clickhouse: ClickHouse, draft: Definition, expression: str, *keys: str | int
) -> Type:
    query = f"(SELECT {expression} FROM {draft.segments[0].table.sql})"
    try:
        columns, _ = await describe(clickhouse, query)
    except ClickHouseError as error:
        if is_denied(error):
            raise
        raise TableError(draft.name, f"ClickHouse refuses it: {brief(error)}.", *keys) from None
    return parse_type(columns[0].type)


def _call(name: TableName, segment: SegmentConfig) -> Call | None:
    if segment.source is None or parse_table_name(segment.source, name.database):
        return None
    return Call.parse(segment.source)


def _segment(name: TableName, segment: SegmentConfig) -> SegmentDefinition:
    view = TableName(name.database, f"{name.name}__{segment.name}")
    table, settings = parse_table_name(segment.source or "", name.database), segment.settings
    if call := _call(name, segment):
        origin, label = fingerprint(call, name), f"{call.name}(...)"
        settings = {CLUSTER_SETTING: call.cluster, **settings} if call.cluster else settings
    elif segment.iceberg:
        origin = label = f"Iceberg {segment.iceberg.table} in {segment.iceberg.catalog}"
    else:
        origin = label = str(table)
    return SegmentDefinition(
        name=segment.name,
        where=segment.where,
        origin=origin,
        label=label,
        view=view,
        table=table or _source_of(view),
        function=call is not None,
        iceberg=segment.iceberg,
        settings=settings,
    )


def _source_of(view: TableName) -> TableName:
    return view._replace(name=f"{view.name}__source")


def _free_name(
    wanted: TableName, identity: str, taken: Collection[TableName], benches: Sequence[Workbench]
) -> TableName:
    """Running queries may still read a leftover object, so it is reused only as what it was."""
    numbered = (wanted._replace(name=f"{wanted.name}_{number}") for number in itertools.count(2))
    return next(
        view
        for view in itertools.chain([wanted], numbered)
        if view not in taken
        and all(
            name not in bench.inventory or bench.mark(name).get("identity") == identity
            for bench in benches
            for name in (view, _source_of(view))
        )
    )
