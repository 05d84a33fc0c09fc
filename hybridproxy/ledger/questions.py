"""What a decision may ask about rows.

A decision is a generator that yields a question and is sent the answer, so nothing is read that
it does not need. `mover/ranges/answers.py` answers from ClickHouse, and the tests from a model.
"""

from __future__ import annotations

from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from hybridproxy.ledger.ranges import Difference, ExportedParts, HotRange
from hybridproxy.ledger.state import Offsets, RangeRecord
from hybridproxy.model import Checksum

_T = TypeVar("_T")


@dataclass(frozen=True)
class Question(Generic[_T]):
    """About the rows that satisfy `where`, which by default are those below the watermark."""

    where: str = field(default="", kw_only=True)


Asking = Generator[Question[Any], Any, _T]


def ask(question: Question[_T]) -> Asking[_T]:
    answer: _T = yield question
    return answer


@dataclass(frozen=True)
class HotRanges(Question[list[HotRange]]):
    """The ranges that have hot rows, among these or among all."""

    only: Collection[str] | None = None


@dataclass(frozen=True)
class PartsUpToOffsets(Question[dict[str, ExportedParts]]):
    """For each range. One of which no such part is left, whole or merged, is left out."""

    ranges: Sequence[HotRange]


@dataclass(frozen=True)
class UnexplainedLosses(Question[set[str]]):
    """The ranges whose parts up to an offset may have cancelled out with later ones since then."""

    ranges: Sequence[HotRange]
    since: float


@dataclass(frozen=True)
class OtherMutations(Question[dict[int, int]]):
    """By shard, the number of the last mutation that was no trim's."""


@dataclass(frozen=True)
class HotChecksums(Question[dict[str, Checksum]]):
    """Of each range's hot rows, up to its offsets. One without any is left out."""

    ranges: Sequence[HotRange]


@dataclass(frozen=True)
class HasFreedRows(Question[bool]):
    """Whether a hot row at the times of trimmed ones also bears the number of a trimmed one."""

    range: HotRange
    already_cold: str
    freed: Offsets


@dataclass(frozen=True)
class LakeExists(Question[bool]):
    """Whether the Iceberg table has a snapshot."""


@dataclass(frozen=True)
class LakeFiles(Question[list[str]]):
    """The paths of all data files."""


@dataclass(frozen=True)
class LakeChecksums(Question[dict[str, Checksum]]):
    """Of the lake's rows in each of these ranges, or in all. Unless `hashed`, only counts."""

    ranges: Sequence[HotRange] | None = None
    hashed: bool = True


@dataclass(frozen=True)
class OwnFileCounts(Question[dict[str, Checksum]]):
    """For each range, the rows in files that a mover wrote."""


@dataclass(frozen=True)
class MirrorChecksums(Question[dict[str, Checksum]]):
    records: Mapping[str, RangeRecord]


@dataclass(frozen=True)
class MirrorChecksum(Question[Checksum]):
    range: HotRange
    record: RangeRecord


@dataclass(frozen=True)
class MirrorDifference(Question[Difference]):
    """Between a range's hot rows and the mirror that the record tells."""

    range: HotRange
    record: RangeRecord
    live_only: bool = False  # leave out the mirror's rows that mark a key as deleted
    by_time: bool = False  # the key is what watermarks are compared with, not the sorting key


@dataclass(frozen=True)
class SharedRows(Question[int]):
    """How many of a range's hot rows have an equal of their own in the lake."""

    range: HotRange


@dataclass(frozen=True)
class LackingRows(Question[int]):
    """How many of a range's hot rows have no copy anywhere in the lake."""

    range: HotRange


@dataclass(frozen=True)
class WinningKeys(Question[list[str]]):
    """Up to KEYS_AT_ONCE keys whose hot row differs from the cold one and would replace it."""

    range: HotRange
