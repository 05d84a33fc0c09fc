"""Side queries, run as the caller."""

from __future__ import annotations

import asyncio
import contextlib

from hybridproxy.clickhouse.client import json_rows
from hybridproxy.planner.probes import Rows
from hybridproxy.router.request import QueryRequest

_MAX_RESULT = 4 * 2**20
_AT_ONCE = 4


class ProbeRunner:
    def __init__(self, request: QueryRequest) -> None:
        self._side_query = request.side_query
        self.in_session = request.in_session
        self._turn = asyncio.Semaphore(1 if self.in_session else _AT_ONCE)

    async def body(self, statement: str, limit: int = _MAX_RESULT) -> bytes:
        async with self._turn:
            return await self._side_query(statement, limit)

    async def rows(self, query: str) -> Rows:
        body = await self.body(f"{query} FORMAT JSONCompactEachRow")
        with contextlib.suppress(ValueError):
            return json_rows(body)
        return []

    async def is_true(self, statement: str) -> bool:
        """For CHECK GRANT, which takes no FORMAT."""
        return (await self.body(statement)).strip() == b"1"
