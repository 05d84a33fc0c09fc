"""Expire snapshots, and then delete the files that only they had. Everything here blocks.

The commit comes first, and lists the snapshots' manifest lists in the ledger. So a file is deleted
only once nothing can reach it, and the next run finishes a clean-up that was cut short.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from pydantic import PrivateAttr
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.manifest import read_manifest_list
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import Table
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.table.update import AssertTableUUID, RemoveSnapshotsUpdate
from pyiceberg.utils.properties import property_as_bool

from hybridproxy.errors import HybridError
from hybridproxy.iceberg.manifests import reference_to
from hybridproxy.iceberg.side_files import listed
from hybridproxy.iceberg.storage import spellings
from hybridproxy.iceberg.table import FILE_PREFIX, ContendedError, IcebergTable, StagedChange
from hybridproxy.ledger.lake_events import ExpiryEnded, ExpiryRefused, SnapshotsExpired

_IN_FLIGHT_SECONDS = 86_400  # another writer's manifest is written before it is committed
_SNAPSHOTS_AT_ONCE = 1000  # which bounds the size of the ledger
_ATTEMPTS = 5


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
    expired, refusals = Expired(), 0
    while True:
        lake.refresh()
        _clean_up(lake, expired)
        doomed = _superseded(lake.table, before, pinned)[:_SNAPSHOTS_AT_ONCE]
        if not doomed:
            return expired
        try:
            _remove(lake, doomed)
        except ContendedError:
            refusals += 1
            if refusals == _ATTEMPTS:
                raise
        else:
            expired.snapshots += len(doomed)


def _superseded(table: Table, before: float, pinned: Collection[int]) -> list[Snapshot]:
    kept = {*pinned, *(ref.snapshot_id for ref in table.metadata.refs.values())}
    log = table.metadata.snapshot_log
    superseded = {one.snapshot_id: later.timestamp_ms for one, later in itertools.pairwise(log)}
    return [
        each
        for each in table.snapshots()
        if each.snapshot_id not in kept
        and superseded.get(each.snapshot_id, each.timestamp_ms) < before * 1000
    ]


class _Unreferenced(AssertTableUUID):
    """No tag or branch names one of the snapshots, or removing it would remove that too.

    Catalogs whose commits PyIceberg makes itself check this. The REST protocol has no such
    requirement, and a REST catalog is sent that of the base class.
    """

    _snapshots: frozenset[int] = PrivateAttr(default=frozenset())

    def validate(self, base_metadata: TableMetadata | None) -> None:  # type: ignore[override]
        super().validate(base_metadata)
        if base_metadata and (names := _references_to(base_metadata, self._snapshots)):
            raise CommitFailedException(f"{min(names)} names a snapshot that was to expire")


def _references_to(metadata: TableMetadata, snapshots: Collection[int]) -> list[str]:
    return [name for name, ref in metadata.refs.items() if ref.snapshot_id in snapshots]


def _remove(lake: IcebergTable, doomed: list[Snapshot]) -> None:
    table, ledger = lake.table, lake.ledger
    ids = frozenset(each.snapshot_id for each in doomed)
    planned_on, exported = table.metadata_location, ledger.snapshot
    unreferenced = _Unreferenced(uuid=table.metadata.table_uuid)
    unreferenced._snapshots = ids
    removal = RemoveSnapshotsUpdate.model_validate({"snapshot-ids": sorted(ids)})
    head, ancestor = table.current_snapshot(), exported
    if head and exported and exported.id in ids:
        ancestor = reference_to(head)
    ledger.apply(SnapshotsExpired([each.manifest_list for each in doomed], ancestor))
    parent = table.metadata.current_snapshot_id
    try:
        lake.commit(StagedChange((removal,), parent, requirements=(unreferenced,)))
    except ContendedError:
        ledger.apply(ExpiryRefused(exported))
        raise
    _spare_late_references(lake, planned_on, ids)


def _spare_late_references(lake: IcebergTable, planned_on: str, ids: Collection[int]) -> None:
    """A REST catalog drops, with its snapshot, a tag that was made just before our commit."""
    table = lake.table
    earlier = [entry.metadata_file for entry in reversed(table.metadata.metadata_log)]
    for location in itertools.takewhile(lambda each: each != planned_on, earlier):
        metadata = FromInputFile.table_metadata(table.io.new_input(location))
        if names := _references_to(metadata, ids):
            lake.ledger.apply(ExpiryEnded())
            lake.save()
            raise HybridError(
                f"{min(names)} of {lake.name} was made just as its snapshot expired, and the "
                f"catalog has dropped it. No file was deleted, and {location} still describes it."
            )


def _clean_up(lake: IcebergTable, expired: Expired) -> None:
    """Delete what the ledger's expired snapshots reach, and no snapshot of the table does."""
    table = lake.table
    if not lake.ledger.expired:
        return
    if property_as_bool(table.properties, "gc.enabled", True):
        live = _reachable(table, [each.manifest_list for each in table.snapshots()])
        lists = [path for path in lake.ledger.expired if path not in live.metadata]
        old = _reachable(table, lists, half_deleted=True)
        owned = _own_folder(table)
        in_use = {each for path in live.data for each in spellings(path)}
        for path, size in old.data.items():
            if path.startswith(owned) and path not in in_use:
                lake.delete(path)
                expired.files += 1
                expired.size += size
        # In this order, what is left always leads a rerun to the rest.
        for path in [*(old.metadata - live.metadata - set(lists)), *lists]:
            lake.delete(path)
    lake.ledger.apply(ExpiryEnded())


