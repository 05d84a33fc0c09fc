"""Where `keep_hot` and `export_after` want a watermark, and which rows `keep_total` lets go."""

from __future__ import annotations

import calendar
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from hybridproxy.config.amounts import Period
from hybridproxy.config.tables import TICKS_PER_SECOND, TableConfig
from hybridproxy.ledger.state import Ledger
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.succession import Former
from hybridproxy.tables.watermarks import Watermark


def due_value(
    definition: Definition, name: str, period: Period, now: float, unit: str | None = None
) -> str:
    """Never back."""
    due = _start_of(definition, name, period, now, unit)
    return _later(definition.as_served.watermarks[name], due)


def due_export(definition: Definition, table: TableConfig, now: float) -> str:
    """The value below which `export_after` wants the lake to have every row."""
    [name], period = table.lake_watermarks, table.export_period
    assert period
    watermark = definition.watermarks[name]
    if period.unit == "hour" and parse_type(watermark.type).is_date:
        now += 86_400  # a date does not tell a row's hour, so each is exported when it is found
    return _later(
        watermark, _start_of(definition, name, period, now, table.time_unit, "export_after")
    )


def may_leave_the_disk(definition: Definition, table: TableConfig | None, now: float) -> Definition:
    """With the watermark that bounds a trim. What is exported ahead stays for `keep_hot`."""
    served = definition.as_served
    if not table or not table.export_after or not table.hot_period:
        return served
    [name] = table.lake_watermarks
    due = _start_of(definition, name, table.hot_period, now, table.time_unit)
    return (
        served.moved(name, due.value) if due and due.key < served.watermarks[name].key else served
    )


def _later(watermark: Watermark, due: Watermark | None) -> str:
    return due.value if due and due.key > watermark.key else watermark.value


def is_upkeep_due(table: TableConfig, ledger: Ledger, now: float) -> bool:
    """Daily, or as often as snapshots expire. The ledger tells, whichever proxy ran it last."""
    period = 86_400 if table.keep_snapshots is None else min(86_400, table.keep_snapshots)
    return table.has_upkeep and now - (ledger.last_upkeep or 0) >= period


def is_past_keeping(table: TableConfig, former: Former, now: float) -> bool:
    """Whether the lake of a table that was dropped may be deleted."""
    return former.is_dropped and now - former.at > table.snapshots_kept


def past_retention(definition: Definition, table: TableConfig, now: float) -> str:
    """True of the rows that are older than `keep_total`. Empty if there can be none."""
    if not (period := table.total_period):
        return ""
    [name] = table.lake_watermarks
    start = _start_of(definition, name, period, now, table.time_unit, "keep_total")
    if start and not start.subject:
        problem = f"keep_total needs a predicate that compares a column with {{{name}}}."
        raise TableError(definition.name, problem, "keep_total")
    return f"({start.subject}) < {start.literal}" if start else ""


def _start_of(
    definition: Definition,
    name: str,
    period: Period,
    now: float,
    unit: str | None,
    key: str = "keep_hot",
) -> Watermark | None:
    """The start of the day, or for hours of the hour, in which the period begins."""
    watermark = definition.watermarks[name]
    kind = parse_type(watermark.type)
    if not (kind.is_date or kind.is_time or (kind.is_integer and unit)):
        problem = f"{key} needs a date or a time, but {name} is of type {watermark.type}."
        if kind.is_integer:
            problem += " If it counts time since 1970, say in what: time_unit: seconds"
        raise TableError(definition.name, problem, key)
    zone = ZoneInfo(watermark.zone or definition.timezone)
    try:
        start = _before(datetime.fromtimestamp(int(now), zone), period).replace(minute=0, second=0)
        if kind.is_date or period.unit != "hour":
            start = start.replace(hour=0, fold=0)
        if kind.is_integer and unit:
            return watermark.at(str(max(int(start.timestamp()), 0) * TICKS_PER_SECOND[unit]))
        return watermark.at(f"{start:%Y-%m-%d}" if kind.is_date else f"{start:%Y-%m-%d %H:%M:%S%z}")
    except (ValueError, OverflowError):  # before the type's first day
        return None


def _before(now: datetime, period: Period) -> datetime:
    if period.unit == "hour":
        return (now.astimezone(UTC) - timedelta(hours=period.count)).astimezone(now.tzinfo)
    if period.unit in ("day", "week"):
        return now - timedelta(days=period.count * (7 if period.unit == "week" else 1))
    months = period.count * (12 if period.unit == "year" else 1)
    year, month = divmod(now.year * 12 + now.month - 1 - months, 12)
    return now.replace(year, month + 1, min(now.day, calendar.monthrange(year, month + 1)[1]))
