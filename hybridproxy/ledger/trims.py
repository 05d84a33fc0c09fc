"""Which rows a trim by offset may delete, and what a trim's mutation has done to each range."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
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
    ledger: SourceLedger, facts: Circumstances, trim: Trim, may_be_renumbered: bool = False
) -> Asking[Aftermath]:
    """Judge by the rows that are left up to each range's offsets.

    `may_be_renumbered` says that a replica does not number its blocks. A late row that it has
    merged may then pass for an equal one that was deleted.
    """
    records = {name: ledger.ranges[name] for name in trim.ranges if name in ledger.ranges}
    ranges = {name: HotRange(name, offsets=record.offsets) for name, record in records.items()}
    left = yield from ask(questions.HotChecksums(list(ranges.values()), where=trim.where))
    found = Aftermath()
    for name, record in records.items():
        if name not in left:
            found.events.append(RangeTrimmed(name))
        elif may_be_renumbered:
            why = "a replica without block numbers crossed its trim, so its hot rows may be late"
            found.events.append(TrimLeftUnclear(name, why))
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
            if facts.replaces:  # beside late versions, the trimmed keys would pass for deleted ones
                found.unfinished.append(name)
    return found


def after_trim_of_parts(
    ledger: SourceLedger,
    facts: Circumstances,
    trim: Trim,
    left: Sequence[PartRows],
    shards: Mapping[str, int],
    seen: Mapping[str, Collection[str]],
) -> Aftermath:
    """Judge by the parts that still hold cold rows. `shards` has one server of each.

    `seen` has, by server, the names of its parts, with those that were replaced a moment ago.
    """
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
            if covered := [each for each in verified if _holds(part, each)]:
                # Or else late twins of the deleted rows could have been merged into it.
                is_old = _blocks(part.name)[1] <= max(_blocks(each.name)[1] for each in covered)
                has_escaped = all(_was_merged_first(each, seen[each.server]) for each in covered)
                same = _sum([part]) == _sum(covered) and (is_old or has_escaped)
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


def _blocks(name: str) -> tuple[int, int]:
    _, first, last, *_ = name.split("_")
    return int(first), int(last)


def _mutation(name: str) -> int:
    """The number of the last mutation that a part has had, or 0."""
    fields = name.split("_")
    return int(fields[4]) if len(fields) > 4 else 0


def _covers(name: str, other: str) -> bool:
    (first, last), (other_first, other_last) = _blocks(name), _blocks(other)
    is_same_partition = name.partition("_")[0] == other.partition("_")[0]
    return is_same_partition and first <= other_first and other_last <= last


def _holds(part: PartRows, other: PartRows) -> bool:
    return part.server == other.server and _covers(part.name, other.name)


def _was_merged_first(verified: PartRows, seen: Collection[str]) -> bool:
    """Whether a merge took the part before any later mutation, which so did not find its name."""
    version = max(_blocks(verified.name)[1], _mutation(verified.name))
    return any(
        name != verified.name and _covers(name, verified.name) and _mutation(name) <= version
        for name in seen
    )


def _sum(parts: Iterable[PartRows]) -> Checksum:
    return sum((Checksum(part.rows, part.checksum) for part in parts), Checksum())
