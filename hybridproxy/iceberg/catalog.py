"""PyIceberg's catalogs and tables. These calls block, and the first one imports PyIceberg."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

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
                catalog = load_catalog(name, **properties)
            except Exception:
                # A new SQL catalog fails once if another process creates its tables just then.
                catalog = load_catalog(name, **properties)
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
    """Where the last commit's metadata lies. A SQL catalog tells without a read from storage."""
    catalog = open_catalog(config, reference.catalog)
    if type(catalog).__name__ != "SqlCatalog":
        table = load_table(config, reference)
        return table.metadata_location if table else None
    from sqlalchemy import text

    namespace, _, name = reference.table.rpartition(".")
    statement = text(
        "SELECT metadata_location FROM iceberg_tables "
        "WHERE catalog_name = :catalog AND table_namespace = :namespace AND table_name = :name"
    )
    with catalog.engine.connect() as connection:  # type: ignore[attr-defined]
        values = {"catalog": catalog.name, "namespace": namespace, "name": name}
        location: str | None = connection.execute(statement, values).scalar()
    return location
