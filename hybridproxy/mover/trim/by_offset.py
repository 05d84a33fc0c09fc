"""Delete exported rows from among those that came later.

    ALTER TABLE t DELETE IN PARTITION ID '202501' WHERE day < '2025-04-01' AND _block_number <= 41

No insert changes which rows that names, so it needs no quiet moment.

A replica that does not number its blocks gives all rows of a merge the first one's number, and the
other replicas take its part. Such a replica may join at any time. So of a Replicated table's parts
that have taken in later rows, the mutation names those that have just been found sound. If a merge
takes one first, another mutation follows.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from hybridproxy.clickhouse.servers import Server
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.ledger.events import TrimEnded
from hybridproxy.ledger.ranges import HotRange, offsets_of, on_shard
from hybridproxy.ledger.state import Trim
from hybridproxy.ledger.trims import (
    Aftermath,
    after_trim_by_offset,
    as_recorded,
    renamed_by_trim,
)
from hybridproxy.mover.mutation import (
    MAX_COMMANDS,
    OwnMutation,
    leaders,
    trim_mutation,
    wait_for_mutations,
)
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.preflight.run import all_number_blocks
from hybridproxy.mover.ranges.answers import decide
from hybridproxy.mover.trim.sealing import check_no_replica_joined
from hybridproxy.mover.trim.session import TrimSession
from hybridproxy.mover.trim.straddling import send_to_shards, shard_fences
from hybridproxy.sql.quote import among, literal
from hybridproxy.tables.handover import LAST_BLOCK
from hybridproxy.tables.offsets import ends_past, up_to, up_to_block

_MUTATIONS = 5

# The rows to delete, given their shard, their partition's offset, and the shard's fence.
Doomed = Callable[[int, str, str], str]


async def delete_up_to_offsets(session: TrimSession, names: Collection[str]) -> set[str]:
    """Delete the ranges' recorded rows, and return the ranges that have none of them left."""
    trim = Trim(ranges=sorted(names), where=session.pair.cold_predicate, by_offset=True)
    await session.begin(trim)
    return await _conclude(session, await _delete_recorded(session, trim))


async def _delete_recorded(session: TrimSession, trim: Trim) -> Trim:
    """Gives the trim of those ranges for which a mutation was sent."""
    pair, names = session.pair, trim.ranges
    await session.announce()
    if not pair.source.replicated:
        await _delete(session, trim, None)
        return trim
    mixed = await session.keeping_alive(_mixed_parts(pair, names))
    # A part that is listed first and is there later was there for this check in between.
    asked = [HotRange(name) for name in sorted({part.range for part in mixed})]
    checking = decide(pair, as_recorded(pair.ledger, pair.circumstances, asked))
    intact = await session.keeping_alive(checking)
    renumbered = {one.id for one in asked} - {one.id for one in intact}
    trim = Trim(ranges=sorted({*names} - renumbered), where=trim.where, by_offset=True)
    for _ in range(_MUTATIONS):
        await _delete(session, trim, mixed)
        mixed = await session.keeping_alive(_mixed_parts(pair, trim.ranges))
        if not mixed or not await _are_numbers_sound(session):
            break
    return trim


class _MixedPart(NamedTuple):
    """It holds exported rows, and has taken in a later insert."""

    shard: int
    name: str
    range: str


async def _mixed_parts(pair: TierPair, names: Collection[str]) -> list[_MixedPart]:
    source, offsets = pair.source, offsets_of(pair.ledger.ranges[name] for name in names)
    if not offsets:
        return []
    found = await pair.clickhouse.rows(
        f"SELECT DISTINCT {source.shard}, toString(_part), toString({source.hot_range_id}) "
        f"FROM {source.table.sql} WHERE ({pair.cold_predicate}) "
        f"AND {up_to(offsets, source.shard)} AND {ends_past(offsets, source.shard)}",
        EXACT,
    )
    return [_MixedPart(*row) for row in found]


