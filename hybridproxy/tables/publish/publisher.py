"""Publishes definitions. Any number of processes may do so at once, with or without a proxy.

Two locks keep them apart. "objects" is brief, and covers reading and changing the objects.
"watermarks" also covers the verification of a change, so that no trim can fall in between.
Both are each server's own, so a change is also given up if a ledger changes under its verification.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.config.tables import TableConfig
from hybridproxy.errors import command_line
from hybridproxy.iceberg.turn import turn_at
from hybridproxy.model import TableName
from hybridproxy.sql.engines import is_merge_tree
from hybridproxy.tables.ddl.draft import functions_of, outline
from hybridproxy.tables.ddl.objects import ReplicaObjects
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.errors import OvertakenError, TableError
from hybridproxy.tables.freshness import outlasting, unused_at, with_term
from hybridproxy.tables.publish import collector
from hybridproxy.tables.publish.build import Build
from hybridproxy.tables.publish.first_publication import first_publication
from hybridproxy.tables.publish.witnesses import hold_hearing, is_swapped, with_testimony
from hybridproxy.tables.validate.coverage import can_match
from hybridproxy.tables.validate.expressions import Expressions
from hybridproxy.tables.validate.grants import naming_grants
from hybridproxy.tables.validate.verify import HeldError, handovers, held, verify
from hybridproxy.tables.witness.account import Hearing
from hybridproxy.tables.witness.record import Bypass

_RETREATS_KEPT = 20
_VACANCY = ""  # the key of that problem, which is no segment's


@dataclass(frozen=True)
class Change:
    """What is desired of a table. All that it leaves out stays as published."""

    table: TableConfig | None = None  # all but the values of watermarks that are published
    watermarks: Mapping[str, str] = field(default_factory=dict)
    by_move: bool = False
    only_inserts: bool = False  # a mover has exported the rows, and no mutation has come since
    last_check: Callable[[], Awaitable[None]] | None = None  # after the verification

    def starts_from(self, expected: Definition, published: Definition) -> bool:
        """Also if another process has just made this very change, as a held edit does."""
        changed = expected
        if not self.table:
            for name, text in self.watermarks.items():
                changed = changed.moved(name, text)
        return published.layout() in (expected.layout(), changed.layout())


class Publisher:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.problems: dict[TableName, list[str]] = {}  # what the last pass had to leave undone
        self.steps: dict[TableName, str] = {}  # what `apply` is waiting for
        self.renew: set[TableName] = set()  # whose Iceberg readers get the file's credentials anew

    async def ensure(self, name: TableName) -> Definition:
        """What is published, brought up to date. If nothing is, the file's entry is published."""
        if await self.deployment.read(name):
            return await self.follow(name)
        return await self.apply(name, Change(self.deployment.config.hybrid_tables[name]))

    async def follow(self, name: TableName) -> Definition:
        """Catch up with the sources' columns and the catalogs' commits, on every replica."""
        async with self._building(name) as (build, old):
            if old is None:
                raise TableError(name, "is not published.")
            return await self._refresh(build, old)

    async def amend(self, name: TableName, edit: Callable[[Definition], Definition]) -> Definition:
        """Like `follow`, with a change that moves no row to another segment."""
        async with self._building(name) as (build, old):
            if old is None:
                raise TableError(name, "is not published.")
            return await self._refresh(build, old, edit(old))

    async def dismiss(self, name: TableName, settled: Collection[Bypass]) -> Definition:
        """Close conflicts that an operator has resolved."""
        async with self._building(name) as (build, old):
            if old is None or old.witnessed is None:
                raise OvertakenError(name)
            witnessed = old.witnessed
            if any(bypass.kind == "replaced" for bypass in settled):
                witnessed = (await hold_hearing(build, old)).afresh()
            still_open = tuple(bypass for bypass in old.bypasses if bypass not in settled)
            witnessed = witnessed.model_copy(update={"bypasses": still_open})
            # The hot table may now lack rows that the lake has.
            return await self._refresh(build, old, old.but(witnessed=witnessed, kept_from={}))

    async def set_watermark(
        self,
        name: TableName,
        watermark: str,
        text: str,
        *,
        expect: Definition | None = None,
        verify: bool = True,
        only_inserts: bool = False,
        last_check: Callable[[], Awaitable[None]] | None = None,
    ) -> Definition:
        change = Change(
            watermarks={watermark: text},
            by_move=True,
            only_inserts=only_inserts,
            last_check=last_check,
        )
        return await self.apply(name, change, expect=expect, force=not verify)

    async def apply(
        self,
        name: TableName,
        change: Change,
        *,
        expect: Definition | None = None,
        force: bool = False,
    ) -> Definition:
        """Verify and publish. Raises HeldError if that is not safe yet."""
        self.steps[name] = "a move, a trim or another proxy to finish with the table"
        async with self.deployment.lock(name, "watermarks") as lock:
            self.steps[name] = "ClickHouse to create the views"
            async with self._building(name) as (build, old):
                if expect and not (old and change.starts_from(expect, old)):
                    raise OvertakenError(name)
                if old and build.is_displaced(old):  # as when a table goes in place
                    gone = old.segments[0].but(missing="it was renamed")
                    renamed = not await build.clickhouse.value(f"EXISTS {gone.table.sql}")
                    old = old.but(segments=(gone, *old.segments[1:])) if renamed else old
                elif old:
                    old = await self._refresh(build, old)
                if old and old.witnessed and old.witnessed.is_replaced:
                    raise _held_by(old, old.bypasses[0])
                if old and old.is_vacant:
                    raise HeldError(name, f"cannot change, since {build.problems[_VACANCY]}.")
                new = await self._draft(build, name, old, change)
                if old and old.layout() != new.layout():
                    _hold_for_statements(old)
                if not old or (old.layout(), old.allow_gaps) != (new.layout(), new.allow_gaps):
                    await _expressions(build, new).check_predicates(new)
                if old and not force:
                    _hold_during_outage(build, old, new)
                new = await build.prepare(new)
                if not old and not force:
                    opened = _as_recorded(build, new) or await first_publication(build, new)
                    new = await build.prepare(opened)
                if not old or old.layout() == new.layout():
                    return await self._publish(build, old, new, from_file=bool(change.table))
                tokens = _tokens(build, new)
            if not force:
                self.steps[name] = "ClickHouse to compare the rows that change segments"
                with naming_grants(self.deployment.config, name):
                    await verify(build.clickhouse, old, new, change.only_inserts and new.late_rows)
            if change.last_check:
                await change.last_check()
            async with self._building(name) as (build, current):
                lock.check()
                if not current or current.layout() != old.layout():
                    raise OvertakenError(name)
                if current.pending:
                    _hold_for_statements(current)
                new = await self._draft(build, name, current, change)
                if not force:
                    _hold_during_outage(build, current, new)
                # A mover on other servers is not kept out by their locks.
                if _tokens(build, new) != tokens and not force:
                    raise OvertakenError(name)
                new = await build.prepare(new)
                from_file = bool(change.table)
                return await self._publish(build, current, new, change.by_move, from_file=from_file)

    async def collect(self, name: TableName, wait: float = 1, erasing: bool = False) -> None:
        """Drop the objects that the definition does not name, once no query can want them.

        `erasing` first waits until that holds of all that are retired by now.
        """
        if erasing and (known := await self.deployment.read(name)):
            last = unused_at(known, max(known.retired.values(), default=0))
            await asyncio.sleep(last - await self.deployment.clickhouse.clock())
        keep_derived = None if erasing else self.deployment.config.trim_grace
        # Under this lock, no edit is being verified on objects that are not published yet.
        async with (
            self.deployment.lock(name, "watermarks", wait=wait),
            self._building(name) as (build, current),
        ):
            now = await build.clickhouse.clock()
            for replica in build.replicas:
                if current and replica.published == current:
                    objects = replica.inventory.values()
                    for each in collector.expired(current, objects, now, keep_derived):
                        await replica.drop(each)

    async def published_objects(self, name: TableName) -> list[TableName]:
        """Those that `withdraw` would drop."""
        async with self._on_every_replica(name) as replicas:
            return list(dict.fromkeys(each for replica in replicas for each in replica.owned()))

    async def withdraw(self, name: TableName) -> list[TableName]:
        """Drop every object that was published for the table, and give their names."""
        dropped = []
        async with self._on_every_replica(name) as replicas:
            for replica in replicas:
                for each in replica.owned():
                    await replica.drop(each)
                    dropped.append(each)
        self.deployment.forget(name)
        return list(dict.fromkeys(dropped))

    @contextlib.asynccontextmanager
    async def _on_every_replica(self, name: TableName) -> AsyncIterator[list[ReplicaObjects]]:
        async with self.deployment.lock(name, "watermarks"), self._building(name) as (build, _):
            if len(build.replicas) < len(self.deployment.replicas_of(name).urls):
                raise TableError(name, "cannot be removed while a replica is down.")
            yield build.replicas

    @contextlib.asynccontextmanager
    async def _building(self, name: TableName) -> AsyncIterator[tuple[Build, Definition | None]]:
        table = self.deployment.config.hybrid_tables.get(name)
        calls = functions_of(name, table) if table else {}
        with naming_grants(self.deployment.config, name):
            async with self.deployment.lock(name, "objects") as lock:
                replicas = [ReplicaObjects(replica, name, lock) for replica in lock.replicas]
                await asyncio.gather(*(replica.open() for replica in replicas))
                build = Build(replicas, self.deployment.commits, calls, name in self.renew)
                yield (
                    build,
                    self.deployment.remember(name, [replica.published for replica in replicas]),
                )
                self.deployment.replicas_of(name).answering = build.clickhouse
                self.problems[name] = list(build.problems.values())
                if not build.problems:
                    self.renew.discard(name)

    async def _refresh(
        self, build: Build, old: Definition, draft: Definition | None = None
    ) -> Definition:
        draft, hearing = draft or old, None
        if draft.is_vacant:
            return await self._fill_vacancy(build, old, draft)
        if draft.witnessed:
            hearing = await hold_hearing(build, draft)
            witnessed = await hearing.of_identity(draft, draft.witnessed)
            draft = draft.but(witnessed=witnessed)
            if witnessed.is_replaced:  # nothing is taken from a table that may be another
                return await self._publish(build, old, draft, hearing=hearing)
        new = await self._resolve(build, old, draft)
        recorded = _as_recorded(build, new)
        new = await build.prepare(recorded or new)
        return await self._publish(build, old, new, by_move=bool(recorded), hearing=hearing)

    async def _fill_vacancy(self, build: Build, old: Definition, draft: Definition) -> Definition:
        """A new table under the name starts with no history, if the entry fits it."""
        problem = "no table has that name"
        if await build.clickhouse.value(f"EXISTS TABLE {draft.name.sql}", QUIET):
            try:
                new = await self._resolve(build, old, draft.but(is_vacant=False))
                await _expressions(build, new).check_predicates(new)
                if is_merge_tree(new.segments[0].engine):
                    return await self._publish(build, old, await build.prepare(new))
                problem = "the table of that name is no MergeTree"
            except (TableError, ClickHouseError) as error:
                problem = f"the entry does not fit the table of that name: {brief(error)}"
        build.problems[_VACANCY] = problem
        return await self._publish(build, old, draft)

    async def _resolve(self, build: Build, old: Definition | None, draft: Definition) -> Definition:
        before, draft = draft, await build.resolve(draft)
        if old and old.in_place and draft != before and await is_swapped(build, before):
            raise OvertakenError(draft.name)  # the columns that were read may be a stranger's
        if not old or (old.columns, old.declared) != (draft.columns, draft.declared):
            draft = draft.but(derived=await _expressions(build, draft).find_derived(draft))
        return draft

    async def _draft(
        self, build: Build, name: TableName, old: Definition | None, change: Change
    ) -> Definition:
        draft = outline(name, change.table, old, build.replicas) if change.table else old
        if draft is None:
            raise TableError(name, "is not published.")
        draft = await self._resolve(build, old, draft)
        if change.table and not build.source(draft.segments[0]).problem:
            published = {key: each.value for key, each in draft.watermarks.items()}
            known = {**published, **change.watermarks}
            values = {key: known.get(key, text) for key, text in change.table.watermarks.items()}
            draft = await _expressions(build, draft).type_watermarks(draft, values)
        elif change.table and old and old.layout() != draft.layout():
            raise HeldError(name, f"cannot change while {build.problems[draft.segments[0].name]}.")
        for watermark, text in change.watermarks.items():
            draft = draft.moved(watermark, text)
        return draft

    async def _publish(
        self,
        build: Build,
        old: Definition | None,
        new: Definition,
        by_move: bool = False,
        hearing: Hearing | None = None,
        from_file: bool = False,
    ) -> Definition:
        """Switch to `new`, whose objects are prepared."""
        if old:
            watermarks = {
                key: each.following(old.watermarks.get(key, each), by_move, time.time())
                for key, each in new.watermarks.items()
            }
            new = new.but(watermarks=watermarks)
        unheard, new = new.witnessed, await with_testimony(build, new.with_version(), hearing)
        if new.witnessed != unheard and not (new.witnessed and new.witnessed.is_replaced):
            new = await build.prepare(new)  # a late view's text rests on what was heard
        new = with_term(self.deployment.config, old, new, renews=from_file)
        if new != old:
            new = await _stamped(build, old, new)
        await build.switch(new)
        self.deployment.remember(new.name, [new])
        return new


