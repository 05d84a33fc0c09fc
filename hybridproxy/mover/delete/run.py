"""What the command `delete` does."""

from __future__ import annotations

from dataclasses import dataclass

from hybridproxy.model import TableName
from hybridproxy.mover.delete.predicate import Predicate, checked_predicate
from hybridproxy.mover.delete.record import alarm, described, open_records
from hybridproxy.mover.delete.rows import find_rows
from hybridproxy.mover.delete.steps import carry_out
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.recover import recover
from hybridproxy.mover.run import MoverRun, mover_run
from hybridproxy.tables.deployment import Deployment


@dataclass
class DeleteOutcome:
    rows: dict[str, int]  # that each segment served
    files: int
    notes: list[str]


async def delete(
    deployment: Deployment,
    name: TableName,
    text: str,
    progress: Progress,
    *,
    dry_run: bool = False,
    erase: bool = False,
) -> DeleteOutcome:
    async with mover_run(deployment, name, progress, dry_run=dry_run) as run:
        predicate = await checked_predicate(deployment.clickhouse, run.definition, text)
        await _prepare(run)
        found, notes = await find_rows(run, predicate.sql, masked=erase), []
        if not dry_run:
            notes = await carry_out(run, predicate, found, erase)
            await _close_earlier_attempts(run, predicate, erase)
        await run.finish()
    return DeleteOutcome(found.rows, found.files, notes)


async def finish(deployment: Deployment, name: TableName, progress: Progress) -> list[str]:
    """Finish the deletions that were cut short. Gives the alarms of those that are left."""
    async with mover_run(deployment, name, progress) as run:
        await _prepare(run)
        await run.finish()
        return [alarm(name, record.deletion) for record in open_records(run)]


async def give_up(deployment: Deployment, name: TableName, progress: Progress) -> list[str]:
    """Forget the deletions that were cut short, and say which. The rows that are left stay."""
    async with mover_run(deployment, name, progress) as run:
        records = open_records(run)
        for record in records:
            await record.close()
        await recover(run)
        await run.finish()
    return [described(record.deletion) for record in records]


async def _prepare(run: MoverRun) -> None:
    for pair in run.pairs:
        await check_pair(pair)
    await recover(run)


async def _close_earlier_attempts(run: MoverRun, predicate: Predicate, erase: bool) -> None:
    """Those that waited for this very command. One that recorded no predicate takes any."""
    for record in open_records(run):
        if record.deletion.kind == "erase" and not erase:
            continue
        earlier = await record.predicate()
        if not record.deletion.predicate_file or (earlier and earlier.typed == predicate.typed):
            await record.close()
