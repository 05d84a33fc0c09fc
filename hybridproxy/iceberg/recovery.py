"""The two ways on for an Iceberg table that has gone back in time. Everything here blocks."""

from __future__ import annotations

from pyiceberg.catalog import Catalog

from hybridproxy.errors import HybridError
from hybridproxy.iceberg.manifests import ancestry_of
from hybridproxy.iceberg.storage import Commit
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.turn import expect_another_ledger
from hybridproxy.ledger.lake_events import LakeAccepted


def accept_current(lake: IcebergTable, now: float) -> None:
    """In the ledger, for its next commit."""
    snapshot = next(iter(ancestry_of(lake.table).snapshots), None)
    lake.ledger.apply(LakeAccepted(snapshot, lake.contents().data.keys(), now))


def return_to(catalog: Catalog, name: str, lake: IcebergTable | None, good: Commit | None) -> None:
    """`good` is the last state that a view read. The ledger may know of a later one."""
    wanted = [lake.ledger.snapshot] if lake and lake.ledger.snapshot else []
    wanted += good.ancestry.snapshots[:1] if good else ()
    latest = max(wanted, key=lambda snapshot: snapshot[1:], default=None)
    if lake and latest and lake.table.snapshot_by_id(latest.id):  # it was a rollback
        lake.table.manage_snapshots().set_current_snapshot(latest.id).commit()
        return
    if not good:
        raise HybridError(
            f"The verified snapshot of {name} has expired. Restore the catalog and the files from "
            "a backup, or accept the lake with --keep current."
        )
    expect_another_ledger(catalog.name, name)
    if lake:
        catalog.drop_table(name)  # its files stay
    catalog.create_namespace_if_not_exists(name.rpartition(".")[0])
    catalog.register_table(name, good.snapshot.metadata_location)
