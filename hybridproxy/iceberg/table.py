"""One run's view of an Iceberg table, and its fenced commits. Everything here blocks."""

from __future__ import annotations

import contextlib
import itertools
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from pyarrow.fs import FileSelector
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.manifest import DataFile
from pyiceberg.serializers import ToOutputFile
from pyiceberg.table import Table
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.update import (
    AssertRefSnapshotId,
    AssertTableUUID,
    RemoveSnapshotRefUpdate,
    SetPropertiesUpdate,
    SetSnapshotRefUpdate,
    TableRequirement,
    TableUpdate,
    update_table_metadata,
)

from hybridproxy.errors import HybridError
from hybridproxy.iceberg.ledger import PROPERTY, Ledger

FILE_PREFIX = "hybridproxy-"
_COMMIT_ATTEMPTS = 8
_PREVIEW = r"(v\d{24}|00000-00000000-0000-4000-8000-\w+)\.metadata\.json"


class SupersededError(HybridError):
    """Another mover has committed since this one read the ledger."""


@dataclass(frozen=True)
class StagedSnapshot:
    """A snapshot that is written but not committed."""

    added: Sequence[DataFile]
    removed: Sequence[DataFile]
    parent: int | None
    updates: tuple[TableUpdate, ...]


def file_name(file: DataFile) -> str:
    """What ClickHouse calls `_file`."""
    return file.file_path.rpartition("/")[2]


def _stands_at(reference: str, snapshot: int | None) -> AssertRefSnapshotId:
    return AssertRefSnapshotId.model_validate({"ref": reference, "snapshot-id": snapshot})


