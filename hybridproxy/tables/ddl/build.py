"""Bring one hybrid table's objects on every replica in line with a definition.

The order keeps each reader right: source tables first, then typed views, then the hybrid view.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import GONE, ClickHouseError, UnreachableError, brief, is_denied
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.commits import Commits, IcebergError
from hybridproxy.iceberg.storage import Commit
from hybridproxy.model import digest
from hybridproxy.sql.table_functions import TableFunction
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.ddl import views
from hybridproxy.tables.ddl.objects import ReplicaObjects
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.sources import SegmentSource, describe, inspect
from hybridproxy.tables.validate.check_casts import check_casts

_SOURCE_SECONDS = 20


class Build:
    """Lives as long as the table's publishing lock is held."""

    def __init__(
        self,
        benches: Sequence[ReplicaObjects],
        lakes: Commits,
        calls: Mapping[str, TableFunction],
        renew: bool,
    ) -> None:
        """`renew` recreates the Iceberg readers, whose credentials may have changed."""
        self.benches = list(benches)
        self.problems: dict[str, str] = {}  # by segment name or replica URL; they may pass
        self._lakes, self._calls, self._renew = lakes, calls, renew
        self._sources: dict[tuple[ReplicaObjects, str], SegmentSource] = {}

    @property
    def clickhouse(self) -> ClickHouse:
        return self.benches[0].clickhouse

    def source(self, segment: SegmentDefinition) -> SegmentSource:
        return self._sources[self.benches[0], segment.name]

    async def resolve(self, draft: Definition) -> Definition:
        """Open each source, and give the definition their present columns and facts."""
        for segment in draft.segments:
            await self._open_everywhere(draft, segment)
        first = draft.segments[0]
        if self.source(first).columns:
            # An ALTER reaches the replicas one by one. A column counts once all have it.
            everywhere = [self._sources[bench, first.name].columns for bench in self.benches]
            names = set.intersection(*({column.name for column in each} for each in everywhere))
            columns = tuple(column for column in everywhere[0] if column.name in names)
            draft = draft.but(columns=columns, comments=dict(self.source(first).comments))
        elif not draft.columns or not self._is_published(first):
            problem = f"segment {first.name} cannot be read: {self.source(first).problem}."
            raise TableError(draft.name, problem, "segments", 0, "source")
        return draft.but(segments=tuple(self._with_facts(draft, each) for each in draft.segments))

    async def put_segments(self, definition: Definition) -> None:
        for bench in self.benches:
            for segment in definition.segments:
                if not segment.direct:
                    await self._put_view(bench, definition, segment)

    async def put_hybrid_view(self, definition: Definition) -> None:
        body, mark = views.hybrid_view(definition), definition.model_dump_json()
        for bench in self.benches:
            if bench.published != definition:
                try:
                    await bench.replace("VIEW", definition.name, body, mark)
                except UnreachableError as error:
                    if all(other.published != definition for other in self.benches):
                        raise
                    self.problems[bench.clickhouse.url] = str(error)

    def _is_published(self, segment: SegmentDefinition) -> bool:
        published = (bench.published for bench in self.benches)
        return any(each and each.segments[0].origin == segment.origin for each in published)

    async def _open_everywhere(self, draft: Definition, segment: SegmentDefinition) -> None:
        commit, failure = None, None
        if segment.iceberg:
            try:
                commit = await self._lakes.current(segment.iceberg)
                failure = _emptiness(segment, commit)
            except IcebergError as error:
                failure = SegmentSource(problem=str(error))
        found = {
            bench: failure or await self._open(bench, draft, segment, commit)
            for bench in self.benches
        }
        self._sources |= {(bench, segment.name): source for bench, source in found.items()}
        if any(source.columns for source in found.values()):
            for bench, source in found.items():
                if source.problem:  # it is left as it was, and catches up later
                    self.benches.remove(bench)
                    url = bench.clickhouse.url
                    self.problems[url] = f"segment {segment.name} on {url}: {source.problem}"
        elif problem := self.source(segment).problem:
            self.problems[segment.name] = f"segment {segment.name} cannot be read: {problem}"

    async def _open(
        self,
        bench: ReplicaObjects,
        draft: Definition,
        segment: SegmentDefinition,
        commit: Commit | None,
    ) -> SegmentSource:
        call, identity = self._calls.get(segment.origin), draft.identity(segment)
        try:
            async with asyncio.timeout(_SOURCE_SECONDS):
                if commit and segment.iceberg:
                    engine = commit.engine(self._lakes.config.catalogs[segment.iceberg.catalog])
                    pinned = commit.snapshot.metadata_location
                    facts = {"identity": identity, "snapshot": pinned}
                    body, anew = (
                        f"ENGINE = {engine}",
                        self._renew and engine.startswith("IcebergS3"),
                    )
                    await bench.put("TABLE", segment.table, body, facts, anew)
                elif call:
                    listed = views.column_list(*await describe(bench.clickhouse, call.local.sql))
                    body = call.definition(listed, views.CLUSTER_SETTING in segment.settings)
                    facts = {"identity": identity, "columns": digest(listed)}
                    await bench.put("TABLE", segment.table, body, facts)
                return replace(await inspect(bench.clickhouse, segment.table, call), commit=commit)
        except TimeoutError:
            return SegmentSource(problem=f"{segment.label} gave no answer in {_SOURCE_SECONDS} s")
        except HybridError as error:
            if is_denied(error) or isinstance(error, TableError | UnreachableError):
                raise
            if isinstance(error, ClickHouseError) and error.code in GONE and not call:
                return SegmentSource(absent=True, problem=f"{segment.table} does not exist")
            return SegmentSource(problem=call.scrub(brief(error)) if call else brief(error))

    def _with_facts(self, draft: Definition, segment: SegmentDefinition) -> SegmentDefinition:
        source, first = self.source(segment), segment is draft.segments[0]
        if not source.columns:
            return segment.but(missing=source.problem) if source.absent else segment
        same = all(
            _reads_the_same(self._sources[bench, segment.name], draft) for bench in self.benches
        )
        return segment.but(
            direct=(same or (first and not source.lake))
            and not (segment.settings or segment.iceberg),
            distributed=source.distributed or views.CLUSTER_SETTING in segment.settings,
            engine=source.engine,
            sampling_key=source.sampling_key,
            sorting_key=source.sorting_key,
            missing="",
            held_rows=segment.held_rows or bool(source.commit and source.commit.snapshot.files),
        )

    async def _put_view(
        self, bench: ReplicaObjects, definition: Definition, segment: SegmentDefinition
    ) -> None:
        source, mark = self._sources[bench, segment.name], bench.mark(segment.view)
        columns = digest(definition.columns)
        # An outage changes nothing, unless this replica's reader may be too old for the guards.
        if source.problem and not source.absent and mark.get("columns") == columns:
            seen = bench.published
            if not segment.iceberg or (seen and seen.guards() == definition.guards()):
                return
        fit = digest(columns, source.columns, segment.where)
        if source.columns and mark.get("fit") != fit:
            await check_casts(bench.clickhouse, definition, segment, source)
        body = views.segment_view(definition, segment, source)
        facts = {"identity": definition.identity(segment), "reads": bool(source.columns)}
        digests = {"columns": columns, "fit": fit, "text": digest(body)}
        await bench.put("VIEW", segment.view, body, {**facts, **digests})


def _emptiness(segment: SegmentDefinition, commit: Commit | None) -> SegmentSource | None:
    """An Iceberg table that is not there yet is empty. One that had rows must not pass for that."""
    if segment.held_rows and not (commit and commit.has_snapshot):
        return SegmentSource(absent=True, problem=f"{segment.label} held rows, and is gone")
    return None if commit else SegmentSource()


def _reads_the_same(source: SegmentSource, draft: Definition) -> bool:
    if source.lake and any(parse_type(c.type).core.is_float for c in source.columns):
        return False  # the typed view keeps NaN rows from being pruned
    return len(source.columns) == len(draft.columns) and all(
        one == other
        if one.hidden or other.hidden
        else (one.name, one.type) == (other.name, other.type)
        for one, other in zip(source.columns, draft.columns, strict=True)
    )
