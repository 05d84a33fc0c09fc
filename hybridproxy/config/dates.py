"""Dates and times as people type them. The year comes first, so that nothing is guessed."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta, timezone
from typing import NamedTuple

_YEAR_FIRST = re.compile(
    r"""(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)
    (?:(?:T|\s+)(?P<hour>\d\d?):(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:[.,](?P<fraction>\d+))?)?
       \s*(?P<zone>Z|UTC|(?P<sign>[-+])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?)?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})\b.*|\d\d?/\d\d?/\d\d\b.*", re.ASCII)


class Moment(NamedTuple):
    when: datetime  # whole seconds; naive unless a zone was typed
    fraction: str  # the digits after the point, without trailing zeros
    has_time: bool


def parse_moment(text: str) -> Moment | None:
    """Read a date or a time. None if it looks like neither. Raises ValueError for a bad one."""
    text = text.strip()
    if year_last := _YEAR_LAST.fullmatch(text):
        raise ValueError(f"{text} is ambiguous. Put the year first: {_possible_dates(year_last)}")
    found = _YEAR_FIRST.fullmatch(text)
    if not found:
        return None
    year, month, day, hour, minute, second = (
        int(found[part] or 0) for part in ("year", "month", "day", "hour", "minute", "second")
    )
    try:
        when = datetime(year, month, day, hour, minute, second, tzinfo=_zone(found))
    except ValueError as error:
        raise ValueError(f"{text} is not in the calendar: {error}") from None
    return Moment(when, (found["fraction"] or "").rstrip("0"), found["hour"] is not None)


def _zone(found: re.Match[str]) -> timezone | None:
    if not found["sign"]:
        return UTC if found["zone"] else None
    offset = timedelta(hours=int(found["hours"]), minutes=int(found["minutes"] or 0))
    return timezone(-offset if found["sign"] == "-" else offset)


def _possible_dates(found: re.Match[str]) -> str:
    if not found[4]:
        return "YYYY-MM-DD"
    one, other = int(found[1]), int(found[3])
    readings = {f"{found[4]}-{m:02}-{d:02}" for m, d in [(one, other), (other, one)] if m <= 12}
    return " or ".join(sorted(readings)) or "YYYY-MM-DD"
