"""What a mover sees of a range, and what it concludes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from hybridproxy.ledger.state import Offsets, RangeRecord
from hybridproxy.model import Checksum

KEYS_AT_ONCE = 100_000

ConflictKind = Literal["changed", "restored", "emptied", "interrupted"]


def place(shard: int, partition: str) -> str:
    """The key of an offset."""
    return f"{shard}/{partition}"


def on_shard(offsets: Offsets, shard: int) -> dict[str, int]:
    """Those of one shard, by partition."""
    prefix = place(shard, "")
    return {at.removeprefix(prefix): n for at, n in offsets.items() if at.startswith(prefix)}


@dataclass(frozen=True)
class Circumstances:
    """What holds for all ranges of a hot table, and is known without reading a row."""

    cold_predicate: str
    columns: str  # a digest of the columns that are hashed
    key: str = ""  # tells the values of the sorting key apart
    replaces: bool = False  # a merge keeps one row of a key
    adds: bool = False  # a merge folds later rows into earlier ones
    cancels: bool = False  # a merge may leave nothing of a key
    has_patches: bool = False  # they change rows, and leave the parts' names as they are
    has_ttl: bool = False
    may_be_restored: bool = False  # no witness rules it out
    attached_at: int | None = None  # when a witness last saw parts attached; None without one
    deleting: bool = False  # a delete may have reached some segments and not others

    @property
    def merges(self) -> bool:
        return self.replaces or self.adds


@dataclass(frozen=True)
class HotRange:
    """What the hot table held of one range at one moment. With offsets, it stays those rows."""

    id: str
    rows: int = 0  # before any merge
    key: Mapping[str, str] = field(default_factory=dict)  # expression -> value, where it prunes
    months: tuple[int, int] = (0, 0)  # the first and the last, as YYYYMM; 0 without a time column
    stamp: str = ""
    partitions: tuple[str, ...] = ()
    blocks: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # as a record has them
    offsets: Offsets = field(default_factory=dict)


def offsets_of(ranges: Iterable[HotRange | RangeRecord]) -> dict[str, int]:
    return {where: block for one in ranges for where, block in one.offsets.items()}


@dataclass(frozen=True)
class ExportedParts:
    """What is left of the parts that held a range's rows up to its offsets."""

    stamp: str
    blocks: Mapping[str, tuple[int, int]]  # as a record has them
    is_crossed: bool  # a merge has joined one of them with a later part


@dataclass(frozen=True)
class Difference:
    only_hot: Checksum
    only_cold: Checksum
    vanished: int  # of the latter, the rows at whose key no hot row differs
    where: str  # true of every row that differs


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
    # Tells the mirror. As a rule it is the ledger's own, and so follows later events.
    record: RangeRecord = field(default_factory=RangeRecord)
    where: str = "1"
    expected: Checksum | None = None  # of a top-up's rows, or of all the hot ones after an upsert
    after: Offsets = field(default_factory=dict)  # a top-up's rows are exactly those past these


@dataclass(frozen=True)
class RangeConflict:
    kind: ConflictKind
    range: HotRange
    cause: str
