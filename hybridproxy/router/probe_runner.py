"""Side queries, run as the caller."""

from __future__ import annotations

import asyncio
import contextlib

from hybridproxy.clickhouse.client import json_rows
from hybridproxy.planner.probes import Rows
from hybridproxy.router.request import QueryRequest

MAX_ANSWER = 4 * 2**20
_AT_ONCE = 4


class ProbeRunner:
    def __init__(self, call: QueryRequest) -> None:
        self._ask = call.ask
        self.in_session = "session_id" in call.params  # which runs one query at a time
        self._turn = asyncio.Semaphore(1 if self.in_session else _AT_ONCE)

    async def body(self, statement: str, limit: int = MAX_ANSWER) -> bytes:
        async with self._turn:
            return await self._ask(statement, limit)

    async def rows(self, question: str) -> Rows:
        body = await self.body(f"{question} FORMAT JSONCompactEachRow")
        with contextlib.suppress(ValueError):
            return json_rows(body)
        return []

    async def is_true(self, statement: str) -> bool:
        """For CHECK GRANT, which takes no FORMAT."""
        return (await self.body(statement)).strip() == b"1"
