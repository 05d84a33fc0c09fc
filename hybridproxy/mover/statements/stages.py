"""Take a recorded statement from each stage to the next. Any mover may, after any other."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import AsyncIterator

from hybridproxy.clickhouse.errors import UnreachableError, brief
from hybridproxy.errors import HybridError, command_line
from hybridproxy.iceberg.table import SupersededError
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.ranges import HotRange, Need
from hybridproxy.mover.move.late_rows import carry, carry_late_rows
from hybridproxy.mover.mutation import OwnMutation, wait_for_mutations
from hybridproxy.mover.pair import pairs_of
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.rewrite.alter import alter_cold_rows
from hybridproxy.mover.rewrite.columns import write_columns
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.settling import settle
from hybridproxy.mover.statements.evidence import has_run
from hybridproxy.mover.statements.record import Record, pending_records
from hybridproxy.sql.quote import identifier
from hybridproxy.statements.work import ColdChange


async def end_sending(record: Record, *, has_failed: bool = False) -> None:
    """For a statement that ClickHouse has not acknowledged. It goes on, or loses its record."""
    run, name = record.run, record.run.definition.name
    change, query_id = await record.read()
    async with _noting_failure(record):
        verdict = await has_run(run.pairs[0], record.statement, change, query_id, has_failed)
        if verdict is None:
            raise HybridError(
                "It is not known whether the hot table has had all of it. To give the lake all "
                f"of it, run: {command_line('statements', name, '--finish')}\n"
                f"To leave the lake as it is, run: {command_line('statements', name, '--give-up')}"
            )
    if verdict:
        await acknowledge(record)
    else:
        await record.abandon()


async def acknowledge(record: Record) -> None:
    """The hot table has had it."""
    now = await record.run.deployment.clickhouse.clock()
    await record.update(stage="altering", answered_at=now, error="")


async def alter_lake(record: Record) -> None:
    """When this returns, queries see all that the statement has done."""
    run, pair = record.run, record.run.pairs[0]
    change, _ = await record.read()
    async with _noting_failure(record):
        if change.changes_columns:
            await _follow_columns(run, change)
        await run.transfer(pair)
        head = record.lake.table.metadata.current_snapshot_id
        if head and change.alterations and not record.statement.snapshots:
            record.note(snapshots=(head, head))
        for number, alteration in enumerate(change.alterations):
            run.progress.step(f"{change.kind} in {record.lake.name}", record.statement.rows)
            numbered = dataclasses.replace(alteration, id=f"{record.statement.id}-{number}")
            await alter_cold_rows(run, pair, numbered)
    await leave_the_lake(record)


async def leave_the_lake(record: Record, *, gives_up: bool = False) -> None:
    run, lake, snapshots = record.run, record.lake, record.statement.snapshots
    head, fields = lake.table.metadata.current_snapshot_id, lake.ledger.fields
    await record.update(
        stage="settling" if run.pairs[0].ledger.ranges else "done",
        error="",
        is_given_up=gives_up,
        answered_at=record.statement.answered_at or await run.deployment.clickhouse.clock(),
        snapshots=(snapshots[0], head) if snapshots and snapshots[0] != head else None,
        fields_serial=fields.serial if fields else 0,
    )
    await record.delete_file()
    await run.follow()


async def _follow_columns(run: MoverRun, change: ColdChange) -> None:
    pair = run.pairs[0]
    if change.materializes:
        commands = ", ".join(f"MATERIALIZE COLUMN {identifier(c)}" for c in change.materializes)
        async with pair.servers() as servers:
            mutation = OwnMutation(pair.source, servers, run.progress, mark="MATERIALIZE COLUMN")
            await mutation.run_everywhere(commands)
    await run.follow()
    [described] = await pairs_of(run.deployment, run.definition)
    pair.source = described.source
    await check_pair(pair)
    if change.materializes:
        await write_columns(run, pair)


async def settle_mirrors(run: MoverRun) -> None:
    """Where both sides hold a row, give the lake what the statements have made of the hot one.

    As a rule the two are equal already. They differ where a statement read the clock, or met
    rows that had not merged yet.
    """
    pair, records = run.pairs[0], pending_records(run)
    async with _noting_failure(records[0]):
        async with pair.servers() as servers:
            await wait_for_mutations(pair.source, servers, run.progress)
        await run.follow()
        if run.definition.bypasses:  # the hot rows have had a change that the lake must get first
            return
        statements = [record.statement for record in records]
        await _drop_emptied(run, {n for s in statements if not s.is_repeatable for n in s.ranges})
        reached = {name for statement in statements for name in statement.ranges}
        for conflict in (await review(pair)).conflicts:
            if conflict.range.id in reached and conflict.kind in ("changed", "emptied"):
                await settle(run, pair, conflict, "hot")
        await carry_late_rows(run, pair)
    for record in records:
        record.note(stage="done", ranges=(), error="")
    await in_thread(records[0].lake.save)
    await run.follow()


async def _drop_emptied(run: MoverRun, names: set[str]) -> None:
    """A range that has lost every hot row would otherwise count as trimmed."""
    pair = run.pairs[0]
    left = {one.id for one in await (await pair.comparison()).ranges(names)} if names else set()
    for name in sorted(names - left):
        if (record := pair.ledger.ranges.get(name)) and record.rows:
            await carry(run, pair, [Need("replace", HotRange(name), 0, record)])


@contextlib.asynccontextmanager
async def _noting_failure(record: Record) -> AsyncIterator[None]:
    """So that the page and every proxy say why it does not get on."""
    try:
        yield
    except (SupersededError, UnreachableError):
        raise
    except HybridError as error:
        why = brief(error)
        with contextlib.suppress(HybridError):
            if why != record.statement.error:
                await record.note_failure(why)
        name = record.run.definition.name
        raise HybridError(
            f"{record.statement.kind} has not been finished on {name}: {why}.\n"
            f"It will be tried again. See: {command_line('statements', name)}"
        ) from error
