"""The published definition: what all proxies follow, kept in the hybrid view's comment."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, computed_field, model_validator

from hybridproxy.config.fragments import fill
from hybridproxy.config.tables import IcebergRef
from hybridproxy.ledger.field_map import FieldMap
from hybridproxy.ledger.state import SnapshotRef
from hybridproxy.ledger.statements import Statement
from hybridproxy.model import (
    Column,
    HybridTable,
    Segment,
    SegmentFacts,
    SkipIndex,
    TableName,
    digest,
    fields_of,
)
from hybridproxy.sql.engines import has_replication_log, is_merge_tree, merging_mode
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.forms import AppendedRows, LateLake, with_forms
from hybridproxy.tables.merging import Merging
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.source_columns import Drops
from hybridproxy.tables.succession import Former, Parting
from hybridproxy.tables.watermarks import Watermark
from hybridproxy.tables.witness.record import Bypass, Witnessed


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Verified(_Stored):
    """A state of the Iceberg table that held every row of its segment."""

    uuid: str
    snapshot: SnapshotRef
    metadata_location: str
    exports: int  # as the ledger had them
    accepted: float
    erasures: int


class Dispute(_Stored):
    """The rows in which an Iceberg table that went back differs from its verified state."""

    where: str
    message: str


@dataclass(frozen=True, kw_only=True)
class SegmentDefinition(SegmentFacts):
    """A segment as it is published: its entry in the file, what was found, and its objects."""

    name: str
    where: str  # with its {watermarks}
    origin: str  # equal for equal sources; tells nothing of their secrets
    label: str  # the source, for people
    view: TableName  # how the names of its views start. It has none if it is `direct`.
    table: TableName  # the user's own, the one that keeps a function, or how a reader's name starts
    function: bool = False
    iceberg: IcebergRef | None = None
    settings: dict[str, str] = field(default_factory=dict)
    held_rows: bool = False  # its Iceberg table was seen with rows, so it may not vanish
    local: TableName | None = None  # the table behind a Distributed one
    # Under which a `source:` still has renamed columns.
    former_names: dict[str, str] = field(default_factory=dict)
    drops: Drops = field(default_factory=Drops)  # of a `source:`
    fields: FieldMap | None = None
    incomplete: tuple[str, ...] = ()  # columns that some of the lake's rows have no value of
    column_conflict: str = ""  # why the cold values of some columns are not known
    verified: Verified | None = None
    dispute: Dispute | None = None
    # Of an Iceberg segment that is fenced: a digest of the rules that its views enforce. They then
    # read with the proxy's rights, through a reader that is closed to others or through none.
    access: str = ""
    closed_reader: bool = False
    generation: str = ""  # a digest of its views and its reader, in their names
    unmerged: bool = False  # its view merges carried rows into older ones, or hides a mirror
    has_late_rows: str = ""  # a query, where late rows are visible
    appended: AppendedRows | None = None
    # Under `kept_from`, the ranges in handover of which it serves a row. Its views see no others.
    served_ranges: tuple[str, ...] = ()

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def _named(self, name: TableName, suffix: str = "") -> TableName:
        generation = f"__{self.generation}" if self.generation else ""
        return name._replace(name=f"{name.name}{generation}{suffix}")

    @property
    def reader(self) -> TableName:
        """The table that the typed view reads."""
        return self._named(self.table) if self.iceberg else self.table

    @property
    def has_reader(self) -> bool:
        return self.closed_reader or not self.access

    @property
    def plain_view(self) -> TableName | None:
        """The typed view's name without a generation, if that is a view of its own."""
        return self.view if self.generation and not self.direct else None

    @property
    def late_view(self) -> TableName | None:
        return self._named(self.view, "__late") if self.has_late_rows else None

    @property
    def final_view(self) -> TableName | None:
        """A typed view that reads with FINAL, where the table merges rows and needs a cast."""
        if self.direct or not merging_mode(self.engine):
            return None
        return self._named(self.view, "__final")

    @property
    def computed_columns(self) -> set[str]:
        """Those that some of the lake's rows read as the column's present expression."""
        fields = self.fields.columns if self.fields else {}
        return set(self.incomplete) - {name for name, each in fields.items() if each.filled}

    @property
    def materialized_from(self) -> set[str]:
        """The columns from which the lake's rows still compute what MATERIALIZE COLUMN wrote."""
        fields = self.fields.columns if self.fields else {}
        return {name for each in fields.values() for name in columns_in(each.filled)} & set(fields)

    @property
    def relation(self) -> TableName:
        return self.table if self.direct else self._named(self.view)


