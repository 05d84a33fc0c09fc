"""What is published at this moment, as one process sees it: a cheap look at each replica every
second, and at each catalog a little more often."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.replicas import Replicas
from hybridproxy.errors import HybridError
from hybridproxy.ledger.state import Ledger
from hybridproxy.model import HybridTable, Snapshot, TableName
from hybridproxy.readings import Reading
from hybridproxy.tables.ddl.objects import Inventory, definition_in
from hybridproxy.tables.definition import Definition, SegmentDefinition, newest
from hybridproxy.tables.dependents import Reader, dependents_in_place
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.freshness import trust_seconds
from hybridproxy.tables.runtime.names import NameIndex
from hybridproxy.tables.runtime.replica_survey import ReplicaSurvey
from hybridproxy.tables.runtime.snapshots import LatestCommit
from hybridproxy.tables.runtime.successions import Successions
from hybridproxy.tables.witness.views import table_of

_log = logging.getLogger(__name__)
_CATALOG_SECONDS = 0.6
_ARRIVING = "it has been renamed or brought back, and its history has not followed it yet"
_STANDBY_SECONDS = 30  # for which one is watched after its last query
_LAKES_AT_ONCE, _WANTED_SECONDS = 4, 60


class Observer:
    def __init__(self, deployment: Deployment) -> None:
        self.definitions: Mapping[TableName, Definition] = {}
        self.tables: Mapping[TableName, HybridTable] = {}
        # Tiered tables whose definition cannot be had, and why. They must not be read by name.
        self.undefined: Mapping[TableName, str] = {}
        # Those of the file, and those that were renamed from one of them. Another table's catalog
        # may differ from ours of the same name.
        self.kept_up: Mapping[TableName, Definition] = {}
        self.vacant: frozenset[TableName] = frozenset()  # entries that have no table at present
        self.arriving: set[TableName] = set()  # among the undefined
        self.turned_up: dict[str, TableName] = {}  # see `Successions`
        self._sought: set[str] = set()
        self.learnt_at: float | None = None  # when a replica first answered
        self.serving: frozenset[str] = frozenset()
        self.failure = ""  # why no replica answers
        self._deployment = deployment
        self._in_file: list[TableName] = []
        self._uneven: set[TableName] = set()  # not in the file, and not the same on each replica
        self.names = NameIndex({}, {})
        self.version = 0  # grows with anything that `fingerprint` tells
        self._surveys: dict[ClickHouse, tuple[ReplicaSurvey, Reading[bool]]] = {}
        self._signs: dict[str, dict[tuple[str, str], int]] = {}
        self._readers: list[list[Reader]] = []
        self._owned: dict[TableName, set[TableName]] = {}
        self._inventories: dict[str, Inventory] = {}  # of the replicas that answer
        self._standbys = deployment.standbys
        self._called_up: dict[str, float] = {}  # when each standby last had a query
        self._confirmed_at = -math.inf
        self._shortest_term: list[Definition] = []  # the one that is trusted least long, if any
        self._latest: dict[tuple[TableName, str], LatestCommit] = {}
        self._pins: dict[tuple[TableName, str], set[str | None]] = {}

    @property
    def reachable(self) -> bool:
        return bool(self._inventories)

    @property
    def _is_listed_reachable(self) -> bool:
        return any(url in self._inventories for url in self._deployment.replicas.urls)

    def _watched(self) -> dict[ClickHouse, Replicas]:
        """The listed replicas, and the standbys while they are needed. Each with its group.

        Only a listed one can tell which tables are tiered at all.
        """
        deployment, now = self._deployment, time.monotonic()
        groups = [deployment.replicas]
        for url in deployment.standbys:
            is_in_use = now - self._called_up.get(url, -math.inf) < _STANDBY_SECONDS
            if self.learnt_at and (is_in_use or not self._is_listed_reachable):
                groups.append(deployment.group_of([url]))
        return {replica: group for group in groups for replica in group.all}

    async def call_up(self, url: str) -> None:
        """Watch a standby from now on."""
        self._called_up[url] = time.monotonic()
        if url not in self.serving:
            await self._look_at(self._deployment.server_at(url))

    def stands_in(self, url: str, name: TableName) -> bool:
        """Whether a standby has all that is published for the table."""
        inventory, definition = self._inventories_of(name).get(url), self.definitions.get(name)
        return bool(inventory and definition and self._is_whole(inventory, definition))

    def _speaks_for(self, url: str, name: TableName) -> bool:
        """A standby's table of the same name may be another table."""
        deployment = self._deployment
        return url in deployment.replicas.urls or name in deployment.standbys.get(url, ())

    def _inventories_of(self, name: TableName) -> dict[str, Inventory]:
        return {url: each for url, each in self._inventories.items() if self._speaks_for(url, name)}

    def is_fresh(self, name: TableName) -> bool:
        """Whether a query may be planned on the definition. It must still be confirmed."""
        is_known = name in self.tables and name not in self._uneven
        return is_known and self.reachable

    @property
    def is_confirmed(self) -> bool:
        """Whether the definitions were read so lately that no trim can have overtaken them."""
        return time.monotonic() - self._confirmed_at < self._trust_seconds

    @property
    def _trust_seconds(self) -> float:
        return trust_seconds(self._deployment.config, self._shortest_term)

    def snapshot(self, name: TableName, segment: str) -> Snapshot | None:
        if latest := self._latest.get((name, segment)):
            latest.wanted_at = time.monotonic()
        if latest and self._pins.get((name, segment)) == {latest.location}:
            return latest.snapshot(self.definitions[name])
        return None

    def commits(self, name: TableName) -> list[str | None]:
        return [each.location for each in self._lakes_of(name)]

    def ledgers(self, name: TableName) -> list[Ledger]:
        return [each.commit.ledger for each in self._lakes_of(name) if each.commit]

    def pins(self, name: TableName) -> list[set[str | None] | None]:
        segments = self.definitions[name].segments if name in self.definitions else ()
        return [self._pins.get((name, segment.name)) for segment in segments]

    def fingerprint(self, name: TableName) -> object:
        """Changes with anything that the table's objects rest on."""
        if not (definition := self.definitions.get(name)):
            return None
        objects = definition.objects() | definition.sources()
        inventories = self._inventories_of(name)
        held = {url: {n: found.get(n) for n in objects} for url, found in inventories.items()}
        places: list[tuple[str, str]] = []
        if self._lakes_of(name):  # the access rules of the hot table, and our own policies
            places += [("", ""), (name.database, ""), *sorted(definition.objects())]
            for table in definition.hot_tables:
                places += [table, (table.database, ""), (table.database, "*")]
        signs = {url: [found.get(place) for place in places] for url, found in self._signs.items()}
        return held, signs, [(each.location, each.failing) for each in self._lakes_of(name)]

    def watch(self, name: TableName) -> Callable[[], bool]:
        """Gives a test of whether the table is whole, and only its own objects have changed."""
        inventories, signs, commits = self._inventories, dict(self._signs), self.commits(name)

        def is_undisturbed() -> bool:
            definition = self.definitions.get(name)
            same = set(inventories) == set(self._inventories) == self.serving
            if not definition or not same or signs != self._signs:
                return False
            now, needed = self.commits(name), {each.relation for each in definition.segments}
            return (now == commits or not any(now)) and all(
                (found[each].is_ours or found[each] == inventories[url].get(each))
                if each in found
                else each not in needed and each not in inventories[url]
                for url, found in self._inventories.items()
                for each in definition.objects() | definition.sources()
            )

        return is_undisturbed

    def has_leftovers(self, name: TableName) -> bool:
        known = name in self.definitions
        return known and bool(self._owned.get(name, set()) - self.definitions[name].objects())

    def _lakes_of(self, name: TableName) -> list[LatestCommit]:
        segments = self.definitions[name].segments if name in self.definitions else ()
        return [self._latest[name, s.name] for s in segments if (name, s.name) in self._latest]

    async def run(self) -> None:
        """Each replica and each catalog has its own task, so one that hangs delays no other."""
        looking: dict[ClickHouse | str, asyncio.Task[None]] = {}
        try:
            while True:
                catalogs = self._deployment.config.catalogs
                wanted: list[ClickHouse | str] = [*self._watched(), *catalogs]
                for gone in looking.keys() - set(wanted):
                    looking.pop(gone).cancel()
                for each in (each for each in wanted if each not in looking):
                    job = self._watch_catalog(each) if isinstance(each, str) else self._watch(each)
                    looking[each] = asyncio.create_task(job)
                await asyncio.sleep(0.2)
        finally:
            for task in looking.values():
                task.cancel()

    async def look(self) -> None:
        watched = self._watched()
        awake = [replica for replica, group in watched.items() if not group.hangs(replica)]
        await asyncio.gather(*map(self._look_at, awake or watched))

    async def look_at_catalogs(self, patience: float | None = None) -> None:
        catalogs = self._deployment.config.catalogs
        await asyncio.gather(*(self._look_at_catalog(each, patience) for each in catalogs))

    async def _watch(self, replica: ClickHouse) -> None:
        while True:
            await self._look_at(replica)
            period = min(max(self._trust_seconds / 4, 0.1), 1)
            await asyncio.sleep(period if replica.url in self.serving else min(period, 0.25))

    async def _watch_catalog(self, catalog: str) -> None:
        while True:
            await self._look_at_catalog(catalog, patience=_CATALOG_SECONDS)
            await asyncio.sleep(_CATALOG_SECONDS)

    async def _look_at_catalog(self, catalog: str, patience: float | None = None) -> None:
        """A SQL catalog tells of all its tables at once. Another is asked for those that queries
        have read lately, and for a few of the rest in turn."""
        definitions, asked_at, commits = (
            self.definitions,
            time.monotonic(),
            self._deployment.commits,
        )
        lakes = [(n, e) for (n, _), e in self._latest.items() if e.reference.catalog == catalog]
        locations = await commits.locations(catalog) if lakes else None
        due: list[asyncio.Task[None]] = []
        for name, latest in sorted(lakes, key=lambda lake: lake[1].checked_at):
            same = (
                locations is not None and locations.get(latest.reference.table) == latest.location
            )
            if same and latest.confirm(definitions[name], asked_at):
                continue
            wanted = asked_at - latest.wanted_at < _WANTED_SECONDS
            if wanted or len(due) < _LAKES_AT_ONCE * (1 if locations is None else 8):
                due.append(latest.start(commits, definitions[name], self._changed))
        if due:
            await asyncio.wait(due, timeout=patience)

    def _changed(self) -> None:
        self.version += 1

    async def _look_at(self, replica: ClickHouse) -> None:
        if replica not in self._surveys:
            survey, current = ReplicaSurvey(replica), self._watched()
            self._surveys = {
                each: found for each, found in self._surveys.items() if each in current
            }
            self._surveys[replica] = survey, Reading(lambda: self._survey(replica, survey), False)
        await self._surveys[replica][1].read()

    async def _survey(self, replica: ClickHouse, survey: ReplicaSurvey) -> bool:
        asked_at, url, config = time.monotonic(), replica.url, self._deployment.config
        names = list(config.hybrid_tables)
        sources = {each for known in self.definitions.values() for each in known.sources()}
        sources |= config.source_tables  # before they are published, for `watch`
        in_place = config.has_table_in_place or any(t.in_place for t in self.tables.values())
        sought, is_listed = self._sought, url in self._deployment.replicas.urls
        group = self._deployment.replicas if is_listed else self._deployment.group_of([url])
        failed = await group.ask(replica, lambda _: survey.look(names, sources, in_place, sought))
        urls = {each.url for each in self._watched()}
        inventories = {key: value for key, value in self._inventories.items() if key in urls}
        if isinstance(failed, HybridError):
            inventories.pop(url, None)
            if not inventories and not self.failure:
                _log.warning("%s. Trying again.", str(failed).rstrip("."))
            self.failure = "" if inventories else str(failed)
        else:
            inventories[url], self.failure = survey.inventory, ""
            self.version += self._signs.get(url) != survey.signs
            self._signs[url] = survey.signs
        surveys = [each for known, (each, _) in self._surveys.items() if known.url in urls]
        readers = [each.readers for each in surveys]
        turned_up = {key: name for each in surveys for key, name in each.turned_up.items()}
        seen = inventories, names, readers, turned_up, self._deployment.standbys
        if seen != (
            self._inventories,
            self._in_file,
            self._readers,
            self.turned_up,
            self._standbys,
        ):
            self._inventories, self._in_file, self._readers, self.turned_up, self._standbys = seen
            self._adopt()
        if url not in inventories:
            return False
        if not in_place and any(table.in_place for table in self.tables.values()):
            return await self._survey(replica, survey)  # the views over it are yet to be found
        if not self._sought <= sought:
            return await self._survey(replica, survey)
        if is_listed or not self._is_listed_reachable:  # a standby may not have every table
            self._confirmed_at = max(self._confirmed_at, asked_at)
        if is_listed:
            self.learnt_at = self.learnt_at or time.monotonic()
        return True

    def _definition_of(self, name: TableName) -> Definition | None:
        """Raises HybridError if it is of a newer version."""
        found = [definition_in(each, name) for each in self._inventories_of(name).values()]
        known = self.definitions.get(name)
        if name in self._in_file:
            definition = self._deployment.remember(name, found)
        else:
            definition = newest(found, None) if found else known
        return known if known is definition or known == definition else definition

    def _adopt(self) -> None:
        self._owned, with_lakes = {}, set()
        for url, inventory in self._inventories.items():
            for each in inventory.values():
                if (mark := each.mark) and self._speaks_for(url, mark.owner):
                    self._owned.setdefault(mark.owner, set()).add(each.name)
                    if mark.snapshot:
                        with_lakes.add(mark.owner)
        owners = {name for survey, _ in self._surveys.values() for name in survey.owners}
        definitions, undefined = {}, {}
        for name in [*self._in_file, *sorted(owners.difference(self._in_file))]:
            try:
                if definition := self._definition_of(name):
                    definitions[name] = definition
                elif name in with_lakes:
                    undefined[name] = "its view is gone, and has not been published again"
            except HybridError:
                undefined[name] = "it was published by a newer hybridproxy. Upgrade this one"
        successions = Successions(definitions, self.turned_up)
        self._sought, self.arriving = successions.sought, successions.arriving
        self.undefined = undefined | dict.fromkeys(self.arriving, _ARRIVING)
        self.vacant = frozenset(name for name, each in definitions.items() if each.is_vacant)
        in_file = set(self._in_file)
        self.kept_up = {n: each for n, each in definitions.items() if in_file & {n, each.home}}
        self.tables = {
            name: self.tables[name] if self.definitions.get(name) is each else table_of(each)
            for name, each in definitions.items()
        }
        self.definitions = definitions
        with_terms = [each for each in definitions.values() if each.trust_seconds]
        self._shortest_term = sorted(with_terms, key=lambda each: each.trust_seconds)[:1]
        readers = [reader for each in self._readers for reader in each]
        readers += successions.readers
        present = {name: each for name, each in self.tables.items() if name not in self.vacant}
        self.names = NameIndex(present, dependents_in_place(present.values(), readers))
        lacking = {
            (url, name)
            for name, definition in definitions.items()
            for url, inventory in self._inventories_of(name).items()
            if not self._is_whole(inventory, definition)
        }
        behind = {url for url, name in lacking if name in self.kept_up}
        self.serving = frozenset(self._inventories.keys() - behind)
        self._uneven = {name for _, name in lacking if name not in self.kept_up}
        self._adopt_lakes()
        self.version += 1

    def _is_whole(self, inventory: Inventory, definition: Definition) -> bool:
        """Whether a replica has the definition, and each of its objects that any other has."""
        inventories = self._inventories_of(definition.name).values()
        others = definition.objects() if len(inventories) > 1 else ()
        lacking = [name for name in others if name not in inventory]
        found = definition_in(inventory, definition.name)
        return (found is definition or found == definition) and not any(
            name in other for name in lacking for other in inventories
        )

    def _adopt_lakes(self) -> None:
        latest, pins = {}, {}
        for name, definition in self.kept_up.items():
            for segment in definition.segments:
                if not segment.iceberg:
                    continue
                key = name, segment.name
                known = self._latest.get(key)
                same = known and known.reference == segment.iceberg
                latest[key] = known if known and same else LatestCommit(segment.iceberg)
                inventories = self._inventories_of(name)
                serving = self.serving & inventories.keys()
                pins[key] = {_pin(inventories[url], segment) for url in serving}
        self._latest, self._pins = latest, pins


def _pin(inventory: Inventory, segment: SegmentDefinition) -> str | None:
    """The metadata file that the segment's relation reads on one replica."""
    view, table = inventory.get(segment.relation), inventory.get(segment.reader)
    if view and view.mark and view.mark.reads and table and table.mark:
        return table.mark.snapshot or None
    return None
