"""Bring trimmed rows back into the hot table, so that a watermark can move to an earlier value.

The ledger records a staging table, which is then made on each shard, filled and verified. A second
commit counts its rows as hot, and their partitions are moved over, which fires no materialized
view. After a kill, the next mover drops the table before that commit, and moves the rest after it.
"""

from __future__ import annotations

from collections.abc import Collection

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.servers import Server
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.clickhouse.table_functions import TableFunction
from hybridproxy.clickhouse.topology import engine_of
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import RowsStaged, StagingDropped, StagingPlanned
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.ledger.state import RangeRecord
from hybridproxy.model import Checksum, TableName
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.mover.mutation import OWN_SETTINGS, on_each
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.comparison import Comparison
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.rewrite.like_hot import staging_definition
from hybridproxy.mover.rewrite.scratch import LOADING
from hybridproxy.mover.run import MoverRun
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.tables.ttl import ttls_of

_MARK = "hybridproxy staging"
_ATTACH = {**OWN_SETTINGS, "alter_sync": "2"}
_INSERT = {**LOADING, "distributed_foreground_insert": "1"}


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
    key = await _sharding_key(pair)
    assert pair.lake
    source, lake = pair.source, pair.lake
    staging = source.local._replace(name=f"{source.local.name}__restoring_{lake.run}")
    pair.ledger.apply(StagingPlanned(staging.name))
    await in_thread(lake.save)
    run.progress.step(f"Bringing rows back to {source.table}", total.rows)
    async with pair.servers() as servers:
        await on_each(servers, lambda server: _create(run, pair, server, staging))
        for select, checksum in lacking.values():
            await _insert(pair, servers, staging, select, key)
            run.progress.advance(checksum.rows)
        found = await _staged(source, servers, staging)
    if found != total:
        await drop_staging(pair)
        raise HybridError(
            f"{total.rows:,} rows of {lake.name} read back from ClickHouse as {found.rows:,}, "
            "or with other values. Nothing was changed."
        )
    run.check_lock()
    staged = {name: checksum for name, (_, checksum) in lacking.items()}
    pair.ledger.apply(RowsStaged(staging.name, staged, cold_then, pair.circumstances))
    await in_thread(lake.save)
    await finish_restore(run, pair)
    return total.rows


async def rows_to_bring_back(pair: TierPair, rows: str) -> int:
    """Count them, and refuse what `bring_back` would refuse."""
    lacking = await _lacking(pair, await pair.comparison(rows))
    if lacking:
        await _sharding_key(pair)
    return sum(checksum.rows for _, checksum in lacking.values())


async def _refuse_twins(pair: TierPair, ranges: Collection[str]) -> None:
    """A row that has come since the carrying and equals a trimmed one was taken for its copy."""
    if changed := (await review(pair)).not_comparable.intersection(ranges):
        raise HybridError(
            f"Partition {min(changed)} of {pair.source.table} has changed during the move back, "
            "so no row was brought back. Move again."
        )


async def finish_restore(run: MoverRun, pair: TierPair) -> None:
    source, restore = pair.source, pair.ledger.restore
    assert restore and pair.lake
    staging = source.local._replace(name=restore.staging)
    await run.let_proxies_follow()
    async with pair.servers() as servers:
        holders = await _holders(source, servers, staging)

        async def attach(server: Server) -> None:
            for partition in holders.get(server.name, ()):
                which, local = f"PARTITION ID {literal(partition)}", source.local.sql
                # A MOVE happens once. A Replicated table takes none, but drops a repeated ATTACH.
                for statement in (
                    [
                        f"ALTER TABLE {local} ATTACH {which} FROM {staging.sql}",
                        f"ALTER TABLE {staging.sql} DROP {which}",
                    ]
                    if source.replicated
                    else [f"ALTER TABLE {staging.sql} MOVE {which} TO TABLE {local}"]
                ):
                    await server.execute(statement, _ATTACH)

        await on_each(servers, attach)
        await on_each(servers, lambda server: _drop_staging(server, source))
    pair.ledger.apply(StagingDropped())
    await in_thread(pair.lake.save)


async def drop_staging(pair: TierPair) -> None:
    """Drop every staging table of the hot table, also those that the ledger does not name."""
    assert not pair.ledger.restore  # or its rows would count as hot
    async with pair.servers() as servers:
        await on_each(servers, lambda server: _drop_staging(server, pair.source))
    if pair.lake and pair.ledger.staging:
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
                    f"in the way. Free them first: hybridproxy trim {name}"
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


