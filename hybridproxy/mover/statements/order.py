"""The mover's part in a caller's statement. The proxy sends the statement itself, as the caller."""

from __future__ import annotations

import contextlib
from typing import Protocol

from hybridproxy.errors import HybridError
from hybridproxy.model import digest
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.run import MoverRun, mover_run
from hybridproxy.mover.statements.messages import Outcome
from hybridproxy.mover.statements.observe import new_statement
from hybridproxy.mover.statements.prepare import announce_parting, prepare
from hybridproxy.mover.statements.record import Record
from hybridproxy.mover.statements.stages import acknowledge, alter_lake, end_sending
from hybridproxy.mover.statements.unfinished import finish_statements
from hybridproxy.mover.succession import settle_names
from hybridproxy.mover.trim.readers import wait_for_queries
from hybridproxy.statements.work import ColdChange, Order
from hybridproxy.tables.deployment import Deployment


class Sender(Protocol):
    async def send(self) -> Outcome:
        """Have the statement sent."""

    def is_done(self) -> None:
        """Queries see all that it has done."""


async def carry_out(
    deployment: Deployment, order: Order, sender: Sender, progress: Progress
) -> None:
    changes = sorted(order.changes, key=lambda change: change.table)  # the order of the locks
    partings = [change.table for change in changes if change.successors is not None]
    async with contextlib.AsyncExitStack() as turns:
        runs = []
        for change in changes:
            runs.append(
                await turns.enter_async_context(mover_run(deployment, change.table, progress))
            )
            await prepare(runs[-1], change)
        records = await _record(order, runs, changes)
        outcome = await sender.send()
        for record in records:
            if outcome == "acknowledged":
                await acknowledge(record)
            else:
                await end_sending(record, has_failed=outcome == "failed")
                await record.run.follow()
        for record in records:
            if record.statement.stage == "altering":
                await alter_lake(record)
        if not partings:
            sender.is_done()
        for record in records:
            await finish_statements(record.run, waits=False)
            await record.run.finish()
    await settle_names(deployment, partings, progress)
    sender.is_done()


async def _record(order: Order, runs: list[MoverRun], changes: list[ColdChange]) -> list[Record]:
    records: list[Record] = []
    try:
        for run, change in zip(runs, changes, strict=True):
            if change.successors is not None:
                await announce_parting(run, change, order.query_id)
                continue
            pair = run.pairs[0]
            statement = await new_statement(pair, change, order.id)
            known_by = {"query_id": digest(order.query_id), "is_async": order.is_async}
            records.append(Record(run, statement.model_copy(update=known_by)))
            await records[-1].begin(change, order.query_id)
            if statement.ranges:  # a query of an earlier view would take changed rows for late
                await wait_for_queries(pair, await pair.clickhouse.clock(), run.progress)
    except HybridError:
        for record in records:
            with contextlib.suppress(HybridError):  # or else the next mover finds that out
                await record.abandon()
                await record.run.finish()
        raise
    return records
