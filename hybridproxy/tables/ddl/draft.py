"""Turn a table's entry in the file into a definition that could be published."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from hybridproxy.clickhouse.table_functions import TableFunction, fingerprint
from hybridproxy.config.fragments import parse_table_name
from hybridproxy.config.tables import IcebergRef, SegmentConfig, TableConfig
from hybridproxy.model import TableName
from hybridproxy.tables.ddl.objects import ReplicaObjects
from hybridproxy.tables.ddl.views import CLUSTER_SETTING
from hybridproxy.tables.definition import Definition, SegmentDefinition


def functions_of(name: TableName, table: TableConfig) -> dict[str, TableFunction]:
    """The table functions by origin. Only the file has their text."""
    calls = (_call(name, segment) for segment in table.segments)
    return {fingerprint(call, name): call for call in calls if call}


def outline(
    name: TableName, table: TableConfig, old: Definition | None, replicas: Sequence[ReplicaObjects]
) -> Definition:
    """The segments and the names of their objects. The rest is as in `old`."""
    segments = tuple(_segment(name, segment) for segment in table.segments)
    draft = (old or Definition(name=name, segments=segments)).but(
        segments=segments,
        declared=table.derived,
        allow_gaps=table.allow_gaps,
        definer=table.definer,
        asks_for_late_rows=table.late_rows == "visible",
    )
    if old and [(s.origin, s.where) for s in old.segments] != [
        (s.origin, s.where) for s in segments
    ]:
        draft = draft.but(kept_from={})
    existing = {(s.name, old.identity(s)): s for s in old.segments} if old else {}
    taken = {segment.view for segment in existing.values()} | {draft.view}
    placed = []
    for segment in segments:
        identity = draft.identity(segment)
        if twin := existing.get((segment.name, identity)):
            placed.append(twin.but(where=segment.where))
            continue
        # Under any name, an Iceberg table that has held rows must not pass for a new one.
        alike = [s for s in existing.values() if s.origin == segment.origin]
        held_rows = any(s.held_rows for s in alike)
        if alike:
            segment = segment.but(verified=alike[0].verified, fields=alike[0].fields)
        view = _free_name(segment.view, identity, taken, replicas)
        taken.add(view)
        kept = segment.function or segment.iceberg
        stored = _source_of(view) if kept else segment.table
        placed.append(segment.but(view=view, table=stored, held_rows=held_rows))
    return draft.but(segments=tuple(placed))


def with_lake(
    segment: SegmentDefinition, lake: IcebergRef, anew: bool = False
) -> SegmentDefinition:
    """For a lake that has got another name. With `anew`, nothing is known of its rows."""
    label = _label_of(lake)
    if not anew:
        return segment.but(iceberg=lake, origin=label, label=label)
    return SegmentDefinition(
        name=segment.name,
        where=segment.where,
        origin=label,
        label=label,
        view=segment.view,
        table=segment.table,
        iceberg=lake,
        settings=segment.settings,
    )


def _label_of(lake: IcebergRef) -> str:
    return f"Iceberg {lake.table} in {lake.catalog}"


def _call(name: TableName, segment: SegmentConfig) -> TableFunction | None:
    if segment.source is None or parse_table_name(segment.source, name.database):
        return None
    return TableFunction.parse(segment.source)


def _segment(name: TableName, segment: SegmentConfig) -> SegmentDefinition:
    view = TableName(name.database, f"{name.name}__{segment.name}")
    table, settings = parse_table_name(segment.source or "", name.database), segment.settings
    if call := _call(name, segment):
        origin, label = fingerprint(call, name), f"{call.name}(...)"
        settings = {CLUSTER_SETTING: call.cluster, **settings} if call.cluster else settings
    elif segment.iceberg:
        origin = label = _label_of(segment.iceberg)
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
    wanted: TableName,
    identity: str,
    taken: Collection[TableName],
    replicas: Sequence[ReplicaObjects],
) -> TableName:
    """Running queries may still read a leftover object, so it is reused only as what it was."""
    numbered = (wanted._replace(name=f"{wanted.name}_{number}") for number in itertools.count(2))
    return next(
        view
        for view in itertools.chain([wanted], numbered)
        if view not in taken
        and all(
            _is_free(replica, name, identity)
            for replica in replicas
            for name in (view, _source_of(view))
        )
    )


def _is_free(replica: ReplicaObjects, name: TableName, identity: str) -> bool:
    mark = replica.mark(name)
    return mark.identity == identity if mark else name not in replica.inventory
