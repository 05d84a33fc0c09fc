"""Bring the ledger's records up to the published predicate, whoever moved the watermark.

Each step rests on the one before, so its events are applied as they arise.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hybridproxy.ledger import events, questions
from hybridproxy.ledger.lake_events import TrimmingStarted
from hybridproxy.ledger.questions import Asking, ask
from hybridproxy.ledger.ranges import Circumstances, HotRange
from hybridproxy.ledger.state import Ledger, RangeRecord, SourceLedger, Trimmed
from hybridproxy.model import Checksum
from hybridproxy.sql.quote import negated


@dataclass(frozen=True)
class CatchUp:
    whole: Ledger
    ledger: SourceLedger
    facts: Circumstances
    # What this run has verified both sides to hold of the rows that the lake has gained.
    exported: Mapping[str, Checksum]
    retreats: Sequence[tuple[float, str]] = ()  # when the hot table took which rows back

    def run(self) -> Asking[None]:
        ledger, before, now = self.ledger, self.ledger.predicate, self.facts.cold_predicate
        if before == now:
            return
        if before:
            yield from self._hand_back(f"({before}) AND {negated(now)}")
        elif self.whole.version == 1 or ledger.trimmed:
            yield from self._find_copies()
        yield from self._hand_over(f"({now}) AND {negated(before)}" if before else now, before)
        if ledger.trimmed:
            self.whole.apply(TrimmingStarted())
        ledger.apply(events.CaughtUp(now))

    def _hand_back(self, lost: str) -> Asking[None]:
        """The hot table serves these rows again, so the lake's are copies if it has them all."""
        ledger = self.ledger
        if not (stored := (yield from ask(questions.LakeChecksums(where=lost)))):
            return
        mirror = yield from ask(questions.MirrorChecksums(ledger.ranges, where=lost))
        ranges = [HotRange(name) for name in stored]
        hot = yield from ask(questions.HotChecksums(ranges, where=lost))
        for name, rows in stored.items():
            if rows == hot.get(name) or (rows == mirror.get(name) and name in hot):
                ledger.apply(events.CopiesAdded(name, rows.rows))
            mirrored = mirror.get(name, Checksum())
            ledger.apply(events.RowsHandedBack(name, mirrored, rows.rows, self.facts))

    def _hand_over(self, gained: str, before: str) -> Asking[None]:
        ledger, exported = self.ledger, self.exported
        ranges = {each.id: each for each in (yield from ask(questions.HotRanges(where=gained)))}
        unknown = [
            ranges.get(name, HotRange(name))
            for name in sorted({*ranges, *ledger.copies} - {*exported})
        ]
        stored: dict[str, Checksum] = {}
        if unknown:
            stored = yield from ask(questions.LakeChecksums(unknown, where=gained))
        in_lake = [each for each in unknown if each.id in stored]
        hot = yield from ask(questions.HotChecksums(in_lake, where=gained))
        new = [HotRange(name) for name in sorted({*exported, *stored}) if name not in ledger.ranges]
        was_cold: dict[str, Checksum] = {}
        if new:
            counting = questions.LakeChecksums(new, hashed=False, where=before or "0")
            was_cold = yield from ask(counting)
        unshared = set(ledger.ranges)
        for name, rows in {**stored, **exported}.items():
            already_cold = before if name in was_cold else ""
            record = ledger.ranges.get(name) or RangeRecord(already_cold=already_cold)
            are_all_copies = rows.rows <= ledger.copies.get(name, 0)
            ledger.apply(events.CopiesRemoved(name, rows.rows))
            if trimmed := ledger.trimmed.get(name):
                record = yield from self._from_version_1(trimmed)
            if name not in exported and (trimmed or (not are_all_copies and rows != hot.get(name))):
                here = hot.get(name, Checksum())
                rows = yield from _shared(gained, ranges.get(name), record, here)
            if rows.rows:
                blocks = ranges[name].blocks if name in ranges else {}
                ledger.apply(events.RowsHandedOver(name, record, rows, self.facts.columns, blocks))
                unshared.discard(name)
        if unshared and len(self.whole.sources) > 1:
            others = [HotRange(name) for name in sorted(unshared)]
            for name in (yield from ask(questions.LakeChecksums(others, False, where=gained))):
                ledger.apply(events.RowsGainedFromOthers(name, gained))

    def _from_version_1(self, trimmed: Trimmed) -> Asking[RangeRecord]:
        """It knew carried files by their base names, and moves back from the definition alone."""
        paths = {p.rpartition("/")[2]: p for p in (yield from ask(questions.LakeFiles()))}
        if any(name not in paths for name in trimmed.later_files):
            return RangeRecord()  # another engine has compacted them
        back = [negated(predicate) for at, predicate in self.retreats if at >= trimmed.at]
        return RangeRecord(
            already_cold=" AND ".join([f"({trimmed.where})", *back]),
            files=[paths[name] for name in trimmed.later_files],
        )

    def _find_copies(self) -> Asking[None]:
        """Under version 1, our own files of a partition that was never trimmed held only copies."""
        ours = yield from ask(questions.OwnFileCounts(where=negated(self.facts.cold_predicate)))
        found = {name: rows.rows for name, rows in ours.items() if name not in self.ledger.trimmed}
        self.ledger.apply(events.CopiesRecounted(self.ledger.copies | found))


def _shared(
    gained: str, one: HotRange | None, record: RangeRecord, hot: Checksum
) -> Asking[Checksum]:
    """Of rows that no mover exported: those that both sides hold are the mirror. If each side has
    others at the same time of day, the lake's are recorded, which shows as a conflict."""
    if not one:
        return Checksum()
    found = yield from ask(questions.MirrorDifference(one, record, by_time=True, where=gained))
    changed = found.only_hot.rows and found.only_cold.rows > found.vanished
    return hot - found.only_hot + (found.only_cold if changed else Checksum())
