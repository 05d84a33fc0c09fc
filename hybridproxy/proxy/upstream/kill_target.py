"""Finds the replica that a caller's KILL QUERY must go to."""

from __future__ import annotations

import asyncio
import re

from hybridproxy.clickhouse.client import connect
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.sql.text import decoded

_RESPONSE_SECONDS = 5
_NAMED_ID = re.compile(rb"\bquery_id\s*=\s*('[^'\\]*')")


async def find_target(kill: bytes, replicas: list[Replica], upstream: Upstream) -> Replica | None:
    """The replica that runs the query that a caller's own KILL QUERY names by id."""
    if len(replicas) == 1 or not (named := _NAMED_ID.search(kill)):
        return None
    count = f"SELECT count() FROM system.processes WHERE query_id = {decoded(named[1])}"

    async def runs_it(replica: Replica) -> bool:
        try:
            async with asyncio.timeout(_RESPONSE_SECONDS), connect(upstream, replica.url) as own:
                return bool(await own.value(count))
        except (HybridError, TimeoutError):
            return False

    healthy = [replica for replica in replicas if replica.healthy]
    found = await asyncio.gather(*map(runs_it, healthy))
    return next((replica for replica, runs in zip(healthy, found, strict=True) if runs), None)
