"""Run the mover for each table with a policy, in a process of its own: it neither stalls the
proxy nor leaves its memory behind."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.ipc import spawn
from hybridproxy.model import TableName
from hybridproxy.mover.progress import MoverState
from hybridproxy.mover.schedule.policy import due_export, due_value, is_upkeep_due
from hybridproxy.sql.engines import is_merge_tree
from hybridproxy.tables.validate.checksum import PARTS_STAMP

if TYPE_CHECKING:
    from hybridproxy.tables.runtime.registry import Registry

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60
# Short turns come one after another. A long or a stuck one lets the next begin beside it.
_ALONE_SECONDS = 10.0
_AT_ONCE = 4


class Scheduler:
    def __init__(self, registry: Registry, is_busy: Callable[[], bool]) -> None:
        """`is_busy` says that queries are waiting for a place, which go first."""
        self._registry, self._is_busy = registry, is_busy
        self._done: dict[TableName, object] = {}  # what its last whole turn had to work on
        self.states: dict[TableName, MoverState] = {}
        self._due: dict[TableName, float] = {}
        self._trim_next: set[TableName] = set()
        self._known: dict[TableName, str] = {}  # the policies that `_due` and `_done` are for
        self._turns: dict[TableName, asyncio.Task[None]] = {}

    async def run(self) -> None:
        """For ever; cancel to stop."""
        try:
            while True:
                await self._start_due_turns()
                await asyncio.sleep(0.5)
        finally:
            for turn in self._turns.values():
                turn.cancel()
            await asyncio.gather(*self._turns.values(), return_exceptions=True)

    async def _start_due_turns(self) -> None:
        policies, running = self._policies(), self._running()
        self.states = {name: self.states.get(name, MoverState()) for name in [*policies, *running]}
        self._known = {name: each for name, each in self._known.items() if name in policies}
        for name, policy in policies.items():
            if name in running:
                continue
            if self._known.get(name) != policy:
                self._known[name], self._due[name], self._done[name] = policy, 0, None
            is_due = name in self._registry.tables and self._due[name] <= time.monotonic()
            if is_due and len(self._running()) < _AT_ONCE and self._may_start():
                self._turns[name] = asyncio.create_task(self._take_turn(name))
                await asyncio.wait([self._turns[name]], timeout=_ALONE_SECONDS)

    def _running(self) -> list[TableName]:
        self._turns = {name: turn for name, turn in self._turns.items() if not turn.done()}
        return list(self._turns)

    def _policies(self) -> dict[TableName, str]:
        tables = self._registry.config.hybrid_tables
        return {
            name: f"{table.keep_hot} {table.export_after} {table.keep_total} {table.keep_snapshots}"
            for name, table in tables.items()
            if table.has_upkeep and name not in self._registry.vacant
        }

    async def _take_turn(self, name: TableName) -> None:
        pause = self._registry.config.move_interval
        ending: dict[str, Any] = {"done": True}
        try:
            if (work := await self._work_of(name)) != self._done.pop(name, None):
                ending = await self._run_job(name)
            if ending == {"done": True}:
                self._done[name] = work
        except Exception as error:  # whatever it is, the proxy goes on
            ending = {"error": f"The mover could not run: {error}"}
        state = replace(self.states[name], step="", rows_done=0, rows_total=0)
        self._trim_next.discard(name)
        if "error" in ending:
            text = ending["error"].removeprefix(f"{name}: ")
            log.error("%s: %s", name, text)
            state = replace(state, errors=state.errors + 1, last_error=text)
            pause = min(pause, _RETRY_SECONDS * state.errors)
        elif ending.get("done"):
            state = replace(state, last_error="", last_success=time.time())
        if ending.get("grace"):
            self._trim_next.add(name)
            pause = ending["grace"]
        self.states = {**self.states, name: replace(state, next_run=time.time() + pause)}
        self._due[name] = time.monotonic() + pause

    def _may_start(self) -> bool:
        return self._registry.config.may_move_at(*time.gmtime()[3:5]) and not self._is_busy()

    async def _work_of(self, name: TableName) -> object:
        """While it stays the same a turn would find nothing to do, so no process is started."""
        table, clickhouse = (
            self._registry.config.hybrid_tables[name],
            self._registry.deployment.clickhouse,
        )
        (definition, ledgers), now = self._registry.published(name), await clickhouse.clock()
        if any(is_upkeep_due(table, ledger, now) for ledger in ledgers):
            return now
        if not (period := table.hot_period):
            return ()
        [watermark] = table.lake_watermarks
        cold = " OR ".join(
            f"({definition.predicates()[s.name]})" for s in definition.segments if s.iceberg
        )
        parts = [
            await clickhouse.value(
                f"SELECT {PARTS_STAMP} FROM {segment.table.sql} WHERE {cold}", EXACT
            )
            for segment in definition.segments
            if is_merge_tree(segment.engine)
        ]
        due = [due_value(definition, watermark, period, now, table.time_unit)]
        if table.export_after:
            due.append(due_export(definition, table, now))
        return due, definition.layout(), definition.columns, parts, [each.token for each in ledgers]

    async def _run_job(self, name: TableName) -> dict[str, Any]:
        """Give it up, which is safe at any moment, if the table loses its policies."""
        job = asyncio.create_task(self._follow_job(name))
        try:
            while name in self._policies() and not job.done():
                await asyncio.wait([job], timeout=1)
            return job.result() if job.done() else {}
        finally:
            job.cancel()
            await asyncio.wait([job])

    async def _follow_job(self, name: TableName) -> dict[str, Any]:
        async with spawn("hybridproxy.mover.schedule.job", new_session=True) as (process, ipc):
            # The last good configuration, not the file, which may be broken by now.
            ipc.send((self._registry.config, name, name in self._trim_next))
            async for event in ipc.messages():
                if "ended" in event:
                    return dict(event["ended"])
                self._hear(name, event)
            return {"error": f"The mover ended with status {await process.wait()}."}

    def _hear(self, name: TableName, event: dict[str, Any]) -> None:
        state = self.states[name]
        if "note" in event:
            log.info("%s: %s", name, event["note"].removeprefix(f"{name}: "))
        elif "step" in event:
            state = replace(state, step=event["step"], rows_done=0, rows_total=event["rows"])
        else:
            state = replace(state, rows_done=state.rows_done + event["advance"])
        self.states = {**self.states, name: state}
