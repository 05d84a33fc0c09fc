"""The keys that define hybrid tables."""

from __future__ import annotations

from hybridproxy.config.base import Seconds, Section


class IcebergRef(Section):
    catalog: str
    table: str


class SegmentConfig(Section):
    name: str
    where: str
    source: str | None = None
    iceberg: IcebergRef | None = None


class TableConfig(Section):
    segments: list[SegmentConfig]
    watermarks: dict[str, str] = {}
    derived: dict[str, str] = {}
    keep_hot: str | None = None


class TableKeys(Section):
    tables: dict[str, TableConfig] = {}
    catalogs: dict[str, dict[str, str]] = {}
    trim_grace: Seconds = 600
