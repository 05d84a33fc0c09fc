"""Delete the exported parts' rows where a merge folds late rows into them.

The views are first told to serve the lake's rows, merged with the hot parts past the offsets. That
is right before, during and after the mutation. The mutation fails on a part that a merge has
crossed, which so keeps its rows, and cannot merge further until a mover has seen it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace

from hybridproxy.clickhouse.mutation_queue import Mutation, wait_until_done
from hybridproxy.clickhouse.servers import Server
from hybridproxy.errors import HybridError
from hybridproxy.ledger.events import TrimEnded, TrimLeftUnclear, TrimSent
from hybridproxy.ledger.folding import after_trim_of_folding, with_exported_parts
from hybridproxy.ledger.ranges import offsets_of, place
from hybridproxy.ledger.state import Offsets, Trim
from hybridproxy.mover.mutation import OWN_SETTINGS, PATIENCE_SECONDS, on_their_way, trim_mutation
from hybridproxy.mover.ranges.answers import decide
from hybridproxy.mover.trim.by_offset import end_trim, send_deletes
from hybridproxy.mover.trim.session import TrimSession
from hybridproxy.sql.quote import literal
from hybridproxy.tables.offsets import crosses_block, up_to_block

_CROSSED = "A merge has crossed a trim of hybridproxy. The next move or trim ends this mutation"
_RESENDS = 2
_CLOCKS_APART_SECONDS = 1


async def delete_exported_parts(session: TrimSession, names: Collection[str]) -> set[str]:
    """Delete the recorded rows of those ranges whose parts are as exported, and return them."""
    pair = session.pair
    # The log counts in seconds, and an OPTIMIZE that has ended by now is not one of this trim.
    begun_at = int(await pair.clickhouse.clock()) + 1
    trim = Trim(ranges=sorted(names), where=pair.cold_predicate, by_offset=True, begun_at=begun_at)
    await session.begin(trim)
    await session.announce()
    # One that ends before the next look needs no witness, on any server's clock.
    await asyncio.sleep(begun_at + _CLOCKS_APART_SECONDS - await pair.clickhouse.clock())
    intact = await session.keeping_alive(decide(pair, with_exported_parts(pair.ledger, names)))
    if not intact:
        await session.commit(TrimEnded())
        return set()
    await _send(session, trim, intact)
    return await _see_through(session, trim)


async def settle(session: TrimSession, trim: Trim) -> None:
    """End a trim that was cut short. A range that has lost some of its parts loses the others."""
    await session.take_charge()
    await _see_through(session, trim)


async def _send(session: TrimSession, trim: Trim, names: Sequence[str]) -> None:
    def doomed(_shard: int, offset: str, fence: str) -> str:
        is_crossed = f"{crosses_block(offset, trim.where)} AND {fence}"
        exported = f"({trim.where}) AND {up_to_block(offset)} AND {fence}"
        return f"throwIf({is_crossed}, {literal(_CROSSED)}) OR ({exported})"

    await session.commit(TrimSent(names))
    mutation = trim_mutation(session.pair.source, session.servers, session.run.progress)
    receivers = await send_deletes(session, trim, mutation, doomed)
    if session.pair.source.replicated:
        await session.keeping_alive(mutation.wait_until_listed(receivers))


async def _see_through(session: TrimSession, trim: Trim) -> set[str]:
    pair, freed = session.pair, set()
    for _ in range(1 + _RESENDS):
        stuck = await session.keeping_alive(_wait(session, trim))
        aftermath = await session.keeping_alive(
            decide(pair, after_trim_of_folding(pair.ledger, pair.circumstances, trim))
        )
        await _kill(session, stuck)  # only now, as their listing shows that they were sent
        freed |= aftermath.freed
        unfinished = {name: pair.ledger.ranges[name] for name in aftermath.unfinished}
        if (
            unfinished
            and trim.where == pair.cold_predicate
            and await session.is_in_lake(unfinished)
        ):
            pair.ledger.apply(*aftermath.events)
            await _send(session, trim, sorted(unfinished))
            continue
        why = "its trim was cut short, and the lake no longer serves the exported rows"
        aftermath.events += [TrimLeftUnclear(name, why) for name in unfinished]
        await end_trim(session, aftermath)
        return freed
    raise HybridError(
        f"The mutation that trims {pair.source.local} keeps leaving rows, as one does that is "
        "killed. Nothing is lost. Run the command again."
    )


async def _wait(session: TrimSession, trim: Trim) -> list[tuple[Server, str]]:
    """Wait for the table's mutations. Gives those of ours that have only crossed parts left."""
    table = session.pair.source.local
    offsets = offsets_of(session.pair.ledger.ranges[name] for name in trim.ranges)
    failing = (
        "SELECT DISTINCT mutation_id, arrayStringConcat(parts_to_do_names, ' ') "
        f"FROM system.mutations WHERE {table.condition('table')} AND NOT is_done "
        f"AND position(command, {literal(_CROSSED)}) "
        f"AND position(latest_fail_reason, {literal(_CROSSED)})"
    )
    stuck: list[tuple[Server, str]] = []

    async def unfinished() -> list[Mutation]:
        pending = await on_their_way(session.pair.source, session.servers)
        stuck.clear()
        for server in session.servers:
            for name, parts in await server.rows(failing):
                if all(_spans_offset(server, part, offsets) for part in parts.split()):
                    stuck.append((server, name))
            for each in map(Mutation.of, await server.rows(Mutation.select(table, "NOT is_done"))):
                if _CROSSED not in each.failure:
                    pending.append(each)
                elif all(other is not server for other, _ in stuck):  # later ones are stuck too
                    pending.append(replace(each, failure=""))
        return pending

    say = session.run.progress.step
    await wait_until_done(table, unfinished, say, PATIENCE_SECONDS, "Nothing is lost.")
    return stuck


async def _kill(session: TrimSession, mutations: Sequence[tuple[Server, str]]) -> None:
    ours = session.pair.source.local.condition("table")
    for server, name in mutations:
        statement = f"KILL MUTATION WHERE {ours} AND mutation_id = {literal(name)}"
        await server.execute(statement, OWN_SETTINGS)


def _spans_offset(server: Server, part: str, offsets: Offsets) -> bool:
    partition, first, last, *_ = part.split("_")
    return int(first) <= offsets.get(place(server.shard, partition), -1) < int(last)
