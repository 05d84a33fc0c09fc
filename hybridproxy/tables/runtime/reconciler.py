"""Looks after one hybrid table while the proxy runs."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable

from hybridproxy.clickhouse.errors import UnreachableError, brief
from hybridproxy.clickhouse.lock import BusyError
from hybridproxy.errors import HybridError
from hybridproxy.sql.engines import is_lake
from hybridproxy.tables.ddl.draft import functions_of
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.errors import ForeignObjectError, OvertakenError, TableError, located
from hybridproxy.tables.publish.desired import DesiredState
from hybridproxy.tables.publish.publisher import Change, Publisher
from hybridproxy.tables.runtime.observer import Observer
from hybridproxy.tables.sources import describe
from hybridproxy.tables.status.model import TableStatus
from hybridproxy.tables.status.sizes import MoveReport, Sizes, measure, table_status
from hybridproxy.tables.validate.grants import check_router_rights
from hybridproxy.tables.validate.verify import HeldError

_log = logging.getLogger(__name__)
_TICK_SECONDS = 0.2
_RETRY_SECONDS = 2
_UNSEEN_SECONDS = 5
_SIZES_SECONDS = 30
_TIDY_SECONDS = 60


class _Pace:
    """Work is due when its inputs change, or after a pause that grows with what it cost."""

    def __init__(self) -> None:
        self._inputs: object = None
        self._again_at = 0.0

    def is_due(self, inputs: object = None) -> bool:
        return inputs != self._inputs or time.monotonic() >= self._again_at

    def done(self, inputs: object, pause: float) -> None:
        self._inputs, self._again_at = inputs, time.monotonic() + pause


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
        self.foreign: ForeignObjectError | None = None
        self._publisher, self._observer, self._moves = publisher, observer, moves
        self._trouble = ""  # why the published table cannot be kept up
        self._sizes = Sizes()
        self._unseen: object = None
        self._paces = {job: _Pace() for job in ("desired", "follow", "unseen", "sizes", "tidy")}

    @property
    def status(self) -> TableStatus:
        return table_status(
            self.desired, self._definition, self._sizes, self.refusal or self._trouble
        )

    @property
    def _definition(self) -> Definition | None:
        return self._observer.definitions.get(self.name)

    async def run(self) -> None:
        """Side by side, since a verification or a source that is down can take long."""
        jobs = self.publish_desired, self.follow, self._look_at_unseen, self._measure, self._tidy
        await asyncio.gather(*map(self._repeat, jobs))

    async def _repeat(self, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                if self._observer.reachable:
                    await job()
            except Exception:
                _log.exception("%s: upkeep failed", self.name)
                await asyncio.sleep(_SIZES_SECONDS)
            await asyncio.sleep(_TICK_SECONDS)

    async def publish_desired(self) -> None:
        definition, pace = self._definition, self._paces["desired"]
        change = self.desired.change(definition)
        if change is None:
            self.refusal = ""
            return
        inputs = change, definition and definition.layout(), self._observer.commits(self.name)
        if pace.is_due(inputs):
            started = time.monotonic()
            await self._attempt(change, definition)
            pace.done(inputs, min(max(_RETRY_SECONDS, 10 * (time.monotonic() - started)), 300))

    async def _attempt(self, change: Change, seen: Definition | None) -> None:
        desired, publisher = self.desired, self._publisher
        try:
            published = await publisher.apply(self.name, change, expect=seen, force=desired.force)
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
            self.foreign = error if isinstance(error, ForeignObjectError) else None
        else:
            desired.published(change)
            self.refusal, self.foreign = "", None
            if published != seen:
                values = "".join(f", {n} {w.value}" for n, w in published.watermarks.items())
                _log.info("%s: published revision %d%s", self.name, published.serial, values)
            await self._observer.look()
            desired.change(published)
            for watermark in desired.watermarks(published) if change.table else ():
                if watermark.state == "stale":
                    _log.warning("%s: %s is stale. %s", self.name, watermark.name, watermark.reason)
            if change.table and (
                lack := await check_router_rights(publisher.deployment.clickhouse)
            ):
                _log.warning("%s", lack)
        self.tried = True

    async def follow(self, now: bool = False) -> None:
        """Only when something that the definition rests on has changed, or the last try failed."""
        pace, publisher = self._paces["follow"], self._publisher
        inputs = self._observer.fingerprint(self.name), self._unseen, self.name in publisher.renew
        if not self._definition or not (now or pace.is_due(inputs)):
            return
        try:
            await publisher.follow(self.name)
            problems = [f"{self.name}: {problem}" for problem in publisher.problems[self.name]]
        except HybridError as error:
            problems = [self._located(error)]
        if problems and "\n".join(problems) != self._trouble:
            _log.error("%s", "\n".join(problems))
        self._trouble = "\n".join(problems)
        pace.done(inputs, _RETRY_SECONDS if problems else math.inf)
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

    async def _measure(self) -> None:
        definition, pace = self._definition, self._paces["sizes"]
        inputs = definition and definition.serial, self._observer.pins(self.name)
        if definition and pace.is_due(inputs):
            started = time.monotonic()
            self._sizes = await measure(self._publisher.deployment, definition, self._moves)
            cost = time.monotonic() - started
            pace.done(inputs, max(_SIZES_SECONDS, 100 * cost))
            await asyncio.sleep(5 * cost)

    async def _tidy(self) -> None:
        pace = self._paces["tidy"]
        if pace.is_due():
            if self._observer.has_leftovers(self.name) and not self.desired.hold:
                with contextlib.suppress(HybridError):
                    await self._publisher.tidy(self.name)
            pace.done(None, _TIDY_SECONDS)

    def _located(self, error: HybridError) -> str:
        if not isinstance(error, TableError):
            error = TableError(self.name, brief(error))
        return located(error, self.desired.path, self._publisher.deployment.config)
