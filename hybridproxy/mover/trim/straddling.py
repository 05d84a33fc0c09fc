"""Delete the cold rows of partitions that also hold hot ones, by a mutation of verified parts.

    ALTER TABLE t DELETE IN PARTITION ID 'all' WHERE day < '2025-04-01' AND _part IN ('all_1_9_2')

A part never changes, so a row that arrives after the verification is in none of those. A merge can
take verified rows out of the mutation's reach, so afterwards the parts tell which are left.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from hybridproxy.clickhouse.replication import is_replicated_database
from hybridproxy.clickhouse.servers import SERVER_NAME, Server
from hybridproxy.ledger.events import TrimEnded
from hybridproxy.ledger.state import PartRows, Trim
from hybridproxy.ledger.trims import after_trim_of_parts
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.mover.mutation import (
    OwnMutation,
    leaders,
    one_per_shard,
    trim_mutation,
    wait_for_mutations,
)
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.trim.parts import ActiveParts
from hybridproxy.mover.trim.sealing import check_no_replica_joined
from hybridproxy.mover.trim.session import Confirm, TrimSession
from hybridproxy.sql.quote import among, literal

_RANGES_AT_ONCE = 500  # the ledger lists their parts, and must stay small


async def delete_from_parts(
    session: TrimSession, parts: Sequence[PartRows], confirm: Confirm
) -> set[str]:
    """Delete the cold rows of these parts, and return the ranges that have none left."""
    names, freed = sorted({part.range for part in parts}), set()
    for start in range(0, len(names), _RANGES_AT_ONCE):
        some = set(names[start : start + _RANGES_AT_ONCE])
        mutated = [part for part in parts if part.range in some]
        trim = Trim(ranges=sorted(some), where=session.pair.cold_predicate, mutated=mutated)
        await confirm()
        await session.begin(trim)
        await session.announce()
        await _mutate(session, trim)
        freed |= await _conclude(session, trim)
    return freed


async def settle(session: TrimSession, trim: Trim) -> None:
    """See through a trim that was cut short. It is sent anew only if the copy reads back."""
    pair = session.pair
    await session.take_charge()
    records = {name: pair.ledger.ranges[name] for name in trim.ranges if name in pair.ledger.ranges}
    if trim.where == pair.cold_predicate and await session.is_in_lake(records):
        await _mutate(session, trim)
    # The mutation that the earlier mover sent may still be at work.
    await wait_for_mutations(pair.source, session.servers, session.run.progress)
    await _conclude(session, trim)


async def _mutate(session: TrimSession, trim: Trim) -> None:
    source, servers = session.pair.source, session.servers
    active = await ActiveParts.of(source, servers)
    mutation = trim_mutation(source, servers, session.run.progress)
    fences, deletes = await shard_fences(source, servers), {}
    for leader in leaders(source, servers):
        names = {part.name for part in active.by_server[leader.name]}
        deletes[leader.name] = commands(trim, leader, names, mutation, fences.get(leader.shard, ""))
    await mutation.wait(await send_to_shards(session, deletes, are_fenced=bool(fences)))


async def send_to_shards(
    session: TrimSession, deletes: Mapping[str, str], are_fenced: bool
) -> list[Server]:
    """Like `alter_each`. Those that are fenced reach every shard, and go as one mutation, since
    each would rename the parts that the next one names."""
    if not are_fenced:
        return await session.alter_each(deletes)
    await session.alter_each({session.servers[0].name: ", ".join(filter(None, deletes.values()))})
    return [server for server in session.servers if deletes.get(server.name)]


async def _conclude(session: TrimSession, trim: Trim) -> set[str]:
    pair, servers = session.pair, session.servers
    left = await part_rows(pair, servers, trim.where, trim.ranges, hashed=True)
    counted = {server.name: server.shard for server in one_per_shard(servers)}
    seen = await _parts_seen(pair.source, servers, {part.name for part in left})
    aftermath = after_trim_of_parts(pair.ledger, pair.circumstances, trim, left, counted, seen)
    await check_no_replica_joined(session.pair.source, session.servers)
    await session.commit(*aftermath.events, TrimEnded())
    return aftermath.freed


async def _parts_seen(
    source: HotTable, servers: Sequence[Server], beside: Collection[str]
) -> dict[str, set[str]]:
    """By server, the parts in the partitions of those names, active or not.

    The replicas of a Replicated table make the same parts, but one may fetch only the last.
    """
    partitions = among("partition_id", sorted({name.partition("_")[0] for name in beside}))
    ours = source.local.condition("table")
    select = f"SELECT name FROM system.parts WHERE {ours} AND {partitions}"
    seen: dict[str, set[str]] = {server.name: set() for server in servers}
    if not beside:
        return seen
    for server in servers:
        names = {name for [name] in await server.rows(select)}
        for other in servers:
            if other is server or (source.replicated and other.shard == server.shard):
                seen[other.name] |= names
    return seen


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
    if not await is_replicated_database(servers[0], source.local):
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
