"""Keep the lake small and quick to read."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rich.filesize import decimal

from hybridproxy.ledger.lake_events import UpkeepFinished
from hybridproxy.model import TableName
from hybridproxy.mover.delete.steps import apply_retention
from hybridproxy.mover.maintain.compaction import compact
from hybridproxy.mover.maintain.expiry import expire
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.preflight.ttl import check_ttls
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.recover import recover
from hybridproxy.mover.run import mover_run
from hybridproxy.tables.deployment import Deployment


@dataclass
class Upkeep:
    removed_rows: int = 0
    compacted_files: int = 0
    snapshots: int = 0
    deleted_files: int = 0
    deleted_bytes: int = 0

    def summary(self, name: TableName, dry_run: bool = False) -> str:
        if dry_run:
            return (
                f"{name}: would remove {self.removed_rows:,} rows past keep_total and compact "
                f"{self.compacted_files:,} files. Nothing was changed."
            )
        return (
            f"{name}: removed {self.removed_rows:,} rows past keep_total, compacted "
            f"{self.compacted_files:,} files, expired {self.snapshots:,} snapshots, and deleted "
            f"{self.deleted_files:,} files ({decimal(self.deleted_bytes)})."
        )


async def maintain(
    deployment: Deployment,
    name: TableName,
    progress: Progress,
    *,
    dry_run: bool = False,
    wait: bool = True,
) -> Upkeep:
    table, done = deployment.config.hybrid_tables[name], Upkeep()
    async with mover_run(deployment, name, progress, dry_run=dry_run, wait=wait) as run:
        now = await deployment.clickhouse.clock()
        for pair in run.pairs:
            await check_pair(pair)
            if table.keep_total:
                await check_ttls(pair)
        await recover(run)
        done.removed_rows = await apply_retention(run)
        for pair in run.with_lakes:
            assert pair.lake
            if not table.catalog_upkeep and pair.lake.table.current_snapshot():
                done.compacted_files += await compact(run, pair)
                if not dry_run and table.keep_snapshots != math.inf:
                    expired = await expire(run, pair)
                    done.snapshots += expired.snapshots
                    done.deleted_files += expired.files
                    done.deleted_bytes += expired.size
            pair.lake.ledger.apply(UpkeepFinished(now))
        await run.finish()
    return done
