"""A model of a plain MergeTree on two shards and of its lake, which answers the ledger's questions.

A row is a day and a value, of which there are so few that equal rows are common. A partition has
two days, so a watermark may cut through one.
"""

import functools
import random
from collections import Counter
from dataclasses import dataclass, replace

from hybridproxy.ledger import questions
from hybridproxy.ledger.encoding import PROPERTY, decode, encode
from hybridproxy.ledger.ranges import Circumstances, Difference, HotRange
from hybridproxy.ledger.state import Ledger, SourceLedger
from hybridproxy.model import Checksum

DAYS, VALUES, SHARDS = range(6), range(3), (1, 2)
PARTITIONS = ("0", "1", "2")
_HASHES = {(d, v): random.Random(f"{d} {v}").getrandbits(64) for d in DAYS for v in VALUES}


def partition_of(row):
    return PARTITIONS[row[0] // 2]


def checksum(rows):
    return Checksum(len(rows), sum(_HASHES[row] for row in rows) % 2**64)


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


class World:
    """All that outlasts a mover's process."""

    def __init__(self, has_offsets):
        self.has_offsets = has_offsets
        self.watermark = 0
        self.parts = []
        self.detached = []  # by a trim
        self.staged = []  # rows, by a move back
        self.trimmed = []  # parts, as a backup has them
        self.files = {}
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
            may_be_restored=self.attached_at > ledger.attachments_heard,
            attached_at=self.attached_at,
        )

    def _next_block(self, shard):
        self._blocks[shard] += 1
        return self._blocks[shard]

    def insert(self, shard, rows):
        block = self._next_block(shard)
        numbered = tuple((row, block) for row in rows)
        self.parts.append(Part(shard, partition_of(rows[0]), block, block, numbered))

    def parts_of(self, partition, shards=SHARDS):
        found = [p for p in self.parts if p.partition == partition and p.shard in shards]
        return sorted(found, key=lambda part: (part.shard, part.first))

    def merge(self, shard, partition, start):
        """Merge two neighbours."""
        parts = self.parts_of(partition, [shard])
        start %= len(parts) - 1
        a, b = parts[start : start + 2]
        level, mutation = max(a.level, b.level) + 1, max(a.mutation, b.mutation)
        merged = Part(shard, partition, a.first, b.last, a.rows + b.rows, level, mutation)
        self.parts = [*minus(self.parts, [a, b]), merged]

    def delete(self, shard, partition, is_doomed):
        """A mutation, which renames every part of the partition. Gives what it took from each."""
        version, taken = self._next_block(shard), []
        for part in self.parts_of(partition, [shard]):
            self.parts.remove(part)
            doomed = tuple(each for each in part.rows if is_doomed(part, *each))
            if kept := tuple(minus(part.rows, doomed)):
                self.parts.append(replace(part, rows=kept, mutation=version))
            if doomed:
                taken.append(replace(part, rows=doomed))
        return taken

    def attach(self, parts):
        """Each gets a new name. Its rows keep their numbers if a merge or mutation stored them."""
        for part in parts:
            block, rows = self._next_block(part.shard), part.rows
            if not part.level and not part.mutation:
                rows = tuple((row, block) for row, _ in rows)
            self.parts.append(Part(part.shard, part.partition, block, block, rows, part.level))

    def hot(self, where, one=None, after=None):
        """The rows of one range up to its offsets and past `after`, or those of all ranges."""
        days = days_of(where)
        return [
            row
            for part in self.parts
            if not one or part.partition == one.id
            for row, block in part.rows
            if row[0] in days
            if not (one and one.offsets) or part.is_up_to(block, one.offsets)
            if not after or not part.is_up_to(block, after)
        ]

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

    def write(self, rows):
        path = f"file-{len(self.files)}"
        self.files[path] = list(rows)
        return path

    def needed_rows(self, need):
        """What an export reads for a need."""
        hot = self.hot(self.cold, need.range, need.after)
        if need.action == "copy" or need.after:
            return hot
        return minus(hot, self.mirror(self.cold, need.range.id, need.record))

    def ranges(self, where):
        days, found = days_of(where), {}
        for part in self.parts:
            if rows := sum(row[0] in days for row, _ in part.rows):
                found.setdefault(part.partition, []).append((part, rows))
        return [self._range(name, found[name]) for name in sorted(found)]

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
            offsets=offsets if self.has_offsets else {},
        )

    def answer(self, question):
        where = question.where or self.cold
        match question:
            case questions.HotRanges(only):
                return [one for one in self.ranges(where) if only is None or one.id in only]
            case questions.OtherMutations():
                return {}
            case questions.HotChecksums(ranges):
                return by_range(row for one in ranges for row in self.hot(where, one))
            case questions.LakeExists():
                return bool(self.files)
            case questions.HotChecksum(one):
                return checksum(self.hot(where, one))
            case questions.HasFreedRows(one, already_cold, freed):
                days = days_of(where) & days_of(already_cold)
                return any(
                    row[0] in days and part.is_up_to(block, freed)
                    for part in self.parts_of(one.id)
                    for row, block in part.rows
                )
            case questions.LakeRowCount(one):
                return len(self.lake(where, one.id))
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
