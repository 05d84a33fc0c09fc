"""The Iceberg table that suits a hot table: create it, evolve it, and select rows for it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Protocol

from pyiceberg import types as ice
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import TableAlreadyExistsError
from pyiceberg.partitioning import PARTITION_FIELD_ID_START, PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import Table, TableProperties
from pyiceberg.table.sorting import NullOrder, SortField, SortOrder
from pyiceberg.transforms import IdentityTransform, MonthTransform

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import UnmovableError
from hybridproxy.iceberg.encoding import UnstorableError, encode, iceberg_type, is_utf8
from hybridproxy.model import Column, TableName
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.types import parse_type

_NOTE = "ClickHouse "
_PROPERTIES = {
    "format-version": "2",
    TableProperties.PARQUET_COMPRESSION: "zstd",
    # A move a day would otherwise leave readers a manifest a day to open.
    TableProperties.MANIFEST_MERGE_ENABLED: "true",
    TableProperties.MANIFEST_MIN_MERGE_COUNT: "16",
}
_PROMOTIONS = [(ice.IntegerType(), ice.LongType()), (ice.FloatType(), ice.DoubleType())]


class Exportable(Protocol):
    """What decides the layout of a MergeTree table's rows in Iceberg."""

    @property
    def table(self) -> TableName: ...
    @property
    def columns(self) -> tuple[Column, ...]: ...
    @property
    def sorting_key(self) -> tuple[str, ...]: ...
    @property
    def time_column(self) -> str: ...


@dataclass(frozen=True)
class Layout:
    source: Exportable
    schema: Schema  # of the data files: the hot table's columns alone

    @classmethod
    def of(cls, source: Exportable, table: Table) -> Layout:
        fields = {field.name: field for field in table.schema().fields}
        return cls(source, Schema(*(fields[column.name] for column in source.columns)))

    def select(self, rows: str, row_hash: str, *, by_month: bool = False) -> str:
        """`rows` begins with FROM. `by_month` keeps few files open when they span many months."""
        items = [
            f"{encode(identifier(column.name), parse_type(column.type), field.field_type)} "
            f"AS _hp_{field.field_id}"
            for column, field in zip(self.source.columns, self.schema.fields, strict=True)
        ]
        month = [f"toYYYYMM({identifier(self.source.time_column)}, 'UTC')"] if by_month else []
        order = ", ".join([*month, *self.source.sorting_key])
        return f"SELECT {', '.join(items)}, {row_hash} AS _hp_row {rows}" + (
            f" ORDER BY {order}" if order else ""
        )


def check(source: Exportable, table: Table | None) -> None:
    """Refuse, before anything is written, what could not be read back."""
    fields = {field.name: field for field in table.schema().fields} if table else {}
    for column in source.columns:
        with _blaming(source, column):
            kind = parse_type(column.type)
            if not (field := fields.get(column.name)):
                iceberg_type(kind, binary=False)
                continue
            encode("x", kind, field.field_type)
            written_as = (field.doc or "").removeprefix(_NOTE)
            if written_as.startswith("AggregateFunction(") and written_as != column.type:
                raise UnstorableError(f"Iceberg holds states of another type, {written_as}")
    if table is None:
        return
    if table.format_version > 2:
        raise UnmovableError(
            source.table, "PyIceberg cannot write to an Iceberg table of version 3"
        )
    for partition in table.spec().fields:
        name = table.schema().find_column_name(partition.source_id)
        if name not in {column.name for column in source.columns}:
            raise UnmovableError(
                source.table, f"Iceberg is partitioned by {name}, which it does not have"
            )


async def binary_columns(
    clickhouse: ClickHouse, source: Exportable, table: Table | None
) -> set[str]:
    """Of the columns that Iceberg does not have yet, those with text that is not UTF-8."""
    known = {field.name for field in table.schema().fields} if table else set()
    checks = {
        column.name: valid
        for column in source.columns
        if column.name not in known
        if (valid := is_utf8(identifier(column.name), parse_type(column.type)))
    }
    if not checks:
        return set()
    counts = ", ".join(f"countIf(NOT ({valid}))" for valid in checks.values())
    [found] = await clickhouse.rows(f"SELECT {counts} FROM {source.table.sql}", EXACT)
    return set(itertools.compress(checks, found))


def create(catalog: Catalog, name: str, source: Exportable, binary: Collection[str]) -> Table:
    ids = itertools.count(1)
    schema = Schema(*(_field(column, binary, ids) for column in source.columns))
    fields = {field.name: field for field in schema.fields}
    time = fields.get(source.time_column)
    months = [
        PartitionField(
            each.field_id, PARTITION_FIELD_ID_START, MonthTransform(), f"{each.name}_month"
        )
        for each in [time]
        if each and MonthTransform().can_transform(each.field_type)
    ]
    order = [
        SortField(fields[column].field_id, IdentityTransform(), null_order=NullOrder.NULLS_LAST)
        for column in _sorted_alike(source)
    ]
    catalog.create_namespace_if_not_exists(name.rpartition(".")[0])
    try:
        return catalog.create_table(
            name,
            schema,
            partition_spec=PartitionSpec(*months),
            sort_order=SortOrder(*order) if order else SortOrder(order_id=0),
            properties=_PROPERTIES,
        )
    except TableAlreadyExistsError:
        return catalog.load_table(name)


def evolve(table: Table, source: Exportable, binary: Collection[str]) -> None:
    """Follow the columns that the hot table has gained, lost or widened."""
    fields = {field.name: field for field in table.schema().fields}
    nullable = {column.name: parse_type(column.type).nullable for column in source.columns}
    with table.update_schema() as update:
        for column in source.columns:
            if column.name not in fields:
                wanted = _field(column, binary, itertools.count(1))
                update.add_column((column.name,), wanted.field_type, wanted.doc)
            elif wider := _widened(fields[column.name], column):
                update.update_column((column.name,), field_type=wider)
        for field in fields.values():
            if field.required and nullable.get(field.name, True):
                update.make_column_optional((field.name,))


def _field(column: Column, binary: Collection[str], ids: Iterator[int]) -> ice.NestedField:
    kind = parse_type(column.type)
    stored = iceberg_type(kind, binary=column.name in binary, ids=ids)
    return ice.NestedField(next(ids), column.name, stored, not kind.nullable, _NOTE + column.type)


def _widened(field: ice.NestedField, column: Column) -> ice.IcebergType | None:
    """Another writer's narrow column may hold wrapped values, which widening would expose."""
    if not (field.doc or "").startswith(_NOTE):
        return None
    old, new = field.field_type, iceberg_type(parse_type(column.type), binary=False)
    if isinstance(old, ice.DecimalType) and isinstance(new, ice.DecimalType):
        return new if old.scale == new.scale and old.precision < new.precision else None
    return new if (old, new) in _PROMOTIONS else None


def _sorted_alike(source: Exportable) -> Iterator[str]:
    """The leading columns of the sorting key whose order their Iceberg types keep."""
    types = {column.name: parse_type(column.type).core for column in source.columns}
    for name in map(unquote, source.sorting_key):
        kind = types.get(name)
        if not kind or kind.is_container:
            return
        if kind.name != "String" and iceberg_type(kind, binary=False) == ice.StringType():
            return
        yield name


@contextlib.contextmanager
def _blaming(source: Exportable, column: Column) -> Iterator[None]:
    try:
        yield
    except UnstorableError as error:
        raise UnmovableError(source.table, f"in column {column.name}, {error}") from None
