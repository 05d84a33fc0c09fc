"""The events that change the ledger as a whole. They depend on no range's state."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from hybridproxy.ledger.field_map import FieldMap
from hybridproxy.ledger.state import (
    VERSION,
    Deletion,
    Holder,
    LastMove,
    Ledger,
    SnapshotRef,
    SourceLedger,
    Trimmed,
    UnconfirmedMove,
)
from hybridproxy.ledger.statements import Statement
from hybridproxy.model import TableName

_STATEMENTS_KEPT = 16  # of those that are done, for the witnesses and for an undo

# Runs and commits


@dataclass(frozen=True)
class RunBegun:
    run: str
    holder: Holder | None = None

    def happen(self, ledger: Ledger) -> None:
        ledger.runs[self.run], ledger.holder = [], self.holder


@dataclass(frozen=True)
class BatchKept:
    """No later run may sweep its files away."""

    run: str
    batch: int

    def happen(self, ledger: Ledger) -> None:
        ledger.runs[self.run].append(self.batch)


@dataclass(frozen=True)
class RunEnded:
    run: str

    def happen(self, ledger: Ledger) -> None:
        ledger.runs.pop(self.run, None)
        if ledger.holder and ledger.holder.run == self.run:
            ledger.holder = None


@dataclass(frozen=True)
class Committed:
    successor: Ledger  # as the catalog has it now

    def happen(self, ledger: Ledger) -> None:
        ledger.token, ledger.snapshot = self.successor.token, self.successor.snapshot
        ledger.version, ledger.exports = VERSION, self.successor.exports


@dataclass(frozen=True)
class FilesRewritten:
    """Their rows stay as mirrored, and as altered, as they were."""

    old: Sequence[str]
    new: Sequence[str]

    def happen(self, ledger: Ledger) -> None:
        for files in named_files(ledger):
            if any(old in files for old in self.old):
                files[:] = [*(name for name in files if name not in self.old), *self.new]


def named_files(ledger: Ledger) -> list[list[str]]:
    """The ledger's lists of files. Such a file must go on holding its own rows alone."""
    lists = [files for source in ledger.sources.values() for files in source.file_lists()]
    return [*lists, *ledger.altered.values()]


@dataclass(frozen=True)
class FilesAltered:
    """They were written with the statement applied."""

    statement: str  # its id
    paths: Sequence[str]

    def happen(self, ledger: Ledger) -> None:
        ledger.altered.setdefault(self.statement, []).extend(self.paths)


@dataclass(frozen=True)
class FieldsChanged:
    fields: FieldMap

    def happen(self, ledger: Ledger) -> None:
        ledger.fields = self.fields


# Whose rows the lake holds


@dataclass(frozen=True)
class LakeClaimed:
    owner: TableName
    source: str
    all_sources: Collection[str]

    def happen(self, ledger: Ledger) -> None:
        ledger.owner = self.owner
        unused = ledger.sources.keys() - set(self.all_sources)
        if self.source not in ledger.sources and len(unused) == 1:
            ledger.sources[self.source] = ledger.sources.pop(unused.pop())  # it was renamed


@dataclass(frozen=True)
class SourceStarted:
    """A hot table is new to the lake, or its records mean nothing any more."""

    name: str
    source: SourceLedger

    def happen(self, ledger: Ledger) -> None:
        ledger.sources.pop(self.name, None)
        ledger.sources[self.name] = self.source


@dataclass(frozen=True)
class LakeEmptied:
    predicate: str

    def happen(self, ledger: Ledger) -> None:
        for name, source in ledger.sources.items():
            ledger.sources[name] = SourceLedger(
                partition_key=source.partition_key,
                by_partition=source.by_partition,
                predicate=self.predicate,
            )


@dataclass(frozen=True)
class LakeAccepted:
    """An operator has accepted a lake that had gone back.

    The records speak of exports that it no longer has. Whatever both sides still hold is found
    again, and the hot rows that it lacks are late.
    """

    snapshot: SnapshotRef | None
    paths: Collection[str]  # of its data files
    at: float

    def happen(self, ledger: Ledger) -> None:
        ledger.snapshot, ledger.accepted = self.snapshot, self.at
        paths = set(self.paths)
        for source in ledger.sources.values():
            source.predicate, source.copies, source.vanished = "", {}, {}
            source.unmerged = {
                name: files for name, files in source.unmerged.items() if paths >= set(files)
            }
            source.trimmed = {
                name: Trimmed(
                    where=record.already_cold,
                    at=self.at,
                    later_files=[p.rpartition("/")[2] for p in record.files if p in paths],
                )
                for name, record in source.ranges.items()
                if record.already_cold
            }
            source.ranges = {}