def _own_folder(table: Table) -> tuple[str, ...]:
    """A file elsewhere was only registered here, and gc.enabled=false says the same of them all."""
    return tuple(f"{each}/" for each in spellings(table.location().rstrip("/")))


def delete_all_snapshots(lake: IcebergTable) -> None:
    """For a table that is about to be dropped. What is left always leads a rerun to the rest."""
    table = lake.table
    lists = [*lake.ledger.expired, *(each.manifest_list for each in table.snapshots())]
    files = _reachable(table, lists, half_deleted=True)
    data = [path for path in files.data if path.startswith(_own_folder(table))]
    earlier = [entry.metadata_file for entry in table.metadata.metadata_log]
    for path in [*data, *(files.metadata - set(lists)), *lists, *earlier]:
        lake.delete(path)


def delete_old_metadata(
    lake: IcebergTable, before: float, pinned: Collection[str], now: float
) -> None:
    """Metadata files that nothing reads, and the manifests of commits that never happened."""
    table = lake.table
    if not property_as_bool(table.properties, "gc.enabled", True):
        return
    live = _reachable(table, [each.manifest_list for each in table.snapshots()], with_data=False)
    needed = {*pinned, table.metadata_location, *live.metadata}
    names = {path.rpartition("/")[2] for path in needed}
    folder = table.metadata_location.rpartition("/")[0]
    for location, name, file in listed(table.io, folder, r".*\.(metadata\.json|avro)$"):
        limit = min(before, now - _IN_FLIGHT_SECONDS) if name[1] == "avro" else before
        if file.base_name not in names and file.mtime and file.mtime.timestamp() < limit:
            lake.delete(location)


@dataclass
class _Reachable:
    metadata: set[str] = field(default_factory=set)  # manifest lists and manifests
    data: dict[str, int] = field(default_factory=dict)  # the sizes of data and delete files


def _reachable(
    table: Table, manifest_lists: Iterable[str], with_data: bool = True, half_deleted: bool = False
) -> _Reachable:
    """With `half_deleted`, a manifest or a list that is missing is passed over."""
    found, manifests = _Reachable(), {}
    tolerated = [FileNotFoundError] if half_deleted else []
    for path in manifest_lists:
        found.metadata.add(path)
        with contextlib.suppress(*tolerated):
            for manifest in read_manifest_list(table.io.new_input(path)):
                manifests[manifest.manifest_path] = manifest
    found.metadata.update(manifests)
    if not with_data:
        return found
    for manifest in manifests.values():
        with contextlib.suppress(*tolerated):
            for entry in manifest.fetch_manifest_entry(table.io):
                found.data[entry.data_file.file_path] = entry.data_file.file_size_in_bytes
    return found
