"""Read what one Iceberg commit holds. Blocking; imported only when a table has a catalog."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.conversions import from_bytes
from pyiceberg.manifest import DataFile as IcebergFile
from pyiceberg.manifest import DataFileContent, ManifestEntry
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table, TableProperties, snapshots
from pyiceberg.types import DateType, NestedField, TimestampType, TimestamptzType
from pyiceberg.utils.properties import property_as_bool

from hybridproxy.iceberg.storage import Ancestry, Commit, StoredField
from hybridproxy.ledger.encoding import decode
from hybridproxy.ledger.state import SnapshotRef
from hybridproxy.model import DataFile, Snapshot, digest

_DAY = 86_400_000_000


@dataclass(frozen=True)
class _File:
    data: DataFile
    is_data: bool
    lacks: tuple[str, ...]  # columns that were added after it was written
    has_null: tuple[str, ...]


class CommitReader:
    """For one table. Manifests never change, so each is read once."""

    def __init__(self) -> None:
        self._manifests: dict[tuple[str, int], list[_File]] = {}

    def read(self, table: Table) -> Commit:
        current, schema = table.current_snapshot(), table.schema()
        manifests = {}
        if current:
            for manifest in current.manifests(table.io):
                key = manifest.manifest_path, schema.schema_id
                manifests[key] = self._manifests.get(key) or list(
                    _files(table, manifest.fetch_manifest_entry(table.io))
                )
        self._manifests = manifests
        files = [file for group in manifests.values() for file in group if file.is_data]
        deletes = sorted(
            f.data.path for group in manifests.values() for f in group if not f.is_data
        )
        lacking: dict[str, list[str]] = {}
        for file in files:
            for column in file.lacks:
                lacking.setdefault(column, []).append(file.data.path.rpartition("/")[2])
        return Commit(
            location=table.location(),
            snapshot=Snapshot(
                table.metadata_location,
                tuple(file.data for file in files),
                digest(str(table.metadata.table_uuid), schema.schema_id, deletes),
                bool(deletes),
            ),
            has_snapshot=current is not None,
            lacking=lacking,
            with_null=frozenset(column for file in files for column in file.has_null),
            dates=frozenset(f.name for f in schema.fields if isinstance(f.field_type, DateType)),
            properties=dict(table.io.properties),
            uuid=str(table.metadata.table_uuid),
            updated_ms=table.metadata.last_updated_ms,
            ancestry=ancestry_of(table),
            fields={f.field_id: StoredField(f.name, f.doc or "") for f in schema.fields},
            ledger=decode(table.properties, ".".join(table.name())),
            deletes_metadata=property_as_bool(
                table.properties,
                TableProperties.METADATA_DELETE_AFTER_COMMIT_ENABLED,
                default=not isinstance(table.catalog, MetastoreCatalog),  # as Lakekeeper does
            ),
        )


def reference_to(snapshot: snapshots.Snapshot) -> SnapshotRef:
    return SnapshotRef(snapshot.snapshot_id, snapshot.sequence_number or 0, snapshot.timestamp_ms)


def ancestry_of(table: Table) -> Ancestry:
    others, line = {each.snapshot_id: each for each in table.snapshots()}, []
    wanted = table.metadata.current_snapshot_id
    while wanted in others:
        line.append(snapshot := others.pop(wanted))
        wanted = snapshot.parent_snapshot_id
    return Ancestry(tuple(map(reference_to, line)), wanted is not None, frozenset(others))


def live_files(table: Table, snapshot: snapshots.Snapshot | None) -> Iterator[IcebergFile]:
    """Its data files and its delete files."""
    if not snapshot:
        return
    for manifest in snapshot.manifests(table.io):
        yield from (entry.data_file for entry in manifest.fetch_manifest_entry(table.io))


def _files(table: Table, entries: list[ManifestEntry]) -> Iterator[_File]:
    fields = table.schema().fields
    ids = {field.name: set(index_by_id(Schema(field))) for field in fields}
    schemas = {key: set(index_by_id(schema)) for key, schema in table.schemas().items()}
    written_with = {each.snapshot_id: each.schema_id for each in table.snapshots()}
    for entry in entries:
        file = entry.data_file
        nulls = file.null_value_counts or {}
        present = {*(file.column_sizes or ()), *(file.value_counts or ())}
        if not present:  # a writer that keeps no statistics
            schema_id = written_with.get(entry.snapshot_id or 0)
            present = schemas[table.schema().schema_id if schema_id is None else schema_id]
        spans = {field.name: span for field in fields if (span := _span(entry, field))}
        yield _File(
            DataFile(file.file_path, file.record_count, file.file_size_in_bytes, spans),
            is_data=file.content == DataFileContent.DATA,
            lacks=tuple(name for name, own in ids.items() if own.isdisjoint(present)),
            has_null=tuple(f.name for f in fields if f.optional and nulls.get(f.field_id) != 0),
        )


def _span(entry: ManifestEntry, field: NestedField) -> tuple[int, int] | None:
    file, kind = entry.data_file, field.field_type
    if not isinstance(kind, DateType | TimestampType | TimestamptzType):
        return None
    if field.optional and (file.null_value_counts or {}).get(field.field_id) != 0:
        return None
    unit = _DAY if isinstance(kind, DateType) else 1
    low = (file.lower_bounds or {}).get(field.field_id)
    high = (file.upper_bounds or {}).get(field.field_id)
    if low is None or high is None:
        return None
    return int(from_bytes(kind, low)) * unit, int(from_bytes(kind, high)) * unit
