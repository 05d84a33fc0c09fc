"""The partial results that other workers, other proxies and earlier runs left in ClickHouse.

Losing them costs only speed, so a failure here just turns the sharing off for a while.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence

from hybridproxy.clickhouse import cache_table
from hybridproxy.clickhouse.cache_table import StoredPartial
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import GONE, ClickHouseError, brief
from hybridproxy.errors import HybridError

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 300
_READ_SECONDS = 2
_MAX_WRITES = 8  # under way at once
_EVICTIONS = 16  # for each time that the table could have been filled


class SharedPartials:
    """Of one replica."""

    def __init__(self, server: ClickHouse) -> None:
        self._server, self._paused_until = server, 0.0
        self._writes: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()
        self._room = 0  # the bytes that may be written before the size is looked at again

    @property
    def usable(self) -> bool:
        return time.monotonic() > self._paused_until

    async def read(self, keys: Collection[str]) -> list[StoredPartial]:
        try:
            return await asyncio.wait_for(cache_table.read(self._server, keys), _READ_SECONDS)
        except TimeoutError:
            pass
        except HybridError as error:
            if not isinstance(error, ClickHouseError) or error.code not in GONE:
                self._pause(error)
        return []

    def write(
        self,
        partials: Sequence[StoredPartial],
        max_size: int,
        is_sound: Callable[[], Awaitable[bool]],
    ) -> None:
        """In the background, if they still prove to be what their keys say."""

        async def work() -> None:
            if await is_sound():
                await cache_table.write(self._server, partials)
                self._room -= sum(len(each.native) for each in partials)
            if self._room < 0:
                await cache_table.evict(self._server, max_size)
                self._room = max_size // _EVICTIONS

        if len(self._writes) < _MAX_WRITES:
            self._start(work)

    def clear(self) -> None:
        self._start(lambda: cache_table.drop(self._server))

    async def close(self) -> None:
        if self._writes:
            await asyncio.wait(self._writes, timeout=_READ_SECONDS)
        for task in self._writes:
            task.cancel()

    def _start(self, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                async with self._turn:
                    await work()
            except HybridError as error:
                if not isinstance(error, ClickHouseError) or error.code not in GONE:
                    self._pause(error)

        self._writes.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._writes.discard)

    def _pause(self, error: HybridError) -> None:
        if not self._paused_until:
            log.info("Cold results are not shared through %s: %s", cache_table.TABLE, brief(error))
        self._paused_until = time.monotonic() + _PAUSE_SECONDS * isinstance(error, ClickHouseError)
