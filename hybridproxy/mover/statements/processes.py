"""The processes that work on statements. One stays for a while, since it takes long to start."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from hybridproxy.ipc import IpcConnection, spawn

_IDLE_SECONDS = 300


class Process(NamedTuple):
    process: asyncio.subprocess.Process
    ipc: IpcConnection
    lifetime: contextlib.AsyncExitStack  # closing it kills the process


class Processes:
    def __init__(self) -> None:
        self._spare: Process | None = None
        self._retiring: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def one(self) -> AsyncIterator[Process]:
        """If the block raises, or is cancelled, the process is killed."""
        taken = await self._take()
        try:
            yield taken
        except BaseException:
            await taken.lifetime.aclose()
            raise
        await self._keep(taken)

    async def close(self) -> None:
        await self._keep(None)

    async def _take(self) -> Process:
        spare, self._spare = self._spare, None
        if spare and spare.process.returncode is None:
            return spare
        if spare:
            await spare.lifetime.aclose()
        lifetime = contextlib.AsyncExitStack()
        starting = spawn("hybridproxy.mover.statements.job", new_session=True)
        return Process(*await lifetime.enter_async_context(starting), lifetime)

    async def _keep(self, process: Process | None) -> None:
        if self._retiring:
            self._retiring.cancel()
        self._retiring = asyncio.create_task(self._retire_later()) if process else None
        former, self._spare = self._spare, process
        if former:
            await former.lifetime.aclose()

    async def _retire_later(self) -> None:
        await asyncio.sleep(_IDLE_SECONDS)
        self._retiring = None
        await self.close()
