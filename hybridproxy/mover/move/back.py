"""Bring trimmed rows back into the hot table, so that a watermark can move to an earlier value.

The ledger records a staging table, which is then made on each shard, filled and verified. A second
commit counts its rows as hot, and their partitions are moved over, which fires no materialized
view. After a kill, the next mover drops the table before that commit, and moves the rest after it.
"""

from __future__ import annotations

from collections.abc import Collection

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError, command_line
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import RowsStaged, StagingDropped, StagingPlanned
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.ledger.state import RangeRecord
from hybridproxy.model import Checksum
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.comparison import Comparison
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.rewrite.staging import Staging, drop_staging, sharding_key, staging_name
from hybridproxy.mover.run import MoverRun
from hybridproxy.tables.ttl import ttls_of


async def bring_back(
    run: MoverRun, pair: TierPair, rows: str, cold_then: str, ranges: Collection[str]
) -> int:
    """Bring the lake's `rows` back, which lie in these ranges. Late ones must have been carried.

    `cold_then` is the predicate after the move.
    """
    comparison = await pair.comparison(rows)
    lacking = await _lacking(pair, comparison)
    await _refuse_twins(pair, ranges)
    total = sum((checksum for _, checksum in lacking.values()), Checksum())
    if not lacking:
        return 0
    key = await sharding_key(pair)
    assert pair.lake
    source, lake = pair.source, pair.lake
    name = staging_name(source, lake.run)
    pair.ledger.apply(StagingPlanned(name))
    await in_thread(lake.save)
    run.progress.step(f"Bringing rows back to {source.table}", total.rows)
    async with pair.servers() as servers:
        staging = Staging(pair, servers, name, run.progress.note)
        await staging.create()
        for select, checksum in lacking.values():
            await staging.load(select, key)
            run.progress.advance(checksum.rows)
        found = await staging.checksum()
    if found != total:
        await drop_staging(pair)
        raise HybridError(
            f"{total.rows:,} rows of {lake.name} read back from ClickHouse as {found.rows:,}, "
            "or with other values. Nothing was changed."
        )
    run.check_lock()
    staged = {each: checksum for each, (_, checksum) in lacking.items()}
    pair.ledger.apply(RowsStaged(name, staged, cold_then, pair.circumstances))
    await in_thread(lake.save)
    await finish_restore(run, pair)
    return total.rows


async def rows_to_bring_back(pair: TierPair, rows: str) -> int:
    """Count them, and refuse what `bring_back` would refuse."""
    lacking = await _lacking(pair, await pair.comparison(rows))
    if lacking:
        await sharding_key(pair)
    return sum(checksum.rows for _, checksum in lacking.values())


async def _refuse_twins(pair: TierPair, ranges: Collection[str]) -> None:
    """A row that has come since the carrying and equals a trimmed one was taken for its copy."""
    if changed := (await review(pair)).not_comparable.intersection(ranges):
        raise HybridError(
            f"Partition {min(changed)} of {pair.source.table} has changed during the move back, "
            "so no row was brought back. Move again."
        )


async def finish_restore(run: MoverRun, pair: TierPair) -> None:
    assert pair.ledger.restore and pair.lake
    await run.let_proxies_follow()
    async with pair.servers() as servers:
        await Staging(pair, servers, pair.ledger.restore.staging, run.progress.note).hand_over()
    pair.ledger.apply(StagingDropped())
    await in_thread(pair.lake.save)


async def _lacking(pair: TierPair, comparison: Comparison) -> dict[str, tuple[str, Checksum]]:
    """For each range, the lake's rows that the hot table lacks: FROM and WHERE, and their sum."""
    source, name = pair.source, pair.definition.name
    stored, ranges = await comparison.cold_checksums(), await comparison.ranges()
    hot, lacking = await comparison.hot_checksums(ranges), {}
    for one in ({n: HotRange(n) for n in stored} | {each.id: each for each in ranges}).values():
        cold, rows = comparison.cold([one]), stored.get(one.id, Checksum())
        if rows == hot.get(one.id, Checksum()):
            continue
        if one.rows:
            found = await comparison.difference(one, cold)
            # Restored rows must be the older ones of their keys, and deleted ones stay away.
            record = pair.ledger.ranges.get(one.id, RangeRecord())
            stale = found.only_hot.rows and not source.merging.replaces
            if stale or (source.merging.adds and record.files):
                raise HybridError(
                    f"Partition {one.id} of {source.table} holds copies of cold rows that would be "
                    f"in the way. Free them first: {command_line('trim', name)}"
                )
            cold, rows = (
                comparison.surplus(cold, comparison.hot([one]), found.where),
                found.only_cold,
            )
        for ttl in (each for each in ttls_of(source.engine) if not each.column):
            expired = f"SELECT 1 {cold} AND {ttl.expiry} BETWEEN 1 AND toInt64(now()) LIMIT 1"
            if await pair.clickhouse.rows(expired, EXACT):
                raise HybridError(
                    f"The TTL of {source.local} would remove those rows at once. Run first: "
                    f"ALTER TABLE {source.local.sql} REMOVE TTL"
                )
        if rows.rows:
            lacking[one.id] = cold, rows
    return lacking
