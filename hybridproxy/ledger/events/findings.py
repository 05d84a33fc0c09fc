"""What an assessment finds."""

from __future__ import annotations

from dataclasses import dataclass

from hybridproxy.ledger.events.base import (
    AT_REST,
    RECORDED,
    Event,
    RangeEvent,
)
from hybridproxy.ledger.events.records import (
    hold_rows,
    note_parts,
)
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.ledger.state import RangeRecord, RangeState, SourceLedger
from hybridproxy.model import Checksum

_MAX_VANISHED = 100


@dataclass(frozen=True)
class PartsConfirmed(RangeEvent):
    range: HotRange

    allowed = frozenset({RangeState.IN_HANDOVER})

    def _change(self, ledger: SourceLedger) -> None:
        note_parts(ledger.ranges[self.name], self.range)


@dataclass(frozen=True)
class RangeConfirmed(RangeEvent):
    """The lake needs none of its hot rows."""

    record: RangeRecord  # the range's, or the one that it gets
    range: HotRange
    hot: Checksum
    columns: str
    lake_rows: int

    allowed = AT_REST

    def _change(self, ledger: SourceLedger) -> None:
        self.record.lake_rows = self.lake_rows
        hold_rows(self.record, self.hot, self.columns)
        note_parts(self.record, self.range)
        ledger.ranges[self.name] = self.record


@dataclass(frozen=True)
class MirrorRehashed(RangeEvent):
    """The recorded rows were found intact, perhaps under other columns."""

    mirror: Checksum
    columns: str

    allowed = frozenset({RangeState.IN_HANDOVER})

    def _change(self, ledger: SourceLedger) -> None:
        hold_rows(ledger.ranges[self.name], self.mirror, self.columns)


@dataclass(frozen=True)
class NothingWasTrimmed(RangeEvent):
    """The lake has no row of the range, so all that it gets will be the mirror."""

    allowed = frozenset({RangeState.IN_HANDOVER})

    def _change(self, ledger: SourceLedger) -> None:
        ledger.ranges[self.name].already_cold = ""


@dataclass(frozen=True)
class ConflictSeen(RangeEvent):
    allowed = RECORDED

    def _change(self, ledger: SourceLedger) -> None:
        # So that the views, too, no longer go by the parts' names.
        ledger.ranges[self.name].stamp = ""


@dataclass(frozen=True)
class RangeVanished(RangeEvent):
    """Its rows have left the hot table other than by a trim."""

    adds: bool

    allowed = RECORDED

    def _change(self, ledger: SourceLedger) -> None:
        record = ledger.ranges.pop(self.name)
        if self.adds and record.files:
            ledger.unmerged[self.name] = record.files
        if record.rows:
            ledger.vanished = dict([*ledger.vanished.items(), (self.name, record)][-_MAX_VANISHED:])


@dataclass(frozen=True)
class RangeReappeared(RangeEvent):
    allowed = RECORDED | {RangeState.VANISHED}

    def _change(self, ledger: SourceLedger) -> None:
        del ledger.vanished[self.name]


@dataclass(frozen=True)
class RestoreRuledOut(Event):
    """Every range has been searched for restored rows."""

    attached_at: int | None

    def _change(self, ledger: SourceLedger) -> None:
        ledger.recreated = False
        if self.attached_at is not None:
            ledger.attachments_heard = self.attached_at
