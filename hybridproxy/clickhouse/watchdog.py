"""Tell a statement that takes long from a server that is frozen or cut off.

No statement has a time limit, since an export may take hours. While one is silent, its server is
asked for a sign of life.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

SILENCE_SECONDS = 4.0
PROBE_SECONDS = 10.0
# One may be missed because this process was paused meanwhile.
_MISSED_PROBES = 2


class Watchdog:
    def __init__(self, probe: Callable[[], Awaitable[bool]]) -> None:
        """`probe` tells whether the server answers on a new connection."""
        self._probe = probe
        self._waits: set[asyncio.Timeout] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._probing: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """For one wait for the server. It raises TimeoutError if that shows no sign of life."""
        async with asyncio.timeout(None) as wait:
            self._waits.add(wait)
            if not self._timer and not self._probing:
                self._count_silence()
            try:
                yield
            finally:
                self._waits.discard(wait)
                if not self._waits:
                    self._rest()

    def _count_silence(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(SILENCE_SECONDS, self._start_probing)

    def _start_probing(self) -> None:
        self._timer, self._probing = None, asyncio.create_task(self._judge())

    async def _judge(self) -> None:
        if not await self._shows_life():
            for wait in self._waits:
                if not wait.expired():
                    wait.reschedule(0)
        self._probing = None
        self._count_silence()

    async def _shows_life(self) -> bool:
        for _ in range(_MISSED_PROBES):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PROBE_SECONDS):
                    if await self._probe():
                        return True
                    # A server that is shutting down takes no connection, and ends its statements.
                    await asyncio.sleep(PROBE_SECONDS)
        return False

    def _rest(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._probing:
            self._probing.cancel()
        self._timer = self._probing = None
