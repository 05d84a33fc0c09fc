"""Finish the statements that are under way, in their order, before anything else is done."""

from __future__ import annotations

from functools import partial

from hybridproxy.mover.mutation import unfinished_mutations
from hybridproxy.mover.plan import Step
from hybridproxy.mover.run import MoverRun, refuse_bypasses
from hybridproxy.mover.statements.follow import follow
from hybridproxy.mover.statements.record import pending_records
from hybridproxy.mover.statements.stages import alter_lake, end_sending, settle_mirrors


def plan_unfinished_statements(run: MoverRun, *, waits: bool = True) -> list[Step]:
    """Unless it `waits`, the last stage is left while the hot table has a mutation to do."""
    if not pending_records(run) and not run.definition.bypasses:
        return []
    text = "Finishing the statements that have yet to reach the lake"
    return [Step(text, partial(finish_statements, run, waits=waits))]


async def finish_statements(run: MoverRun, *, waits: bool = True) -> None:
    while True:
        await finish_half_done(run)
        records, witnessed = pending_records(run), run.definition.witnessed
        if witnessed and witnessed.can_be_followed:
            await follow(run, witnessed.oldest)
        elif run.definition.bypasses:
            refuse_bypasses(run.definition)
            return
        elif records and (waits or not await _is_mutating(run)):
            await settle_mirrors(run)
        else:
            return


async def finish_half_done(run: MoverRun) -> None:
    for record in pending_records(run):
        if record.statement.stage == "sending":
            await end_sending(record)
            await run.follow()
        if record.statement.stage == "altering":
            await alter_lake(record)


async def _is_mutating(run: MoverRun) -> bool:
    async with run.pairs[0].servers() as servers:
        return bool(await unfinished_mutations(run.pairs[0].source, servers))
