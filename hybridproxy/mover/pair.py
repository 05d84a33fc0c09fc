"""A hot table and the Iceberg segment that its rows move to."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.config.fragments import watermarks_in
from hybridproxy.iceberg.catalog import load_table
from hybridproxy.iceberg.ledger import SourceLedger, Trimmed
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.mover.comparison import Comparison
from hybridproxy.mover.hot_table import HotTable, describe
from hybridproxy.sql.engines import is_merge_tree
from hybridproxy.tables.ddl import views
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.sources import inspect_commit


@dataclass
class TierPair:
    deployment: Deployment
    definition: Definition
    hot: SegmentDefinition
    cold: SegmentDefinition
    source: HotTable
    lake: IcebergTable | None  # None until the Iceberg table exists

    @property
    def clickhouse(self) -> ClickHouse:
        return self.deployment.clickhouse

    @property
    def cold_predicate(self) -> str:
        return self.definition.predicates()[self.cold.name]

    @property
    def ledger(self) -> SourceLedger:
        """This hot table's part of the ledger. Changes go out with the lake's next commit."""
        blank = SourceLedger(partition_key=self.source.partition_id)
        if not self.lake:
            return blank
        ledger = self.lake.ledger.sources.setdefault(str(self.source.table), blank)
        if ledger.partition_key != blank.partition_key:  # the table was made anew
            ledger = self.lake.ledger.sources[str(self.source.table)] = blank
        return ledger

    @contextlib.asynccontextmanager
    async def comparison(
        self, where: str, *, served_cold: bool, metadata: str | None = None
    ) -> AsyncIterator[Comparison]:
        """Compare a range with the lake as it is now, or as a metadata file has it."""
        if not self.lake or not (metadata or self.lake.table.current_snapshot()):
            yield Comparison(self.clickhouse, self.source, "", where, {})
            return
        # Rows that the hot side serves are there, whatever was trimmed before.
        trimmed = await self._trimmed(self.lake) if served_cold else {}
        metadata = metadata or self.lake.table.metadata_location
        assert self.cold.iceberg
        commit = await self.deployment.commits.at(self.cold.iceberg, metadata)
        catalog = self.deployment.config.catalogs[self.cold.iceberg.catalog]
        stored = await inspect_commit(self.clickhouse, commit, catalog)
        iceberg = f"({views.typed_select(self.definition, stored, standalone=True)})"
        yield Comparison(self.clickhouse, self.source, iceberg, where, trimmed)

    async def note_vanished(self, lake: IcebergTable) -> None:
        """Count as trimmed the partitions that a TTL or a person has dropped."""
        ledger = self.ledger
        mirrored = ledger.mirrored
        if mirrored is None:
            async with self.comparison(self.cold_predicate, served_cold=False) as comparison:
                everything = f"FROM {comparison.iceberg} WHERE {comparison.where}"
                mirrored = list(
                    await comparison.checksums(self.source.partition_id, everything, checksum=False)
                    if comparison.iceberg
                    else ()
                )
        ours = self.source.local.condition("table")
        stored = f"SELECT DISTINCT partition_id FROM system.parts WHERE {ours}"
        try:
            found = await self.clickhouse.rows(
                self.source.topology.on_every_server(f"{stored} AND active AND rows"), EXACT
            )
        except ClickHouseError:
            return  # a replica that is down may hold them
        vanished = set(mirrored) - {partition for [partition] in found}
        if vanished or ledger.mirrored is None:
            ledger.mirrored = mirrored
            ledger.note_trim(vanished, self.cold_predicate, await self.clickhouse.clock())
            await in_thread(lake.commit)

    async def _trimmed(self, lake: IcebergTable) -> dict[str, Trimmed]:
        recorded = dict(self.ledger.trimmed)
        files = await in_thread(lake.files) if any(t.but for t in recorded.values()) else {}
        return {
            partition: trimmed.model_copy(update={"where": " AND ".join(self._still_gone(trimmed))})
            for partition, trimmed in recorded.items()
            # Once another engine has compacted them, any cold row may be one of theirs.
            if all(name in files for name in trimmed.but)
        }

    def _still_gone(self, trimmed: Trimmed) -> Iterator[str]:
        yield f"({trimmed.where})"
        # To move a watermark back over trimmed rows, somebody had to put them back.
        for at, segment, predicate in self.definition.retreats:
            if segment == self.hot.name and at >= trimmed.at:
                yield f"NOT ifNull(({predicate}), 0)"


async def pairs_of(deployment: Deployment, definition: Definition) -> list[TierPair]:
    """Rows reach Iceberg from the segment that takes inserts, and from a MergeTree segment that
    shares a watermark with it."""
    pairs, commits = [], {}
    for cold in definition.segments:
        if not cold.iceberg:
            continue
        if cold.iceberg not in commits:
            table = await in_thread(load_table, deployment.config, cold.iceberg)
            commits[cold.iceberg] = IcebergTable(table) if table else None
        lake = commits[cold.iceberg]
        for hot in definition.segments:
            adjacent = set(watermarks_in(hot.where)) & set(watermarks_in(cold.where))
            if is_merge_tree(hot.engine) and (adjacent or hot is definition.segments[0]):
                predicate = definition.predicates()[cold.name]
                source = await describe(
                    deployment.clickhouse, hot.table, definition.columns, predicate
                )
                pairs.append(TierPair(deployment, definition, hot, cold, source, lake))
    return pairs
