"""What movers must remember, kept in a property of the Iceberg table and committed with its data.

A range is the cold rows of one hot partition. While the hot table still holds exported rows of it,
the range is in handover and has a record: their count and checksum. The copies of those rows in
the lake are its mirror. A range without a record is cold, and any hot row in it is late.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any, Final, Literal, NamedTuple

from pydantic import BaseModel

from hybridproxy.errors import HybridError
from hybridproxy.iceberg.field_map import FieldMap
from hybridproxy.iceberg.migrations import migrated
from hybridproxy.model import Checksum, TableName

PROPERTY = "hybridproxy.ledger"
# A mover that does not know a field would drop it, so each release that adds some counts this up.
VERSION: Final = 3
MAX_RANGES = 5000  # in handover at once; packed, they stay well under Glue's 512 KB
_MAX_VANISHED = 100
_MAX_FREED = 32  # a disk that goes back past an earlier trim goes back past these too
_PACKED_FROM = 4096


class RangeRecord(BaseModel):
    rows: int = 0
    checksum: int = 0
    columns: str = ""  # a digest of the columns that were hashed; under others only `rows` holds
    # Rows that satisfy it were cold already, so of those only the ones in `files` are mirrored.
    since: str = ""
    files: list[str] = []
    stamp: str = ""  # of the parts, when they last held exactly these rows
    through: dict[str, int] = {}  # the offsets up to which the hot rows are these; empty if unknown
    # For engines that merge rows: each shard's first block and last mutation, and the lake's rows.
    blocks: dict[str, tuple[int, int]] = {}
    stored: int = 0
    doubt: str = ""  # why no hot row beyond these can be taken for late
    discarded: bool = False  # an operator chose the lake's rows over these, which differ
    mismatch: str = ""  # how a trim found the mirror to differ from these rows

    @property
    def held(self) -> Checksum:
        return Checksum(self.rows, self.checksum)

    def hold(self, rows: Checksum, columns: str) -> None:
        self.discarded &= rows == self.held
        self.mismatch, self.through = "", {}
        self.rows, self.checksum, self.columns, self.stamp = rows.rows, rows.checksum, columns, ""

    def add(self, rows: Checksum, columns: str) -> None:
        """Negative rows are taken away."""
        self.hold(self.held + rows, columns if self.columns == columns or not self.rows else "")


class Trimmed(BaseModel):
    """A partition's trimmed rows, from which its record is made anew. Version 1 had only these."""

    where: str
    at: float
    but: list[str] = []  # names of the files exported since


class PartRows(NamedTuple):
    server: str
    name: str
    range: str
    rows: int
    checksum: int


class Trim(BaseModel):
    """A trim under way. Whoever finds it undoes it, or finishes it if it is `final`."""

    parts: list[str] = []  # that are detached whole
    sessions: list[str] = []  # in which statements about them may still arrive
    final: bool = False
    freed: dict[str, RangeRecord] = {}  # once it is final, the records that those ranges had
    ranges: list[str] = []
    # A mutation deletes the rows that satisfy `where` from these parts. It cannot be undone.
    where: str = ""
    mutated: list[PartRows] = []
    by_offset: bool = False  # it deletes them up to each range's offsets, from whatever part


class Restore(BaseModel):
    """Verified rows wait in a staging table, and the records count them as hot already."""

    staging: str
    ranges: list[str]


class Deletion(BaseModel):
    """A delete, an erasure or a retention that has begun and not ended.

    Its predicate may name a person, and old metadata files outlast it. So that lies in a file of
    its own, which is deleted as soon as the rows are.
    """

    kind: Literal["delete", "erase", "retention"]
    at: float = 0
    # What is left: the hot tables and then the lake, the lake, or only copies of the rows.
    stage: Literal["hot", "lake", "copies"] = "hot"
    predicate_file: str = ""
    by_hand: bool = False  # finishing it could take other rows than it would have taken at the time


