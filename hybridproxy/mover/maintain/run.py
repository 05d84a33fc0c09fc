"""Keep the lake small and quick to read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from rich.filesize import decimal

from hybridproxy.config.tables import TableConfig
from hybridproxy.ledger.lake_events import UpkeepFinished
from hybridproxy.model import TableName
from hybridproxy.mover.delete.steps import plan_retention
from hybridproxy.mover.maintain.compaction import compact, groups_to_compact
from hybridproxy.mover.maintain.expiry import expire
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.plan import Plan, Step
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.preflight.ttl import check_ttls
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.recover import recover
from hybridproxy.mover.rewrite.columns import files_lacking_values, write_columns
from hybridproxy.mover.run import MoverRun, mover_run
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
    table = deployment.config.hybrid_tables[name]
    async with mover_run(deployment, name, progress, dry_run=dry_run, wait=wait) as run:
        for pair in run.pairs:
            await check_pair(pair)
            if table.keep_total:
                await check_ttls(pair)
        await recover(run)
        return await run.carry_out(await _plan(run, table))


async def _plan(run: MoverRun, table: TableConfig) -> Plan[Upkeep]:
    now = await run.deployment.clickhouse.clock()
    steps, removed_rows = await plan_retention(run)
    done, has_retention, small_files = Upkeep(removed_rows), bool(steps), 0

    async def compact_lake(pair: TierPair) -> None:
        done.compacted_files += await compact(run, pair)

    async def expire_lake(pair: TierPair) -> None:
        expired = await expire(run, pair)
        done.snapshots += expired.snapshots
        done.deleted_files += expired.files
        done.deleted_bytes += expired.size

    async def record() -> None:
        for pair in run.with_lakes:
            assert pair.lake
            pair.lake.ledger.apply(UpkeepFinished(now))

    async def forecast() -> None:
        done.compacted_files = small_files

    for pair in run.with_lakes:
        assert pair.lake
        if lacking := await files_lacking_values(pair):
            text = f"Writing new columns into {len(lacking):,} files of {pair.lake.name}"
            steps.append(Step(text, partial(write_columns, run, pair)))
        if table.catalog_upkeep or not pair.lake.table.current_snapshot():
            continue
        groups = await groups_to_compact(pair)
        small_files += sum(map(len, groups))
        if groups or has_retention:  # which may leave small files
            rows = sum(file.record_count for group in groups for file in group)
            steps.append(Step(f"Compacting {pair.lake.name}", partial(compact_lake, pair), rows))
        if table.keep_snapshots != math.inf:
            text = f"Expiring the old snapshots of {pair.lake.name}"
            steps.append(Step(text, partial(expire_lake, pair)))
    return Plan([*steps, Step("Recording the upkeep", record)], done, forecast)
