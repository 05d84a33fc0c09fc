"""Where a date function stops rising.

    toDate(toDate32('1965-01-01'))   is 2144-06-07

Within the calendar span every such function rises. Beyond either end of it, some saturate, which
does no harm, and some wrap round. ClickHouse is asked which.
"""

from __future__ import annotations

from typing import NamedTuple

from hybridproxy.model import Snapshot
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.domain import OrderedDomain, Range

_DAY = 86_400_000_000
# Days since 1970. Nothing wraps round in under 136 years, so no turn falls between two of them.
_DAYS = (
    *(-719_000, -350_000),
    *range(-36_500, 0, 7_300),
    *(-1, 0, 1, 3, 7, 15, 49_700, 49_710, 49_711, 65_500, 65_535),
    *range(65_536, 140_000, 7_300),
    *(400_000, 2_900_000),
)


class Wraps(NamedTuple):
    below: bool = False
    above: bool = False

    def within(self, values: Range, domain: OrderedDomain) -> bool:
        """Whether the function may wrap round for one of the values."""
        first, last = domain.calendar_span()
        if self.below and (values.low is None or values.low < first):
            return True
        return self.above and (values.high is None or values.high > last)


def wraps(function: str, domain: OrderedDomain, probes: Probes, settings: str = "") -> Wraps:
    """Ask at which ends `function`, SQL over `_hp_value`, wraps round. Both, until answered."""
    first, last = domain.calendar_span()
    points = {domain.least, domain.greatest, *(domain.ordinal(day * _DAY) for day in _DAYS)}
    below = sorted(point for point in points if domain.least <= point < first)
    above = sorted(point for point in points if last < point <= domain.greatest)
    results = (
        f"arrayMap(_hp_value -> {function}, {domain.values(side)})"
        for side in ([*below, first], [last, *above])
    )
    tests = ", ".join(f"arraySort({each}) != {each}" for each in results)
    rows = probes.ask(f"SELECT {tests}{settings}")
    return Wraps(rows[0][0] != 0, rows[0][1] != 0) if rows else Wraps(True, True)


def is_within_calendar(snapshot: Snapshot, column: str, domain: OrderedDomain) -> bool:
    """Whether the files' statistics show that no value lies beyond the calendar span."""
    first, last = domain.calendar_span()
    for file in snapshot.files:
        if column not in file.spans:
            return False
        low, high = map(domain.ordinal, file.spans[column])
        if low < first or high >= last:
            return False
    return True
