"""Expire snapshots, and delete the files that only they had. Everything here blocks."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.utils.properties import property_as_bool

from hybridproxy.iceberg.manifests import reference_to
from hybridproxy.iceberg.storage import spellings
from hybridproxy.iceberg.table import FILE_PREFIX, IcebergTable

_IN_FLIGHT_SECONDS = 86_400  # another writer's manifest is written before it is committed


@dataclass
class Expired:
    snapshots: int = 0
    files: int = 0
    size: int = 0


def foreign_references(lake: IcebergTable) -> list[str]:
    refs = lake.table.metadata.refs
    return sorted(name for name in refs if name != "main" and not name.startswith(FILE_PREFIX))


def expire_snapshots(lake: IcebergTable, before: float, pinned: Collection[int]) -> Expired:
    """Those that were superseded before a time, unless a view, a tag or a branch holds them."""
    table = lake.table
    kept = {*pinned, *(ref.snapshot_id for ref in table.metadata.refs.values())}
    log = table.metadata.snapshot_log
    superseded = {one.snapshot_id: later.timestamp_ms for one, later in itertools.pairwise(log)}
    doomed = [
        each
        for each in table.snapshots()
        if each.snapshot_id not in kept
        and superseded.get(each.snapshot_id, each.timestamp_ms) < before * 1000
    ]
    if not doomed:
        return Expired()
    ids = {each.snapshot_id for each in doomed}
    metadata, data = _reachable(table, [s for s in table.snapshots() if s.snapshot_id not in ids])
    old_metadata, old_data = _reachable(table, doomed)
    # A file elsewhere was only registered here, and gc.enabled=false says the same of them all.
    root = table.location().rstrip("/")
    owned = tuple(f"{each}/" for each in spellings(root))
    deletes = property_as_bool(table.properties, "gc.enabled", True)
    in_use = {each for path in data for each in spellings(path)}
    files = {
        path: size
        for path, size in old_data.items()
        if deletes and path.startswith(owned) and path not in in_use
    }
    # Data files go first: after the commit, nothing would tell a rerun of them.
    for path in files:
        lake.delete(path)
    if (head := table.current_snapshot()) and lake.ledger.snapshot:
        lake.ledger.snapshot = (
            lake.ledger.snapshot if lake.ledger.snapshot.id not in ids else reference_to(head)
        )
    table.maintenance.expire_snapshots().by_ids(sorted(ids)).commit()
    table.refresh()
    for path in old_metadata - metadata if deletes else ():
        lake.delete(path)
    return Expired(len(doomed), len(files), sum(files.values()))


def delete_old_metadata(
    lake: IcebergTable, before: float, pinned: Collection[str], now: float
) -> None:
    """Metadata files that nothing reads, and the manifests of commits that never happened."""
    table = lake.table
    if not property_as_bool(table.properties, "gc.enabled", True):
        return
    needed = {*pinned, table.metadata_location, *_reachable(table, table.snapshots(), False)[0]}
    names = {path.rpartition("/")[2] for path in needed}
    folder = table.metadata_location.rpartition("/")[0]
    for location, name, file in lake.listed(folder, r".*\.(metadata\.json|avro)$"):
        limit = min(before, now - _IN_FLIGHT_SECONDS) if name[1] == "avro" else before
        if file.base_name not in names and file.mtime and file.mtime.timestamp() < limit:
            lake.delete(location)


def _reachable(
    table: Table, snapshots: Iterable[Snapshot], with_data: bool = True
) -> tuple[set[str], dict[str, int]]:
    """Their manifest lists and manifests, and the sizes of their data and delete files."""
    metadata: set[str] = set()
    data: dict[str, int] = {}
    for snapshot in snapshots:
        metadata.add(snapshot.manifest_list)
        for manifest in snapshot.manifests(table.io):
            if manifest.manifest_path not in metadata and with_data:
                entries = manifest.fetch_manifest_entry(table.io)
                data |= {e.data_file.file_path: e.data_file.file_size_in_bytes for e in entries}
            metadata.add(manifest.manifest_path)
    return metadata, data
