"""Which columns of a table the last week's queries have read, by the query log."""

from __future__ import annotations

from collections import Counter

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.sql.quote import among, literal
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.derived.choice import Demand

_MAX_SHAPES = 300
_SETTINGS = {**EXACT, **QUIET, "max_execution_time": "10", "timeout_overflow_mode": "break"}


async def recent_demand(clickhouse: ClickHouse, definition: Definition) -> Demand:
    """Empty if the log cannot be read."""
    # The log has `database.table.column`, in which a name may be quoted.
    hot = [f"{table.database}.{table.name}" for table in definition.hot_tables]
    ours = literal(f"{definition.name}__")
    table = (
        "arrayFirst(t -> startsWith(c, t || '.'), arrayMap(t -> replaceAll(t, '`', ''), tables))"
    )
    is_ours = f"({among(table, hot)} OR startsWith({table}, {ours}))"
    bare = "arrayMap(c -> replaceAll(c, '`', ''), columns)"
    read = f"arrayMap(c -> substring(c, length({table}) + 2), arrayFilter(c -> {is_ours}, {bare}))"
    try:
        rows = await clickhouse.rows(
            f"SELECT arraySort(arrayDistinct({read})) AS read, sum(n) AS total FROM ("
            "SELECT tables, columns, count() AS n FROM system.query_log "
            "WHERE event_date >= today() - 7 AND type = 'QueryFinish' AND query_kind = 'Select' "
            "AND is_initial_query AND http_user_agent != 'hybridproxy' AND arrayExists("
            f"d -> replaceAll(d, '`', '') = {literal(definition.name.database)}, databases) "
            f"GROUP BY tables, columns) WHERE notEmpty(read) "
            f"GROUP BY read ORDER BY total DESC LIMIT {_MAX_SHAPES}",
            _SETTINGS,
        )
    except ClickHouseError:
        return {}
    known = {column.name for column in definition.columns}
    demand: Counter[frozenset[str]] = Counter()
    for names, count in rows:
        # `attrs.keys` is a subcolumn of `attrs`, but `n.a` may be a column.
        if columns := {name if name in known else name.partition(".")[0] for name in names} & known:
            demand[frozenset(columns)] += count
    return demand
