"""Starts the further workers, hears their reports, and replaces one that dies."""

from __future__ import annotations

import asyncio
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

from hybridproxy.config.schema import Config
from hybridproxy.ipc import IpcConnection, spawn
from hybridproxy.proxy.admission import Counters
from hybridproxy.proxy.process.messages import Message, Report, SessionMoved, StandbysFound, Start
from hybridproxy.proxy.sockets import Listening

log = logging.getLogger(__name__)

_RESTART_SECONDS = 0.5


class Supervisor:
    def __init__(self, config_path: Path, sockets: list[Listening]) -> None:
        """`sockets` has one for each further worker."""
        self._config_path, self._sockets = config_path, sockets
        workers = len(sockets) + 1
        self._shared = None
        if sockets:
            self._shared = tempfile.TemporaryFile()  # noqa: SIM115 - open for the process's life
            self._shared.truncate(Counters.size(workers))
        self.counters = Counters(workers, 0, self._shared.fileno() if self._shared else -1)
        self.reports: dict[int, Report] = {}  # the latest of each
        self._workers: dict[int, IpcConnection] = {}
        self._stopping = False
        self._standbys: StandbysFound | None = None

    def tell(self, message: Message) -> None:
        for ipc in self._workers.values():
            ipc.send(message)

    def tell_of_standbys(self, found: StandbysFound) -> None:
        """Also each worker that starts later."""
        self._standbys = found
        self.tell(found)

    def stop(self) -> None:
        self._stopping = True
        self.tell("stop")
        for listening in self._sockets:
            listening.close()

    async def run(
        self, config: Callable[[], Config], heard: Callable[[Report | SessionMoved], None]
    ) -> None:
        """Keep each further worker running, and return when all have stopped."""

        async def keep_alive(number: int) -> None:
            while not self._stopping:
                status = await self._run_one(number, config(), heard)
                self.counters.clear(number)
                if not self._stopping:
                    log.error("Worker %d ended with status %d. Starting another.", number, status)
                    await asyncio.sleep(_RESTART_SECONDS)

        await asyncio.gather(*map(keep_alive, range(1, self.counters.workers)))

    async def _run_one(
        self, number: int, config: Config, heard: Callable[[Report | SessionMoved], None]
    ) -> int:
        assert self._shared
        # The sockets stay open here too, so that their clients wait for a replacement.
        listening, counters = self._sockets[number - 1].descriptors, self._shared.fileno()
        inherited = (*listening, counters)
        async with spawn("hybridproxy.proxy.process.worker_main", *inherited) as (process, ipc):
            self._workers[number] = ipc
            try:
                ipc.send(
                    Start(
                        self._config_path,
                        config,
                        number,
                        self.counters.workers,
                        listening,
                        counters,
                    )
                )
                if self._standbys:
                    ipc.send(self._standbys)
                if self._stopping:
                    ipc.send("stop")
                async for message in ipc.messages():
                    if isinstance(message, Report):
                        self.reports[number] = message
                    heard(message)
                return await process.wait()
            finally:
                del self._workers[number]
                self.reports.pop(number, None)
