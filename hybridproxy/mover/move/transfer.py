"""Meet what Iceberg needs: export a batch, read it back through ClickHouse, then commit it."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field

from hybridproxy.errors import HybridError
from hybridproxy.iceberg.export import Exported, export
from hybridproxy.iceberg.schema import Layout
from hybridproxy.iceberg.table import FILE_PREFIX, IcebergTable, file_name
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.iceberg.writer import DataFiles, WrittenFile
from hybridproxy.model import Checksum
from hybridproxy.mover.comparison import Comparison, Partition, among
from hybridproxy.mover.move.assess import Need
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress

_BATCH_BYTES = 8 * 2**30  # as MergeTree stores them: the most that a kill makes us do again
_LANES = min(3, os.cpu_count() or 1)


@dataclass
class _Batch:
    number: int
    partitions: list[Partition]
    new: Exported = field(default_factory=lambda: Exported([], Checksum()))
    rewritten: dict[str, Exported] = field(default_factory=dict)  # by the file that it replaces


@dataclass
class Transfer:
    """Of one range of rows."""

    pair: TierPair
    lake: IcebergTable
    layout: Layout
    where: str
    served_cold: bool
    progress: Progress
    check_lock: Callable[[], None]
    rows: int = 0  # committed so far
    _committing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def meet(self, needs: Sequence[Need]) -> None:
        self.check_lock()
        await in_thread(self.lake.begin)
        additions = self._additions(needs)

        async def lane() -> None:
            for batch in additions:
                await self._add(batch)

        lanes = [asyncio.create_task(lane()) for _ in range(_LANES)]
        try:
            await asyncio.gather(*lanes)
        finally:
            for task in lanes:
                task.cancel()
            await asyncio.wait(lanes)
        # One at a time: two partitions may share a file.
        for need in needs:
            if need.action in ("replace", "upsert"):
                await self._replace(need)

    def _additions(self, needs: Sequence[Need]) -> Iterator[list[Need]]:
        """Small partitions of one month go together, which makes for larger files."""
        group: list[Need] = []
        for need in (need for need in needs if need.action == "copy"):
            size = sum(each.rows for each in group) * self.pair.source.stored_row_bytes
            if group and (
                size > _BATCH_BYTES or need.partition.months != group[0].partition.months
            ):
                yield group
                group = []
            group.append(need)
        if group:
            yield group
        yield from ([need] for need in needs if need.action == "top up")

    async def _add(self, needs: list[Need]) -> None:
        async with self._batch([need.partition for need in needs]) as (batch, comparison):
            if needs[0].action == "copy":
                rows = comparison.hot(batch.partitions)
            else:
                rows = comparison.surplus(needs[0].partition, needs[0].where)
            batch.new = await self._export(batch, comparison, rows, self.progress.advance)

    async def _replace(self, need: Need) -> None:
        async with self._batch([need.partition]) as (batch, comparison):
            which = need.where if need.action == "upsert" else comparison.mirrors(batch.partitions)
            doomed = f"{comparison.holds(batch.partitions)} AND {which}"
            names = await comparison.checksums(
                "_file", f"FROM {comparison.iceberg} WHERE {doomed}", False
            )
            if not self.served_cold:
                self._refuse_to_lose(need.partition, names)
            for name in names:
                spared = f"{among('_file', [name])} AND NOT ifNull({doomed}, 0)"
                rows = f"FROM {comparison.iceberg} WHERE {spared}"
                batch.rewritten[name] = await self._export(batch, comparison, rows, lambda _: None)
            rows = f"{comparison.hot(batch.partitions)} AND {need.where}"
            batch.new = await self._export(batch, comparison, rows, lambda _: None)
        self.progress.advance(need.rows)

    def _refuse_to_lose(self, partition: Partition, doomed: dict[str, Checksum]) -> None:
        """Stale copies of our own may go. Rows that may exist nowhere else may not."""
        fewer = partition.rows < sum(checksum.rows for checksum in doomed.values())
        foreign = any(not name.startswith(FILE_PREFIX) for name in doomed)
        if foreign or (fewer and partition.id in self.pair.ledger.trimmed):
            raise HybridError(
                f"{self.lake.name} holds rows that partition {partition.id} of "
                f"{self.pair.source.table} does not, and they would appear in answers. "
                "Delete them from Iceberg, or accept them with --force."
            )

    @contextlib.asynccontextmanager
    async def _batch(self, partitions: list[Partition]) -> AsyncIterator[tuple[_Batch, Comparison]]:
        """Whatever the block exports is verified and committed as one when it ends."""
        batch = _Batch(self.lake.new_batch(), partitions)
        try:
            async with self.pair.comparison(self.where, served_cold=self.served_cold) as comparison:
                yield batch, comparison
        except BaseException:
            await in_thread(self.lake.discard, batch.number)
            raise
        async with self._committing:
            await self._commit(batch)

    async def _export(
        self, batch: _Batch, comparison: Comparison, rows: str, advance: Callable[[int], None]
    ) -> Exported:
        first, last = batch.partitions[0].months
        statement = self.layout.select(rows, comparison.hash, by_month=last - first > 1)
        stem = f"{self.lake.stem(batch.number)}{len(batch.rewritten)}-"
        files = DataFiles(self.lake.table, self.layout.schema, stem)
        return await export(
            comparison.clickhouse, statement, comparison.source.row_bytes, files, advance
        )

    async def _commit(self, batch: _Batch) -> None:
        lake, exports = self.lake, [batch.new, *batch.rewritten.values()]
        added = [file for exported in exports for file in exported.files]
        if not added and not batch.rewritten:
            return
        current = await in_thread(lake.files) if batch.rewritten else {}
        change = await in_thread(lake.stage, added, [current[name] for name in batch.rewritten])
        try:
            preview = await in_thread(lake.preview, change)
            await self._verify(batch, preview)
            await in_thread(lake.table.io.delete, preview)
            self.check_lock()
        except BaseException:
            await in_thread(lake.discard, batch.number)
            raise
        for name, exported in batch.rewritten.items():
            lake.ledger.substitute(name, _names(exported.files))
        for partition in batch.partitions:
            self.pair.ledger.note_export(partition.id, _names(batch.new.files))
        lake.ledger.runs[lake.run].append(batch.number)
        await in_thread(lake.commit, change)
        self.rows += batch.new.checksum.rows

    async def _verify(self, batch: _Batch, preview: str) -> None:
        found = Checksum()
        async with self.pair.comparison(
            self.where, served_cold=False, metadata=preview
        ) as comparison:
            # The new rows are read as queries will read them.
            new = among("_file", _names(batch.new.files))
            new += f" AND {comparison.holds(batch.partitions)}"
            spared = [file for each in batch.rewritten.values() for file in each.files]
            for where in [new, among("_file", _names(spared))] if spared else [new]:
                checksums = await comparison.checksums(
                    "0", f"FROM {comparison.iceberg} WHERE {where}"
                )
                found = sum(checksums.values(), found)
        sent = sum((each.checksum for each in batch.rewritten.values()), batch.new.checksum)
        if found != sent:
            how = "with other values" if found.rows == sent.rows else f"as {found.rows:,}"
            raise HybridError(
                f"{sent.rows:,} rows of partition {batch.partitions[0].id} of "
                f"{comparison.source.table} read back from {self.lake.name} {how}, so they were "
                "not committed. Check that each Iceberg column can hold the hot column's values."
            )


def _names(files: Sequence[WrittenFile]) -> list[str]:
    return [file_name(file) for file in files]
