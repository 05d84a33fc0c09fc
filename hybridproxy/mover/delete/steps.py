"""The steps of a deletion, and how the next mover takes up one that was cut short.

The hot tables go first, so that no move can export the rows again. Then the lake's files are
rewritten, and last an erasure removes the copies. The record says which step is next.

A deletion is of the rows that were there at the time. Every mover finishes it before it exports
anything, so the lake has no newer ones. A hot table may, and so it is never mutated again unasked.
"""

from __future__ import annotations

from hybridproxy.ledger.state import Deletion
from hybridproxy.mover.delete.erase import erase_copies, restore_old_parts_lifetime
from hybridproxy.mover.delete.predicate import Predicate, refusal_of
from hybridproxy.mover.delete.record import Record, described, open_records
from hybridproxy.mover.delete.rows import (
    Matches,
    delete_cold_rows,
    delete_hot_rows,
    find_rows,
    try_on_servers,
    wait_for_earlier_mutations,
)
from hybridproxy.mover.preflight.ttl import ttl_problems
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.schedule.policy import past_retention


async def carry_out(run: MoverRun, predicate: Predicate, found: Matches, erase: bool) -> list[str]:
    """Delete the rows that were found. Gives notes on what an erasure could not reach."""
    if not (found.hot or found.files or erase):
        return []
    await try_on_servers(run, found.hot, predicate.sql)
    deletion = Deletion(kind="erase" if erase else "delete", stage="hot" if found.hot else "lake")
    record = await Record.open(run, deletion, predicate)
    if found.hot:
        await delete_hot_rows(run, found.hot, predicate.sql, masked=erase)
        await record.reach("lake")
    await _delete_from_the_lake(run, record, predicate)
    return await _conclude(run, record)


async def apply_retention(run: MoverRun) -> int:
    """Delete the cold rows that are past `keep_total`, and give their number."""
    table = run.deployment.config.hybrid_tables.get(run.definition.name)
    now, removed = await run.deployment.clickhouse.clock(), 0
    if not table or not (old := past_retention(run.definition, table, now)):
        return 0
    for pair in run.with_lakes:
        predicate = f"(({pair.cold_predicate}) AND {old})"
        found = await find_rows(run, predicate)
        removed += found.rows[pair.cold.name]
        if run.dry_run or not (found.hot or found.files):
            continue
        await try_on_servers(run, found.hot, predicate)
        record = await Record.open(run, Deletion(kind="retention"), None)
        await delete_hot_rows(run, found.hot, predicate)
        await delete_cold_rows(run, predicate)
        await record.close()
    return removed


async def finish_deletions(run: MoverRun) -> None:
    for pair in run.pairs:
        await restore_old_parts_lifetime(pair)
    for record in open_records(run):
        if not record.deletion.by_hand:
            run.progress.step(f"{described(record.deletion)} was cut short. Taking it up")
            await _finish(run, record)


async def _finish(run: MoverRun, record: Record) -> None:
    if record.deletion.stage == "hot":
        await wait_for_earlier_mutations(run)
    if record.deletion.kind == "retention":
        # It goes by the file as it is now: it may have been stopped to mend keep_total.
        if not any([await ttl_problems(pair) for pair in run.pairs]):
            await apply_retention(run)
        await record.close()
        return
    if record.deletion.stage != "copies":
        predicate = await record.predicate()
        if not predicate or not await _picks_the_same_rows(run, record.deletion, predicate):
            await record.leave_to_the_operator()
            return
        await _delete_from_the_lake(run, record, predicate)
    for note in await _conclude(run, record):
        run.progress.note(note)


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


async def _delete_from_the_lake(run: MoverRun, record: Record, predicate: Predicate) -> None:
    await delete_cold_rows(run, predicate.sql)
    for pair in run.pairs:
        if pair.lake:
            await review(pair)  # it renews the records of ranges
    await record.reach("copies")


async def _conclude(run: MoverRun, record: Record) -> list[str]:
    notes = []
    if record.deletion.kind == "erase":
        await record.delete_predicate()
        notes = await erase_copies(run)
    await record.close()
    return notes
