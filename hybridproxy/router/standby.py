"""Whether a server that does not usually get the queries would answer one as the usual one does.

That is asked of a standby, and of a listed server that is back after standbys may have taken rows.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError, brief
from hybridproxy.clickhouse.replication import CutOffError, wait_for_replicas
from hybridproxy.clickhouse.servers import Server
from hybridproxy.clickhouse.settings import PROMPT
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.readings import Reading
from hybridproxy.router.recent import Recent
from hybridproxy.router.request import QueryRequest
from hybridproxy.sql.engines import has_replication_log, is_lake
from hybridproxy.sql.mentions import mentions
from hybridproxy.sql.quote import literal
from hybridproxy.sql.statements import (
    classify,
    find_tables,
    only_reads,
    read_statement,
    without_data,
)
from hybridproxy.tables.ddl.marks import MARK
from hybridproxy.tables.dependents import Reader, read_readers
from hybridproxy.tables.runtime.registry import Registry

CATCH_UP_SECONDS = 3.0
_LISTING_SECONDS = 2
_TABLES = (
    f"SELECT database, name, engine, startsWith(comment, {literal(MARK)}) FROM system.tables "
    "WHERE database NOT IN ('system', 'information_schema', 'INFORMATION_SCHEMA', '')"
)
# They hold no rows of their own, so what they read decides.
_FORWARDING = ("View", "Distributed", "Dictionary", "Merge", "Alias", "Null")


@dataclass(frozen=True)
class _Holdings:
    """The tables of one server."""

    names: frozenset[TableName]
    replicated: frozenset[TableName]
    own: frozenset[TableName]  # another server's table of that name has other rows
    readers: dict[TableName, Reader]

    @classmethod
    async def of(cls, server: ClickHouse) -> _Holdings:
        names, replicated, own = set(), set(), set()
        for database, table, engine, is_ours in await server.rows(_TABLES, PROMPT):
            names.add(name := TableName(database, table))
            is_elsewhere = engine in _FORWARDING or (is_lake(engine) and engine != "File")
            if has_replication_log(engine):
                replicated.add(name)
            elif not is_ours and not is_elsewhere:
                own.add(name)
        readers = {each.name: each for each in await read_readers(server)}
        return cls(frozenset({*names, *readers}), frozenset(replicated), frozenset(own), readers)


class StandbyGate:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._holdings: Recent[_Holdings] = Recent(_LISTING_SECONDS)
        self._lags: dict[tuple[ClickHouse, TableName], Reading[str]] = {}

    async def objection(self, request: QueryRequest, is_standby: bool, is_legible: bool) -> str:
        """Why the request's replica must not run it, or nothing. Raises UnreachableError."""
        if is_standby and not is_legible:
            return "it cannot be told which tables the request names"
        try:
            return await self._objection(request, is_standby)
        except ClickHouseError as error:
            return brief(error)

    async def has_caught_up(self, url: str) -> bool:
        """Whether it has every row of the tiered tables that another replica had at the call."""
        registry = self._registry
        await registry.look()
        tiered = [name for name in registry.tables if registry.published(name)[0].is_replicated]
        if not tiered:
            return registry.has_learnt
        with contextlib.suppress(HybridError):
            server = registry.deployment.server_at(url)
            holdings = await _Holdings.of(server)
            tables = self._reached(holdings, tiered)
            return not await self._lag(server, tables & holdings.replicated)
        return False

    async def _objection(self, request: QueryRequest, is_standby: bool) -> str:
        text, registry = request.text, self._registry
        kind, statement = classify(text), read_statement(text, request.parameters)
        is_read = only_reads(text) and request.complete
        is_of_session = kind == "other" and statement.verb in ("SET", "USE")
        if kind == "kill" or is_of_session:
            return ""
        if is_standby and not is_read and kind != "insert":
            return "a standby takes only queries and inserts"
        server = registry.deployment.server_at(request.replica)
        holdings = await self._holdings.get(server, functools.partial(_Holdings.of, server))
        reached = self._reached(holdings, _named_in(request, holdings.names))
        if is_standby:
            await registry.call_up(request.replica)
            if own := sorted(reached & holdings.own):
                return f"{own[0]} is not replicated"
            for name in sorted(reached):
                is_tiered = name in registry.tables or name.all_rows in holdings.names
                if is_tiered and not registry.stands_in(request.replica, name):
                    return f"it lacks the current views of {name}"
        if not is_read and statement.query_at is None:
            return ""
        return await self._lag(server, reached & holdings.replicated)

    def _reached(self, holdings: _Holdings, named: Iterable[TableName]) -> set[TableName]:
        """Those tables, and all that they read."""
        reached, unread = set(), list(named)
        while unread:
            if (name := unread.pop()) in reached:
                continue
            reached.add(name)
            if reader := holdings.readers.get(name):
                unread += filter(reader.reads, holdings.names)
            for owner in self._registry.tables.keys() & {name, *name.prefixes}:
                definition, _ = self._registry.published(owner)
                unread += [owner, *definition.sources()]
        return reached

    async def _lag(self, server: ClickHouse, tables: Iterable[TableName]) -> str:
        """How it is behind in one of the tables, if it is. Queries share a look."""
        for table in sorted(tables):
            if (server, table) not in self._lags:
                look = functools.partial(self._look_at_lag, server, table)
                self._lags[server, table] = Reading(look, "")
            if lag := await self._lags[server, table].read():
                return lag
        return ""

    async def _look_at_lag(self, server: ClickHouse, table: TableName) -> str:
        # Rows that only a dead replica has will not come, so no second query waits for them.
        seconds = 0 if self._lags[server, table].last else CATCH_UP_SECONDS
        try:
            await wait_for_replicas(table, [Server(server.url, 1, server)], lambda _: None, seconds)
        except CutOffError:
            return f"it has no session in Keeper, and so may lack rows of {table}"
        except (UnreachableError, ClickHouseError):
            raise
        except HybridError:
            return f"it has yet to fetch rows of {table}"
        return ""


def _named_in(request: QueryRequest, tables: Iterable[TableName]) -> Iterator[TableName]:
    """It errs towards finding one. A bare name may lie in any database, unless one is given."""
    statement = without_data(request.text, request.parameters)
    text = "\n".join([statement, *request.parameters.values()])
    database = "" if request.in_session else request.database
    for table in tables:
        if mentions(statement, table, database):  # also by a pattern
            yield table
        elif table.name in text and find_tables(text, [table.name], {}):
            is_bare = re.search(rf'(?<![\w$.])(?<!\.[`"]){re.escape(table.name)}(?![\w$])', text)
            is_qualified = find_tables(text, [table.database], {})
            if is_qualified or (is_bare and database in ("", table.database)):
                yield table
