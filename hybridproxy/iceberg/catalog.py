"""PyIceberg's catalogs and tables. These calls block, and the first one imports PyIceberg."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hybridproxy.config.schema import Config
from hybridproxy.config.tables import IcebergRef
from hybridproxy.errors import HybridError

if TYPE_CHECKING:
    from pyiceberg.catalog import Catalog
    from pyiceberg.table import Table

_opened: dict[str, tuple[dict[str, str], Catalog]] = {}
_opening: dict[str, threading.Lock] = {}


def open_catalog(config: Config, name: str) -> Catalog:
    from pyiceberg.catalog import load_catalog

    properties = config.catalogs.get(name)
    if properties is None:
        raise HybridError(f"The catalog {name} is not in this file.")
    with _opening.setdefault(name, threading.Lock()):
        if name not in _opened or _opened[name][0] != properties:
            try:
                catalog = load_catalog(name, **_nested(properties))
            except Exception:
                # A new SQL catalog fails once if another process creates its tables just then.
                catalog = load_catalog(name, **_nested(properties))
            _opened[name] = properties, catalog
        return _opened[name][1]


def load_table(config: Config, reference: IcebergRef) -> Table | None:
    """None if it does not exist."""
    from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError

    try:
        return open_catalog(config, reference.catalog).load_table(reference.table)
    except (NoSuchTableError, NoSuchNamespaceError):
        return None


def current_metadata(config: Config, reference: IcebergRef) -> str | None:
    """Where the last commit's metadata lies."""
    if (known := all_metadata(config, reference.catalog)) is not None:
        return known.get(reference.table)
    table = load_table(config, reference)
    return table.metadata_location if table else None


def all_metadata(config: Config, name: str) -> dict[str, str] | None:
    """By table. Only a SQL catalog tells, and it needs no read from storage."""
    catalog = open_catalog(config, name)
    if type(catalog).__name__ != "SqlCatalog":
        return None
    from sqlalchemy import text

    statement = text(
        "SELECT table_namespace, table_name, metadata_location FROM iceberg_tables "
        "WHERE catalog_name = :catalog"
    )
    with catalog.engine.connect() as connection:  # type: ignore[attr-defined]
        rows = connection.execute(statement, {"catalog": catalog.name})
        return {f"{namespace}.{table}": location for namespace, table, location in rows}


def _nested(properties: Mapping[str, str]) -> dict[str, Any]:
    """The file's nested keys arrive with dots. PyIceberg wants these sections as mappings."""
    found: dict[str, Any] = {}
    for key, value in properties.items():
        *path, last = key.split(".") if key.startswith(("ssl.", "auth.")) else [key]
        section = found
        for step in path:
            section = section.setdefault(step, {})
        section[last] = {"true": True, "false": False}.get(value, value) if path else value
    return found
