"""Bring one hybrid table's objects on every replica in line with a definition.

The order keeps each reader right: row policies first, then source tables, then typed views, and
then the hybrid view.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.clickhouse.table_functions import TableFunction
from hybridproxy.iceberg.commits import Commits
from hybridproxy.iceberg.storage import Commit
from hybridproxy.ledger.state import Ledger
from hybridproxy.model import Column, TableName, digest
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.column_history import history_of
from hybridproxy.tables.ddl import lake, views
from hybridproxy.tables.ddl.objects import ReplicaObjects, check_names
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.fence.publish import Fences
from hybridproxy.tables.source_columns import former_names
from hybridproxy.tables.sources import SegmentSource, described, open_source
from hybridproxy.tables.validate.check_casts import check_casts


class Build:
    """Lives as long as the table's publishing lock is held."""

    def __init__(
        self,
        replicas: Sequence[ReplicaObjects],
        commits: Commits,
        calls: Mapping[str, TableFunction],
        renew: bool,
    ) -> None:
        """`renew` recreates the Iceberg readers, whose credentials may have changed."""
        self.replicas = list(replicas)
        self.problems: dict[str, str] = {}  # by segment name or replica URL; they may pass
        self._commits, self._calls, self._renew = commits, calls, renew
        self._sources: dict[tuple[ReplicaObjects, str], SegmentSource] = {}
        self._fences = Fences()

    @property
    def clickhouse(self) -> ClickHouse:
        return self.replicas[0].clickhouse

    def source(self, segment: SegmentDefinition) -> SegmentSource:
        return self._sources[self.replicas[0], segment.name]

    async def resolve(self, draft: Definition) -> Definition:
        """Open each source, and give the definition their present columns and facts."""
        for replica in self.replicas:
            check_names(replica.inventory, draft, replica.clickhouse.url)
        for segment in draft.segments:
            await self._open_everywhere(draft, segment)
        first, earlier = draft.segments[0], draft.columns
        if self.source(first).columns:
            # An ALTER reaches the replicas one by one. A column counts once all have it.
            everywhere = [self._sources[replica, first.name].columns for replica in self.replicas]
            names = set.intersection(*({column.name for column in each} for each in everywhere))
            columns = tuple(column for column in everywhere[0] if column.name in names)
            draft = draft.but(
                columns=columns,
                ephemeral=self.source(first).ephemeral,
                comments=dict(self.source(first).comments),
                skip_indexes=self.source(first).skip_indexes,
            )
        elif not draft.columns or not self._is_published(first):
            problem = f"segment {first.name} cannot be read: {self.source(first).problem}."
            raise TableError(draft.name, problem, "segments", 0, "source")
        segments = [await self._with_fields(draft, each, earlier) for each in draft.segments]
        draft = draft.but(segments=tuple(self._with_facts(draft, each) for each in segments))
        return await self._fences.resolve(draft, self.replicas)

    async def put_segments(self, definition: Definition) -> Definition:
        """Gives the definition with the names of the objects that it now has."""

        def named(segment: SegmentDefinition) -> SegmentDefinition:
            source = self.source(segment)
            segment = lake.with_rollups(definition, segment, source, self.replicas)
            return self._fences.with_late_rows(lake.with_generation(definition, segment, source))

        segments = tuple(named(each) if each.iceberg else each for each in definition.segments)
        definition = definition.but(segments=segments)
        for replica in self.replicas:
            await self._fences.put(replica, definition)
            for segment in segments:
                if not segment.direct:
                    await self._put_views(replica, definition, segment)
            await self._fences.after_views(replica, definition)
        return definition

    def ledgers(self, definition: Definition) -> list[Ledger]:
        commits = (self.source(segment).commit for segment in definition.segments)
        return [commit.ledger for commit in commits if commit]

    async def put_hybrid_view(self, definition: Definition) -> None:
        mark = definition.model_dump_json()
        for replica in self.replicas:
            body = views.hybrid_view(definition, self._fences.of_hybrid_view(replica, definition))
            try:
                if replica.published != definition or definition.view not in replica.inventory:
                    await replica.replace("VIEW", definition.view, body, mark)
                    if definition.definer:
                        await self._fences.after_views(replica, definition)
                if not definition.in_place and replica.holds_definition(definition.name.all_rows):
                    await replica.drop(definition.name.all_rows)
            except UnreachableError as error:
                if all(other.published != definition for other in self.replicas):
                    raise
                self.problems[replica.clickhouse.url] = str(error)

    def is_displaced(self, definition: Definition) -> bool:
        """Whether somebody's table has taken the hybrid view's name."""
        return any(
            definition.view in replica.inventory and not replica.holds_definition(definition.view)
            for replica in self.replicas
        )

    def _is_published(self, segment: SegmentDefinition) -> bool:
        published = (replica.published for replica in self.replicas)
        return any(each and each.segments[0].origin == segment.origin for each in published)

    async def _open_everywhere(self, draft: Definition, segment: SegmentDefinition) -> None:
        call, found = self._calls.get(segment.origin), {}
        for replica in self.replicas:
            attach = functools.partial(self._attach, replica, draft, segment)
            found[replica] = await open_source(
                replica.clickhouse, self._commits, segment, call, attach
            )
        self._sources |= {(replica, segment.name): source for replica, source in found.items()}
        if any(source.columns for source in found.values()):
            for replica, source in found.items():
                if source.problem:  # it is left as it was, and catches up later
                    self.replicas.remove(replica)
                    url = replica.clickhouse.url
                    self.problems[url] = f"segment {segment.name} on {url}: {source.problem}"
        elif problem := self.source(segment).problem:
            self.problems[segment.name] = f"segment {segment.name} cannot be read: {problem}"

    async def _attach(
        self, replica: ReplicaObjects, draft: Definition, segment: SegmentDefinition
    ) -> None:
        if call := self._calls.get(segment.origin):
            source = await described(replica.clickhouse, call.local.sql)
            listed = views.column_list(source.columns + source.ephemeral, source.comments)
            body = call.definition(listed, views.CLUSTER_SETTING in segment.settings)
            facts = {"identity": draft.identity(segment), "columns": digest(listed)}
            await replica.put("TABLE", segment.table, body, facts)

    async def _with_fields(
        self, draft: Definition, segment: SegmentDefinition, earlier: Collection[Column]
    ) -> SegmentDefinition:
        source = self.source(segment)
        if source.columns and not segment.iceberg:
            return await self._with_source_columns(draft, segment)
        if not source.commit:
            return segment
        in_file = self._commits.config.hybrid_tables
        await lake.check_claim(self.clickhouse, draft, segment, source.commit, in_file)
        segment, source = await lake.with_fields(self.clickhouse, draft, segment, source, earlier)
        self._sources |= {(replica, segment.name): source for replica in self.replicas}
        if source.problem:
            self.problems[segment.name] = f"segment {segment.name} is held: {source.problem}"
        return segment

    async def _with_source_columns(
        self, draft: Definition, segment: SegmentDefinition
    ) -> SegmentDefinition:
        """Follow the columns that were renamed, dropped or cleared in the hot table alone."""
        if segment.name == draft.segments[0].name:
            return segment
        hot = await history_of(self.clickhouse, draft.segments[0].table)
        own = await history_of(self.clickhouse, segment.table)
        stored = [column.name for column in self.source(segment).columns]
        drops = segment.drops.after(hot, own, stored, segment.former_names)
        kept = [name for name in stored if not drops.hides(name)]
        wanted = [column.name for column in draft.columns]
        names = former_names(hot, wanted, kept, segment.former_names)
        for replica in self.replicas:
            found = self._sources[replica, segment.name]
            columns = tuple(each for each in found.columns if not drops.hides(each.name))
            self._sources[replica, segment.name] = replace(found, columns=columns).renamed(names)
        return segment.but(former_names=names, drops=drops)

    def _with_facts(self, draft: Definition, segment: SegmentDefinition) -> SegmentDefinition:
        source, first = self.source(segment), segment.name == draft.segments[0].name
        if not source.columns:
            return segment.but(missing=source.problem, stored={}) if source.absent else segment
        same = all(
            _reads_the_same(self._sources[replica, segment.name], draft)
            for replica in self.replicas
        )
        direct = (same or (first and not source.lake)) and not (segment.settings or segment.iceberg)
        shared_out = views.CLUSTER_SETTING in segment.settings
        return segment.but(
            **source.facts | {"distributed": source.distributed or shared_out},
            direct=direct,
            stored={} if direct or segment.settings else views.cast_alone(draft, source),
            missing="",
            held_rows=segment.held_rows or bool(source.commit and source.commit.snapshot.files),
        )

    async def _put_views(
        self, replica: ReplicaObjects, definition: Definition, segment: SegmentDefinition
    ) -> None:
        source, mark = self._sources[replica, segment.name], replica.mark(segment.relation)
        columns = digest(definition.columns)
        facts = {"identity": definition.identity(segment), "reads": bool(source.columns)}
        if segment.access:
            facts["access"] = segment.access
        # An outage changes nothing, unless this replica's reader may be too old for the predicates.
        unchanged = (mark.get("columns"), mark.get("access")) == (columns, facts.get("access"))
        if source.problem and not source.absent and unchanged:
            seen = replica.published
            if not segment.iceberg or (seen and seen.predicates() == definition.predicates()):
                return
        fit = digest(columns, source.columns, segment.where)
        if source.columns and mark.get("fit") != fit:
            await check_casts(replica.clickhouse, definition, segment, source)
        facts |= {"columns": columns, "fit": fit}
        if segment.iceberg:
            fence = self._fences.of_lake_views(replica, segment)
            bodies = lake.lake_views(definition, segment, source, segment.reader, fence)
            stand_ins = self._fences.late_views(definition, segment)
            bodies |= stand_ins
            if interim := _interim_reader(replica, segment, source.commit, bodies):
                await self._fences.put_on_reader(replica, definition, interim)
                await self._pin(replica, definition, segment, source.commit, interim)
                through = lake.lake_views(definition, segment, source, interim, fence) | stand_ins
                await _put_bodies(replica, through, {**facts, "through": interim.name})
            facts |= await self._pin(replica, definition, segment, source.commit, segment.reader)
        else:
            bodies = views.segment_views(definition, segment, source)
        await _put_bodies(replica, bodies, facts)
        if not segment.has_reader:  # nothing could keep callers from reading these unfiltered
            for name in list(filter(replica.holds_cold_rows, replica.inventory)):
                await replica.drop(name)

    async def _pin(
        self,
        replica: ReplicaObjects,
        definition: Definition,
        segment: SegmentDefinition,
        commit: Commit | None,
        reader: TableName,
    ) -> dict[str, str]:
        """Point the reader at the commit. Gives what the views must note in its place."""
        if not commit or not segment.iceberg:
            return {}
        pin = {"snapshot": commit.snapshot.metadata_location}
        if not segment.has_reader:
            return pin
        engine = commit.engine(self._commits.config.catalogs[segment.iceberg.catalog])
        facts = {"identity": definition.identity(segment), **pin}
        anew = self._renew and engine.startswith("IcebergS3")
        await replica.put("TABLE", reader, f"ENGINE = {engine}", facts, anew)
        return {}


