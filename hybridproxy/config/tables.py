"""The keys that define hybrid tables."""

from __future__ import annotations

import difflib
import logging
import math
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from hybridproxy.config.amounts import Budget, Period, parse_budget, parse_period, parse_window
from hybridproxy.config.base import Bytes, KeyProblem, Seconds, Section
from hybridproxy.config.dates import parse_moment
from hybridproxy.config.fragments import parse_table_name, tidy, watermarks_in
from hybridproxy.config.shorthand import spell_out
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.sql.lexer import tokens_of

log = logging.getLogger(__name__)

TICKS_PER_SECOND = {
    "seconds": 1,
    "milliseconds": 10**3,
    "microseconds": 10**6,
    "nanoseconds": 10**9,
}


def _accepted_by(parse: Callable[[str], object]) -> AfterValidator:
    """Keep a value as it was written, if it can be parsed."""

    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


def _word(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise ValueError("use letters, digits and _, and begin with a letter")
    return text


def _segment_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        raise ValueError("use up to 64 letters, digits, - and _")
    return text


def _predicate(text: str) -> str:
    predicate = tidy(text)
    watermarks_in(predicate)  # raises ValueError for a bad {name}
    return predicate


def _source(text: str) -> str:
    source = tidy(text)
    tokens = tokens_of(source)
    is_call = tokens[0].kind == "word" and source[tokens[0].end :].lstrip().startswith("(")
    if not parse_table_name(source, "any") and not (is_call and source.endswith(")")):
        raise ValueError("write a table, such as db.events_hot, or a table function")
    return source


def _or_never(value: object, as_seconds: Callable[[object], float]) -> float:
    return math.inf if value == "never" else as_seconds(value)


def _not_hidden(value: object) -> object:
    """Take the former value `hidden` for no value, so that a file which has it is still served."""
    if value == "hidden":
        log.warning("late_rows: hidden no longer has an effect. Delete that line.")
        return None
    return value


def _suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), 1)
    return f" Did you mean {close[0]}?" if close else ""


_Word = Annotated[str, AfterValidator(_word)]
_Scalar = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})]


class IcebergRef(Section):
    catalog: str
    """A name under `catalogs`."""
    table: str
    """The table in that catalog, as namespace.table."""

    @model_validator(mode="after")
    def _has_a_namespace(self) -> Self:
        if "." not in self.table.strip("."):
            raise KeyProblem("write it as namespace.table", "table")
        return self


class SegmentConfig(Section):
    name: Annotated[str, AfterValidator(_segment_name)]
    """Shown in headers, metrics and messages."""
    where: Annotated[str, AfterValidator(_predicate)]
    """The rows that this segment serves: any ClickHouse predicate, with {watermarks}."""
    source: Annotated[str, AfterValidator(_source)] | None = Field(default=None, repr=False)
    """A table, or a table function such as cluster(), remote(), icebergS3() or s3()."""
    iceberg: IcebergRef | None = None
    """An Iceberg table in a catalog, instead of `source`. `move` can write to it."""
    settings: dict[_Word, _Scalar] = Field(default={})
    """ClickHouse settings for reading this segment, or object_storage_cluster."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.source is None) == (self.iceberg is None):
            raise ValueError("give either source or iceberg")
        return self


class TablePolicies(Section):
    keep_hot: Annotated[str, _accepted_by(parse_period)] | None = None
    """Makes `serve` move, trim and maintain by itself, keeping this much hot: 90 days."""
    export_after: Annotated[str, _accepted_by(parse_period)] | None = None
    """Makes `serve` put rows into the lake long before `keep_hot` frees them: 1 hour."""
    keep_total: Annotated[str, _accepted_by(parse_period)] | None = None
    """Makes `maintain` remove older rows from the lake: 2 years. A TTL must agree with it."""
    keep_snapshots: Annotated[Seconds, WrapValidator(_or_never)] | None = None
    """When `maintain` expires superseded snapshots and their files: after 7 days, or never."""
    keep_local: Annotated[_Scalar, _accepted_by(parse_budget)] | None = None
    """Disk for copies of cold columns: a share of what is freed, by default 10%, or a size."""
    local_columns: list[str] = Field(default=[])
    """The columns that `keep_local` keeps before all others."""
    time_unit: Literal["seconds", "milliseconds", "microseconds", "nanoseconds"] | None = None
    """For `keep_hot` and `keep_total`, where the watermark is an integer since 1970."""
    catalog_upkeep: bool = False
    """The catalog compacts files and expires snapshots by itself, so `maintain` does neither."""
    late_rows: Annotated[Literal["visible"] | None, BeforeValidator(_not_hidden)] = None
    """Only matters where others fill the Iceberg table. Elsewhere late rows are always visible."""
    definer: bool = False
    """The view reads with the proxy's rights, for accounts that may read only the hybrid name."""

    @property
    def local_budget(self) -> Budget:
        return parse_budget(self.keep_local or "10%")


