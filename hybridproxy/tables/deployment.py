"""The servers and catalogs that a configuration names, and what is published on them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from typing import Self

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.discovery import Found, discover
from hybridproxy.clickhouse.lock import Lock, locked
from hybridproxy.clickhouse.replicas import Replicas
from hybridproxy.config.fragments import parse_table_name
from hybridproxy.config.schema import Config
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.commits import Commits
from hybridproxy.model import TableName, digest
from hybridproxy.readings import Expiring, from_now
from hybridproxy.tables.ddl.objects import Inventory, definition_in, survey
from hybridproxy.tables.definition import Definition, newest

_LOCK_SECONDS = 120
_DISCOVERY_SECONDS = 10
_SEED_SECONDS = 30  # a frozen server costs each step a time-out

# By URL, the tables for which a server may take queries while the listed ones are down.
Standbys = Mapping[str, frozenset[TableName]]


class Deployment:
    """Use it in `async with`, or `close` it. It changes nothing; `Publisher` does."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.replicas = Replicas(config.upstream)  # those that the file lists
        self.on_standbys: list[Callable[[], None]] = []  # each is called after every change
        self._standbys: tuple[Upstream, Standbys] = config.upstream, {}
        self._found: dict[TableName, Expiring[Found]] = {}
        self._groups: dict[tuple[str, ...], Replicas] = {}  # by their URLs; tables share them
        self.commits = Commits(config)
        self._known: dict[TableName, Definition] = {}

    async def reconfigure(self, config: Config) -> None:
        self.config = self.commits.config = config
        if config.upstream != self.replicas.upstream:
            await self._close_groups()
        await self.replicas.reconfigure(config.upstream)

    @property
    def standbys(self) -> Standbys:
        """Those that were found for another upstream than the file's do not count."""
        upstream, standbys = self._standbys
        return standbys if standbys and upstream == self.config.upstream else {}

    def hear_of_standbys(self, upstream: Upstream, standbys: Standbys) -> None:
        """As this process or another has found them."""
        if (upstream, standbys) != self._standbys:
            self._standbys = upstream, standbys
            for listener in self.on_standbys:
                listener()

    def server_at(self, url: str) -> ClickHouse:
        return self.group_of([url]).all[0]

    def replicas_of(self, name: TableName) -> Replicas:
        """The servers that get the table's objects, as the last survey or lock found them."""
        found = self._found.get(name)
        return self.group_of(found.value.urls) if found else self.replicas

    async def survey(self, name: TableName) -> dict[str, Inventory]:
        """By URL, of the table's replicas that answer. Raises if none does."""
        await self._discover(name)
        return await self.replicas_of(name).ask_all(lambda replica: survey(replica, [name]))

    async def survey_listed(self, names: Collection[TableName] = ()) -> dict[str, Inventory]:
        """The same for the replicas that the file lists."""
        return await self.replicas.ask_all(lambda replica: survey(replica, names))

    async def _discover(self, name: TableName) -> None:
        """If nothing can be learnt at present, the servers that were found before stay."""
        known = self._found.get(name)
        if (known and known.is_fresh) or not (table := self._replicated_source(name)):
            return
        upstream = self.replicas.upstream
        found = known.value if known else Found(tuple(upstream.urls), {})
        standbys = [self.server_at(url) for url, tables in self.standbys.items() if name in tables]
        listed = [each for each in self.replicas.all if not self.replicas.hangs(each)]
        for seed in [*listed, *standbys] or self.replicas.all:
            with contextlib.suppress(HybridError, TimeoutError):
                async with asyncio.timeout(_SEED_SECONDS):
                    found = await discover(table, upstream, seed, found)
                if seed in listed:
                    self.replicas.answering = seed
                break
        if upstream == self.replicas.upstream:  # or the file has changed meanwhile
            self._found[name] = Expiring(found, from_now(_DISCOVERY_SECONDS))
            self._note_standbys(name, found.standbys)

    def _note_standbys(self, name: TableName, urls: Collection[str]) -> None:
        standbys = {url: tables - {name} for url, tables in self.standbys.items()}
        for url in urls:
            standbys[url] = standbys.get(url, frozenset()) | {name}
        in_use = {url: standbys[url] for url in sorted(standbys) if standbys[url]}
        self.hear_of_standbys(self.config.upstream, in_use)

    def _replicated_source(self, name: TableName) -> TableName | None:
        """The first segment's table, unless it is known to have no replicas."""
        if definition := self._known.get(name):
            return definition.segments[0].table if definition.is_replicated else None
        table = self.config.hybrid_tables.get(name)
        return parse_table_name(table.segments[0].source or "", name.database) if table else None

    def group_of(self, urls: Collection[str]) -> Replicas:
        key = tuple(sorted(urls))
        if list(key) == self.replicas.urls:
            return self.replicas
        if key not in self._groups:
            addresses = {"url": key[0], "replicas": key[1:]}
            self._groups[key] = Replicas(self.replicas.upstream.model_copy(update=addresses))
        return self._groups[key]

    async def _close_groups(self) -> None:
        groups, self._groups, self._found = self._groups, {}, {}
        for group in groups.values():
            await group.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._close_groups()
        await self.replicas.close()

    @property
    def clickhouse(self) -> ClickHouse:
        """A replica that answered the last call."""
        return self.replicas.answering

    def remember(self, name: TableName, found: list[Definition | None]) -> Definition | None:
        """The published definition, given what the replicas hold now and what was seen before."""
        if (known := self._known.get(name)) and known.home and not any(found):
            self.forget(name)  # no entry asks for a renamed table to be published again
        if definition := newest(found, self._known.get(name)):
            self._known[name] = definition
        return definition

    async def read(self, name: TableName) -> Definition | None:
        inventories = await self.survey(name)
        return self.remember(name, [definition_in(each, name) for each in inventories.values()])

    async def read_all(self) -> list[Definition]:
        """Of the file's tables, those that are published."""
        names = list(self.config.hybrid_tables)
        inventories = (await self.survey_listed(names)).values()
        found = (self.remember(n, [definition_in(each, n) for each in inventories]) for n in names)
        return [definition for definition in found if definition]

    def forget(self, name: TableName) -> None:
        self._known.pop(name, None)
        self._note_standbys(name, ())

    async def pins(self, name: TableName) -> set[str]:
        """The Iceberg metadata files that the table's objects read, on any replica."""
        marks = (
            each.mark for found in (await self.survey(name)).values() for each in found.values()
        )
        return {mark.snapshot for mark in marks if mark and mark.owner == name and mark.snapshot}

    async def lagging(self, name: TableName) -> list[str]:
        """The replicas that are down, or whose view is not the current one."""
        inventories = await self.survey(name)
        found = {url: definition_in(inventory, name) for url, inventory in inventories.items()}
        current = self.remember(name, list(found.values()))
        urls = self.replicas_of(name).urls
        return [url for url in urls if not current or found.get(url) != current]

    @contextlib.asynccontextmanager
    async def lock(
        self, name: TableName, purpose: str, wait: float = _LOCK_SECONDS
    ) -> AsyncIterator[Lock]:
        """Not re-entrant. Raises BusyError after `wait` seconds."""
        query_id = f"hybridproxy-{purpose}-{digest(name)}"
        await self._discover(name)
        replicas = self.replicas_of(name).awake
        async with locked(replicas, query_id, f"{name} ({purpose})", wait) as lock:
            yield lock
