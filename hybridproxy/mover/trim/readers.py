"""Wait until nothing can still read moved rows from the hot side."""

from __future__ import annotations

import asyncio
import re
import time

from hybridproxy.clickhouse.client import connect
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress
from hybridproxy.sql.mentions import mentions
from hybridproxy.tables.dependents import dependents_of, read_readers

_PATIENCE_SECONDS = 1800
_CUT_AT = 90_000  # system.processes shows only the beginning of a longer query
_BY_PATTERN = re.compile(r"\bmerge\s*\(", re.IGNORECASE)  # it reads tables without naming them


async def wait_for_queries(pair: TierPair, begun_before: float, progress: Progress) -> None:
    """Wait for the queries that may read the hot table and began before that time."""
    deadline, waiting_for = time.monotonic() + _PATIENCE_SECONDS, ""
    while running := await _running(pair, begun_before):
        if time.monotonic() > deadline:
            raise HybridError(
                f"Query {running[0]} began before the last change to {pair.definition.name}, and "
                "may still read what would be deleted. Try again when it has ended, or kill it."
            )
        if running[0] != waiting_for:
            waiting_for = running[0]
            progress.step(f"Waiting for query {waiting_for}")
        await asyncio.sleep(0.5)


async def _running(pair: TierPair, begun_before: float) -> list[str]:
    # Ages rather than times: the servers' clocks may differ.
    age = await pair.clickhouse.clock() - begun_before
    select = (
        "SELECT initial_query_id, current_database, query FROM system.processes "
        f"WHERE elapsed > {age - 0.05:.3f} AND http_user_agent != 'hybridproxy'"
    )
    found = await pair.clickhouse.rows(pair.source.topology.on_every_server(select), EXACT)
    upstream = pair.replicas.upstream
    for url in upstream.urls:
        async with connect(upstream, url) as replica:
            found += await replica.rows(select, EXACT)
    if not found:
        return []
    # A running query does not say which tables it reads, so go by the names in its text.
    definition = pair.definition
    names = {definition.name, pair.source.local, *definition.objects(), *definition.sources()}
    names |= dependents_of(names, await read_readers(pair.clickhouse)).keys()
    beside = f"{definition.name.name}__"  # such as the views of an earlier generation
    return sorted(
        query_id
        for query_id, database, text in found
        if len(text) > _CUT_AT
        or beside in text
        or _BY_PATTERN.search(text)
        or any(mentions(text, name, database) for name in names)
    )
