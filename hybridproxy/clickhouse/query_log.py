"""ClickHouse's query log: whose statements it shows, and whether a server keeps one."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import GONE, ClickHouseError, is_denied
from hybridproxy.clickhouse.servers import Server
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.errors import HybridError
from hybridproxy.sql.quote import literal, readable

# The proxy ends the Referer of each request with this, and a native client's host name.
# Neither has a fragment of its own.
RELAYED_MARK = "#hybridproxy"
# True of an entry that hybridproxy sent, for itself or for a caller.
THROUGH_US = (
    f"(http_user_agent = 'hybridproxy' OR endsWith(http_referer, {literal(RELAYED_MARK)}) "
    f"OR endsWith(client_hostname, {literal(RELAYED_MARK)}))"
)

_FLUSH_SECONDS = 10  # by default, ClickHouse writes its log every 7.5 s
_LATEST_SECONDS = 90
_RECENT_ENTRY = (
    "SELECT '' FROM system.query_log "
    "WHERE event_date >= yesterday() AND event_time > now() - INTERVAL 1 HOUR LIMIT 1"
)


async def flush(server: ClickHouse | Server) -> None:
    """Have the server write its latest entries, if the account may ask for that."""
    with contextlib.suppress(ClickHouseError):
        await server.execute("SYSTEM FLUSH LOGS query_log", QUIET)


async def until_written(server: Server) -> None:
    """Wait until the log has every statement that has ended by now."""
    marker, deadline = f"hybridproxy-{secrets.token_hex(8)}", time.monotonic() + _LATEST_SECONDS
    await server.execute("SELECT 1", {"query_id": marker, "log_queries": "1"})
    await flush(server)
    written = (
        "SELECT '' FROM system.query_log WHERE event_date >= yesterday() "
        f"AND event_time > now() - INTERVAL 1 HOUR AND query_id = {literal(marker)} LIMIT 1"
    )
    while not await server.rows(written):
        if time.monotonic() > deadline:
            raise HybridError(
                f"{server.name} has not written its query log for {_LATEST_SECONDS} s, so late "
                "rows cannot be told from restored ones. Run: SYSTEM FLUSH LOGS"
            )
        await asyncio.sleep(0.25)


async def remedy_for(server: Server, user: str) -> str:
    """What to do so that the account can read the server's log. Empty if it can."""
    deadline = time.monotonic() + _FLUSH_SECONDS
    await server.execute("SELECT 1", {})  # so that even an idle server has an entry to write
    while True:
        try:
            if await server.rows(_RECENT_ENTRY):
                return ""
        except ClickHouseError as error:
            if is_denied(ClickHouseError(error.cause, "")):
                return f"Run: GRANT SELECT ON system.query_log TO {readable(user)}"
            if error.cause not in GONE:
                raise
        if time.monotonic() > deadline:
            return (
                "It is missing, or has no entry of the last hour. Give the server a <query_log> "
                "section, and leave log_queries = 1 in the profiles. If it has just started, "
                "check again once its flush_interval_milliseconds have passed."
            )
        await flush(server)
        await asyncio.sleep(0.25)
