"""Rows on their way back into the hot table."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from hybridproxy.ledger.events.base import (
    AT_REST,
    Event,
)
from hybridproxy.ledger.events.records import (
    add_rows,
    narrow_already_cold,
)
from hybridproxy.ledger.ranges import Circumstances
from hybridproxy.ledger.state import RangeRecord, Restore, SourceLedger
from hybridproxy.model import Checksum


@dataclass(frozen=True)
class StagingPlanned(Event):
    table: str

    def _change(self, ledger: SourceLedger) -> None:
        ledger.staging = self.table


@dataclass(frozen=True)
class RowsStaged(Event):
    """Verified rows wait in the staging table, and count as hot from now on."""

    table: str
    rows: Mapping[str, Checksum]
    cold_afterwards: str  # the predicate once the watermark has moved back; empty if all return
    facts: Circumstances

    allowed = AT_REST

    def concerns(self) -> Collection[str]:
        return self.rows

    def _change(self, ledger: SourceLedger) -> None:
        for name, rows in self.rows.items():
            new = RangeRecord(already_cold=self.facts.cold_predicate)
            record = ledger.ranges.setdefault(name, new)
            add_rows(record, rows, self.facts.columns)
            if self.cold_afterwards:
                narrow_already_cold(record, self.cold_afterwards)
            else:
                record.already_cold, record.files = "", []
            record.blocks = {}
        ledger.restore = Restore(staging=self.table, ranges=sorted(self.rows))


@dataclass(frozen=True)
class StagingDropped(Event):
    """Its rows are in the hot table, or never counted."""

    def _change(self, ledger: SourceLedger) -> None:
        ledger.restore, ledger.staging = None, ""
