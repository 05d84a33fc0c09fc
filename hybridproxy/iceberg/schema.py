"""The Iceberg table that suits a hot table: create it, evolve it, and select rows for it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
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
from hybridproxy.iceberg.encoding import (
    UnstorableError,
    encode,
    encode_exact,
    encode_readable,
    iceberg_type,
    is_utf8,
    split_types,
)
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.ledger.field_map import EXACT_SUFFIX, NOTE, ColumnField, FieldMap
from hybridproxy.ledger.lake_events import FieldsChanged
from hybridproxy.model import Column, SkipIndex, TableName, digest
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.types import parse_type

_PROPERTIES = {
    "format-version": "2",
    TableProperties.PARQUET_COMPRESSION: "zstd",
    # A move a day would otherwise leave readers a manifest a day to open.
    TableProperties.MANIFEST_MERGE_ENABLED: "true",
    TableProperties.MANIFEST_MIN_MERGE_COUNT: "16",
}
# Virtual columns and aliases that our statements need, and that a column of the name would hide.
_RESERVED = re.compile(r"_path|_part|_partition_id|_part_offset|_shard_num|_hp_.*")
_COMMENT_LENGTH = 255  # Glue takes no longer one, nor one of several lines
_PROMOTIONS = [(ice.IntegerType(), ice.LongType()), (ice.FloatType(), ice.DoubleType())]


class Exportable(Protocol):
    """What decides the layout of a MergeTree table's rows in Iceberg."""

    @property
    def table(self) -> TableName: ...
    @property
    def columns(self) -> tuple[Column, ...]: ...
    @property
    def aliases(self) -> tuple[str, ...]: ...
    @property
    def sorting_key(self) -> tuple[str, ...]: ...
    @property
    def time_column(self) -> str: ...
    @property
    def skip_indexes(self) -> tuple[SkipIndex, ...]: ...


@dataclass(frozen=True)
class Layout:
    """The columns of the data files, and the expression that gives each."""

    source: Exportable
    schema: Schema
    items: tuple[str, ...]
    bloom_filters: tuple[str, ...]  # fields

    @classmethod
    def of(
        cls,
        source: Exportable,
        table: Table,
        fields: FieldMap,
        others: Mapping[int, str] = {},
        without: Collection[str] = (),
    ) -> Layout:
        """`others` are the ClickHouse types of further fields, which rewritten rows keep."""
        stored, items = {field.field_id: field for field in table.schema().fields}, {}
        columns = [column for column in source.columns if column.name not in without]
        for column in columns:
            field, name = fields.columns[column.name], identifier(column.name)
            kind = parse_type(column.type)
            if field.readable in stored:
                items[field.readable] = encode_readable(name, kind)
            items[field.id] = (
                encode_exact(name, kind)
                if field.readable
                else encode(name, kind, stored[field.id].field_type)
            )
        for number, kind_name in others.items():
            other = f"_hp_other_{number}"
            items[number] = encode(other, parse_type(kind_name), stored[number].field_type)
        indexed = {
            unquote(token.text)
            for index in source.skip_indexes
            if re.match(r"bloom_filter|set\b", index.type)
            for token in tokens_of(index.expression)
        }
        filtered = (fields.columns[c.name].id for c in columns if c.name in indexed)
        return cls(
            source,
            Schema(*(stored[number] for number in items)),
            tuple(f"{sql} AS _hp_{number}" for number, sql in items.items()),
            tuple(stored[number].name for number in filtered),
        )

    def select(self, rows: str, row_hash: str, *, by_month: bool = False) -> str:
        """`rows` begins with FROM. `by_month` keeps few files open when they span many months."""
        time = self.source.time_column
        month = [f"toYYYYMM({identifier(time)}, 'UTC')"] if by_month and time else []
        order = ", ".join([*month, *self.source.sorting_key])
        return f"SELECT {', '.join(self.items)}, {row_hash} AS _hp_row {rows}" + (
            f" ORDER BY {order}" if order else ""
        )


def check(source: Exportable, table: Table | None, fields: FieldMap | None) -> None:
    """Refuse, before anything is written, what could not be read back."""
    names = {column.name for column in source.columns}
    for name in sorted({*names, *source.aliases}):
        if _RESERVED.fullmatch(name):
            raise UnmovableError(
                source.table,
                f"its column {name} hides a name that moving them needs. Rename the column, "
                f"for example to {name.strip('_')}_",
            )
    for column in source.columns:
        try:
            _fields(column, column.name, (), itertools.count(1))
        except UnstorableError as error:
            raise UnmovableError(source.table, f"in column {column.name}, {error}") from None
        if split_types(parse_type(column.type)) and column.name + EXACT_SUFFIX in names:
            taken = f"the name {column.name}{EXACT_SUFFIX} is needed for its exact values"
            raise UnmovableError(source.table, f"in column {column.name}, {taken}")
    if table is None or fields is None:
        return
    for column in source.columns:
        field = fields.columns[column.name]
        if not field.id or field.readable or field.is_converted(column.type):
            continue
        try:
            encode("x", parse_type(column.type), table.schema().find_type(field.id))
        except UnstorableError as error:
            raise UnmovableError(source.table, f"in column {column.name}, {error}") from None
    if table.format_version > 2:
        raise UnmovableError(
            source.table, "PyIceberg cannot write to an Iceberg table of version 3"
        )
    written = {number for field in fields.columns.values() for number in field.ids}
    for partition in table.spec().fields:
        if partition.source_id not in written:
            key = table.schema().find_column_name(partition.source_id)
            raise UnmovableError(
                source.table, f"Iceberg is partitioned by {key}, which it does not have"
            )