class IcebergTable:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.name = ".".join(table.name())
        self.ledger = Ledger.of(table.properties, self.name)
        self.run = secrets.token_hex(6)
        self._batches = itertools.count()

    def files(self) -> dict[str, DataFile]:
        """The data files of the current snapshot, by name."""
        return {file_name(task.file): task.file for task in self.table.scan().plan_files()}

    def begin(self) -> None:
        """Shut earlier runs out, and delete what they wrote but never committed."""
        if self.run in self.ledger.runs:
            return
        self.ledger.runs[self.run] = []
        self.commit()
        for run in [run for run in self.ledger.runs if run != self.run]:
            self._sweep(run, keep=self.ledger.runs.pop(run))

    def end(self) -> None:
        """Commit the ledger, once every batch of this run is committed."""
        self.ledger.runs.pop(self.run, None)
        self.commit()

    def new_batch(self) -> int:
        return next(self._batches)

    def stem(self, batch: int) -> str:
        """How the locations of a batch's files begin."""
        return f"{self._folder(self.run)}/{FILE_PREFIX}{self.run}-{batch}-"

    def discard(self, batch: int) -> None:
        """Delete a batch that was never offered to the catalog. The next run would, too."""
        with contextlib.suppress(OSError):
            self._sweep(self.run, only=batch)

    def stage(
        self, added: Sequence[DataFile] = (), removed: Sequence[DataFile] = ()
    ) -> StagedSnapshot:
        # PyIceberg's own commit cannot carry a second condition on a reference, so take its
        # updates and send them to the catalog with ours.
        transaction = self.table.transaction()
        update = transaction.update_snapshot()
        with update.overwrite() if removed else update.merge_append() as snapshot:
            for file in added:
                snapshot.append_data_file(file)
            for file in removed:
                snapshot.delete_data_file(file)
        return StagedSnapshot(
            added, removed, self.table.metadata.current_snapshot_id, transaction._updates
        )

    def preview(self, change: StagedSnapshot) -> str:
        """Write a metadata file with the change in it. Its version and its time are old, so a
        reader that picks from the folder without a catalog passes it over."""
        # A table bucket takes it only in this folder, and named like the others. ClickHouse
        # remembers a file by its name, so that must be new.
        folder, _, current = self.table.metadata_location.rpartition("/")
        numbered = re.match(r"v(\d+)\.", current)
        stem = (
            f"v{int(numbered[1]) - 1:024}"
            if numbered
            else f"00000-00000000-0000-4000-8000-{secrets.token_hex(6)}"
        )
        location = f"{folder}/{stem}.metadata.json"
        metadata = update_table_metadata(self.table.metadata, change.updates)
        oldest = metadata.model_copy(update={"last_updated_ms": 1})
        ToOutputFile.table_metadata(oldest, self.table.io.new_output(location), overwrite=True)
        return location

    def commit(self, change: StagedSnapshot | None = None) -> None:
        """Commit the ledger and the change as one, unless another mover has committed."""
        for attempt in range(1, _COMMIT_ATTEMPTS + 1):
            if change is None and self.ledger.token not in self.table.metadata.refs:
                # With no tag to compete for, first movers compete for the main branch.
                change = self.stage()
            successor = self.ledger.model_copy(update={"token": FILE_PREFIX + secrets.token_hex(8)})
            try:
                self.table.catalog.commit_table(self.table, *self._fenced(change, successor))
                refusal = None
            except CommitFailedException as error:
                refusal = error
            self.table.refresh()
            token = Ledger.of(self.table.properties, self.name).token
            if token == successor.token:  # a client that retries can be refused its own commit
                self.ledger.token = token
                return
            if token != self.ledger.token or refusal is None:
                raise SupersededError(
                    f"Another mover has taken over {self.name}, so this one stops. Nothing is lost."
                )
            if attempt == _COMMIT_ATTEMPTS:
                raise HybridError(f"Other writers keep changing {self.name}: {refusal}")
            if change:
                change = self.stage(change.added, change.removed)

    def _fenced(
        self, change: StagedSnapshot | None, ledger: Ledger
    ) -> tuple[tuple[TableRequirement, ...], tuple[TableUpdate, ...]]:
        metadata = self.table.metadata
        requirements: list[TableRequirement] = [AssertTableUUID(uuid=metadata.table_uuid)]
        updates = list(change.updates if change else ())
        if change:
            requirements.append(_stands_at(MAIN_BRANCH, change.parent))
        if tag := metadata.refs.get(self.ledger.token):
            requirements.append(_stands_at(self.ledger.token, tag.snapshot_id))
            updates.append(RemoveSnapshotRefUpdate.model_validate({"ref-name": self.ledger.token}))
        head = next(
            (each.snapshot_id for each in updates if isinstance(each, SetSnapshotRefUpdate)),
            metadata.current_snapshot_id,
        )
        updates += [
            SetSnapshotRefUpdate.model_validate(
                {"ref-name": ledger.token, "type": SnapshotRefType.TAG, "snapshot-id": head}
            ),
            SetPropertiesUpdate(updates={PROPERTY: ledger.model_dump_json()}),
        ]
        return tuple(requirements), tuple(updates)

    def _folder(self, run: str) -> str:
        return f"{self.table.location().rstrip('/')}/data/{FILE_PREFIX}{run}"

    def _sweep(self, run: str, keep: Sequence[int] = (), only: int | None = None) -> None:
        written = self._listed(self._folder(run), rf"{FILE_PREFIX}{run}-(\d+)-")
        doomed = [
            location
            for location, name in written
            if int(name[1]) not in keep and only in (None, int(name[1]))
        ]
        previews = self._listed(self.table.metadata_location.rpartition("/")[0], _PREVIEW)
        for location in [*doomed, *(location for location, _ in previews)]:
            with contextlib.suppress(FileNotFoundError):
                self.table.io.delete(location)

    def _listed(self, folder: str, pattern: str) -> list[tuple[str, re.Match[str]]]:
        """The files whose names match. Iceberg's own FileIO cannot list."""
        io = PyArrowFileIO(self.table.io.properties)
        scheme, host, path = io.parse_location(folder, io.properties)
        selector = FileSelector(path, allow_not_found=True)
        return [
            (f"{folder}/{file.base_name}", name)
            for file in io.fs_by_scheme(scheme, host).get_file_info(selector)
            if (name := re.match(pattern, file.base_name))
        ]
