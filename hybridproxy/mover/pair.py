"""A hot table and the Iceberg segment that its rows move to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.replicas import Replicas
from hybridproxy.clickhouse.replication import wait_for_replicas
from hybridproxy.clickhouse.row_changes import RowChanges
from hybridproxy.clickhouse.servers import Server, servers_of
from hybridproxy.errors import HybridError, command_line
from hybridproxy.iceberg.catalog import load_table
from hybridproxy.iceberg.commits import IcebergError
from hybridproxy.iceberg.storage import Commit
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import PartitionKeyRespelled, TablesSeen
from hybridproxy.ledger.field_map import FieldMap
from hybridproxy.ledger.lake_events import LakeClaimed, SourceStarted
from hybridproxy.ledger.ranges import Circumstances, HotRange
from hybridproxy.ledger.state import SourceLedger
from hybridproxy.mover.hot_table import HotTable, describe
from hybridproxy.mover.ranges.comparison import Comparison
from hybridproxy.tables.ddl import views
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.feeders import feeders_of
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.sources import SegmentSource, inspect_commit, went_back
from hybridproxy.tables.witness.attachments import may_be_restored


@dataclass
class TierPair:
    deployment: Deployment
    definition: Definition
    hot: SegmentDefinition
    cold: SegmentDefinition
    source: HotTable
    lake: IcebergTable | None  # None until the Iceberg table exists
    _described: dict[str, SegmentSource] = field(default_factory=dict)

    @property
    def replicas(self) -> Replicas:
        return self.deployment.replicas_of(self.definition.name)

    @property
    def clickhouse(self) -> ClickHouse:
        return self.replicas.answering

    @property
    def cold_predicate(self) -> str:
        return self.definition.predicates()[self.cold.name]

    @property
    def served_predicate(self) -> str:
        """True of the cold rows that queries read from the lake. See `Definition.kept_from`."""
        return self.definition.as_served.predicates()[self.cold.name]

    @property
    def ranges_ahead(self) -> set[str]:
        """Those in handover of which the lake serves no row yet. A move that changes this reads
        them first, so the turns in between need only count their rows."""
        if not self.definition.exports_ahead:
            return set()
        return self.ledger.ranges.keys() - set(self.cold.served_ranges)

    @property
    def fields(self) -> FieldMap | None:
        """The definition's, unless this run has committed newer ones."""
        known, committed = self.cold.fields, self.lake and self.lake.ledger.fields
        return committed if committed and (not known or committed.serial != known.serial) else known

    @property
    def ledger(self) -> SourceLedger:
        """This hot table's part of the ledger. Changes go out with the lake's next commit."""
        if not self.lake:
            return self._new_ledger()
        whole, name = self.lake.ledger, str(self.source.table)
        if name not in whole.sources:
            whole.apply(SourceStarted(name, self._new_ledger()))
        return whole.sources[name]

    def _new_ledger(self, predicate: str = "", recreated: bool = False) -> SourceLedger:
        return SourceLedger(
            partition_key=self.source.range_id,
            by_partition=self.source.by_partition,
            predicate=predicate,
            recreated=recreated,
        )

    @property
    def circumstances(self) -> Circumstances:
        source, merging, witnessed = self.source, self.source.merging, self.definition.witnessed
        is_witnessed = self.hot.name == self.definition.segments[0].name
        return Circumstances(
            cold_predicate=self.cold_predicate,
            columns=source.hashed_columns,
            key=merging.key,
            replaces=merging.replaces,
            adds=merging.adds,
            cancels=merging.cancels,
            has_patches=source.has_patches,
            has_ttl=source.has_ttl,
            may_be_restored=not is_witnessed or may_be_restored(self.definition, self.ledger),
            attached_at=witnessed.attached_at if witnessed else None,
            deleting=bool(self.lake and self.lake.ledger.deleting),
        )

    def servers(self) -> AbstractAsyncContextManager[list[Server]]:
        return servers_of(self.source.topology, self.clickhouse, self.replicas.upstream)

    async def wait_for_replicas(self, say: Callable[[str], None]) -> None:
        """Until every replica has the rows that any of them has now."""
        if self.source.has_replication_log:
            async with self.servers() as servers:
                await wait_for_replicas(self.source.local, servers, say)

    def row_changes(self, ranges: Sequence[HotRange]) -> RowChanges:
        source, upstream = self.source, self.replicas.upstream
        partitions = sorted({partition for one in ranges for partition in one.partitions})
        return RowChanges(self.clickhouse, source.topology, partitions, source.replicated, upstream)

    async def commit(self, metadata: str = "") -> Commit:
        assert self.lake and self.cold.iceberg
        location = metadata or self.lake.table.metadata_location
        return await self.deployment.commits.at(self.cold.iceberg, location)

    async def verified_commit(self) -> Commit | None:
        """The latest state that a published view has read, if its metadata file is still there."""
        reference, verified = self.cold.iceberg, self.cold.verified
        if not reference or not verified:
            return None
        pins = await self.deployment.pins(self.definition.name)
        found = []
        for location in {*pins, verified.metadata_location}:
            with contextlib.suppress(IcebergError):
                found.append(await self.deployment.commits.at(reference, location))
        good = [each for each in found if each.has_snapshot and not went_back(self.cold, each)]
        # A trim changes the ledger, and leaves the snapshot as it is.
        return max(good, key=lambda c: (c.ancestry.snapshots[0][1:], c.updated_ms), default=None)

    async def comparison(
        self, where: str = "", *, metadata: str = "", fields: FieldMap | None = None
    ) -> Comparison:
        """Of the rows that satisfy `where`, by default the cold ones, with the lake as it is now
        or as a metadata file has it."""
        where = where or self.cold_predicate
        if not self.lake or not (metadata or self.lake.table.current_snapshot()):
            return Comparison(self.clickhouse, self.source, "", where)
        location = metadata or self.lake.table.metadata_location
        if not (described := self._described.get(location)):
            assert self.cold.iceberg
            catalog = self.deployment.config.catalogs[self.cold.iceberg.catalog]
            described = await inspect_commit(self.clickhouse, await self.commit(location), catalog)
            self._described = {location: described}
        stored = described.identified(fields or self.fields)
        iceberg = f"({views.typed_select(self.definition, stored, standalone=True)})"
        others = {number: column.type for number, column in stored.other_fields.items()}
        return Comparison(self.clickhouse, self.source, iceberg, where, others)

    def claim(self, sources: Sequence[str]) -> None:
        """Note whose the lake is, and whether the hot table is still the one that it was."""
        assert self.lake
        whole, source, name = self.lake.ledger, self.source, str(self.source.table)
        whole.apply(LakeClaimed(self.definition.name, name, sources))
        ledger, known = self.ledger, {column.name for column in self.definition.columns}
        was_keyed_by = columns_in(ledger.predicate) & (
            whole.fields.columns.keys() if whole.fields else set()
        )
        if ledger.partition_key == source.former_range_id:
            ledger.apply(PartitionKeyRespelled(source.range_id, source.by_partition))
        if ledger.partition_key != source.range_id or was_keyed_by - known:
            # Its ranges mean nothing now.
            whole.apply(SourceStarted(name, self._new_ledger(self.cold_predicate, recreated=True)))
        self.ledger.apply(TablesSeen(source.uuids))


