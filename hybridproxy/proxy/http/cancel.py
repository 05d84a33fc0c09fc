"""Stops a query whose result nobody wants. A closed connection alone would not."""

from __future__ import annotations

import asyncio
import logging

from hybridproxy.clickhouse.client import connect
from hybridproxy.clickhouse.errors import Code
from hybridproxy.clickhouse.query_log import RELAYED_MARK
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.proxy.http import outgoing
from hybridproxy.proxy.http.request import CREDENTIAL_PARAMS, Request
from hybridproxy.proxy.upstream.connection import UpstreamConnection
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.sql.quote import literal
from hybridproxy.sql.text import decoded

log = logging.getLogger(__name__)

# How long to wait for the query to end by itself before each KILL. Most end within the first
# wait. The later ones catch a query that had not started yet.
_WAITS = (0.2, 0.5, 1, 2, 4)
_RESPONSE_SECONDS = 5


async def stop(
    connection: UpstreamConnection,
    replica: Replica,
    request: Request,
    query_id: bytes,
    upstream: Upstream,
) -> None:
    """Kill the query on `connection` unless it ends by itself, and release the connection."""
    connection.discard()
    try:
        if not connection.sent:
            return  # without the end of its body, a statement fails once the connection closes
        for seconds in _WAITS:
            await asyncio.wait([connection.wait()], timeout=seconds)
            if connection.ended or not await _kill(replica, request, query_id, upstream):
                break
    finally:
        replica.release(connection)


async def _kill(replica: Replica, request: Request, query_id: bytes, upstream: Upstream) -> bool:
    """Send KILL QUERY as the caller, or else as the proxy. Tells whether to keep trying."""
    by_id = f"query_id = {literal(decoded(query_id))}"
    is_ours = by_id
    # If the id is taken, ClickHouse may have yet to refuse the query.
    may_be_taken = request.chose_id and query_id == request.query_id
    if may_be_taken:
        is_ours += f" AND endsWith(http_referer, {literal(request.tag + RELAYED_MARK)})"
    code = await _kill_as_caller(replica, request, f"{is_ours} AND user = currentUser()")
    if code != Code.ACCESS_DENIED:
        return code is not None
    # A denial shows that the credentials were accepted, so the name is truly the caller's.
    is_ours += f" AND user = {literal(request.user)}"
    running = f"SELECT count() FROM system.processes WHERE {is_ours}"
    try:
        if may_be_taken:
            async with asyncio.timeout(_RESPONSE_SECONDS), connect(upstream, replica.url) as own:
                if not await own.value(running):
                    return True
        # This form needs no right to system.processes, where the server is recent enough.
        if await _kill_as_caller(replica, request, by_id) in (0, Code.NOTHING_TO_KILL):
            return True
        async with asyncio.timeout(_RESPONSE_SECONDS), connect(upstream, replica.url) as own:
            await own.execute(f"KILL QUERY WHERE {is_ours}")
    except (HybridError, TimeoutError) as error:
        log.warning(
            "Cannot stop the query of a client that left. The proxy's account needs KILL QUERY "
            "and SELECT ON system.processes: %s",
            error,
        )
        return False
    return True


async def _kill_as_caller(replica: Replica, request: Request, condition: str) -> int | None:
    """Gives the error code, 0, or None if there is no answer."""
    statement = f"KILL QUERY WHERE {condition}"
    credentials = [written for name, _, written in request.params if name in CREDENTIAL_PARAMS]
    kill = outgoing.as_caller(request, "POST", credentials, statement, outgoing.BODY_HEADERS)
    head = await replica.fetch(kill, _RESPONSE_SECONDS)
    return head.code if head else None
