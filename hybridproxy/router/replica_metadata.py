"""What the proxy's own account learns from one replica, for the planner."""

from __future__ import annotations

import asyncio
import contextlib
import time

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner import functions
from hybridproxy.planner.context import SegmentKey
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.domain import Hyperrectangles
from hybridproxy.planner.prune.hyperrectangles import find_hyperrectangles
from hybridproxy.router.policies import PolicyReader
from hybridproxy.router.probe_cache import LIFETIME, ProbeCache


class ReplicaMetadata:
    def __init__(self, server: ClickHouse) -> None:
        self.server = server
        self.policies = PolicyReader(server)
        self._turn = asyncio.Lock()
        self._probes = ProbeCache()
        self._functions: tuple[Functions, float] | None = None
        self._unlisted: dict[TableName, tuple[float, bool]] = {}
        self._hyperrectangles: dict[
            TableName, tuple[str, float, dict[SegmentKey, Hyperrectangles]]
        ] = {}

    async def functions(self) -> Functions:
        if not self._functions or self._functions[1] < time.monotonic():
            async with self._turn:
                if not self._functions or self._functions[1] < time.monotonic():
                    rows = await self.server.rows(functions.QUESTION)
                    self._functions = Functions(rows), time.monotonic() + LIFETIME
        return self._functions[0]

    async def lets_unlisted_read(self, table: HybridTable) -> bool:
        """Where a table has row policies, a server may show no rows to those whom none of them
        names. No system table tells, but the proxy's own account is treated the same."""
        expires, lets = self._unlisted.get(table.name, (0.0, True))
        if expires < time.monotonic():
            with contextlib.suppress(ClickHouseError):  # the lake may be down
                lets = bool(await self.server.rows(f"SELECT 1 FROM {table.name.sql} LIMIT 1"))
            self._unlisted[table.name] = (time.monotonic() + (LIFETIME if lets else 5), lets)
        return lets

    async def hyperrectangles(self, table: HybridTable) -> dict[SegmentKey, Hyperrectangles]:
        def known() -> dict[SegmentKey, Hyperrectangles] | None:
            revision, expires, found = self._hyperrectangles.get(table.name, ("", 0.0, {}))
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
                self._hyperrectangles[table.name] = (table.revision, expires, found)
        return found
