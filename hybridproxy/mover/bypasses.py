"""Settle the changes that went round the proxy, and then the ledger's conflicts."""

from __future__ import annotations

from collections.abc import Collection

from hybridproxy.errors import HybridError
from hybridproxy.iceberg.catalog import load_table
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.lake_events import LakeEmptied
from hybridproxy.model import TableName
from hybridproxy.mover.lock import mover_lock
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.recover import recover_ranges
from hybridproxy.mover.resolve import Resolution, resolve
from hybridproxy.mover.run import MoverRun, published
from hybridproxy.mover.statements.follow import follow
from hybridproxy.mover.statements.unfinished import finish_half_done, finish_statements
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.witness.account import needs_witnesses
from hybridproxy.tables.witness.conflicts import conflict_of, conflicts_of, witnessed_now
from hybridproxy.tables.witness.reach import lakes_of
from hybridproxy.tables.witness.record import Bypass
from hybridproxy.tables.witness.testimony import flush_log


async def resolve_all(
    deployment: Deployment,
    name: TableName,
    keep: str | None,
    partition: str | None,
    progress: Progress,
    *,
    dry_run: bool = False,
) -> Resolution:
    """Without `keep`, it only finds the conflicts."""
    definition, dry_run = await published(deployment, name), dry_run or not keep
    if needs_witnesses(definition):
        await flush_log(deployment.replicas_of(name).awake)
        definition = await witnessed_now(deployment, definition)
    if not (disputed := definition.disputed_bypasses):
        return await resolve(deployment, name, keep, partition, progress, dry_run=dry_run)
    found = Resolution()
    chosen = [b for b in disputed if found.choose(conflict_of(name, b), keep, partition)]
    found.settled, found.open = list(dict.fromkeys(found.settled)), list(dict.fromkeys(found.open))
    if dry_run or not chosen:
        return found
    async with mover_lock(deployment, name, progress) as check_lock:
        definition = await Publisher(deployment).follow(name)
        if not set(chosen) <= set(definition.bypasses):
            raise HybridError(f"{name} was changed meanwhile. Run the command again.")
        run = MoverRun(deployment, definition, [], progress, check_lock)
        if keep == "hot" and chosen[0].kind != "replaced":
            await _follow(run, chosen)
            definition = run.definition
        else:
            if keep == "hot":
                await _empty_lakes(run)
            definition = await Publisher(deployment).dismiss(name, chosen)
    if definition.disputed_bypasses:
        found.open = conflicts_of(definition)
        found.settled = [each for each in found.settled if each[0] not in found.open]
        return found
    # Rows in handover are the ledger's matter. That choice speaks of them too.
    rest = await resolve(deployment, name, keep if keep == "both" else None, None, progress)
    found.open = rest.open
    return found


async def _follow(run: MoverRun, chosen: Collection[Bypass]) -> None:
    """Do to the lake what was done to the hot table, in that order. No row has moved since."""
    await run.observe_intact()
    for pair in run.pairs:
        await check_pair(pair)
    await recover_ranges(run)
    await finish_half_done(run)
    while (witnessed := run.definition.witnessed) and witnessed.bypasses:
        if not witnessed.can_be_followed and witnessed.bypasses[0] not in chosen:
            break
        await follow(run, witnessed.oldest)
    if not run.definition.bypasses:
        await finish_statements(run)
    await run.finish()


async def _empty_lakes(run: MoverRun) -> None:
    """No file is read, since the new table may have other columns. Older snapshots keep them."""
    for segment in lakes_of(run.definition):
        assert segment.iceberg
        table = await in_thread(load_table, run.deployment.config, segment.iceberg)
        if table is None:
            continue
        lake = IcebergTable(table)
        run.check_lock()
        await in_thread(lake.begin)
        contents = await in_thread(lake.contents)
        change = await in_thread(lake.stage, (), list(contents.data), contents)
        lake.ledger.apply(LakeEmptied(run.definition.predicates()[segment.name]))
        await in_thread(lake.commit, change)
        await in_thread(lake.end)
