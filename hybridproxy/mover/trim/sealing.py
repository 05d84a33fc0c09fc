"""Make sure that no replica can still get a row at or below the offsets of some ranges."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hybridproxy.clickhouse.replication import require_every_replica
from hybridproxy.clickhouse.servers import Server
from hybridproxy.ledger.ranges import on_shard
from hybridproxy.ledger.sealing import is_sealed
from hybridproxy.ledger.trims import renamed_by_trim
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.mover.mutation import MAX_COMMANDS, trim_mutation
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.ranges.answers import decide
from hybridproxy.mover.trim.parts import ActiveParts
from hybridproxy.sql.quote import literal


async def unsealed(pair: TierPair, servers: Sequence[Server], names: Collection[str]) -> set[str]:
    """Those of the ranges whose recorded offsets are not sealed on every server."""
    if not pair.source.replicated:
        return set()
    records = {name: pair.ledger.ranges[name] for name in names if name in pair.ledger.ranges}
    found = set()
    for server in servers:
        done = await _mutations(pair.source, server)
        parts = await ActiveParts.of(pair.source, [server], with_empty=True)
        for name, record in records.items():
            for partition, offset in on_shard(record.offsets, server.shard).items():
                if not is_sealed(offset, parts.blocks(server, partition), done.get(partition, -1)):
                    found.add(name)
    return found


async def seal(
    pair: TierPair, servers: Sequence[Server], names: Collection[str], progress: Progress
) -> None:
    """Where that is needed, run a mutation that changes no row, and wait for it."""
    if not (wanting := await unsealed(pair, servers, names)):
        return
    places = (where for name in wanting for where in pair.ledger.ranges[name].offsets)
    partitions = sorted({where.partition("/")[2] for where in places})
    mutation = trim_mutation(pair.source, servers, progress)
    nothing = f"WHERE {mutation.where('0')}"
    command = f"DELETE {nothing}"
    if len(partitions) <= MAX_COMMANDS:
        command = ", ".join(f"(DELETE IN PARTITION ID {literal(p)} {nothing})" for p in partitions)
    await mutation.run_everywhere(command)
    pair.ledger.apply(*await decide(pair, renamed_by_trim(pair.ledger)))


async def check_no_replica_joined(source: HotTable, servers: Sequence[Server]) -> None:
    """One that has may still hold the rows that a trim has deleted. The next mover waits for it."""
    if source.has_replication_log:
        await require_every_replica(source.local, servers)


async def _mutations(source: HotTable, server: Server) -> dict[str, int]:
    """By partition, the number of the last that is done."""
    rows = await server.rows(
        "SELECT numbers.partition_id, toString(max(numbers.number)) FROM system.mutations "
        f"ARRAY JOIN block_numbers AS numbers WHERE {source.local.condition('table')} AND is_done "
        "GROUP BY numbers.partition_id"
    )
    return {partition: int(number) for partition, number in rows}