def _hold_for_statements(definition: Definition) -> None:
    """Rows that changed segments now could miss one, or get it twice."""
    if definition.bypasses:
        raise _held_by(definition, definition.bypasses[0])
    if definition.pending or definition.parting:
        advice = command_line("statements", definition.name)
        raise HeldError(definition.name, f"cannot change during a statement. See: {advice}")


def _held_by(definition: Definition, bypass: Bypass) -> HeldError:
    name = definition.name
    advice = command_line("resolve", name)
    return HeldError(name, f"cannot change, since {bypass.cause}. See: {advice}")


def _hold_during_outage(build: Build, old: Definition, new: Definition) -> None:
    """While a catalog cannot be asked, its reader may be older than the new predicates need."""
    if old.layout() != new.layout():
        for segment in new.segments:
            source = build.source(segment)
            if segment.iceberg and source.problem and not source.absent:
                raise held(old, new, segment, f"cannot be read: {source.problem}", advise=False)
    moves_back = any(handover.loser.iceberg for handover in handovers(old, new))
    if moves_back and any(s.trim for each in build.ledgers(new) for s in each.sources.values()):
        advice = command_line("trim", old.name)
        fault = f"may lose rows to a trim that was cut short. Finish it: {advice}"
        raise held(old, new, new.segments[0], fault, advise=False)


