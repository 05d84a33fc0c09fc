"""Looks after one hybrid table while the proxy runs."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from hybridproxy.clickhouse.capabilities import TooOldError
from hybridproxy.clickhouse.errors import UnreachableError, brief
from hybridproxy.clickhouse.lock import BusyError
from hybridproxy.errors import HybridError
from hybridproxy.sql.engines import is_lake
from hybridproxy.tables.ddl.draft import functions_of
from hybridproxy.tables.ddl.objects import definition_in
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.errors import ForeignObjectError, OvertakenError, TableError, located
from hybridproxy.tables.publish.desired import DesiredState
from hybridproxy.tables.publish.publisher import Change, Publisher
from hybridproxy.tables.runtime.observer import Observer
from hybridproxy.tables.runtime.work_queue import Job
from hybridproxy.tables.sources import describe
from hybridproxy.tables.status.model import TableStatus
from hybridproxy.tables.status.sizes import MoveReport, Sizes, measure, table_status, unreadable
from hybridproxy.tables.validate.grants import check_router_rights
from hybridproxy.tables.validate.verify import HeldError
from hybridproxy.tables.witness.conflicts import witnessed_now

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 2
_UNSEEN_SECONDS = 5
_REPLICAS_SECONDS = 15
_WITNESSES_SECONDS = 20
_SIZES_SECONDS = 30
_COLLECT_SECONDS = 60


class _Pace:
    """Work is due when its inputs change, or after a pause that grows with what it cost."""

    def __init__(self) -> None:
        self._inputs: object = None
        self.again_at = 0.0

    def is_due(self, inputs: object = None) -> bool:
        return inputs != self._inputs or time.monotonic() >= self.again_at

    def done(self, inputs: object, pause: float) -> None:
        self._inputs, self.again_at = inputs, time.monotonic() + pause


def _has_unseen(definition: Definition) -> bool:
    return any(s.function or (is_lake(s.engine) and not s.iceberg) for s in definition.segments)


class TableReconciler:
    def __init__(
        self,
        desired: DesiredState,
        publisher: Publisher,
        observer: Observer,
        moves: MoveReport | None,
    ) -> None:
        self.desired, self.name = desired, desired.name
        self.tried = False  # the file's entry has been published, held or refused
        self.refusal = ""  # why the file's entry is no good
        self.refusals = 0
        self.fatal: HybridError | None = None
        self.refreshing = asyncio.Lock()
        self._publisher, self._observer, self._moves = publisher, observer, moves
        self._trouble = ""  # why the published table cannot be kept up
        self._sizes = Sizes()
        self._unseen: object = None
        self._seen: tuple[int, object] = (-1, None)  # the observer's version, and the fingerprint
        self._followed = self._suspected = False
        self._unreadable: dict[str, str] = {}  # why, by segment
        self._probed_at = self._rested_at = -math.inf
        jobs = "desired", "follow", "unseen", "replicas", "witnesses", "sizes", "collect"
        self._paces = {job: _Pace() for job in jobs}

    @property
    def status(self) -> TableStatus:
        sizes = replace(self._sizes, unreadable=self._unreadable)
        return table_status(self.desired, self._definition, sizes, self.refusal or self._trouble)

    @property
    def _definition(self) -> Definition | None:
        return self._observer.definitions.get(self.name)

    def suspect(self) -> None:
        """A query has failed on it."""
        self._suspected = True

    def due(self) -> Iterator[Job]:
        """Side by side, since a verification or a source that is down can take long."""
        definition, paces, now = self._definition, self._paces, time.monotonic()

        def routine(name: str, work: Callable[[], Awaitable[None]], rank: int = 3) -> Job:
            return Job((rank, paces[name].again_at), (self, name), work, routine=True)

        if not (change := self.desired.change(definition)):
            self.refusal = ""
        elif paces["desired"].is_due(self._desired_inputs(change)):
            yield Job((int(not self.tried), 0), (self, "desired"), self.publish_desired)
        if not definition:
            return
        if self._seen[0] != self._observer.version:
            self._seen = self._observer.version, self._observer.fingerprint(self.name)
        if paces["follow"].is_due(self._follow_inputs(self._seen[1])):
            yield Job((0 if self._followed else 2, 0), (self, "follow"), self.follow)
        if _has_unseen(definition) and paces["unseen"].is_due():
            yield routine("unseen", self._look_at_unseen)
        if self._suspected and now - self._probed_at > _RETRY_SECONDS:
            yield Job((1, self._probed_at), (self, "probe"), self._probe)
        if definition.is_replicated and paces["replicas"].is_due():
            yield routine("replicas", self._look_at_replicas)
        if definition.witnessed and paces["witnesses"].is_due():
            yield routine("witnesses", self._hear_witnesses)
        if now > self._rested_at and paces["sizes"].is_due(self._sizes_inputs()):
            yield routine("sizes", self._measure, 2 if paces["sizes"].again_at > now else 3)
        if paces["collect"].is_due() and self._observer.has_leftovers(self.name):
            yield routine("collect", self._collect)

    def _desired_inputs(self, change: Change) -> object:
        layout = self._definition and self._definition.layout()
        return change, layout, self._observer.commits(self.name)

    def _follow_inputs(self, fingerprint: object) -> object:
        return fingerprint, self._unseen, self.name in self._publisher.renew

    def _sizes_inputs(self) -> object:
        serial = self._definition and self._definition.serial
        return serial, self._observer.pins(self.name), self._observer.commits(self.name)

    async def publish_desired(self) -> None:
        definition, pace = self._definition, self._paces["desired"]
        change = self.desired.change(definition)
        if change is None:
            self.refusal = ""
            return
        inputs = self._desired_inputs(change)
        if pace.is_due(inputs):
            started = time.monotonic()
            await self._attempt(change, definition)
            pace.done(inputs, min(max(_RETRY_SECONDS, 10 * (time.monotonic() - started)), 300))

    async def _attempt(self, change: Change, seen: Definition | None) -> None:
        desired, publisher = self.desired, self._publisher
        is_undisturbed, forced = self._observer.watch(self.name), desired.force
        try:
            published = await publisher.apply(self.name, change, expect=seen, force=forced)
        except HeldError as error:
            if (hold := self._located(error)) != desired.hold:
                _log.warning("%s", hold)
            desired.hold, self.refusal = hold, ""
        except (UnreachableError, BusyError, OvertakenError):
            return
        except HybridError as error:
            if (refusal := self._located(error)) != self.refusal:
                _log.error("%s", refusal)
                self.refusals += self.tried
            self.refusal = refusal
            self.fatal = error if isinstance(error, ForeignObjectError | TooOldError) else None
        else:
            desired.published(change)
            self.refusal, self.fatal = "", None
            if published != seen:
                values = "".join(f", {n} {w.value}" for n, w in published.watermarks.items())
                _log.info("%s: published revision %d%s", self.name, published.serial, values)
            await self._observer.look()
            desired.change(published)
            # At start this has done the work of `follow`, which would repeat it for every table.
            is_sound = not (self._followed or forced or publisher.problems[self.name])
            if is_sound and published == self._definition and is_undisturbed():
                inputs = self._follow_inputs(self._observer.fingerprint(self.name))
                self._paces["follow"].done(inputs, math.inf)
                self._followed = True
            if change.table:
                for watermark in desired.watermarks(published):
                    if watermark.state == "stale":
                        _log.warning(
                            "%s: %s is stale. %s", self.name, watermark.name, watermark.reason
                        )
                if lack := await check_router_rights(publisher.deployment.clickhouse):
                    _log.warning("%s", lack)
        self.tried = True

    async def follow(self, now: bool = False) -> None:
        """Only when something that the definition rests on has changed, or the last try failed."""
        pace, publisher = self._paces["follow"], self._publisher
        inputs = self._follow_inputs(self._observer.fingerprint(self.name))
        if not self._definition or not (
            pace.is_due(inputs) or (now and _has_unseen(self._definition))
        ):
            return
        try:
            await publisher.follow(self.name)
            problems = [f"{self.name}: {problem}" for problem in publisher.problems[self.name]]
        except HybridError as error:
            problems = [self._located(error)]
        if problems and "\n".join(problems) != self._trouble:
            _log.error("%s", "\n".join(problems))
        self._trouble, self._followed = "\n".join(problems), True
        pace.done(inputs, _RETRY_SECONDS if problems else math.inf)
        self._paces["witnesses"].done(None, _WITNESSES_SECONDS)
        await self._observer.look()

    async def _look_at_unseen(self) -> None:
        """Columns behind a function or in a lake change with no trace in system.tables."""
        definition, pace = self._definition, self._paces["unseen"]
        if not definition or not pace.is_due():
            return
        calls, columns = functions_of(self.name, self.desired.table), []
        for segment in definition.segments:
            call = calls.get(segment.origin)
            if call or (is_lake(segment.engine) and not segment.iceberg):
                what = call.local.sql if call else segment.table.sql
                with contextlib.suppress(HybridError):
                    columns.append(await describe(self._publisher.deployment.clickhouse, what))
        self._unseen = columns or None
        pace.done(None, _UNSEEN_SECONDS)

    async def _look_at_replicas(self) -> None:
        """The observer watches only those that the file lists. Others may join, or come back."""
        with contextlib.suppress(HybridError):
            inventories = await self._publisher.deployment.survey(self.name)
            found = [definition_in(each, self.name) for each in inventories.values()]
            if any(each != self._definition for each in found):
                self._paces["follow"].again_at = 0
        self._paces["replicas"].done(None, _REPLICAS_SECONDS)

    async def _hear_witnesses(self) -> None:
        """The query log and other shards change with no trace in what the observer reads."""
        if definition := self._definition:
            with contextlib.suppress(HybridError):
                heard = await witnessed_now(self._publisher.deployment, definition)
                if heard.witnessed != definition.witnessed:
                    self._paces["follow"].again_at = 0
        self._paces["witnesses"].done(None, _WITNESSES_SECONDS)

    async def _probe(self) -> None:
        """Again and again while a segment fails, so that a repair shows soon."""
        self._suspected = False
        if definition := self._definition:
            found = await unreadable(self._publisher.deployment.clickhouse, definition)
            if self._unreadable and not found:
                self._paces["sizes"].again_at = self._rested_at = 0
            self._unreadable = found
            self._suspected |= bool(found)
        self._probed_at = time.monotonic()

    async def _measure(self) -> None:
        if definition := self._definition:
            started, inputs = time.monotonic(), self._sizes_inputs()
            sizes = await measure(self._publisher.deployment, definition, self._moves)
            self._sizes, self._unreadable = sizes, sizes.unreadable
            self._suspected |= bool(sizes.unreadable)
            cost = 0 if sizes.unreadable else time.monotonic() - started
            pause, troubled = (
                max(_SIZES_SECONDS, 100 * cost),
                sizes.moves.conflicts or sizes.moves.alarms,
            )
            self._paces["sizes"].done(inputs, pause / 6 if troubled else pause)
            self._rested_at = time.monotonic() + 5 * cost

    async def _collect(self) -> None:
        with contextlib.suppress(HybridError):
            await self._publisher.collect(self.name)
        self._paces["collect"].done(None, _COLLECT_SECONDS)

    def _located(self, error: HybridError) -> str:
        if not isinstance(error, TableError):
            error = TableError(self.name, brief(error))
        return located(error, self.desired.path, self._publisher.deployment.config)
