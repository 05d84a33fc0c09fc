"""An operator's choices in a conflict."""

from __future__ import annotations

from dataclasses import dataclass

from hybridproxy.ledger.events.base import (
    AT_REST,
    RangeEvent,
)
from hybridproxy.ledger.events.records import (
    hold_rows,
    make_cold,
)
from hybridproxy.ledger.state import RangeRecord, SourceLedger
from hybridproxy.model import Checksum


@dataclass(frozen=True)
class RecordOpened(RangeEvent):
    record: RangeRecord

    allowed = AT_REST

    def _change(self, ledger: SourceLedger) -> None:
        ledger.ranges[self.name] = self.record


@dataclass(frozen=True)
class HotRowsAccepted(RangeEvent):
    """They count as handed over, whatever the lake holds, so the next trim frees them."""

    record: RangeRecord  # the range's, or the one that it gets
    hot: Checksum
    columns: str
    already_cold: str
    discarded: bool  # so that a trim expects no equal copy

    allowed = AT_REST

    def _change(self, ledger: SourceLedger) -> None:
        record = self.record
        hold_rows(record, self.hot, self.columns)
        record.already_cold, record.why_unclear, record.lake_rows = self.already_cold, "", 0
        record.blocks = {}
        record.discarded = self.discarded
        ledger.ranges[self.name] = record


@dataclass(frozen=True)
class EmptinessAccepted(RangeEvent):
    """Its hot rows are gone, and the lake's stay."""

    adds: bool

    allowed = AT_REST

    def _change(self, ledger: SourceLedger) -> None:
        make_cold(ledger, self.name, self.adds)
