"""Values that are trusted for a few seconds, and renewed ahead for as long as they are used."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from hybridproxy.errors import HybridError

T = TypeVar("T")

_MAX_ENTRIES = 4096
_PAUSE_SECONDS = 0.1  # so that a renewal does not compete with the query that prompted it


class Recent(Generic[T]):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._known: LRUCache[Hashable, tuple[T, float]] = LRUCache(_MAX_ENTRIES)
        self._renewing: dict[Hashable, asyncio.Task[None]] = {}

    def forget(self) -> None:
        """Also what is being fetched at this moment."""
        self._known = LRUCache(_MAX_ENTRIES)

    def peek(self, key: Hashable) -> T | None:
        """However old."""
        return known[0] if (known := self._known.get(key)) else None

    async def get(self, key: Hashable, fetch: Callable[[], Awaitable[T]], renew: bool = True) -> T:
        known = self._known.get(key)
        if not known or (age := time.monotonic() - known[1]) >= self._seconds:
            return await self._fetch(key, fetch)
        if renew and age > self._seconds / 2 and key not in self._renewing:
            self._renewing[key] = asyncio.create_task(self._renew(key, fetch))
        return known[0]

    async def _fetch(self, key: Hashable, fetch: Callable[[], Awaitable[T]]) -> T:
        known, asked_at = self._known, time.monotonic()
        value = await fetch()
        known[key] = value, asked_at
        return value

    async def _renew(self, key: Hashable, fetch: Callable[[], Awaitable[T]]) -> None:
        try:
            await asyncio.sleep(_PAUSE_SECONDS)
            with contextlib.suppress(HybridError, OverflowError):  # the value expires as it is
                await self._fetch(key, fetch)
        finally:
            del self._renewing[key]
