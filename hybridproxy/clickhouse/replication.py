"""Whether the replicas of a Replicated table are all known, and have what the others had."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.servers import Server
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.clickhouse.waiting import Pending, wait_while
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.sql.quote import literal

STANDSTILL_SECONDS = 30.0
PATIENCE_SECONDS = 1800.0
# The entries of the queue that bring rows or take them. A merge changes none.
_BRINGS_ROWS = "type IN ('GET_PART', 'ATTACH_PART', 'DROP_RANGE', 'DROP_PART', 'REPLACE_RANGE')"
# What system.replicas would read from Keeper is then zero or empty, with no error.
_IS_CUT_OFF = "toString(is_readonly OR is_session_expired OR zookeeper_exception != '')"
_ADVICE = "Nothing is lost. See system.replication_queue there, and run the command again."
_SETTINGS = {**EXACT, **QUIET}


class CutOffError(HybridError):
    def __init__(self, table: TableName, server: Server) -> None:
        super().__init__(
            f"{table} on {server.name} is read-only, as it is without a session in Keeper. "
            "Run the command again when it can be written."
        )


async def is_replicated_database(server: Server | ClickHouse, table: TableName) -> bool:
    """Such a database passes DDL and mutations on to all its servers, of every shard."""
    select = f"SELECT engine FROM system.databases WHERE name = {literal(table.database)}"
    return await server.rows(select) == [["Replicated"]]


async def require_every_replica(table: TableName, servers: Sequence[Server]) -> None:
    """Raises unless each replica that Keeper knows is one of the servers, and can be written."""
    select = (
        f"SELECT replica_name, {_IS_CUT_OFF}, arrayJoin(arrayPushBack("
        "mapKeys(replica_is_active), replica_name)), zookeeper_path "
        f"FROM system.replicas WHERE {table.condition('table')}"
    )
    reached, known = set(), set()
    for server in servers:
        if not (rows := await server.rows(select)):
            raise HybridError(f"{server.name} is listed as a replica, but has none of {table}.")
        for own_name, is_cut_off, name, path in rows:
            if is_cut_off == "1":
                raise CutOffError(table, server)
            reached.add((own_name, path))
            known.add((name, path))
    if missing := sorted(known - reached):
        raise HybridError(
            f"Replica {missing[0][0]} of {table} is down, has just joined, is in none of this "
            "server's clusters, or cannot be reached from here. Start it, or list its URL under "
            "upstream.replicas, and run the command again. If it is gone for good, run: "
            f"SYSTEM DROP REPLICA {literal(missing[0][0])} FROM TABLE {table.sql}"
        )


async def wait_for_replicas(
    table: TableName,
    servers: Sequence[Server],
    say: Callable[[str], None],
    seconds: float = PATIENCE_SECONDS,
) -> None:
    """Wait until each server has the rows of every insert that has been acknowledged by now."""
    any_part = f"SELECT name FROM system.parts WHERE {table.condition('table')} LIMIT 1"
    with_rows = {server.shard for server in servers if await server.rows(any_part, _SETTINGS)}
    for server in servers:
        await wait_while(
            _Backlog(table, server, server.shard in with_rows).look,
            say,
            standstill=STANDSTILL_SECONDS,
            seconds=seconds,
            advice=_ADVICE,
        )


class _Backlog:
    """What one replica has yet to do of the log as it was at the first look."""

    def __init__(self, table: TableName, server: Server, has_rows: bool) -> None:
        self._table, self._server, self._has_rows = table, server, has_rows
        self._ours = table.condition("table")
        self._log_end: int | None = None
        self._entries: set[str] | None = None  # of its queue, once it has read that far

    async def look(self) -> Pending | None:
        if not (left := await self._left()):
            return None
        fetching = f"SELECT result_part_name FROM system.replicated_fetches WHERE {self._ours}"
        awaited = f"{self._server.name} to catch up with the other replicas of {self._table}"
        return Pending(awaited, left, bool(await self._server.rows(fetching, _SETTINGS)))

    async def _left(self) -> int:
        if unread := await self._unread():
            return unread
        queued = (
            f"SELECT node_name FROM system.replication_queue WHERE {self._ours} AND {_BRINGS_ROWS}"
        )
        names = {name for [name] in await self._server.rows(queued, _SETTINGS)}
        self._entries = names if self._entries is None else self._entries & names
        return len(self._entries)

    async def _unread(self) -> int:
        """How many entries of the log have yet to reach its queue."""
        rows = await self._server.rows(
            f"SELECT toString(log_max_index), toString(log_pointer), {_IS_CUT_OFF} "
            f"FROM system.replicas WHERE {self._ours}",
            _SETTINGS,
        )
        # Without a session its queue is emptied too, which must not pass for having caught up.
        last, pointer, is_cut_off = rows[0] if rows else ("0", "0", "1")
        if is_cut_off == "1":
            raise CutOffError(self._table, self._server)
        if self._log_end is None:
            # The last entry of an empty log reads as 0 too.
            self._log_end = int(last) + 1 if int(last) or self._has_rows else 0
        return max(self._log_end - int(pointer), 0)
