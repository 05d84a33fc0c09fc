"""Count what else the partitions of a range hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.mover.pair import TierPair
from hybridproxy.sql.quote import among


class Census(NamedTuple):
    stored: int
    cold: int
    shared: int  # the cold ones that another hybrid table serves

    @property
    def straddles(self) -> bool:
        """Whether the watermark cuts through the partitions."""
        return self.cold < self.stored


async def take_census(pair: TierPair, ranges: Sequence[HotRange]) -> dict[str, Census]:
    """For each range. Rows under a lightweight delete count, since the parts still store them."""
    source = pair.source
    cold, serving = f"ifNull(({pair.cold_predicate}), 0)", ["0"]
    for other in await pair.deployment.read_all():
        for segment in other.segments:
            if segment.table in (source.table, source.local):
                serving.append(f"ifNull(({other.predicates()[segment.name]}), 0)")
    partitions = among("_partition_id", (p for one in ranges for p in one.partitions))
    found = await pair.clickhouse.rows(
        f"SELECT _partition_id, count(), countIf({cold}), "
        f"countIf({cold} AND ({' OR '.join(serving)})) "
        f"FROM {source.table.sql} WHERE {partitions} GROUP BY _partition_id",
        {**EXACT, "apply_deleted_mask": "0"},
    )
    counts = {partition: Census(*counted) for partition, *counted in found}
    totals = {}
    for one in ranges:
        each = [counts[partition] for partition in one.partitions if partition in counts]
        totals[one.id] = Census(
            sum(c.stored for c in each), sum(c.cold for c in each), sum(c.shared for c in each)
        )
    return totals
