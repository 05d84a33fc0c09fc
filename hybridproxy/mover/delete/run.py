"""What the command `delete` does."""

from __future__ import annotations

from dataclasses import dataclass

from hybridproxy.model import TableName
from hybridproxy.mover.delete.predicate import Predicate, checked_predicate
from hybridproxy.mover.delete.record import Record, alarm, described, open_records
from hybridproxy.mover.delete.rows import find_rows
from hybridproxy.mover.delete.steps import plan_deletion
from hybridproxy.mover.plan import Plan, Step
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
        return await run.carry_out(await _plan(run, predicate, erase))


async def _plan(run: MoverRun, predicate: Predicate, erase: bool) -> Plan[DeleteOutcome]:
    found = await find_rows(run, predicate.sql, masked=erase)
    outcome = DeleteOutcome(found.rows, found.files, [])
    steps = plan_deletion(run, predicate, found, erase, outcome.notes.append)
    for record in await _earlier_attempts(run, predicate, erase):
        steps.append(Step(f"{described(record.deletion)} is done with this one", record.close))
    return Plan(steps, outcome)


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


async def _earlier_attempts(run: MoverRun, predicate: Predicate, erase: bool) -> list[Record]:
    """Those that waited for this very command. One that recorded no predicate takes any."""
    found = []
    for record in open_records(run):
        if record.deletion.kind == "erase" and not erase:
            continue
        earlier = await record.predicate()
        if not record.deletion.predicate_file or (earlier and earlier.typed == predicate.typed):
            found.append(record)
    return found
