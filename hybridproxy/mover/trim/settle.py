"""Finish or undo the trim that an earlier mover left, whichever way it took."""

from __future__ import annotations

from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.trim import by_offset, folding, straddling
from hybridproxy.mover.trim.merges import release_merges
from hybridproxy.mover.trim.parts import PartRemover
from hybridproxy.mover.trim.session import TrimSession


def is_trim_unsettled(pair: TierPair) -> bool:
    return bool(pair.ledger.trim or pair.ledger.held_merges)


async def settle_trim(run: MoverRun, pair: TierPair) -> None:
    async with pair.servers() as servers:
        session, trim = TrimSession(run, pair, servers), pair.ledger.trim
        if trim and trim.by_offset and pair.source.merging.adds:
            await folding.settle(session, trim)
        elif trim and trim.by_offset:
            await by_offset.settle(session, trim)
        elif trim and trim.mutated:
            await straddling.settle(session, trim)
        elif trim:
            await PartRemover(session).settle(trim)
        if pair.ledger.held_merges:
            await release_merges(pair, servers)