async def _create(run: MoverRun, pair: TierPair, server: Server, staging: TableName) -> None:
    source = pair.source
    await _drop_staging(server, source)
    if pair.cold.access:
        await _close_to_others(run, server, staging)
    create = f"CREATE TABLE {staging.sql} {staging_definition(source)} COMMENT {literal(_MARK)}"
    await server.execute(create, {})


async def _close_to_others(run: MoverRun, server: Server, staging: TableName) -> None:
    """The hot table's row policies and grants do not cover the staging table."""
    only_us = f"currentUser() = {literal(run.deployment.config.upstream.user)}"
    try:
        await server.execute(
            f"CREATE ROW POLICY OR REPLACE {identifier(_MARK)} ON {staging.sql} "
            f"USING {only_us} TO ALL",
            {},
        )
    except ClickHouseError as error:
        run.progress.note(
            f"Warning: until the move ends, whoever may read all of {staging.database} on "
            f"{server.name} can read {staging.name}, since it gets no row policy: {brief(error)}."
        )


async def _drop_staging(server: Server, source: HotTable) -> None:
    database = f"database = {literal(source.local.database)}"
    prefix = literal(f"{source.local.name}__restoring_")
    for [name] in await server.rows(
        f"SELECT name FROM system.tables WHERE {database} AND startsWith(name, {prefix}) "
        f"AND comment = {literal(_MARK)}"
    ):
        # Without SYNC its files would stay for minutes, which an erasure cannot allow.
        staging = source.local._replace(name=name)
        await server.execute(f"DROP TABLE IF EXISTS {staging.sql} SYNC", OWN_SETTINGS)
    for [name] in await server.rows(
        f"SELECT table FROM system.row_policies WHERE {database} AND startsWith(table, {prefix}) "
        f"AND short_name = {literal(_MARK)}"
    ):
        staging = source.local._replace(name=name)
        await server.execute(f"DROP ROW POLICY IF EXISTS {identifier(_MARK)} ON {staging.sql}", {})


async def _sharding_key(pair: TierPair) -> str:
    """Without one the writers chose the shard, and the lake does not record which."""
    source = pair.source
    if not source.topology.cluster:
        return ""
    engine = TableFunction.parse((await engine_of(pair.clickhouse, source.table)).engine_full)
    if len(engine.arguments) > 3:
        return engine.arguments[3]
    if source.merging.mode and len(source.uuids) > 1:
        raise HybridError(
            f"{source.table} has no sharding key, so a row could come back to another shard than "
            f"its later versions go to, and {source.engine.engine} would never merge them. Create "
            f"it again with the key that the writers use: Distributed({', '.join(engine.arguments)}"
            ", KEY). Then move again."
        )
    return f"cityHash64({', '.join(source.sorting_key) or 'rand()'})"


async def _insert(
    pair: TierPair, servers: list[Server], staging: TableName, rows: str, key: str
) -> None:
    source, names = pair.source, pair.source.merging.names
    if not source.topology.cluster:
        for server in servers[:1] if source.replicated else servers:
            statement = f"INSERT INTO {staging.sql} ({names}) SELECT {names} {rows}"
            await server.clickhouse.execute(statement, _INSERT)
        return
    target = (
        f"cluster({literal(source.topology.cluster)}, {', '.join(map(literal, staging))}, {key})"
    )
    await pair.clickhouse.execute(
        f"INSERT INTO FUNCTION {target} ({names}) SELECT {names} {rows}", _INSERT
    )


async def _holders(
    source: HotTable, servers: list[Server], staging: TableName
) -> dict[str, list[str]]:
    """The staged partitions of each server. Of a Replicated table, one replica gives each."""
    select = f"SELECT DISTINCT partition_id FROM system.parts WHERE {staging.condition('table')}"
    holders: dict[str, list[str]] = {}
    for server in servers:
        peers = [each.name for each in servers if each.shard == server.shard and source.replicated]
        given = {partition for peer in peers for partition in holders.get(peer, ())}
        found = await server.rows(f"{select} AND active AND rows")
        holders[server.name] = [partition for [partition] in found if partition not in given]
    return holders


async def _staged(source: HotTable, servers: list[Server], staging: TableName) -> Checksum:
    """A shard's rows are on each of its replicas, or with internal_replication on one."""
    rows = source.merging.stored_rows(staging.sql, "1")
    select = (
        f"SELECT toString(_partition_id), toString(count()), toString(sum({source.hash})) {rows} "
        "GROUP BY _partition_id"
    )
    found = {
        (server.shard, partition, Checksum(int(count), int(total)))
        for server in servers
        for partition, count, total in await server.rows(select)
    }
    return sum((checksum for _, _, checksum in found), Checksum())
