"""The scratch table of a move back, whose parts become the hot table's.

It must outlast a kill, since the ledger counts its rows as hot once they are verified. So it is an
ordinary table on each server, which the ledger names before it is made.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.replication import is_replicated_database, wait_for_replicas
from hybridproxy.clickhouse.servers import Server
from hybridproxy.clickhouse.table_functions import TableFunction
from hybridproxy.clickhouse.topology import engine_of
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import StagingDropped
from hybridproxy.model import Checksum, TableName
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.mover.mutation import OWN_SETTINGS, leaders, on_each
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.rewrite.like_hot import staging_definition
from hybridproxy.mover.rewrite.scratch import LOADING
from hybridproxy.sql.engines import is_replicated
from hybridproxy.sql.quote import identifier, literal

_MARK = "hybridproxy staging"
_MOVE = {**OWN_SETTINGS, "alter_sync": "1"}
_INSERT = {**LOADING, "distributed_foreground_insert": "1"}


def staging_name(source: HotTable, run: str) -> str:
    return f"{source.local.name}__restoring_{run}"


@dataclass(frozen=True)
class Staging:
    pair: TierPair
    servers: list[Server]
    name: str
    say: Callable[[str], None]  # is given warnings, and told what it waits for

    @property
    def table(self) -> TableName:
        return self.pair.source.local._replace(name=self.name)

    async def create(self) -> None:
        source, servers = self.pair.source, self.servers
        await _drop_everywhere(servers, source)
        if self.pair.cold.access:
            await on_each(servers, self._close_to_others)
        if await is_replicated_database(servers[0], source.local):
            await self._create_on(servers[0], ())  # the database gives the path, and passes it on
            return
        for server in servers:
            await self._create_on(server, await self._replication(server))

    async def _create_on(self, server: Server, replication: Sequence[str]) -> None:
        definition = staging_definition(self.pair.source, replication)
        statement = f"CREATE TABLE {self.table.sql} {definition} COMMENT {literal(_MARK)}"
        await server.execute(statement, {})

    async def _replication(self, server: Server) -> list[str]:
        """The staging table of a Replicated table has the same replicas, under a path beside it."""
        source = self.pair.source
        if not source.has_replication_log:
            return []
        [[keeper, path, replica]] = await server.rows(
            "SELECT zookeeper_name, zookeeper_path, replica_name FROM system.replicas "
            f"WHERE {source.local.condition('table')}"
        )
        path += self.name.removeprefix(source.local.name)
        return [literal(path if keeper == "default" else f"{keeper}:{path}"), literal(replica)]

    async def load(self, rows: str, key: str) -> None:
        """`rows` begins with FROM, and `key` is the sharding key."""
        source, names = self.pair.source, self.pair.source.merging.names
        select = f"({names}) SELECT {names} {rows}"
        if cluster := source.topology.cluster:
            target = f"cluster({', '.join(map(literal, (cluster, *self.table)))}, {key})"
            await self.pair.clickhouse.execute(f"INSERT INTO FUNCTION {target} {select}", _INSERT)
            return
        for server in self.servers[:1] if source.replicated else self.servers:
            await server.clickhouse.execute(f"INSERT INTO {self.table.sql} {select}", _INSERT)

    async def checksum(self) -> Checksum:
        """A shard's rows are on each of its servers, or with internal_replication on one."""
        source = self.pair.source
        await self._wait_for_replicas(self.table)
        select = (
            f"SELECT toString(_partition_id), toString(count()), toString(sum({source.hash})) "
            f"{source.merging.stored_rows(self.table.sql, '1')} GROUP BY _partition_id"
        )
        found = {
            (server.shard, partition, Checksum(int(count), int(total)))
            for server in leaders(source, self.servers)
            for partition, count, total in await server.rows(select)
        }
        return sum((checksum for _, _, checksum in found), Checksum())

    async def hand_over(self) -> None:
        """Move what partitions are left into the hot table, and drop this one.

        A MOVE takes the partition out of this table, so none can arrive twice.
        """
        source = self.pair.source
        staged = (
            "SELECT DISTINCT partition_id FROM system.parts "
            f"WHERE {self.table.condition('table')} AND active AND rows"
        )
        await self._wait_for_replicas(self.table)
        if source.replicated:
            await self._attach_from_plain_table(staged)
        for server in leaders(source, self.servers):
            for [partition] in await server.rows(staged):
                command = f"MOVE PARTITION ID {literal(partition)} TO TABLE {source.local.sql}"
                await server.execute(f"ALTER TABLE {self.table.sql} {command}", _MOVE)
        await self._wait_for_replicas(source.local)
        await _drop_everywhere(self.servers, source)

    async def _attach_from_plain_table(self, staged: str) -> None:
        """Version 2 of the ledger may name a staging table that is not Replicated, from which no
        partition can be moved. One replica gives each, and ClickHouse drops a repeated ATTACH."""
        local, staging = self.pair.source.local.sql, self.table.sql
        engine = f"SELECT engine FROM system.tables WHERE {self.table.condition()}"
        given: set[tuple[int, str]] = set()
        for server in self.servers:
            if any(is_replicated(name) for [name] in await server.rows(engine)):
                return
            for [partition] in await server.rows(staged):
                which = f"PARTITION ID {literal(partition)}"
                if (server.shard, partition) not in given:
                    await server.execute(
                        f"ALTER TABLE {local} ATTACH {which} FROM {staging}", _MOVE
                    )
                await server.execute(f"ALTER TABLE {staging} DROP {which}", _MOVE)
                given.add((server.shard, partition))

    async def _wait_for_replicas(self, table: TableName) -> None:
        """On the servers that have it: a command that was cut short may have dropped some."""
        select = f"SELECT replica_name FROM system.replicas WHERE {table.condition('table')}"
        if self.pair.source.has_replication_log:
            having = [server for server in self.servers if await server.rows(select)]
            await wait_for_replicas(table, having, self.say)

    async def _close_to_others(self, server: Server) -> None:
        """The hot table's row policies and grants do not cover this one."""
        only_us = f"currentUser() = {literal(self.pair.deployment.config.upstream.user)}"
        try:
            await server.execute(
                f"CREATE ROW POLICY OR REPLACE {identifier(_MARK)} ON {self.table.sql} "
                f"USING {only_us} TO ALL",
                {},
            )
        except ClickHouseError as error:
            self.say(
                f"Warning: until the move ends, whoever may read all of {self.table.database} on "
                f"{server.name} can read {self.name}, since it gets no row policy: {brief(error)}."
            )


async def drop_staging(pair: TierPair) -> None:
    """Drop every staging table of the hot table, also those that the ledger does not name."""
    assert not pair.ledger.restore  # or its rows would count as hot
    async with pair.servers() as servers:
        await _drop_everywhere(servers, pair.source)
    if pair.lake and pair.ledger.staging:
        pair.ledger.apply(StagingDropped())
        await in_thread(pair.lake.save)


async def _drop_everywhere(servers: Sequence[Server], source: HotTable) -> None:
    """In turn, since a Replicated database passes a DROP on."""
    for server in servers:
        await _drop_all(server, source)


async def _drop_all(server: Server, source: HotTable) -> None:
    database = f"database = {literal(source.local.database)}"
    prefix = literal(staging_name(source, run=""))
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


async def sharding_key(pair: TierPair) -> str:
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
