"""Change the lake in batches: write files, read them back through ClickHouse, then commit."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.export import Exported, export
from hybridproxy.iceberg.schema import Layout
from hybridproxy.iceberg.storage import in_files
from hybridproxy.iceberg.table import Contents, IcebergTable
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.iceberg.writer import DataFiles, UnfitValueError
from hybridproxy.ledger.field_map import FieldMap
from hybridproxy.ledger.lake_events import BatchKept, FilesRewritten
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.model import Checksum
from hybridproxy.mover.odd_values import OddValues
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.ranges.comparison import Comparison
from hybridproxy.mover.rewrite.like_hot import Purpose, scratch_definition
from hybridproxy.mover.rewrite.scratch import Scratch, Session, scratch_table
from hybridproxy.sql.quote import identifier, negated


def _paths(exported: Exported) -> list[str]:
    return [file.file_path for file in exported.files]


@dataclass
class Batch:
    """One commit. Whoever fills it sets `note`, which updates the ledger just before."""

    transfer: Transfer
    comparison: Comparison
    number: int
    metadata: str  # of the lake as `comparison` reads it
    ranges: Sequence[HotRange] = ()
    new: Exported = field(default_factory=lambda: Exported([], Checksum()))
    rewritten: list[tuple[list[str], Exported]] = field(default_factory=list)
    added: dict[str, Checksum] = field(default_factory=dict)  # by range, as read back
    removed: int = 0
    abandoned: bool = False
    compacts: bool = False  # it only puts the same rows into other files
    note: Callable[[], None] = lambda: None
    read: Contents | None = None
    origin: OddValues | None = None  # of the new rows
    _exports: Iterator[int] = field(default_factory=itertools.count)

    @property
    def new_files(self) -> list[str]:
        return _paths(self.new)

    @property
    def rewritten_files(self) -> list[str]:
        """Those that it has written beside `new_files`."""
        return [path for _, exported in self.rewritten for path in _paths(exported)]

    async def contents(self) -> Contents:
        self.read = self.read or await in_thread(self.transfer.lake.contents, self.metadata)
        return self.read

    async def add(
        self, rows: str, ranges: Sequence[HotRange], scratch: Scratch | None = None
    ) -> None:
        """`rows` begins with FROM, and reads the `scratch` table if one is given."""
        self.ranges, first, last = ranges, ranges[0].months[0], ranges[-1].months[1]
        clickhouse = scratch.session if scratch else self.comparison.clickhouse
        if not scratch:  # which will be gone by the time of the verification
            self.origin = OddValues(clickhouse, self.comparison.source, rows)
        by_month = last - first > 1 or not last
        self.new = await self._export(clickhouse, rows, by_month=by_month, is_progress=True)

    async def add_apart(self, rows: str) -> Exported:
        """Like `add`, into files of their own, and as often as is needed."""
        clickhouse = self.comparison.clickhouse
        exported = await self._export(clickhouse, rows, by_month=True, is_progress=True)
        self.rewritten.append(([], exported))
        return exported

    async def drop(self, paths: list[str]) -> None:
        """Take files out of the table without reading them."""
        await self.contents()
        self.rewritten.append((paths, Exported([], Checksum())))

    async def remove(self, condition: str) -> None:
        """Each file is rewritten alone, so that its other rows stay as mirrored as they were."""
        counts = await self.comparison.files_with(condition, (await self.contents()).data)
        for path, rows in counts.items():
            await self.rewrite([path], negated(condition))
            self.removed += rows

    async def rewrite(self, paths: list[str], kept: str = "") -> None:
        """Replace the files by sorted ones that hold the same rows, or those that are `kept`."""
        async with self.through_scratch(paths, Purpose.FILTER, kept):
            pass

    @contextlib.asynccontextmanager
    async def through_scratch(
        self, paths: list[str], purpose: Purpose, kept: str = "", unstored: Sequence[str] = ()
    ) -> AsyncIterator[Scratch]:
        """Load the files into a scratch table, and replace them by what the block leaves in it.

        Beside the hot table's columns it has each row's `_path`, and other engines' fields. The
        `unstored` columns are computed from their defaults, there and in the new files.
        """
        comparison, source = self.comparison, self.comparison.source
        others = {f"_hp_other_{number}": kind for number, kind in comparison.other_fields.items()}
        further = {**others, "_path": "LowCardinality(String)", "_hp_read": "UInt64"}
        names = ", ".join([source.merging.names, *others, "_path"])
        rows = f"FROM {comparison.iceberg} WHERE {in_files(paths)} AND {kept or 1}"
        async with self.transfer.scratch(purpose, further) as scratch:
            await scratch.load(f"{names}, _hp_read", f"SELECT {names}, {source.hash} {rows}")
            await self._check_loaded(scratch, paths, is_whole=not kept)
            if unstored and purpose is Purpose.COMPUTE:
                await scratch.alter(", ".join(f"CLEAR COLUMN {identifier(c)}" for c in unstored))
            yield scratch
            exported = await self._export(
                scratch.session, scratch.rows, comparison.other_fields, without=unstored
            )
        self.rewritten.append((paths, exported))

    async def _check_loaded(self, scratch: Scratch, paths: list[str], is_whole: bool) -> None:
        contents, hashed = await self.contents(), self.comparison.source.hash
        [[loaded, changed]] = await scratch.session.rows(
            f"SELECT count(), countIf({hashed} != _hp_read) {scratch.rows}", EXACT
        )
        listed = sum(contents.data[path].record_count for path in paths)
        if is_whole and not contents.deletes and loaded != listed:
            raise HybridError(
                f"{', '.join(paths)} should hold {listed:,} rows, and ClickHouse read "
                f"{loaded:,}. Nothing is replaced. Restore what is damaged."
            )
        if changed:
            raise HybridError(
                f"{changed:,} rows of {', '.join(paths)} have other values once a table like "
                f"{self.comparison.source.local} has stored them. Nothing is replaced."
            )

    async def _export(
        self,
        clickhouse: ClickHouse,
        rows: str,
        others: Mapping[int, str] = {},
        *,
        without: Sequence[str] = (),
        by_month: bool = False,
        is_progress: bool = False,
    ) -> Exported:
        lake, source, fields = self.transfer.lake, self.comparison.source, self.transfer.fields
        layout = Layout.of(source, lake.table, fields, others, without)
        stem = f"{lake.stem(self.number)}{next(self._exports)}-"
        files = DataFiles(lake.table, layout.schema, stem, layout.bloom_filters)
        statement = layout.select(rows, source.hash, by_month=by_month)

        def advance(rows: int) -> None:
            if is_progress:
                self.transfer.progress.advance(rows)
            self.transfer.pace(rows * source.row_bytes)

        try:
            return await export(clickhouse, statement, source.row_bytes, files, advance)
        except UnfitValueError as error:
            number = layout.schema.fields[error.column].field_id
            for column in source.columns:
                if number in fields.columns[column.name].ids:
                    odd = OddValues(clickhouse, source, rows)
                    raise await odd.unfit(column, error.row_hash, error.why) from None
            raise


@dataclass
class Transfer:
    pair: TierPair
    lake: IcebergTable
    progress: Progress
    check_lock: Callable[[], None]
    converted: FieldMap | None = None  # the fields to write, where they are not the ones to read
    _committing: asyncio.Lock = field(default_factory=asyncio.Lock)
    _scratching: asyncio.Lock = field(default_factory=asyncio.Lock)
    _failed: bool = False
    _free_at: float = 0

    def pace(self, size: int) -> None:
        """Holds up the thread that writes, and so ClickHouse, to keep within `move_rate`."""
        if rate := self.pair.deployment.config.move_rate:
            self._free_at = max(self._free_at, time.monotonic() - 1) + size / rate
            time.sleep(max(self._free_at - time.monotonic(), 0))

    @property
    def fields(self) -> FieldMap:
        fields = self.converted or self.pair.fields
        assert fields
        return fields

    @contextlib.asynccontextmanager
    async def scratch(
        self, purpose: Purpose, further: Mapping[str, str] = {}
    ) -> AsyncIterator[Scratch]:
        """An empty table that is made like the hot one. A run has one at a time."""
        pair = self.pair
        definition = scratch_definition(pair.source, pair.definition.columns, further, purpose)
        session = Session(pair.clickhouse, self.lake.run)
        async with self._scratching, scratch_table(session, definition) as scratch:
            yield scratch

    @contextlib.asynccontextmanager
    async def batch(self, where: str = "") -> AsyncIterator[Batch]:
        """Whatever the block writes is verified and committed as one when it ends."""
        async with self._committing:
            self.check_lock()
            await in_thread(self.lake.begin)
            metadata = self.lake.table.metadata_location
        comparison = await self.pair.comparison(where, metadata=metadata)
        batch = Batch(self, comparison, self.lake.new_batch(), metadata)
        try:
            yield batch
        except BaseException:
            await in_thread(self.lake.discard, batch.number)
            raise
        async with self._committing:
            if batch.abandoned or self._failed:
                await in_thread(self.lake.discard, batch.number)
                return
            self._failed = True  # or another batch would commit this one's notes
            await self._commit(batch)
            self._failed = False

    async def _commit(self, batch: Batch) -> None:
        lake, exports = self.lake, [batch.new, *(each for _, each in batch.rewritten)]
        added = [file for exported in exports for file in exported.files]
        removed = [path for paths, _ in batch.rewritten for path in paths]
        if not added and not removed:
            batch.note()
            return
        try:
            change = await in_thread(lake.stage, added, removed, batch.read, batch.compacts)
            preview = await in_thread(lake.preview, change)
            try:
                await self._verify(batch, preview)
            finally:
                await in_thread(lake.delete, preview)
            self.check_lock()
        except BaseException:
            await in_thread(lake.discard, batch.number)
            raise
        for paths, exported in batch.rewritten:
            lake.ledger.apply(FilesRewritten(paths, _paths(exported)))
        batch.note()
        lake.ledger.apply(BatchKept(lake.run, batch.number))
        await in_thread(lake.commit, change)

    async def _verify(self, batch: Batch, preview: str) -> None:
        where = batch.comparison.where
        comparison = await self.pair.comparison(where, metadata=preview, fields=self.fields)
        if batch.new.files:  # the new rows are read as queries will read them
            new = f"{in_files(batch.new_files)} AND {comparison.holds(batch.ranges)}"
            try:
                batch.added = await comparison.cold_checksums(new)
            except ClickHouseError:
                await _name_odd_value(batch, comparison)
                raise
        found = sum(batch.added.values(), Checksum())
        if spared := batch.rewritten_files:
            found += await comparison.total(f"FROM {comparison.iceberg} WHERE {in_files(spared)}")
        sent = sum((each.checksum for _, each in batch.rewritten), batch.new.checksum)
        if found != sent:
            await _name_odd_value(batch, comparison)
            how = "with other values" if found.rows == sent.rows else f"as {found.rows:,}"
            raise HybridError(
                f"{sent.rows:,} rows of {comparison.source.table} read back from {self.lake.name} "
                f"{how}, so they were not committed. Check that each Iceberg column can hold the "
                "hot column's values."
            )


async def _name_odd_value(batch: Batch, preview: Comparison) -> None:
    """Raises if one column is why the new files do not read back."""
    if batch.origin and batch.new.files:
        written = f"FROM {preview.iceberg} WHERE {in_files(batch.new_files)}"
        if error := await batch.origin.misread(written):
            raise error from None
