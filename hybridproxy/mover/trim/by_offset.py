"""Delete exported rows from among those that came later.

    ALTER TABLE t DELETE IN PARTITION ID '202501' WHERE day < '2025-04-01' AND _block_number <= 41

No insert changes which rows that names, so it needs no quiet moment.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from hybridproxy.clickhouse.servers import Server
from hybridproxy.ledger.events import TrimEnded
from hybridproxy.ledger.ranges import offsets_of, on_shard
from hybridproxy.ledger.state import Trim
from hybridproxy.ledger.trims import Aftermath, after_trim_by_offset, renamed_by_trim
from hybridproxy.mover.mutation import (
    MAX_COMMANDS,
    OwnMutation,
    leaders,
    trim_mutation,
    wait_for_mutations,
)
from hybridproxy.mover.ranges.answers import decide
from hybridproxy.mover.trim.session import TrimSession
from hybridproxy.mover.trim.straddling import shard_fences
from hybridproxy.sql.quote import literal
from hybridproxy.tables.offsets import up_to_block

# The rows to delete, given their partition's offset, and what is true on their shard alone.
Doomed = Callable[[str, str], str]


async def delete_up_to_offsets(session: TrimSession, names: Collection[str]) -> set[str]:
    """Delete the ranges' recorded rows, and return the ranges that have none of them left."""
    pair = session.pair
    trim = Trim(ranges=sorted(names), where=pair.cold_predicate, by_offset=True)

    def doomed(offset: str, fence: str) -> str:
        return f"({trim.where}) AND {up_to_block(offset)} AND {fence}"

    await session.begin(trim)
    await session.announce()
    mutation = trim_mutation(pair.source, session.servers, session.run.progress)
    await mutation.wait(await send_deletes(session, trim, mutation, doomed))
    return await _conclude(session, trim)


async def settle(session: TrimSession, trim: Trim) -> None:
    """End a trim that was cut short. Nothing is sent again: the next one verifies what is left."""
    await session.take_charge()
    await wait_for_mutations(session.pair.source, session.servers, session.run.progress)
    await _conclude(session, trim)


async def _conclude(session: TrimSession, trim: Trim) -> set[str]:
    pair = session.pair
    aftermath = await decide(pair, after_trim_by_offset(pair.ledger, pair.circumstances, trim))
    await end_trim(session, aftermath)
    return aftermath.freed


async def end_trim(session: TrimSession, aftermath: Aftermath) -> None:
    """Commit what the mutation has done, to the trim's ranges and to the names of other parts."""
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
            return f"DELETE WHERE {mutation.where(doomed(_looked_up(own), fence))}"
        deletes = []
        for partition, offset in own.items():
            where = mutation.where(doomed(str(offset), fence))
            deletes.append(f"(DELETE IN PARTITION ID {literal(partition)} WHERE {where})")
        return ", ".join(deletes)

    receivers = leaders(pair.source, session.servers)
    return await session.alter_each({server.name: commands(server) for server in receivers})


def _looked_up(offsets: Mapping[str, int]) -> str:
    """The offset of a row's partition, or -1.

    ClickHouse analyses a mutation anew for each part, and strings cost it far less than arrays.
    """
    names, numbers = (
        f"splitByChar(',', {literal(','.join(map(str, each)))})"
        for each in (offsets.keys(), offsets.values())
    )
    return f"transform(_partition_id, {names}, CAST({numbers}, 'Array(Int64)'), toInt64(-1))"
