"""What movers must remember, kept in a property of the Iceberg table and committed with its data.

A range is the cold rows of one hot partition. While the hot table still holds exported rows of it,
the range is in handover and has a record: their count and checksum. The copies of those rows in
the lake are its mirror. A range without a record is cold, and any hot row in it is late.

Only events change these models: see `events/` and `lake_events.py`. An alias is the stored key.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Final, Literal, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict, Field

from hybridproxy.ledger.field_map import FieldMap
from hybridproxy.ledger.statements import Statement
from hybridproxy.model import Checksum, TableName

# A mover that does not know a field would drop it, so each release that adds some counts this up.
VERSION: Final = 3
MAX_RANGES = 5000  # in handover at once; packed, they stay well under Glue's 512 KB

Offsets = Mapping[str, int]  # the last block number, by shard and partition


class RangeState(Enum):
    COLD = "cold"  # only the lake has its exported rows, if there are any
    IN_HANDOVER = "in handover"  # both sides have them
    BEING_TRIMMED = "being trimmed"
    RETURNING = "returning"  # on its way back into the hot table
    DISPUTED = "disputed"  # a trim has met what only an operator can settle
    VANISHED = "vanished"  # cold, though no trim took its hot rows, so they may reappear


class SourceEvent(Protocol):
    def happen(self, ledger: SourceLedger) -> None: ...


class LakeEvent(Protocol):
    def happen(self, ledger: Ledger) -> None: ...


class RangeRecord(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    rows: int = 0
    checksum: int = 0
    columns: str = ""  # a digest of the columns that were hashed; under others only `rows` holds
    # Rows that satisfy it were cold already, so of those only the ones in `files` are mirrored.
    already_cold: Annotated[str, Field(alias="since")] = ""
    files: list[str] = []
    stamp: str = ""  # of the parts, when they last held exactly these rows
    # Up to these block numbers, the hot rows are the recorded ones. Empty if that is unknown.
    offsets: Annotated[dict[str, int], Field(alias="through")] = {}
    # For engines that merge rows: each shard's first block and last mutation, and the lake's rows.
    blocks: dict[str, tuple[int, int]] = {}
    lake_rows: Annotated[int, Field(alias="stored")] = 0
    # Why no hot row beyond these can be taken for late.
    why_unclear: Annotated[str, Field(alias="doubt")] = ""
    discarded: bool = False  # an operator chose the lake's rows over these, which differ
    mismatch: str = ""  # how a trim found the mirror to differ from these rows

    @property
    def held(self) -> Checksum:
        return Checksum(self.rows, self.checksum)

    @property
    def is_disputed(self) -> bool:
        return bool(self.why_unclear or self.mismatch)


class Trimmed(BaseModel):
    """A partition's trimmed rows, from which its record is made anew. Version 1 had only these."""

    model_config = ConfigDict(populate_by_name=True)

    where: str
    at: float
    later_files: Annotated[list[str], Field(alias="but")] = []  # names of those exported since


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
    # Where rows fold: when it began, and whether its mutation may have reached a server.
    begun_at: float = 0
    sent: bool = False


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
    # By server, the table's own values of the settings by which a trim holds merges back.
    held_merges: dict[str, dict[str, int]] = {}

    def apply(self, *events: SourceEvent) -> None:
        for event in events:
            event.happen(self)

    def state_of(self, name: str) -> RangeState:
        if self.trim and name in self.trim.ranges:
            return RangeState.BEING_TRIMMED
        if self.restore and name in self.restore.ranges:
            return RangeState.RETURNING
        if record := self.ranges.get(name):
            return RangeState.DISPUTED if record.is_disputed else RangeState.IN_HANDOVER
        return RangeState.VANISHED if name in self.vanished else RangeState.COLD

    def freed_records(self) -> dict[str, RangeRecord]:
        """Those of a final trim. An earlier release kept none, and then any rows will do."""
        assert self.trim
        freed = [name for name in self.trim.ranges if name not in self.ranges]
        return self.trim.freed or dict.fromkeys(freed, RangeRecord(discarded=True))

    def file_lists(self) -> list[list[str]]:
        records = (*self.ranges.values(), *self.vanished.values())
        return [*(record.files for record in records), *self.unmerged.values()]

    @property
    def in_transit(self) -> list[str]:
        """The ranges whose rows are on their way out of the hot table, or into it."""
        return [name for step in (self.trim, self.restore) if step for name in step.ranges]


class LastMove(BaseModel):
    at: float
    watermark: str
    value: str
    rows: int
    restored_rows: int = 0


class UnconfirmedMove(BaseModel):
    """A watermark is about to be published, and a mutation may yet cross its verification."""

    watermark: str
    from_value: str
    to_value: str
    partition_ids: list[str]
    # When the verification began: each server's mutations, and its latest patch of each partition.
    known_mutations: list[tuple[str, str]] = []
    known_patches: list[tuple[str, str, int]] = []


class SnapshotRef(NamedTuple):
    id: int
    sequence: int
    at_ms: int


class Holder(BaseModel):
    """The run that has the turn."""

    run: str
    servers: list[str]  # on which it holds the table's lock in ClickHouse
    pulse: str  # a file that it rewrites every few seconds


class Ledger(BaseModel):
    version: Literal[1, 2, 3] = VERSION  # as it was last stored
    # Each commit replaces it. During a run it names a tag, which the next commit demands.
    token: str = ""
    # Runs that may have left files behind, each with the batches that it did commit.
    runs: dict[str, list[int]] = {}
    holder: Holder | None = None
    owner: TableName | None = None
    sources: dict[str, SourceLedger] = {}  # by hot table
    last_move: LastMove | None = None
    unconfirmed: dict[str, UnconfirmedMove] = {}  # by hot table
    # As published at `watermarks_at`. A view that is older has gone back in time.
    watermarks: dict[str, str] = {}
    watermarks_at: float = 0
    snapshot: SnapshotRef | None = None  # the current one must descend from it
    exports: int = 0  # counts the commits that changed data
    accepted: float = 0  # when an operator last accepted a lake that had gone back
    fields: FieldMap | None = None
    deletions: list[Deletion] = []
    statements: list[Statement] = []  # the oldest first, and of those that are done only a few
    # By the id of a statement under way, the files that have had it, and must not have it again.
    altered: dict[str, list[str]] = {}
    erasures: int = 0
    has_trimmed: bool = False
    freed_bytes: int = 0
    last_upkeep: float | None = None
    # The manifest lists of expired snapshots, until the files that only they had are deleted.
    expired: list[str] = []

    def apply(self, *events: LakeEvent) -> None:
        for event in events:
            event.happen(self)

    @property
    def deleting(self) -> bool:
        """Whether a delete may have reached some segments and not others."""
        return any(each.stage != "copies" for each in self.deletions)

    @property
    def pending(self) -> list[Statement]:
        return [each for each in self.statements if each.is_pending]

    def successor(self, token: str, exported: SnapshotRef | None) -> Ledger:
        """What a commit stores. `exported` is its snapshot, if it changes data."""
        successor = self.model_copy(update={"token": token})
        if exported:
            successor.snapshot, successor.exports = exported, self.exports + 1
        return successor
