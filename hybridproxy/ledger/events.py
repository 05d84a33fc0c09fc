"""The events that change a hot table's part of the ledger. ALLOWED, at the end, says when.

They change records in place, so a `Need` or a `Trim` that holds one sees what has happened since.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hybridproxy.errors import HybridError
from hybridproxy.ledger.ranges import Circumstances, HotRange, Need
from hybridproxy.ledger.state import Offsets, RangeRecord, RangeState, Restore, SourceLedger, Trim
from hybridproxy.model import Checksum

_MAX_VANISHED = 100
_MAX_FREED = 32  # a disk that goes back past an earlier trim goes back past these too
_MAX_UUIDS = 64


class ImpossibleEventError(HybridError):
    """An event came for a range in a state that does not allow it."""


class Event(ABC):
    def concerns(self) -> Collection[str]:
        """The ranges whose states must allow it."""
        return ()

    def happen(self, ledger: SourceLedger) -> None:
        for name in self.concerns():
            if (state := ledger.state_of(name)) not in ALLOWED[type(self)]:
                raise ImpossibleEventError(
                    f"Partition {name} is {state.value}, so the ledger cannot record "
                    f"{type(self).__name__}. This is a fault in hybridproxy. Please report it."
                )
        self._change(ledger)

    @abstractmethod
    def _change(self, ledger: SourceLedger) -> None: ...


@dataclass(frozen=True)
class RangeEvent(Event):
    name: str

    def concerns(self) -> Collection[str]:
        return [self.name]


def _hold(record: RangeRecord, rows: Checksum, columns: str) -> None:
    """Make the record stand for these rows, and forget the parts in which it knew them."""
    if rows != record.held:
        record.discarded = False
    record.rows, record.checksum, record.columns = rows.rows, rows.checksum, columns
    record.mismatch, record.stamp, record.offsets = "", "", {}


def _add(record: RangeRecord, rows: Checksum, columns: str) -> None:
    """Negative rows are taken away."""
    is_comparable = record.columns == columns or not record.rows
    _hold(record, record.held + rows, columns if is_comparable else "")


def _note_parts(record: RangeRecord, one: HotRange) -> None:
    """The record has just been found to hold exactly the rows that the range had."""
    record.stamp, record.blocks, record.offsets = one.stamp, dict(one.blocks), dict(one.offsets)


def _narrow_already_cold(record: RangeRecord, cold_predicate: str) -> None:
    if record.already_cold:
        record.already_cold = f"({record.already_cold}) AND ({cold_predicate})"


def _note_freed(ledger: SourceLedger, offsets: Offsets) -> None:
    older = {place: block for place, block in ledger.freed.items() if place not in offsets}
    ledger.freed = dict([*older.items(), *offsets.items()][-_MAX_FREED:])


def _make_cold(ledger: SourceLedger, name: str, adds: bool) -> None:
    """`adds` says that the range's carried rows have yet to be merged into older ones."""
    if not (record := ledger.ranges.pop(name, None)):
        return
    _note_freed(ledger, record.offsets)
    if adds and record.files:
        ledger.unmerged[name] = record.files


# The hot table


@dataclass(frozen=True)
class PartitionKeyRespelled(Event):
    partition_key: str
    by_partition: bool

    def _change(self, ledger: SourceLedger) -> None:
        ledger.partition_key, ledger.by_partition = self.partition_key, self.by_partition


@dataclass(frozen=True)
class TablesSeen(Event):
    uuids: Collection[str]

    def _change(self, ledger: SourceLedger) -> None:
        # Each replica has a table of its own, so only the loss of all that were known tells.
        if ledger.uuids and not set(ledger.uuids) & set(self.uuids):
            ledger.recreated, ledger.uuids = True, []
            for record in ledger.ranges.values():
                record.stamp, record.blocks, record.offsets = "", {}, {}
        ledger.uuids = sorted({*ledger.uuids, *self.uuids})[-_MAX_UUIDS:]


@dataclass(frozen=True)
class PartLifetimesNoted(Event):
    """By server, what an erasure must put back. Empty once it has."""

    seconds: Mapping[str, int | None]

    def _change(self, ledger: SourceLedger) -> None:
        ledger.old_parts_lifetime = dict(self.seconds)


# Exports, and moves of the watermark


@dataclass(frozen=True)
class CopiesAdded(RangeEvent):
    """The lake has more rows that the hot table serves. A replacement may leave it fewer."""

    rows: int

    def _change(self, ledger: SourceLedger) -> None:
        ledger.copies[self.name] = ledger.copies.get(self.name, 0) + self.rows
        if ledger.copies[self.name] <= 0:
            del ledger.copies[self.name]


@dataclass(frozen=True)
class CopiesRemoved(RangeEvent):
    """They were deleted, or the lake serves them now."""

    rows: int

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

    def _change(self, ledger: SourceLedger) -> None:
        record = self.record
        _add(record, self.rows, self.columns)
        record.lake_rows = 0
        # By these, late rows that merge are told from parts that are lost.
        record.blocks = {**self.blocks, **record.blocks}
        ledger.ranges[self.name] = record


