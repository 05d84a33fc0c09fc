"""Bring one hybrid table's objects on every replica in line with a definition.

The order keeps each reader right: source tables first, then typed views, then the hybrid view.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.iceberg.commits import Commits
from hybridproxy.iceberg.storage import Commit
from hybridproxy.model import digest
from hybridproxy.sql.table_functions import TableFunction
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.ddl import views
from hybridproxy.tables.ddl.objects import ReplicaObjects, check_names
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.errors import TableError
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
        first = draft.segments[0]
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
        return draft.but(segments=tuple(self._with_facts(draft, each) for each in draft.segments))

    async def put_segments(self, definition: Definition) -> None:
        for replica in self.replicas:
            for segment in definition.segments:
                if not segment.direct:
                    await self._put_view(replica, definition, segment)

    async def put_hybrid_view(self, definition: Definition) -> None:
        body, mark = views.hybrid_view(definition), definition.model_dump_json()
        for replica in self.replicas:
            try:
                if replica.published != definition or definition.view not in replica.inventory:
                    await replica.replace("VIEW", definition.view, body, mark)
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
        self,
        replica: ReplicaObjects,
        draft: Definition,
        segment: SegmentDefinition,
        commit: Commit | None,
    ) -> None:
        identity = draft.identity(segment)
        if commit and segment.iceberg:
            engine = commit.engine(self._commits.config.catalogs[segment.iceberg.catalog])
            facts = {"identity": identity, "snapshot": commit.snapshot.metadata_location}
            anew = self._renew and engine.startswith("IcebergS3")
            await replica.put("TABLE", segment.table, f"ENGINE = {engine}", facts, anew)
        elif call := self._calls.get(segment.origin):
            source = await described(replica.clickhouse, call.local.sql)
            listed = views.column_list(source.columns + source.ephemeral, source.comments)
            body = call.definition(listed, views.CLUSTER_SETTING in segment.settings)
            facts = {"identity": identity, "columns": digest(listed)}
            await replica.put("TABLE", segment.table, body, facts)

    def _with_facts(self, draft: Definition, segment: SegmentDefinition) -> SegmentDefinition:
        source, first = self.source(segment), segment is draft.segments[0]
        if not source.columns:
            return segment.but(missing=source.problem, stored={}) if source.absent else segment
        same = all(
            _reads_the_same(self._sources[replica, segment.name], draft)
            for replica in self.replicas
        )
        direct = (same or (first and not source.lake)) and not (segment.settings or segment.iceberg)
        return segment.but(
            direct=direct,
            local=source.local,
            stored={} if direct or segment.settings else views.cast_alone(draft, source),
            distributed=source.distributed or views.CLUSTER_SETTING in segment.settings,
            engine=source.engine,
            sampling_key=source.sampling_key,
            sorting_key=source.sorting_key,
            missing="",
            held_rows=segment.held_rows or bool(source.commit and source.commit.snapshot.files),
        )

    async def _put_view(
        self, replica: ReplicaObjects, definition: Definition, segment: SegmentDefinition
    ) -> None:
        source, mark = self._sources[replica, segment.name], replica.mark(segment.view)
        columns = digest(definition.columns)
        # An outage changes nothing, unless this replica's reader may be too old for the predicates.
        if source.problem and not source.absent and mark.get("columns") == columns:
            seen = replica.published
            if not segment.iceberg or (seen and seen.predicates() == definition.predicates()):
                return
        fit = digest(columns, source.columns, segment.where)
        if source.columns and mark.get("fit") != fit:
            await check_casts(replica.clickhouse, definition, segment, source)
        body = views.segment_view(definition, segment, source)
        facts = {"identity": definition.identity(segment), "reads": bool(source.columns)}
        digests = {"columns": columns, "fit": fit, "text": digest(body)}
        await replica.put("VIEW", segment.view, body, {**facts, **digests})


def _reads_the_same(source: SegmentSource, draft: Definition) -> bool:
    if source.lake and any(parse_type(c.type).core.is_float for c in source.columns):
        return False  # the typed view keeps NaN rows from being pruned
    return len(source.columns) == len(draft.columns) and all(
        one == other
        if one.hidden or other.hidden
        else (one.name, one.type) == (other.name, other.type)
        for one, other in zip(source.columns, draft.columns, strict=True)
    )
