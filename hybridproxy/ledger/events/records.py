"""The changes to a range's record that several events share."""

from __future__ import annotations

from hybridproxy.ledger.ranges import HotRange
from hybridproxy.ledger.state import Offsets, RangeRecord, SourceLedger
from hybridproxy.model import Checksum

_MAX_FREED = 32  # a disk that goes back past an earlier trim goes back past these too


def hold_rows(record: RangeRecord, rows: Checksum, columns: str) -> None:
    """Make the record stand for these rows, and forget the parts in which it knew them."""
    if rows != record.held:
        record.discarded = False
    record.rows, record.checksum, record.columns = rows.rows, rows.checksum, columns
    record.mismatch, record.stamp, record.offsets = "", "", {}


def add_rows(record: RangeRecord, rows: Checksum, columns: str) -> None:
    """Negative rows are taken away."""
    is_comparable = record.columns == columns or not record.rows
    hold_rows(record, record.held + rows, columns if is_comparable else "")


def note_parts(record: RangeRecord, one: HotRange) -> None:
    """The record has just been found to hold exactly the rows that the range had."""
    record.stamp, record.blocks, record.offsets = one.stamp, dict(one.blocks), dict(one.offsets)


def narrow_already_cold(record: RangeRecord, cold_predicate: str) -> None:
    if record.already_cold:
        record.already_cold = f"({record.already_cold}) AND ({cold_predicate})"


def note_freed(ledger: SourceLedger, offsets: Offsets) -> None:
    older = {place: block for place, block in ledger.freed.items() if place not in offsets}
    ledger.freed = dict([*older.items(), *offsets.items()][-_MAX_FREED:])


def make_cold(ledger: SourceLedger, name: str, adds: bool) -> None:
    """`adds` says that the range's carried rows have yet to be merged into older ones."""
    if not (record := ledger.ranges.pop(name, None)):
        return
    note_freed(ledger, record.offsets)
    if adds and record.files:
        ledger.unmerged[name] = record.files
