"""The hybrid tables of a running proxy: what is published, kept in step with the file."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from hybridproxy.config.load import load
from hybridproxy.config.schema import Config
from hybridproxy.config.tables import TableConfig
from hybridproxy.errors import HybridError
from hybridproxy.ledger.state import Ledger
from hybridproxy.model import HybridTable, Snapshot, TableName
from hybridproxy.readings import Reading
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.desired import DesiredState, NothingDesired
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.runtime.names import NameIndex
from hybridproxy.tables.runtime.observer import Observer
from hybridproxy.tables.runtime.reconciler import TableReconciler
from hybridproxy.tables.runtime.watcher import FileWatcher
from hybridproxy.tables.runtime.work_queue import WorkQueue
from hybridproxy.tables.status.model import TableStatus
from hybridproxy.tables.status.sizes import MoveReport
from hybridproxy.tables.witness.record import Witnessed

_log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 10
_TICK_SECONDS = 0.1
_REFRESH_SECONDS = 60
_STUCK_SECONDS = 30  # after which later refreshes no longer wait for a table
_TURN_SECONDS = 1  # after which the next table's refresh starts beside this one's
_WAITING_SECONDS = 5  # after which the status says what an edit waits for


class Registry:
    def __init__(
        self,
        config_path: Path,
        config: Config,
        *,
        publish: bool = True,
        force: bool = False,
        moves: MoveReport | None = None,
    ) -> None:
        """Without `publish` it only follows. `force` publishes the file even if held or stale."""
        self.config = config
        self.deployment = Deployment(config)
        self._publisher = Publisher(self.deployment)
        self._publisher.renew = set(config.hybrid_tables)
        self.path, self._publish, self._moves = config_path, publish, moves
        self._observer = Observer(self.deployment)
        self._watcher = FileWatcher(config_path)
        self._reconcilers: dict[TableName, TableReconciler] = {}
        self._queue = WorkQueue()
        self._started_with = config
        self._has_started = False
        self._refreshing: Reading[list[asyncio.Task[None]]] = Reading(self._start_refreshes, [])
        self._refreshes: dict[asyncio.Task[None], tuple[TableName, float]] = {}  # and since when
        self._following: dict[TableName, Reading[None]] = {}
        self._file_error, self._file_failures = "", 0
        self._assign(config, 0, force)

    @property
    def tables(self) -> Mapping[TableName, HybridTable]:
        """Replaced whole, never changed."""
        return self._observer.tables

    @property
    def names(self) -> NameIndex:
        return self._observer.names

    @property
    def needs_restart(self) -> list[str]:
        """The keys whose saved values are not in use."""
        return self.config.restart_keys(self._started_with)

    @property
    def ready(self) -> bool:
        """Every table has been published, and a replica has them now."""
        if not self._has_started:
            # What was published before is good to serve while a long verification runs.
            tried = not self._is_starting or all(each.tried for each in self._reconcilers.values())
            self._has_started = tried and self.config.hybrid_tables.keys() <= self.tables.keys()
        return self._has_started and bool(self._observer.serving)

    @property
    def _is_starting(self) -> bool:
        learnt_at = self._observer.learnt_at
        return learnt_at is None or time.monotonic() < learnt_at + _PATIENCE_SECONDS

    @property
    def has_learnt(self) -> bool:
        """Whether ClickHouse has told which tables are tiered. Until then nothing is answered."""
        return self._observer.learnt_at is not None

    @property
    def is_confirmed(self) -> bool:
        """Whether it has told so lately that no trim can have overtaken the definitions."""
        return self._observer.is_confirmed

    @property
    def is_kept_waiting(self) -> bool:
        """Whether no replica has answered the last look, and one has not refused it either."""
        return not self._observer.reachable and self.deployment.replicas.is_slow

    @property
    def failure(self) -> str:
        """Why no replica answers."""
        return self._observer.failure

    @property
    def undefined(self) -> Mapping[TableName, str]:
        """The tables that are or may be tiered, but have no definition at present, and why."""
        if self._has_started or not self._is_starting:
            return self._observer.undefined
        # All its objects may have been lost, as in a restore, while its ledger knows better.
        untried = {
            name: "its view has not been published yet"
            for name in self._started_with.hybrid_tables.keys() - self.tables.keys()
            if name not in self._reconcilers or not self._reconcilers[name].tried
        }
        return {**untried, **self._observer.undefined}

    @property
    def arriving(self) -> Collection[TableName]:
        """Of the undefined, those whose history is on its way from another name."""
        return self._observer.arriving

    @property
    def vacant(self) -> Collection[TableName]:
        """The entries whose table has been dropped or renamed, and that have no other yet."""
        return self._observer.vacant

    @property
    def turned_up(self) -> Collection[str]:
        """The UUIDs of the tables that had lost their names, and have one again."""
        return self._observer.turned_up

    @property
    def kept_up(self) -> Mapping[TableName, Definition]:
        """The tables of the file, and those that were renamed from one of them."""
        return self._observer.kept_up

    @property
    def unlisted(self) -> list[TableName]:
        """The tiered tables that the file does not name. They are served, but not kept up."""
        return sorted(self.tables.keys() - self.config.hybrid_tables.keys() - self._renamed.keys())

    @property
    def status(self) -> Mapping[TableName, TableStatus]:
        found = {name: reconciler.status for name, reconciler in self._reconcilers.items()}
        for name, reconciler in self._reconcilers.items():
            if (seconds := self._queue.running_for((reconciler, "desired"))) > _WAITING_SECONDS:
                step = self._publisher.steps.get(name, "ClickHouse")
                waits = f"The file's entry has waited {seconds:.0f} s for {step}."
                found[name] = replace(found[name], waiting=waits)
        failure = self._observer.failure
        return {name: replace(each, error=failure or each.error) for name, each in found.items()}

    @property
    def reload_failures(self) -> int:
        return self._file_failures + sum(
            reconciler.refusals for reconciler in self._reconcilers.values()
        )

    @property
    def file_error(self) -> str:
        """Why the saved file cannot be read at all."""
        return self._file_error

    @property
    def reload_error(self) -> str:
        refusals = (
            reconciler.refusal for reconciler in self._reconcilers.values() if reconciler.refusals
        )
        return self._file_error or "\n".join(filter(None, refusals))

    def is_fresh(self, name: TableName) -> bool:
        """Whether a query may be planned on the definition."""
        return self._observer.is_fresh(name)

    def serves(self, replica_url: str) -> bool:
        return replica_url in self._observer.serving

    async def call_up(self, standby_url: str) -> None:
        """It is about to get a query."""
        await asyncio.shield(self._observer.call_up(standby_url))

    def stands_in(self, standby_url: str, name: TableName) -> bool:
        return self._observer.stands_in(standby_url, name)

    def snapshot(self, name: TableName, segment: str) -> Snapshot | None:
        """What the segment reads on every serving replica, if that is known to be the latest."""
        return self._observer.snapshot(name, segment)

    def reload(self) -> None:
        self._watcher.poke()

    def suspect(self, name: TableName) -> None:
        """A query has failed on the table, so look at once whether a segment is down."""
        if reconciler := self._reconcilers.get(name):
            reconciler.suspect()
            self._queue.woken.set()

    def published(self, name: TableName) -> tuple[Definition, list[Ledger]]:
        return self._observer.definitions[name], self._observer.ledgers(name)

    def witnessed(self, name: TableName) -> Witnessed | None:
        """Of a table that has witnesses, and is still the one that it was."""
        definition = self._observer.definitions.get(name)
        witnessed = definition and definition.witnessed
        return witnessed if witnessed and not witnessed.is_replaced else None

    async def look(self) -> None:
        """Read the definitions now. Callers that arrive together share one look."""
        await asyncio.shield(self._observer.look())

    async def follow(self, name: TableName) -> None:
        """Publish a table again now, in any worker. A failure shows in its status."""
        if name not in self._following:
            self._following[name] = Reading(functools.partial(self._follow, name), None)
        await self._following[name].read()

    async def _follow(self, name: TableName) -> None:
        if name in self.config.hybrid_tables or name in self.kept_up:
            with contextlib.suppress(HybridError):
                await self._publisher.follow(name)
        await self._observer.look()

    async def refresh(self) -> None:
        """One pass now: the file's entries, the columns, the definitions and the snapshots.

        What is not done by its deadline goes on in the background.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_SECONDS):
                for task in await self._refreshing.read():
                    await asyncio.shield(task)
                await self._observer.look_at_catalogs(_PATIENCE_SECONDS)

    async def _start_refreshes(self) -> list[asyncio.Task[None]]:
        """In turn, but a table that takes long holds up no other, and is not waited for again."""
        await self._observer.look()
        await self._observer.look_at_catalogs(_PATIENCE_SECONDS)
        if not self._observer.reachable:
            return []
        now, started = time.monotonic(), []
        stuck = {name for name, at in self._refreshes.values() if now - at > _STUCK_SECONDS}
        for name, reconciler in list(self._reconcilers.items()):
            if name not in stuck:
                task = asyncio.create_task(self._refresh_table(reconciler))
                self._refreshes[task] = name, time.monotonic()
                task.add_done_callback(self._refreshes.pop)
                started.append(task)
                await asyncio.wait([task], timeout=_TURN_SECONDS)
        return started

    async def _refresh_table(self, reconciler: TableReconciler) -> None:
        async with reconciler.refreshing:
            if not self._queue.running_for((reconciler, "desired")):
                await reconciler.publish_desired()
            await reconciler.follow(now=True)

    async def run(self) -> None:
        """For ever. Raises HybridError if, at start, a hybrid name is another object's or
        ClickHouse is too old."""
        own = [asyncio.create_task(job) for job in (self._observer.run(), self._follow_file())]
        queue, seen, scanned_at = self._queue, None, 0.0
        try:
            while True:
                state = self._observer.version, self._reconcilers
                if queue.woken.is_set() or state != seen or time.monotonic() - scanned_at > 1:
                    seen, scanned_at = state, time.monotonic()
                    self._dispatch()
                done, _ = await asyncio.wait(own, timeout=_TICK_SECONDS)
                for task in done:
                    task.result()
        finally:
            for task in own:
                task.cancel()
            await asyncio.gather(*own, *queue.cancel(lambda _: False), return_exceptions=True)

    def _dispatch(self) -> None:
        if self._publish and self._reconcilers.keys() != {
            *self.config.hybrid_tables,
            *self._renamed,
        }:
            self._assign(self.config, 0)
        queue, reconcilers = self._queue, set(self._reconcilers.values())
        queue.woken.clear()
        queue.cancel(unless=lambda key: isinstance(key, tuple) and key[0] in reconcilers)
        for reconciler in self._reconcilers.values():
            if reconciler.fatal and not self.ready and not self._has_started:
                raise HybridError(reconciler.refusal)
        if self._observer.reachable and queue.has_room:
            queue.start(job for each in self._reconcilers.values() for job in each.due())

    async def close(self) -> None:
        for task in self._refreshes:
            task.cancel()
        await asyncio.gather(*self._refreshes, return_exceptions=True)
        await self.deployment.close()

    async def _follow_file(self) -> None:
        while True:
            edited_at = await self._watcher.changed()
            try:
                config = await asyncio.to_thread(load, self.path)
            except HybridError as error:
                self._file_error = str(error)
                self._file_failures += 1
                if self._publish:
                    _log.error("%s\nNothing changed: the last good file stays in use.", error)
                continue
            self._file_error = ""
            if config != self.config:
                self._queue.woken.set()
                if config.catalogs != self.config.catalogs:
                    self._publisher.renew = set(config.hybrid_tables)
                await self.deployment.reconfigure(config)
                self.config = config
                self._assign(config, edited_at)

    @property
    def _renamed(self) -> dict[TableName, TableConfig]:
        """The tables that are kept up with no entry of their own, and the entries that they had."""
        entries = self.config.hybrid_tables
        return {
            name: entries[each.home]
            for name, each in self.kept_up.items()
            if name not in entries and each.home in entries
        }

    def _reconciler_for(self, desired: DesiredState) -> TableReconciler:
        known = self._reconcilers.get(desired.name)
        if known and type(known.desired) is type(desired):
            return known
        return TableReconciler(desired, self._publisher, self._observer, self._moves)

    def _assign(self, config: Config, edited_at: float, force: bool = False) -> None:
        reconcilers = {}
        if self._publish:
            for name, table in config.hybrid_tables.items():
                reconcilers[name] = self._reconciler_for(
                    DesiredState(name, table, self.path, force)
                )
                reconcilers[name].desired.edit(table, edited_at)
                reconcilers[name].tried |= self._has_started  # its refusal is a failed reload
            for name, table in self._renamed.items():
                reconcilers[name] = self._reconciler_for(NothingDesired(name, table, self.path))
                reconcilers[name].tried = True
        self._file_failures += sum(
            k.refusals for n, k in self._reconcilers.items() if n not in reconcilers
        )
        self._reconcilers = reconcilers
