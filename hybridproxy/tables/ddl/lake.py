"""What an Iceberg segment is at present: whose it is, which fields it reads, and its views."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.iceberg.storage import Commit
from hybridproxy.ledger.field_map import ColumnField
from hybridproxy.ledger.state import Ledger, SourceLedger
from hybridproxy.model import Column, TableName
from hybridproxy.sql.casts import UncastableError
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.quote import among
from hybridproxy.sql.types import parse_type
from hybridproxy.statements.partitions import partition_id
from hybridproxy.tables.column_history import ColumnHistory
from hybridproxy.tables.column_identity import (
    Identified,
    follow_columns,
    identify,
    incomplete_columns,
)
from hybridproxy.tables.ddl import views
from hybridproxy.tables.ddl.appended_rows import appended_rows
from hybridproxy.tables.ddl.changed_ranges import ChangedRanges
from hybridproxy.tables.ddl.failing import failing_value, how_to_resolve
from hybridproxy.tables.ddl.late_views import LateRows
from hybridproxy.tables.definition import Definition, Dispute, SegmentDefinition, Verified
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.feeders import feeders_of, is_adjacent
from hybridproxy.tables.fence.row_filter import RowFilter
from hybridproxy.tables.handover import mirrored
from hybridproxy.tables.sources import SegmentSource


async def check_claim(
    clickhouse: ClickHouse,
    draft: Definition,
    segment: SegmentDefinition,
    commit: Commit,
    in_file: Collection[TableName],
) -> None:
    """An Iceberg table passes to another hybrid table only once the first has ceased to be."""
    owner, sources = commit.ledger.owner, commit.ledger.sources
    if owner == draft.name or not sources:
        return
    others = sources.keys() - {str(each.table) for each in draft.segments}
    others |= {str(owner), str(owner.all_rows)} if owner else set()
    others -= {str(each.table) for each in draft.segments}
    listed = among("concat(database, '.', name)", others)
    found = await clickhouse.rows(f"SELECT 1 FROM system.tables WHERE {listed} LIMIT 1", QUIET)
    if found or owner in in_file:
        problem = (
            f"{segment.label} belongs to {owner or ', '.join(sources)}. "
            "Give this table an Iceberg table of its own."
        )
        raise TableError(draft.name, problem, "segments", draft.index(segment), "iceberg")


async def identified(
    clickhouse: ClickHouse,
    draft: Definition,
    segment: SegmentDefinition,
    commit: Commit,
    earlier: Collection[Column],
) -> tuple[SegmentDefinition, Identified]:
    """`earlier` are the published columns, from which a definition without a map goes on."""
    if not segment.fields and earlier:
        segment = segment.but(fields=identify(None, earlier, commit, ColumnHistory()).fields)
    hot = draft.segments[0].table
    return segment, await follow_columns(clickhouse, hot, draft.columns, segment.fields, commit)


async def with_fields(
    clickhouse: ClickHouse,
    draft: Definition,
    segment: SegmentDefinition,
    source: SegmentSource,
    earlier: Collection[Column],
) -> tuple[SegmentDefinition, SegmentSource]:
    """The source under the table's column names. Those that cannot be followed fail when read."""
    if not (commit := source.commit):
        return segment, source
    segment, found = await identified(clickhouse, draft, segment, commit, earlier)
    fields = found.fields
    incomplete = tuple(incomplete_columns(fields, commit))
    segment = segment.but(column_conflict=found.problem, incomplete=incomplete)
    if not found.problem:
        segment = segment.but(fields=fields, verified=_verified(segment, commit))
        return segment, source.identified(fields)
    # The definition keeps its former map, so the doubt is found again until it is settled.
    message = f"{draft.name} has a conflict: {found.problem}. {how_to_resolve(draft.name)}"
    for name in found.doubted:
        column = fields.columns[name]
        fields.retired += column.ids
        kind = column.present_type
        fields.columns[name] = ColumnField(type=kind, filled=failing_value(kind, message))
    return segment, source.identified(fields)