class TableDefaults(TablePolicies):
    catalog: str | None = None
    """The catalog of the tables that have `tier_by`, if `catalogs` has several."""


class TableConfig(TablePolicies):
    segments: list[SegmentConfig] = Field(default=[], min_length=1)
    """Where the rows lie. The first gives the columns and takes inserts."""
    tier_by: str | None = None
    """Instead of `segments`: tier the table in place by this column, at the watermark hot_from."""
    watermarks: dict[_Word, Annotated[_Scalar, _accepted_by(parse_moment)]] = Field(default={})
    """Named values, used as {name}. Each takes the type of what it is compared with."""
    derived: dict[str, Annotated[str, AfterValidator(tidy)]] = Field(default={})
    """Columns that always equal an expression, such as event_date: toDate(event_time)."""
    allow_gaps: bool = False
    """Rows that match no segment's predicate are meant to be hidden."""

    @property
    def hot_period(self) -> Period | None:
        return parse_period(self.keep_hot) if self.keep_hot else None

    @property
    def export_period(self) -> Period | None:
        return parse_period(self.export_after) if self.export_after else None

    @property
    def total_period(self) -> Period | None:
        return parse_period(self.keep_total) if self.keep_total else None

    @property
    def snapshots_kept(self) -> float:
        """For how many seconds."""
        return 7 * 86_400 if self.keep_snapshots is None else self.keep_snapshots

    @property
    def has_upkeep(self) -> bool:
        """Whether `serve` runs `maintain`."""
        return bool(self.keep_hot or self.keep_total) or self.keep_snapshots not in (None, math.inf)

    @property
    def lake_watermarks(self) -> set[str]:
        """Those that bound a segment with an `iceberg:` block."""
        return {name for s in self.segments if s.iceberg for name in watermarks_in(s.where)}

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if not self.segments:
            raise KeyProblem("is required, unless the table has tier_by", "segments")
        if self.segments[0].iceberg:
            problem = "the first segment takes inserts, so it needs a source"
            raise KeyProblem(problem, "segments", 0, "iceberg")
        unused = set(self.watermarks)
        for index, segment in enumerate(self.segments):
            if any(segment.name == earlier.name for earlier in self.segments[:index]):
                raise KeyProblem(f"two segments are named {segment.name}", "segments", index)
            for name in watermarks_in(segment.where):
                if name not in self.watermarks:
                    problem = f"{name} is not under watermarks.{_suggest(name, self.watermarks)}"
                    raise KeyProblem(problem, "segments", index, "where")
                unused.discard(name)
        if unused:
            problem = f"no segment uses it. Write {{{min(unused)}}} in a where, without quotes"
            raise KeyProblem(problem, "watermarks", min(unused))
        for key in ("keep_hot", "keep_total"):
            if getattr(self, key) and len(self.lake_watermarks) != 1:
                raise KeyProblem("needs an iceberg segment that one watermark bounds", key)
        hot, total = self.hot_period, self.total_period
        if hot and total and total.hours < hot.hours:
            raise KeyProblem(f"is shorter than keep_hot, which is {self.keep_hot}", "keep_total")
        kinds = [bool(segment.iceberg) for segment in self.segments]
        if export := self.export_period:
            if not hot or kinds != [False, True]:
                raise KeyProblem(
                    "needs keep_hot, and only one segment beside the lake", "export_after"
                )
            if export.hours > hot.hours:
                raise KeyProblem(
                    f"is longer than keep_hot, which is {self.keep_hot}", "export_after"
                )
        if self.late_rows == "visible" and kinds != [False, True]:
            raise KeyProblem("visible needs two segments: a source, then iceberg", "late_rows")
        return self


