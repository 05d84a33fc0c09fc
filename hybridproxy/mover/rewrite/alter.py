"""Carry an ALTER TABLE out on the lake's rows, exactly once.

Each file that holds rows which it may change is loaded into a scratch table, where the very command
runs. The result is exported and verified. One commit then replaces the files, brings the records of
ranges in line, and notes that the new files have had the command.
"""

from __future__ import annotations

from collections import defaultdict

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.storage import in_files
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import ColdRowsDeleted, CopiesRemoved
from hybridproxy.ledger.lake_events import FilesAltered
from hybridproxy.model import Checksum
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.rewrite.columns import unstored_columns
from hybridproxy.mover.rewrite.like_hot import Purpose
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.transfer import Batch, Transfer
from hybridproxy.sql.quote import negated
from hybridproxy.statements.work import Alteration
from hybridproxy.tables.handover import mirrored
from hybridproxy.tables.validate.checksum import checksums

_FILES_AT_ONCE = 16

# Rows by role and range. The role is `mirror` for served rows that the hot table holds too, `alone`
# for other served rows, and `copy` for those that no query reads.
_Tally = dict[tuple[str, str], Checksum]


def _purpose(alteration: Alteration) -> Purpose:
    return Purpose.FILTER if alteration.removes else Purpose.COMPUTE


async def files_to_alter(pair: TierPair, alteration: Alteration) -> dict[str, int]:
    """The files that have yet to get it, each with the number of rows that it may change."""
    assert pair.lake
    paths = (await in_thread(pair.lake.contents)).data
    counts = await (await pair.comparison("1")).files_with(alteration.where, paths)
    done = set(pair.lake.ledger.altered.get(alteration.id, ()))
    return {path: rows for path, rows in sorted(counts.items()) if path not in done}


async def rehearse(run: MoverRun, pair: TierPair, alteration: Alteration) -> None:
    """Run it on no rows, so that whatever ClickHouse objects to is known before any change."""
    assert pair.lake
    transfer = Transfer(pair, pair.lake, run.progress, run.check_lock)
    async with transfer.scratch(_purpose(alteration)) as scratch:
        await scratch.alter(alteration.command, alteration.settings)


async def alter_cold_rows(run: MoverRun, pair: TierPair, alteration: Alteration) -> None:
    """Of the pair's lake, whichever hot table they came from."""
    transfer = await run.transfer(pair)
    files = list((await files_to_alter(pair, alteration)).items())
    pairs = [each for each in run.pairs if each.lake is pair.lake]
    unstored = await unstored_columns(pair)
    for start in range(0, len(files), _FILES_AT_ONCE):
        async with transfer.batch("1") as batch:
            altering = _Altering(batch, pairs, alteration)
            for path, rows in files[start : start + _FILES_AT_ONCE]:
                name = path.rpartition("/")[2]
                lacking = {column for column, names in unstored.items() if name in names}
                await altering.alter(path, rows, sorted(lacking.difference(alteration.sets)))
                run.progress.advance(rows)
            batch.note = altering.note


class _Altering:
    """The files of one commit. Each is rewritten alone, so it stays as mirrored as it was."""

    def __init__(self, batch: Batch, pairs: list[TierPair], alteration: Alteration) -> None:
        self.batch, self.pairs, self.alteration = batch, pairs, alteration
        # For each pair, what the files held less what they hold now.
        self.lost: list[_Tally] = [defaultdict(Checksum) for _ in pairs]

    async def alter(self, path: str, rows: int, unstored: list[str]) -> None:
        file = (await self.batch.contents()).data[path]
        if self.alteration.removes and rows == file.record_count and await self._drop(path):
            return
        purpose = _purpose(self.alteration)
        async with self.batch.through_scratch([path], purpose, unstored=unstored) as scratch:
            before = await self._tallies(scratch.session, scratch.rows)
            await scratch.alter(self.alteration.command, self.alteration.settings)
            after = await self._tallies(scratch.session, scratch.rows)
        self._count(before, after)

    async def _drop(self, path: str) -> bool:
        """Not a file of a mirror, whose record needs the checksum of the rows that go."""
        comparison = self.batch.comparison
        rows = f"FROM {comparison.iceberg} WHERE {in_files([path])}"
        before = await self._tallies(comparison.clickhouse, rows, checksum=False)
        if any(role == "mirror" for tally in before for role, _ in tally):
            return False
        await self.batch.drop([path])
        self._count(before, [{} for _ in self.pairs])
        return True

    async def _tallies(
        self, clickhouse: ClickHouse, rows: str, checksum: bool = True
    ) -> list[_Tally]:
        return [await _tally(clickhouse, pair, rows, checksum) for pair in self.pairs]

    def _count(self, before: list[_Tally], after: list[_Tally]) -> None:
        for lost, held, holds in zip(self.lost, before, after, strict=True):
            for key in held.keys() | holds.keys():
                difference = held.get(key, Checksum()) - holds.get(key, Checksum())
                if difference.rows < 0:
                    raise HybridError(
                        f"The statement would take rows of {self.batch.transfer.lake.name} into "
                        "another segment or partition, so these files were left as they are."
                    )
                if difference != Checksum():
                    lost[key] += difference

    def note(self) -> None:
        for pair, lost in zip(self.pairs, self.lost, strict=True):
            columns = pair.source.hashed_columns
            for (role, name), rows in lost.items():
                if role == "copy":
                    pair.ledger.apply(CopiesRemoved(name, rows.rows))
                else:
                    mirror = rows if role == "mirror" else Checksum()
                    pair.ledger.apply(ColdRowsDeleted(name, mirror, rows.rows, columns))
        if self.alteration.id:
            altered = FilesAltered(self.alteration.id, self.batch.rewritten_files)
            self.batch.transfer.lake.ledger.apply(altered)


async def _tally(clickhouse: ClickHouse, pair: TierPair, rows: str, checksum: bool) -> _Tally:
    source = pair.source
    mirror = mirrored(pair.ledger.ranges, source.range_id)
    unserved = negated(pair.cold_predicate)
    role = f"multiIf({unserved}, 'copy', ifNull({mirror}, 0), 'mirror', 'alone')"
    group = f"concat({role}, ' ', toString({source.range_id}))"
    found = await checksums(clickhouse, source.hash if checksum else "0", rows, group)
    tally = {}
    for key, counted in found.items():
        role, _, name = key.partition(" ")
        tally[role, name] = counted
    return tally
