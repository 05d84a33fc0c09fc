"""Limits on concurrent queries, with a bounded queue, that hold across workers."""

from __future__ import annotations

import asyncio
import mmap
import zlib
from collections import deque

from hybridproxy.config.server import Limits
from hybridproxy.proxy import errors

_RUNNING, _QUEUED, _FIRST_USER = 0, 1, 2
_ROW = 2**16  # users are told apart by a hash, which fits any number of them in a fixed size
_POLL_SECONDS = 0.01


class Counters:
    """A row of counts for each worker, in shared memory. Each writes only its own: no locks."""

    def __init__(self, workers: int = 1, own: int = 0, file: int = -1) -> None:
        self.workers = workers
        self._cells = memoryview(mmap.mmap(file, self.size(workers))).cast("i")
        self._start = own * _ROW

    @staticmethod
    def size(workers: int) -> int:
        return workers * _ROW * 4

    def count(self, ticket: int, amount: int) -> None:
        self._cells[self._start + _RUNNING] += amount
        self._cells[self._start + ticket] += amount

    def count_queued(self, amount: int) -> None:
        self._cells[self._start + _QUEUED] += amount

    def total(self, column: int) -> int:
        return self._cells[column] if self.workers == 1 else sum(self._cells[column::_ROW])

    def clear(self, worker: int) -> None:
        """Forget what a dead worker held."""
        self._cells[worker * _ROW : (worker + 1) * _ROW] = memoryview(bytes(_ROW * 4)).cast("i")

    @property
    def running(self) -> int:
        return self.total(_RUNNING)

    @property
    def queued(self) -> int:
        return self.total(_QUEUED)


class Admission:
    def __init__(self, limits: Limits, counters: Counters) -> None:
        self.limits = limits
        self._counters = counters
        # First come, first served for each user; the users take turns.
        self._queues: dict[int, deque[asyncio.Future[None]]] = {}

    async def enter(self, user: str) -> int:
        """Wait for a turn, and return the ticket for `leave`. Raises ProxyError."""
        ticket = _FIRST_USER + zlib.crc32(user.encode(errors="replace")) % (_ROW - _FIRST_USER)
        if ticket in self._queues or not self._take_place(ticket):
            await self._wait_in_queue(ticket)
        return ticket

    def leave(self, ticket: int) -> None:
        self._counters.count(ticket, -1)
        if self._queues:
            self._admit()

    def _take_place(self, ticket: int) -> bool:
        # A query that is counted in vain, however briefly, could turn another worker's away.
        if not self._has_room(ticket, 1):
            return False
        # Looking again after counting means that two workers cannot both win the last place.
        self._counters.count(ticket, 1)
        if self._has_room(ticket, 0):
            return True
        self._counters.count(ticket, -1)
        return False

    def _has_room(self, ticket: int, further: int) -> bool:
        counters, limits = self._counters, self.limits
        return (
            counters.total(_RUNNING) + further <= limits.max_concurrent_queries
            and counters.total(ticket) + further <= limits.max_concurrent_queries_per_user
        )

    async def _wait_in_queue(self, ticket: int) -> None:
        if self._counters.queued >= self.limits.max_queued_queries:
            raise self._too_busy(ticket, "the queue is full (limits.max_queued_queries)")
        turn = asyncio.get_running_loop().create_future()
        self._queues.setdefault(ticket, deque()).append(turn)
        self._counters.count_queued(1)
        try:
            await asyncio.wait([turn], timeout=self.limits.queue_timeout)
        except asyncio.CancelledError:
            if turn.done():
                self.leave(ticket)
            raise
        finally:
            self._counters.count_queued(-1)
            if not turn.done():
                self._queues[ticket].remove(turn)
                if not self._queues[ticket]:
                    del self._queues[ticket]
        if not turn.done():
            waited = f"none ended within {self.limits.queue_timeout:g} s (limits.queue_timeout)"
            raise self._too_busy(ticket, waited)

    def _admit(self) -> None:
        for ticket in list(self._queues):
            queue = self._queues[ticket]
            while queue and self._take_place(ticket):
                queue.popleft().set_result(None)
                del self._queues[ticket]
                if queue:
                    self._queues[ticket] = queue  # to the back of the line

    async def watch(self) -> None:
        """Places also come free when another worker's query ends, or a limit is raised."""
        while True:
            await asyncio.sleep(_POLL_SECONDS if self._counters.workers > 1 else 0.25)
            self._admit()

    def _too_busy(self, ticket: int, why: str) -> errors.ProxyError:
        if self._counters.total(ticket) >= (limit := self.limits.max_concurrent_queries_per_user):
            full = f"this user has {limit} queries running (limits.max_concurrent_queries_per_user)"
        else:
            limit = self.limits.max_concurrent_queries
            full = f"{limit} queries are running (limits.max_concurrent_queries)"
        return errors.too_busy(f"{full}, and {why}")
