"""Carry out one choice in the conflict of one range."""

from __future__ import annotations

from hybridproxy.errors import HybridError
from hybridproxy.ledger.events import EmptinessAccepted, HotRowsAccepted, RecordOpened
from hybridproxy.ledger.ranges import Need, RangeConflict
from hybridproxy.ledger.state import RangeRecord
from hybridproxy.mover.conflicts import at_stake
from hybridproxy.mover.move.late_rows import carry, merge_trimmed
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.run import MoverRun
from hybridproxy.sql.quote import among, negated


async def settle(run: MoverRun, pair: TierPair, conflict: RangeConflict, keep: str) -> None:
    one, ledger, merging = conflict.range, pair.ledger, pair.source.merging
    comparison, theirs = await pair.comparison(), at_stake(pair, conflict)
    hot = await comparison.total(comparison.hot([one]))
    record = ledger.ranges.get(one.id) or RangeRecord(already_cold=pair.cold_predicate)
    if keep == "hot":
        # Newer versions of trimmed rows have taken their places, and are no part of the mirror.
        has_upserts = merging.replaces and theirs.already_cold
        mirrored = negated(theirs.already_cold) if has_upserts else "1"
        await carry(run, pair, [Need("replace", one, hot.rows, theirs, mirrored)])
        return
    if keep == "all":
        await carry(run, pair, [Need("copy", one, hot.rows, record)])
        return
    if keep == "both" and merging.replaces:
        while keys := await (await pair.comparison()).winning_keys(one):
            await carry(
                run, pair, [Need("upsert", one, len(keys), record, among(merging.key, keys))]
            )
    elif keep == "both":
        found = await comparison.difference(one, comparison.cold([one]))
        if (late := found.only_hot).rows:
            ledger.apply(RecordOpened(one.id, record))
            need = Need("top up", one, late.rows, RangeRecord(), found.where, late)
            if not await carry(run, pair, [need]):
                raise HybridError(f"Partition {one.id} keeps changing. Run it again.")
    if not one.rows:
        ledger.apply(EmptinessAccepted(one.id, merging.adds))
        await merge_trimmed(run, pair)
        return
    columns, discarded = pair.source.hashed_columns, merging.adds or keep == "cold"
    ledger.apply(HotRowsAccepted(one.id, record, hot, columns, theirs.already_cold, discarded))
