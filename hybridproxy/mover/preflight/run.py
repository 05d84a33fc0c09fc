"""Refuse what a mover could not do exactly, before it changes anything."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from hybridproxy.clickhouse.capabilities import has_grant
from hybridproxy.clickhouse.discovery import servers_at
from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.lock import HOLD_SETTINGS
from hybridproxy.clickhouse.replication import require_every_replica
from hybridproxy.clickhouse.servers import Server
from hybridproxy.clickhouse.settings import ANSWER_SECONDS, EXACT, QUIET
from hybridproxy.errors import HybridError, UnmovableError
from hybridproxy.iceberg import schema
from hybridproxy.model import TableName
from hybridproxy.mover.hot_table import HotTable, numbers_blocks
from hybridproxy.mover.pair import TierPair
from hybridproxy.sql.quote import literal, readable
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.validate.visibility import hidden_rows


async def check_upstream(deployment: Deployment, name: TableName) -> None:
    upstream = deployment.replicas_of(name).upstream
    for url in upstream.urls:
        names = await servers_at(upstream, url, ANSWER_SECONDS)
        if len(names) > 1:
            raise HybridError(
                f"{url} leads to several servers ({', '.join(sorted(names))}), as a load balancer "
                "does. Only of a Replicated table, whose servers are in a cluster, can it be told "
                "that none is missed, so nothing is moved. List the servers themselves under "
                "upstream.replicas."
            )
    for settings in (EXACT, HOLD_SETTINGS):
        try:
            await deployment.clickhouse.execute("SELECT 1", settings)
        except ClickHouseError as error:
            raise HybridError(
                f"The profile of the account {upstream.user} does not let it move rows: "
                f"{brief(error)}. Lift that constraint."
            ) from None


async def check_pair(pair: TierPair, predicate: str = "") -> None:
    """`predicate` is the one that the Iceberg segment is about to have."""
    source, name = pair.source, pair.definition.name
    for other, table in pair.deployment.config.hybrid_tables.items():
        claims = any(segment.iceberg == pair.cold.iceberg for segment in table.segments)
        if other != name and claims and not (pair.lake and pair.lake.ledger.sources):
            problem = f"{pair.cold.label} is also named by {other}. Give each its own."
            raise TableError(name, problem, "segments", pair.definition.index(pair.cold))
    if source.replicated and not source.has_replication_log:
        why = (
            f"it is a {source.engine.engine}, of whose servers it cannot be told whether each has "
            "every row"
        )
        raise UnmovableError(source.table, why)
    schema.check(source, pair.lake.table if pair.lake else None, pair.fields)
    if source.merging.mode:
        await source.check_predicate(pair.clickhouse, predicate or pair.cold_predicate)
    if not await has_grant(pair.clickhouse, "SELECT ON system.row_policies"):
        user = readable(pair.deployment.config.upstream.user)
        why = (
            f"their row policies cannot be read. Run: GRANT SELECT ON system.row_policies TO {user}"
        )
        raise UnmovableError(source.table, why)
    if rows := await hidden_rows(pair.clickhouse, source.table):
        user = pair.deployment.config.upstream.user
        raise UnmovableError(
            source.table,
            f"a row policy hides {rows:,} of them from the account {user}. Run: CREATE ROW POLICY "
            f"hybridproxy ON {source.local.sql} USING 1 TO {readable(user)}",
        )
    if source.has_replication_log:
        await _check_replicated(pair)
    else:
        await _check_twins(pair, predicate or pair.cold_predicate)


async def check_trim_rights(pair: TierPair) -> None:
    local, user = pair.source.local, pair.deployment.config.upstream.user
    grant = f"ALTER DELETE, INSERT ON {'.'.join(map(readable, local))}"
    if not await has_grant(pair.clickhouse, grant):
        problem = f"trim needs a grant. Run: GRANT {grant} TO {readable(user)}"
        raise TableError(pair.definition.name, problem)
    async with pair.servers():
        pass


async def _check_replicated(pair: TierPair) -> None:
    """Also notes whether every replica numbers its blocks, since settings are each one's own."""
    source = pair.source
    async with pair.servers() as servers:
        await require_every_replica(source.local, servers)
        pair.source = replace(source, numbers_blocks=await all_number_blocks(source, servers))


async def all_number_blocks(source: HotTable, servers: Sequence[Server]) -> bool:
    engine = f"SELECT engine_full FROM system.tables WHERE {source.local.condition()}"
    engines = [text for server in servers for [text] in await server.rows(engine)]
    return all(map(numbers_blocks, engines))


async def _check_twins(pair: TierPair, predicate: str) -> None:
    """Without a common log, whichever server a query picks must hold the same cold rows."""
    source, cluster = pair.source, pair.source.topology.cluster
    replicas = len(pair.replicas.urls)
    if cluster:
        most = f"SELECT max(replica_num) FROM system.clusters WHERE cluster = {literal(cluster)}"
        replicas = await pair.clickhouse.value(most, QUIET)
    if replicas < 2:
        return
    counts = (
        f"SELECT toString({source.hot_range_id}) AS _hp_range, toString(count()) "
        f"{source.merging.stored_rows(source.local.sql, predicate)} GROUP BY _hp_range"
    )
    async with pair.servers() as servers:
        for attempt in range(3):  # an insert may be on its way to the others
            await asyncio.sleep(attempt)
            held: dict[int, dict[str, set[tuple[str, ...]]]] = defaultdict(dict)
            for server in servers:
                held[server.shard][server.name] = set(map(tuple, await server.rows(counts)))
            differing = {
                (shard, name)
                for shard, each in held.items()
                for name, _ in set.union(*each.values()) - set.intersection(*each.values())
            }
            if not differing:
                return
            # They also differ while one of them has a mutation to do.
            ranges = await (await pair.comparison(predicate)).ranges()
            await pair.row_changes(ranges).wait(say=lambda _: None)
    shard, name = min(differing)
    raise HybridError(
        f"The replicas of shard {shard} differ in partition {name} of {source.local} "
        f"({', '.join(held[shard])}). Nothing is moved or trimmed until they agree."
    )
