"""The ordered values of a column's type, and ranges of them.

Dates, times and integers are counted in ordinals: days, seconds, fractions of a second, or ones.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hybridproxy.sql.quote import literal
from hybridproxy.sql.types import parse_type

Point = Any  # an ordinal, or the bytes of a String; one domain never mixes the two

_DAY = 86_400_000_000
_ORDINALS = {
    "Date": (0, 2**16 - 1),
    "Date32": (-(2**21), 2**22),
    "DateTime": (0, 2**32 - 1),
    "DateTime64": (-(2**63), 2**63 - 1),
}


@dataclass(frozen=True)
class Range:
    """The values that may occur. An end that is None is not known."""

    low: Point | None = None
    high: Point | None = None
    low_open: bool = False  # open ends occur for strings only, which have no next value
    high_open: bool = False
    nulls: bool = True
    empty: bool = False  # of anything but NULL

    def intersect(self, other: Range) -> Range:
        lows = [(r.low, r.low_open) for r in (self, other) if r.low is not None]
        highs = [(r.high, not r.high_open) for r in (self, other) if r.high is not None]
        low, low_open = max(lows, default=(None, False))
        high, closed = min(highs, default=(None, True))
        crossed = low is not None and high is not None and low > high
        empty = self.empty or other.empty or crossed
        return Range(low, high, low_open, not closed, self.nulls and other.nulls, empty)

    def hull(self, other: Range) -> Range:
        """The smallest range that holds both."""
        nulls = self.nulls or other.nulls
        if self.empty or other.empty:
            kept = other if self.empty else self
            return Range(kept.low, kept.high, kept.low_open, kept.high_open, nulls, kept.empty)
        low, low_open, high, closed = None, False, None, True
        if self.low is not None and other.low is not None:
            low, low_open = min((self.low, self.low_open), (other.low, other.low_open))
        if self.high is not None and other.high is not None:
            high, closed = max((self.high, not self.high_open), (other.high, not other.high_open))
        return Range(low, high, low_open, not closed, nulls)


Hyperrectangle = Mapping[str, Range]  # by column; one that is absent may hold anything
Hyperrectangles = tuple[Hyperrectangle, ...]  # each row lies in one of them


@dataclass(frozen=True)
class OrderedDomain:
    type: str
    least: int = 0
    greatest: int = 0
    unit_nanoseconds: int = 0  # 0 unless it is a date or a time
    zoneless: bool = False  # a time whose type names no zone

    @property
    def discrete(self) -> bool:
        return self.type != "String"

    @property
    def temporal(self) -> bool:
        return bool(self.unit_nanoseconds)

    def ordinal(self, microseconds: int) -> int:
        return microseconds * 1000 // self.unit_nanoseconds

    def calendar_span(self) -> tuple[int, int]:
        """The ordinals at which no date function overflows: February 1970 to the end of 2105."""
        return self.ordinal(31 * _DAY), self.ordinal(49_672 * _DAY)

    def value(self, ordinal: str, zone: str = "") -> str:
        """SQL for the value at an ordinal, itself given as SQL."""
        kind = self._type_in(zone)
        if kind == "Date32":
            return f"(toDate32('1970-01-01') + toInt32({ordinal}))"
        if kind.startswith("DateTime64"):
            return f"reinterpret(toInt64({ordinal}), {literal(kind)})"
        if self.temporal:
            ordinal = f"toUInt16({ordinal})" if kind == "Date" else f"toUInt32({ordinal})"
        return f"CAST({ordinal}, {literal(kind)})"

    def values(self, points: Sequence[Point], zone: str = "") -> str:
        """SQL for an array of points."""
        if not self.discrete:
            return f"[{', '.join(literal(p.decode(errors='surrogateescape')) for p in points)}]"
        ordinals = f"[{', '.join(map(str, points))}]"
        if self.type.startswith(("Date32", "DateTime64")):
            return f"arrayMap(ordinal -> {self.value('ordinal', zone)}, {ordinals}::Array(Int64))"
        return f"CAST({ordinals}, {literal(f'Array({self._type_in(zone)})')})"

    def _type_in(self, zone: str) -> str:
        if not zone or not self.zoneless:
            return self.type
        opening = f"{self.type[:-1]}, " if self.type.endswith(")") else f"{self.type}("
        return f"{opening}{literal(zone)})"


@functools.lru_cache(maxsize=1024)
def domain_of(column_type: str) -> OrderedDomain | None:
    """The type's domain. None if its order cannot be used: a Float has NaN, an Enum has two."""
    kind = parse_type(column_type).core
    name, bits = str(kind), kind.name.removeprefix("U").removeprefix("Int")
    if name == "String":
        return OrderedDomain(name)
    if bits in ("8", "16", "32", "64"):
        least = 0 if name.startswith("U") else -(2 ** (int(bits) - 1))
        return OrderedDomain(name, least, least + 2 ** int(bits) - 1)
    if kind.name not in _ORDINALS:
        return None
    unit = _DAY * 1000 if kind.is_date else 10 ** (9 - kind.scale)
    return OrderedDomain(name, *_ORDINALS[kind.name], unit, kind.is_time and not kind.zone)