async def pairs_of(
    deployment: Deployment, definition: Definition, *, intact: bool = True
) -> list[TierPair]:
    """Each lake with each of its feeders. With `intact`, one in conflict as a whole is refused."""
    pairs, lakes, replicas = [], {}, deployment.replicas_of(definition.name)
    for cold in definition.segments:
        if not cold.iceberg:
            continue
        if cold.iceberg not in lakes:
            table = await in_thread(load_table, deployment.config, cold.iceberg)
            lakes[cold.iceberg] = IcebergTable(table) if table else None
        predicate = definition.predicates()[cold.name]
        for hot in feeders_of(definition, cold):
            source = await describe(replicas.answering, hot.table, definition.columns, predicate)
            source = replace(source, column_mutation=cold.fields.mutation if cold.fields else 0)
            if not source.topology.remote and len(replicas.urls) > 1:
                source = replace(source, has_replicas=True)
            pairs.append(TierPair(deployment, definition, hot, cold, source, lakes[cold.iceberg]))
    if not intact:
        return pairs
    for pair in pairs:
        how = pair.lake and went_back(pair.cold, await pair.commit())
        unread = pair.cold.missing or pair.cold.column_conflict
        if why := unread or (how and f"{pair.cold.label} {how}"):
            raise HybridError(
                f"Segment {pair.cold.name} of {definition.name}: {why}.\n"
                f"See what can be done with: {command_line('resolve', definition.name)}"
            )
        if pair.lake:
            pair.claim([str(each.source.table) for each in pairs])
    return pairs
