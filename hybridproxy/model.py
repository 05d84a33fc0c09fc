"""What a hybrid table is, once it has been resolved against a live ClickHouse."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from hybridproxy.sql.quote import identifier, literal, readable

PlanKind = Literal["passthrough", "single", "pushdown", "union", "view"]
DerivedKind = Literal["rollup", "local", "locator"]
Terms = Literal["value", "elements", "tokens"]  # what a locator knows of its expression
# Where the rows of an Iceberg segment are read. "located" is the lake, where local tables point.
ColdSource = Literal["lake", "located", "local", "rollup", "statistics"]


class TableName(NamedTuple):
    database: str
    name: str

    @property
    def sql(self) -> str:
        return f"{identifier(self.database)}.{identifier(self.name)}"

    @property
    def readable(self) -> str:
        """Also SQL, but quoted only where that is needed."""
        return f"{readable(self.database)}.{readable(self.name)}"

    @property
    def all_rows(self) -> TableName:
        """The published view of a table that is tiered in place."""
        return self._replace(name=f"{self.name}__all")

    @property
    def prefixes(self) -> list[TableName]:
        """The hybrid tables that an object of this name could have been published for."""
        ends = (at for at in range(len(self.name)) if self.name.startswith("__", at))
        return [self._replace(name=self.name[:end]) for end in ends]

    def condition(self, column: str = "name") -> str:
        """What picks this table's rows from a system table."""
        return f"database = {literal(self.database)} AND {column} = {literal(self.name)}"

    def __str__(self) -> str:
        return f"{self.database}.{self.name}"


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    default_kind: str = ""  # as DESCRIBE has it: DEFAULT, MATERIALIZED, ALIAS or nothing
    default_expression: str = ""

    @property
    def hidden(self) -> bool:
        """Whether `SELECT *` leaves it out."""
        return self.default_kind in ("MATERIALIZED", "ALIAS")


@dataclass(frozen=True)
class SkipIndex:
    name: str
    type: str  # with its arguments, as `type_full` in system.data_skipping_indices
    expression: str


@dataclass(frozen=True)
class DerivedTable:
    """A local table that is computed from exactly the rows that an Iceberg segment serves."""

    name: str  # for people, such as a projection's
    table: TableName
    # The local columns, or those that bound a locator's runs. A rollup's are _hp_k0 and so on.
    keys: tuple[str, ...]
    aggregates: tuple[str, ...]  # and these in _hp_a0 and so on, as states unless they add up
    kind: DerivedKind = "rollup"
    expression: str = ""  # these two of a locator
    terms: Terms | None = None


@dataclass(frozen=True, kw_only=True)
class EngineKeys:
    """Of the table that stores the rows, looked up through Distributed, as ClickHouse spells it."""

    engine: str = ""
    engine_arguments: tuple[str, ...] = ()  # without those of replication
    sorting_key: str = ""
    partition_key: str = ""
    sampling_key: str = ""


@dataclass(frozen=True, kw_only=True)
class SegmentFacts(EngineKeys):
    """What a publication finds out about a segment, and the planner takes as it is."""

    direct: bool = False  # it is read from the user's own table, and not through a typed view
    distributed: bool = False  # other servers evaluate what is sent to it
    missing: str = ""  # why it cannot be read at present; a query that needs it must fail
    metadata_location: str = ""  # of the one Iceberg commit that its reader ever reads
    derived_tables: tuple[DerivedTable, ...] = ()
    # The types in which its source stores the columns that are read by a cast alone.
    stored: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def is_on_s3(self) -> bool:
        return self.metadata_location.startswith("s3")


def fields_of(record: EngineKeys, base: type[EngineKeys]) -> dict[str, Any]:
    """Those that it has from one of its base classes, by name."""
    return {each.name: getattr(record, each.name) for each in fields(base)}


