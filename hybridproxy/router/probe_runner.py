"""Side queries, run as the caller."""

from __future__ import annotations

import asyncio
import re

from hybridproxy.planner.probes import Rows
from hybridproxy.router.request import QueryRequest

_MAX_RESULT = 4 * 2**20
_AT_ONCE = 4
_COUNTED_BY_QUOTAS = re.compile(r"^DESCRIBE|\bFROM\s+[^\s(]")


class ProbeRunner:
    def __init__(self, request: QueryRequest) -> None:
        self._side_queries = request.side_queries
        self.block_format = request.side_queries.block_format
        self.in_session = request.in_session
        self.in_turn = False  # nothing may run beside the caller's statement, or beside another
        self.metered = False  # a quota counts every query that reads more than system.one
        self._turn = asyncio.Semaphore(_AT_ONCE)
        if self.in_session:
            self.take_turns()

    def take_turns(self) -> None:
        """From now on, run one side query at a time."""
        self.in_turn, self._turn = True, asyncio.Semaphore(1)

    async def probe(self, question: str) -> Rows:
        """Run one of the planner's questions, unless a quota would count it: it can do without."""
        if self.metered and _COUNTED_BY_QUOTAS.search(question):
            return []
        return await self.rows(question)

    async def rows(self, query: str) -> Rows:
        async with self._turn:
            return await self._side_queries.rows(query, _MAX_RESULT)

    async def is_granted(self, grants: str) -> bool:
        async with self._turn:
            return await self._side_queries.is_granted(grants)

    async def blocks(self, query: str, settings: str, limit: int) -> bytes:
        async with self._turn:
            return await self._side_queries.blocks(query, settings, limit)