@dataclass(frozen=True)
class TableWithdrawn:
    """Published again, the table starts from its file."""

    def happen(self, ledger: Ledger) -> None:
        ledger.watermarks, ledger.last_move = {}, None


# Moves and trims


@dataclass(frozen=True)
class WatermarksPublished:
    values: Mapping[str, str]
    at: float

    def happen(self, ledger: Ledger) -> None:
        if ledger.watermarks != self.values:
            ledger.watermarks, ledger.watermarks_at = dict(self.values), self.at


@dataclass(frozen=True)
class ConfirmationPlanned:
    source: str
    move: UnconfirmedMove

    def happen(self, ledger: Ledger) -> None:
        ledger.unconfirmed[self.source] = self.move


@dataclass(frozen=True)
class ConfirmationEnded:
    """The move stands, was undone, or was never published."""

    source: str

    def happen(self, ledger: Ledger) -> None:
        ledger.unconfirmed.pop(self.source, None)


@dataclass(frozen=True)
class MoveFinished:
    move: LastMove

    def happen(self, ledger: Ledger) -> None:
        ledger.last_move = self.move


@dataclass(frozen=True)
class TrimmingStarted:
    """No later trim stops for those who would lose history."""

    def happen(self, ledger: Ledger) -> None:
        ledger.has_trimmed = True


@dataclass(frozen=True)
class DiskFreed:
    size: int

    def happen(self, ledger: Ledger) -> None:
        ledger.freed_bytes += self.size


# Statements


@dataclass(frozen=True)
class StatementRecorded:
    """It is new, or has got on."""

    statement: Statement

    def happen(self, ledger: Ledger) -> None:
        statement = self.statement
        by_id = {each.id: each for each in ledger.statements} | {statement.id: statement}
        done = [each.id for each in by_id.values() if not each.is_pending]
        ledger.statements = [e for e in by_id.values() if e.id not in done[:-_STATEMENTS_KEPT]]
        if not statement.is_half_done:
            kept = ledger.altered.items()
            ledger.altered = {key: files for key, files in kept if not key.startswith(statement.id)}


@dataclass(frozen=True)
class StatementAbandoned:
    """ClickHouse has not run it."""

    id: str

    def happen(self, ledger: Ledger) -> None:
        ledger.statements = [each for each in ledger.statements if each.id != self.id]


# Deletions. Each is known by its identity, since two may be equal.


@dataclass(frozen=True)
class DeletionBegun:
    deletion: Deletion

    def happen(self, ledger: Ledger) -> None:
        ledger.deletions.append(self.deletion)


@dataclass(frozen=True)
class DeletionAdvanced:
    deletion: Deletion
    stage: Literal["lake", "copies"]

    def happen(self, ledger: Ledger) -> None:
        self.deletion.stage = self.stage


@dataclass(frozen=True)
class DeletionLeftToOperator:
    deletion: Deletion

    def happen(self, ledger: Ledger) -> None:
        self.deletion.by_hand = True


@dataclass(frozen=True)
class DeletionEnded:
    deletion: Deletion

    def happen(self, ledger: Ledger) -> None:
        ledger.deletions = [each for each in ledger.deletions if each is not self.deletion]


@dataclass(frozen=True)
class CopiesErased:
    """Nothing that was remembered of the table may be kept."""

    def happen(self, ledger: Ledger) -> None:
        ledger.erasures += 1


# Upkeep


@dataclass(frozen=True)
class SnapshotsExpired:
    manifest_lists: Sequence[str]
    snapshot: SnapshotRef | None  # from which the current one must descend from now on

    def happen(self, ledger: Ledger) -> None:
        ledger.snapshot, ledger.expired = self.snapshot, list(self.manifest_lists)


@dataclass(frozen=True)
class ExpiryRefused:
    snapshot: SnapshotRef | None  # as it was before

    def happen(self, ledger: Ledger) -> None:
        ledger.snapshot, ledger.expired = self.snapshot, []


@dataclass(frozen=True)
class ExpiryEnded:
    """The expired snapshots' files are deleted, or must stay."""

    def happen(self, ledger: Ledger) -> None:
        ledger.expired = []


@dataclass(frozen=True)
class UpkeepFinished:
    at: float

    def happen(self, ledger: Ledger) -> None:
        ledger.last_upkeep = self.at
