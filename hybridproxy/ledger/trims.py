"""Which rows a trim by offset may delete, and what a trim's mutation has done to each range."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hybridproxy.ledger import questions
from hybridproxy.ledger.events import (
    Event,
    PartsRenamed,
    RangeTrimmed,
    TrimLeftRows,
    TrimLeftUnclear,
)
from hybridproxy.ledger.questions import Asking, ask
from hybridproxy.ledger.ranges import Circumstances, HotRange, place
from hybridproxy.ledger.state import PartRows, RangeRecord, SourceLedger, Trim
from hybridproxy.model import Checksum


@dataclass
class Aftermath:
    events: list[Event] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)  # ranges that need the mutation once more

    @property
    def freed(self) -> set[str]:
        return {event.name for event in self.events if isinstance(event, RangeTrimmed)}


def has_grown(one: HotRange, record: RangeRecord) -> bool:
    """Whether its parts have taken in an insert that the record does not cover."""
    return any(block > record.offsets.get(where, -1) for where, block in one.offsets.items())


def as_recorded(
    ledger: SourceLedger, facts: Circumstances, ranges: Sequence[HotRange]
) -> Asking[list[HotRange]]:
    """Each range cut down to its record's offsets, if those rows are still the exported ones."""
    records = ledger.ranges
    cut = [
        replace(one, offsets=records[one.id].offsets, rows=records[one.id].rows)
        for one in ranges
        if one.id in records and records[one.id].offsets
    ]
    found = yield from ask(questions.HotChecksums(cut))
    unchanged = []
    for one in cut:
        is_recorded = found.get(one.id) == records[one.id].held
        if not is_recorded and facts.replaces:  # newer versions may have taken the place of some
            is_recorded = not (yield from ask(questions.WinningKeys(one)))
        if is_recorded:
            unchanged.append(one)
    return unchanged


def renamed_by_trim(ledger: SourceLedger) -> Asking[list[Event]]:
    """A mutation may give its number to every part of the table. Take that into the records, or
    it would pass for a sign that somebody has changed their rows."""
    records = {name: record for name, record in ledger.ranges.items() if record.blocks}
    if not records:
        return []
    present = yield from ask(questions.HotRanges(records.keys()))
    others = yield from ask(questions.OtherMutations())
    found: list[Event] = []
    for one in present:
        record = records[one.id]
        if one.blocks != record.blocks and not _may_be_mutated(record, others):
            mutations = {place: mutation for place, (_, mutation) in one.blocks.items()}
            found.append(PartsRenamed(one.id, mutations))
    return found


def _may_be_mutated(record: RangeRecord, last_mutations: Mapping[int, int]) -> bool:
    return any(
        place.startswith(str(shard)) and number > max(blocks)
        for place, blocks in record.blocks.items()
        for shard, number in last_mutations.items()
    )


def after_trim_by_offset(
    ledger: SourceLedger, facts: Circumstances, trim: Trim
) -> Asking[Aftermath]:
    """Judge by the rows that are left up to each range's offsets."""
    records = {name: ledger.ranges[name] for name in trim.ranges if name in ledger.ranges}
    ranges = {name: HotRange(name, offsets=record.offsets) for name, record in records.items()}
    left = yield from ask(questions.HotChecksums(list(ranges.values()), where=trim.where))
    found = Aftermath()
    for name, record in records.items():
        if name not in left:
            found.events.append(RangeTrimmed(name))
        elif left[name] == record.held:
            continue
        elif (yield from ask(questions.LackingRows(ranges[name], where=trim.where))):
            why = "its trim was cut short, and the lake lacks some of the rows that are left"
            found.events.append(TrimLeftUnclear(name, why))
        else:  # it has reached some shards and not others
            present = yield from ask(questions.HotRanges([name], where=trim.where))
            occupied = {at for one in present for at in one.offsets}
            found.events.append(
                TrimLeftRows(name, left[name], facts.columns, record.offsets, occupied)
            )
    return found


def after_trim_of_parts(
    ledger: SourceLedger,
    facts: Circumstances,
    trim: Trim,
    left: Sequence[PartRows],
    shards: Mapping[str, int],
    *,
    interrupted: bool,
) -> Aftermath:
    """Judge by the parts that still hold cold rows. `shards` has one server of each."""
    found = Aftermath()
    occupied = {
        place(shards[part.server], part.name.partition("_")[0])
        for part in left
        if part.server in shards
    }
    verified_in, left_in = _by_range(trim.mutated), _by_range(left)
    for name in trim.ranges:
        verified = verified_in[name]
        if name not in ledger.ranges or set(verified) <= set(left_in[name]):
            continue
        survivors, unclear = Checksum(), False
        for part in left_in[name]:
            if covered := [each for each in verified if _covers(part, each)]:
                # Given time, a late twin of the deleted rows could have been merged into it.
                is_old = _blocks(part)[1] <= max(_blocks(each)[1] for each in covered)
                same = _sum([part]) == _sum(covered) and (is_old or not interrupted)
                unclear |= not same or facts.merges
                if part.server in shards:
                    survivors += _sum([part])
        if unclear:
            why = "a merge crossed its trim, so its hot rows may be late or trimmed ones"
            found.events.append(TrimLeftUnclear(name, why))
        elif survivors.rows:
            found.events.append(TrimLeftRows(name, survivors, facts.columns, {}, occupied))
        else:
            found.events.append(RangeTrimmed(name, facts.adds))
    return found


def _by_range(parts: Iterable[PartRows]) -> defaultdict[str, list[PartRows]]:
    found = defaultdict(list)
    for part in parts:
        found[part.range].append(part)
    return found


def _blocks(part: PartRows) -> tuple[int, int]:
    _, first, last, *_ = part.name.split("_")
    return int(first), int(last)


def _covers(part: PartRows, other: PartRows) -> bool:
    (first, last), (other_first, other_last) = _blocks(part), _blocks(other)
    places = {(each.server, each.name.partition("_")[0]) for each in (part, other)}
    return len(places) == 1 and first <= other_first and other_last <= last


def _sum(parts: Iterable[PartRows]) -> Checksum:
    return sum((Checksum(part.rows, part.checksum) for part in parts), Checksum())
