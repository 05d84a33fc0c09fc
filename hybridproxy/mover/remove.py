"""Drop what was published for a table, once the hot table holds every row."""

from __future__ import annotations

import shlex

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.model import TableName
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.ranges.comparison import HotRange
from hybridproxy.mover.recover import recover
from hybridproxy.mover.run import mover_run, published
from hybridproxy.sql.quote import negated
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher


async def remove(
    deployment: Deployment, name: TableName, progress: Progress, *, dry_run: bool = False
) -> list[TableName]:
    """Gives the objects. The Iceberg table and its files stay."""
    definition = await published(deployment, name)
    if not any(segment.iceberg for segment in definition.segments):
        return await Publisher(deployment).withdraw(name, dry_run=dry_run)
    async with mover_run(deployment, name, progress, dry_run=dry_run) as run:
        await recover(run)
        for pair in run.with_lakes:
            if rows := await _alone(pair):
                watermark = min(
                    deployment.config.hybrid_tables[name].lake_watermarks, default="WATERMARK"
                )
                start = await _start(pair, watermark)
                raise HybridError(
                    f"{name}: {rows:,} rows lie in {pair.cold.label} alone. Nothing was dropped.\n"
                    f"Bring them back first: hybridproxy move {name} {watermark} {start}"
                )
        for lake in (pair.lake for pair in run.with_lakes if pair.lake and not dry_run):
            # Published again, the table starts from its file.
            lake.ledger.watermarks, lake.ledger.last_move = {}, None
            await in_thread(lake.end)
        return await Publisher(deployment).withdraw(name, dry_run=dry_run)


async def _alone(pair: TierPair) -> int:
    """Stale copies of rows that the hot table serves do not count."""
    rows = 0
    for where, copies in [
        (pair.cold_predicate, {}),
        (negated(pair.cold_predicate), pair.ledger.copies),
    ]:
        comparison = await pair.comparison(where)
        for name, stored in (await comparison.cold_checksums()).items():
            one = HotRange(name)
            if stored.rows != copies.get(name) and stored != await comparison.total(
                comparison.hot([one])
            ):
                rows += (await comparison.difference(one, comparison.cold([one]))).only_cold.rows
    return rows


async def _start(pair: TierPair, watermark: str) -> str:
    mark = pair.definition.watermarks.get(watermark)
    if not mark or not mark.subject:
        return "VALUE"
    oldest = f"SELECT toString(min({mark.subject})) FROM {pair.cold.relation.sql}"
    return shlex.quote(await pair.clickhouse.value(oldest, EXACT))
