"""Partial results in memory: bounded, and each computed once however many ask together."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple

from cachetools import LRUCache

_OVERHEAD = 2048  # the key and the bookkeeping


class Entry(NamedTuple):
    covers: tuple[Hashable, ...]
    native: bytes
    size: int


class Store:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: LRUCache[Hashable, Entry] = LRUCache(capacity, lambda entry: entry.size)
        self._computing: dict[Hashable, asyncio.Future[bytes | None]] = {}

    @property
    def size(self) -> int:
        return int(self._entries.currsize)

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries.clear()

    def get(self, key: Hashable) -> Entry | None:
        return self._entries.get(key)

    def put(
        self, key: Hashable, covers: tuple[Hashable, ...], native: bytes, key_size: int
    ) -> None:
        if (size := len(native) + key_size + _OVERHEAD) <= self.capacity:
            self._entries[key] = Entry(covers, native, size)

    async def compute(
        self,
        key: Hashable,
        covers: tuple[Hashable, ...],
        work: Callable[[], Awaitable[bytes | None]],
        key_size: int,
    ) -> bytes | None:
        """Do the work, or wait for whoever does it already, and keep the result.

        None if the work gave nothing, or if whoever was doing it has left.
        """
        if (entry := self.get(key)) and entry.covers == covers:  # since the caller looked
            return entry.native
        if waiting := self._computing.get((key, covers)):
            return await asyncio.shield(waiting)
        done = self._computing[key, covers] = asyncio.get_running_loop().create_future()
        native = None
        try:
            native = await work()
        finally:
            del self._computing[key, covers]
            done.set_result(native)
        if native is not None:
            self.put(key, covers, native, key_size)
        return native
