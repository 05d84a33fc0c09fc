"""What is published at this moment, as one process sees it: a cheap look at each replica every
second, and at each catalog a little more often."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping

from hybridproxy.clickhouse.client import ClickHouse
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
        self._confirmed_at = -math.inf
        self._shortest_term: list[Definition] = []  # the one that is trusted least long, if any
        self._latest: dict[tuple[TableName, str], LatestCommit] = {}
        self._pins: dict[tuple[TableName, str], set[str | None]] = {}

    @property
    def reachable(self) -> bool:
        return bool(self._inventories)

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
        held = {url: {n: found.get(n) for n in objects} for url, found in self._inventories.items()}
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
                deployment = self._deployment
                wanted: list[ClickHouse | str] = [
                    *deployment.replicas.all,
                    *deployment.config.catalogs,
                ]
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
        await asyncio.gather(*map(self._look_at, self._deployment.replicas.awake))

    async def look_at_catalogs(self) -> None:
        await asyncio.gather(*map(self._look_at_catalog, self._deployment.config.catalogs))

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
            survey, current = ReplicaSurvey(replica), self._deployment.replicas.all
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
        sought = self._sought
        failed = await self._deployment.replicas.ask(
            replica, lambda _: survey.look(names, sources, in_place, sought)
        )
        urls = self._deployment.replicas.urls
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
        readers = [each.readers for each, _ in self._surveys.values()]
        turned_up = {k: n for each, _ in self._surveys.values() for k, n in each.turned_up.items()}
        seen = inventories, names, readers, turned_up
        if seen != (self._inventories, self._in_file, self._readers, self.turned_up):
            self._inventories, self._in_file, self._readers, self.turned_up = seen
            self._adopt()
        if url not in inventories:
            return False
        if not in_place and any(table.in_place for table in self.tables.values()):
            return await self._survey(replica, survey)  # the views over it are yet to be found
        if not self._sought <= sought:
            return await self._survey(replica, survey)
        self._confirmed_at = max(self._confirmed_at, asked_at)
        self.learnt_at = self.learnt_at or time.monotonic()
        return True

    def _definition_of(self, name: TableName) -> Definition | None:
        """Raises HybridError if it is of a newer version."""
        found = [definition_in(each, name) for each in self._inventories.values()]
        known = self.definitions.get(name)
        if name in self._in_file:
            definition = self._deployment.remember(name, found)
        else:
            definition = newest(found, None) if self._inventories else known
        return known if known is definition or known == definition else definition

    def _adopt(self) -> None:
        self._owned, with_lakes = {}, set()
        for each in (each for found in self._inventories.values() for each in found.values()):
            if mark := each.mark:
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
        self.serving = frozenset(
            url
            for url, inventory in self._inventories.items()
            if all(self._is_whole(inventory, each) for each in self.kept_up.values())
        )
        self._uneven = {
            name
            for name in definitions.keys() - self.kept_up.keys()
            if not all(
                self._is_whole(each, definitions[name]) for each in self._inventories.values()
            )
        }
        self._adopt_lakes()
        self.version += 1

    def _is_whole(self, inventory: Inventory, definition: Definition) -> bool:
        """Whether a replica has the definition, and each of its objects that any other has."""
        others = definition.objects() if len(self._inventories) > 1 else ()
        lacking = [name for name in others if name not in inventory]
        found = definition_in(inventory, definition.name)
        return (found is definition or found == definition) and not any(
            name in other for name in lacking for other in self._inventories.values()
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
                pins[key] = {_pin(self._inventories[url], segment) for url in self.serving}
        self._latest, self._pins = latest, pins


def _pin(inventory: Inventory, segment: SegmentDefinition) -> str | None:
    """The metadata file that the segment's relation reads on one replica."""
    view, table = inventory.get(segment.relation), inventory.get(segment.reader)
    if view and view.mark and view.mark.reads and table and table.mark:
        return table.mark.snapshot or None
    return None