@dataclass(frozen=True)
class RowsHandedBack(RangeEvent):
    """The watermark has gone back, and the hot table serves these rows again."""

    mirrored: Checksum
    lake_rows: int
    facts: Circumstances

    def _change(self, ledger: SourceLedger) -> None:
        if record := ledger.ranges.get(self.name):
            _add(record, -self.mirrored, self.facts.columns)
            record.lake_rows = max(record.lake_rows - self.lake_rows, 0)
            _narrow_already_cold(record, self.facts.cold_predicate)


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

    def _change(self, ledger: SourceLedger) -> None:
        need, facts = self.need, self.facts
        record = ledger.ranges.setdefault(self.name, need.record)
        if need.action == "replace":
            _hold(record, self.added, facts.columns)
            record.files, record.already_cold = [], need.record.already_cold
        elif need.action == "upsert" and need.expected:
            _hold(record, need.expected, facts.columns)
        else:
            _add(record, self.added, facts.columns)
        if record.already_cold and not facts.replaces:
            record.files += self.files
        record.lake_rows, record.blocks, record.why_unclear = 0, dict(need.range.blocks), ""
        ledger.vanished.pop(self.name, None)
        is_whole = bool(need.expected) if facts.replaces else record.rows == need.range.rows
        if need.range.offsets and is_whole:
            _note_parts(record, need.range)


@dataclass(frozen=True)
class LateRowsMerged(RangeEvent):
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

    def _change(self, ledger: SourceLedger) -> None:
        record = ledger.ranges[self.name]
        _hold(record, self.mirror, self.facts.columns)
        record.lake_rows = 0
        if record.already_cold and not self.facts.replaces:
            record.files += self.files


@dataclass(frozen=True)
class ColdRowsDeleted(RangeEvent):
    mirrored: Checksum
    lake_rows: int
    columns: str

    def _change(self, ledger: SourceLedger) -> None:
        ledger.vanished.pop(self.name, None)
        if record := ledger.ranges.get(self.name):
            _add(record, -self.mirrored, self.columns)
            record.lake_rows = max(record.lake_rows - self.lake_rows, 0)


# What an assessment finds


@dataclass(frozen=True)
class PartsConfirmed(RangeEvent):
    range: HotRange

    def _change(self, ledger: SourceLedger) -> None:
        _note_parts(ledger.ranges[self.name], self.range)


@dataclass(frozen=True)
class RangeConfirmed(RangeEvent):
    """The lake needs none of its hot rows."""

    record: RangeRecord  # the range's, or the one that it gets
    range: HotRange
    hot: Checksum
    columns: str
    lake_rows: int

    def _change(self, ledger: SourceLedger) -> None:
        self.record.lake_rows = self.lake_rows
        _hold(self.record, self.hot, self.columns)
        _note_parts(self.record, self.range)
        ledger.ranges[self.name] = self.record


@dataclass(frozen=True)
class MirrorRehashed(RangeEvent):
    """The recorded rows were found intact, perhaps under other columns."""

    mirror: Checksum
    columns: str

    def _change(self, ledger: SourceLedger) -> None:
        _hold(ledger.ranges[self.name], self.mirror, self.columns)


@dataclass(frozen=True)
class NothingWasTrimmed(RangeEvent):
    """The lake has no row of the range, so all that it gets will be the mirror."""

    def _change(self, ledger: SourceLedger) -> None:
        ledger.ranges[self.name].already_cold = ""


@dataclass(frozen=True)
class ConflictSeen(RangeEvent):
    def _change(self, ledger: SourceLedger) -> None:
        # So that the views, too, no longer go by the parts' names.
        ledger.ranges[self.name].stamp = ""


@dataclass(frozen=True)
class RangeVanished(RangeEvent):
    """Its rows have left the hot table other than by a trim."""

    adds: bool

    def _change(self, ledger: SourceLedger) -> None:
        record = ledger.ranges.pop(self.name)
        if self.adds and record.files:
            ledger.unmerged[self.name] = record.files
        if record.rows:
            ledger.vanished = dict([*ledger.vanished.items(), (self.name, record)][-_MAX_VANISHED:])


@dataclass(frozen=True)
class RangeReappeared(RangeEvent):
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


# Trims


@dataclass(frozen=True)
class MirrorFoundLacking(RangeEvent):
    cause: str

    def _change(self, ledger: SourceLedger) -> None:
        ledger.ranges[self.name].mismatch = self.cause


