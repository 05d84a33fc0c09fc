"""PyIceberg's catalogs and tables. These calls block, and the first one imports PyIceberg."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from hybridproxy.config.schema import Config
from hybridproxy.config.tables import IcebergRef
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.threads import within

if TYPE_CHECKING:
    from pyiceberg.catalog import Catalog
    from pyiceberg.table import Table

CALL_SECONDS = 60.0
_CALLS = (
    *("load_table", "commit_table", "create_table", "drop_table", "register_table"),
    *("table_exists", "rename_table", "create_namespace_if_not_exists"),
)
# For each request, which is tried three times. The second counts only time in which no byte moves.
STORAGE_DEADLINES = {"s3.connect-timeout": "5", "s3.request-timeout": "20"}

_opened: dict[str, tuple[dict[str, str], Catalog]] = {}
_opening: dict[str, threading.Lock] = {}


def open_catalog(config: Config, name: str) -> Catalog:
    properties = config.catalogs.get(name)
    if properties is None:
        raise HybridError(f"The catalog {name} is not in this file.")
    with _opening.setdefault(name, threading.Lock()):
        if name not in _opened or _opened[name][0] != properties:
            try:
                catalog = _open(name, properties)
            except TimeoutError:
                raise
            except Exception:
                # A new SQL catalog fails once if another process creates its tables just then.
                catalog = _open(name, properties)
            _opened[name] = properties, catalog
        return _opened[name][1]


def _open(name: str, properties: Mapping[str, str]) -> Catalog:
    """PyIceberg gives no call a deadline, and its tables call their catalog by themselves."""
    from pyiceberg.catalog import load_catalog

    nested = _nested({**STORAGE_DEADLINES, **properties})
    catalog = within(CALL_SECONDS, lambda: load_catalog(name, **nested))
    for method in _CALLS:
        setattr(catalog, method, partial(_call, catalog, method))
    # So that a REST call which was given up also ends, and frees its thread.
    if session := getattr(catalog, "_session", None):
        session.request = partial(session.request, timeout=2 * CALL_SECONDS)
    return catalog


def _call(catalog: Catalog, method: str, *arguments: Any, **options: Any) -> Any:
    from pyiceberg.table import Table

    from hybridproxy.iceberg.vended import RenewingFileIO, has_vended_keys

    call = partial(getattr(type(catalog), method), catalog, *arguments, **options)
    result = within(CALL_SECONDS, call)
    if isinstance(result, Table) and has_vended_keys(catalog, result.io):
        load = partial(type(catalog).load_table, catalog, result.name())
        result.io = RenewingFileIO(result.io, lambda: within(CALL_SECONDS, load).io)
    return result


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
