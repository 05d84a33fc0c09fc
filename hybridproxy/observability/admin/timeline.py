"""Where a table's segments and watermarks lie on one axis, in percent of its width."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from hybridproxy.tables.status.model import SegmentStatus, TableStatus

MAX_TICKS = 8
_MARGIN = 1.5
_THINNEST = 0.4
_LABEL_WIDTH = 45  # marks closer than this take turns on different lines
_DAY = 86400
_YEAR_1, _YEAR_9999 = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (1, 9999))
_CLOCK_STEPS = (1, 10, 60, 600, 3600, 3 * 3600, 6 * 3600, _DAY, 2 * _DAY, 7 * _DAY, 14 * _DAY)
_MONTH_STEPS = (1, 2, 3, 6, 12, 24, 60, 120, 240, 600, 1200, 6000, 24000)


class Bar(NamedTuple):
    x: float
    width: float


class Lane(NamedTuple):
    segment: SegmentStatus
    stored: Bar | None
    served: Bar | None  # what is stored outside it is overlap: another segment answers for it


class Tick(NamedTuple):
    x: float
    label: str


class Mark(NamedTuple):
    x: float
    label: str
    wished: bool
    line: int


class _Point(NamedTuple):
    number: float
    label: str
    wished: bool


@dataclass(frozen=True)
class Timeline:
    axis: str  # the column, or nothing where the bars count rows
    lanes: list[Lane]
    marks: list[Mark]
    ticks: list[Tick]


def lay_out(table: TableStatus) -> Timeline:
    kind = table.watermarks[0].type if table.watermarks else ""
    # The last day, or the last integer, is whole: it reaches to the next.
    if kind in ("Date", "Date32"):
        unit = _DAY
    elif "DateTime64" in kind:
        unit = 0
    else:
        unit = 1
    ends: list[float] = []
    for segment in table.segments:
        if segment.first_number is not None and segment.last_number is not None:
            ends += [segment.first_number, segment.last_number + unit]
    if not table.axis or not ends or not 0 < max(ends) - min(ends) < math.inf:
        return _by_rows(table)
    points = [_within_sight(point, min(ends), max(ends)) for point in _watermarks(table)]
    ends += [point.number for point in points]
    low, high = min(ends), max(ends)

    def place(number: float) -> float:
        return round(_MARGIN + (100 - 2 * _MARGIN) * (number - low) / (high - low), 2)

    def bar(first: float | None, last: float | None) -> Bar | None:
        if first is None or last is None:
            return None
        return Bar(place(first), max(_THINNEST, round(place(last + unit) - place(first), 2)))

    lanes = [
        Lane(
            s, bar(s.first_number, s.last_number), bar(s.served_first_number, s.served_last_number)
        )
        for s in table.segments
    ]
    ticks = _time_ticks(low, high) if "Date" in kind else _number_ticks(low, high)
    return Timeline(
        table.axis,
        lanes,
        _stacked(points, place),
        [Tick(place(number), label) for number, label in ticks if low <= number <= high],
    )


def _by_rows(table: TableStatus) -> Timeline:
    most = max([1, *(segment.rows or 0 for segment in table.segments)])

    def bar(rows: int | None) -> Bar | None:
        return Bar(0, max(_THINNEST, round(100 * rows / most, 2))) if rows else None

    return Timeline("", [Lane(s, bar(s.rows), bar(s.served_rows)) for s in table.segments], [], [])


def _watermarks(table: TableStatus) -> Iterator[_Point]:
    for mark in table.watermarks:
        # A date and a tenant's number share no axis.
        if ("Date" in mark.type) != ("Date" in table.watermarks[0].type):
            continue
        if mark.published_number is not None:
            yield _Point(mark.published_number, f"{mark.name} {mark.published}", False)
        if mark.wished_number is not None and mark.state in ("held", "pending"):
            yield _Point(mark.wished_number, f"{mark.state} {mark.wished}", True)


def _within_sight(point: _Point, first: float, last: float) -> _Point:
    """Move a point that lies far from the data to its edge, with an arrow.

    A new table's watermark is in 1970. Drawn to scale, it would leave the data a sliver.
    """
    if point.number < first - (last - first):
        return point._replace(number=first, label=f"← {point.label}")
    if point.number > last + (last - first):
        return point._replace(number=last, label=f"{point.label} →")
    return point


def _stacked(points: list[_Point], place: Callable[[float], float]) -> list[Mark]:
    marks: list[Mark] = []
    for number, label, wished in sorted(points):
        taken = {mark.line for mark in marks if place(number) - mark.x < _LABEL_WIDTH}
        line = next(line for line in itertools.count() if line not in taken)
        marks.append(Mark(place(number), label, wished, line))
    return marks


def _multiples(low: float, high: float, step: int) -> range:
    return range(math.ceil(low / step) * step, math.floor(high) + 1, step)


def _number_ticks(low: float, high: float) -> list[tuple[float, str]]:
    steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    step = next(step for step in steps if (high - low) / step < MAX_TICKS - 2)
    return [(n, f"{n:,}" if abs(n) < 1e9 else f"{n:.4g}") for n in _multiples(low, high, step)]


def _time_ticks(low: float, high: float) -> list[tuple[float, str]]:
    for step in _CLOCK_STEPS:
        if (high - low) / step < MAX_TICKS:
            if step >= _DAY:
                form = "%d %b"
            elif step >= 60:
                form = "%d %b %H:%M"
            else:
                form = "%H:%M:%S"
            return [(n, f"{_moment(n):{form}}") for n in _multiples(low, high, step)]
    first, last = (moment.year * 12 + moment.month - 1 for moment in (_moment(low), _moment(high)))
    step = next(step for step in _MONTH_STEPS if (last - first) / step < MAX_TICKS)
    months = [datetime(n // 12, n % 12 + 1, 1, tzinfo=UTC) for n in _multiples(first, last, step)]
    form = "%Y" if step >= 12 else "%b %Y"
    return [(month.timestamp(), f"{month:{form}}") for month in months]


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(max(seconds, _YEAR_1), _YEAR_9999), UTC)
