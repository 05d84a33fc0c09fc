"""Who reads the hot table without the proxy, and so will lose its old rows to a trim."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.mover.pair import TierPair
from hybridproxy.sql.quote import literal
from hybridproxy.tables.dependents import dependents_of, read_readers

_DAYS = 7


async def losing_history(pair: TierPair, partitions: Collection[str]) -> list[str]:
    """A line for each. `partitions` are those that hold rows which will be trimmed."""
    source, definition = pair.source, pair.definition
    own = {source.table, source.local}
    readers = [r for r in await read_readers(pair.clickhouse) if r.name not in own]
    lines = [
        f"{each.kind} {each.name} reads {source.table}"
        + (
            ", and sees all rows only through the proxy"
            if definition.in_place and each.select
            else ""
        )
        for each in dependents_of(own, readers).values()
    ]
    tables = ", ".join(literal(str(name)) for name in own)
    old = ", ".join(literal(f"{source.local}.{partition}") for partition in partitions)
    with contextlib.suppress(ClickHouseError):
        await pair.clickhouse.execute("SYSTEM FLUSH LOGS query_log")
    with contextlib.suppress(ClickHouseError):  # it may be off, or need a grant
        accounts = await pair.clickhouse.rows(
            f"SELECT user, count() FROM system.query_log WHERE event_date >= today() - {_DAYS} "
            "AND type = 'QueryFinish' AND query_kind = 'Select' AND is_initial_query "
            f"AND user != currentUser() AND hasAny(tables, [{tables}]) "
            f"AND hasAny(partitions, [{old}]) AND NOT has(tables, {literal(str(definition.view))}) "
            "AND forwarded_for = '' GROUP BY user ORDER BY user",
            EXACT,
        )
        lines += [
            f"account {user} read those rows without the proxy, in {count:,} queries of the last "
            f"{_DAYS} days"
            for user, count in accounts
        ]
    return lines
