"""Finish or undo whatever an earlier mover left half done, and bring the ledger up to date."""

from __future__ import annotations

from hybridproxy.mover.delete.steps import finish_deletions
from hybridproxy.mover.move.back import drop_staging, finish_restore
from hybridproxy.mover.move.late_rows import merge_trimmed
from hybridproxy.mover.ranges.records import catch_up
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.trim.parts import PartRemover


async def recover(run: MoverRun) -> None:
    for pair in run.pairs:
        if pair.lake and pair.ledger.trim and not run.dry_run:
            run.progress.step("Settling a trim that was cut short")
            async with pair.servers() as servers:
                await PartRemover(run, pair, pair.lake, servers).settle()
        if pair.lake and pair.ledger.restore and not run.dry_run:
            run.progress.step("Finishing a move back that was cut short")
            await finish_restore(run, pair)
        if pair.lake and pair.ledger.staging and not run.dry_run:
            run.progress.step("Undoing a move back that was cut short")
            await drop_staging(pair)
        await catch_up(pair)
        if not run.dry_run:
            await merge_trimmed(run, pair)
    if not run.dry_run:
        await finish_deletions(run)
