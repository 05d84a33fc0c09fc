"""Decide a trim by offset for an engine that folds a late row into an exported one.

There offsets hold only while no merge has *crossed* them, by joining a part up to an offset with a
later one. The lake holds what the exported parts merge into, so either all of them go or none.
"""

from __future__ import annotations

from collections.abc import Collection

from hybridproxy.ledger import questions
from hybridproxy.ledger.events import RangeTrimmed, TrimLeftUnclear
from hybridproxy.ledger.questions import Asking, ask
from hybridproxy.ledger.ranges import Circumstances, ExportedParts, HotRange
from hybridproxy.ledger.state import RangeRecord, SourceLedger, Trim
from hybridproxy.ledger.trims import Aftermath


def with_exported_parts(ledger: SourceLedger, names: Collection[str]) -> Asking[list[str]]:
    """Those of the ranges whose parts up to the offsets are the very ones that were exported."""
    found = yield from _exported_parts(ledger, names)
    return [name for name in sorted(found) if _is_intact(found[name], ledger.ranges[name])]


def after_trim_of_folding(
    ledger: SourceLedger, facts: Circumstances, trim: Trim
) -> Asking[Aftermath]:
    """Judge by the parts that are left up to each range's offsets."""
    aftermath = Aftermath()
    if not trim.sent:
        return aftermath
    found = yield from _exported_parts(ledger, trim.ranges)
    ranges = [HotRange(name, offsets=ledger.ranges[name].offsets) for name in trim.ranges]
    cancelled: set[str] = set()
    if facts.cancels:
        cancelled = yield from ask(questions.UnexplainedLosses(ranges, trim.begun_at))
    for name in trim.ranges:
        record, left = ledger.ranges[name], found.get(name)
        if name in cancelled:
            # Even with no row left: the rows of a later move could stand where these did.
            why = "late rows may have cancelled exported ones while those were being deleted"
            aftermath.events.append(TrimLeftUnclear(name, why))
        elif not left:
            aftermath.events.append(RangeTrimmed(name, adds=True))
        elif _is_intact(left, record):
            continue
        elif not left.is_crossed:
            aftermath.unfinished.append(name)
        elif left.blocks != record.blocks:  # or else no part is gone, and the hot table serves it
            why = "a merge folded late rows into exported ones when others were deleted already"
            aftermath.events.append(TrimLeftUnclear(name, why))
    return aftermath


def _exported_parts(
    ledger: SourceLedger, names: Collection[str]
) -> Asking[dict[str, ExportedParts]]:
    records = {name: ledger.ranges[name] for name in names if name in ledger.ranges}
    ranges = [HotRange(name, offsets=r.offsets) for name, r in records.items() if r.offsets]
    return ask(questions.PartsUpToOffsets(ranges))


def _is_intact(parts: ExportedParts, record: RangeRecord) -> bool:
    return parts.stamp == record.stamp and not parts.is_crossed
