"""The servers and catalogs that a configuration names, and what is published on them."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Collection
from typing import Self

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.lock import Lock, locked
from hybridproxy.clickhouse.replicas import Replicas
from hybridproxy.config.schema import Config
from hybridproxy.iceberg.commits import Commits
from hybridproxy.model import TableName, digest
from hybridproxy.tables.ddl.objects import Inventory, definition_in, survey
from hybridproxy.tables.definition import Definition, newest

_LOCK_SECONDS = 120


class Deployment:
    """Use it in `async with`, or `close` it. It changes nothing; `Publisher` does."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.replicas = Replicas(config.upstream)
        self.commits = Commits(config)
        self._known: dict[TableName, Definition] = {}

    async def reconfigure(self, config: Config) -> None:
        self.config = self.commits.config = config
        await self.replicas.reconfigure(config.upstream)

    async def survey(self, names: Collection[TableName]) -> dict[str, Inventory]:
        """By URL, of the replicas that answer. Raises if none does."""
        return await self.replicas.ask_all(lambda replica: survey(replica, names))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.replicas.close()

    @property
    def clickhouse(self) -> ClickHouse:
        """A replica that answered the last call."""
        return self.replicas.answering

    def remember(self, name: TableName, found: list[Definition | None]) -> Definition | None:
        """The published definition, given what the replicas hold now and what was seen before."""
        if definition := newest(found, self._known.get(name)):
            self._known[name] = definition
        return definition

    async def read(self, name: TableName) -> Definition | None:
        inventories = await self.survey([name])
        return self.remember(name, [definition_in(each, name) for each in inventories.values()])

    async def read_all(self) -> list[Definition]:
        """Of the file's tables, those that are published."""
        names = list(self.config.hybrid_tables)
        inventories = (await self.survey(names)).values()
        found = (self.remember(n, [definition_in(each, n) for each in inventories]) for n in names)
        return [definition for definition in found if definition]

    def forget(self, name: TableName) -> None:
        self._known.pop(name, None)

    async def pins(self, name: TableName) -> set[str]:
        """The Iceberg metadata files that the table's objects read, on any replica."""
        marks = (
            each.mark for found in (await self.survey([name])).values() for each in found.values()
        )
        return {mark.snapshot for mark in marks if mark and mark.owner == name and mark.snapshot}

    async def lagging(self, name: TableName) -> list[str]:
        """The replicas that are down, or whose view is not the current one."""
        inventories = await self.survey([name])
        found = {url: definition_in(inventory, name) for url, inventory in inventories.items()}
        current = self.remember(name, list(found.values()))
        return [url for url in self.replicas.urls if not current or found.get(url) != current]

    @contextlib.asynccontextmanager
    async def lock(
        self, name: TableName, purpose: str, wait: float = _LOCK_SECONDS
    ) -> AsyncIterator[Lock]:
        """Not re-entrant. Raises BusyError after `wait` seconds."""
        query_id = f"hybridproxy-{purpose}-{digest(name)}"
        async with locked(self.replicas.awake, query_id, f"{name} ({purpose})", wait) as lock:
            yield lock
