"""Wait until nothing can still read moved rows from the hot side."""

from __future__ import annotations

import asyncio
import time

from hybridproxy.clickhouse.client import connect
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress
from hybridproxy.sql.quote import literal

_PATIENCE_SECONDS = 1800
_CUT_AT = 90_000  # system.processes shows only the beginning of a longer query


async def wait_for_queries(pair: TierPair, begun_before: float, progress: Progress) -> None:
    """Wait for the queries that may read the hot table and began before that time."""
    deadline, waiting_for = time.monotonic() + _PATIENCE_SECONDS, ""
    while running := await _running(pair, begun_before):
        if time.monotonic() > deadline:
            raise HybridError(
                f"Query {running[0]} began before the watermark of {pair.definition.name} moved, "
                "and may still read the hot table. Trim again when it has ended, or kill it."
            )
        if running[0] != waiting_for:
            waiting_for = running[0]
            progress.step(f"Waiting for query {waiting_for}")
        await asyncio.sleep(0.5)


async def _running(pair: TierPair, begun_before: float) -> list[str]:
    # Ages rather than times: the servers' clocks may differ.
    age = await pair.clickhouse.clock() - begun_before
    names = ", ".join(map(literal, await _names_that_reach(pair)))
    select = (
        f"SELECT initial_query_id FROM system.processes WHERE elapsed > {age - 0.05:.3f} "
        "AND http_user_agent != 'hybridproxy' "
        f"AND (arrayExists(name -> position(query, name) > 0, [{names}]) "
        f"OR length(query) > {_CUT_AT})"
    )
    found = await pair.clickhouse.rows(pair.source.topology.on_every_server(select), EXACT)
    upstream = pair.deployment.config.upstream
    for url in upstream.urls:
        async with connect(upstream, url) as replica:
            found += await replica.rows(select, EXACT)
    return sorted(query for [query] in found)


async def _names_that_reach(pair: TierPair) -> set[str]:
    """A running query does not say which tables it reads, so go by the names in its text."""
    objects = await pair.clickhouse.rows(
        "SELECT name, create_table_query, engine = 'Merge' FROM system.tables "
        "WHERE database != 'system' AND engine IN "
        "('View', 'Merge', 'Distributed', 'Buffer', 'Alias', 'MaterializedView', 'Dictionary') "
        "UNION ALL SELECT name, create_query, 0 FROM system.functions WHERE create_query != ''",
        EXACT,
    )
    names = {pair.definition.name.name, pair.source.table.name, pair.source.local.name, "merge("}
    while more := {
        name
        for name, text, reads_any in objects
        if name not in names and (reads_any or any(known in text for known in names))
    }:
        names |= more
    return names