def _tokens(build: Build, draft: Definition) -> list[str]:
    """Those of the ledgers. Raises if the caller is a mover, and another has taken its turn."""
    tokens = []
    for segment in draft.segments:
        if (lake := segment.iceberg) and (commit := build.source(segment).commit):
            tokens.append(commit.ledger.token)
            if turn := turn_at(lake.catalog, lake.table):
                turn.check(lake.table, commit.ledger.token)
    return tokens


def _as_recorded(build: Build, draft: Definition) -> Definition | None:
    """With the ledger's watermarks, if the view has been lost or has gone back in time."""
    found = None
    for ledger in build.ledgers(draft):
        for name, value in ledger.watermarks.items():
            if ledger.watermarks_at > draft.changed_at and (old := draft.watermarks.get(name)):
                with contextlib.suppress(ValueError):  # it has another type by now
                    new = old.at(value).following(old, True, time.time())
                    found = draft = draft.but(watermarks={**draft.watermarks, name: new})
    return found


def _expressions(build: Build, draft: Definition) -> Expressions:
    return Expressions(build.clickhouse, draft.segments[0].table.sql)


def _exports(definition: Definition) -> list[int]:
    return [segment.verified.exports for segment in definition.segments if segment.verified]


async def _stamped(build: Build, old: Definition | None, new: Definition) -> Definition:
    """With the serial and the times of a publication that takes place now."""
    clickhouse = build.clickhouse
    now = await clickhouse.clock()
    if not old:
        return new.but(serial=1, created_at=now, published_at=now, changed_at=now)
    retreats = {
        (now, move.gainer.name, new.predicates()[move.gainer.name])
        for move in handovers(old, new)
        if not move.gainer.iceberg and await can_match(clickhouse, new, move.rows)
    }
    # Under an earlier generation, rows that have been carried since are still read as hot.
    carried = new.late_rows and _exports(old) != _exports(new)
    same = old.layout() == new.layout() and not carried and (new.late_rows or not old.late_rows)
    same = same and old.as_served.layout() == new.as_served.layout()
    present = (mark.name for replica in build.replicas for mark in replica.marks())
    new = new.but(trusted_until=outlasting(old, new, now))
    return new.but(
        retired=collector.retired(old, new, now, present),
        serial=old.serial + 1,
        published_at=now,
        changed_at=old.changed_at if same else now,
        retreats=(*old.retreats, *sorted(retreats))[-_RETREATS_KEPT:],
    )
