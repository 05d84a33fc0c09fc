"""`delete`, and with `--erase` the removal of every copy that hybridproxy can reach."""

from __future__ import annotations

import asyncio
import re
import time

from hybridproxy.clickhouse.errors import ClickHouseError, is_denied
from hybridproxy.clickhouse.servers import Server
from hybridproxy.iceberg.expiry import foreign_references
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.model import TableName
from hybridproxy.mover.delete import DeleteOutcome, checked_predicate, delete_rows
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.mover.maintain.expiry import expire
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.ranges.assess import assess
from hybridproxy.mover.recover import recover
from hybridproxy.mover.run import MoverRun, mover_run
from hybridproxy.tables.deployment import Deployment

_PARTS_SECONDS = 45
_OUT_OF_REACH = (
    "Out of reach: backups, older versions in the bucket, ClickHouse's own caches and logs, and "
    "the tables that materialized views have filled."
)


async def delete(
    deployment: Deployment,
    name: TableName,
    text: str,
    progress: Progress,
    *,
    dry_run: bool = False,
    erase: bool = False,
) -> DeleteOutcome:
    async with mover_run(deployment, name, progress, dry_run=dry_run) as run:
        predicate = await checked_predicate(run, text)
        for pair in run.pairs:
            await check_pair(pair)
        await recover(run)
        outcome = await delete_rows(run, predicate, masked=erase)
        for pair in (pair for pair in run.pairs if pair.lake and not dry_run):
            await assess(pair)  # it renews the records
        if erase and not dry_run:
            await _erase(run, outcome)
        await run.finish()
    return outcome


async def _erase(run: MoverRun, outcome: DeleteOutcome) -> None:
    for pair in run.with_lakes:
        assert pair.lake
        pair.lake.ledger.erasures += 1
        await in_thread(pair.lake.begin)
        # A new snapshot drops the manifests that list the removed files, with their statistics.
        await in_thread(pair.lake.commit, await in_thread(pair.lake.stage))
        await expire(run, pair, everything=True)
        if kept := foreign_references(pair.lake):
            outcome.notes.append(f"{pair.lake.name} keeps older snapshots for {', '.join(kept)}.")
    for pair in run.pairs:
        async with pair.servers() as servers:
            run.progress.step(f"Removing the replaced parts of {pair.source.local}")
            for notes in await asyncio.gather(*(_old_parts(pair.source, s) for s in servers)):
                outcome.notes += notes
    outcome.notes.append(_OUT_OF_REACH)


async def _old_parts(source: HotTable, server: Server) -> list[str]:
    """ClickHouse keeps a replaced part for old_parts_lifetime, so that is lowered for a moment."""
    ours, table = source.local.condition("table"), source.local.sql
    select = f"SELECT name FROM system.parts WHERE {ours} AND NOT active AND rows"
    old = {name for [name] in await server.rows(select)}
    own = re.search(r"\bold_parts_lifetime = \d+", source.engine.engine_full)
    try:
        if old:
            await server.execute(f"ALTER TABLE {table} MODIFY SETTING old_parts_lifetime = 0", {})
            try:
                deadline = time.monotonic() + _PARTS_SECONDS
                while old and time.monotonic() < deadline:
                    await asyncio.sleep(0.25)
                    old &= {name for [name] in await server.rows(select)}
            finally:
                back = f"MODIFY SETTING {own[0]}" if own else "RESET SETTING old_parts_lifetime"
                await server.execute(f"ALTER TABLE {table} {back}", {})
    except ClickHouseError as error:
        if not is_denied(error):
            raise
    notes = [f"{len(old)} replaced parts on {server.name} go within old_parts_lifetime."] * bool(
        old
    )
    if detached := await server.rows(f"SELECT name FROM system.detached_parts WHERE {ours}"):
        notes.append(f"{len(detached)} detached parts on {server.name} may still hold the rows.")
    return notes
