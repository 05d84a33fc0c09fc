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
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.publish.publisher import Publisher


@dataclass
class TierPair:
    publisher: Publisher
    definition: Definition
    hot: SegmentDefinition
    cold: SegmentDefinition
    source: HotTable
    lake: IcebergTable | None  # None until the Iceberg table exists

    @property
    def clickhouse(self) -> ClickHouse:
        return self.publisher.clickhouse

    @property
    def cold_guard(self) -> str:
        return self.definition.guards()[self.cold.name]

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
    async def sides(
        self, where: str, *, served_cold: bool, metadata: str | None = None
    ) -> AsyncIterator[Comparison]:
        """Compare a range with the lake as it is now, or as a metadata file has it."""
        if not self.lake or not (metadata or self.lake.table.current_snapshot()):
            yield Comparison(self.clickhouse, self.source, "", where, {})
            return
        # Rows that the hot side serves are there, whatever was trimmed before.
        trimmed = await self._trimmed(self.lake) if served_cold else {}
        metadata = metadata or self.lake.table.metadata_location
        async with self.publisher.reader(self.definition, self.cold, metadata) as iceberg:
            yield Comparison(self.clickhouse, self.source, iceberg, where, trimmed)

    async def note_vanished(self, lake: IcebergTable) -> None:
        """Count as trimmed the partitions that a TTL or a person has dropped."""
        ledger = self.ledger
        mirrored = ledger.mirrored
        if mirrored is None:
            async with self.sides(self.cold_guard, served_cold=False) as sides:
                everything = f"FROM {sides.iceberg} WHERE {sides.where}"
                mirrored = list(
                    await sides.tallies(self.source.partition_id, everything, checksum=False)
                    if sides.iceberg
                    else ()
                )
        ours = self.source.local.condition("table")
        stored = f"SELECT DISTINCT partition_id FROM system.parts WHERE {ours}"
        try:
            found = await self.clickhouse.rows(
                self.source.on_every_node(f"{stored} AND active AND rows"), EXACT
            )
        except ClickHouseError:
            return  # a replica that is down may hold them
        vanished = set(mirrored) - {partition for [partition] in found}
        if vanished or ledger.mirrored is None:
            ledger.mirrored = mirrored
            ledger.note_trim(vanished, self.cold_guard, await self.clickhouse.clock())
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
        for at, segment, guard in self.definition.retreats:
            if segment == self.hot.name and at >= trimmed.at:
                yield f"NOT ifNull(({guard}), 0)"


async def pairs_of(publisher: Publisher, definition: Definition) -> list[TierPair]:
    """Rows reach Iceberg from the segment that takes inserts, and from a MergeTree segment that
    shares a watermark with it."""
    links, lakes = [], {}
    for cold in definition.segments:
        if not cold.iceberg:
            continue
        if cold.iceberg not in lakes:
            table = await in_thread(load_table, publisher.config, cold.iceberg)
            lakes[cold.iceberg] = IcebergTable(table) if table else None
        lake = lakes[cold.iceberg]
        for hot in definition.segments:
            adjacent = set(watermarks_in(hot.where)) & set(watermarks_in(cold.where))
            if is_merge_tree(hot.engine) and (adjacent or hot is definition.segments[0]):
                guard = definition.guards()[cold.name]
                source = await describe(publisher.clickhouse, hot.table, definition.columns, guard)
                links.append(TierPair(publisher, definition, hot, cold, source, lake))
    return links
