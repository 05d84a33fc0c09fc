"""Starts the further workers, hears their reports, and replaces one that dies."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from hybridproxy.config.schema import Config
from hybridproxy.proxy.admission import Counters
from hybridproxy.proxy.process.ipc import Channel, Message, Report, SessionMoved, Start

log = logging.getLogger(__name__)

_RESTART_SECONDS = 0.5


class Supervisor:
    def __init__(self, config_path: Path, sockets: list[socket.socket]) -> None:
        """`sockets` has one for each further worker."""
        self._config_path, self._sockets = config_path, sockets
        workers = len(sockets) + 1
        self._shared = None
        if sockets:
            self._shared = tempfile.TemporaryFile()  # noqa: SIM115 - open for the process's life
            self._shared.truncate(Counters.size(workers))
        self.counters = Counters(workers, 0, self._shared.fileno() if self._shared else -1)
        self.reports: dict[int, Report] = {}  # the latest of each
        self._channels: dict[int, Channel] = {}
        self._stopping = False

    def tell(self, message: Message) -> None:
        for channel in self._channels.values():
            channel.send(message)

    def stop(self) -> None:
        self._stopping = True
        self.tell("stop")
        for listening in self._sockets:
            listening.close()

    async def run(
        self, config: Callable[[], Config], heard: Callable[[Report | SessionMoved], None]
    ) -> None:
        """Returns when all have stopped."""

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
        # The socket stays open here too, so that its clients wait for a replacement.
        inherited = self._sockets[number - 1].fileno(), self._shared.fileno()
        near, far = socket.socketpair()
        with far:
            process = await asyncio.create_subprocess_exec(
                *(
                    sys.executable,
                    "-P",
                    "-m",
                    "hybridproxy.proxy.process.worker_main",
                    str(far.fileno()),
                ),
                pass_fds=(far.fileno(), *inherited),
            )
        channel = self._channels[number] = await Channel.over(near)
        try:
            channel.send(
                Start(self._config_path, config, number, self.counters.workers, *inherited)
            )
            if self._stopping:
                channel.send("stop")
            async for message in channel.messages():
                if isinstance(message, Report):
                    self.reports[number] = message
                if isinstance(message, Report | SessionMoved):
                    heard(message)
            return await process.wait()
        finally:
            del self._channels[number]
            self.reports.pop(number, None)
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await channel.close()
