"""What the command `statements` does."""

from __future__ import annotations

from hybridproxy.model import TableName
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.recover import recover
from hybridproxy.mover.run import MoverRun, mover_run, published
from hybridproxy.mover.statements.record import pending_records
from hybridproxy.mover.statements.stages import acknowledge, leave_the_lake
from hybridproxy.mover.statements.undo import plan_undo
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.status.statements import described, history_of
from hybridproxy.tables.witness.conflicts import witnessed_now


async def listing(deployment: Deployment, name: TableName, _: Progress) -> list[str]:
    definition = await witnessed_now(deployment, await published(deployment, name))
    return history_of(definition) or ["No statement has reached cold rows lately."]


async def finish(deployment: Deployment, name: TableName, progress: Progress) -> list[str]:
    async with mover_run(deployment, name, progress) as run:
        records = pending_records(run)
        for record in records:
            if record.statement.stage == "sending" and record.statement.error:
                await acknowledge(record)  # nothing could tell, and the operator has
        await _recover(run)
        await run.finish()
    return ["No statement is unfinished."]


async def give_up(deployment: Deployment, name: TableName, progress: Progress) -> list[str]:
    async with mover_run(deployment, name, progress) as run:
        records = [record for record in pending_records(run) if record.statement.is_half_done]
        for record in records:
            await leave_the_lake(record, gives_up=True)
        for pair in run.pairs:
            await check_pair(pair)
        await recover(run, waits=False)
        await run.finish()
    said = "is given up. The cold rows that it had not reached stay as they were."
    return [f"{described(r.statement)} {said}" for r in records] or ["No statement is unfinished."]


async def undo(
    deployment: Deployment, name: TableName, progress: Progress, *, dry_run: bool = False
) -> list[str]:
    async with mover_run(deployment, name, progress, dry_run=dry_run) as run:
        await _recover(run)
        undone = await run.carry_out(await plan_undo(run))
    return [f"{undone} {'would be' if dry_run else 'is'} undone in the lake."]


async def _recover(run: MoverRun) -> None:
    for pair in run.pairs:
        await check_pair(pair)
    await recover(run)
