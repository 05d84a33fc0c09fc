"""Replace data files that cannot be read, by exporting their rows from the hot table again.

A manifest says how many rows a file had, and the records say how many exported rows the other
files lack. If the hot table makes up for every row of the file, nothing is lost. One commit then
takes the file out of the table and adds those rows, so no query sees the table without them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, replace

from hybridproxy.errors import HybridError
from hybridproxy.iceberg.storage import in_files
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import CopiesRecounted, MergesAbandoned, MirrorRepaired
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.model import Checksum, TableName
from hybridproxy.mover.damage import DamagedFilesError, from_storage, naming_damage
from hybridproxy.mover.move.late_rows import carry_late_rows
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.ranges.comparison import Comparison
from hybridproxy.mover.recover import recover
from hybridproxy.mover.run import MoverRun, mover_run
from hybridproxy.sql.quote import negated
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.handover import mirrored


@dataclass(frozen=True)
class _Gap:
    """Of one range."""

    range: HotRange
    readable: Checksum  # the part of its mirror that the other files hold
    rows: str  # FROM and WHERE, for the hot rows that they lack
    regained: int  # how many of those the damaged files had


@dataclass(frozen=True)
class _Survey:
    damaged: list[str]
    gaps: list[_Gap]
    copies: dict[str, int]  # as the ledger has them, for the other files


async def repair_lake(
    deployment: Deployment, name: TableName, progress: Progress, accepted_loss: int
) -> None:
    """Replace the damaged files. Up to `accepted_loss` of their rows may be in no other place."""
    async with mover_run(deployment, name, progress) as run:
        with contextlib.suppress(DamagedFilesError):  # the next mover does the rest
            async with naming_damage(*run.pairs):
                await recover(run)
        for pair in (pair for pair in run.pairs if pair.lake):
            await check_pair(pair)
            await _export_again(run, pair, accepted_loss)
        await run.finish()


async def _export_again(run: MoverRun, pair: TierPair, accepted_loss: int) -> None:
    assert pair.lake
    run.progress.step(f"Looking for damaged files in {pair.lake.name}")
    survey = await _survey(pair)
    if not survey.damaged:
        return
    files = (await in_thread(pair.lake.contents)).data
    lost = sum(files[path].record_count for path in survey.damaged)
    lost -= sum(gap.regained for gap in survey.gaps)
    lost -= sum(pair.ledger.copies.values()) - sum(survey.copies.values())
    if lost > accepted_loss:
        listed = "".join(f"  {path}\n" for path in survey.damaged)
        raise HybridError(
            f"{run.definition.name}: {lost:,} rows of these files cannot be shown to be in the hot "
            f"table, so nothing was changed:\n{listed}Restore the files from a backup. Only if "
            f"there is none, add --accept-loss {lost} to this command, which gives those rows up."
        )
    await _replace(run, pair, survey)
    regained = sum(gap.regained for gap in survey.gaps)
    note = f"Replaced {len(survey.damaged):,} damaged files, and exported {regained:,} rows again."
    run.progress.note(f"{note} {lost:,} rows were given up." if lost > 0 else note)
    await carry_late_rows(run, pair)


async def _survey(pair: TierPair) -> _Survey:
    """Each failure names a further file, which the next attempt leaves out."""
    assert pair.lake
    damaged = set(await in_thread(pair.lake.missized_files))
    while True:
        try:
            async with naming_damage(pair):
                gaps = await _gaps(pair, _without(await from_storage(pair), damaged), damaged)
                if not damaged:  # so it is among the files whose rows have all been trimmed, if any
                    await (await from_storage(pair, "1")).cold_checksums()
                return _Survey(sorted(damaged), gaps, await _copies(pair, damaged))
        except DamagedFilesError as error:
            if error.files.keys() <= damaged:
                raise
            damaged |= error.files.keys()


def _without(comparison: Comparison, files: Collection[str]) -> Comparison:
    others = f"(SELECT * FROM {comparison.iceberg} WHERE NOT {in_files(files)})"
    return replace(comparison, iceberg=others)


async def _gaps(pair: TierPair, comparison: Comparison, damaged: Collection[str]) -> list[_Gap]:
    assert pair.lake
    records, merging = pair.ledger.ranges, pair.source.merging
    ranges = [one for one in await comparison.ranges() if one.id in records]
    if not ranges:
        return []
    mirror = mirrored(records, pair.source.range_id)
    stored = await comparison.cold_checksums(f"{comparison.holds(ranges)} AND {mirror}")
    paths, gaps = (await in_thread(pair.lake.contents)).data.keys(), []
    for one in ranges:
        record, readable = records[one.id], stored.get(one.id, Checksum())
        if readable == record.held:
            continue
        await comparison.total(comparison.cold([one]))  # a trim would read these files too
        # Of these it is not known which lake rows are their copies, so an operator must choose.
        is_unclear = record.is_disputed or not paths >= set(record.files)
        if not damaged or is_unclear or record.discarded or readable.rows >= record.rows:
            continue
        hot, theirs = comparison.hot([one]), comparison.mirror(one, record)
        if not merging.mode:
            rows = comparison.surplus(hot, theirs)
        else:  # a key that the lake has keeps its row there, and any newer one is late
            rows = f"{hot} AND {merging.key} GLOBAL NOT IN (SELECT {merging.key} {theirs})"
            if merging.replaces and record.already_cold:
                rows += f" AND {negated(record.already_cold)}"
        lacking = await comparison.total(rows, checksum=False)
        gaps.append(_Gap(one, readable, rows, min(lacking.rows, record.rows - readable.rows)))
    return gaps


async def _copies(pair: TierPair, damaged: Collection[str]) -> dict[str, int]:
    """Rows that the hot table serves need no copy in the lake."""
    if not pair.ledger.copies:
        return {}
    unserved = _without(await from_storage(pair, negated(pair.cold_predicate)), damaged)
    left = await unserved.cold_checksums()
    return {
        name: min(rows, left[name].rows)
        for name, rows in pair.ledger.copies.items()
        if name in left
    }


async def _replace(run: MoverRun, pair: TierPair, survey: _Survey) -> None:
    ledger, transfer = pair.ledger, await run.transfer(pair)
    facts = pair.circumstances
    run.progress.step(f"Exporting to {transfer.lake.name}", sum(g.regained for g in survey.gaps))
    changes = pair.row_changes([gap.range for gap in survey.gaps])
    baseline = await changes.settled(run.progress.note)
    async with transfer.batch() as batch:
        await batch.drop(survey.damaged)
        added = [(gap, await batch.add_apart(gap.rows)) for gap in survey.gaps]
        fewer = any(exported.checksum.rows < gap.regained for gap, exported in added)
        if fewer or await changes.crossed(baseline, run.progress.note):
            raise HybridError(
                f"The rows of {pair.source.table} changed meanwhile, so nothing was committed. "
                "Run the command again."
            )

        def note() -> None:
            for gap, exported in added:
                mirror = gap.readable + exported.checksum
                paths = [file.file_path for file in exported.files]
                ledger.apply(MirrorRepaired(gap.range.id, mirror, paths, facts))
            emptied = [name for name, files in ledger.unmerged.items() if not files]
            ledger.apply(CopiesRecounted(survey.copies), MergesAbandoned(emptied))

        batch.note = note