@dataclass(frozen=True)
class TrimBegun(Event):
    trim: Trim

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
class TrimMadeFinal(Event):
    """These parts are detached on every server, and will be dropped."""

    parts: Sequence[str]
    offsets: Mapping[str, Offsets]  # of the parts, for each range that is freed
    adds: bool

    def concerns(self) -> Collection[str]:
        return self.offsets

    def _change(self, ledger: SourceLedger) -> None:
        assert ledger.trim
        ledger.trim.parts, ledger.trim.final = list(self.parts), True
        for name, offsets in self.offsets.items():
            ledger.trim.freed[name] = ledger.ranges[name]
            _note_freed(ledger, offsets)
            _make_cold(ledger, name, self.adds)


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

    def _change(self, ledger: SourceLedger) -> None:
        _make_cold(ledger, self.name, self.adds)


@dataclass(frozen=True)
class TrimLeftRows(RangeEvent):
    """A mutation has deleted some of its recorded rows, and not these."""

    rows: Checksum
    columns: str
    offsets: Offsets
    occupied: Collection[str]  # the places that still have cold rows

    def _change(self, ledger: SourceLedger) -> None:
        record = ledger.ranges[self.name]
        # The next trim will know nothing of the others.
        emptied = {at: block for at, block in record.offsets.items() if at not in self.occupied}
        _note_freed(ledger, emptied)
        _hold(record, self.rows, self.columns)
        record.offsets = dict(self.offsets)


@dataclass(frozen=True)
class TrimLeftUnclear(RangeEvent):
    why: str

    def _change(self, ledger: SourceLedger) -> None:
        ledger.ranges[self.name].why_unclear = self.why


@dataclass(frozen=True)
class TrimEnded(Event):
    def _change(self, ledger: SourceLedger) -> None:
        ledger.trim = None


# The way back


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
    cold_afterwards: str  # the predicate once the watermark has moved back
    facts: Circumstances

    def concerns(self) -> Collection[str]:
        return self.rows

    def _change(self, ledger: SourceLedger) -> None:
        for name, rows in self.rows.items():
            new = RangeRecord(already_cold=self.facts.cold_predicate)
            record = ledger.ranges.setdefault(name, new)
            _add(record, rows, self.facts.columns)
            _narrow_already_cold(record, self.cold_afterwards)
            record.blocks = {}
        ledger.restore = Restore(staging=self.table, ranges=sorted(self.rows))


@dataclass(frozen=True)
class StagingDropped(Event):
    """Its rows are in the hot table, or never counted."""

    def _change(self, ledger: SourceLedger) -> None:
        ledger.restore, ledger.staging = None, ""


# An operator's choices


@dataclass(frozen=True)
class RecordOpened(RangeEvent):
    record: RangeRecord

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

    def _change(self, ledger: SourceLedger) -> None:
        record = self.record
        _hold(record, self.hot, self.columns)
        record.already_cold, record.why_unclear, record.lake_rows = self.already_cold, "", 0
        record.blocks = {}
        record.discarded = self.discarded
        ledger.ranges[self.name] = record


@dataclass(frozen=True)
class EmptinessAccepted(RangeEvent):
    """Its hot rows are gone, and the lake's stay."""

    adds: bool

    def _change(self, ledger: SourceLedger) -> None:
        _make_cold(ledger, self.name, self.adds)


_ANY = frozenset(RangeState)
_RECORDED = frozenset({RangeState.IN_HANDOVER, RangeState.DISPUTED})
_IN_TRANSIT = frozenset({RangeState.BEING_TRIMMED, RangeState.RETURNING})
_AT_REST = _ANY - _IN_TRANSIT

# The states in which each event may find a range. `status` and dry runs finish no trim and no move
# back, so what they apply in memory may find a range in transit.
ALLOWED: Mapping[type[Event], Collection[RangeState]] = {
    CopiesAdded: _ANY,
    CopiesRemoved: _ANY,
    RowsHandedOver: _ANY,
    RowsHandedBack: _ANY,
    LateRowsCarried: _AT_REST,
    LateRowsMerged: _ANY,
    MirrorRepaired: _RECORDED | _IN_TRANSIT,
    ColdRowsDeleted: _ANY,
    PartsConfirmed: {RangeState.IN_HANDOVER},
    RangeConfirmed: _AT_REST,
    MirrorRehashed: {RangeState.IN_HANDOVER},
    NothingWasTrimmed: {RangeState.IN_HANDOVER},
    ConflictSeen: _RECORDED,
    RangeVanished: _RECORDED,
    RangeReappeared: _RECORDED | {RangeState.VANISHED},
    MirrorFoundLacking: _RECORDED | _IN_TRANSIT,
    TrimBegun: _RECORDED,
    TrimMadeFinal: {RangeState.BEING_TRIMMED},
    RangeTrimmed: {RangeState.BEING_TRIMMED},
    TrimLeftRows: {RangeState.BEING_TRIMMED},
    TrimLeftUnclear: {RangeState.BEING_TRIMMED},
    RowsStaged: _AT_REST,
    RecordOpened: _AT_REST,
    HotRowsAccepted: _AT_REST,
    EmptinessAccepted: _AT_REST,
}
