"""The steps of a trim, and what it leaves."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hybridproxy.ledger.events.base import (
    IN_TRANSIT,
    RECORDED,
    Event,
    RangeEvent,
)
from hybridproxy.ledger.events.records import (
    hold_rows,
    make_cold,
    note_freed,
)
from hybridproxy.ledger.state import Offsets, RangeRecord, RangeState, SourceLedger, Trim
from hybridproxy.model import Checksum


@dataclass(frozen=True)
class MirrorFoundLacking(RangeEvent):
    cause: str

    allowed = RECORDED | IN_TRANSIT

    def _change(self, ledger: SourceLedger) -> None:
        ledger.ranges[self.name].mismatch = self.cause


@dataclass(frozen=True)
class TrimBegun(Event):
    trim: Trim

    allowed = RECORDED

    def concerns(self) -> Collection[str]:
        return self.trim.ranges

    def _change(self, ledger: SourceLedger) -> None:
        ledger.trim = self.trim


@dataclass(frozen=True)
class TrimSessionOpened(Event):
    session: str

    def _change(self, ledger: SourceLedger) -> None:
        assert ledger.trim
        ledger.trim.sessions.append(self.session)


@dataclass(frozen=True)
class TrimSent(Event):
    """Its mutation is about to be sent for these ranges. The others leave the trim."""

    names: Sequence[str]

    allowed = frozenset({RangeState.BEING_TRIMMED})

    def concerns(self) -> Collection[str]:
        return self.names

    def _change(self, ledger: SourceLedger) -> None:
        assert ledger.trim
        ledger.trim.ranges, ledger.trim.sent = list(self.names), True


@dataclass(frozen=True)
class PartsRenamed(RangeEvent):
    """The mutation of a trim has given its number to parts in which it changed no row."""

    mutations: Mapping[str, int]  # by the keys of the record's `blocks`

    allowed = RECORDED | IN_TRANSIT

    def _change(self, ledger: SourceLedger) -> None:
        record = ledger.ranges[self.name]
        record.blocks = {
            place: (first, self.mutations.get(place, mutation))
            for place, (first, mutation) in record.blocks.items()
        }


@dataclass(frozen=True)
class TrimMadeFinal(Event):
    """These parts are detached on every server, and will be dropped."""

    parts: Sequence[str]
    offsets: Mapping[str, Offsets]  # of the parts, for each range that is freed
    adds: bool

    allowed = frozenset({RangeState.BEING_TRIMMED})

    def concerns(self) -> Collection[str]:
        return self.offsets

    def _change(self, ledger: SourceLedger) -> None:
        assert ledger.trim
        ledger.trim.parts, ledger.trim.final = list(self.parts), True
        for name, offsets in self.offsets.items():
            ledger.trim.freed[name] = ledger.ranges[name]
            note_freed(ledger, offsets)
            make_cold(ledger, name, self.adds)


@dataclass(frozen=True)
class TrimRevoked(Event):
    """The lake's copy does not read back, so the ranges of a final trim get their records again."""

    def _change(self, ledger: SourceLedger) -> None:
        assert ledger.trim
        why = "its trim was undone, as the lake's copy could not be read"
        for name in ledger.freed_records():
            ledger.ranges[name] = ledger.trim.freed.get(name) or RangeRecord(why_unclear=why)
            ledger.ranges[name].stamp = ""
            ledger.unmerged.pop(name, None)
        ledger.trim.final, ledger.trim.freed = False, {}


@dataclass(frozen=True)
class RangeTrimmed(RangeEvent):
    """A mutation has deleted all its recorded rows."""

    adds: bool = False

    allowed = frozenset({RangeState.BEING_TRIMMED})

    def _change(self, ledger: SourceLedger) -> None:
        make_cold(ledger, self.name, self.adds)


@dataclass(frozen=True)
class TrimLeftRows(RangeEvent):
    """A mutation has deleted some of its recorded rows, and not these."""

    rows: Checksum
    columns: str
    offsets: Offsets
    occupied: Collection[str]  # the places that still have cold rows

    allowed = frozenset({RangeState.BEING_TRIMMED})

    def _change(self, ledger: SourceLedger) -> None:
        record = ledger.ranges[self.name]
        # The next trim will know nothing of the others.
        emptied = {at: block for at, block in record.offsets.items() if at not in self.occupied}
        note_freed(ledger, emptied)
        hold_rows(record, self.rows, self.columns)
        record.offsets = dict(self.offsets)


@dataclass(frozen=True)
class TrimLeftUnclear(RangeEvent):
    why: str

    allowed = frozenset({RangeState.BEING_TRIMMED})

    def _change(self, ledger: SourceLedger) -> None:
        ledger.ranges[self.name].why_unclear = self.why


@dataclass(frozen=True)
class TrimEnded(Event):
    def _change(self, ledger: SourceLedger) -> None:
        ledger.trim = None
