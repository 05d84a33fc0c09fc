"""Settle the changes that went round the proxy, and then the ledger's conflicts."""

from __future__ import annotations

from hybridproxy.errors import HybridError, command_line
from hybridproxy.iceberg.catalog import load_table
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.lake_events import LakeEmptied
from hybridproxy.model import TableName
from hybridproxy.mover.delete.rows import delete_cold_rows
from hybridproxy.mover.lock import mover_lock
from hybridproxy.mover.pair import pairs_of
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.recover import recover
from hybridproxy.mover.resolve import Resolution, resolve
from hybridproxy.mover.run import MoverRun, published
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.witness.account import Hearing, needs_witnesses
from hybridproxy.tables.witness.conflicts import conflict_of, witnessed_now
from hybridproxy.tables.witness.reach import as_of, lakes_of, row_effects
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
    if not definition.bypasses:
        return await resolve(deployment, name, keep, partition, progress, dry_run=dry_run)
    found = Resolution()
    chosen = [b for b in definition.bypasses if found.choose(conflict_of(name, b), keep, partition)]
    found.settled, found.open = list(dict.fromkeys(found.settled)), list(dict.fromkeys(found.open))
    if dry_run or not chosen:
        return found
    async with mover_lock(deployment, name, progress) as check_lock:
        definition = await Publisher(deployment).follow(name)
        if not set(chosen) <= set(definition.bypasses):
            raise HybridError(f"{name} was changed meanwhile. Run the command again.")
        run = MoverRun(deployment, definition, [], progress, check_lock)
        if keep == "hot":
            for bypass in chosen:
                await _follow(run, bypass)
        definition = await Publisher(deployment).dismiss(name, chosen)
    if definition.bypasses:
        found.open = [conflict_of(name, bypass) for bypass in definition.bypasses]
        return found
    # Rows in handover are the ledger's matter. These two choices speak of them too.
    passes_on = keep == "both" or (keep == "hot" and any(b.kind == "updated" for b in chosen))
    rest = await resolve(deployment, name, keep if passes_on else None, None, progress)
    found.open = rest.open
    return found


async def _follow(run: MoverRun, bypass: Bypass) -> None:
    """Do to the lake what was done to the hot table. No row has moved since."""
    if bypass.kind == "replaced":
        await _empty_lakes(run)
    elif bypass.kind == "deleted":
        predicate = await _deleted_rows(run, bypass)
        run.pairs = await pairs_of(run.deployment, run.definition)
        await recover(run)
        await delete_cold_rows(run, predicate)
        await run.finish()


async def _deleted_rows(run: MoverRun, bypass: Bypass) -> str:
    hearing = await Hearing.hold(
        run.deployment.replicas_of(run.definition.name).awake, run.definition, since=bypass.at
    )
    for event in hearing.testimony.events:
        if event.id == bypass.event:
            removed = " OR ".join(
                f"({each.removes})" for each in row_effects(run.definition, event)
            )
            return f"(({removed}) AND ({_served(as_of(run.definition, event.at))}))"
    name = run.definition.name
    raise HybridError(
        f"ClickHouse no longer has the statement that changed {name}, so nothing was deleted. "
        f"Delete those rows yourself, after: {command_line('resolve', name, '--keep', 'cold')}"
    )


def _served(definition: Definition) -> str:
    return " OR ".join(f"({definition.predicates()[each.name]})" for each in lakes_of(definition))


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
