"""Whether ClickHouse has run a statement that it did not acknowledge."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence

from hybridproxy.clickhouse import query_log
from hybridproxy.clickhouse.servers import Server
from hybridproxy.errors import HybridError
from hybridproxy.ledger.statements import Statement
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.statements.observe import hot_parts
from hybridproxy.sql.quote import literal
from hybridproxy.statements.work import ColdChange
from hybridproxy.tables.witness.account import Hearing
from hybridproxy.tables.witness.own import is_recorded

_PAUSE_SECONDS = 0.1


async def has_run(
    pair: TierPair, statement: Statement, change: ColdChange, query_id: str, has_failed: bool
) -> bool | None:
    """None if nothing tells, or it has run in part. `has_failed` says that it gave an error.

    An error is no proof. A mutation that fails or times out stays in ClickHouse's queue.
    """
    if not change.alterations:  # the hot rows decide all that it has done
        return True
    async with pair.servers() as servers:
        running = f"SELECT '' FROM system.processes WHERE query_id = {literal(query_id)}"
        while True:
            is_running = not has_failed and any([await s.rows(running) for s in servers])
            if change.is_mutation and await _is_listed(pair, statement):
                return True
            if not is_running:
                break
            await asyncio.sleep(_PAUSE_SECONDS)
        if not has_failed and await _is_logged(pair, servers, statement, query_id):
            return True
    if change.drops and await hot_parts(pair, change.drops) != statement.hot_parts:
        return None
    return False


async def _is_listed(pair: TierPair, statement: Statement) -> bool:
    hearing = await Hearing.hold(pair.replicas.awake, pair.definition, int(statement.at) - 1)
    events = hearing.testimony.events
    return any(event.is_mutation and is_recorded(event, [statement]) for event in events)


async def _is_logged(
    pair: TierPair, servers: Sequence[Server], statement: Statement, query_id: str
) -> bool:
    witnessed = pair.definition.witnessed
    if not witnessed or not witnessed.has_log:
        return False
    since = f"toDateTime({int(statement.at) - 1})"
    finished = (
        f"SELECT '' FROM system.query_log WHERE event_date >= toDate({since}) - 1 "
        f"AND event_time >= {since} AND type = 'QueryFinish' AND query_id = {literal(query_id)}"
    )
    for server in servers:
        with contextlib.suppress(HybridError):
            await query_log.until_written(server)
            if await server.rows(finished):
                return True
    return False
