"""Delete the cold rows of partitions that also hold hot ones, by a mutation of verified parts.

    ALTER TABLE t DELETE IN PARTITION ID 'all' WHERE day < '2025-04-01' AND _part IN ('all_1_9_2')

A part never changes, so a row that arrives after the verification is in none of those. A merge can
take verified rows out of the mutation's reach, so afterwards the parts tell which are left.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from hybridproxy.clickhouse.servers import SERVER_NAME, Server
from hybridproxy.ledger.state import PartRows, Trim
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.mover.mutation import OwnMutation
from hybridproxy.mover.pair import TierPair
from hybridproxy.sql.quote import among, literal


async def part_rows(
    pair: TierPair, servers: Sequence[Server], where: str, ranges: Collection[str], hashed: bool
) -> list[PartRows]:
    """The parts that hold rows of these ranges."""
    if not ranges:
        return []
    source = pair.source
    select = (
        f"SELECT toString(_part), toString({source.hot_range_id}) AS _hp_range, toString(count()), "
        f"toString(sum({source.hash if hashed else 0})) FROM {source.local.sql} "
        f"WHERE ({where}) AND {among(source.hot_range_id, ranges)} GROUP BY _part, _hp_range"
    )
    return [
        PartRows(server.name, part, name, int(rows), int(checksum))
        for server in servers
        for part, name, rows, checksum in sorted(await server.rows(select))
    ]


async def shard_fences(source: HotTable, servers: Sequence[Server]) -> dict[int, str]:
    """For each shard, a condition that is true on its servers alone, where one is needed.

    A Replicated database sends a mutation to every shard, and there the same name is another part.
    """
    shards = {server.shard for server in servers}
    if len(shards) == 1:
        return {}
    select = f"SELECT engine FROM system.databases WHERE name = {literal(source.local.database)}"
    if await servers[0].rows(select) != [["Replicated"]]:
        return {}
    return {
        shard: among(SERVER_NAME, (server.name for server in servers if server.shard == shard))
        for shard in shards
    }


def commands(
    trim: Trim, server: Server, active: Collection[str], mutation: OwnMutation, fence: str = ""
) -> str:
    """For the verified parts that the server still has."""
    by_partition = defaultdict(list)
    for part in trim.mutated:
        if part.server == server.name and part.name in active:
            by_partition[part.name.partition("_")[0]].append(part.name)
    deletes = []
    for partition, names in by_partition.items():
        conditions = [f"({trim.where})", among("_part", names), fence]
        where = mutation.where(" AND ".join(filter(None, conditions)))
        deletes.append(f"(DELETE IN PARTITION ID {literal(partition)} WHERE {where})")
    return ", ".join(deletes)