def _verified(segment: SegmentDefinition, commit: Commit) -> Verified | None:
    """Only a table that movers write is held to it. Another writer may roll its own back."""
    ledger, known = commit.ledger, segment.verified
    counts = {"exports": ledger.exports, "accepted": ledger.accepted, "erasures": ledger.erasures}
    if not ledger.sources or not commit.has_snapshot:
        return None
    if known and known == known.but(**counts):
        return known
    return Verified.model_validate(
        {
            "uuid": commit.uuid,
            "snapshot": ledger.snapshot or commit.ancestry.snapshots[0],
            "metadata_location": commit.snapshot.metadata_location,
            **counts,
        }
    )


async def with_served_ranges(
    clickhouse: ClickHouse, draft: Definition, segment: SegmentDefinition, source: SegmentSource
) -> SegmentDefinition:
    """The hot table is asked after the commit was read, so it has any row that this has gained."""
    hot = draft.segments[0]
    ledger = source.commit and source.commit.ledger.sources.get(str(hot.table))
    if not draft.kept_from or not ledger:
        return segment.but(served_ranges=())
    ranges = ChangedRanges(draft, segment, hot, ledger)
    served = draft.as_served.predicates()[segment.name]
    select = f"SELECT DISTINCT toString({ranges.hot_range}) FROM {hot.table.sql} WHERE {served}"
    names = {name for [name] in await clickhouse.rows(select, {**EXACT, **QUIET})}
    names.update(ledger.in_transit)
    return segment.but(served_ranges=tuple(sorted(names & ledger.ranges.keys())))


def _late_rows(draft: Definition, segment: SegmentDefinition, source: SegmentSource) -> LateRows:
    commit, lake = source.commit, ""
    if commit and source.columns:
        with contextlib.suppress(UncastableError):  # check_casts names the column
            lake = f"({views.typed_select(draft, source, standalone=True)})"
    whole = commit.ledger if commit else Ledger()
    paths = {file.path for file in commit.snapshot.files} if commit else set()
    # A deletion that was left to the operator is a conflict like any other.
    deleting = any(each.stage != "copies" and not each.by_hand for each in whole.deletions)
    deleting |= bool(whole.pending)
    reached = {name for statement in whole.pending for name in statement.ranges}
    feeders, hidden = [], ""
    for feeder in feeders_of(draft, segment):
        blank = SourceLedger(partition_key=partition_id(feeder.partition_key))
        ledger = whole.sources.get(str(feeder.table), blank)
        if draft.exports_ahead:
            served = {n: each for n, each in ledger.ranges.items() if n in segment.served_ranges}
            ledger = ledger.model_copy(update={"ranges": served})
        if not draft.merging.mode:
            ledger = _without_lost_files(ledger, paths)
        predicate = ""
        if paths and not is_adjacent(feeder, segment):
            # What the lake has gained since the records is another feeder's, and no copy of its.
            predicate = ledger.predicate or "0"
        ranges = ChangedRanges(draft, segment, feeder, ledger, deleting, predicate)
        if lake and ranges.is_current and reached & ledger.ranges.keys():
            ranges, hidden = _served_by_hot_rows(ranges, reached)
            lake = f"(SELECT * FROM {lake} WHERE NOT {hidden})"
        feeders.append(ranges)
    return LateRows(draft, feeders, lake, paths, hides_mirrors=bool(hidden))


def _served_by_hot_rows(ranges: ChangedRanges, names: set[str]) -> tuple[ChangedRanges, str]:
    """As if those ranges' hot rows had not been exported, and what is true of their copies.

    A statement reaches the two sides at different times, and the copies are compared afterwards.
    """
    records = ranges.ledger.ranges
    reached = {name: record for name, record in records.items() if name in names}
    others = {name: record for name, record in records.items() if name not in names}
    ledger = ranges.ledger.model_copy(update={"ranges": others})
    return replace(ranges, ledger=ledger), mirrored(reached, ranges.lake_range)


