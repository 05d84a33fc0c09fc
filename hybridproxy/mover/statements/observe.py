"""What a statement would reach, found before it is recorded."""

from __future__ import annotations

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError, command_line
from hybridproxy.ledger.statements import Statement
from hybridproxy.mover.pair import TierPair
from hybridproxy.statements.work import ColdChange
from hybridproxy.tables.handover import FIRST_BLOCK
from hybridproxy.tables.witness.reach import reached_by


async def new_statement(pair: TierPair, change: ColdChange, statement_id: str) -> Statement:
    """Raises if it cannot be carried out on the rows as they are."""
    definition, lake = pair.definition, pair.lake
    assert lake
    reached = await reached_by(pair.clickhouse, definition, change.reach)
    closed = await reached_by(pair.clickhouse, definition, change.drops) if change.drops else None
    return Statement(
        id=statement_id,
        kind=change.kind,
        at=await pair.clickhouse.clock(),
        rows=reached.rows,
        closed=closed.where if closed else "",
        unmarked=change.unmarked,
        ranges=tuple(sorted(await _ranges_in_handover(pair, change.reach))),
        is_repeatable=change.is_repeatable,
        hot_parts=await hot_parts(pair, change.drops) if change.drops else "",
    )


async def _ranges_in_handover(pair: TierPair, reach: str) -> set[str]:
    """Those in which a row on either side satisfies it. Unmerged hot rows differ from copies."""
    source, records = pair.source, pair.ledger.ranges
    if not records:
        return set()
    comparison = await pair.comparison()
    hot = f"FROM {source.table.sql} WHERE ({pair.cold_predicate}) AND {reach}"
    names = set(await comparison.checksums(source.hot_range_id, hot, checksum=False))
    names |= set(await comparison.cold_checksums(reach, checksum=False))
    names &= records.keys()
    if discarded := sorted(name for name in names if records[name].discarded):
        raise HybridError(
            f"Partition {discarded[0]} of {source.table} has hot rows that were given up for the "
            f"lake's. Free them first: {command_line('trim', pair.definition.name)}"
        )
    return names


async def hot_parts(pair: TierPair, rows: str) -> str:
    """A digest of the partitions that hold such rows. It outlasts merges, and inserts into them."""
    source = pair.source
    firsts = (
        f"SELECT {source.shard} AS _hp_shard, _partition_id AS _hp_id, "
        f"min({FIRST_BLOCK}) AS _hp_first "
        f"FROM {source.table.sql} WHERE _part_offset = 0 AND {rows} GROUP BY _hp_shard, _hp_id"
    )
    select = f"SELECT hex(sum(cityHash64(_hp_shard, _hp_id, _hp_first))) FROM ({firsts})"
    return str(await pair.clickhouse.value(select, {**EXACT, "apply_deleted_mask": "0"}))
