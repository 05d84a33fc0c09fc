"""Seeing no row proves nothing, unless the proxy's account can see every row."""

from __future__ import annotations

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.clickhouse.topology import topology_of
from hybridproxy.model import TableName

_ATTEMPTS = 3  # a merge or a TTL may remove rows between the two counts


async def hidden_rows(clickhouse: ClickHouse, table: TableName) -> int:
    """How many of the rows that a MergeTree table's parts store a query on it does not find."""
    topology = await topology_of(clickhouse, table)
    if topology.remote and not topology.cluster:
        return 0  # remote() reads under an account of its own
    parts = f"SELECT total_rows AS rows FROM system.tables WHERE {topology.local.condition()}"
    stored = f"SELECT sum(rows) FROM ({topology.on_every_shard(parts)})"
    hidden = 0
    for _ in range(_ATTEMPTS):
        before = await clickhouse.value(stored, EXACT) or 0
        seen = await clickhouse.value(
            f"SELECT count() FROM {table.sql}", {**EXACT, "apply_deleted_mask": "0"}
        )
        if not (hidden := max(before - seen, 0)):
            break
    return hidden
