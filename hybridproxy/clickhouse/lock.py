"""A mutex across processes and hosts, with no lease to expire and nothing to clean up.

ClickHouse runs one query at a time under a given query id. The holder keeps such a query running
on each replica, and the server ends it as soon as the holder's connection closes.
"""

from __future__ import annotations

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Sequence

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, Code, UnreachableError
from hybridproxy.errors import HybridError

_ANSWER_SECONDS = 10
# The holder learns of its lock from the first row, which the second branch gives at once.
_HOLD = "SELECT sleepEachRow(0.025) FROM numbers(1e15) UNION ALL SELECT 0"
HOLD_SETTINGS = {
    "max_block_size": "1",
    "buffer_size": "1",
    "wait_end_of_query": "0",
    "output_format_parallel_formatting": "0",
    "cancel_http_readonly_queries_on_client_close": "1",
    "replace_running_query": "0",
    "max_execution_time": "0",
    "max_rows_to_read": "0",
    "max_result_rows": "0",
    "log_queries": "0",
}


class BusyError(HybridError):
    """Another process holds the lock."""


class Lock:
    def __init__(self, what: str) -> None:
        self._what = what
        self._holds: dict[ClickHouse, asyncio.Task[None]] = {}

    @property
    def replicas(self) -> list[ClickHouse]:
        """Those on which it was taken: all that answered."""
        return list(self._holds)

    def check(self) -> None:
        """Call it before each step that needs the lock."""
        for replica, task in self._holds.items():
            if task.done():
                raise UnreachableError(f"Lost the lock on {self._what} at {replica.url}.")

    async def take(self, replica: ClickHouse, query_id: str, deadline: float) -> None:
        while True:
            try:
                self._holds[replica] = await _start(replica, query_id)
            except ClickHouseError as error:
                if error.code != Code.QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING:
                    raise
                if time.monotonic() > deadline:
                    raise BusyError(f"Another process holds the lock on {self._what}.") from None
                await asyncio.sleep(random.uniform(0.02, 0.08))
            else:
                return

    async def release(self) -> None:
        for task in self._holds.values():
            task.cancel()
        await asyncio.gather(*self._holds.values(), return_exceptions=True)


@contextlib.asynccontextmanager
async def locked(
    replicas: Sequence[ClickHouse], query_id: str, what: str, wait: float
) -> AsyncIterator[Lock]:
    """Every caller must give the replicas in the same order."""
    lock, deadline, failures = Lock(what), time.monotonic() + wait, []
    try:
        for replica in replicas:
            try:
                await lock.take(replica, query_id, deadline)
            except UnreachableError as error:
                failures.append(error)
        if not lock.replicas:
            raise failures[0]
        yield lock
    finally:
        await lock.release()


async def _start(replica: ClickHouse, query_id: str) -> asyncio.Task[None]:
    running = asyncio.get_running_loop().create_future()

    async def hold() -> None:
        async with replica.stream(_HOLD, {**HOLD_SETTINGS, "query_id": query_id}) as chunks:
            running.set_result(None)
            async for _ in chunks:
                pass

    task = asyncio.create_task(hold())
    try:
        await asyncio.wait([task, running], timeout=_ANSWER_SECONDS, return_when="FIRST_COMPLETED")
    finally:
        if not running.done():
            task.cancel()
    if task.done():
        task.result()
    if not running.done():
        raise UnreachableError(f"ClickHouse at {replica.url} does not answer: timed out")
    return task