async def _delete(session: TrimSession, trim: Trim, mixed: Sequence[_MixedPart] | None) -> None:
    """Of the mixed parts only from these, or with None from all."""

    def doomed(shard: int, offset: str, fence: str) -> str:
        exported = f"({trim.where}) AND {up_to_block(offset)} AND {fence}"
        if mixed is None:
            return exported
        is_named = among("_part", (part.name for part in mixed if part.shard == shard))
        return f"{exported} AND ({LAST_BLOCK} <= {offset} OR {is_named})"

    mutation = trim_mutation(session.pair.source, session.servers, session.run.progress)
    receivers = await send_deletes(session, trim, mutation, doomed)
    await session.keeping_alive(mutation.wait(receivers))


async def _are_numbers_sound(session: TrimSession) -> bool:
    """Whether every replica numbers its blocks. Raises if one has joined."""
    source = session.pair.source
    await check_no_replica_joined(source, session.servers)
    return not source.replicated or await all_number_blocks(source, session.servers)


async def settle(session: TrimSession, trim: Trim) -> None:
    """End a trim that was cut short. As a rule, what is left of it is the next trim's work."""
    await session.take_charge()
    await wait_for_mutations(session.pair.source, session.servers, session.run.progress)
    await _conclude(session, trim)


async def _conclude(session: TrimSession, trim: Trim) -> set[str]:
    aftermath = await session.keeping_alive(_judge(session, trim))
    if aftermath.unfinished and trim.where == session.pair.cold_predicate:
        # The lake has just been found to hold the rows that are left.
        await _delete_recorded(session, trim.model_copy(update={"ranges": aftermath.unfinished}))
        aftermath = await _judge(session, trim)
    await end_trim(session, aftermath)
    return aftermath.freed


async def _judge(session: TrimSession, trim: Trim) -> Aftermath:
    pair, in_doubt = session.pair, not await _are_numbers_sound(session)
    return await decide(pair, after_trim_by_offset(pair.ledger, pair.circumstances, trim, in_doubt))


async def end_trim(session: TrimSession, aftermath: Aftermath) -> None:
    """Commit what the mutation has done, to the trim's ranges and to the names of other parts."""
    await check_no_replica_joined(session.pair.source, session.servers)
    session.pair.ledger.apply(*aftermath.events)
    for pair in session.run.pairs:
        if pair.lake and pair.source.table == session.pair.source.table:
            pair.ledger.apply(*await decide(pair, renamed_by_trim(pair.ledger)))
    await session.commit(TrimEnded())


async def send_deletes(
    session: TrimSession, trim: Trim, mutation: OwnMutation, doomed: Doomed
) -> list[Server]:
    """Send the mutation, and give the servers that had rows for it."""
    pair = session.pair
    offsets = offsets_of(pair.ledger.ranges[name] for name in trim.ranges)
    fences = await shard_fences(pair.source, session.servers)

    def commands(server: Server) -> str:
        own, fence = on_shard(offsets, server.shard), fences.get(server.shard, "1")
        if len(own) > MAX_COMMANDS:
            return f"DELETE WHERE {mutation.where(doomed(server.shard, _looked_up(own), fence))}"
        deletes = []
        for partition, offset in own.items():
            where = mutation.where(doomed(server.shard, str(offset), fence))
            deletes.append(f"(DELETE IN PARTITION ID {literal(partition)} WHERE {where})")
        return ", ".join(deletes)

    receivers = leaders(pair.source, session.servers)
    by_server = {server.name: commands(server) for server in receivers}
    return await send_to_shards(session, by_server, are_fenced=bool(fences))


def _looked_up(offsets: Mapping[str, int]) -> str:
    """The offset of a row's partition, or -1.

    ClickHouse analyses a mutation anew for each part, and strings cost it far less than arrays.
    """
    names, numbers = (
        f"splitByChar(',', {literal(','.join(map(str, each)))})"
        for each in (offsets.keys(), offsets.values())
    )
    return f"transform(_partition_id, {names}, CAST({numbers}, 'Array(Int64)'), toInt64(-1))"
