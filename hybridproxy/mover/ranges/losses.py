"""Tell the exported parts that a trim has deleted from those that a merge has cancelled out.

Neither leaves a row. But a merge needs later parts, which stay listed as inactive for some minutes,
and a trim needs its mutation, which stays listed for longer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from hybridproxy.clickhouse.servers import Server
from hybridproxy.ledger.ranges import HotRange, on_shard
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.mover.mutation import lists_trim_mutation

_CLOCK_SKEW_SECONDS = 60

_Blocks = tuple[int, int]  # a part's first and last


async def unexplained_losses(
    source: HotTable, servers: Sequence[Server], ranges: Sequence[HotRange], since: float
) -> set[str]:
    """The ranges in which a partition has lost its parts up to the offset, perhaps to a merge."""
    found = set()
    for server in servers:
        is_sent = await lists_trim_mutation(source, server, since - _CLOCK_SKEW_SECONDS)
        active, replaced = await _parts(source, server, since)
        for one in ranges:
            for partition, offset in on_shard(one.offsets, server.shard).items():
                if any(first <= offset for first, _ in active[partition]):
                    continue
                later = [blocks for blocks in replaced[partition] if blocks[0] > offset]
                if not is_sent or not all(_lives_on(each, active[partition]) for each in later):
                    found.add(one.id)
    return found


def _lives_on(blocks: _Blocks, active: Sequence[_Blocks]) -> bool:
    return any(first <= blocks[0] and blocks[1] <= last for first, last in active)


async def _parts(
    source: HotTable, server: Server, since: float
) -> tuple[dict[str, list[_Blocks]], dict[str, list[_Blocks]]]:
    """By partition, the active parts that have rows, and those replaced since that time."""
    active: dict[str, list[_Blocks]] = defaultdict(list)
    replaced: dict[str, list[_Blocks]] = defaultdict(list)
    rows = await server.rows(
        "SELECT partition_id, toString(min_block_number), toString(max_block_number), "
        f"toString(active) FROM system.parts WHERE {source.local.condition('table')} AND rows "
        f"AND (active OR remove_time >= toDateTime({int(since)}))"
    )
    for partition, first, last, is_active in rows:
        parts = active if is_active == "1" else replaced
        parts[partition].append((int(first), int(last)))
    return active, replaced
