"""What the proxy's own account learns from one replica, for the planner."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import GONE, ClickHouseError, Code
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner import functions
from hybridproxy.planner.context import SegmentKey
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.domain import Hyperrectangles
from hybridproxy.planner.prune.hyperrectangles import find_hyperrectangles
from hybridproxy.readings import Reading
from hybridproxy.router.probe_cache import LIFETIME, ProbeCache
from hybridproxy.router.recent import Recent
from hybridproxy.tables.access import POLICIES, Policy

log = logging.getLogger(__name__)

_QUOTAS_SECONDS = 5
_QUOTAS = (
    "SELECT apply_to_all, apply_to_list, apply_to_except FROM system.quotas WHERE name IN "
    "(SELECT quota_name FROM system.quota_limits WHERE coalesce(max_queries, max_query_selects, "
    "max_errors, max_result_rows, max_result_bytes, max_read_rows, max_read_bytes) IS NOT NULL)"
)


class ReplicaMetadata:
    def __init__(self, server: ClickHouse) -> None:
        self.server = server
        self.policies: Reading[list[Policy] | None] = Reading(self._read_policies, None)
        self._late_rows: dict[TableName, tuple[str, Reading[bool]]] = {}
        self._quotas: Recent[list[Policy]] = Recent(_QUOTAS_SECONDS)
        self._turn = asyncio.Lock()
        self._probes = ProbeCache()
        self._functions: tuple[Functions, float] | None = None
        self._own_names: set[str] = set()
        self._unlisted: dict[TableName, tuple[float, bool]] = {}
        self._hyperrectangles: dict[
            tuple[TableName, bool], tuple[str, float, dict[SegmentKey, Hyperrectangles]]
        ] = {}

    async def functions(self) -> Functions:
        if not self._functions or self._functions[1] < time.monotonic():
            async with self._turn:
                if not self._functions or self._functions[1] < time.monotonic():
                    rows = await self.server.rows(functions.QUESTION)
                    self._functions = Functions(rows), time.monotonic() + LIFETIME
        return self._functions[0]

    async def _read_policies(self) -> list[Policy] | None:
        """None if the proxy's account may not see them."""
        try:
            return [Policy(*row) for row in await self.server.rows(POLICIES, QUIET)]
        except ClickHouseError as error:
            if self.policies.last is not None or not self.policies.read_at:
                log.warning("Queries use the view while row policies cannot be read: %s", error)
            return None

    async def quotas(self) -> list[Policy]:
        """Whom the quotas that would count a side query apply to."""

        async def fetch() -> list[Policy]:
            with contextlib.suppress(ClickHouseError):
                rows = await self.server.rows(_QUOTAS, QUIET)
                return [Policy("", "", None, False, *row) for row in rows]
            return []

        return await self._quotas.get((), fetch)

    async def reads(self, table: TableName, location: str) -> bool:
        """Whether an Iceberg segment's table is pinned to that metadata file."""
        try:  # system.tables would take twice as long
            created = await self.server.value(f"SHOW CREATE TABLE {table.sql}", QUIET)
        except ClickHouseError as error:
            if error.code not in {*GONE, Code.CANNOT_GET_CREATE_TABLE_QUERY}:
                raise
            return False
        return location.rpartition("/")[2] in created

    def late_rows(self, table: HybridTable) -> Reading[bool]:
        """Whether any may be waiting."""

        async def fetch() -> bool:
            with contextlib.suppress(ClickHouseError):
                return bool(await self.server.rows(table.has_late_rows, {**EXACT, **QUIET}))
            return True

        if self._late_rows.get(table.name, ("",))[0] != table.has_late_rows:
            self._late_rows[table.name] = table.has_late_rows, Reading(fetch, False)
        return self._late_rows[table.name][1]

    async def lets_unlisted_read(self, table: HybridTable, policies: list[Policy]) -> bool:
        """Where a table has row policies, a server may show no rows to those whom none of them
        names. No system table tells, but the proxy's own account is treated the same, unless one
        of them names it."""
        if not self._own_names:
            [[user, roles]] = await self.server.rows("SELECT currentUser(), enabledRoles()", QUIET)
            self._own_names = {user, *roles}
        if any(p.applies_to(self._own_names) for p in policies if p.covers(table.name)):
            return False
        expires, lets = self._unlisted.get(table.name, (0.0, True))
        if expires < time.monotonic():
            with contextlib.suppress(ClickHouseError):  # the lake may be down
                lets = bool(await self.server.rows(f"SELECT 1 FROM {table.name.sql} LIMIT 1"))
            self._unlisted[table.name] = (time.monotonic() + (LIFETIME if lets else 5), lets)
        return lets

    async def hyperrectangles(self, table: HybridTable) -> dict[SegmentKey, Hyperrectangles]:
        key = table.name, bool(table.settled)

        def known() -> dict[SegmentKey, Hyperrectangles] | None:
            revision, expires, found = self._hyperrectangles.get(key, ("", 0.0, {}))
            return found if revision == table.revision and expires > time.monotonic() else None

        async def work(probes: Probes) -> dict[SegmentKey, Hyperrectangles]:
            return {
                (table.name, s.name): find_hyperrectangles(table, s, catalog, probes)
                for s in table.segments
            }

        if found := known():
            return found
        catalog = await self.functions()
        async with self._turn:
            if not (found := known()):
                found, expires = await self._probes.settle(work, self.server.rows, (), {})
                self._hyperrectangles[key] = (table.revision, expires, found)
        return found
