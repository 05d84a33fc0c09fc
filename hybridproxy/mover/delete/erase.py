"""Remove every copy of deleted rows that hybridproxy can reach."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Collection, Sequence

from hybridproxy.clickhouse.errors import ClickHouseError, is_denied
from hybridproxy.clickhouse.filesystem_cache import cache_for_lakes
from hybridproxy.clickhouse.servers import Server
from hybridproxy.iceberg.expiry import foreign_references
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import PartLifetimesNoted
from hybridproxy.ledger.lake_events import CopiesErased
from hybridproxy.mover.maintain.expiry import expire
from hybridproxy.mover.mutation import OWN_SETTINGS, on_each
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.rewrite.staging import drop_staging
from hybridproxy.mover.run import MoverRun
from hybridproxy.sql.quote import literal

_PARTS_SECONDS = 45
_OUT_OF_REACH = (
    "Out of reach: backups, older versions in the bucket, ClickHouse's other caches and its logs, "
    "and the tables that materialized views have filled."
)


async def erase_copies(run: MoverRun) -> list[str]:
    """Gives notes on what may still hold the rows."""
    notes = []
    for pair in run.with_lakes:
        assert pair.lake
        pair.lake.ledger.apply(CopiesErased())
        await in_thread(pair.lake.begin)
        # A new snapshot drops the manifests that list the removed files, with their statistics.
        await in_thread(pair.lake.commit, await in_thread(pair.lake.stage))
        await expire(run, pair, everything=True)
        if kept := foreign_references(pair.lake):
            notes.append(f"{pair.lake.name} keeps older snapshots for {', '.join(kept)}.")
        if pair.cold.is_on_s3:
            notes += await _empty_filesystem_caches(pair)
    for pair in run.pairs:
        await drop_staging(pair)
        run.progress.step(f"Removing the replaced parts of {pair.source.local}")
        notes += await _remove_old_parts(pair)
    return [*notes, _OUT_OF_REACH]


async def _empty_filesystem_caches(pair: TierPair) -> list[str]:
    """Those in which queries have had the lake's files kept. No statement drops only some."""
    notes = []
    for replica in pair.replicas.awake:
        if not (name := await cache_for_lakes(replica)):
            continue
        statement = f"SYSTEM DROP FILESYSTEM CACHE {literal(name)}"
        try:
            await replica.execute(statement)
        except ClickHouseError as error:
            if not is_denied(error):
                raise
            notes.append(f"A cache on {replica.url} may still hold the rows. Run: {statement}")
    return notes


async def restore_old_parts_lifetime(pair: TierPair) -> None:
    """Put the setting back as the ledger has it, wherever an erasure has left it at 0."""
    if not pair.lake or not (own := pair.ledger.old_parts_lifetime):
        return

    async def restore(server: Server) -> None:
        if server.name in own and await _lifetime(pair, server) == 0:
            await _set_lifetime(pair, server, own[server.name])

    async with pair.servers() as servers:
        await on_each(servers, restore)
    pair.ledger.apply(PartLifetimesNoted({}))
    await in_thread(pair.lake.save)


async def _remove_old_parts(pair: TierPair) -> list[str]:
    ours, notes = pair.source.local.condition("table"), []
    async with pair.servers() as servers:
        old = {server.name: await _old_parts(pair, server) for server in servers}
        if pair.lake and any(old.values()):  # the setting changes only with a ledger to record it
            await _hasten(pair, [server for server in servers if old[server.name]], old)
        for server in servers:
            if left := old[server.name] & await _old_parts(pair, server):
                notes.append(
                    f"{len(left)} replaced parts on {server.name} go within old_parts_lifetime."
                )
            if found := await server.rows(f"SELECT name FROM system.detached_parts WHERE {ours}"):
                notes.append(
                    f"{len(found)} detached parts on {server.name} may still hold the rows."
                )
    return notes


async def _hasten(pair: TierPair, servers: Sequence[Server], old: dict[str, set[str]]) -> None:
    """ClickHouse keeps a replaced part for old_parts_lifetime, so that is lowered for a moment."""
    assert pair.lake
    lifetimes = {each.name: await _lifetime(pair, each) for each in servers}
    pair.ledger.apply(PartLifetimesNoted(lifetimes))
    await in_thread(pair.lake.save)
    try:
        await on_each(servers, lambda server: _let_go(pair, server, old[server.name]))
    finally:
        await restore_old_parts_lifetime(pair)


async def _let_go(pair: TierPair, server: Server, parts: Collection[str]) -> None:
    try:
        await _set_lifetime(pair, server, 0)
    except ClickHouseError as error:
        if is_denied(error):
            return
        raise
    deadline = time.monotonic() + _PARTS_SECONDS
    while (await _old_parts(pair, server)).intersection(parts) and time.monotonic() < deadline:
        await asyncio.sleep(0.25)


async def _old_parts(pair: TierPair, server: Server) -> set[str]:
    ours = pair.source.local.condition("table")
    select = f"SELECT name FROM system.parts WHERE {ours} AND NOT active AND rows"
    return {name for [name] in await server.rows(select)}


async def _lifetime(pair: TierPair, server: Server) -> int | None:
    """The table's own setting on that server, if it has one."""
    select = f"SELECT engine_full FROM system.tables WHERE {pair.source.local.condition()}"
    [[engine]] = await server.rows(select)
    found = re.search(r"\bold_parts_lifetime = '?(\d+)", engine)
    return int(found[1]) if found else None


async def _set_lifetime(pair: TierPair, server: Server, seconds: int | None) -> None:
    command = f"MODIFY SETTING old_parts_lifetime = {seconds}"
    if seconds is None:
        command = "RESET SETTING old_parts_lifetime"
    await server.execute(f"ALTER TABLE {pair.source.local.sql} {command}", OWN_SETTINGS)
