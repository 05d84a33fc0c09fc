"""How far the lake lags behind the hot table, under `export_after`."""

from __future__ import annotations

from hybridproxy.config.tables import TICKS_PER_SECOND, TableConfig
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.status.model import ExportStatus

_HOUR = 3600


def export_status(table: TableConfig, definition: Definition, now: float) -> ExportStatus | None:
    if not (period := table.export_period):
        return None
    [name] = table.lake_watermarks
    watermark = definition.watermarks.get(name)
    if not watermark or watermark.number is None:
        return None
    seconds = watermark.number / TICKS_PER_SECOND[table.time_unit or "seconds"]
    step = 1 if period.unit == "hour" else 24  # by which the watermark moves
    # A date counts as its midnight in UTC, which is up to half a day from the server's.
    slack = 12 if watermark.type.startswith("Date") and "Time" not in watermark.type else 0
    usual = (period.hours + step + slack) * _HOUR
    return ExportStatus(watermark.value, max(now - seconds, 0), usual)