class TableKeys(Section):
    tables: dict[str, TableConfig] = Field(default={})
    """The hybrid tables, by database.table. Each is published as a view of that name."""
    catalogs: dict[str, dict[str, _Scalar]] = Field(default={}, repr=False)
    """Iceberg catalogs by name, each with PyIceberg's own properties."""
    defaults: TableDefaults = TableDefaults()
    """Keys that every table with an Iceberg segment has, unless it gives its own."""
    # A proxy must have time to confirm the definition within it.
    trim_grace: Annotated[Seconds, AfterValidator(lambda seconds: max(seconds, 1))] = 600
    """How long rows stay in the hot table after their watermark has moved."""
    move_interval: Seconds = 900
    """How often `keep_hot` looks for work."""
    move_window: Annotated[str, _accepted_by(parse_window)] | None = None
    """When scheduled work may start, in UTC: 22:00-06:00. By default, at any time."""
    move_rate: Bytes | None = None
    """The most that an export reads in a second, uncompressed: 50MB. By default, no limit."""

    def may_move_at(self, hour: int, minute: int) -> bool:
        start, end = parse_window(self.move_window or "00:00-24:00")
        now = hour * 60 + minute
        if start < end:
            return start <= now < end
        return now >= start or now < end  # the window spans midnight

    @cached_property
    def source_tables(self) -> frozenset[TableName]:
        found = (
            parse_table_name(segment.source or "", name.database)
            for name, table in self.hybrid_tables.items()
            for segment in table.segments
        )
        return frozenset(filter(None, found))

    @cached_property
    def has_table_in_place(self) -> bool:
        return any(
            parse_table_name(table.segments[0].source or "", name.database) == name
            for name, table in self.hybrid_tables.items()
        )

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, given: object) -> object:
        return spell_out(given) if isinstance(given, dict) else given

    @cached_property
    def hybrid_tables(self) -> dict[TableName, TableConfig]:
        names = ((parse_table_name(key), table) for key, table in self.tables.items())
        return {name: table for name, table in names if name}

    def key_of(self, name: TableName) -> str:
        """The table's name as the file spells it."""
        return next((key for key in self.tables if parse_table_name(key) == name), str(name))

    def find_table(self, text: str) -> TableName:
        """The hybrid table that a command's argument names."""
        name = parse_table_name(text)
        if name is None or name not in self.hybrid_tables:
            raise HybridError(f"{text} is not under tables.{_suggest(text, self.tables)}")
        return name

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        for catalog, properties in self.catalogs.items():
            if re.search("[#?]", properties.get("warehouse", "")):
                problem = "PyIceberg would cut it short at # or ?. Choose a path without them"
                raise KeyProblem(problem, "catalogs", catalog, "warehouse")
        seen = set()
        for key, table in self.tables.items():
            name = parse_table_name(key)
            if name is None:
                raise KeyProblem("write it as database.table, with `` if needed", "tables", key)
            if name in seen:
                raise KeyProblem(f"{name} is defined twice", "tables", key)
            seen.add(name)
            for index, segment in enumerate(table.segments):
                self._check_source(name, segment, index, key)
        return self

    def _check_source(self, name: TableName, segment: SegmentConfig, index: int, key: str) -> None:
        keys = "tables", key, "segments", index
        if segment.iceberg and (catalog := segment.iceberg.catalog) not in self.catalogs:
            problem = f"{catalog} is not under catalogs.{_suggest(catalog, self.catalogs)}"
            raise KeyProblem(problem, *keys, "iceberg", "catalog")
        if index and segment.source and parse_table_name(segment.source, name.database) == name:
            problem = "is the hybrid table itself, which only the first segment's source may be"
            raise KeyProblem(problem, *keys, "source")
