"""Exports, other changes to the lake's rows, and moves of the watermark."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hybridproxy.ledger.events.base import (
    ANY_STATE,
    AT_REST,
    IN_TRANSIT,
    RECORDED,
    Event,
    RangeEvent,
)
from hybridproxy.ledger.events.records import (
    add_rows,
    hold_rows,
    narrow_already_cold,
    note_parts,
)
from hybridproxy.ledger.ranges import Circumstances, Need
from hybridproxy.ledger.state import RangeRecord, SourceLedger
from hybridproxy.model import Checksum


@dataclass(frozen=True)
class CopiesAdded(RangeEvent):
    """The lake has more rows that the hot table serves. A replacement may leave it fewer."""

    rows: int

    allowed = ANY_STATE

    def _change(self, ledger: SourceLedger) -> None:
        ledger.copies[self.name] = ledger.copies.get(self.name, 0) + self.rows
        if ledger.copies[self.name] <= 0:
            del ledger.copies[self.name]


@dataclass(frozen=True)
class CopiesRemoved(RangeEvent):
    """They were deleted, or the lake serves them now."""

    rows: int

    allowed = ANY_STATE

    def _change(self, ledger: SourceLedger) -> None:
        if (left := ledger.copies.pop(self.name, 0) - self.rows) > 0:
            ledger.copies[self.name] = left


@dataclass(frozen=True)
class CopiesRecounted(Event):
    copies: Mapping[str, int]

    def _change(self, ledger: SourceLedger) -> None:
        ledger.copies = dict(self.copies)


@dataclass(frozen=True)
class RowsHandedOver(RangeEvent):
    """The watermark has passed rows that both sides hold."""

    record: RangeRecord  # the range's, or the one that it gets
    rows: Checksum
    columns: str
    blocks: Mapping[str, tuple[int, int]]

    allowed = ANY_STATE

    def _change(self, ledger: SourceLedger) -> None:
        record = self.record
        add_rows(record, self.rows, self.columns)
        record.lake_rows = 0
        # By these, late rows that merge are told from parts that are lost.
        record.blocks = {**self.blocks, **record.blocks}
        ledger.ranges[self.name] = record


@dataclass(frozen=True)
class RowsGainedFromOthers(RangeEvent):
    """The watermark has passed rows of the range that came from another hot table."""

    gained: str  # true of them

    allowed = ANY_STATE

    def _change(self, ledger: SourceLedger) -> None:
        record = ledger.ranges[self.name]
        record.already_cold = f"({record.already_cold or 0}) OR ({self.gained})"
        record.lake_rows = 0


@dataclass(frozen=True)
class RowsHandedBack(RangeEvent):
    """The watermark has gone back, and the hot table serves these rows again."""

    mirrored: Checksum
    lake_rows: int
    facts: Circumstances

    allowed = ANY_STATE

    def _change(self, ledger: SourceLedger) -> None:
        if record := ledger.ranges.get(self.name):
            add_rows(record, -self.mirrored, self.facts.columns)
            record.lake_rows = max(record.lake_rows - self.lake_rows, 0)
            narrow_already_cold(record, self.facts.cold_predicate)


@dataclass(frozen=True)
class CaughtUp(Event):
    """The records are those of this predicate."""

    predicate: str

    def _change(self, ledger: SourceLedger) -> None:
        ledger.predicate, ledger.trimmed = self.predicate, {}


@dataclass(frozen=True)
class LateRowsCarried(RangeEvent):
    need: Need
    added: Checksum  # as read back
    files: Sequence[str]
    facts: Circumstances

    allowed = AT_REST

    def _change(self, ledger: SourceLedger) -> None:
        need, facts = self.need, self.facts
        record = ledger.ranges.setdefault(self.name, need.record)
        if need.action == "replace":
            hold_rows(record, self.added, facts.columns)
            record.files, record.already_cold = [], need.record.already_cold
        elif need.action == "upsert" and need.expected:
            hold_rows(record, need.expected, facts.columns)
        else:
            add_rows(record, self.added, facts.columns)
        if record.already_cold and not facts.replaces:
            record.files += self.files
        record.lake_rows, record.blocks, record.why_unclear = 0, dict(need.range.blocks), ""
        ledger.vanished.pop(self.name, None)
        if facts.replaces:
            is_whole = bool(need.expected)
        else:  # where rows fold, a need always covers all that the lake lacks up to the offsets
            is_whole = facts.adds or record.rows == need.range.rows
        if need.range.offsets and is_whole:
            note_parts(record, need.range)


@dataclass(frozen=True)
class LateRowsMerged(RangeEvent):
    allowed = ANY_STATE

    def _change(self, ledger: SourceLedger) -> None:
        del ledger.unmerged[self.name]


@dataclass(frozen=True)
class MergesAbandoned(Event):
    """Another engine has rewritten these ranges' carried files, or they were damaged."""

    names: Collection[str]

    def _change(self, ledger: SourceLedger) -> None:
        ledger.unmerged = {n: files for n, files in ledger.unmerged.items() if n not in self.names}


@dataclass(frozen=True)
class MirrorRepaired(RangeEvent):
    """The rows of damaged files were exported again."""

    mirror: Checksum
    files: Sequence[str]
    facts: Circumstances

    allowed = RECORDED | IN_TRANSIT

    def _change(self, ledger: SourceLedger) -> None:
        record = ledger.ranges[self.name]
        hold_rows(record, self.mirror, self.facts.columns)
        record.lake_rows = 0
        if record.already_cold and not self.facts.replaces:
            record.files += self.files


@dataclass(frozen=True)
class ColdRowsDeleted(RangeEvent):
    mirrored: Checksum
    lake_rows: int
    columns: str

    allowed = ANY_STATE

    def _change(self, ledger: SourceLedger) -> None:
        ledger.vanished.pop(self.name, None)
        if record := ledger.ranges.get(self.name):
            add_rows(record, -self.mirrored, self.columns)
            record.lake_rows = max(record.lake_rows - self.lake_rows, 0)
