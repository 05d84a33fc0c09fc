"""Values that are trusted for a few seconds, and renewed ahead for as long as they are used."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from hybridproxy.errors import HybridError
from hybridproxy.readings import Expiring, from_now

T = TypeVar("T")

_MAX_ENTRIES = 4096
_PAUSE_SECONDS = 0.1  # so that a renewal does not compete with the query that prompted it


class Recent(Generic[T]):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._known: LRUCache[Hashable, Expiring[T]] = LRUCache(_MAX_ENTRIES)
        self._renewing: dict[Hashable, asyncio.Task[None]] = {}

    def forget(self) -> None:
        """Drop every value, and also those that are being fetched at this moment."""
        self._known = LRUCache(_MAX_ENTRIES)

    def peek(self, key: Hashable) -> T | None:
        """The last value for the key, however old."""
        known = self._known.get(key)
        return known.value if known else None

    async def get(self, key: Hashable, fetch: Callable[[], Awaitable[T]], renew: bool = True) -> T:
        """A fresh value. With `renew`, one past half its time is fetched anew in the background."""
        known = self._known.get(key)
        if not known or not known.is_fresh:
            return await self._fetch(key, fetch)
        if renew and known.seconds_left < self._seconds / 2 and key not in self._renewing:
            self._renewing[key] = asyncio.create_task(self._renew(key, fetch))
        return known.value

    async def _fetch(self, key: Hashable, fetch: Callable[[], Awaitable[T]]) -> T:
        known = self._known  # `forget` may replace it meanwhile, and then the value is not kept
        expires_at = from_now(self._seconds)
        value = await fetch()
        known[key] = Expiring(value, expires_at)
        return value

    async def _renew(self, key: Hashable, fetch: Callable[[], Awaitable[T]]) -> None:
        try:
            await asyncio.sleep(_PAUSE_SECONDS)
            with contextlib.suppress(HybridError, OverflowError):  # the value expires as it is
                await self._fetch(key, fetch)
        finally:
            del self._renewing[key]
