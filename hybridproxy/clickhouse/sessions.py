"""An HTTP session of ClickHouse takes one statement at a time."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from hybridproxy.clickhouse.errors import ClickHouseError, Code

_T = TypeVar("_T")


async def in_turn(send: Callable[[], Awaitable[_T]], seconds: float = math.inf) -> _T:
    """Send a statement again for as long as an earlier one holds its session."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await send()
        except ClickHouseError as error:
            if error.cause != Code.SESSION_IS_LOCKED or time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.05)
