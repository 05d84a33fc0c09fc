"""Write a stream of rows as Iceberg data files, in bounded memory. Everything here blocks."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.io.pyarrow import (
    MetricModeTypes,
    MetricsMode,
    StatisticsCollector,
    compute_statistics_plan,
    data_file_statistics_from_parquet_metadata,
    parquet_path_to_id_mapping,
    schema_to_pyarrow,
)
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import partition_record_value
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table, TableProperties
from pyiceberg.typedef import Record
from pyiceberg.types import BooleanType, TimestampType, TimestamptzType

from hybridproxy.errors import HybridError

FILE_BYTES = 384 * 2**20  # unless the table has write.target-file-size-bytes
# ClickHouse skips, and shares out among its threads, whole row groups.
_GROUP_ROWS = 2**17
_PAGE_ROWS = 2**13  # a granule of MergeTree; the page index skips these
_FALSE_POSITIVES = 0.005
_HARDLY_SHRINKS = 0.85
# In the name of each file, so that `maintain` can tell those of an earlier layout. Up to
# version 2 they had no page checksums.
LAYOUT_MARK = "-v3.parquet"
_BUFFER_BYTES = 48 * 2**20
_OPEN_FILES = 16

WrittenFile = DataFile
_Key = tuple[Any, ...]


class UnfitValueError(HybridError):
    """`column` and `row` are places in what was given to `write`."""

    def __init__(self, field: str, column: int, row: int, why: str) -> None:
        super().__init__(f"A value of {field} {why}.")
        self.column, self.row, self.why = column, row, why
        self.row_hash = 0  # for whoever knows it


def file_bytes(table: Table) -> int:
    return int(table.properties.get(TableProperties.WRITE_TARGET_FILE_SIZE_BYTES, FILE_BYTES))


def bytes_by_field(table: Table, files: Iterable[DataFile]) -> dict[int, int]:
    """What each field at the top of the schema takes in the files, with the fields inside it."""
    sizes: Counter[int] = Counter()
    for file in files:
        sizes.update(dict(file.column_sizes or {}))
    return {
        field.field_id: sum(sizes[number] for number in index_by_id(Schema(field)))
        for field in table.schema().fields
    }


class DataFiles:
    """Takes rows in the order of `schema`'s columns. Leaving the block closes every file."""

    def __init__(
        self, table: Table, schema: Schema, stem: str, bloom_filters: Collection[str] = ()
    ) -> None:
        self._bloom_filters = bloom_filters
        self.written: list[DataFile] = []
        self._table, self._schema, self._spec = table, schema, table.spec()
        self._arrow: pa.Schema = schema_to_pyarrow(schema, include_field_ids=True)
        self._locations = (f"{stem}{number}{LAYOUT_MARK}" for number in itertools.count())
        self._file_bytes = file_bytes(table)
        self._waiting: dict[_Key, list[pa.RecordBatch]] = {}
        self._open: dict[_Key, _OpenFile] = {}  # the least recently written first

    def __enter__(self) -> DataFiles:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not failure:
                for key in list(self._waiting):
                    self._flush(key)
                for key in list(self._open):
                    self._close(key)
        finally:
            for file in self._open.values():
                file.abandon()

    def write(self, columns: list[pa.Array]) -> None:
        fitted = [self._fitted(place, column) for place, column in enumerate(columns)]
        rows = pa.RecordBatch.from_arrays(fitted, schema=self._arrow)
        for key, part in self._by_partition(rows):
            waiting = self._waiting.setdefault(key, [])
            waiting.append(part)
            if sum(map(len, waiting)) >= _GROUP_ROWS:
                self._flush(key)
        sizes = {key: sum(part.nbytes for part in parts) for key, parts in self._waiting.items()}
        while sum(sizes.values()) > _BUFFER_BYTES:
            self._flush(largest := max(sizes, key=sizes.__getitem__))
            del sizes[largest]

    def _fitted(self, place: int, column: pa.Array) -> pa.Array:
        field = self._arrow.field(place)
        try:
            return _cast(column, field)
        except pa.ArrowInvalid as error:
            stored = self._schema.fields[place].field_type
            why = f"is out of the range of Iceberg's {stored}"
            if "UTF8" in str(error):
                why = "is not UTF-8, as an Iceberg string must be. toValidUTF8() makes it so"
            raise UnfitValueError(field.name, place, _first_unfit(column, field), why) from error

    def _by_partition(self, rows: pa.RecordBatch) -> Iterator[tuple[_Key, pa.RecordBatch]]:
        values = {}
        for index, field in enumerate(self._spec.fields):
            source = self._schema.find_field(field.source_id)
            transform = field.transform.pyarrow_transform(source.field_type)
            values[str(index)] = transform(rows.column(source.name))
        if all(len(pc.unique(column)) == 1 for column in values.values()):
            yield tuple(column[0].as_py() for column in values.values()), rows
            return
        numbered = pa.table({**values, "row": pa.arange(0, len(rows))})
        groups = numbered.group_by(list(values), use_threads=False).aggregate([("row", "list")])
        for index, members in enumerate(groups["row_list"]):
            yield tuple(groups[name][index].as_py() for name in values), rows.take(members.values)

    def _flush(self, key: _Key) -> None:
        if key not in self._open and len(self._open) >= _OPEN_FILES:
            self._close(next(iter(self._open)))
        rows = pa.Table.from_batches(self._waiting.pop(key))
        file = self._open.pop(key) if key in self._open else self._create(rows)
        self._open[key] = file
        file.writer.write_table(rows, row_group_size=len(rows))
        if file.stream.tell() >= self._file_bytes:
            self._close(key)

    def _create(self, first: pa.Table) -> _OpenFile:
        times = [
            field.name
            for field in self._schema.fields
            if isinstance(field.field_type, TimestampType | TimestamptzType)
        ]
        leaves = [path for path in parquet_path_to_id_mapping(self._schema) if path not in times]
        filters = {
            path: {"ndv": len(first), "fpp": _FALSE_POSITIVES}
            for path, number in parquet_path_to_id_mapping(self._schema).items()
            if path in self._bloom_filters or path.partition(".")[0] in self._bloom_filters
            if self._schema.find_type(number) != BooleanType()  # Parquet has no filter for it
        }
        return _OpenFile(
            self._table,
            next(self._locations),
            self._arrow,
            compression=_codecs(first, parquet_path_to_id_mapping(self._schema)),
            use_dictionary=leaves,
            dictionary_pagesize_limit=2**18,  # beyond this a dictionary costs more than it saves
            column_encoding=dict.fromkeys(times, "DELTA_BINARY_PACKED"),
            store_decimal_as_integer=True,
            store_schema=False,
            write_page_index=True,
            write_page_checksum=True,
            max_rows_per_page=_PAGE_ROWS,
            bloom_filter_options=filters,
        )

    def _close(self, key: _Key) -> None:
        file = self._open[key]
        file.writer.close()
        size = file.stream.tell()
        file.stream.close()
        del self._open[key]
        statistics = data_file_statistics_from_parquet_metadata(
            file.writer.writer.metadata,
            self._statistics_plan(file.writer.writer.metadata),
            parquet_path_to_id_mapping(self._schema),
        )
        partition = (
            partition_record_value(field, value, self._schema)
            for field, value in zip(self._spec.fields, key, strict=True)
        )
        data_file = DataFile.from_args(
            content=DataFileContent.DATA,
            file_path=file.location,
            file_format=FileFormat.PARQUET,
            partition=Record(*partition),
            file_size_in_bytes=size,
            **statistics.to_serialized_dict(),
        )
        data_file.spec_id = self._spec.spec_id
        self.written.append(data_file)

    def _statistics_plan(self, metadata: pq.FileMetaData) -> dict[int, StatisticsCollector]:
        """PyIceberg cannot take the bounds of times outside the years 1 to 9999, so a file with
        such a time goes without bounds for that column."""
        plan = compute_statistics_plan(self._schema, self._table.properties)
        fields = parquet_path_to_id_mapping(self._schema)
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                if chunk.is_stats_set and not _has_python_bounds(chunk.statistics):
                    number = fields[chunk.path_in_schema]
                    plan[number] = replace(plan[number], mode=MetricsMode(MetricModeTypes.COUNTS))
        return plan


