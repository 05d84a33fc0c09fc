"""Run the mover for each table with a policy, in a process of its own: it neither stalls the
proxy nor leaves its memory behind."""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hybridproxy.ipc import spawn
from hybridproxy.model import TableName
from hybridproxy.mover.progress import MoverState

if TYPE_CHECKING:
    from hybridproxy.tables.runtime.registry import Registry

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60


class Scheduler:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.states: dict[TableName, MoverState] = {}
        self._due: dict[TableName, float] = {}
        self._trim_next: set[TableName] = set()

    async def run(self) -> None:
        """For ever; cancel to stop."""
        policies: dict[TableName, str] = {}
        while True:
            known, policies = policies, self._policies()
            self.states = {name: self.states.get(name, MoverState()) for name in policies}
            for name, policy in policies.items():
                if known.get(name) != policy:
                    self._due[name] = 0
                if name in self._registry.tables and self._due[name] <= time.monotonic():
                    await self._take_turn(name)
            await asyncio.sleep(0.5)

    def _policies(self) -> dict[TableName, str]:
        tables = self._registry.config.hybrid_tables
        return {
            name: f"{table.keep_hot} {table.keep_total} {table.keep_snapshots}"
            for name, table in tables.items()
            if table.keep_hot or table.has_upkeep
        }

    async def _take_turn(self, name: TableName) -> None:
        pause = self._registry.config.move_interval
        try:
            ending = await self._run_job(name)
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
        self.states = {**self.states, name: state}
        self._due[name] = time.monotonic() + pause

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
