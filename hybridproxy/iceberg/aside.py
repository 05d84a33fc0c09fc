"""Set an Iceberg table aside under another name, and delete it at last. Everything here blocks.

A renamed table keeps its folder. A marker there keeps the next table of its name out.
"""

from __future__ import annotations

import secrets

from pyiceberg.catalog import Catalog
from pyiceberg.table import Table
from pyiceberg.utils.properties import property_as_bool

from hybridproxy.errors import HybridError
from hybridproxy.iceberg import side_files
from hybridproxy.iceberg.expiry import delete_all_snapshots, foreign_references
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.turn import expect_another_ledger
from hybridproxy.ledger.field_map import NOTE


def rename(catalog: Catalog, old: str, new: str) -> None:
    """It does nothing if that has been done already."""
    if old == new or not catalog.table_exists(old):
        return
    if catalog.table_exists(new):
        raise HybridError(f"{old} cannot be renamed, since the Iceberg table {new} exists.")
    table = catalog.load_table(old)
    side_files.write(table.io, _marker(table), {"table_uuid": str(table.metadata.table_uuid)})
    catalog.create_namespace_if_not_exists(new.rpartition(".")[0])
    expect_another_ledger(catalog.name, new)
    catalog.rename_table(old, new)


def in_a_folder_of_its_own(catalog: Catalog, table: Table) -> Table:
    """For a table that has no snapshot yet. Upkeep would delete the files of another beside it."""
    marker = side_files.read(table.io, _marker(table))
    if not marker or marker["table_uuid"] == str(table.metadata.table_uuid):
        return table
    catalog.drop_table(table.name())
    side_files.delete(table.io, table.metadata_location)
    return catalog.create_table(
        table.name(),
        table.schema(),
        location=f"{table.location().rstrip('/')}-{secrets.token_hex(4)}",
        partition_spec=table.spec(),
        sort_order=table.sort_order(),
        properties={**table.properties, "format-version": str(table.format_version)},
    )


def purge(catalog: Catalog, name: str) -> bool:
    """Delete the table and its files, unless others have made it or have a claim on it."""
    if not catalog.table_exists(name):
        return True
    table = catalog.load_table(name)
    is_ours = all((field.doc or "").startswith(NOTE) for field in table.schema().fields)
    lake = IcebergTable(table)
    is_claimed = foreign_references(lake)
    if not is_ours or is_claimed or not property_as_bool(table.properties, "gc.enabled", True):
        return False
    # PyIceberg's purge_table drops the table first, so a kill would leave its rows for good.
    delete_all_snapshots(lake)
    catalog.drop_table(name)
    for location in (table.metadata_location, _marker(table)):
        side_files.delete(table.io, location)
    return True


def _marker(table: Table) -> str:
    return f"{table.location().rstrip('/')}/data/hybridproxy-owner.parquet"
