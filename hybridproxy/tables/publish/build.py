"""Bring one hybrid table's objects on every replica in line with a definition.

First come the row policies, and then the objects of the next generation, beside those in use.
Nothing reads them until the switch, which replaces the hybrid view.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.clickhouse.table_functions import TableFunction
from hybridproxy.iceberg.commits import Commits
from hybridproxy.ledger.state import Ledger
from hybridproxy.model import Column, digest
from hybridproxy.sql.casts import UncastableError
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.column_history import history_of
from hybridproxy.tables.ddl import lake, views
from hybridproxy.tables.ddl.marks import Mark
from hybridproxy.tables.ddl.objects import ReplicaObjects, check_names, choose_senders
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.derived.current import current_tables
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.fence.publish import Fences
from hybridproxy.tables.publish import collector
from hybridproxy.tables.publish.generation import (
    Generation,
    fit_of,
    generation_on,
    name_of,
    plain_view,
)
from hybridproxy.tables.publish.takeover import refuse_lost_policies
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
        choose_senders(self.replicas)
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
        segments = [
            await lake.with_served_ranges(self.clickhouse, draft, each, self.source(each))
            for each in segments
        ]
        draft = draft.but(segments=tuple(self._with_facts(draft, each) for each in segments))
        if ledgers := self.ledgers(draft):
            statements = (each.model_copy(update={"ranges": ()}) for each in ledgers[0].statements)
            draft = draft.but(statements=tuple(statements))
        return await self._fences.resolve(draft, self.replicas)

    async def prepare(self, definition: Definition) -> Definition:
        """Create the objects that it needs and that are missing, and give it their names."""
        for replica in self.replicas:
            await refuse_lost_policies(replica, definition)
        for segment in definition.segments:
            definition = definition.with_segment(self._with_objects(definition, segment))
        for replica in self.replicas:
            await self._fences.put(replica, definition)
            for segment in definition.segments:
                if not segment.direct:
                    await self._put_generation(replica, definition, segment)
            await self._fences.after_views(replica, definition)
        return definition

    def ledgers(self, definition: Definition) -> list[Ledger]:
        commits = (self.source(segment).commit for segment in definition.segments)
        return [commit.ledger for commit in commits if commit]

    async def switch(self, definition: Definition) -> None:
        """Publish it. A replica that cannot be reached is left behind, if another has it."""
        for replica in self.replicas:
            try:
                await self._switch_on(replica, definition)
            except UnreachableError as error:
                if all(other.published != definition for other in self.replicas):
                    raise
                self.problems[replica.clickhouse.url] = str(error)

    async def _switch_on(self, replica: ReplicaObjects, definition: Definition) -> None:
        if replica.published != definition or definition.view not in replica.inventory:
            condition = self._fences.of_hybrid_view(replica, definition)
            await replica.switch(definition, views.hybrid_view(definition, condition))
            if definition.definer:
                await self._fences.after_views(replica, definition)
        if not definition.in_place and replica.holds_definition(definition.name.all_rows):
            await replica.drop(definition.name.all_rows)
        for name in collector.unsafe(definition, replica.inventory.values()):
            await replica.drop(name)
        for segment in definition.segments:
            view = plain_view(definition, segment)
            if view and not replica.is_foreign(view.mark.name):
                await replica.put("VIEW", view.mark, view.body)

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
                    choose_senders(self.replicas)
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
            mark = Mark(
                name=segment.table,
                owner=draft.name,
                identity=draft.identity(segment),
                columns=digest(listed),
            )
            await replica.put("TABLE", mark, body)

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

    def _with_objects(
        self, definition: Definition, segment: SegmentDefinition
    ) -> SegmentDefinition:
        """With the names of its derived tables and of its generation."""
        source = self.source(segment)
        if segment.direct:
            return segment.but(generation="")
        if segment.iceberg:
            derived = current_tables(definition, segment, source.commit, self.replicas)
            segment = lake.with_late_rows(definition, segment.but(derived_tables=derived), source)
            segment = self._fences.with_late_rows(segment)
        if any(self._outlasts_outage(replica, definition, segment) for replica in self.replicas):
            return segment
        location = source.commit.snapshot.metadata_location if source.commit else ""
        unnamed = segment.but(generation="", metadata_location=location)
        texts = (self._generation(replica, definition, unnamed) for replica in self.replicas)
        try:
            return unnamed.but(generation=name_of(texts))
        except UncastableError:  # check_casts names the column
            return unnamed

    def _outlasts_outage(
        self, replica: ReplicaObjects, definition: Definition, segment: SegmentDefinition
    ) -> bool:
        """Whether the source cannot be asked at present, and the replica's views are still good."""
        source, mark = self._sources[replica, segment.name], replica.mark(segment.relation)
        if not source.problem or source.absent or not mark:
            return False
        if (mark.columns, mark.access) != (digest(definition.columns), segment.access):
            return False
        # A replica that has fallen behind may read a commit that is too old for the predicates.
        seen = replica.published
        return not segment.iceberg or bool(seen and seen.predicates() == definition.predicates())

    def _generation(
        self, replica: ReplicaObjects, definition: Definition, segment: SegmentDefinition
    ) -> Generation:
        source = self._sources[replica, segment.name]
        return generation_on(replica, definition, segment, source, self._fences)

    async def _put_generation(
        self, replica: ReplicaObjects, definition: Definition, segment: SegmentDefinition
    ) -> None:
        if self._outlasts_outage(replica, definition, segment):
            return
        source = self._sources[replica, segment.name]
        tried = {(mark.identity, mark.fit) for mark in replica.marks()}
        casts = definition.identity(segment), fit_of(definition, segment, source)
        if source.columns and casts not in tried:
            await check_casts(replica.clickhouse, definition, segment, source)
        generation = self._generation(replica, definition, segment)
        if generation.reader and source.commit and segment.iceberg:
            engine = source.commit.engine(self._commits.config.catalogs[segment.iceberg.catalog])
            # New credentials change nothing of what it reads, so it keeps its name.
            anew = self._renew and engine.startswith("IcebergS3")
            await replica.put("TABLE", generation.reader, f"ENGINE = {engine}", anew)
        for view in generation.views:
            await replica.put("VIEW", view.mark, view.body)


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
