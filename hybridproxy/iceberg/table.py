"""One run's view of an Iceberg table, and its fenced commits. Everything here blocks."""

from __future__ import annotations

import contextlib
import copy
import itertools
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pyiceberg.exceptions import CommitFailedException
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.manifest import DataFile, DataFileContent
from pyiceberg.serializers import ToOutputFile
from pyiceberg.table import StaticTable, Table, TableProperties, Transaction
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import Operation, Summary
from pyiceberg.table.update import (
    AddSnapshotUpdate,
    AssertCurrentSchemaId,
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
from hybridproxy.iceberg import side_files
from hybridproxy.iceberg.manifests import ancestry_of, live_files, reference_to
from hybridproxy.iceberg.turn import Pulse, superseded, turn_at
from hybridproxy.iceberg.turn import SupersededError as SupersededError
from hybridproxy.ledger.encoding import PROPERTY, decode, encode
from hybridproxy.ledger.lake_events import Committed, RunBegun, RunEnded
from hybridproxy.ledger.state import Holder, Ledger

FILE_PREFIX = "hybridproxy-"
_COMMIT_ATTEMPTS = 8
_REQUESTS_AT_ONCE = 16
_PREVIEW = r"(v\d{24}|00000-00000000-0000-4000-8000-\w+)\.metadata\.json"


class ContendedError(HybridError):
    """The catalog refused a commit, since another writer had changed the table."""


@dataclass(frozen=True)
class Contents:
    """The files of one snapshot, by whole path."""

    data: dict[str, DataFile]
    deletes: frozenset[str]

    @classmethod
    def of(cls, live: Iterable[DataFile]) -> Contents:
        files = list(live)
        data = {file.file_path: file for file in files if file.content == DataFileContent.DATA}
        return cls(data, frozenset(file.file_path for file in files) - data.keys())


@dataclass(frozen=True)
class StagedChange:
    """Written but not committed. Without `added` it is no snapshot, and cannot be made again."""

    updates: tuple[TableUpdate, ...]
    parent: int | None
    added: Sequence[DataFile] | None = None
    removed: Sequence[str] = ()
    read: Contents | None = None  # from which the removed files' rows were rewritten
    requirements: tuple[TableRequirement, ...] = ()  # beside those of every commit
    compacts: bool = False


def _stands_at(reference: str, snapshot: int | None) -> AssertRefSnapshotId:
    return AssertRefSnapshotId.model_validate({"ref": reference, "snapshot-id": snapshot})


def _as_replace(update: TableUpdate) -> TableUpdate:
    """PyIceberg makes no such snapshot itself. It differs from an overwrite in name alone."""
    if not isinstance(update, AddSnapshotUpdate) or not update.snapshot.summary:
        return update
    summary = Summary(Operation.REPLACE, **update.snapshot.summary.additional_properties)
    return AddSnapshotUpdate(snapshot=update.snapshot.model_copy(update={"summary": summary}))


def _values_in(files: Iterable[DataFile]) -> Counter[int]:
    """By field, how many are not NULL. Under 0, the rows."""
    values: Counter[int] = Counter()
    for file in files:
        values[0] += file.record_count
        values.update(dict(file.value_counts or {}))
        values.subtract(dict(file.null_value_counts or {}))
    return values


class IcebergTable:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.name = ".".join(table.name())
        self.ledger = decode(table.properties, self.name)
        self.run = secrets.token_hex(6)
        self._batches = itertools.count()
        self._stored = encode(self.ledger)
        self.turn = turn_at(table.catalog.name, self.name)
        if self.turn:
            self.turn.check(self.name, self.ledger.token)

    @property
    def is_changed(self) -> bool:
        """Whether `end` has anything to commit."""
        return bool(self.ledger.runs) or encode(self.ledger) != self._stored

    def contents(self, metadata: str = "") -> Contents:
        """By default, of the latest metadata file that this run has seen."""
        table = self.table
        if metadata not in ("", table.metadata_location):
            table = StaticTable.from_metadata(metadata, table.io.properties)
        return Contents.of(live_files(table, table.current_snapshot()))

    def contents_at(self, snapshot_id: int) -> Contents:
        return Contents.of(live_files(self.table, self.table.snapshot_by_id(snapshot_id)))

    def missized_files(self) -> dict[str, str]:
        """What is wrong with each data file that is missing, or not of its manifest's size."""

        def fault(file: DataFile) -> str:
            try:
                size = len(self.table.io.new_input(file.file_path))
            except FileNotFoundError:
                return "is missing"
            expected = file.file_size_in_bytes
            return "" if size == expected else f"has {size:,} bytes, and should have {expected:,}"

        files = self.contents().data
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            faults = dict(zip(files, pool.map(fault, files.values()), strict=True))
        return {path: text for path, text in faults.items() if text}

    def refresh(self) -> None:
        """See what other writers have committed. Raises if that ends this run."""
        self.table.refresh()
        if decode(self.table.properties, self.name).token != self.ledger.token:
            raise superseded(self.name)
        self._check_ancestry()

    def forget_uncommitted(self) -> None:
        """Take the ledger back to its last commit."""
        self.refresh()
        self.ledger = decode(self.table.properties, self.name)

    def begin(self) -> None:
        """Take the turn, which shuts earlier runs out, and delete what they never committed."""
        if self.run in self.ledger.runs:
            return
        if not self.ledger.exports and not side_files.is_local(self.table.location()):
            self._try_storage()
        holder = None
        if self.turn:
            # As a batch that is never committed, it is swept away after a kill.
            pulse = f"{self.stem(self.new_batch())}pulse.parquet"
            holder = Holder(run=self.run, servers=self.turn.servers, pulse=pulse)
        self.ledger.apply(RunBegun(self.run, holder))
        self.commit()
        if self.turn:
            self.turn.pulses.append(self._pulse(pulse))
        self._sweep_others()

    def save(self) -> None:
        """Commit the ledger, within this run."""
        if self.run in self.ledger.runs:
            self.commit()
        else:
            self.begin()

    def end(self) -> None:
        """Commit the ledger and drop the tag, once every batch of this run is committed."""
        if self.ledger.runs.keys() - {self.run}:
            self.begin()
        if self.turn:
            self.turn.stop_pulses()
        if self.is_changed:
            self.ledger.apply(RunEnded(self.run))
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

    def schema_transaction(self) -> Transaction:
        """For `staged` only. It lacks the snapshots, which PyIceberg would copy at every step."""
        table = copy.copy(self.table)
        table.metadata = table.metadata.model_copy(update={"snapshots": [], "snapshot_log": []})
        return table.transaction()

    def staged(self, transaction: Transaction) -> StagedChange:
        # PyIceberg's own commit cannot carry a second condition on a reference, so take its
        # updates and send them to the catalog with ours.
        return StagedChange(transaction._updates, self.table.metadata.current_snapshot_id)

    def stage(
        self,
        added: Sequence[DataFile] = (),
        removed: Sequence[str] = (),
        read: Contents | None = None,
        compacts: bool = False,
    ) -> StagedChange:
        """A snapshot. It is refused if it would undo what another writer did since `read`.

        One that `compacts` is a `replace`, which incremental readers pass over, unless the new
        files have values of a column that the old ones lacked.
        """
        now = self.contents() if removed else None
        if now and read and (now.deletes - read.deletes or set(removed) - now.data.keys()):
            raise HybridError(
                f"Another writer has changed files of {self.name} that were being rewritten. "
                "Its change is kept. Run the command again."
            )
        transaction = self.table.transaction()
        update = transaction.update_snapshot()
        with update.overwrite() if removed else update.merge_append() as snapshot:
            for file in added:
                snapshot.append_data_file(file)
            if removed:
                # This removes no file, but has every manifest read. PyIceberg's threads share the
                # object that skips manifests, so at times they skip the wrong one.
                snapshot.delete_by_predicate(AlwaysTrue())
            for path in removed:
                assert now
                snapshot.delete_data_file(now.data[path])
        staged = self.staged(transaction)
        updates = staged.updates
        if compacts and now and _values_in(added) == _values_in(now.data[p] for p in removed):
            updates = tuple(map(_as_replace, updates))
        return StagedChange(updates, staged.parent, added, removed, read, compacts=compacts)

    def preview(self, change: StagedChange) -> str:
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

    def commit(self, change: StagedChange | None = None) -> None:
        """Commit the ledger and the change as one, unless another mover has committed."""
        for attempt in range(1, _COMMIT_ATTEMPTS + 1):
            self._check_ancestry()
            if change is None and self.ledger.token not in self.table.metadata.refs:
                # With no tag to compete for, movers compete for the main branch.
                change = self.stage()
            exported = None
            if change and (change.added or change.removed):
                head = update_table_metadata(self.table.metadata, change.updates).current_snapshot()
                assert head
                exported = reference_to(head)
            successor = self.ledger.successor(FILE_PREFIX + secrets.token_hex(8), exported)
            if self.turn:
                self.turn.tokens.add(successor.token)
            try:
                self.table.catalog.commit_table(self.table, *self._fenced(change, successor))
                refusal = None
            except CommitFailedException as error:
                refusal = error
            self.table.refresh()
            token = decode(self.table.properties, self.name).token
            if token == successor.token:  # a client that retries can be refused its own commit
                self.ledger.apply(Committed(successor))
                self._stored = encode(self.ledger)
                return
            if token != self.ledger.token or refusal is None:
                raise superseded(self.name)
            if attempt == _COMMIT_ATTEMPTS or (change and change.added is None):
                raise ContendedError(f"Other writers keep changing {self.name}: {refusal}")
            if change:
                change = self.stage(
                    change.added or (), change.removed, change.read, change.compacts
                )

    def delete(self, location: str) -> None:
        side_files.delete(self.table.io, location)

    def _try_storage(self) -> None:
        """Before the first export, so that no row goes where it could never be deleted."""
        location, _ = side_files.write_probe(self.table.io, self._folder("check"))
        self.delete(location)

    def _pulse(self, location: str) -> Pulse:
        def beat() -> None:
            side_files.write(self.table.io, location, {"beat": secrets.token_hex(8)})

        return Pulse(beat, lambda: self.delete(location))

    def _check_ancestry(self) -> None:
        if self.ledger.snapshot and not ancestry_of(self.table).has(self.ledger.snapshot):
            raise HybridError(f"{self.name} has been rolled back. See: hybridproxy status")

    def _fenced(
        self, change: StagedChange | None, ledger: Ledger
    ) -> tuple[tuple[TableRequirement, ...], tuple[TableUpdate, ...]]:
        metadata = self.table.metadata
        requirements: list[TableRequirement] = [AssertTableUUID(uuid=metadata.table_uuid)]
        updates = list(change.updates if change else ())
        if change:
            schema = {"current-schema-id": metadata.current_schema_id}
            requirements.append(_stands_at(MAIN_BRANCH, change.parent))
            requirements.append(AssertCurrentSchemaId.model_validate(schema))
            requirements += change.requirements
        if tag := metadata.refs.get(self.ledger.token):
            requirements.append(_stands_at(self.ledger.token, tag.snapshot_id))
            updates.append(RemoveSnapshotRefUpdate.model_validate({"ref-name": self.ledger.token}))
        # A tag that outlasted the run would stop some catalogs' own expiry of snapshots.
        if self.run in ledger.runs:
            head = next(
                (each.snapshot_id for each in updates if isinstance(each, SetSnapshotRefUpdate)),
                metadata.current_snapshot_id,
            )
            reference = {"ref-name": ledger.token, "type": SnapshotRefType.TAG, "snapshot-id": head}
            updates.append(SetSnapshotRefUpdate.model_validate(reference))
        properties = {PROPERTY: encode(ledger)}
        # A view reads one metadata file. Unless told, Lakekeeper deletes it 100 commits later.
        if TableProperties.METADATA_DELETE_AFTER_COMMIT_ENABLED not in metadata.properties:
            properties[TableProperties.METADATA_DELETE_AFTER_COMMIT_ENABLED] = "false"
        updates.append(SetPropertiesUpdate(updates=properties))
        return tuple(requirements), tuple(updates)

    def _folder(self, run: str) -> str:
        return f"{self.table.location().rstrip('/')}/data/{FILE_PREFIX}{run}"

    def _sweep_others(self) -> None:
        for run in [run for run in self.ledger.runs if run != self.run]:
            committed = self.ledger.runs[run]
            self.ledger.apply(RunEnded(run))
            self._sweep(run, keep=committed)

    def _sweep(self, run: str, keep: Sequence[int] = (), only: int | None = None) -> None:
        io, pattern = self.table.io, rf"{FILE_PREFIX}{run}-(\d+)-"
        for location, name, _ in side_files.listed(io, self._folder(run), pattern):
            if int(name[1]) not in keep and only in (None, int(name[1])):
                self.delete(location)
        if only is None:  # a batch deletes its own, and another's may be in use
            folder = self.table.metadata_location.rpartition("/")[0]
            for location, _, _ in side_files.listed(io, folder, _PREVIEW):
                self.delete(location)
