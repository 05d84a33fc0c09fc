"""Get a table ready for a caller's statement, or refuse it. No answer to a query changes here."""

from __future__ import annotations

import asyncio

from rich.filesize import decimal

from hybridproxy.clickhouse.errors import ClickHouseError, brief, is_denied
from hybridproxy.clickhouse.replication import is_replicated_database
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.mover.conflicts import complaint, describe_conflicts
from hybridproxy.mover.move.back import bring_back
from hybridproxy.mover.move.late_rows import carry_late_rows
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.recover import recover
from hybridproxy.mover.rewrite.alter import rehearse
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.statements.record import pending_records
from hybridproxy.mover.succession import fits
from hybridproxy.sql.quote import literal
from hybridproxy.statements.work import ColdChange
from hybridproxy.tables.freshness import seconds_until_followed
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.succession import Parting

_NO_UUID = "00000000-0000-0000-0000-000000000000"
_ROOM = 2  # times the bytes of the lake's files, for MergeTree's larger ones and for a merge


class RehearsalError(HybridError):
    """ClickHouse refuses the statement itself, on a table like the hot one."""

    def __init__(self, error: ClickHouseError) -> None:
        super().__init__(brief(error).removesuffix(f" ({error.name})"))
        self.code, self.name = error.code, error.name


async def prepare(run: MoverRun, change: ColdChange) -> None:
    if not run.definition.takes_statements or not run.pairs[0].lake:
        raise HybridError(f"{change.table} has just been changed. Send the statement again")
    [pair] = run.pairs
    await check_pair(pair)
    await _check_receivers(pair, change)
    # A statement that only mutates need not wait for the hot table's earlier mutations.
    await recover(run, waits=bool(change.brings_back) or change.successors is not None)
    await run.transfer(pair)  # columns that the views compute are written before they change
    if change.successors is not None:
        await _check_successors(run, change)
        return
    if not pending_records(run):
        await _refuse_conflicts(pair)
    await _check_subqueries(pair, change)
    if not change.changes_columns:
        await _rehearse(run, pair, change)
    if change.brings_back:
        await _bring_back(run, pair, change.brings_back)


async def announce_parting(run: MoverRun, change: ColdChange, query_id: str) -> None:
    """No proxy may take the table for an ordinary one under its new name."""
    clickhouse, successors = run.deployment.clickhouse, change.successors or ()
    now = await clickhouse.clock()
    parting = Parting(kind=change.kind, at=now, successors=successors, query_id=query_id)
    await run.finish()
    publisher = Publisher(run.deployment)
    run.published(await publisher.amend(change.table, lambda d: d.but(parting=parting)))
    if successors:
        run.progress.step("Waiting for every proxy to learn of the new name")
        await asyncio.sleep(seconds_until_followed(run.definition, now))


async def _rehearse(run: MoverRun, pair: TierPair, change: ColdChange) -> None:
    for alteration in change.alterations:
        try:
            await rehearse(run, pair, alteration)
        except ClickHouseError as error:
            if is_denied(error):  # to the proxy's account
                raise
            raise RehearsalError(error) from None


async def _refuse_conflicts(pair: TierPair) -> None:
    """Afterwards they could not be told from what the statement has done."""
    if conflicts := (await review(pair)).conflicts:
        raise HybridError(complaint(await describe_conflicts(pair, conflicts)))


async def _check_receivers(pair: TierPair, change: ColdChange) -> None:
    """The lake does not know which server a row came from, so all must get the statement."""
    source = pair.source
    async with pair.servers() as servers:
        shards = {server.shard for server in servers}
        if change.cluster:
            await _check_cluster(pair, change.cluster, len(servers))
            return
        is_ddl = change.is_mutation or change.successors is not None
        if is_ddl and await is_replicated_database(servers[0], source.local):
            return
    is_passed_on = source.replicated and len(shards) == 1 and change.successors is None
    if len(servers) > 1 and not is_passed_on:
        raise HybridError(
            f"It would reach {source.local} on one of its {len(servers)} servers, and the lake "
            "does not know which of the cold rows came from there. Send it ON CLUSTER"
        )


async def _check_cluster(pair: TierPair, cluster: str, servers: int) -> None:
    if cluster == pair.source.topology.cluster:
        return
    local = pair.source.local
    having = f"view(SELECT 1 FROM system.tables WHERE {local.condition()})"
    select = f"SELECT count() FROM clusterAllReplicas({literal(cluster)}, {having})"
    if await pair.clickhouse.value(select, EXACT) != servers:
        raise HybridError(f"The cluster {cluster} is not made of the {servers} servers of {local}")


async def _check_subqueries(pair: TierPair, change: ColdChange) -> None:
    """Each shard evaluates them by itself, and the lake gets one answer."""
    if not change.subqueries or not pair.source.topology.cluster:
        return
    async with pair.servers() as servers:
        for subquery in change.subqueries:
            row = "cityHash64(formatRow('RowBinary', *))"
            select = f"SELECT toString(sum({row})) FROM (SELECT DISTINCT * FROM {subquery})"
            if len({(await server.rows(select))[0][0] for server in servers}) > 1:
                raise HybridError(
                    "Its subquery gives other rows on each shard, and the lake does not know "
                    "which shard a row came from. Read a Distributed table in it"
                )


async def _check_successors(run: MoverRun, change: ColdChange) -> None:
    definition = run.definition
    if _NO_UUID in run.pairs[0].source.uuids:
        raise HybridError(f"{change.table} has no UUID to be known by. Use an Atomic database")
    predicates = tuple(segment.where for segment in definition.segments)
    for name in change.successors or ():
        there = await run.deployment.read(name)
        if there and not fits(there, predicates):
            raise HybridError(f"{name} is tiered by other predicates than {change.table}")


async def _bring_back(run: MoverRun, pair: TierPair, rows: str) -> None:
    """The lake keeps its copies, so the next trim frees them again."""
    await carry_late_rows(run, pair)
    comparison = await pair.comparison()
    names = sorted(await comparison.cold_checksums(rows, checksum=False))
    if not names:
        return
    whole = comparison.holds([HotRange(name) for name in names])
    await _check_room(pair, whole)
    await bring_back(run, pair, whole, "", names)
    await _refuse_conflicts(pair)


async def _check_room(pair: TierPair, rows: str) -> None:
    assert pair.lake
    files = (await in_thread(pair.lake.contents)).data
    counts = await (await pair.comparison()).files_with(rows, files)
    needed = _ROOM * sum(
        files[path].file_size_in_bytes * count // files[path].record_count
        for path, count in counts.items()
    )
    async with pair.servers() as servers:
        needed //= len({server.shard for server in servers})
        for server in servers:
            try:
                [[free]] = await server.rows("SELECT toString(max(free_space)) FROM system.disks")
            except ClickHouseError as error:
                if is_denied(ClickHouseError(error.cause, "")):
                    return
                raise
            if int(free) < needed:
                raise HybridError(
                    f"Its cold rows must come back to the hot table first. That takes about "
                    f"{decimal(needed)} on {server.name}, which has {decimal(int(free))} free. "
                    "Do it for one partition at a time"
                )