def _without_lost_files(ledger: SourceLedger, paths: set[str]) -> SourceLedger:
    """Another engine's compaction loses the carried files, but not their rows."""
    records = {
        name: record.model_copy(update={"already_cold": "", "files": []})
        for name, record in ledger.ranges.items()
        if not paths.issuperset(record.files)
    }
    return ledger.model_copy(update={"ranges": ledger.ranges | records})


def _shows_late_rows(draft: Definition, source: SegmentSource) -> bool:
    """Whether the hot rows under the lake's predicate are served beside the lake's.

    They are wherever we move the rows. Where others fill the lake, such rows are as a rule the
    originals of its rows, so the file has to ask.
    """
    commit = source.commit
    is_ours = not commit or not commit.snapshot.files or bool(commit.ledger.sources)
    return is_ours or draft.asks_for_late_rows


def _dispute(draft: Definition, source: SegmentSource) -> Dispute:
    """The times at which a lake that went back differs from its verified state."""
    message = f"{draft.name} has a conflict: {source.problem}. {how_to_resolve(draft.name)}"
    for watermark in draft.watermarks.values():
        subject, kind = watermark.subject, parse_type(watermark.type)
        spans = [file.spans.get(unquote(subject)) for file in source.disputed_files]
        bounds = [bound for span in spans if span for bound in span]
        if not bounds or not all(spans):
            continue
        pattern = "%Y-%m-%d" if kind.is_date else "%Y-%m-%dT%H:%M:%SZ"
        with contextlib.suppress(ValueError):
            first, last = (
                watermark.at(datetime.fromtimestamp(seconds, UTC).strftime(pattern)).literal
                for seconds in (min(bounds) // 10**6, -(-max(bounds) // 10**6))
            )
            return Dispute(where=f"{subject} >= {first} AND {subject} <= {last}", message=message)
    return Dispute(where="1", message=message)


def with_late_rows(
    draft: Definition, segment: SegmentDefinition, source: SegmentSource
) -> SegmentDefinition:
    """With what the ledger calls for: a late view, a view that merges, or a dispute."""
    if source.went_back:
        dispute = _dispute(draft, source)
        return segment.but(dispute=dispute, missing=dispute.message if source.is_unlisted else "")
    if source.problem:
        return segment
    late = _late_rows(draft, segment, source)
    is_shown = bool(late.shown) and _shows_late_rows(draft, source)
    unmerged = bool(late.unmerged_files) or late.hides_mirrors
    return segment.but(
        dispute=None,
        has_late_rows=late.are_waiting if is_shown else "",
        appended=appended_rows(late.shown) if is_shown and not unmerged else None,
        unmerged=unmerged,
    )


def lake_views(
    definition: Definition,
    segment: SegmentDefinition,
    source: SegmentSource,
    fence: RowFilter,
) -> dict[TableName, str]:
    """What follows each name in CREATE VIEW."""
    if segment.has_reader:
        source = replace(source, sql=segment.reader.sql)
    late, merging = _late_rows(definition, segment, source), definition.merging

    def view(select: str) -> str:
        return views.lake_view(definition, segment, select, fence)

    if not source.columns:
        bodies = {segment.relation: views.segment_view(definition, segment, source)}
    elif segment.unmerged:
        bodies = {segment.relation: view(views.finished(definition, late.lake_alone()))}
    else:
        bodies = {segment.relation: view(views.typed_select(definition, source))}
    if name := segment.late_view:
        if source.problem:
            return {**bodies, name: bodies[segment.relation]}
        select = late.merged(with_hot=True) if merging.mode else late.beside_the_lake()
        bodies[name] = view(views.finished(definition, select))
    return bodies
