"""Set the hot rows below the watermark against the ledger's records.

Hot rows are late only if taking them away leaves exactly what was recorded. Anything else is a
conflict. They are those past the record's offsets, and else those that the lake lacks.
A range that is found settled has its record renewed, in memory.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from hybridproxy.iceberg.ledger import RangeRecord
from hybridproxy.model import Checksum
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.comparison import KEYS_AT_ONCE, Comparison, HotRange, note_parts
from hybridproxy.sql.quote import among
from hybridproxy.tables.offsets import Offsets, up_to
from hybridproxy.tables.witness.attachments import may_be_restored

ConflictKind = Literal["changed", "restored", "emptied", "interrupted"]


@dataclass(frozen=True)
class Need:
    """What Iceberg needs of one range.

    copy     It has none of the hot rows.
    top up   It lacks some, all of which satisfy `where`.
    replace  The hot rows take the place of their mirror.
    upsert   The hot rows that satisfy `where` take the place of the cold rows that do.
    """

    action: Literal["copy", "top up", "replace", "upsert"]
    range: HotRange
    rows: int  # that are new to Iceberg
    record: RangeRecord = field(default_factory=RangeRecord)  # tells the mirror
    where: str = "1"
    expected: Checksum | None = None  # of a top-up's rows, or of all the hot ones after an upsert
    after: Offsets = field(default_factory=dict)  # a top-up's rows are exactly those past these


@dataclass(frozen=True)
class RangeConflict:
    kind: ConflictKind
    range: HotRange
    cause: str


@dataclass
class Findings:
    needs: list[Need] = field(default_factory=list)
    conflicts: list[RangeConflict] = field(default_factory=list)
    settled: list[HotRange] = field(default_factory=list)
    has_twins: bool = False  # some late rows equal trimmed ones, and no witness tells of a restore


async def assess(
    pair: TierPair, only: Collection[str] | None = None, *, verified: Collection[str] = ()
) -> Findings:
    """With `only`, those ranges are read in full. Otherwise all are looked at, and one whose parts
    are as recorded is not read. Nor is one in `verified` that has gained no row since."""
    comparison, ledger, source = await pair.comparison(), pair.ledger, pair.source
    every, found, doubtful = await comparison.ranges(), Findings(), []
    for one in every:
        record = ledger.ranges.get(one.id)
        if one.id in ledger.unsettled or (only is not None and one.id not in only):
            continue
        if record and record.mismatch:
            found.conflicts.append(RangeConflict("changed", one, record.mismatch))
            continue
        is_trusted = only is None and not source.has_patches
        is_fresh = one.id in verified and not source.merging.mode
        if record and is_trusted and _is_as_recorded(one, record, is_fresh):
            note_parts(record, one)
            found.settled.append(one)
        else:
            doubtful.append(one)
    hot = await comparison.hot_checksums(doubtful)
    for one in doubtful:
        assessor = _RangeAssessor(pair, comparison, one, hot.get(one.id, Checksum()))
        finding = await assessor.assess()
        found.has_twins |= assessor.has_twins
        if isinstance(finding, RangeConflict):
            found.conflicts.append(finding)
            if record := ledger.ranges.get(one.id):
                record.stamp = ""  # so that the views, too, no longer go by the parts' names
        elif finding:
            found.needs.append(finding)
        else:
            found.settled.append(one)
    if only is None:
        found.conflicts += _vanished(pair, {one.id for one in every})
        if not found.conflicts:  # every range has been searched for restored rows
            ledger.recreated = False
            if witnessed := pair.definition.witnessed:
                ledger.attachments_heard = witnessed.attached_at
    return found


def _is_as_recorded(one: HotRange, record: RangeRecord, is_fresh: bool) -> bool:
    if record.doubt:
        return False
    return record.stamp == one.stamp or (is_fresh and record.rows == one.rows)


def _vanished(pair: TierPair, present: Collection[str]) -> Sequence[RangeConflict]:
    """A TTL or a DROP PARTITION that takes a whole range is a trim, unless merges can do that."""
    ledger, merging, conflicts = pair.ledger, pair.source.merging, []
    for name, record in list(ledger.ranges.items()):
        if name in present or name in ledger.unsettled:
            continue
        if merging.cancels and record.rows:
            cause = (
                "its hot rows are all gone. Either they were dropped, or later rows cancelled them"
            )
            conflicts.append(RangeConflict("emptied", HotRange(name), cause))
        else:
            ledger.note_trim(name, vanished=True, merges=merging.adds)
    return conflicts


class _RangeAssessor:
    def __init__(
        self, pair: TierPair, comparison: Comparison, one: HotRange, hot: Checksum
    ) -> None:
        self._pair, self._comparison, self._one, self._hot = pair, comparison, one, hot
        self._ledger, self._merging = pair.ledger, pair.source.merging
        self._record = self._ledger.ranges.get(one.id) or RangeRecord(since=pair.cold_predicate)
        is_witnessed = pair.hot.name == pair.definition.segments[0].name
        self._may_be_restored = not is_witnessed or may_be_restored(pair.definition, pair.ledger)
        self.has_twins = False

    async def assess(self) -> Need | RangeConflict | None:
        one, hot, record = self._one, self._hot, self._record
        if not self._comparison.iceberg:
            return Need("copy", one, hot.rows)
        back = self._ledger.vanished.get(one.id)
        returned = back and back.held == hot and self._may_be_restored and not record.rows
        if back and returned and not (self._merging.adds and back.files):
            self._record = record = self._ledger.vanished.pop(one.id)
        if record.doubt:
            return RangeConflict("interrupted", one, record.doubt)
        if record.held == hot:
            finding = None
        elif self._merging.replaces:
            finding = await self._late_versions()
        elif not record.rows:
            finding = Need("copy", one, hot.rows, record)
        elif self._merging.adds:
            finding = await self._late_addends()
        else:
            finding = await self._rows_past_offsets() or await self._late_rows()
        if isinstance(finding, Need) and record.since:
            return await self._restored() or finding
        if finding is None:
            await self._settle()
        return finding

    async def _settle(self) -> None:
        record, one = self._record, self._one
        if self._merging.replaces and (record.held != self._hot or not record.stored):
            record.stored = await self._cold_rows()
        record.hold(self._hot, self._pair.source.hashed_columns)
        note_parts(record, one)
        self._ledger.ranges[one.id] = record

    async def _cold_rows(self) -> int:
        return (await self._comparison.total(self._comparison.cold([self._one]), False)).rows

    def _changed(self, cause: str) -> RangeConflict:
        if self._pair.lake and self._pair.lake.ledger.deleting:
            cause += ". A delete was cut short, and running it again may settle this"
        return RangeConflict("changed", self._one, cause)

    async def _restored(self) -> RangeConflict | None:
        repeated = await self._comparison.shared_rows(self._one) - self._record.rows
        if repeated <= 0:
            if not self._record.rows and not await self._cold_rows():
                self._record.since = ""  # nothing of it was ever trimmed
            return None
        if self._may_be_restored or await self._has_freed_rows():
            cause = (
                f"{repeated:,} of its hot rows equal rows that were trimmed. Either a restore has "
                "brought them back, or they were inserted a second time"
            )
            return RangeConflict("restored", self._one, cause)
        self.has_twins = True
        return None

    async def _has_freed_rows(self) -> bool:
        """Whether it holds rows with the numbers of trimmed ones, as when a disk has gone back."""
        source, comparison = self._pair.source, self._comparison
        within = comparison.holds([self._one], source.hot_range_id)
        freed = up_to(self._ledger.freed, source.shard)
        rows = f"FROM {source.table.sql} WHERE {within} AND ({self._record.since}) AND {freed}"
        return bool((await comparison.total(rows, checksum=False)).rows)

    async def _rows_past_offsets(self) -> Need | None:
        """None unless the checksum bears the offsets out, as it does not after a re-attachment."""
        one, record, comparison = self._one, self._record, self._comparison
        if not one.through or not record.through:
            return None
        earlier = comparison.hot([replace(one, through=record.through)])
        late = self._hot - record.held
        if late.rows <= 0 or await comparison.total(earlier) != record.held:
            return None
        return Need("top up", one, late.rows, record, expected=late, after=dict(record.through))

    async def _late_rows(self) -> Need | RangeConflict | None:
        one, record, types = self._one, self._record, self._pair.source.hashed_columns
        # Another engine's compaction loses the carried files, but not their rows.
        for candidate in [record, RangeRecord()] if record.since else [record]:
            found = await self._comparison.difference(one, self._comparison.mirror(one, candidate))
            rest = self._hot - found.only_hot
            if candidate is record and not found.only_cold.rows and rest != record.held:
                # Without offsets, rows may have come since the hot ones were counted.
                rest = await self._comparison.total(self._comparison.mirror(one, record))
            intact = candidate is record and rest.rows == record.rows and not found.only_cold.rows
            if rest == record.held or (intact and record.columns != types):
                record.hold(rest, types)
                late = found.only_hot
                return (
                    Need("top up", one, late.rows, candidate, found.where, late)
                    if late.rows
                    else None
                )
        return self._changed("exported rows were changed or deleted, on one side only")

    async def _late_versions(self) -> Need | RangeConflict | None:
        one, record, comparison = self._one, self._record, self._comparison
        if record.rows:
            live = f"NOT ({self._merging.hidden or 0})"  # a merge may clean the others away
            whole = replace(one, through={})  # a key is not gone if a newer version has come
            found = await comparison.difference(
                whole, f"{comparison.mirror(one, record)} AND {live}"
            )
            if record.stored and record.stored != await self._cold_rows():
                return self._changed("both sides have changed since its rows were exported")
            if found.vanished:
                return self._changed(
                    f"{found.vanished:,} exported keys are gone from the hot table"
                )
        if not (keys := await comparison.winning_keys(one)):
            return None
        expected = self._hot if len(keys) < KEYS_AT_ONCE else None
        return Need("upsert", one, len(keys), record, among(self._merging.key, keys), expected)

    async def _late_addends(self) -> Need | RangeConflict | None:
        """A late row has been merged into the hot row of its key, which so replaces the copy."""
        one, record, comparison = self._one, self._record, self._comparison
        mirror = comparison.mirror(one, record)
        if record.discarded:
            return self._changed("it has gained rows since the lake's were chosen over its own")
        mirrored_rows = await comparison.total(mirror)
        if mirrored_rows.rows != record.rows:
            return self._changed("both sides have changed since its rows were exported")
        found = await comparison.difference(one, mirror)
        if not found.only_cold.rows:
            record.hold(mirrored_rows, self._pair.source.hashed_columns)
            late = found.only_hot
            return Need("top up", one, late.rows, record, found.where, late) if late.rows else None
        pairs = [(then, one.blocks.get(place)) for place, then in record.blocks.items()]
        if not pairs or any(not now or now[0] > then[0] for then, now in pairs):
            return self._changed("parts that held exported rows are gone from the hot table")
        mutated = self._pair.source.has_ttl or any(now and now[1] > then[1] for then, now in pairs)
        if found.vanished and (mutated or not self._merging.cancels):
            return self._changed(f"{found.vanished:,} exported keys are gone from the hot table")
        return Need("replace", one, max(found.only_hot.rows, found.only_cold.rows), record)
