"""One look at a replica for all tables. While nothing changes it is one small query."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import PROMPT
from hybridproxy.model import TableName
from hybridproxy.sql.quote import among
from hybridproxy.tables.ddl.objects import Inventory, survey
from hybridproxy.tables.dependents import (
    READER_ENGINES,
    Reader,
    read_reading_functions,
    read_reading_tables,
)
from hybridproxy.tables.discovery import find_owners
from hybridproxy.tables.witness.testimony import UNMARKED_MUTATION

_VERSION = "cityHash64(database, name, uuid, metadata_modification_time)"
# That time is in whole seconds, so an object may change again within the one that it shows.
_IS_RECENT = "metadata_modification_time >= now() - 1"
# What else a table's objects rest on: a database, a table or nothing for all, and a hash.
_SIGNS = (
    "SELECT database, table, cityHash64(toString(tuple(*))) FROM system.row_policies",
    "SELECT database, table, cityHash64(mutation_id) FROM system.mutations "
    f"WHERE {UNMARKED_MUTATION}",
    "SELECT '', '', cityHash64(toString(tuple(*))) FROM system.grants "
    "WHERE toString(access_type) IN ('SELECT', 'ALL', 'ACCESS MANAGEMENT', 'CREATE ROW POLICY')",
    "SELECT '', '', cityHash64(toString(tuple(*))) FROM system.role_grants",
)
_SLOW_SECONDS = 60  # for grants that come and go, and for functions


class ReplicaSurvey:
    def __init__(self, replica: ClickHouse) -> None:
        self._replica = replica
        self.inventory: Inventory = {}  # replaced whole when anything in it changes
        self.signs: dict[tuple[str, str], int] = {}
        self.owners: frozenset[TableName] = frozenset()  # the tables that have published objects
        self.readers: list[Reader] = []
        self.turned_up: dict[str, TableName] = {}  # the tables that were sought, by their UUIDs
        self._versions: dict[TableName, int | None] = {}
        self._seen: tuple[object, ...] = ()
        self._views_seen: object = None
        self._reading_tables: list[Reader] | None = None  # as they were when functions were read
        self._allowed, self._slow_at = "", -float("inf")

    async def look(
        self,
        in_file: Collection[TableName],
        others: Collection[TableName],
        with_readers: bool,
        sought: Collection[str],
    ) -> None:
        """The `sought` UUIDs are those of tables in place that no longer bear their names."""
        if time.monotonic() - self._slow_at > _SLOW_SECONDS:
            self._allowed, self._views_seen = await self._allowed_signs(), None
            self._slow_at, self._reading_tables = time.monotonic(), None
        hybrid = {*in_file, *self.owners}
        is_sought = among("toString(uuid)", sorted(sought))
        [[digest, recent, views, signs, turned_up]] = await self._replica.rows(
            f"SELECT sumIf({_VERSION}, {_in_databases_of(hybrid, others)}) AS digest, "
            f"max({_IS_RECENT}), sumIf({_VERSION}, {READER_ENGINES}), {self._allowed}, "
            f"groupArrayIf([toString(uuid), database, name], {is_sought}) FROM system.tables "
            f"WHERE {_in_databases_of(hybrid, others)} OR {READER_ENGINES} OR {is_sought}",
            PROMPT,
        )
        self.signs = {(database, table): int(sign) for database, table, sign in signs}
        self.turned_up = {uuid: TableName(database, name) for uuid, database, name in turned_up}
        views_seen = views, with_readers
        if views_seen != self._views_seen:
            self.owners = await find_owners(self._replica)
            hybrid = {*in_file, *self.owners}
            if with_readers:
                await self._read_readers()
            else:
                self.readers, self._reading_tables = [], None
        seen = digest, frozenset(hybrid), frozenset(others)
        if seen != self._seen:
            await self._update(_in_databases_of(hybrid, others), hybrid, others)
        self._seen, self._views_seen = ((), None) if recent else (seen, views_seen)

    async def _read_readers(self) -> None:
        """As a rule, the views that have changed are our own."""
        tables = await read_reading_tables(self._replica)
        if tables != self._reading_tables:
            self.readers = [*tables, *await read_reading_functions(self._replica)]
            self._reading_tables = tables

    async def _update(
        self, ours: str, hybrid: Collection[TableName], others: Collection[TableName]
    ) -> None:
        listed = await self._replica.rows(
            f"SELECT database, name, if({_IS_RECENT}, NULL, {_VERSION}) FROM system.tables "
            f"WHERE {ours}",
            PROMPT,
        )
        exact, owners = {*hybrid, *others}, set(hybrid)
        versions = {
            name: version
            for database, table, version in listed
            if (name := TableName(database, table)) in exact or not owners.isdisjoint(name.prefixes)
        }
        known, inventory = self._versions, self.inventory
        changed = {n for n, version in versions.items() if not version or known.get(n) != version}
        fresh = await survey(self._replica, (), changed, PROMPT) if changed else {}
        found = {n: each for n, each in inventory.items() if n in versions and n not in changed}
        # An object that is the same keeps its identity, and so what has been parsed of it.
        found |= {
            n: inventory[n] if inventory.get(n) == e else e
            for n, e in fresh.items()
            if n in versions
        }
        self._versions, self.inventory = versions, inventory if found == inventory else found

    async def _allowed_signs(self) -> str:
        allowed = []
        for select in _SIGNS:
            with contextlib.suppress(ClickHouseError):
                await self._replica.execute(f"{select} LIMIT 1", PROMPT)
                allowed.append(select)
        rows = " UNION ALL ".join(["SELECT '' AS d, '' AS t, toUInt64(0) AS sign", *allowed])
        summed = f"SELECT d, t, toString(sum(sign)) AS total FROM ({rows}) GROUP BY d, t"
        return f"(SELECT groupArray([d, t, total]) FROM ({summed}))"


def _in_databases_of(*groups: Collection[TableName]) -> str:
    return among("database", sorted({name.database for group in groups for name in group}))
