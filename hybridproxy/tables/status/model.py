"""How a hybrid table stands, for `status`, the status page and the metrics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hybridproxy.errors import command_line
from hybridproxy.model import TableName

State = Literal["published", "held", "stale", "pending"]


@dataclass(frozen=True)
class Move:
    at: float
    watermark: str
    value: str
    rows: int
    restored_rows: int = 0  # that came back from the lake


@dataclass(frozen=True)
class Choice:
    """One way to settle a conflict."""

    keep: str
    effect: str
    discarded_rows: int
    command: str
    added_rows: int | None = None  # to the lake; None if that is not known beforehand

    @classmethod
    def of(
        cls,
        name: TableName,
        partition: str,
        keep: str,
        effect: str,
        rows: int,
        added_rows: int | None = None,
    ) -> Choice:
        which = ["--partition", partition] if partition else []
        command = command_line("resolve", name, *which, "--keep", keep)
        return cls(keep, effect, rows, command, added_rows)

    def counts(self, discards: str = "discards", adds: str = "adds") -> str:
        lost = f"That {discards} {self.discarded_rows:,} rows"
        if self.added_rows is None:
            return f"{lost}."
        return f"{lost}, and {adds} {self.added_rows:,} to the lake."

    @property
    def text(self) -> str:
        return f"Keep {self.keep}: {self.effect}. {self.counts()}"


@dataclass(frozen=True)
class Conflict:
    """What the ledger cannot explain."""

    kind: str  # one of a fixed set of words, fit for a metric label
    range: str  # a partition's id; empty if it concerns the whole table
    cause: str
    hot_rows: int
    cold_rows: int
    choices: tuple[Choice, ...]

    @property
    def heading(self) -> str:
        if not self.range:
            return f"Conflict: {self.cause}."
        first, *others = self.range.split(",")  # as `by_cause` joins them
        where, whose = f"partition {first}", "its"
        if others:
            where = f"{len(others) + 1:,} partitions, from {first} to {others[-1]}"
            whose = "their"
        return (
            f"Conflict in {where}: {self.cause}. The hot table holds "
            f"{self.hot_rows:,} of {whose} rows, and the lake {self.cold_rows:,}."
        )

    @property
    def text(self) -> str:
        return "\n".join([self.heading, *(f"  {c.text}\n    {c.command}" for c in self.choices)])


@dataclass(frozen=True)
class StatementStatus:
    """Of one that has yet to reach all cold rows."""

    kind: str
    at: float
    stage: str  # one of a fixed set of words, fit for a metric label
    doing: str
    rows: int = 0
    error: str = ""


@dataclass(frozen=True)
class LocalTables:
    """What `keep_local` keeps."""

    bytes: int  # of all derived tables, on one replica
    replicas: int
    columns: tuple[str, ...]
    locators: tuple[str, ...]
    share_of_queries: float | None  # of the last week's, those that read only these columns


@dataclass(frozen=True)
class MoveFacts:
    """What only the mover knows."""

    late_rows: int | None = None
    last_move: Move | None = None
    conflicts: tuple[Conflict, ...] = ()
    alarms: tuple[str, ...] = ()  # what `check` would refuse now, such as a TTL
    freed_bytes: int | None = None  # by all trims, on all replicas
    last_upkeep: float | None = None
    local: LocalTables | None = None


@dataclass(frozen=True)
class WatermarkStatus:
    name: str
    type: str = ""
    published: str | None = None
    wished: str | None = None
    # Seconds since the epoch, or the number itself. A string has none.
    published_number: float | None = None
    wished_number: float | None = None
    state: State = "published"
    reason: str = ""


@dataclass(frozen=True)
class SegmentStatus:
    name: str
    source: str = ""
    where: str = ""
    rows: int | None = None  # stored, whether served or not
    bytes: int | None = None
    served_rows: int | None = None
    # The least and greatest value of the table's axis, among stored and among served rows.
    first: str | None = None
    last: str | None = None
    first_number: float | None = None
    last_number: float | None = None
    served_first_number: float | None = None
    served_last_number: float | None = None
    missing: str = ""


@dataclass(frozen=True)
class ExportStatus:
    value: str  # of the watermark. The lake has the rows before it.
    lag_seconds: float
    usual_lag_seconds: float  # the most that export_after explains


@dataclass(frozen=True)
class TableStatus:
    name: TableName
    watermarks: tuple[WatermarkStatus, ...] = ()
    segments: tuple[SegmentStatus, ...] = ()
    holds: tuple[str, ...] = ()
    error: str = ""
    late_rows: int | None = None
    last_move: Move | None = None
    published_at: float | None = None
    late_rows_visible: bool = False
    waiting: str = ""  # what an edit that takes long is waiting for
    axis: str = ""  # what the first watermark is compared with
    refreshed_at: float | None = None  # when the sizes were read
    statements: tuple[StatementStatus, ...] = ()
    export: ExportStatus | None = None
    conflicts: tuple[Conflict, ...] = ()
    alarms: tuple[str, ...] = ()
    freed_bytes: int | None = None
    last_upkeep: float | None = None
    local: LocalTables | None = None
