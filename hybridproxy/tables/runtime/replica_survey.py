"""One look at a replica for all tables. While nothing changes it is one small query."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import TableName
from hybridproxy.sql.quote import among
from hybridproxy.tables.column_identity import COLUMN_MUTATION
from hybridproxy.tables.ddl.objects import Inventory, survey
from hybridproxy.tables.dependents import READER_ENGINES, Reader, read_readers

_VERSION = "cityHash64(database, name, uuid, metadata_modification_time)"
# That time is in whole seconds, so an object may change again within the one that it shows.
_IS_RECENT = "metadata_modification_time >= now() - 1"
# What else a table's objects rest on: a database, a table or nothing for all, and a hash.
_SIGNS = (
    "SELECT database, table, cityHash64(toString(tuple(*))) FROM system.row_policies",
    "SELECT database, table, cityHash64(mutation_id) FROM system.mutations "
    f"WHERE {COLUMN_MUTATION}",
    "SELECT ifNull(database, ''), ifNull(table, ''), cityHash64(toString(tuple(*))) "
    "FROM system.grants WHERE is_partial_revoke",
    "SELECT '', '', cityHash64(toString(tuple(*))) FROM system.role_grants",
)
_SLOW_SECONDS = 60  # for grants that come and go, and for functions


class ReplicaSurvey:
    def __init__(self, replica: ClickHouse) -> None:
        self._replica = replica
        self.inventory: Inventory = {}  # replaced whole when anything in it changes
        self.signs: dict[tuple[str, str], int] = {}
        self.readers: list[Reader] = []
        self._versions: dict[TableName, int | None] = {}
        self._seen: tuple[object, ...] = ()
        self._readers_seen: object = None
        self._allowed, self._slow_at = "", -float("inf")

    async def look(
        self, hybrid: Collection[TableName], others: Collection[TableName], with_readers: bool
    ) -> None:
        if time.monotonic() - self._slow_at > _SLOW_SECONDS:
            self._allowed, self._readers_seen = await self._allowed_signs(), None
            self._slow_at = time.monotonic()
        ours = among("database", sorted({name.database for name in (*hybrid, *others)}))
        reads = READER_ENGINES if with_readers else "0"
        [[digest, recent, readers, signs]] = await self._replica.rows(
            f"SELECT sumIf({_VERSION}, {ours}), max({_IS_RECENT}), sumIf({_VERSION}, {reads}), "
            f"{self._allowed} FROM system.tables WHERE {ours} OR {reads}",
            QUIET,
        )
        self.signs = {(database, table): int(sign) for database, table, sign in signs}
        if (seen := (digest, len(hybrid), frozenset((*hybrid, *others)))) != self._seen:
            await self._update(ours, hybrid, others)
        if with_readers and readers != self._readers_seen:
            found = await read_readers(self._replica)
            self.readers = self.readers if found == self.readers else found
        self._seen, self._readers_seen = ((), None) if recent else (seen, with_readers and readers)

    async def _update(
        self, ours: str, hybrid: Collection[TableName], others: Collection[TableName]
    ) -> None:
        listed = await self._replica.rows(
            f"SELECT database, name, if({_IS_RECENT}, NULL, {_VERSION}) FROM system.tables "
            f"WHERE {ours}",
            QUIET,
        )
        exact, owners = {*hybrid, *others}, set(hybrid)
        versions = {
            name: version
            for database, table, version in listed
            if (name := TableName(database, table)) in exact or not owners.isdisjoint(name.prefixes)
        }
        known, inventory = self._versions, self.inventory
        changed = {n for n, version in versions.items() if not version or known.get(n) != version}
        fresh = await survey(self._replica, (), changed) if changed else {}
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
                await self._replica.execute(f"{select} LIMIT 1", QUIET)
                allowed.append(select)
        rows = " UNION ALL ".join(["SELECT '' AS d, '' AS t, toUInt64(0) AS sign", *allowed])
        summed = f"SELECT d, t, toString(sum(sign)) AS total FROM ({rows}) GROUP BY d, t"
        return f"(SELECT groupArray([d, t, total]) FROM ({summed}))"
