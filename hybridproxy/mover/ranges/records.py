"""Keep the ledger's records in line with the rows.

It changes the ledger in memory only, so `status` and a dry run can call it too.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from hybridproxy.ledger.assess import Findings, assess
from hybridproxy.ledger.catch_up import CatchUp
from hybridproxy.model import Checksum
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.answers import decide


async def review(
    pair: TierPair,
    only: Collection[str] | None = None,
    *,
    verified: Collection[str] = (),
    counted: Collection[str] = (),
) -> Findings:
    """Assess the ranges, and apply the events that this gives."""
    ledger = pair.ledger
    found = await decide(pair, assess(ledger, pair.circumstances, only, verified, counted))
    ledger.apply(*found.events)
    return found


async def catch_up(pair: TierPair, exported: Mapping[str, Checksum] = {}) -> None:
    """`exported` is what this run has verified both sides to hold of the rows that were gained."""
    if not pair.lake:
        return
    retreats = [
        (at, predicate)
        for at, segment, predicate in pair.definition.retreats
        if segment == pair.hot.name
    ]
    steps = CatchUp(pair.lake.ledger, pair.ledger, pair.circumstances, exported, retreats)
    await decide(pair, steps.run())
