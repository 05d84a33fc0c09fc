"""The scratch table of a move back, whose parts become the hot table's.

It must outlast a kill, since the ledger counts its rows as hot once they are verified. So it is an
ordinary table on each server, which the ledger names before it is made.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.servers import Server
from hybridproxy.clickhouse.table_functions import TableFunction
from hybridproxy.clickhouse.topology import engine_of
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import StagingDropped
from hybridproxy.model import Checksum, TableName
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.mover.mutation import OWN_SETTINGS, on_each
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.rewrite.like_hot import staging_definition
from hybridproxy.mover.rewrite.scratch import LOADING
from hybridproxy.sql.quote import identifier, literal

_MARK = "hybridproxy staging"
_ATTACH = {**OWN_SETTINGS, "alter_sync": "2"}
_INSERT = {**LOADING, "distributed_foreground_insert": "1"}


def staging_name(source: HotTable, run: str) -> str:
    return f"{source.local.name}__restoring_{run}"


@dataclass(frozen=True)
class Staging:
    pair: TierPair
    servers: list[Server]
    name: str

    @property
    def table(self) -> TableName:
        return self.pair.source.local._replace(name=self.name)

    async def create(self, warn: Callable[[str], None]) -> None:
        source = self.pair.source
        definition = f"{staging_definition(source)} COMMENT {literal(_MARK)}"

        async def create(server: Server) -> None:
            await _drop_all(server, source)
            if self.pair.cold.access:
                await self._close_to_others(server, warn)
            await server.execute(f"CREATE TABLE {self.table.sql} {definition}", {})

        await on_each(self.servers, create)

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
        """A shard's rows are on each of its replicas, or with internal_replication on one."""
        source = self.pair.source
        select = (
            f"SELECT toString(_partition_id), toString(count()), toString(sum({source.hash})) "
            f"{source.merging.stored_rows(self.table.sql, '1')} GROUP BY _partition_id"
        )
        found = {
            (server.shard, partition, Checksum(int(count), int(total)))
            for server in self.servers
            for partition, count, total in await server.rows(select)
        }
        return sum((checksum for _, _, checksum in found), Checksum())

    async def hand_over(self) -> None:
        """Move what partitions are left into the hot table, and drop this one."""
        holders = await self._holders()

        async def attach(server: Server) -> None:
            for partition in holders[server.name]:
                for statement in self._attaching(partition):
                    await server.execute(statement, _ATTACH)

        await on_each(self.servers, attach)
        await on_each(self.servers, lambda server: _drop_all(server, self.pair.source))

    def _attaching(self, partition: str) -> list[str]:
        """A MOVE happens once. A Replicated table takes none, but drops a repeated ATTACH."""
        which, staging = f"PARTITION ID {literal(partition)}", self.table.sql
        local = self.pair.source.local.sql
        if not self.pair.source.replicated:
            return [f"ALTER TABLE {staging} MOVE {which} TO TABLE {local}"]
        return [
            f"ALTER TABLE {local} ATTACH {which} FROM {staging}",
            f"ALTER TABLE {staging} DROP {which}",
        ]

    async def _holders(self) -> dict[str, list[str]]:
        """The staged partitions of each server. Of a Replicated table, one replica gives each."""
        select = (
            "SELECT DISTINCT partition_id FROM system.parts "
            f"WHERE {self.table.condition('table')} AND active AND rows"
        )
        holders: dict[str, list[str]] = {}
        given: set[tuple[int, str]] = set()  # by shard
        for server in self.servers:
            found = [partition for [partition] in await server.rows(select)]
            holders[server.name] = [each for each in found if (server.shard, each) not in given]
            if self.pair.source.replicated:
                given |= {(server.shard, each) for each in found}
        return holders

    async def _close_to_others(self, server: Server, warn: Callable[[str], None]) -> None:
        """The hot table's row policies and grants do not cover this one."""
        only_us = f"currentUser() = {literal(self.pair.deployment.config.upstream.user)}"
        try:
            await server.execute(
                f"CREATE ROW POLICY OR REPLACE {identifier(_MARK)} ON {self.table.sql} "
                f"USING {only_us} TO ALL",
                {},
            )
        except ClickHouseError as error:
            warn(
                f"Warning: until the move ends, whoever may read all of {self.table.database} on "
                f"{server.name} can read {self.name}, since it gets no row policy: {brief(error)}."
            )


async def drop_staging(pair: TierPair) -> None:
    """Drop every staging table of the hot table, also those that the ledger does not name."""
    assert not pair.ledger.restore  # or its rows would count as hot
    async with pair.servers() as servers:
        await on_each(servers, lambda server: _drop_all(server, pair.source))
    if pair.lake and pair.ledger.staging:
        pair.ledger.apply(StagingDropped())
        await in_thread(pair.lake.save)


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