class Definition(_Stored):
    version: Literal[1, 2] = 1
    name: TableName
    serial: int = 0  # counts publications: the highest on any replica holds
    created_at: float = 0
    published_at: float = 0
    changed_at: float = 0  # ClickHouse's clock at the last change of a predicate or a source
    trust_seconds: float = 0  # for how long after a look a proxy may use it; 0 if it does not say
    trusted_until: float = 0  # earlier ones, whose term was longer, may be in use until then
    timezone: str = "UTC"
    segments: tuple[SegmentDefinition, ...]
    watermarks: dict[str, Watermark] = {}
    # With export_after, a watermark tells which rows the lake has. From this value of it on, the
    # hot table has every row too, and serves them.
    kept_from: dict[str, str] = {}
    columns: tuple[Column, ...] = ()
    ephemeral: tuple[Column, ...] = ()  # the EPHEMERAL columns that defaults of the others read
    comments: dict[str, str] = {}
    skip_indexes: tuple[SkipIndex, ...] = ()
    declared: dict[str, str] = {}  # `derived`, as the file has it
    derived: dict[str, str] = {}  # that, and what the columns' own expressions say
    allow_gaps: bool = False
    definer: bool = False
    asks_for_late_rows: bool = False  # so they show beside an Iceberg table that others write too
    policies: str = ""  # digests of the first segment's row policies, as the replicas have them
    guard: TableName | None = None  # the view that fails once the table has to be fenced
    has_policies: bool = False  # its objects carry row policies of ours
    retired: dict[str, float] = {}  # the objects that wait for the collector, and since when
    # When a segment other than Iceberg gained rows: the time, its name and its new predicate.
    retreats: tuple[tuple[float, str, str], ...] = ()
    witnessed: Witnessed | None = None  # of the hot table, once it has rows in a lake
    statements: tuple[Statement, ...] = ()  # as the ledger has them
    # See `succession.py`.
    parting: Parting | None = None
    former: tuple[Former, ...] = ()
    is_vacant: bool = False  # no table that can be tiered has the name
    home: TableName | None = None  # the entry that keeps it up, if the file has none for its name

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Earlier releases showed late rows only on request, and derived only rollups."""
        segments = [
            {"derived_tables": each.get("rollups", ()), **each} if isinstance(each, dict) else each
            for each in stored.get("segments", ())
        ]
        asks = stored.get("late_rows", False)
        return {"asks_for_late_rows": asks, **stored, "segments": segments}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def late_rows(self) -> bool:
        """Whether the views show them."""
        return any(segment.has_late_rows for segment in self.segments)

    @property
    def in_place(self) -> bool:
        """Whether it bears the name of its first segment's own table."""
        return self.segments[0].table == self.name

    @property
    def is_replicated(self) -> bool:
        """Whether the first segment's rows lie in a table whose replicas can be found."""
        return has_replication_log(self.segments[0].engine)

    def with_version(self) -> Definition:
        """At version 2, older proxies leave it alone, and pass its queries to the view.

        In place they would pass them to the hot table, so there they must be able to read it.
        """
        return self.but(version=1 if self.in_place else 2)

    @property
    def view(self) -> TableName:
        """The hybrid view, whose comment holds this definition."""
        return self.name.all_rows if self.in_place else self.name

    @property
    def bypasses(self) -> tuple[Bypass, ...]:
        """The changes that went round the proxy, and that nobody has resolved."""
        return self.witnessed.bypasses if self.witnessed else ()

    @property
    def takes_statements(self) -> bool:
        """Whether all its cold rows lie in one lake, which movers fill from the first segment."""
        first, *others = self.segments
        if len(others) != 1 or not others[0].iceberg:
            return False
        is_ours = bool(others[0].verified) or not others[0].held_rows
        return is_ours and is_merge_tree(first.engine) and not first.function

    @property
    def pending(self) -> list[Statement]:
        return [statement for statement in self.statements if statement.is_pending]

    @property
    def is_half_done(self) -> bool:
        """Whether some cold rows may have yet to get a recorded statement."""
        return any(statement.is_half_done for statement in self.statements)

    @property
    def is_catching_up(self) -> bool:
        """Whether its bypasses are ones that a mover settles without being told."""
        if not (witnessed := self.witnessed):
            return False
        return witnessed.can_be_followed or (witnessed.is_replaced and bool(self.parting))

    @property
    def disputed_bypasses(self) -> list[Bypass]:
        """Those for which an operator must choose now. The others wait behind them."""
        if not self.witnessed or not self.bypasses or self.is_catching_up:
            return []
        oldest = self.witnessed.oldest
        return [each for each in self.bypasses if each in oldest or not each.is_plain]

    @property
    def merging(self) -> Merging:
        return Merging.of(self.segments[0], self.columns, self.timezone)

    @property
    def hot_tables(self) -> list[TableName]:
        """The first segment's table, and the one behind it."""
        return [name for name in (self.segments[0].table, self.segments[0].local) if name]

    def predicates(self) -> dict[str, str]:
        """Each segment's predicate, with the watermarks filled in. Queries go by `as_served`."""
        return {
            segment.name: fill(segment.where, lambda name: self.watermarks[name].literal)
            for segment in self.segments
        }

    @property
    def as_served(self) -> Definition:
        """With the watermarks by which queries choose a segment."""
        watermarks = dict(self.watermarks)
        for name in watermarks.keys() & self.kept_from.keys():
            kept = watermarks[name].at(self.kept_from[name])
            watermarks[name] = min(watermarks[name], kept, key=lambda each: each.key)
        return self.but(watermarks=watermarks) if self.kept_from else self

    @property
    def exports_ahead(self) -> bool:
        return self.as_served.watermarks != self.watermarks

    def layout(self) -> list[tuple[str, str]]:
        """Which source serves which rows."""
        predicates = self.predicates()
        return [(segment.origin, predicates[segment.name]) for segment in self.segments]

    def identity(self, segment: SegmentDefinition) -> str:
        """What a segment's objects mean. A change to it needs new objects, under a new name."""
        return digest(segment.origin, sorted(segment.settings.items()), self.segments[0].origin)

    def objects(self) -> set[TableName]:
        """All that is published. The collector drops whatever else was made for the table."""
        names: list[TableName | None] = [self.view, self.guard]
        for segment in self.segments:
            names += [segment.relation, segment.plain_view, segment.late_view, segment.final_view]
            names += [each.table for each in segment.derived_tables]
            if segment.has_reader:
                names.append(segment.reader)
        return {name for name in names if name}

    def sources(self) -> set[TableName]:
        """The tables whose ALTERs it must follow. Those behind Distributed may be elsewhere."""
        return {name for s in self.segments for name in (s.table, s.local) if name}

    def segment(self, name: str) -> SegmentDefinition:
        return next(segment for segment in self.segments if segment.name == name)

    def with_segment(self, segment: SegmentDefinition) -> Definition:
        """With this in place of the segment of its name."""
        segments = (segment if each.name == segment.name else each for each in self.segments)
        return self.but(segments=tuple(segments))

    def index(self, segment: SegmentDefinition) -> int:
        return [each.name for each in self.segments].index(segment.name)

    def moved(self, name: str, text: str) -> Definition:
        """With one watermark at the value that a person typed."""
        if name not in self.watermarks:
            known = ", ".join(self.watermarks) or "none"
            raise TableError(self.name, f"{name} is not one of its watermarks: {known}.")
        try:
            watermark = self.watermarks[name].at(text)
        except ValueError as error:
            raise TableError(self.name, f"{name}: {error}.", "watermarks", name) from None
        return self.but(watermarks={**self.watermarks, name: watermark})

    def to_table(self, failing: Sequence[Segment] = ()) -> HybridTable:
        """As the planner sees it. `failing` are further segments, for rows in conflict."""
        served, hidden = self.as_served, self.merging.hidden
        predicates = served.predicates()
        segments = [
            Segment(
                name=segment.name,
                where=predicates[segment.name],
                relation=segment.relation,
                source=segment.table if is_merge_tree(segment.engine) else None,
                underlying=() if segment.direct or segment.access else (segment.reader,),
                late=segment.unmerged or bool(segment.column_conflict),
                final=f"NOT ({hidden})" if hidden and segment.iceberg else "",
                **fields_of(segment, SegmentFacts),
            )
            for segment in self.segments
        ]
        users_own = {s.table for s in self.segments if not s.function and not s.iceberg}
        database = self.name.database
        retired = {TableName(database, name.removeprefix(f"{database}.")) for name in self.retired}
        table = HybridTable(
            self.name,
            self.columns,
            (*segments, *self.disputed_segments(), *failing),
            f"{self.serial}-{digest(self.model_dump_json())}",
            {name: watermark.value for name, watermark in served.watermarks.items()},
            self.derived,
            self.in_place,
            self.skip_indexes,
            self.allow_gaps,
            self.policies,
            tuple(self.hot_tables) if any(s.iceberg for s in self.segments) else (),
            sum(s.verified.erasures for s in self.segments if s.verified),
            has_cold_rows=any(s.held_rows or not s.iceberg for s in self.segments[1:]),
            computed_columns=frozenset(n for s in self.segments for n in s.computed_columns),
            materialized_from=frozenset(n for s in self.segments for n in s.materialized_from),
            serial=self.serial,
            has_movers=any(segment.verified for segment in self.segments),
            objects=frozenset(self.objects() - users_own | retired),
            takes_statements=self.takes_statements,
            is_changing=bool(self.pending or self.bypasses),
            exported=tuple(self.predicates().values()) if self.exports_ahead else (),
        )
        lakes = [
            LateLake(each.name, each.late_view, each.has_late_rows, each.appended)
            for each in self.segments
            if each.late_view
        ]
        return with_forms(table, lakes, self.merging) if lakes else table

    def disputed_segments(self) -> list[Segment]:
        """They serve no row, and fail the queries that cannot be pruned of them."""
        return [
            Segment(
                f"{each.name}-conflict",
                f"({self.as_served.predicates()[each.name]}) AND {each.dispute.where}",
                each.relation,
                missing=each.dispute.message,
            )
            for each in self.segments
            if each.dispute
        ]


def newest(found: Iterable[Definition | None], known: Definition | None) -> Definition | None:
    """The latest, among what the replicas hold. `known` may come from one that is down now."""
    present = [definition for definition in found if definition]
    # A view that was dropped and published anew starts a new line, which memory must not undo.
    if known and all(definition.created_at == known.created_at for definition in present):
        present.append(known)
    return max(present, key=lambda each: (each.serial, each.changed_at), default=None)
