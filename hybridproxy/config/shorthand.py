"""Spell out what the file says in short: `defaults`, `tier_by` and nested catalog properties."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from hybridproxy.config.base import KeyProblem
from hybridproxy.config.fragments import parse_table_name
from hybridproxy.model import TableName
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.quote import readable

MAX_TABLES = 1000
_OFF = "never"  # takes a default period away from one table
_PERIODS = ("keep_hot", "export_after", "keep_total")


def lake_name(name: TableName) -> str:
    return ".".join(re.sub(r"\W", "_", part, flags=re.ASCII) for part in name)


def spell_out(file: dict[str, Any]) -> dict[str, Any]:
    """What is not a mapping where one belongs is left for the schema to refuse."""
    tables, defaults, catalogs = (_mapping(file.get(k)) for k in ("tables", "defaults", "catalogs"))
    if len(tables) > MAX_TABLES:
        problem = f"has {len(tables):,} tables, and a proxy serves at most {MAX_TABLES:,}"
        raise KeyProblem(problem, "tables")
    catalog = defaults.get("catalog") or (next(iter(catalogs)) if len(catalogs) == 1 else None)
    shared = {key: value for key, value in defaults.items() if key != "catalog"}
    spelled = dict(file)
    if tables:
        spelled["tables"] = {
            key: _table(key, each, shared, catalog) for key, each in tables.items()
        }
    if catalogs:
        spelled["catalogs"] = {
            name: dict(_dotted(each)) if isinstance(each, dict) else each
            for name, each in catalogs.items()
        }
    return spelled


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _dotted(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _table(key: str, entry: object, shared: dict[str, Any], catalog: str | None) -> object:
    if not isinstance(entry, dict):
        return entry
    entry = {
        name: value for name, value in entry.items() if value is not None or name not in shared
    }
    if (
        isinstance(column := entry.get("tier_by"), str)
        and column
        and (name := parse_table_name(key))
    ):
        if entry.get("segments"):
            raise KeyProblem("give either tier_by or segments", "tables", key, "tier_by")
        if not catalog:
            raise KeyProblem("needs one catalog, or defaults.catalog", "tables", key, "tier_by")
        if "hot_from" not in _mapping(entry.get("watermarks")):
            raise KeyProblem("needs hot_from under watermarks", "tables", key, "tier_by")
        subject, lake = readable(unquote(column)), {"catalog": catalog, "table": lake_name(name)}
        entry["segments"] = [
            {"name": "hot", "source": key, "where": f"{subject} >= {{hot_from}}"},
            {"name": "cold", "iceberg": lake, "where": f"{subject} < {{hot_from}}"},
        ]
    segments = entry["segments"] if isinstance(entry.get("segments"), list) else []
    if any("iceberg" in _mapping(segment) for segment in segments):
        entry = shared | entry
    return {name: value for name, value in entry.items() if name not in _PERIODS or value != _OFF}
