"""The steps of a deletion, and how the next mover takes up one that was cut short.

The hot tables go first, so that no move can export the rows again. Then the lake's files are
rewritten, and last an erasure removes the copies. The record says which step is next.

A deletion is of the rows that were there at the time. Every mover finishes it before it exports
anything, so the lake has no newer ones. A hot table may, and so it is never mutated again unasked.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from hybridproxy.ledger.state import Deletion
from hybridproxy.mover.delete.erase import erase_copies, restore_old_parts_lifetime
from hybridproxy.mover.delete.predicate import Predicate, refusal_of
from hybridproxy.mover.delete.record import Record, described, open_records
from hybridproxy.mover.delete.rows import (
    Matches,
    delete_cold_rows,
    find_rows,
    plan_cold_deletes,
    plan_hot_deletes,
    try_everywhere,
    wait_for_earlier_mutations,
)
from hybridproxy.mover.plan import Step
from hybridproxy.mover.preflight.ttl import ttl_problems
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.schedule.policy import past_retention


def plan_deletion(
    run: MoverRun, predicate: Predicate, found: Matches, erase: bool, note: Callable[[str], None]
) -> list[Step]:
    """Delete the rows that were found. `note` is told what an erasure could not reach."""
    if not (found.hot or found.cold or erase):
        return []
    deletion = Deletion(kind="erase" if erase else "delete", stage="hot" if found.hot else "lake")
    record = Record.of(run, deletion)

    async def begin() -> None:
        await try_everywhere(run, found, predicate.sql)
        await record.begin(run, predicate)

    steps = [Step("Recording the delete", begin)]
    if found.hot:
        steps += plan_hot_deletes(run, found.hot, predicate.sql, masked=erase)
        steps.append(Step("Recording that the hot rows are gone", partial(record.reach, "lake")))
    steps += plan_cold_deletes(run, found.cold, predicate.sql)
    return [*steps, _leave_the_lake(run, record), *_plan_ending(run, record, note)]


async def plan_retention(run: MoverRun) -> tuple[list[Step], int]:
    """Delete the cold rows that are past `keep_total`. Also gives their number."""
    table = run.deployment.config.hybrid_tables.get(run.definition.name)
    now = await run.deployment.clickhouse.clock()
    if not table or not (old := past_retention(run.definition, table, now)):
        return [], 0
    steps, rows = [], 0
    for pair in run.with_lakes:
        predicate = f"(({pair.cold_predicate}) AND {old})"
        found = await find_rows(run, predicate)
        rows += found.rows[pair.cold.name]
        if found.hot or found.cold:
            steps += _plan_removal(run, predicate, found)
    return steps, rows


def _plan_removal(run: MoverRun, predicate: str, found: Matches) -> list[Step]:
    record = Record.of(run, Deletion(kind="retention"))

    async def begin() -> None:
        await try_everywhere(run, found, predicate)
        await record.begin(run, None)

    return [
        Step("Recording the removal of rows past keep_total", begin),
        *plan_hot_deletes(run, found.hot, predicate),
        *plan_cold_deletes(run, found.cold, predicate),
        Step("Closing the record", record.close),
    ]


def plan_unfinished_deletions(run: MoverRun) -> list[Step]:
    steps = []
    for pair in run.pairs:
        if pair.lake and pair.ledger.old_parts_lifetime:
            text = f"Putting back the old_parts_lifetime of {pair.source.local}"
            steps.append(Step(text, partial(restore_old_parts_lifetime, pair)))
    for record in open_records(run):
        if not record.deletion.by_hand:
            text = f"{described(record.deletion)} was cut short. Taking it up"
            steps.append(Step(text, partial(_take_up, run, record)))
    return steps


async def _take_up(run: MoverRun, record: Record) -> None:
    if record.deletion.stage == "hot":
        await wait_for_earlier_mutations(run)
    if record.deletion.kind == "retention":
        # It goes by the file as it is now: it may have been stopped to mend keep_total.
        if not any([await ttl_problems(pair) for pair in run.pairs]):
            steps, _ = await plan_retention(run)
            await run.take(steps)
        await record.close()
        return
    if record.deletion.stage != "copies":
        predicate = await record.predicate()
        if not predicate or not await _picks_the_same_rows(run, record.deletion, predicate):
            await record.leave_to_the_operator()
            return
        await delete_cold_rows(run, predicate.sql)
        await run.take([_leave_the_lake(run, record)])
    await run.take(_plan_ending(run, record, run.progress.note))


async def _picks_the_same_rows(run: MoverRun, deletion: Deletion, predicate: Predicate) -> bool:
    """Whether all that is left of the deletion is surely to apply its predicate to the lake."""
    if predicate.reads_other_tables:
        return False
    if await refusal_of(run.deployment.clickhouse, run.definition, predicate):
        return False
    if deletion.stage == "lake":
        return True
    # A hot row that satisfies it may have been missed, or may have been inserted since.
    return not (await find_rows(run, predicate.sql, masked=deletion.kind == "erase")).hot


def _leave_the_lake(run: MoverRun, record: Record) -> Step:
    async def leave() -> None:
        for pair in run.pairs:
            if pair.lake:
                await review(pair)  # it renews the records of ranges
        await record.reach("copies")

    return Step("Recording that the cold rows are gone", leave)


def _plan_ending(run: MoverRun, record: Record, note: Callable[[str], None]) -> list[Step]:
    async def erase() -> None:
        await record.delete_predicate()
        for text in await erase_copies(run):
            note(text)

    closing = Step("Closing the record", record.close)
    if record.deletion.kind == "erase":
        return [Step("Erasing the snapshots, files and parts that held the rows", erase), closing]
    return [closing]
