"""Facts that were learnt from a server: those that expire, and those that are read anew."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Expiring(Generic[T]):
    """A value, and the moment until which it may be trusted."""

    value: T
    expires_at: float  # by time.monotonic()

    @property
    def seconds_left(self) -> float:
        return self.expires_at - time.monotonic()

    @property
    def is_fresh(self) -> bool:
        return self.seconds_left > 0


def from_now(seconds: float) -> float:
    """The `expires_at` of a value that lasts so long."""
    return time.monotonic() + seconds


class Reading(Generic[T]):
    """A fact that is read anew for each who asks, so that a change takes effect at once.

    Callers that arrive together share one reading, which starts after all of them came.
    """

    def __init__(self, fetch: Callable[[], Awaitable[T]], assumed: T) -> None:
        self.last = assumed  # whoever acts on it must `read` afterwards
        self.read_at = 0.0
        self._fetch = fetch
        self._turn = asyncio.Lock()
        # Readings are numbered from 1.
        self._started = 0
        self._finished = 0

    def note(self, value: T) -> None:
        """Take what has just been learnt in another way."""
        self.last, self.read_at = value, time.monotonic()

    def is_older_than(self, seconds: float) -> bool:
        return time.monotonic() - self.read_at > seconds

    async def latest(self) -> T:
        """The last value, however old. It is read only if it never was."""
        return self.last if self._finished else await self.read()

    async def read(self) -> T:
        """The value by a reading that started after this call."""
        arrived = self._started
        async with self._turn:
            if self._finished <= arrived:
                self._started += 1
                self.last = await self._fetch()
                self._finished, self.read_at = self._started, time.monotonic()
            return self.last
