"""The table that holds the moved rows until their trim, and how to compare with it while it lacks
some rows or gains others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.errors import HybridError
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.ledger.state import Offsets, RangeRecord
from hybridproxy.model import TableName
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.records import catch_up
from hybridproxy.sql.quote import among, identifier, literal, negated
from hybridproxy.tables.handover import LAST_BLOCK, mirrored
from hybridproxy.tables.offsets import past, place_sql, up_to


@dataclass
class RealTable:
    pair: TierPair
    ranges: Sequence[HotRange]  # those that wait for a trim
    settings: Mapping[str, str]  # of the questions that are asked here
    lacks_rows: bool = False  # that the hybrid table has
    _offsets_at_start: Offsets = field(default_factory=dict)
    _written_days: set[str] = field(default_factory=set)

    @classmethod
    async def among(cls, pairs: Sequence[TierPair], limits: Mapping[str, str]) -> RealTable:
        """The one with the most rows that wait for a trim. Raises if none has any."""
        found = []
        for pair in (pair for pair in pairs if pair.lake):
            await catch_up(pair)
            ranges = await (await pair.comparison()).ranges(pair.ledger.ranges.keys())
            found.append(cls(pair, ranges, {**EXACT, **QUIET, **limits}))
        real = max(found, key=lambda each: each.rows, default=None)
        if not real or not real.rows:
            name = pairs[0].definition.name
            raise HybridError(
                f"{name} has no moved rows that wait for a trim, so there is nothing to compare. "
                "A trial comes between a move and its trim."
            )
        real.lacks_rows = await real._lacks_rows()
        real._offsets_at_start = await real._offsets()
        return real

    @property
    def name(self) -> TableName:
        return self.pair.source.table

    @property
    def names(self) -> set[TableName]:
        """Under which queries ask for its rows."""
        return {self.name, self.pair.definition.name, self.pair.definition.view}

    @property
    def rows(self) -> int:
        return sum(one.rows for one in self.ranges)

    @property
    def old_partitions(self) -> list[str]:
        return [partition for one in self.ranges for partition in one.partitions]

    @property
    def holds(self) -> str:
        """True of the hybrid table's rows that this one has too. It names only columns."""
        pair = self.pair
        exported = {
            name: RangeRecord(already_cold=record.already_cold)
            for name, record in pair.ledger.ranges.items()
            if not record.discarded
        }
        served = pair.definition.predicates()[pair.hot.name]
        return f"({served}) OR (({pair.cold_predicate}) AND {mirrored(exported, self._range_id)})"

    @property
    def _range_id(self) -> str:
        return self.pair.source.merging.in_server_zone(self.pair.source.range_id)

    async def _lacks_rows(self) -> bool:
        pair = self.pair
        assert pair.lake
        if pair.lake.ledger.has_trimmed or len(pair.definition.segments) > 2:
            return True
        comparison = await pair.comparison()  # others may have filled the lake before any move
        unshared = negated(mirrored(pair.ledger.ranges, pair.source.range_id))
        select = f"SELECT 1 FROM {comparison.iceberg} WHERE ({comparison.where}) AND {unshared}"
        return bool(await pair.clickhouse.rows(f"{select} LIMIT 1", self.settings))

    async def _offsets(self) -> Offsets:
        """The last block number of each partition of each shard. It reads one row of each part."""
        rows = await self.pair.clickhouse.rows(
            f"SELECT {place_sql(self.pair.source.shard)} AS _hp_place, max({LAST_BLOCK}) "
            f"FROM {self.name.sql} WHERE _part_offset = 0 GROUP BY _hp_place",
            {**self.settings, "apply_deleted_mask": "0"},
        )
        return dict(map(tuple, rows))

    async def as_of_now(self) -> dict[str, str]:
        """A setting that hides all later inserts from a statement, however it reads the table.

        It is exact only where no merge joins a later row with an earlier one.
        """
        source = self.pair.source
        shard = "shardNum()" if source.topology.remote else source.shard  # each shard evaluates it
        condition = up_to(await self._offsets(), shard)
        return {
            "additional_table_filters": f"{{{literal(str(source.local))}:{literal(condition)}}}"
        }

    async def untouched_rows(self) -> str:
        """A condition that leaves out the days which have had inserts since the trial began.

        A table without a time has its ranges for days, on each side of the watermark.
        """
        source = self.pair.source
        day = f"concat({self._range_id}, toString(ifNull(({self.pair.cold_predicate}), 0)))"
        if source.time_column:
            midnight = f"toDate32(toDateTime64({identifier(source.time_column)}, 0, 'UTC'))"
            day = f"ifNull(toString({midnight}), '')"
        is_new = past(self._offsets_at_start, source.shard)
        select = f"SELECT DISTINCT {day} FROM {self.name.sql} WHERE {is_new}"
        self._written_days |= {
            one for [one] in await self.pair.clickhouse.rows(select, self.settings)
        }
        return f"NOT ({among(day, sorted(self._written_days))})" if self._written_days else ""
