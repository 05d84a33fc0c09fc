"""Finish or undo whatever an earlier mover left half done, and bring the ledger up to date.

Whatever takes several steps is in the ledger before it starts. Each kind has its line here.
"""

from __future__ import annotations

from functools import partial

from hybridproxy.mover.delete.steps import plan_unfinished_deletions
from hybridproxy.mover.move.back import finish_restore
from hybridproxy.mover.move.late_rows import merge_trimmed
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.plan import Step
from hybridproxy.mover.ranges.records import catch_up
from hybridproxy.mover.rewrite.scratch import Session
from hybridproxy.mover.rewrite.staging import drop_staging
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.statements.unfinished import plan_unfinished_statements
from hybridproxy.mover.trim.settle import is_trim_unsettled, settle_trim


async def recover(run: MoverRun, *, waits: bool = True) -> None:
    """Unless it `waits`, a statement may be left that only awaits the hot table's mutation."""
    await recover_ranges(run)
    await run.take(plan_unfinished_statements(run, waits=waits))
    await run.take(plan_unfinished_deletions(run))


async def recover_ranges(run: MoverRun) -> None:
    await run.take(_plan_ending_sessions(run))
    for pair in run.pairs:
        await pair.wait_for_replicas(run.progress.step)
        await run.take(_plan_settling(run, pair))
        await catch_up(pair)
        await merge_trimmed(run, pair)


def _plan_ending_sessions(run: MoverRun) -> list[Step]:
    steps = []
    for pair in run.with_lakes:
        assert pair.lake
        for earlier in sorted(pair.lake.ledger.runs.keys() - {pair.lake.run}):
            text = "Dropping any scratch table of a command that was cut short"
            steps.append(Step(text, Session(pair.clickhouse, earlier).end))
    return steps


def _plan_settling(run: MoverRun, pair: TierPair) -> list[Step]:
    """For rows that were on their way out of the hot table, or into it."""
    steps, ledger = [], pair.ledger
    if is_trim_unsettled(pair):
        steps.append(Step("Settling a trim that was cut short", partial(settle_trim, run, pair)))
    if ledger.restore:
        finish = partial(finish_restore, run, pair)
        steps.append(Step("Finishing a move back that was cut short", finish))
    elif ledger.staging:
        steps.append(Step("Undoing a move back that was cut short", partial(drop_staging, pair)))
    return steps