async def binary_columns(
    clickhouse: ClickHouse, source: Exportable, fields: FieldMap | None
) -> set[str]:
    """Of the columns that need a new field, those with text that is not UTF-8."""
    checks = {
        column.name: valid
        for column in source.columns
        if not fields or _needs_field(fields.columns[column.name], column)
        if (valid := is_utf8(identifier(column.name), parse_type(column.type)))
    }
    if not checks:
        return set()
    counts = ", ".join(f"countIf(NOT ({valid}))" for valid in checks.values())
    [found] = await clickhouse.rows(f"SELECT {counts} FROM {source.table.sql}", EXACT)
    return set(itertools.compress(checks, found))


def create(catalog: Catalog, name: str, source: Exportable, binary: Collection[str]) -> Table:
    ids = itertools.count(1)
    schema = Schema(*(f for c in source.columns for f in _fields(c, c.name, binary, ids)))
    fields = {field.name: field for field in schema.fields}
    time = fields.get(source.time_column)
    months = []
    if time and MonthTransform().can_transform(time.field_type):
        label = _free_name(f"{time.name}_month", fields)
        months = [PartitionField(time.field_id, PARTITION_FIELD_ID_START, MonthTransform(), label)]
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


def evolve(
    lake: IcebergTable, source: Exportable, fields: FieldMap, binary: Collection[str]
) -> dict[str, ColumnField]:
    """Make the schema follow the columns, and commit their fields in the ledger.

    A column whose values must be converted or materialized gets new fields, which are returned.
    They count as retired until a rewrite of the files has filled them.
    """
    fields = fields.model_copy(deep=True)
    stored = {field.field_id: field for field in lake.table.schema().fields}
    transaction = lake.schema_transaction()
    with transaction.update_schema() as update:
        for number in stored.keys() & fields.retired:
            update.delete_column((stored.pop(number).name,))
    # Columns may have swapped names, so each goes by way of a name that is free.
    renames = {
        number: name + EXACT_SUFFIX if field.readable and number == field.id else name
        for name, field in fields.columns.items()
        for number in field.ids
        if field.name != name and number in stored
    }
    for step in ({n: f"_hp_{n}" for n in renames}, renames):
        for number, name in step.items():
            with transaction.update_schema() as update:
                update.rename_column((stored[number].name,), name)
            stored[number] = stored[number].model_copy(update={"name": name})
    added, kept = {}, dict[int, bool]()
    with transaction.update_schema() as update:
        for column in source.columns:
            field = fields.columns[column.name]
            field.name = column.name
            if _needs_field(field, column):
                name = f"{column.name}__converting" if field.id else column.name
                taken = {each.name for each in stored.values()}
                taken |= {each.name for each in lake.table.spec().fields}
                name = _free_name(name, taken)
                added[column] = _fields(column, name, binary, itertools.count(1))
                for new in added[column]:
                    update.add_column((new.name,), new.field_type, new.doc)
                continue
            kept |= dict.fromkeys(field.ids, parse_type(column.type).nullable)
            if not field.readable and (wider := _widened(stored[field.id], column)):
                update.update_column((stored[field.id].name,), field_type=wider)
        for number, each in stored.items():
            if each.required and kept.get(number, True):
                update.make_column_optional((each.name,))
    ids = {each.name: each.field_id for each in transaction.table_metadata.schema().fields}
    fields.retired, converting = [], {}
    for column, made in added.items():
        old = fields.columns[column.name]
        field = old.rewritten(column.type, [ids[each.name] for each in made])
        if old.id or old.filled:
            converting[column.name] = field
            fields.retired += field.ids
        else:
            fields.columns[column.name] = field.model_copy(update={"name": old.name})
    change, known = lake.staged(transaction), lake.ledger.fields
    if change.updates or not known or (known.columns, known.retired) != (fields.columns, []):
        if change.updates:
            lake.begin()
            change = lake.staged(transaction)
        fields.serial += 1
        lake.ledger.apply(FieldsChanged(fields))
        lake.commit(change) if change.updates else lake.save()
    return converting


def _free_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _needs_field(field: ColumnField, column: Column) -> bool:
    return not field.id or bool(field.filled) or field.is_converted(column.type)


def _fields(
    column: Column, name: str, binary: Collection[str], ids: Iterator[int]
) -> list[ice.NestedField]:
    """The last is the one that queries read."""
    kind = parse_type(column.type)
    types = split_types(kind) or [iceberg_type(kind, binary=column.name in binary, ids=ids)]
    return [
        ice.NestedField(next(ids), name + suffix, stored, not kind.nullable, _comment(column))
        for suffix, stored in zip(("", EXACT_SUFFIX), types, strict=False)
    ]


def _comment(column: Column) -> str:
    """The ledger has the whole type. An abridged one still marks the two fields of one column,
    since no other column has its digest, and a type of an unknown name needs two."""
    if len(NOTE + column.type) <= _COMMENT_LENGTH and column.type.isprintable():
        return NOTE + column.type
    return f"{NOTE}Abridged({parse_type(column.type).name}, '{digest(column.name)}')"


def _widened(field: ice.NestedField, column: Column) -> ice.IcebergType | None:
    """Another writer's narrow column may hold wrapped values, which widening would expose."""
    kind = parse_type(column.type)
    if not (field.doc or "").startswith(NOTE) or split_types(kind):
        return None
    old, new = field.field_type, iceberg_type(kind, binary=False)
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
        stored, *exact = split_types(kind) or [iceberg_type(kind, binary=False)]
        if kind.name != "String" and stored == ice.StringType():
            return
        yield name
        if exact:  # rows that other engines take for equal differ in it
            return
