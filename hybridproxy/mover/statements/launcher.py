"""Start the processes that work on statements, for each table in the order in which they came."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine
from typing import Any

from hybridproxy.config.schema import Config
from hybridproxy.ipc import IpcConnection
from hybridproxy.model import TableName
from hybridproxy.mover.statements.messages import Finish, Outcome, WriteColumns
from hybridproxy.mover.statements.processes import Process, Processes
from hybridproxy.statements.work import Order

log = logging.getLogger(__name__)

# A new column is left virtual for a while, as in a part that has not merged yet.
FILL_AFTER_SECONDS = 20.0
_MAX_FILL_FAILURES = 5


class Job:
    def __init__(self) -> None:
        self.reached: set[str] = set()
        self.rows_done = self.rows_total = 0
        self.ending: dict[str, Any] | None = None  # empty if another mover had the turn
        self.task: asyncio.Task[None] | None = None
        self._ipc: IpcConnection | None = None
        self._changed = asyncio.Event()

    async def until(self, stage: str, seconds: float | None = None) -> bool:
        """Whether it has reached the stage, or has ended, within that time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while stage not in self.reached and self.ending is None:
                    self._changed.clear()
                    await self._changed.wait()
                return True
        return False

    def tell(self, outcome: Outcome) -> None:
        if self._ipc:
            self._ipc.send(outcome)

    def cancel(self) -> None:
        """That is safe at any moment."""
        if self.task:
            self.task.cancel()

    async def follow(self, mover: Process, orders: object) -> dict[str, Any]:
        self._ipc = mover.ipc
        try:
            mover.ipc.send(orders)
            async for event in mover.ipc.messages():
                if "ended" in event:
                    return dict(event["ended"])
                self._hear(event)
        finally:
            self._ipc = None
        return {"error": f"The mover ended with status {await mover.process.wait()}"}

    def end(self, ending: dict[str, Any]) -> None:
        self.ending = ending
        self._changed.set()

    def _hear(self, event: dict[str, Any]) -> None:
        if "reached" in event:
            self.reached.add(event["reached"])
            self._changed.set()
        elif "note" in event:
            log.info("%s", event["note"])
        elif "step" in event:
            self.rows_total += event["rows"]
        else:
            self.rows_done += event["advance"]


class Launcher:
    def __init__(self, config: Callable[[], Config]) -> None:
        self._config, self._processes = config, Processes()
        self._turns: dict[TableName, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tasks: set[asyncio.Task[None]] = set()
        self._fills: dict[TableName, asyncio.Task[None]] = {}

    def is_busy(self, name: TableName) -> bool:
        return name in self._turns and self._turns[name].locked()

    def start(self, work: Order | Finish | WriteColumns) -> Job:
        """It goes on whatever becomes of the caller."""
        tables = [each.table for each in work.changes] if isinstance(work, Order) else [work.table]
        job = Job()
        job.task = self._in_background(self._run(job, work, tables))
        return job

    def fill_later(self, name: TableName) -> None:
        """Write a new column's values into the lake. If this is cut short, upkeep does it."""
        if earlier := self._fills.get(name):
            earlier.cancel()
        self._fills[name] = self._in_background(self._fill(name))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._processes.close()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run(
        self, job: Job, work: Order | Finish | WriteColumns, tables: Collection[TableName]
    ) -> None:
        ending: dict[str, Any] = {"error": "The proxy has stopped the mover"}
        try:
            async with contextlib.AsyncExitStack() as turns:
                for name in sorted(tables):
                    await turns.enter_async_context(self._turns[name])
                async with self._processes.one() as mover:
                    ending = await job.follow(mover, (self._config(), work))
        except OSError as error:
            ending = {"error": f"The mover could not run: {error}"}
        finally:
            job.end(ending)
        # Until it is ready, only its caller has to know, and the reason may quote the statement.
        is_under_way = isinstance(work, Finish) or "ready" in job.reached
        if "error" in ending and is_under_way:
            log.error("%s", ending["error"])

    async def _fill(self, name: TableName) -> None:
        failures, pause = 0, FILL_AFTER_SECONDS
        while failures < _MAX_FILL_FAILURES:
            await asyncio.sleep(pause)
            job = self.start(WriteColumns(name, fills=True))
            await job.until("ended")
            ending = job.ending or {}
            if ending.get("done"):
                return
            failures += "error" in ending
            pause = 1 if ending.get("goes_on") else FILL_AFTER_SECONDS
        log.warning("%s: its new columns are not in the lake yet: %s", name, ending["error"])
