"""A model of a hot table on two shards and of its lake, which answers the ledger's questions.

A row is a day and a value, of which there are so few that equal rows are common. A partition has
two days, so a watermark may cut through one. Where rows fold, the day is the key and values add up.
"""

import functools
import random
from collections import Counter
from dataclasses import dataclass, replace

from hybridproxy.ledger import questions
from hybridproxy.ledger.encoding import PROPERTY, decode, encode
from hybridproxy.ledger.ranges import Circumstances, Difference, ExportedParts, HotRange
from hybridproxy.ledger.state import Ledger, SourceLedger
from hybridproxy.model import Checksum

DAYS, VALUES, SHARDS = range(6), range(3), (1, 2)
PARTITIONS = ("0", "1", "2")


@dataclass(frozen=True)
class Table:
    has_offsets: bool = False
    folds: bool = False  # as SummingMergeTree does
    has_replicas: bool = False  # the one that is read may not have fetched an insert yet


PLAIN, UNNUMBERED = Table(has_offsets=True), Table()
SUMMING = Table(has_offsets=True, folds=True)
REPLICATED = Table(has_offsets=True, has_replicas=True)


@functools.cache
def _hash(row):
    return random.Random(str(row)).getrandbits(64)


def partition_of(row):
    return PARTITIONS[row[0] // 2]


def checksum(rows):
    return Checksum(len(rows), sum(_hash(row) for row in rows) % 2**64)


def by_range(rows, hashed=True):
    groups = {}
    for row in rows:
        groups.setdefault(partition_of(row), []).append(row)
    return {n: checksum(each) if hashed else Checksum(len(each)) for n, each in groups.items()}


def minus(rows, others):
    left = list(rows)
    for row in others:
        if row in left:
            left.remove(row)
    return left


def summed(rows):
    """One row for each day, unless its values cancel."""
    totals = Counter()
    for day, value in rows:
        totals[day] += value
    return sorted((day, total) for day, total in totals.items() if total)


@functools.cache
def days_of(predicate):
    """Evaluate the SQL that the ledger makes of the model's predicates."""
    python = predicate.replace("AND", "and").replace("OR", "or").replace("NOT", "not")
    names = {"isNull": lambda _: False}
    return frozenset(day for day in DAYS if eval(python, {**names, "day": day}))


@dataclass(frozen=True)
class Part:
    shard: int
    partition: str
    first: int
    last: int
    rows: tuple  # each with its block number
    level: int = 0
    mutation: int = 0

    @property
    def name(self):
        return f"{self.partition}_{self.first}_{self.last}_{self.level}_{self.mutation}"

    @property
    def place(self):
        return f"{self.shard}/{self.partition}"

    def is_up_to(self, block, offsets):
        last = offsets.get(self.place, -1)
        return self.first <= last and block <= last

    @property
    def key(self):
        return self.shard, self.name

    def spans(self, offsets):
        return self.first <= offsets.get(self.place, -1) < self.last

    def renumbered(self):
        """As a replica that does not number its blocks makes it."""
        return replace(self, rows=tuple((row, self.first) for row, _ in self.rows))

    def is_crossed(self, offsets, days):
        last = offsets.get(self.place, -1)
        has_exported_rows = any(row[0] in days and block <= last for row, block in self.rows)
        return self.spans(offsets) and (self.mutation <= last or has_exported_rows)


class World:
    """All that outlasts a mover's process."""

    def __init__(self, table):
        self.table = table
        self.watermark = 0
        self.parts = []
        self.unfetched = []  # parts that only another replica has so far
        self.unsent = []  # those of `parts` that the other replica has yet to fetch
        self.is_other_down = False
        self.has_unnumbered = False  # such a replica has joined since the last trim began
        self.replaced = []  # parts that a mutation has replaced, and that are still listed
        self.detached = []  # by a trim
        self.staged = []  # rows, by a move back
        self.trimmed = []  # parts, as a backup has them
        self.files = {}
        self.cancelled = set()  # ranges in which a merge left no cold row, since a trim began
        self.other_mutations = {}  # the last number, by shard
        self.sealed = dict.fromkeys(SHARDS, 0)  # the same, of those that `seal` has waited for
        self.attached_at = 0  # what the witness of attachments says
        self._blocks = dict.fromkeys(SHARDS, 0)
        source = SourceLedger(partition_key="partition", predicate=self.cold)
        self.stored = encode(Ledger(sources={"t": source}))

    @property
    def cold(self):
        return f"day < {self.watermark}"

    def ledger(self):
        return decode({PROPERTY: self.stored}, "lake")

    def circumstances(self, ledger):
        return Circumstances(
            self.cold,
            "columns",
            adds=self.table.folds,
            cancels=self.table.folds,
            may_be_restored=self.attached_at > ledger.attachments_heard,
            attached_at=self.attached_at,
        )

    def _next_block(self, shard):
        self._blocks[shard] += 1
        return self._blocks[shard]

    def insert(self, shard, rows, is_fetched=True):
        block = self._next_block(shard)
        numbered = tuple((row, block) for row in rows)
        part = Part(shard, partition_of(rows[0]), block, block, numbered)
        (self.parts if is_fetched else self.unfetched).append(part)
        return part

    def fail_over(self):
        """The replica that is read stops, and the other takes its place."""
        self.parts = [*minus(self.parts, self.unsent), *self.unfetched]
        self.unfetched, self.unsent, self.is_other_down = self.unsent, [], True

    def parts_of(self, partition, shards=SHARDS):
        found = [p for p in self.parts if p.partition == partition and p.shard in shards]
        return sorted(found, key=lambda part: (part.shard, part.first))

    def merged(self, shard, partition, start):
        """Two neighbours, and the part that a merge makes of them."""
        parts = self.parts_of(partition, [shard])
        start %= len(parts) - 1
        a, b = parts[start : start + 2]
        rows = a.rows + b.rows
        if self.table.folds:  # a row keeps the number of the first that went into it
            numbers = {day: block for (day, _), block in reversed(rows)}
            rows = tuple((row, numbers[row[0]]) for row in summed(row for row, _ in rows))
        level, mutation = max(a.level, b.level) + 1, max(a.mutation, b.mutation)
        return [a, b], Part(shard, partition, a.first, b.last, rows, level, mutation)

    def replace_parts(self, old, new):
        self.parts = minus(self.parts, old)
        if self.table.folds and not any(row[0] in days_of(self.cold) for row, _ in new.rows):
            self.cancelled.add(new.partition)
        if new.rows:
            self.parts.append(new)

    def delete(self, shard, partition, is_doomed, fails_on=lambda part: False):
        """A mutation, which renames every part of the shard. Gives what it took from each."""
        version, taken = self._next_block(shard), []
        for parts in (self.parts, self.unfetched):
            for part in [each for each in parts if each.shard == shard and not fails_on(each)]:
                parts.remove(part)
                self.replaced.append(part)
                doomed = ()
                if part.partition == partition:
                    doomed = tuple(each for each in part.rows if is_doomed(part, *each))
                if kept := tuple(minus(part.rows, doomed)):
                    parts.append(replace(part, rows=kept, mutation=version))
                if doomed:
                    taken.append(replace(part, rows=doomed))
        return taken

    def seal(self):
        """A mutation that changes no row. It is done when every earlier insert has arrived."""
        self.parts, self.unfetched = [*self.parts, *self.unfetched], []
        for shard in SHARDS:
            self.delete(shard, None, None)
            self.sealed[shard] = self._blocks[shard]

    def delete_by_hand(self, row):
        for shard in SHARDS:
            self.delete(shard, partition_of(row), lambda _, each, __: each == row)
            self.other_mutations[shard] = self._blocks[shard]

    def attach(self, parts):
        """Each gets a new name. Its rows keep their numbers if a merge or mutation stored them."""
        for part in parts:
            block, rows = self._next_block(part.shard), part.rows
            if not part.level and not part.mutation:
                rows = tuple((row, block) for row, _ in rows)
            self.parts.append(Part(part.shard, part.partition, block, block, rows, part.level))

    def hot(self, where, one=None, after=None):
        """The rows of one range up to its offsets and past `after`, or those of all ranges."""
        days, found = days_of(where), []
        for shard in SHARDS:
            rows = [
                row
                for part in self.parts
                if part.shard == shard and (not one or part.partition == one.id)
                for row, block in part.rows
                if row[0] in days
                if not (one and one.offsets) or part.is_up_to(block, one.offsets)
                if not after or not part.is_up_to(block, after)
            ]
            found += summed(rows) if self.table.folds else rows
        return found

    def lake(self, where, name=None):
        days = days_of(where)
        rows = (row for rows in self.files.values() for row in rows if row[0] in days)
        return [row for row in rows if name in (None, partition_of(row))]

    def mirror(self, where, name, record):
        days, trimmed_days = days_of(where), days_of(record.already_cold or "0")
        return [
            row
            for path, rows in self.files.items()
            for row in rows
            if row[0] in days and partition_of(row) == name
            if row[0] not in trimmed_days or path in record.files
        ]

    def remove_mirror(self, name, record):
        days, trimmed_days = days_of(self.cold), days_of(record.already_cold or "0")
        for path, rows in self.files.items():
            gone = days if path in record.files else days - trimmed_days
            self.files[path] = [r for r in rows if r[0] not in gone or partition_of(r) != name]

    def write(self, rows):
        path = f"file-{len(self.files)}"
        self.files[path] = list(rows)
        return path

    def needed_rows(self, need):
        """What an export reads for a need."""
        hot = self.hot(self.cold, need.range, need.after)
        if need.action in ("copy", "replace") or need.after:
            return hot
        return minus(hot, self.mirror(self.cold, need.range.id, need.record))

    def ranges(self, where, are_merges_held=False):
        days, found = days_of(where), {}
        for part in self.parts:
            if rows := sum(row[0] in days for row, _ in part.rows):
                found.setdefault(part.partition, []).append((part, rows))
        ranges = [self._range(name, found[name]) for name in sorted(found)]
        if self.table.has_offsets and (are_merges_held or not self.table.folds):
            return ranges
        return [replace(one, offsets={}) for one in ranges]

    def parts_up_to_offsets(self, one):
        """None if nothing is left of them."""
        days, parts, counted = days_of(self.cold), self.parts_of(one.id), []
        for part in parts:
            rows = [row for row, block in part.rows if part.is_up_to(block, one.offsets)]
            if exported := sum(row[0] in days for row in rows):
                counted.append((part, exported))
        is_crossed = any(part.is_crossed(one.offsets, days) for part in parts)
        if not counted and not is_crossed:
            return None
        left = self._range(one.id, counted)
        return ExportedParts(left.stamp, left.blocks, is_crossed)

    def _range(self, name, counted):
        blocks, offsets = {}, {}
        for part, _ in counted:
            first, mutation = blocks.get(part.place, (part.first, 0))
            blocks[part.place] = min(first, part.first), max(mutation, part.mutation)
            offsets[part.place] = max(offsets.get(part.place, 0), part.last)
        return HotRange(
            name,
            sum(rows for _, rows in counted),
            stamp=" ".join(sorted(f"{part.shard}:{part.name}:{rows}" for part, rows in counted)),
            blocks=blocks,
            offsets=offsets,
        )

    def answer(self, question, are_merges_held=False):
        where = question.where or self.cold
        match question:
            case questions.HotRanges(only):
                ranges = self.ranges(where, are_merges_held)
                return [one for one in ranges if only is None or one.id in only]
            case questions.PartsUpToOffsets(ranges):
                found = {one.id: self.parts_up_to_offsets(one) for one in ranges}
                return {name: parts for name, parts in found.items() if parts}
            case questions.UnexplainedLosses(ranges):
                return self.cancelled.intersection(one.id for one in ranges)
            case questions.OtherMutations():
                return self.other_mutations
            case questions.HotChecksums(ranges):
                return by_range(row for one in ranges for row in self.hot(where, one))
            case questions.LakeExists():
                return bool(self.files)
            case questions.HasFreedRows(one, already_cold, freed):
                days = days_of(where) & days_of(already_cold)
                return any(
                    row[0] in days and part.is_up_to(block, freed)
                    for part in self.parts_of(one.id)
                    for row, block in part.rows
                )
            case questions.LakeChecksums(ranges, hashed):
                names = PARTITIONS if ranges is None else [one.id for one in ranges]
                return by_range((row for n in names for row in self.lake(where, n)), hashed)
            case questions.MirrorChecksums(records):
                return by_range(r for n in records for r in self.mirror(where, n, records[n]))
            case questions.MirrorChecksum(one, record):
                return checksum(self.mirror(where, one.id, record))
            case questions.MirrorDifference(one, record):
                return _difference(self.hot(where, one), self.mirror(where, one.id, record))
            case questions.SharedRows(one):
                return (Counter(self.hot(where, one)) & Counter(self.lake(where, one.id))).total()
            case questions.LackingRows(one):
                return len(minus(self.hot(where, one), self.lake(where, one.id)))
        raise NotImplementedError(question)


def _difference(hot, cold):
    """The day is the key."""
    only_hot, only_cold = minus(hot, cold), minus(cold, hot)
    hot_days = {day for day, _ in hot}
    vanished = sum(day not in hot_days for day, _ in only_cold)
    return Difference(checksum(only_hot), checksum(only_cold), vanished, "1")
