"""Bring the ledger's records up to the published predicate, whoever moved the watermark.

It changes the ledger in memory only, so `status` and a dry run can call it too.
"""

from __future__ import annotations

from collections.abc import Mapping

from hybridproxy.iceberg.ledger import RangeRecord, Trimmed
from hybridproxy.iceberg.table import FILE_PREFIX
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.model import Checksum
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.comparison import Comparison, HotRange
from hybridproxy.sql.quote import identifier, literal, negated
from hybridproxy.tables.handover import mirrored
from hybridproxy.tables.validate.coverage import key_columns


async def catch_up(pair: TierPair, exported: Mapping[str, Checksum] = {}) -> None:
    """`exported` is what this run has verified both sides to hold of the rows that were gained."""
    ledger, now = pair.ledger, pair.cold_predicate
    if not pair.lake or (before := ledger.predicate) == now:
        return
    if before:
        await _lose(pair, await pair.comparison(f"({before}) AND {negated(now)}"))
    elif pair.lake.ledger.version == 1 or ledger.trimmed:
        await _find_copies(pair)
    gained = f"({now}) AND {negated(before)}" if before else now
    await _gain(pair, await pair.comparison(gained), before, exported)
    pair.lake.ledger.has_trimmed |= bool(ledger.trimmed)
    ledger.predicate, ledger.trimmed = now, {}


def served_key(pair: TierPair) -> str:
    """Tells apart the values that the watermarks are compared with."""
    columns = key_columns(pair.definition, [pair.cold_predicate])
    return f"tuple({''.join(f'{identifier(column.name)}, ' for column in columns)}0)"


async def _lose(pair: TierPair, lost: Comparison) -> None:
    """The hot table serves these rows again, so the lake's are copies if it has them all."""
    ledger, source = pair.ledger, pair.source
    if not (stored := await lost.cold_checksums()):
        return
    mirror = await lost.cold_checksums(mirrored(ledger.ranges, source.range_id))
    hot = await lost.hot_checksums([HotRange(name) for name in stored])
    for name, rows in stored.items():
        if rows == hot.get(name) or (rows == mirror.get(name) and name in hot):
            ledger.copies[name] = ledger.copies.get(name, 0) + rows.rows
        if record := ledger.ranges.get(name):
            record.add(-mirror.get(name, Checksum()), source.hashed_columns)
            record.stored = max(record.stored - rows.rows, 0)
            record.since = record.since and f"({record.since}) AND ({pair.cold_predicate})"


async def _gain(
    pair: TierPair, gained: Comparison, before: str, exported: Mapping[str, Checksum]
) -> None:
    ledger, types = pair.ledger, pair.source.hashed_columns
    ranges = {each.id: each for each in await gained.ranges()}
    unknown = [ranges.get(name, HotRange(name)) for name in {*ranges, *ledger.copies} - {*exported}]
    stored = await gained.cold_checksums(gained.holds(unknown)) if unknown else {}
    hot = await gained.hot_checksums([each for each in unknown if each.id in stored])
    new = [HotRange(name) for name in {*exported, *stored} if name not in ledger.ranges]
    earlier = await pair.comparison(before or "0")
    was_cold = await earlier.cold_checksums(earlier.holds(new), checksum=False) if new else {}
    for name, rows in {**stored, **exported}.items():
        record = ledger.ranges.get(name) or RangeRecord(since=before if name in was_cold else "")
        copies = ledger.copies.pop(name, 0) - rows.rows
        ledger.copies |= {name: copies} if copies > 0 else {}
        if trimmed := ledger.trimmed.get(name):
            record = await _from_version_1(pair, trimmed)
        if name not in exported and (trimmed or (copies < 0 and rows != hot.get(name))):
            rows = await _shared(pair, gained, ranges.get(name), record, hot.get(name, Checksum()))
        if rows.rows:
            record.add(rows, types)
            record.stored = 0
            if name in ranges:  # by these, late rows that merge are told from parts that are lost
                record.blocks = {**ranges[name].blocks, **record.blocks}
            ledger.ranges[name] = record


async def _shared(
    pair: TierPair, gained: Comparison, one: HotRange | None, record: RangeRecord, hot: Checksum
) -> Checksum:
    """Of rows that no mover exported: those that both sides hold are the mirror. If each side has
    others at the same time of day, the lake's are recorded, which shows as a conflict."""
    if not one:
        return Checksum()
    mirror = gained.mirror(one, record)
    found = await gained.difference(one, mirror, served_key(pair))
    changed = found.only_hot.rows and found.only_cold.rows > found.vanished
    return hot - found.only_hot + (found.only_cold if changed else Checksum())


async def _from_version_1(pair: TierPair, trimmed: Trimmed) -> RangeRecord:
    """It knew carried files by their base names, and moves back from the definition alone."""
    assert pair.lake
    paths = {p.rpartition("/")[2]: p for p in (await in_thread(pair.lake.contents)).data}
    if any(name not in paths for name in trimmed.but):
        return RangeRecord()  # another engine has compacted them
    back = [
        negated(predicate)
        for at, segment, predicate in pair.definition.retreats
        if segment == pair.hot.name and at >= trimmed.at
    ]
    since = " AND ".join([f"({trimmed.where})", *back])
    return RangeRecord(since=since, files=[paths[name] for name in trimmed.but])


async def _find_copies(pair: TierPair) -> None:
    """Under version 1, our own files of a partition that was never trimmed held only copies."""
    unserved = await pair.comparison(negated(pair.cold_predicate))
    ours = f"position(_path, {literal('/' + FILE_PREFIX)}) > 0"
    for name, rows in (await unserved.cold_checksums(ours, checksum=False)).items():
        if name not in pair.ledger.trimmed:
            pair.ledger.copies[name] = rows.rows