class SourceLedger(BaseModel):
    """Of one hot table."""

    partition_key: str  # gives a row's range
    by_partition: bool = True  # a range's id is the partition's own
    predicate: str = ""  # the Iceberg segment's, when the records were last brought up to date
    ranges: dict[str, RangeRecord] = {}
    # Records of ranges that left the hot table other than by a trim, in case the rows return.
    vanished: dict[str, RangeRecord] = {}
    copies: dict[str, int] = {}  # how many lake rows of a range are copies that no query reads
    unmerged: dict[str, list[str]] = {}  # files of trimmed late rows, still to be merged by key
    uuids: list[str] = []  # of the table on each server
    # The witnesses of a restore. After one, a hot row that equals a trimmed one is a conflict.
    recreated: bool = False  # the table is another
    attachments_heard: int = 0  # the definition's `attached_at` when no row was found to repeat
    freed: dict[str, int] = {}  # the offsets of the latest trims. Only a restore brings those back.
    trimmed: dict[str, Trimmed] = {}
    trim: Trim | None = None
    staging: str = ""  # the table that a move back may have made
    restore: Restore | None = None
    # By server, the table's own old_parts_lifetime, if any, while an erasure has it at 0.
    old_parts_lifetime: dict[str, int | None] = {}

    def note_trim(self, name: str, *, vanished: bool = False, merges: bool = False) -> None:
        """The range is cold. `merges` says that its carried rows add to older ones."""
        if not (record := self.ranges.pop(name, None)):
            return
        if not vanished:
            self.note_freed(record.through)
        if merges and record.files:
            self.unmerged[name] = record.files
        if vanished and record.rows:
            self.vanished = dict([*self.vanished.items(), (name, record)][-_MAX_VANISHED:])

    def note_freed(self, offsets: Mapping[str, int]) -> None:
        older = {place: block for place, block in self.freed.items() if place not in offsets}
        self.freed = dict([*older.items(), *offsets.items()][-_MAX_FREED:])

    def file_lists(self) -> list[list[str]]:
        records = (*self.ranges.values(), *self.vanished.values())
        return [*(record.files for record in records), *self.unmerged.values()]

    @property
    def unsettled(self) -> list[str]:
        """The ranges whose rows are on their way out of the hot table, or into it."""
        return [name for step in (self.trim, self.restore) if step for name in step.ranges]


class LastMove(BaseModel):
    at: float
    watermark: str
    value: str
    rows: int


class SnapshotRef(NamedTuple):
    id: int
    sequence: int
    at_ms: int


class Ledger(BaseModel):
    version: Literal[1, 2, 3] = VERSION  # as it was last stored
    # Each commit replaces it. During a run it names a tag, which the next commit demands.
    token: str = ""
    # Runs that may have left files behind, each with the batches that it did commit.
    runs: dict[str, list[int]] = {}
    owner: TableName | None = None
    sources: dict[str, SourceLedger] = {}  # by hot table
    last_move: LastMove | None = None
    # As published at `watermarks_at`. A view that is older has gone back in time.
    watermarks: dict[str, str] = {}
    watermarks_at: float = 0
    snapshot: SnapshotRef | None = None  # the current one must descend from it
    exports: int = 0  # counts the commits that changed data
    accepted: float = 0  # when an operator last accepted a lake that had gone back
    fields: FieldMap | None = None
    deletions: list[Deletion] = []
    erasures: int = 0
    has_trimmed: bool = False
    freed_bytes: int = 0
    last_upkeep: float | None = None
    # The manifest lists of expired snapshots, until the files that only they had are deleted.
    expired: list[str] = []

    @classmethod
    def of(cls, properties: Mapping[str, str], table: str) -> Ledger:
        try:
            stored: dict[str, Any] = json.loads(properties.get(PROPERTY, "{}"))
            if "packed" in stored:
                stored = json.loads(zlib.decompress(base64.b64decode(stored["packed"])))
            return cls.model_validate(migrated(stored))
        except (ValueError, TypeError, KeyError, zlib.error) as error:
            raise HybridError(
                f"Iceberg table {table}: this version cannot read the property {PROPERTY}. "
                "Use the hybridproxy that wrote it, or restore it from an earlier metadata file."
            ) from error

    @property
    def deleting(self) -> bool:
        """Whether a delete may have reached some segments and not others."""
        return any(each.stage != "copies" for each in self.deletions)

    def text(self) -> str:
        fields = self.model_dump(mode="json", exclude_defaults=True)
        text = json.dumps({**fields, "version": VERSION})
        if len(text) < _PACKED_FROM:
            return text
        packed = base64.b64encode(zlib.compress(text.encode(), 9)).decode()
        return json.dumps({"version": VERSION, "packed": packed})

    def substitute(self, old_files: list[str], new_files: list[str]) -> None:
        """The rows of rewritten files stay as mirrored as they were."""
        for source in self.sources.values():
            for files in source.file_lists():
                if any(old in files for old in old_files):
                    files[:] = [*(name for name in files if name not in old_files), *new_files]
