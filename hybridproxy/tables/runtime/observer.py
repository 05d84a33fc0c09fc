"""What is published at this moment, as one process sees it: a cheap look at each replica every
second, and at each catalog a little more often."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.errors import HybridError
from hybridproxy.model import HybridTable, Snapshot, TableName
from hybridproxy.tables.ddl.objects import Inventory, definition_in, survey
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.runtime.snapshots import LatestCommit

_log = logging.getLogger(__name__)
_CATALOG_SECONDS = 0.6
_FRESH_AT_MOST_SECONDS = 30


class Observer:
    def __init__(self, deployment: Deployment) -> None:
        self.definitions: Mapping[TableName, Definition] = {}
        self.tables: Mapping[TableName, HybridTable] = {}
        self.serving: frozenset[str] = frozenset()
        self.failure = ""  # why no replica answers
        self._deployment = deployment
        self._names: list[TableName] = []
        self._inventories: dict[str, Inventory] = {}  # of the replicas that answer
        self._asked_at: dict[str, float] = {}
        self._confirmed_at = -math.inf
        self._latest: dict[tuple[TableName, str], LatestCommit] = {}
        self._pins: dict[tuple[TableName, str], set[str | None]] = {}

    @property
    def reachable(self) -> bool:
        return bool(self._inventories)

    def is_fresh(self, name: TableName) -> bool:
        window = min(self._deployment.config.trim_grace / 2, _FRESH_AT_MOST_SECONDS)
        return name in self.tables and time.monotonic() - self._confirmed_at < window

    def snapshot(self, name: TableName, segment: str) -> Snapshot | None:
        latest = self._latest.get((name, segment))
        if latest and self._pins.get((name, segment)) == {latest.location}:
            return latest.snapshot(self.definitions[name])
        return None

    def commits(self, name: TableName) -> list[str | None]:
        return [each.location for (table, _), each in self._latest.items() if table == name]

    def pins(self, name: TableName) -> list[set[str | None]]:
        return [pins for (table, _), pins in self._pins.items() if table == name]

    def fingerprint(self, name: TableName) -> object:
        """Changes with anything that the table's objects rest on."""
        objects = self.definitions[name].objects() if name in self.definitions else ()
        held = {url: {n: found.get(n) for n in objects} for url, found in self._inventories.items()}
        failing = [each.failing for (table, _), each in self._latest.items() if table == name]
        return held, self.commits(name), failing

    def has_leftovers(self, name: TableName) -> bool:
        needed = self.definitions[name].objects() if name in self.definitions else None
        return needed is not None and any(
            each.mark.get("owner") == list(name) and each.name not in needed
            for inventory in self._inventories.values()
            for each in inventory.values()
        )

    async def run(self) -> None:
        """Each replica and catalog has its own task, so one that hangs delays no other."""
        looking: dict[object, asyncio.Task[None]] = {}
        try:
            while True:
                wanted = [*self._deployment.replicas.all, *self._latest.items()]
                for gone in looking.keys() - set(wanted):
                    looking.pop(gone).cancel()
                for replica in self._deployment.replicas.all:
                    if replica not in looking:
                        looking[replica] = asyncio.create_task(self._watch_replica(replica))
                for entry in self._latest.items():
                    if entry not in looking:
                        looking[entry] = asyncio.create_task(
                            self._watch_catalog(entry[0][0], entry[1])
                        )
                await asyncio.sleep(0.2)
        finally:
            for task in looking.values():
                task.cancel()

    async def look(self) -> None:
        await asyncio.gather(*map(self._look_at, self._deployment.replicas.awake))

    async def look_at_catalogs(self) -> None:
        await asyncio.gather(*(self._check(key[0], each) for key, each in self._latest.items()))

    async def _watch_replica(self, replica: ClickHouse) -> None:
        while True:
            await self._look_at(replica)
            period = min(max(self._deployment.config.trim_grace / 8, 0.1), 1)
            await asyncio.sleep(period if replica.url in self.serving else min(period, 0.25))

    async def _watch_catalog(self, name: TableName, latest: LatestCommit) -> None:
        while True:
            await self._check(name, latest)
            await asyncio.sleep(_CATALOG_SECONDS)

    async def _check(self, name: TableName, latest: LatestCommit) -> None:
        if name in self.definitions:
            await latest.check(self._deployment.commits, self.definitions[name])

    async def _look_at(self, replica: ClickHouse) -> None:
        asked_at, url = time.monotonic(), replica.url
        names = list(self._deployment.config.hybrid_tables)
        sources = {each.table for known in self.definitions.values() for each in known.segments}
        found = await self._deployment.replicas.ask(
            replica, lambda _: survey(replica, names, sources)
        )
        if asked_at < self._asked_at.get(url, 0):
            return
        self._asked_at[url] = asked_at
        urls = self._deployment.replicas.urls
        inventories = {key: value for key, value in self._inventories.items() if key in urls}
        if isinstance(found, HybridError):
            inventories.pop(url, None)
            if not inventories and not self.failure:
                _log.warning("%s. Trying again.", str(found).rstrip("."))
            self.failure = "" if inventories else str(found)
        else:
            inventories[url], self.failure = found, ""
            self._confirmed_at = max(self._confirmed_at, asked_at)
        if inventories != self._inventories or names != self._names:
            self._inventories, self._names = inventories, names
            self._adopt()

    def _adopt(self) -> None:
        definitions = {}
        for name in self._names:
            with contextlib.suppress(HybridError):  # of a newer version; its reconciler says so
                found = [definition_in(each, name) for each in self._inventories.values()]
                if definition := self._deployment.remember(name, found):
                    known = self.definitions.get(name)
                    definitions[name] = known if known and known == definition else definition
        if definitions != self.definitions:
            self.tables = {
                name: self.tables[name] if self.definitions.get(name) is each else each.to_table()
                for name, each in definitions.items()
            }
            self.definitions = definitions
        self.serving = frozenset(
            url
            for url, inventory in self._inventories.items()
            if all(self._is_whole(inventory, each) for each in definitions.values())
        )
        self._adopt_lakes()

    def _is_whole(self, inventory: Inventory, definition: Definition) -> bool:
        """Whether a replica has the definition, and each of its objects that any other has."""
        lacking = definition.objects() - inventory.keys()
        return definition_in(inventory, definition.name) == definition and not any(
            name in other for name in lacking for other in self._inventories.values()
        )

    def _adopt_lakes(self) -> None:
        latest, pins = {}, {}
        for name, definition in self.definitions.items():
            for segment in definition.segments:
                if not segment.iceberg:
                    continue
                key = name, segment.name
                known = self._latest.get(key)
                same = known and known.reference == segment.iceberg
                latest[key] = known if known and same else LatestCommit(segment.iceberg)
                pins[key] = {_pin(self._inventories[url], segment) for url in self.serving}
        self._latest, self._pins = latest, pins


def _pin(inventory: Inventory, segment: SegmentDefinition) -> str | None:
    """The metadata file that the segment's relation reads on one replica."""
    view, table = inventory.get(segment.relation), inventory.get(segment.reader)
    return table.mark.get("snapshot") if table and view and view.mark.get("reads") else None
