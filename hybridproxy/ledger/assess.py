"""Set the hot rows below the watermark against the ledger's records.

Hot rows are late only if taking them away leaves exactly what was recorded. Anything else is a
conflict. They are those past the record's offsets, and else those that the lake lacks.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hybridproxy.ledger import events, questions
from hybridproxy.ledger.events import Event
from hybridproxy.ledger.questions import Asking, ask
from hybridproxy.ledger.ranges import KEYS_AT_ONCE, Circumstances, HotRange, Need, RangeConflict
from hybridproxy.ledger.state import RangeRecord, SourceLedger
from hybridproxy.model import Checksum
from hybridproxy.sql.quote import among


@dataclass
class Findings:
    """The needs hold good only once the events are applied."""

    needs: list[Need] = field(default_factory=list)
    conflicts: list[RangeConflict] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    # Ranges in which some late rows equal trimmed ones, and no witness tells of a restore.
    with_twins: set[str] = field(default_factory=set)

    @property
    def not_comparable(self) -> set[str]:
        """The ranges in which a hot row that equals a row of the lake need not be its copy."""
        return self.with_twins | {conflict.range.id for conflict in self.conflicts}


def assess(
    ledger: SourceLedger,
    facts: Circumstances,
    only: Collection[str] | None = None,
    verified: Collection[str] = (),
    counted: Collection[str] = (),
) -> Asking[Findings]:
    """Find late rows and conflicts, and change nothing.

    With `only`, those ranges are read in full. Otherwise all are looked at, and one whose parts
    are as recorded is not read. Nor is one that has gained no row since this run has
    `verified` all of its record. One that need only be `counted` is left for a later look if it
    has as many rows as its record, and nothing is noted of it.
    """
    every = yield from ask(questions.HotRanges(only))
    found, doubtful, in_transit = Findings(), [], set(ledger.in_transit)
    for one in every:
        record = ledger.ranges.get(one.id)
        if one.id in in_transit:
            continue
        if record and record.mismatch:
            found.conflicts.append(RangeConflict("changed", one, record.mismatch))
            continue
        if not record or record.why_unclear or only is not None or facts.has_patches:
            doubtful.append(one)
            continue
        # Where rows merge, a late one may leave their number as it was.
        adds_up = record.rows == one.rows and not facts.merges
        can_wait = adds_up and one.id in counted and not facts.may_be_restored
        if record.stamp == one.stamp or (adds_up and one.id in verified):
            found.events.append(events.PartsConfirmed(one.id, one))
        elif not can_wait:
            doubtful.append(one)
    hot = yield from ask(questions.HotChecksums(doubtful))
    readings = _Readings(ledger, doubtful, hot)
    for one in doubtful:
        assessor = _RangeAssessor(ledger, facts, found, one, readings)
        finding = yield from assessor.assess()
        if isinstance(finding, RangeConflict):
            found.conflicts.append(finding)
            if one.id in ledger.ranges:
                found.events.append(events.ConflictSeen(one.id))
        elif finding:
            found.needs.append(finding)
    if only is None:
        _find_vanished(ledger, facts, in_transit | {one.id for one in every}, found)
        if not found.conflicts:
            found.events.append(events.RestoreRuledOut(facts.attached_at))
    return found


def _find_vanished(
    ledger: SourceLedger, facts: Circumstances, accounted_for: Collection[str], found: Findings
) -> None:
    """A TTL or a DROP PARTITION that takes a whole range is a trim, unless merges can do that."""
    for name, record in ledger.ranges.items():
        if name in accounted_for:
            continue
        if facts.cancels and record.rows:
            cause = (
                "its hot rows are all gone. Either they were dropped, or later rows cancelled them"
            )
            found.conflicts.append(RangeConflict("emptied", HotRange(name), cause))
        else:
            found.events.append(events.RangeVanished(name, facts.adds))


@dataclass
class _Readings:
    """What is read of all doubtful ranges at once, when the first of them needs it."""

    ledger: SourceLedger
    ranges: Sequence[HotRange]
    hot: Mapping[str, Checksum]
    _in_lake: dict[str, Checksum] | None = None
    _earlier: dict[str, Checksum] | None = None

    def lake_rows(self, name: str) -> Asking[int]:
        if self._in_lake is None:
            self._in_lake = yield from ask(questions.LakeChecksums(self.ranges, hashed=False))
        return self._in_lake.get(name, Checksum()).rows

    def up_to_recorded_offsets(self, name: str) -> Asking[Checksum]:
        """Of a range that has more hot rows than its record."""
        if self._earlier is None:
            grown = []
            for one in self.ranges:
                record = self.ledger.ranges.get(one.id)
                if record and record.offsets and self.hot.get(one.id) != record.held:
                    grown.append(replace(one, offsets=record.offsets))
            self._earlier = yield from ask(questions.HotChecksums(grown))
        return self._earlier.get(name, Checksum())


class _RangeAssessor:
    def __init__(
        self,
        ledger: SourceLedger,
        facts: Circumstances,
        found: Findings,
        one: HotRange,
        readings: _Readings,
    ) -> None:
        self._ledger, self._facts, self._found = ledger, facts, found
        self._one, self._readings, self._hot = one, readings, readings.hot.get(one.id, Checksum())
        self._record = ledger.ranges.get(one.id) or RangeRecord(already_cold=facts.cold_predicate)

    def assess(self) -> Asking[Need | RangeConflict | None]:
        one, hot, facts = self._one, self._hot, self._facts
        if not (yield from ask(questions.LakeExists())):
            return Need("copy", one, hot.rows)
        if self._has_reappeared():
            self._record = self._ledger.vanished[one.id]
            self._found.events.append(events.RangeReappeared(one.id))
        record = self._record
        if record.why_unclear:
            return RangeConflict("interrupted", one, record.why_unclear)
        finding: Need | RangeConflict | None
        if record.held == hot:
            finding = None
        elif facts.replaces:
            finding = yield from self._late_versions()
        elif not record.rows:
            finding = Need("copy", one, hot.rows, record)
        elif facts.adds:
            finding = yield from self._late_addends()
        else:
            finding = (yield from self._rows_past_offsets()) or (yield from self._late_rows())
        if isinstance(finding, Need) and self._may_repeat_trimmed_rows(finding):
            return (yield from self._unless_restored(finding))
        if finding is None:
            yield from self._confirm()
        return finding

    def _may_repeat_trimmed_rows(self, need: Need) -> bool:
        if self._record.already_cold:
            return True
        # A trim may have reached only some shards, of which rows that are known by offset and
        # never compared give no sign.
        return bool(need.after) and (self._facts.may_be_restored or bool(self._freed_alone(need)))

    def _freed_alone(self, need: Need) -> dict[str, int]:
        """The offsets of such a trim, on the shards that it emptied and that have rows again."""
        places = self._one.offsets.keys() - need.after.keys()
        return {where: block for where, block in self._ledger.freed.items() if where in places}

    def _has_reappeared(self) -> bool:
        """Whether the hot rows are exactly those that once vanished."""
        former = self._ledger.vanished.get(self._one.id)
        if not former or former.held != self._hot or self._record.rows:
            return False
        return self._facts.may_be_restored and not (self._facts.adds and former.files)

    def _confirm(self) -> Asking[None]:
        record, one, lake_rows = self._record, self._one, self._record.lake_rows
        if self._facts.replaces and (record.held != self._hot or not lake_rows):
            lake_rows = yield from self._count_lake_rows()
        self._found.events.append(
            events.RangeConfirmed(one.id, record, one, self._hot, self._facts.columns, lake_rows)
        )

    def _count_lake_rows(self) -> Asking[int]:
        return self._readings.lake_rows(self._one.id)

    def _rehash(self, mirror: Checksum) -> None:
        self._found.events.append(events.MirrorRehashed(self._one.id, mirror, self._facts.columns))

    def _changed(self, cause: str) -> RangeConflict:
        if self._facts.deleting:
            cause += ". A delete was cut short, and running it again may settle this"
        return RangeConflict("changed", self._one, cause)

    def _unless_restored(self, need: Need) -> Asking[Need | RangeConflict]:
        one, record = self._one, self._record
        repeated = (yield from ask(questions.SharedRows(one))) - record.rows
        if repeated <= 0:
            if record.rows or (yield from self._count_lake_rows()):
                return need
            if one.id not in self._ledger.ranges:
                return replace(need, record=RangeRecord())
            self._found.events.append(events.NothingWasTrimmed(one.id))
            return need
        # Rows with the numbers of trimmed ones come back with a disk that has gone back.
        has_freed_rows = questions.HasFreedRows(one, record.already_cold, self._ledger.freed)
        if not record.already_cold:
            has_freed_rows = questions.HasFreedRows(one, "1", self._freed_alone(need))
        if self._facts.may_be_restored or (yield from ask(has_freed_rows)):
            cause = (
                f"{repeated:,} of its hot rows equal rows that were trimmed. Either a restore has "
                "brought them back, or they were inserted a second time"
            )
            return RangeConflict("restored", one, cause)
        self._found.with_twins.add(one.id)
        return need

    def _rows_past_offsets(self) -> Asking[Need | None]:
        """None unless the checksum bears the offsets out, as it does not after a re-attachment."""
        one, record = self._one, self._record
        if not one.offsets or not record.offsets:
            return None
        earlier = self._readings.up_to_recorded_offsets(one.id)
        late = self._hot - record.held
        if late.rows <= 0 or (yield from earlier) != record.held:
            return None
        return Need("top up", one, late.rows, record, expected=late, after=dict(record.offsets))

    def _late_rows(self) -> Asking[Need | RangeConflict | None]:
        one, record = self._one, self._record
        candidates = [record]
        if record.already_cold:
            # Another engine's compaction loses the carried files, but not their rows.
            candidates.append(RangeRecord())
        for candidate in candidates:
            found = yield from ask(questions.MirrorDifference(one, candidate))
            rest = self._hot - found.only_hot
            if candidate is record and not found.only_cold.rows and rest != record.held:
                # Without offsets, rows may have come since the hot ones were counted.
                rest = yield from ask(questions.MirrorChecksum(one, record))
            intact = candidate is record and rest.rows == record.rows and not found.only_cold.rows
            if rest == record.held or (intact and record.columns != self._facts.columns):
                self._rehash(rest)
                if not (late := found.only_hot).rows:
                    return None
                return Need("top up", one, late.rows, candidate, found.where, late)
        return self._changed("exported rows were changed or deleted, on one side only")

    def _late_versions(self) -> Asking[Need | RangeConflict | None]:
        one, record = self._one, self._record
        if record.rows:
            whole = replace(one, offsets={})  # a key is not gone if a newer version has come
            # A merge may clean away the rows that are not live.
            found = yield from ask(questions.MirrorDifference(whole, record, live_only=True))
            if record.lake_rows and record.lake_rows != (yield from self._count_lake_rows()):
                return self._changed("both sides have changed since its rows were exported")
            if found.vanished:
                return self._changed(
                    f"{found.vanished:,} exported keys are gone from the hot table"
                )
        if not (keys := (yield from ask(questions.WinningKeys(one)))):
            return None
        expected = self._hot if len(keys) < KEYS_AT_ONCE else None
        return Need("upsert", one, len(keys), record, among(self._facts.key, keys), expected)

    def _late_addends(self) -> Asking[Need | RangeConflict | None]:
        """A late row has been merged into the hot row of its key, which so replaces the copy."""
        one, record = self._one, self._record
        if record.discarded:
            return self._changed("it has gained rows since the lake's were chosen over its own")
        mirror = yield from ask(questions.MirrorChecksum(one, record))
        if mirror.rows != record.rows:
            return self._changed("both sides have changed since its rows were exported")
        found = yield from ask(questions.MirrorDifference(one, record))
        if not found.only_cold.rows:
            self._rehash(mirror)
            late = found.only_hot
            return Need("top up", one, late.rows, record, found.where, late) if late.rows else None
        pairs = [(then, one.blocks.get(place)) for place, then in record.blocks.items()]
        if not pairs or any(not now or now[0] > then[0] for then, now in pairs):
            return self._changed("parts that held exported rows are gone from the hot table")
        is_renamed = any(now and now[1] > then[1] for then, now in pairs)
        is_trimming = self._ledger.trim and self._ledger.trim.by_offset  # that renames parts too
        mutated = self._facts.has_ttl or (is_renamed and not is_trimming)
        if found.vanished and (mutated or not self._facts.cancels):
            return self._changed(f"{found.vanished:,} exported keys are gone from the hot table")
        return Need("replace", one, max(found.only_hot.rows, found.only_cold.rows), record)
