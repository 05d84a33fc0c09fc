"""A fact that is read anew for each who asks, so that a change takes effect at once."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Reading(Generic[T]):
    """Callers that arrive together share one reading, which starts after all of them came."""

    def __init__(self, fetch: Callable[[], Awaitable[T]], assumed: T) -> None:
        self.last, self.read_at = assumed, 0.0  # whoever acts on it must `read` afterwards
        self._fetch, self._turn = fetch, asyncio.Lock()
        self._started = self._finished = 0

    def note(self, value: T) -> None:
        """Take what has just been learnt in another way."""
        self.last, self.read_at = value, time.monotonic()

    def is_older_than(self, seconds: float) -> bool:
        return time.monotonic() - self.read_at > seconds

    async def latest(self) -> T:
        return self.last if self._finished else await self.read()

    async def read(self) -> T:
        arrived = self._started
        async with self._turn:
            if self._finished <= arrived:
                self._started += 1
                self.last = await self._fetch()
                self._finished, self.read_at = self._started, time.monotonic()
            return self.last