def _has_python_bounds(statistics: pq.Statistics) -> bool:
    if statistics.logical_type.type not in ("DATE", "TIMESTAMP"):
        return True
    try:
        _ = statistics.min, statistics.max
    except (OverflowError, ValueError):
        return False
    return True


class _OpenFile:
    def __init__(self, table: Table, location: str, schema: pa.Schema, **options: object) -> None:
        self.location = location
        self.stream: Any = table.io.new_output(location).create(overwrite=True)
        self.writer = pq.ParquetWriter(self.stream, schema, **options)

    def abandon(self) -> None:
        for part in (self.writer, self.stream):
            with contextlib.suppress(OSError, pa.ArrowException):
                part.close()


def _codecs(first: pa.Table, leaves: Collection[str]) -> dict[str, str]:
    """Ids and hashes hardly shrink, and unpacking them takes longer than all else in a read."""
    sample, codecs = first.slice(0, _PAGE_ROWS), dict.fromkeys(leaves, "zstd")
    if len(sample) < _PAGE_ROWS:
        return codecs
    for field in sample.schema:
        if pa.types.is_decimal(field.type) or pa.types.is_integer(field.type):
            packed, plain = (_size(sample.select([field.name]), c) for c in ("zstd", "none"))
            is_varied = pc.count_distinct(sample[field.name]).as_py() > _PAGE_ROWS // 2
            if is_varied and packed > plain * _HARDLY_SHRINKS:
                codecs[field.name] = "none"
    return codecs


def _size(rows: pa.Table, codec: str) -> int:
    sink = pa.MockOutputStream()
    pq.write_table(
        rows, sink, compression=codec, use_dictionary=False, store_decimal_as_integer=True
    )
    return int(sink.size())


def _renamed(given: pa.DataType, wanted: pa.DataType) -> pa.DataType:
    """Tuples arrive in the right order but with no names, and Arrow casts structs by name."""

    def child(field: pa.Field, model: pa.Field) -> pa.Field:
        return field.with_name(model.name).with_type(_renamed(field.type, model.type))

    if pa.types.is_struct(given):
        return pa.struct(map(child, given, wanted))
    if pa.types.is_map(given):
        return pa.map_(
            child(given.key_field, wanted.key_field), child(given.item_field, wanted.item_field)
        )
    if pa.types.is_list(given):
        return pa.list_(child(given.value_field, wanted.value_field))
    return given


def _cast(column: pa.Array, field: pa.Field) -> pa.Array:
    cast = column.view(_renamed(column.type, field.type)).cast(field.type)
    if "decimal" in str(column.type):  # ClickHouse lets one have more digits than its type says
        cast.validate(full=True)
    return cast


def _first_unfit(column: pa.Array, field: pa.Field) -> int:
    """The place of the first value that `_cast` refuses."""

    def is_refused_up_to(last: int) -> bool:
        try:
            # A copy, since a slice would share all of a list's elements.
            _cast(column.take(pa.arange(0, last + 1)), field)
        except pa.ArrowInvalid:
            return True
        return False

    return bisect.bisect_left(range(len(column) - 1), True, key=is_refused_up_to)
