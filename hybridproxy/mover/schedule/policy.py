"""Where `keep_hot` wants a watermark to stand."""

from __future__ import annotations

import calendar
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from hybridproxy.config.tables import KeepHot
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.errors import TableError


def due_value(definition: Definition, name: str, period: KeepHot, now: float) -> str:
    """The start of the day, or for hours of the hour, in which the period begins. Never back."""
    watermark = definition.watermarks[name]
    kind = parse_type(watermark.type)
    if not (kind.is_date or kind.is_time):
        problem = f"keep_hot needs a date or a time, but {name} is of type {watermark.type}."
        raise TableError(definition.name, problem, "keep_hot")
    zone = ZoneInfo(watermark.zone or definition.timezone)
    by_hour = kind.is_time and period.unit == "hour"
    try:
        start = _before(datetime.fromtimestamp(now, zone), period).replace(minute=0, second=0)
        due = watermark.at(f"{start:%Y-%m-%d %H:%M:%S%z}" if by_hour else f"{start:%Y-%m-%d}")
    except (ValueError, OverflowError):  # before the type's first day
        return watermark.value
    return due.value if due.key > watermark.key else watermark.value


def _before(now: datetime, period: KeepHot) -> datetime:
    if period.unit == "hour":
        return (now.astimezone(UTC) - timedelta(hours=period.count)).astimezone(now.tzinfo)
    if period.unit in ("day", "week"):
        return now - timedelta(days=period.count * (7 if period.unit == "week" else 1))
    months = period.count * (12 if period.unit == "year" else 1)
    year, month = divmod(now.year * 12 + now.month - 1 - months, 12)
    return now.replace(year, month + 1, min(now.day, calendar.monthrange(year, month + 1)[1]))
