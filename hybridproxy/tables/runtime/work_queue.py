"""One queue for the work on all tables, so that its cost does not grow with their number."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import NamedTuple

_log = logging.getLogger(__name__)
_AT_ONCE = 4
_SLOW_SECONDS = 2  # after which a job no longer takes one of those places
_SLOW_AT_MOST = 32
_ROUTINE_BURST, _ROUTINE_PER_SECOND = 8, 1


class Job(NamedTuple):
    order: tuple[int, float]  # the lowest goes first
    key: Hashable  # one runs at a time for each
    work: Callable[[], Awaitable[None]]
    routine: bool = False  # nothing waits for it, so only so many start in a second


class WorkQueue:
    def __init__(self) -> None:
        self.woken = asyncio.Event()
        self._running: dict[Hashable, tuple[asyncio.Task[None], float]] = {}
        self._tokens, self._filled_at = float(_ROUTINE_BURST), time.monotonic()

    def running_for(self, key: Hashable) -> float:
        return time.monotonic() - self._running[key][1] if key in self._running else 0

    @property
    def has_room(self) -> bool:
        quick = sum(self.running_for(key) < _SLOW_SECONDS for key in self._running)
        return quick < _AT_ONCE and len(self._running) < _SLOW_AT_MOST

    def start(self, due: Iterable[Job]) -> None:
        now = time.monotonic()
        earned = (now - self._filled_at) * _ROUTINE_PER_SECOND
        self._tokens, self._filled_at = min(self._tokens + earned, _ROUTINE_BURST), now
        for job in sorted(due, key=lambda job: job.order):
            if not self.has_room:
                return
            if job.key not in self._running and (self._tokens >= 1 or not job.routine):
                self._tokens -= job.routine
                self._running[job.key] = asyncio.create_task(self._run(job)), now

    def cancel(self, unless: Callable[[Hashable], bool]) -> list[asyncio.Task[None]]:
        tasks = [self._running.pop(key)[0] for key in list(self._running) if not unless(key)]
        for task in tasks:
            task.cancel()
        return tasks

    async def _run(self, job: Job) -> None:
        try:
            await job.work()
        except Exception:
            _log.exception("A job has failed: %s", job.key)
            await asyncio.sleep(30)
        self._running.pop(job.key, None)
        self.woken.set()