@dataclass(frozen=True)
class Segment(SegmentFacts):
    """Reading `relation` under `where` gives exactly this segment's rows, in the table's types."""

    name: str
    where: str  # over bare column names, with each watermark's literal filled in
    relation: TableName  # unfiltered; it has the table's columns, hidden ones hidden
    # Where FINAL and SAMPLE go when `relation` is a view of a MergeTree-family table.
    source: TableName | None = None
    underlying: tuple[TableName, ...] = ()  # what `relation` reads, when it is a view
    late: bool = False  # its snapshot does not tell what it gives, as when it holds late rows
    # What its rows meet besides `where`, such as late rows beside exported ones. It prunes nothing,
    # and may name virtual columns.
    restriction: str = ""
    is_alone: bool = False  # its table has no other rows, as is checked when the lake is read too
    rows: str = ""  # a subquery that is read in place of `relation`
    stamp: str = ""  # of a `late` one: equal whenever it gives the same rows, if that can be told
    final: str = ""  # true of the rows that FINAL shows, where `relation` cannot take FINAL


@dataclass(frozen=True)
class HybridTable:
    """The published definition. Any change to it gives a new `revision`."""

    name: TableName
    columns: tuple[Column, ...]
    segments: tuple[Segment, ...]
    revision: str
    watermarks: Mapping[str, str] = field(default_factory=dict)  # name -> value, as people read it
    derived: Mapping[str, str] = field(default_factory=dict)  # column -> the expression it equals
    in_place: bool = False  # `name` is the first segment's own table
    skip_indexes: tuple[SkipIndex, ...] = ()  # the first segment's
    allow_gaps: bool = False
    access: str = ""  # a digest of the row policies that the Iceberg segments' views apply
    hot_tables: tuple[TableName, ...] = ()  # whose policies those are
    erasures: int = 0  # when it grows, nothing that was remembered of the table may be kept
    simpler: tuple[Form, ...] = ()  # where late rows are visible; the simplest first
    has_cold_rows: bool = True  # False until the first export
    # Columns that some cold rows lack, and read as whatever the column's expression is at present.
    computed_columns: frozenset[str] = frozenset()
    # Columns from which cold rows compute what MATERIALIZE COLUMN wrote into the hot ones.
    materialized_from: frozenset[str] = frozenset()
    takes_statements: bool = False  # a mover can carry them out on its cold rows
    is_changing: bool = False  # one has yet to reach them
    # If the lake holds rows that the hot table still serves: its segments' predicates by that.
    exported: tuple[str, ...] = ()
    serial: int = 0  # of the publication
    has_movers: bool = False  # they write its lake
    objects: frozenset[TableName] = frozenset()  # those that were created for it

    @property
    def view(self) -> TableName:
        """The published view, which holds every row."""
        return self.name.all_rows if self.in_place else self.name

    @property
    def without_late_rows(self) -> HybridTable:
        return self.simpler[0].table if self.simpler else self


@dataclass(frozen=True)
class Form:
    """A cheaper way to read a table, which is right while its late rows allow it."""

    table: HybridTable
    unless: str  # a query that gives a row if they do not; empty if they always do
    # A cheaper query, of names in `_hp_part`. While they stay, so does the answer to `unless`.
    parts: str = ""


@dataclass(frozen=True)
class Dependent:
    """An object through which a query reads a table that is tiered in place."""

    table: TableName
    kind: str
    select: str = ""  # of a plain view


@dataclass(frozen=True)
class DataFile:
    path: str
    rows: int
    size: int
    # Least and greatest value of each date or time column that is known to hold no NULL here,
    # in microseconds since the epoch. A date counts as its midnight in UTC.
    spans: Mapping[str, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """The state of an Iceberg table that a segment's relation reads at present."""

    metadata_location: str
    files: tuple[DataFile, ...]
    # Differs whenever the same files may read differently: schema and delete files.
    reading: str = ""
    has_deletes: bool = False  # so a file's statistics count rows that are gone


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Checksum:
    """Equal for equal multisets of rows."""

    rows: int = 0
    checksum: int = 0

    def __add__(self, other: Checksum) -> Checksum:
        return Checksum(self.rows + other.rows, (self.checksum + other.checksum) % 2**64)

    def __neg__(self) -> Checksum:
        return Checksum(-self.rows, -self.checksum % 2**64)

    def __sub__(self, other: Checksum) -> Checksum:
        return self + -other