def _interim_reader(
    replica: ReplicaObjects,
    segment: SegmentDefinition,
    commit: Commit | None,
    bodies: Mapping[TableName, str],
) -> TableName | None:
    """A view names the fields of one commit, and no statement replaces it with its reader.

    So where both change, the views read a second table while the first is replaced.
    """
    pinned = replica.mark(segment.reader).get("snapshot")
    if not commit or not segment.has_reader or pinned in (None, commit.snapshot.metadata_location):
        return None
    if all(replica.mark(name).get("text") == digest(body) for name, body in bodies.items()):
        return None
    suffix = digest(commit.snapshot.metadata_location)[:8]
    return segment.table._replace(name=f"{segment.table.name}__{suffix}")


async def _put_bodies(
    replica: ReplicaObjects, bodies: Mapping[TableName, str], facts: Mapping[str, object]
) -> None:
    for name, body in bodies.items():
        await replica.put("VIEW", name, body, {**facts, "text": digest(body)})


def _reads_the_same(source: SegmentSource, draft: Definition) -> bool:
    if source.field_names:
        return False
    if source.lake and any(parse_type(c.type).core.is_float for c in source.columns):
        return False  # the typed view keeps NaN rows from being pruned
    return len(source.columns) == len(draft.columns) and all(
        one == other
        if one.hidden or other.hidden
        else (one.name, one.type) == (other.name, other.type)
        for one, other in zip(source.columns, draft.columns, strict=True)
    )
